"""Methods that take the table for a matrix of low rank."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.modelled import Modelled
from impute_dask.models.features import Embedding, refuse_wide, sample_matrix
from impute_dask.models.linalg import Gram
from impute_dask.models.low_rank import Biscale, Factors, Shrink, Tuner
from impute_dask.models.validation import HiddenCells
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored

_MAX_PASSES = 3
_PASS_TOLERANCE = 300
"""Times `tolerance`. The first pass moves the moments by the sample's error, and corrects that."""

Rank = Annotated[
    int | None,
    Field(ge=1, description="How many components to keep. Default: chosen on held-out cells."),
]
Shrinkage = Annotated[
    float | None,
    Field(
        gt=0,
        description="Lower each singular value by this, times the root of the number of rows. "
        "Default: chosen on held-out cells.",
    ),
]
Settings = dict[str, Any]


@stored("low-rank", "design biscale factors settings passes")
class Completion:
    design: Embedding
    biscale: Biscale | None
    factors: Factors
    settings: Settings
    passes: int = 0

    def gram(self, batch: Batch) -> Gram:
        points = self.design.points(self.design.features.matrix(batch))
        if self.biscale:
            self.biscale.standardize(points)
        return self.factors.gram(points)

    def complete(self, points: np.ndarray) -> np.ndarray:
        if self.biscale is None:
            return self.factors.complete(points)
        levels, spreads = self.biscale.standardize(points)
        completed = self.factors.complete(points)
        completed[self.biscale.axes] = completed[self.biscale.axes] * spreads + levels
        return completed


class LowRank(Modelled):
    """Does the sweeps, so that a subclass only chooses how to shrink a spectrum."""

    standardize: bool = Field(
        True, description="Centre and scale each column. Turn it off only if all share a unit."
    )
    biscale: bool = Field(
        False, description="Centre and scale each row too, for ratings and the like."
    )
    sweeps: int = Field(200, ge=1, le=100_000, description="The most sweeps over the sample.")
    tolerance: float = Field(
        1e-4,
        gt=0,
        description="It has converged when a sweep moves the columns' second moments by less "
        "than this share.",
    )

    @abstractmethod
    def choose(self, tuner: Callable[[], Tuner]) -> tuple[Shrink, Settings]:
        """By the options, or by what does best where they are open. Settings are reported."""

    def learn(self, data: Data) -> Completion | None:
        features, values = sample_matrix(data)
        if len(features) < 2 or not features.predicts.any() or not values.shape[1]:
            return None
        design = Embedding.of(features, self.standardize)
        refuse_wide(design.dimensions, self.name)
        points = design.points(values)
        biscale = Biscale.fit(points, design.is_number) if self.biscale else None
        if biscale:
            biscale.standardize(points)

        tuner = cache(
            lambda: Tuner(HiddenCells(points, design.axis_features, data.seed), self.standardize)
        )
        shrink, settings = self.choose(tuner)
        is_warm = tuner.cache_info().currsize
        start = tuner().factors if is_warm else Factors.start(points, self.standardize)
        factors = start.iterate(points, shrink, self.sweeps, self.tolerance)
        model = Completion(design, biscale, factors, settings)
        for passes in range(1, _MAX_PASSES + 1 if values.shape[1] < data.rows else 0):
            factors = model.factors.sweep_once(
                data.reduce(model.gram, Gram.merge, features.names), shrink
            )
            model = replace(
                model, factors=replace(factors, change=model.factors.change), passes=passes
            )
            if factors.change <= _PASS_TOLERANCE * self.tolerance:
                break
        return model

    def predict(self, model: Completion | None, batch: Batch) -> list[Fill]:
        return model.design.fills(batch, model.complete) if model else []

    def describe(self, model: Completion | None) -> dict[str, Any]:
        if model is None:
            return {}
        return model.settings | {
            "rank": model.factors.rank,
            "sweeps": model.factors.sweeps - model.passes,
            "passes": model.passes,
            "converged": model.factors.change <= self.tolerance,
        }

    def max_passes(self) -> int:
        return _MAX_PASSES

    def working_memory(self, rows: int, columns: int) -> int:
        return 150 * 2**20 + 120 * columns**2


def soft(shrinkage: float, rank: int | None = None) -> Shrink:
    """For half the squared error on the known cells, plus `shrinkage` times the nuclear norm."""
    return lambda values, _: (values[:rank], shrinkage)
