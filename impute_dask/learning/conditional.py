"""The kernel of the linear model: the distribution of a row's missing part, given the rest.

For a normal with precision P, the missing part m of a centred row z has mean -P_mm^-1 P_mo z_o
and covariance P_mm^-1. So a row costs a Cholesky factor as small as its number of gaps.
"""

import numpy as np

from impute_dask.learning.kernel import inlined, kernel

LEVEL = 2.0
"""The value of a present level, at which an even two-class split has unit variance."""


@inlined
def _factor(precision: np.ndarray, missing: np.ndarray, m: int, lower: np.ndarray) -> None:
    """The Cholesky factor of P_mm, with the reciprocals of its diagonal."""
    for a in range(m):
        for b in range(a + 1):
            rest = precision[missing[a], missing[b]]
            for k in range(b):
                rest -= lower[a, k] * lower[b, k]
            lower[a, b] = rest * lower[b, b] if b < a else 1.0 / np.sqrt(max(rest, 1e-300))


@inlined
def _invert(lower: np.ndarray, m: int, root: np.ndarray, inverse: np.ndarray) -> None:
    """The lower triangle of P_mm^-1 = W'W, where W is the inverse of the factor."""
    for a in range(m):
        for b in range(a + 1):
            root[a, b] = inverse[a, b] = 0.0
        for k in range(a):
            weight = lower[a, k] * lower[a, a]
            for b in range(k + 1):
                root[a, b] -= weight * root[k, b]
        root[a, a] = lower[a, a]
        for k in range(a + 1):
            weight = root[a, k]
            for b in range(k + 1):
                inverse[k, b] += weight * root[a, b]


@kernel
def complete_rows(
    values: np.ndarray,
    rows: np.ndarray,
    features: np.ndarray,
    starts: np.ndarray,
    centers: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    precision: np.ndarray,
    out: np.ndarray,
    covariance: np.ndarray,
) -> None:
    """Write each row into `out`, standardized and centred, with its gaps at their expectation.

    Feature j takes the dimensions from `starts[j]` to `starts[j + 1]`. A weight of 0 marks a
    category: its commonest level has no dimension, and its last dimension takes all rare levels.
    Unless `covariance` is empty, the gaps' covariances are added to its lower triangle.
    """
    d = len(mean)
    missing, previous, known = np.empty(d, np.uint32), np.empty(d, np.uint32), 0
    lower, root, inverse, x = np.empty((d, d)), np.empty((d, d)), np.empty((d, d)), np.empty(d)
    for i in range(len(rows)):
        row, m = np.uint64(rows[i]), 0
        for j in range(len(features)):
            value, first = values[features[j], row], starts[j]
            if weights[j] != 0.0:
                is_gap = value != value
                out[i, first] = 0.0 if is_gap else (value - centers[j]) * weights[j] - mean[first]
                missing[m] = first
                m += is_gap
                continue
            for a in range(first, starts[j + 1]):
                out[i, a] = -mean[a] if value == value else 0.0
                missing[m] = a
                m += value != value
            if value > 0:
                out[i, min(first + np.uint32(value), starts[j + 1]) - 1] += LEVEL

        is_same = m == known
        for a in range(m):
            is_same &= missing[a] == previous[a]
            previous[a] = missing[a]
        if not is_same:
            known = m
            _factor(precision, missing, m, lower)
            if len(covariance):
                _invert(lower, m, root, inverse)

        for a in range(m):
            total, dimension = 0.0, missing[a]
            for b in range(d):
                total -= precision[dimension, b] * out[i, b]
            for b in range(a):
                total -= lower[a, b] * x[b]
            x[a] = total * lower[a, a]
        for a in range(m - 1, -1, -1):
            solved = out[i, missing[a]] = x[a] * lower[a, a]
            for b in range(a):
                x[b] -= lower[a, b] * solved
        if len(covariance):
            for a in range(m):
                for b in range(a + 1):
                    covariance[missing[a], missing[b]] += inverse[a, b]
