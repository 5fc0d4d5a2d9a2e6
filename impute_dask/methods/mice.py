from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from impute_dask.methods.protocol.modelled import Composed, Donors, Draw, MaxRows
from impute_dask.models.chained.estimator import ChainedEquations, by_kind
from impute_dask.models.chained.samplers import Matching, NormalResiduals
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.gaussian.conditional import ConditionalMeans
from impute_dask.models.gaussian.identities import enforce_identities, named
from impute_dask.models.gaussian.joint import MAX_PASSES
from impute_dask.models.learners.regression import fit_regression
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill

_EM_SWEEPS, _DRAW_SWEEPS = 100, 5


class Mice(Composed):
    """Predict each column from the others, by iterated linear and logistic regressions.

    Without `draw`, each sweep adds the gaps' conditional covariance, as EM does, so on numbers it
    equals `em`. It is solved on sufficient statistics, and all rows count. With `draw` it is
    chained equations (van Buuren and Groothuis-Oudshoorn, 2011): each run draws its own parameters
    and donors, as multiple imputation needs. It misses curved relations and interactions.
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
    max_rows: MaxRows = None
    draw: Draw = False
    donors: Donors = 5

    def estimator(self) -> Estimator:
        if not self.draw:
            return IteratedRegression(self.sweeps or _EM_SWEEPS, self.tolerance, self.max_rows)
        return ChainedEquations(
            sample=SampleSize(self.max_rows),
            learner=by_kind(fit_regression),
            sweeps=self.sweeps or _DRAW_SWEEPS,
            sampler=Matching(self.donors) if self.draw_method == "pmm" else NormalResiduals(),
            draw=True,
        )


@dataclass(frozen=True)
class IteratedRegression(Estimator):
    """EM for a multivariate normal, and a logistic regression for each category."""

    sweeps: int
    tolerance: float
    max_rows: int | None

    def learn(self, data: Data) -> ConditionalMeans:
        return ConditionalMeans.fit(data, self.sweeps, self.tolerance, self.max_rows)

    def relearn(self, model: ConditionalMeans, data: Data) -> ConditionalMeans:
        return model.refitted(data, self.sweeps, self.tolerance)

    def predict(self, model: ConditionalMeans, batch: Batch) -> list[Fill]:
        return enforce_identities(
            model.identities, model.linear.features, batch, model.fills(batch)
        )

    def describe(self, model: ConditionalMeans) -> dict[str, Any]:
        identities = named(model.identities, model.linear.features)
        return model.linear.convergence(self.tolerance) | {"identities": identities}

    def is_parametric(self) -> bool:
        return True

    def max_passes(self) -> int:
        return MAX_PASSES

    def working_memory(self, rows: int, columns: int) -> int:
        return 150 * 2**20 + 40 * columns**2
