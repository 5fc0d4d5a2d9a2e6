"""Stacking as an estimator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from impute_dask.models.constraints.identities import enforce_identities
from impute_dask.models.estimator import SampledEstimator, Validated
from impute_dask.models.stacking.column import Budget
from impute_dask.models.stacking.stack import Stack, fit_stack
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill


@dataclass(frozen=True, kw_only=True)
class Stacking(SampledEstimator):
    """It makes no draws: cells drawn one by one would lose their ties to each other."""

    budget: Callable[[int], Budget]
    """What to try for each column of a dataset of so many rows."""

    def learn(self, data: Data) -> Stack | None:
        return self.learn_and_validate(data, [])[0]

    def learn_and_validate(self, data: Data, columns: Sequence[str]) -> Validated:
        """The fit is cross-validated, so no second model is needed."""
        return fit_stack(data, self.sample.rows(data), self.budget(data.rows))

    def predict(self, model: Stack | None, batch: Batch) -> list[Fill]:
        if model is None:
            return []
        return enforce_identities(
            model.identities, model.linear.features, batch, model.fills(batch)
        )
