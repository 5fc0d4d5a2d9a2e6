"""The kernel of the linear model: the distribution of a row's missing part, given the rest.

For a normal with precision P, the missing part m of a centred row z has mean -P_mm^-1 P_mo z_o
and covariance P_mm^-1. So a row costs a Cholesky factor as small as its number of gaps.

A missing category is many gaps. But the first rows of a factor depend on the first gaps alone, so
a row keeps them from the row before it, as far as their gaps agree.
"""

import numpy as np

from impute_dask.models.linalg import inlined, kernel

LEVEL = 2.0
"""The value of a present level, at which an even two-class split has unit variance."""


@inlined
def _factor(
    precision: np.ndarray, missing: np.ndarray, kept: int, m: int, lower: np.ndarray
) -> None:
    """Rows `kept` to `m` of the Cholesky factor of P_mm, with the reciprocals of its diagonal."""
    # A row of the factor is one long chain of dependent steps, so four rows advance together.
    for a in range(kept, m, 4):
        done = a if a + 4 <= m else 0
        p, q, r, s = np.uint64(a), np.uint64(a + 1), np.uint64(a + 2), np.uint64(a + 3)
        for b in range(np.uint64(done)):
            given = missing[b]
            w, x = precision[given, missing[p]], precision[given, missing[q]]
            y, z = precision[given, missing[r]], precision[given, missing[s]]
            for k in range(b):
                shared = lower[b, k]
                w, x = w - lower[p, k] * shared, x - lower[q, k] * shared
                y, z = y - lower[r, k] * shared, z - lower[s, k] * shared
            lower[p, b], lower[q, b] = w * lower[b, b], x * lower[b, b]
            lower[r, b], lower[s, b] = y * lower[b, b], z * lower[b, b]
        for row in range(p, np.uint64(min(a + 4, m))):
            for b in range(np.uint64(done), row + np.uint64(1)):
                w = precision[missing[row], missing[b]]
                for k in range(b):
                    w -= lower[row, k] * lower[b, k]
                lower[row, b] = w * lower[b, b] if b < row else 1.0 / np.sqrt(max(w, 1e-300))


@inlined
def _invert(lower: np.ndarray, kept: int, m: int, root: np.ndarray) -> None:
    """Columns `kept` to `m` of W, the transposed inverse of the factor: P_mm^-1 = W W'.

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


@inlined
def _retire(
    root: np.ndarray,
    uses: np.ndarray,
    missing: np.ndarray,
    kept: int,
    m: int,
    covariance: np.ndarray,
) -> None:
    """Add what columns `kept` to `m` of W gave to W W', for each of the rows that used them."""
    for a in range(0, m if kept < m else 0, 4):
        p, q, r, s = np.uint64(a), np.uint64(a + 1), np.uint64(a + 2), np.uint64(a + 3)
        for b in range(np.uint64(min(a + 4, m))):
            w = x = y = z = 0.0
            for k in range(np.uint64(max(a, kept)), np.uint64(m)):
                shared = root[b, k] * uses[k]
                w, x = w + root[p, k] * shared, x + root[q, k] * shared
                y, z = y + root[r, k] * shared, z + root[s, k] * shared
            # Rows of W beyond m are zero here, so they add nothing wherever they point.
            own = missing[b]
            covariance[own, missing[p]] += w
            covariance[own, missing[q]] += x
            covariance[own, missing[r]] += y
            covariance[own, missing[s]] += z
    for k in range(kept, m):
        uses[k] = 0.0


@kernel
def complete_rows(
    values: np.ndarray,
    rows: np.ndarray,
    order: np.ndarray,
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
    Unless `covariance` is empty, the gaps' covariances are added to its upper triangle. Unless
    `errors` is empty, it gets their standard deviations. Unless `noise` is empty, it holds a
    standard normal number for each gap, which turns the expectations into one joint draw.
    `order` is that in which the rows are taken. It decides the time, and no row's result.
    """
    d, size = len(mean), np.uint64(len(mean))
    missing, previous, known = np.zeros(d + 3, np.uint32), np.zeros(d + 3, np.uint32), 0
    lower, root, x = np.empty((d, d)), np.zeros((d + 3, d)), np.empty(d)
    uses, spreads = np.zeros(d), np.empty(d)
    for turn in range(len(order) + 1):
        # One more turn, without gaps, retires what the last row used.
        is_row, m = turn < len(order), 0
        i = np.uint64(order[turn] if is_row else 0)
        for j in range(len(features) if is_row else 0):
            value, first = values[features[j], np.uint64(rows[i])], starts[j]
            if weights[j] != 0.0:
                is_gap = value != value
                out[i, first] = 0.0 if is_gap else (value - centers[j]) * weights[j] - mean[first]
                missing[m] = first
                m += is_gap
            elif value == value:
                for a in range(np.uint64(first), np.uint64(starts[j + 1])):
                    out[i, a] = -mean[a]
                if value > 0:
                    out[i, min(first + np.uint32(value), starts[j + 1]) - 1] += LEVEL
            else:
                for a in range(np.uint64(first), np.uint64(starts[j + 1])):
                    out[i, a], missing[m] = 0.0, a
                    m += 1

        kept = 0
        while kept < min(m, known) and missing[kept] == previous[kept]:
            kept += 1
        if kept < max(m, known):
            if len(covariance):
                _retire(root, uses, previous, kept, known, covariance)
            for a in range(kept, m):
                previous[a] = missing[a]
            known = m
            _factor(precision, missing, kept, m, lower)
            if len(covariance) or len(errors):
                _invert(lower, kept, m, root)
            for a in range(np.uint64(m if len(errors) else 0)):
                total = 0.0
                for b in range(a, np.uint64(m)):
                    total += root[a, b] * root[a, b]
                spreads[a] = np.sqrt(total)

        for a in range(np.uint64(m)):
            total, dimension = 0.0, missing[a]
            for b in range(size):
                total -= precision[dimension, b] * out[i, b]
            for b in range(a):
                total -= lower[a, b] * x[b]
            x[a] = total * lower[a, a]
            uses[a] += 1.0
        for a in range(np.uint64(m if len(noise) else 0)):
            x[a] += noise[i, missing[a]]
        for a in range(np.uint64(m if len(errors) else 0)):
            errors[i, missing[a]] = spreads[a]
        for back in range(m):
            last = np.uint64(m - 1 - back)
            solved = out[i, missing[last]] = x[last] * lower[last, last]
            for b in range(last):
                x[b] -= lower[last, b] * solved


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
        _factor(precision, missing, 0, m, lower)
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
            _factor(marginal, own, 0, width, lower)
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
