from functools import partial

from pydantic import Field

from impute_dask.methods.protocol.modelled import Composed, Donors, Draw, MaxRows
from impute_dask.models.chained.estimator import ChainedEquations, by_kind
from impute_dask.models.chained.samplers import Matching
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.learners.boosting import fit_residual_trees
from impute_dask.models.stacking.column import Budget
from impute_dask.models.stacking.stack import Stacking


class Boost(Composed):
    """Predict each column with gradient-boosted trees, which learn where a missing predictor goes.

    LightGBM's trees (Ke et al., 2017) start from the linear model's guess, and stop growing when
    held-out cells gain no more. They follow curves and interactions, given some hundreds of rows.
    """

    name = "boost"

    rounds: int = Field(400, ge=1, le=10_000, description="The most rounds of trees for a column.")
    learning_rate: float = Field(0.1, gt=0, le=1, description="How much of each tree is added.")
    max_rows: MaxRows = None
    draw: Draw = False
    donors: Donors = 5

    def estimator(self) -> Estimator:
        sample = SampleSize(self.max_rows, 400_000, 3_000, 30_000)
        if not self.draw:
            budget = Budget(0, self.rounds, 0.0, self.learning_rate, 30, False)
            return Stacking(sample=sample, budget=lambda _: budget)
        trees = partial(fit_residual_trees, rounds=self.rounds, rate=self.learning_rate)
        return ChainedEquations(
            sample=sample,
            learner=by_kind(trees),
            sweeps=3,
            sampler=Matching(self.donors),
            draw=True,
        )
