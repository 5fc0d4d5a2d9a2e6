from typing import Literal

from pydantic import Field

from impute_dask.methods.mice import Mice
from impute_dask.methods.protocol.blended import Blended
from impute_dask.models.chained.fitting import ChainSettings
from impute_dask.models.stacking.column import Budget
from impute_dask.stats.data import Data

_LARGE = 500_000
"""Beyond so many rows, filling takes longer than fitting, so a slow model must gain more."""


class Auto(Blended):
    """Blend, for each column, the models that do best on held-out cells.

    The candidates are the mean or mode, a linear model, neighbours under a learnt metric, and
    boosted trees. The manifest tells what was chosen and the error to expect. A saved model that
    uses neighbours holds real rows. Draws are those of `mice`.
    """

    name = "auto"

    models: list[Literal["neighbours", "trees"]] = Field(
        ["neighbours", "trees"],
        description="What to try besides the mean or mode and the linear model.",
    )

    def budget(self, rows: int) -> Budget:
        donors, rounds, gain = (12_000, 400, 0.004) if rows <= _LARGE else (4_000, 150, 0.03)
        return Budget(
            donors=donors * ("neighbours" in self.models),
            rounds=rounds * ("trees" in self.models),
            least_gain=gain,
        )

    def plan(self, data: Data) -> ChainSettings:
        return Mice(draw=self.draw, donors=self.donors, max_rows=self.max_rows).plan(data)
