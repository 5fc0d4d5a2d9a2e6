"""Tells a real unevenness in gaps from chance.

A profile makes thousands of tests, on any number of rows. So a finding must be beyond chance after
a Bonferroni correction, and its caller asks that it be large enough to matter as well.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, xlogy

LEVEL = 1e-5
"""The chance of a false alarm, for each family of tests."""


def entropy(gaps: ArrayLike, rows: ArrayLike) -> np.ndarray:
    """The nats that it takes to say which of the rows have the gaps."""
    rest = np.subtract(rows, gaps)
    return xlogy(rows, rows) - xlogy(gaps, gaps) - xlogy(rest, rest)


def is_uneven(
    gaps: ArrayLike, rows: ArrayLike, all_gaps: ArrayLike, all_rows: int, tests: int
) -> np.ndarray:
    """Whether some rows have another share of gaps than the rest.

    The information that the split gives bounds the tail (Chernoff), however small the counts.
    """
    rest = entropy(np.subtract(all_gaps, gaps), np.subtract(all_rows, rows))
    return entropy(all_gaps, all_rows) - entropy(gaps, rows) - rest > np.log(2 * tests / LEVEL)


def is_never_observed(rows: ArrayLike, all_gaps: int, all_rows: int, tests: int) -> np.ndarray:
    """Whether so many rows, drawn at random, would hardly ever all be gaps (hypergeometric)."""
    rows = np.minimum(rows, all_gaps)
    among_gaps, among_all = (gammaln(n + 1) - gammaln(n - rows + 1) for n in (all_gaps, all_rows))
    return among_gaps - among_all < np.log(LEVEL / tests)
