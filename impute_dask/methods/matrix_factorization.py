from collections.abc import Callable
from functools import partial

from impute_dask.learning.low_rank.solver import HeldOut, Shrink
from impute_dask.methods.protocol.low_rank import LowRank, Rank, Settings, Shrinkage, soft


class MatrixFactorization(LowRank):
    """Complete the table as a product of row and column factors, both under a ridge penalty.

    The model of recommenders (Koren, Bell and Volinsky, 2009), solved on a sample and refined on
    all rows. A column that shares no factor with the others is filled with about its mean, and
    too high a rank fits noise.
    """

    name = "matrix_factorization"

    rank: Rank = None
    shrinkage: Shrinkage = None

    def choose(self, held_out: Callable[[], HeldOut]) -> tuple[Shrink, Settings]:
        rank, shrinkage = self.rank, self.shrinkage
        if rank is None:
            mild = shrinkage or held_out().shrinkages()[4]
            rank = held_out().best(held_out().ranks(), partial(soft, mild))
        if shrinkage is None:
            shrinkage = held_out().best(held_out().shrinkages(), partial(soft, rank=rank))
        return soft(shrinkage, rank), {"shrinkage": shrinkage}
