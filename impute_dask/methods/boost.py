from functools import partial

from pydantic import Field

from impute_dask.learning.blend.column_fitting import Effort
from impute_dask.learning.chain.fitting import Plan
from impute_dask.learning.chain.trees import boost_trees
from impute_dask.methods.protocol.blended import Blended
from impute_dask.statistics.data import Data


class Boost(Blended):
    """Predict each column with gradient-boosted trees, which learn where a missing predictor goes.

    LightGBM's trees (Ke et al., 2017) start from the linear model's guess, and stop growing when
    held-out cells gain no more. They follow curves and interactions, given some hundreds of rows.
    """

    name = "boost"

    rounds: int = Field(400, ge=1, le=10_000, description="The most rounds of trees for a column.")
    learning_rate: float = Field(0.1, gt=0, le=1, description="How much of each tree is added.")

    def effort(self, rows: int) -> Effort:
        return Effort(0, self.rounds, 0.0, self.learning_rate, least_for_trees=30, is_thrifty=False)

    def plan(self, data: Data) -> Plan:
        learner = partial(boost_trees, rounds=self.rounds, rate=self.learning_rate)
        return Plan(learner, 3, self.sample_size(data, 400_000, 3_000, 30_000), True, self.donors)
