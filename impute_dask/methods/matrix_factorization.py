from collections.abc import Callable
from functools import partial
from typing import Any

from impute_dask.methods.protocol.low_rank import LowRank, Rank, Settings, Shrinkage, soft
from impute_dask.models.low_rank import Shrink, Tuner


class MatrixFactorization(LowRank):
    """Complete the table as a product of row and column factors, both under a ridge penalty.

    The model of recommenders (Koren, Bell and Volinsky, 2009), solved on a sample and refined on
    all rows. A column that shares no factor with the others is filled with about its mean, and
    too high a rank fits noise.
    """

    name = "matrix_factorization"

    rank: Rank = None
    shrinkage: Shrinkage = None

    def choose(self, tuner: Callable[[], Tuner]) -> tuple[Shrink, Settings]:
        def best_shrinkage(rank: int | None) -> float:
            return self.shrinkage or tuner().best(tuner().shrinkages(), partial(soft, rank=rank))

        if self.rank is not None:
            shrinkage, rank = best_shrinkage(self.rank), self.rank
        else:
            # Either the rank keeps the noise out, or the penalty alone does.
            unlimited = best_shrinkage(None), None
            mild = self.shrinkage or tuner().shrinkages()[4]
            low = tuner().best(tuner().ranks(), partial(soft, mild))
            rivals: list[tuple[float, Any]] = [(best_shrinkage(low), low), unlimited]
            shrinkage, rank = tuner().best(rivals, lambda pair: soft(*pair))
        return soft(shrinkage, rank), {"shrinkage": shrinkage}
