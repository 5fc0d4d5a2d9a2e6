from typing import Any

from pydantic import Field

from impute_dask.learning.best_guess import BestGuess
from impute_dask.learning.linear import MOST_PASSES
from impute_dask.methods.protocol.modelled import Modelled
from impute_dask.statistics.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill


class Mice(Modelled):
    """Predict each column from the others, by iterated linear and logistic regressions.

    Chained equations (van Buuren and Groothuis-Oudshoorn, 2011), solved on sufficient statistics
    so that all rows count. It misses curved relations and interactions.
    """

    name = "mice"

    sweeps: int = Field(100, ge=1, le=10_000, description="The most sweeps over the sample.")
    tolerance: float = Field(
        0.01,
        gt=0,
        description="A column has converged when a sweep moves its predictions by less than "
        "this many standard deviations.",
    )

    def learn(self, data: Data) -> BestGuess:
        return BestGuess.fit(data, self.sweeps, self.tolerance)

    def predict(self, model: BestGuess, batch: Batch) -> list[Fill]:
        return model.fills(batch)

    def describe(self, model: BestGuess) -> dict[str, Any]:
        names = model.linear.features.names
        identities = [[names[j] for j in identity.features] for identity in model.identities]
        return model.linear.convergence(self.tolerance) | {"identities": identities}

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 0, MOST_PASSES

    def memory(self, data_rows: int, columns: int) -> int:
        return 150 * 2**20 + 40 * columns**2
