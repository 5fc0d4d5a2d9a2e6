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
    # A row of the factor is one long chain of dependent steps, so four rows advance together.
    grouped = m - m % 4
    for a in range(0, grouped, 4):
        p, q, r, s = np.uint64(a), np.uint64(a + 1), np.uint64(a + 2), np.uint64(a + 3)
        for b in range(p):
            given = missing[b]
            w, x = precision[given, missing[p]], precision[given, missing[q]]
            y, z = precision[given, missing[r]], precision[given, missing[s]]
            for k in range(b):
                shared = lower[b, k]
                w, x = w - lower[p, k] * shared, x - lower[q, k] * shared
                y, z = y - lower[r, k] * shared, z - lower[s, k] * shared
            lower[p, b], lower[q, b] = w * lower[b, b], x * lower[b, b]
            lower[r, b], lower[s, b] = y * lower[b, b], z * lower[b, b]
        _finish_rows(precision, missing, a, a + 4, a, lower)
    _finish_rows(precision, missing, grouped, m, 0, lower)


@inlined
def _finish_rows(
    precision: np.ndarray, missing: np.ndarray, start: int, stop: int, done: int, lower: np.ndarray
) -> None:
    for a in range(np.uint64(start), np.uint64(stop)):
        for b in range(np.uint64(done), a + np.uint64(1)):
            rest = precision[missing[a], missing[b]]
            for k in range(b):
                rest -= lower[a, k] * lower[b, k]
            lower[a, b] = rest * lower[b, b] if b < a else 1.0 / np.sqrt(max(rest, 1e-300))


@inlined
def _invert(lower: np.ndarray, m: int, root: np.ndarray, inverse: np.ndarray) -> None:
    """The lower triangle of P_mm^-1 = W W', where W is the transposed inverse of the factor.

    `root` must be zero below its diagonal. Four rows of W advance together, as in `_factor`.
    """
    size, grouped = np.uint64(m), m - m % 4
    for a in range(0, grouped, 4):
        p, q, r, s = np.uint64(a), np.uint64(a + 1), np.uint64(a + 2), np.uint64(a + 3)
        for b in range(p, size):
            w, x, y, z = 1.0 * (b == p), 1.0 * (b == q), 1.0 * (b == r), 1.0 * (b == s)
            for k in range(p, b):
                shared = lower[b, k]
                w, x = w - root[p, k] * shared, x - root[q, k] * shared
                y, z = y - root[r, k] * shared, z - root[s, k] * shared
            root[p, b], root[q, b] = w * lower[b, b], x * lower[b, b]
            root[r, b], root[s, b] = y * lower[b, b], z * lower[b, b]
        for b in range(np.uint64(a + 4)):
            w = x = y = z = 0.0
            for k in range(p, size):
                shared = root[b, k]
                w, x = w + root[p, k] * shared, x + root[q, k] * shared
                y, z = y + root[r, k] * shared, z + root[s, k] * shared
            inverse[p, b], inverse[q, b], inverse[r, b], inverse[s, b] = w, x, y, z
    for row in range(np.uint64(grouped), size):
        for b in range(row, size):
            w = 1.0 * (b == row)
            for k in range(row, b):
                w -= root[row, k] * lower[b, k]
            root[row, b] = w * lower[b, b]
        for b in range(row + np.uint64(1)):
            w = 0.0
            for k in range(row, size):
                w += root[row, k] * root[b, k]
            inverse[row, b] = w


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
    errors: np.ndarray,
    noise: np.ndarray,
) -> None:
    """Write each row into `out`, standardized and centred, with its gaps at their expectation.

    Feature j takes the dimensions from `starts[j]` to `starts[j + 1]`. A weight of 0 marks a
    category: its commonest level has no dimension, and its last dimension takes all rare levels.
    Unless `covariance` is empty, the gaps' covariances are added to its lower triangle. Unless
    `errors` is empty, it gets their standard deviations. Unless `noise` is empty, it holds a
    standard normal number for each gap, which turns the expectations into one joint draw.
    """
    d = len(mean)
    missing, previous, known = np.empty(d, np.uint32), np.empty(d, np.uint32), 0
    lower, root, inverse, x = np.empty((d, d)), np.zeros((d, d)), np.empty((d, d)), np.empty(d)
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
            if len(covariance) or len(errors):
                _invert(lower, m, root, inverse)

        for a in range(m):
            total, dimension = 0.0, missing[a]
            for b in range(d):
                total -= precision[dimension, b] * out[i, b]
            for b in range(a):
                total -= lower[a, b] * x[b]
            x[a] = total * lower[a, a]
        if len(noise):
            for a in range(m):
                x[a] += noise[i, missing[a]]
        if len(errors):
            for a in range(m):
                errors[i, missing[a]] = np.sqrt(inverse[a, a])
        for a in range(m - 1, -1, -1):
            solved = out[i, missing[a]] = x[a] * lower[a, a]
            for b in range(a):
                x[b] -= lower[a, b] * solved
        if len(covariance):
            for a in range(m):
                for b in range(a + 1):
                    covariance[missing[a], missing[b]] += inverse[a, b]


@kernel
def leave_out(
    is_gap: np.ndarray,
    starts: np.ndarray,
    precision: np.ndarray,
    pulls: np.ndarray,
    completed: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Replace each observed feature of the completed rows by its expectation given the others.

    The observed part has the precision Q = P_oo - P_om P_mm^-1 P_mo, and feature j lies
    Q_jj^-1 (P z)_j from its expectation. `pulls` is P z. So one factor serves all of a row.
    """
    d = len(precision)
    missing, own = np.empty(d, np.uint32), np.arange(d).astype(np.uint32)
    lower, solved, marginal = np.empty((d, d)), np.empty((d, d)), np.empty((d, d))
    for i in range(len(completed)):
        m = 0
        for j in np.flatnonzero(is_gap[i]):
            for a in range(starts[j], starts[j + 1]):
                missing[m] = a
                m += 1
        _factor(precision, missing, m, lower)
        for a in range(m):
            for c in range(d):
                solved[a, c] = precision[missing[a], c] * lower[a, a]
            for b in range(a):
                weight = lower[a, b] * lower[a, a]
                for c in range(d):
                    solved[a, c] -= weight * solved[b, c]

        for j in np.flatnonzero(~is_gap[i]):
            first, width = np.int64(starts[j]), np.int64(starts[j + 1] - starts[j])
            for a in range(width):
                for b in range(a + 1):
                    rest, u, v = precision[first + a, first + b], own[first + a], own[first + b]
                    for k in range(m):
                        rest -= solved[k, u] * solved[k, v]
                    marginal[a, b] = marginal[b, a] = rest
            _factor(marginal, own, width, lower)
            x = pulls[i, first : first + width]
            for a in range(width):
                for b in range(a):
                    x[a] -= lower[a, b] * x[b]
                x[a] *= lower[a, a]
            for a in range(width - 1, -1, -1):
                x[a] *= lower[a, a]
                completed[i, first + a] -= x[a]
                for b in range(a):
                    x[b] -= lower[a, b] * x[a]
            errors[i, first] = lower[0, 0]
