"""Numba's settings, the Cholesky factorization with its substitutions, and Gram matrices.

Numba's cache watches only a kernel's own file. After changing an inlined function here, delete the
`__pycache__` folders of the kernels that use it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable

# Full fastmath would let the compiler assume that there is no NaN, and NaN marks a gap.
kernel = njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
inlined = njit(inline="always")


class Gram(NamedTuple):
    """The sufficient statistics of some rows, about the mean of the model that completed them."""

    rows: int
    sums: np.ndarray
    products: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence["Gram"]) -> "Gram":
        return cls._make(sum(terms) for terms in zip(*parts, strict=True))


@register_jitable
def aligned(length: int) -> np.ndarray:
    """Float32 zeros that start on a cache line. A vector that straddles two costs two loads."""
    padded = np.zeros(length + 16, np.float32)
    start = -np.int64(padded.ctypes.data) % 64 // 4
    return padded[start : start + length]


@inlined
def cholesky(matrix: np.ndarray, index: np.ndarray, kept: int, m: int, lower: np.ndarray) -> None:
    """Write rows `kept` to `m` of the Cholesky factor L of `matrix[index, index]` into `lower`.

    Only the lower triangle is read. The diagonal of `lower` gets the reciprocals of L's.
    """
    # A row of the factor is one long chain of dependent steps, so four rows advance together.
    for a in range(kept, m, 4):
        done = a if a + 4 <= m else 0
        p, q, r, s = np.uint64(a), np.uint64(a + 1), np.uint64(a + 2), np.uint64(a + 3)
        for b in range(np.uint64(done)):
            column = index[b]
            w, x = matrix[index[p], column], matrix[index[q], column]
            y, z = matrix[index[r], column], matrix[index[s], column]
            for k in range(b):
                shared = lower[b, k]
                w, x = w - lower[p, k] * shared, x - lower[q, k] * shared
                y, z = y - lower[r, k] * shared, z - lower[s, k] * shared
            lower[p, b], lower[q, b] = w * lower[b, b], x * lower[b, b]
            lower[r, b], lower[s, b] = y * lower[b, b], z * lower[b, b]
        for row in range(p, np.uint64(min(a + 4, m))):
            for b in range(np.uint64(done), row + np.uint64(1)):
                w = matrix[index[row], index[b]]
                for k in range(b):
                    w -= lower[row, k] * lower[b, k]
                lower[row, b] = w * lower[b, b] if b < row else 1.0 / np.sqrt(max(w, 1e-300))


@inlined
def forward_substitute(lower: np.ndarray, x: np.ndarray, m: int) -> None:
    """Replace `x[:m]` by L^-1 x, for a factor from `cholesky`."""
    for a in range(np.uint64(m)):
        total = x[a]
        for b in range(a):
            total -= lower[a, b] * x[b]
        x[a] = total * lower[a, a]


@inlined
def back_substitute(lower: np.ndarray, x: np.ndarray, m: int) -> None:
    """Replace `x[:m]` by L'^-1 x, for a factor from `cholesky`."""
    for back in range(m):
        a = np.uint64(m - 1 - back)
        solved = x[a] = x[a] * lower[a, a]
        for b in range(a):
            x[b] -= lower[a, b] * solved


@inlined
def invert_factor(lower: np.ndarray, kept: int, m: int, root: np.ndarray) -> None:
    """Write columns `kept` to `m` of W = L'^-1 into `root`. The matrix's inverse is W W'.

    `root` must be zero below its diagonal, and have three rows to spare.
    """
    for a in range(0, m, 4):
        p, q, r, s = np.uint64(a), np.uint64(a + 1), np.uint64(a + 2), np.uint64(a + 3)
        for b in range(np.uint64(max(a, kept)), np.uint64(m)):
            w, x, y, z = 1.0 * (b == p), 1.0 * (b == q), 1.0 * (b == r), 1.0 * (b == s)
            for k in range(p, b):
                shared = lower[b, k]
                w, x = w - root[p, k] * shared, x - root[q, k] * shared
                y, z = y - root[r, k] * shared, z - root[s, k] * shared
            root[p, b], root[q, b] = w * lower[b, b], x * lower[b, b]
            root[r, b], root[s, b] = y * lower[b, b], z * lower[b, b]


def whitening(matrix: np.ndarray) -> np.ndarray:
    """L^-1, where LL' = `matrix`. By LAPACK: the kernels above are for many small systems."""
    return np.linalg.inv(np.linalg.cholesky(matrix))


def shrinkage_slope(predictions: np.ndarray, outcome: np.ndarray, ridge: float = 1e-9) -> float:
    """The least-squares slope of `outcome` on `predictions` through the origin, within [0, 1]."""
    return float(np.clip(outcome @ predictions / (predictions @ predictions + ridge), 0, 1))
