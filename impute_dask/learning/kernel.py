"""The one way that kernels are compiled."""

from numba import njit

# Full fastmath would let the compiler assume that there is no NaN, and NaN marks a gap.
kernel = njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
inlined = njit(inline="always")
