from collections.abc import Callable

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.low_rank import LowRank, Rank, Settings
from impute_dask.models.low_rank import Shrink, Tuner


class IterativeSvd(LowRank):
    """Complete the table from its first principal components, repeated until it converges.

    SVDimpute (Troyanskaya et al., 2001), regularized as by Josse and Husson (2012), solved on a
    sample and refined on all rows. It misses curved relations, and too high a rank fits noise.
    """

    name = "iterative_svd"

    rank: Rank = None
    regularize: bool = Field(
        True,
        description="Take the variance of the dropped components off those that are kept. "
        "Without it, a row with few values can get wild fills.",
    )

    def choose(self, tuner: Callable[[], Tuner]) -> tuple[Shrink, Settings]:
        return self._truncated(self.rank or tuner().best(tuner().ranks(), self._truncated)), {}

    def _truncated(self, rank: int) -> Shrink:
        def shrink(values: np.ndarray, sweep: int) -> tuple[np.ndarray, float]:
            kept, dropped = np.split(values**2, [min(rank, len(values) - 1)])
            # Even the plain form starts out regularized, or its first fills would lead it astray.
            return kept, dropped.mean() * (1 if self.regularize else 0.5**sweep)

        return shrink
