from typing import Any, Literal

from pydantic import Field

from impute_dask.methods.protocol.chained import Chained
from impute_dask.methods.protocol.modelled import Modelled
from impute_dask.models.chained.fitting import ChainSettings
from impute_dask.models.constraints.identities import named
from impute_dask.models.gaussian.conditional import ConditionalMeans
from impute_dask.models.gaussian.joint import MAX_PASSES
from impute_dask.models.learners.regression import fit_regression
from impute_dask.models.validation import HeldOut
from impute_dask.stats.data import Data

_GUESS_SWEEPS, _DRAW_SWEEPS = 100, 5


class Mice(Chained):
    """Predict each column from the others, by iterated linear and logistic regressions.

    Chained equations (van Buuren and Groothuis-Oudshoorn, 2011), solved on sufficient statistics
    so that all rows count. It misses curved relations and interactions. With `draw`, each run draws
    its own parameters and donors, as multiple imputation needs.
    """

    name = "mice"

    draw_method: Literal["pmm", "normal"] = Field(
        "pmm",
        description="How a number is drawn. pmm (predictive mean matching) takes an observed "
        "value. normal draws from the Bayesian regression, and may leave the observed range.",
    )
    sweeps: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="The most sweeps over the sample. Default: 100, or 5 for draws.",
    )
    tolerance: float = Field(
        0.01,
        gt=0,
        description="A column has converged when a sweep moves its predictions by less than "
        "this many standard deviations.",
    )

    def plan(self, data: Data) -> ChainSettings:
        rows = self.sample_size(data, 1_000_000, 4_000, 50_000)
        donors = self.donors if self.draw_method == "pmm" else None
        return ChainSettings(fit_regression, self.sweeps or _DRAW_SWEEPS, rows, True, donors)

    def learn(self, data: Data) -> Any:
        if self.draw:
            return super().learn(data)
        return ConditionalMeans.fit(
            data, self.sweeps or _GUESS_SWEEPS, self.tolerance, self.max_rows
        )

    def relearn(self, model: Any, data: Data) -> Any:
        if self.draw:
            return self.learn(data)
        return model.refitted(data, self.sweeps or _GUESS_SWEEPS, self.tolerance)

    def learn_and_try(self, data: Data) -> tuple[Any, dict[str, HeldOut]]:
        # Best guesses learn from all rows, so there are none to spare.
        return super().learn_and_try(data) if self.draw else Modelled.learn_and_try(self, data)

    def describe(self, model: Any) -> dict[str, Any]:
        if self.draw:
            return super().describe(model)
        identities = named(model.identities, model.linear.features)
        return model.linear.convergence(self.tolerance) | {"identities": identities}

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 0, MAX_PASSES

    def memory(self, data_rows: int, columns: int) -> int:
        return 150 * 2**20 + 40 * columns**2
