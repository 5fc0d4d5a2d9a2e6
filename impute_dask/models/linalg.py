"""The one way that kernels are compiled.

What a sweep needs to know of completed rows. Those of any two sets of rows add up.
"""

from collections.abc import Sequence
from typing import NamedTuple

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


class Gram(NamedTuple):
    """The sufficient statistics of some rows, about the mean of the model that completed them."""

    rows: int
    sums: np.ndarray
    products: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence["Gram"]) -> "Gram":
        return cls._make(sum(terms) for terms in zip(*parts, strict=True))
