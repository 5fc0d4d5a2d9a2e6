from collections.abc import Callable

from impute_dask.methods.protocol.low_rank import LowRank, Settings, Shrinkage, soft
from impute_dask.models.low_rank import Shrink, Tuner


class SoftImpute(LowRank):
    """Complete the table by shrinking all its singular values by the same amount.

    The convex problem of Mazumder, Hastie and Tibshirani (2010), solved on a sample and refined on
    all rows. It suits many columns driven by few factors. It misses curved relations, and it pulls
    fills towards the mean.
    """

    name = "soft_impute"

    shrinkage: Shrinkage = None

    def choose(self, tuner: Callable[[], Tuner]) -> tuple[Shrink, Settings]:
        shrinkage = self.shrinkage or tuner().best(tuner().shrinkages(), soft)
        return soft(shrinkage), {"shrinkage": shrinkage}
