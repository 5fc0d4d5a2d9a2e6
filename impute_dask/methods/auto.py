from typing import Literal

from pydantic import Field

from impute_dask.methods.mice import Mice
from impute_dask.methods.protocol.modelled import Composed, Donors, Draw, MaxRows
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.stacking.column import Budget
from impute_dask.models.stacking.stack import Stacking

_LARGE = 500_000
"""Beyond so many rows, filling takes longer than fitting, so a slow model must gain more."""


class Auto(Composed):
    """For each column, stack the models that do best on held-out cells.

    Stacked regression (Breiman, 1996). The candidates are the mean or mode, a linear model,
    neighbours under a learnt metric, and boosted trees. The manifest tells what was chosen and the
    error to expect. A saved model that uses neighbours holds real rows. Draws are those of `mice`.
    """

    name = "auto"

    models: list[Literal["neighbours", "trees"]] = Field(
        ["neighbours", "trees"],
        description="What to try besides the mean or mode and the linear model.",
    )
    max_rows: MaxRows = None
    draw: Draw = False
    donors: Donors = 5

    def estimator(self) -> Estimator:
        if self.draw:
            return Mice(draw=True, donors=self.donors, max_rows=self.max_rows).estimator()
        sample = SampleSize(self.max_rows, 400_000, 3_000, 30_000)
        return Stacking(sample=sample, budget=self._budget)

    def _budget(self, rows: int) -> Budget:
        donors, rounds, gain = (12_000, 400, 0.004) if rows <= _LARGE else (4_000, 150, 0.03)
        donors *= "neighbours" in self.models
        rounds *= "trees" in self.models
        return Budget(donors, rounds, gain)
