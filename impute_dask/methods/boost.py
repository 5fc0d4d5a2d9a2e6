from functools import partial

from pydantic import Field

from impute_dask.methods.protocol.blended import Blended
from impute_dask.models.chained.fitting import ChainSettings
from impute_dask.models.learners.boosting import fit_residual_trees
from impute_dask.models.stacking.column import Budget
from impute_dask.stats.data import Data


class Boost(Blended):
    """Predict each column with gradient-boosted trees, which learn where a missing predictor goes.

    LightGBM's trees (Ke et al., 2017) start from the linear model's guess, and stop growing when
    held-out cells gain no more. They follow curves and interactions, given some hundreds of rows.
    """

    name = "boost"

    rounds: int = Field(400, ge=1, le=10_000, description="The most rounds of trees for a column.")
    learning_rate: float = Field(0.1, gt=0, le=1, description="How much of each tree is added.")

    def budget(self, rows: int) -> Budget:
        return Budget(0, self.rounds, 0.0, self.learning_rate, least_for_trees=30, is_thrifty=False)

    def plan(self, data: Data) -> ChainSettings:
        learner = partial(fit_residual_trees, rounds=self.rounds, rate=self.learning_rate)
        return ChainSettings(
            learner, 3, self.sample_size(data, 400_000, 3_000, 30_000), True, self.donors
        )
