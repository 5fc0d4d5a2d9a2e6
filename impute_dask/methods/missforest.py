from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from impute_dask.methods.protocol.modelled import Composed, Donors, Draw, MaxRows
from impute_dask.models.chained.chain import Chain
from impute_dask.models.chained.estimator import ChainedEquations, by_kind
from impute_dask.models.chained.samplers import Matching
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.learners.forest import fit_forest, fit_residual_forest
from impute_dask.stats.data import Data

_CELLS = 150_000
_MIN_ROWS = 1_000
_DRAW_SWEEPS = 3


class MissForest(Composed):
    """Predict each column with a random forest, and repeat on the fills until they converge.

    Stekhoven and Bühlmann (2012). It stops when a sweep moves the fills nine tenths as much as the
    one before. Its out-of-bag error is often too low, since the other columns' fills have seen the
    cell: trust the held-out error.
    It is the slowest method to fit, and its saved model can reach a hundred megabytes.
    """

    name = "missforest"
    example: ClassVar[dict[str, Any]] = {"trees": 4, "sweeps": 2}

    trees: int = Field(100, ge=1, le=2_000, description="The trees in each column's forest.")
    sweeps: int | None = Field(
        None, ge=1, le=100, description="The most sweeps. Default: 10, or 3 for draws."
    )
    max_rows: MaxRows = None
    draw: Draw = False
    donors: Donors = 5

    def estimator(self) -> Estimator:
        forest = partial(fit_forest, trees=self.trees)
        numbers = partial(fit_residual_forest, trees=self.trees) if self.draw else forest
        return ChainedForests(
            sample=SampleSize(self.max_rows, _CELLS, _MIN_ROWS, 20_000),
            learner=by_kind(numbers, forest),
            sweeps=self.sweeps or (_DRAW_SWEEPS if self.draw else 10),
            sampler=Matching(self.donors) if self.draw else None,
            draw=self.draw,
            stops_early=not self.draw,
        )

    def memory(self, data_rows: int, columns: int) -> int:
        rows = min(data_rows, self.max_rows or max(_CELLS // max(columns, 1), _MIN_ROWS))
        # Two sweeps' forests are held at once, at about five bytes for each tree and cell.
        return super().memory(data_rows, columns) + 10 * self.trees * rows * columns


class ChainedForests(ChainedEquations):
    def relearn(self, model: Chain | None, data: Data) -> Chain | None:
        """Later sweeps change the error too little to be paid for twice."""
        return replace(self, sweeps=min(self.sweeps, 2)).learn(data)

    def describe(self, model: Chain | None) -> dict[str, Any]:
        if model is None:
            return {}
        names = model.joint.features.names
        errors = {names[j]: e.training_error for j, e in sorted(model.equations.items())}
        return model.describe() | {"out_of_bag": errors}
