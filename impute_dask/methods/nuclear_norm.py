from collections.abc import Callable

import numpy as np

from impute_dask.methods.protocol.low_rank import LowRank, Settings
from impute_dask.models.low_rank import Shrink, Tuner


class NuclearNorm(LowRank):
    """Choose the fills that give the table the least sum of singular values.

    It recovers a noise-free matrix of low rank exactly (Candès and Recht, 2009), but takes all
    noise for signal. Solved by reweighted least squares on a sample, and refined on all rows.
    """

    name = "nuclear_norm"

    def choose(self, tuner: Callable[[], Tuner]) -> tuple[Shrink, Settings]:
        return _vanishing, {}


def _vanishing(values: np.ndarray, sweep: int) -> tuple[np.ndarray, float]:
    """The limit of soft_impute as its shrinkage goes to zero (Mohan and Fazel, 2012)."""
    return values, 0.1 * values[0] * 0.85**sweep
