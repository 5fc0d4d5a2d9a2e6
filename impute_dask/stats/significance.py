"""Significance tests on counts of gaps. Every run imports this module, so it avoids SciPy.

A profile makes thousands of tests, on any number of rows. So a finding must be significant after
a Bonferroni correction, and its caller also requires a minimum effect size.
"""

from math import lgamma, log

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 1e-5
"""The family-wise error rate. A rule of thumb, low enough that random gaps raise no alarm."""


def entropy(gaps: ArrayLike, rows: ArrayLike) -> np.ndarray:
    """The binary entropy of the missing share, in nats, times the number of rows."""
    return _n_log_n(rows) - _n_log_n(gaps) - _n_log_n(np.subtract(rows, gaps))


def is_uneven(
    gaps: ArrayLike, rows: ArrayLike, all_gaps: ArrayLike, all_rows: int, tests: int
) -> np.ndarray:
    """Whether the missing share of some rows differs significantly from that of the rest.

    A likelihood-ratio test with a Chernoff bound on its tail, valid however small the counts.
    """
    rest = entropy(np.subtract(all_gaps, gaps), np.subtract(all_rows, rows))
    return entropy(all_gaps, all_rows) - entropy(gaps, rows) - rest > np.log(2 * tests / LEVEL)


def is_all_missing_significant(rows: int, all_gaps: int, all_rows: int, level: float) -> bool:
    """Hypergeometric test: whether `rows` random rows are all gaps with probability < `level`."""
    rows = min(rows, all_gaps)
    among_gaps, among_all = (lgamma(n + 1) - lgamma(n - rows + 1) for n in (all_gaps, all_rows))
    return among_gaps - among_all < log(level)


def _n_log_n(counts: ArrayLike) -> np.ndarray:
    return np.multiply(counts, np.log(np.maximum(counts, 1)))
