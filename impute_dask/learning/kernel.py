"""The one way that kernels are compiled."""

import numpy as np
from numba import njit
from numba.extending import register_jitable

# Full fastmath would let the compiler assume that there is no NaN, and NaN marks a gap.
kernel = njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
inlined = njit(inline="always")


@register_jitable
def aligned(length: int) -> np.ndarray:
    """Float32 zeros that start on a cache line. A vector that straddles two costs two loads."""
    spare = np.zeros(length + 16, np.float32)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + length]
