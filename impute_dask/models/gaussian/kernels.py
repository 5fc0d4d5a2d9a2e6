"""The E-step of the multivariate normal model: the distribution of a row's gaps, given the rest.

For a normal with precision P, the missing part m of a centred row z has mean -P_mm^-1 P_mo z_o and
covariance P_mm^-1. So a row costs a Cholesky factor as small as its number of gaps.

A missing category is many gaps. But the first rows of a factor depend on the first gaps alone, so a
row reuses them from the row before it, as far as their gaps agree.
"""

import numpy as np

from impute_dask.models.linalg import (
    back_substitute,
    cholesky,
    forward_substitute,
    inlined,
    invert_factor,
    kernel,
)

LEVEL = 2.0
"""The value of a present level, at which an even two-class split has unit variance."""


@kernel
def complete_rows(
    values: np.ndarray,
    rows: np.ndarray,
    order: np.ndarray,
    features: np.ndarray,
    starts: np.ndarray,
    centers: np.ndarray,
    inverse_scales: np.ndarray,
    mean: np.ndarray,
    precision: np.ndarray,
    out: np.ndarray,
    covariance: np.ndarray,
    errors: np.ndarray,
    noise: np.ndarray,
) -> None:
    """Write each row into `out`, standardized and centred, with its gaps at their expectation.

    Feature j takes the dimensions from `starts[j]` to `starts[j + 1]`. An inverse scale of 0 marks
    a category, which is dummy-coded as by `features.one_hot`, times `LEVEL`. Unless `covariance` is
    empty, the gaps' covariances are added to its upper triangle. Unless `errors` is empty, it gets
    their standard deviations. Unless `noise` is empty, it holds a standard normal number for each
    gap, which turns the expectations into one joint draw. The rows are taken in the given `order`,
    which decides the time and no row's result.
    """
    d, size = len(mean), np.uint64(len(mean))
    missing, previous, factored = np.zeros(d + 3, np.uint32), np.zeros(d + 3, np.uint32), 0
    lower, root, x = np.empty((d, d)), np.zeros((d + 3, d)), np.empty(d)
    uses, deviations = np.zeros(d), np.empty(d)
    for step in range(len(order) + 1):
        # One more step, without gaps, flushes the covariance of the last rows.
        is_row, m = step < len(order), 0
        i = np.uint64(order[step] if is_row else 0)
        for j in range(len(features) if is_row else 0):
            value, first = values[features[j], np.uint64(rows[i])], starts[j]
            if inverse_scales[j] != 0.0:
                is_gap = value != value
                standard = (value - centers[j]) * inverse_scales[j]
                out[i, first] = 0.0 if is_gap else standard - mean[first]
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
        while kept < min(m, factored) and missing[kept] == previous[kept]:
            kept += 1
        if kept < max(m, factored):
            if len(covariance):
                _flush_covariance(root, uses, previous, kept, factored, covariance)
            for a in range(kept, m):
                previous[a] = missing[a]
            factored = m
            cholesky(precision, missing, kept, m, lower)
            if len(covariance) or len(errors):
                invert_factor(lower, kept, m, root)
            for a in range(np.uint64(m if len(errors) else 0)):
                total = 0.0
                for b in range(a, np.uint64(m)):
                    total += root[a, b] * root[a, b]
                deviations[a] = np.sqrt(total)

        for a in range(np.uint64(m)):
            total, dimension = 0.0, missing[a]
            for b in range(size):
                total -= precision[dimension, b] * out[i, b]
            x[a] = total
            uses[a] += 1.0
        forward_substitute(lower, x, m)
        for a in range(np.uint64(m if len(noise) else 0)):
            x[a] += noise[i, missing[a]]
        for a in range(np.uint64(m if len(errors) else 0)):
            errors[i, missing[a]] = deviations[a]
        back_substitute(lower, x, m)
        for a in range(np.uint64(m)):
            out[i, missing[a]] = x[a]


@kernel
def leave_out(
    is_gap: np.ndarray,
    starts: np.ndarray,
    precision: np.ndarray,
    scores: np.ndarray,
    completed: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Replace each observed feature of the completed rows by its expectation given the others.

    The observed part has the precision Q = P_oo - P_om P_mm^-1 P_mo, and feature j lies
    Q_jj^-1 (P z)_j from its expectation. `scores` is P z. So one factor serves all of a row.
    """
    d = len(precision)
    missing, identity = np.empty(d, np.uint32), np.arange(d).astype(np.uint32)
    lower, solved, marginal = np.empty((d, d)), np.empty((d, d)), np.empty((d, d))
    for i in range(len(completed)):
        m = 0
        for j in np.flatnonzero(is_gap[i]):
            for a in range(starts[j], starts[j + 1]):
                missing[m] = a
                m += 1
        cholesky(precision, missing, 0, m, lower)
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
                    u, v = identity[first + a], identity[first + b]
                    rest = precision[u, v]
                    for k in range(m):
                        rest -= solved[k, u] * solved[k, v]
                    marginal[a, b] = rest
            cholesky(marginal, identity, 0, width, lower)
            x = scores[i, first : first + width]
            forward_substitute(lower, x, width)
            back_substitute(lower, x, width)
            for a in range(width):
                completed[i, first + a] -= x[a]
            errors[i, first] = lower[0, 0]


@inlined
def _flush_covariance(
    root: np.ndarray,
    uses: np.ndarray,
    missing: np.ndarray,
    kept: int,
    m: int,
    covariance: np.ndarray,
) -> None:
    """Add what columns `kept` to `m` of W contribute to P_mm^-1 = W W', times their `uses`."""
    for a in range(0, m if kept < m else 0, 4):
        p, q, r, s = np.uint64(a), np.uint64(a + 1), np.uint64(a + 2), np.uint64(a + 3)
        for b in range(np.uint64(min(a + 4, m))):
            w = x = y = z = 0.0
            for k in range(np.uint64(max(a, kept)), np.uint64(m)):
                shared = root[b, k] * uses[k]
                w, x = w + root[p, k] * shared, x + root[q, k] * shared
                y, z = y + root[r, k] * shared, z + root[s, k] * shared
            # Rows of W beyond m are zero here, so they add nothing wherever they point.
            row = missing[b]
            covariance[row, missing[p]] += w
            covariance[row, missing[q]] += x
            covariance[row, missing[r]] += y
            covariance[row, missing[s]] += z
    for k in range(kept, m):
        uses[k] = 0.0
