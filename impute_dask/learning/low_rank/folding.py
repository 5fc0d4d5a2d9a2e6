"""Folds rows into column factors B: a ridge regression of each row's known cells on them."""

import numpy as np

from impute_dask.learning.kernel import kernel


@kernel
def fold_in(points: np.ndarray, factors: np.ndarray, floor: float, precision: np.ndarray) -> None:
    """Replace the gaps m of each centred point z by B_m (B_o'B_o + floor I)^-1 B_o' z_o.

    With P = (BB' + floor I)^-1 that equals -P_mm^-1 P_mo z_o. The first system is as large as the
    rank and the second as the gaps, and each row solves whichever is less work.
    """
    d, rank = factors.shape
    system, x, z = np.empty((d, d)), np.empty(d), np.empty(d)
    missing = np.empty(d, np.uint32)
    for i in range(points.shape[1]):
        m = 0
        for j in range(d):
            value = points[j, i]
            z[j], missing[m] = value if value == value else 0.0, j
            m += value != value
        by_rank = rank**2 * (3 * (d - m) + rank) < m * (m**2 + 6 * d)
        size = rank if by_rank else m
        if by_rank:
            system[:rank, :rank], x[:rank] = 0.0, 0.0
            for j in range(d):
                for a in range(rank if points[j, i] == points[j, i] else 0):
                    x[a] += factors[j, a] * z[j]
                    for b in range(a + 1):
                        system[a, b] += factors[j, a] * factors[j, b]
            for a in range(rank):
                system[a, a] += floor
        else:
            for a in range(m):
                total, own = 0.0, missing[a]
                for j in range(d):
                    total -= precision[own, j] * z[j]
                x[a] = total
                for b in range(a + 1):
                    system[a, b] = precision[own, missing[b]]

        # Cholesky in place, with the reciprocals on the diagonal, and both substitutions.
        for a in range(size):
            for b in range(a + 1):
                rest = system[a, b]
                for k in range(b):
                    rest -= system[a, k] * system[b, k]
                system[a, b] = rest * system[b, b] if b < a else 1 / np.sqrt(max(rest, 1e-300))
            for b in range(a):
                x[a] -= system[a, b] * x[b]
            x[a] *= system[a, a]
        for a in range(size - 1, -1, -1):
            x[a] *= system[a, a]
            for b in range(a):
                x[b] -= system[a, b] * x[a]

        for a in range(m):
            total = 0.0 if by_rank else x[a]
            for b in range(rank if by_rank else 0):
                total += factors[missing[a], b] * x[b]
            points[missing[a], i] = total
