from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.modelled import Modelled
from impute_dask.models.estimator import VALIDATION_ROWS, Validated, predict_hidden
from impute_dask.models.features import Features, sample_rows
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.knn import search as donors
from impute_dask.models.knn.search import CompletedSpace, ObservedSpace, Space
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.stored import LazyArtifact, stored

_DEFAULT_DONORS = 1_000_000
_EXACT_VALIDATION_ROWS = 1_200
_MIN_SPREAD = 0.25
"""In standard deviations; a rule of thumb, since a few donors can agree by chance."""


@stored("knn", "space shards donors")
class Neighbourhood:
    space: Space
    shards: list[LazyArtifact[donors.Shard]]
    donors: int


class Knn(Modelled):
    """Average the k most similar rows that have the value; for a category, let them vote.

    It follows curved relations (Troyanskaya et al., 2001), but irrelevant columns blur which rows
    are similar. The saved model holds real rows.
    """

    name = "knn"

    k: int = Field(5, ge=1, le=200, description="How many donors make each fill.")
    weights: Literal["uniform", "distance"] = Field(
        "uniform", description="Weigh donors equally, or by the inverse of their distance."
    )
    scale: bool = Field(True, description="Measure each number in its standard deviations.")
    search: Literal["indexed", "exact"] = Field(
        "indexed",
        description="indexed completes rows with a linear model and searches a tree. exact "
        "compares every pair on the columns both have, as scikit-learn does.",
    )
    max_donors: Annotated[int, Field(ge=1)] | Literal["all"] | None = Field(
        None,
        description="Sample about so many donors, or `all`. Default: 1,000,000, or 24 million "
        "cells' worth in a table of more than 24 columns and category levels.",
    )

    def learn(self, data: Data) -> Neighbourhood | None:
        features, sample = Features.sampled(data, sample_rows(data))
        if not features.predicts.any():
            return None
        space: Space = ObservedSpace(features, self.scale)
        if self.search == "indexed":
            values = features.matrix(sample)
            linear = JointModel.on_sample(features, values, data.seed, sweeps=15, tolerance=0.01)
            space = CompletedSpace.fit(
                linear, values, self.scale, candidates=max(1000, 50 * self.k)
            )
        count = self._donors(data.rows, max(len(features), space.dimensions))
        return Neighbourhood(space, donors.collect(data, space, count), count)

    def learn_and_validate(self, data: Data, columns: Sequence[str]) -> Validated:
        """Leave-one-out: a row that may not be its own donor needs no second model."""
        model, sample = self.learn(data), data.sample(VALIDATION_ROWS, columns)
        rows = _EXACT_VALIDATION_ROWS if self.search == "exact" else 2 * VALIDATION_ROWS
        predict = partial(self.predict, model, are_donors=True)
        return model, predict_hidden(predict, data, sample, columns, rows)

    def predict(
        self, model: Neighbourhood | None, batch: Batch, are_donors: bool = False
    ) -> list[Fill]:
        if model is None:
            return []
        features, fills = model.space.features, []
        evidence, gaps = features.predictor_matrix(batch)
        found = donors.search(model.space, model.shards, evidence, gaps, self.k + are_donors)
        for j, nearest in found.items():
            nearest = nearest.without(batch.ordinals[gaps[j]]) if are_donors else nearest
            is_donor = nearest.squares < np.inf
            weights = self._weights(nearest.squares, is_donor)
            values, feature = np.where(is_donor, nearest.values, 0), features[j]
            estimates, uncertainty = (
                _average(values, weights, feature.scale)
                if feature.levels is None
                else _vote(values, weights)
            )
            ordinals = np.where(weights > 0, nearest.ordinals, -1)
            fill = feature.fill(gaps[j], estimates, ordinals, uncertainty)
            fills.append(fill.subset(is_donor[:, 0]))
        return fills

    def describe(self, model: Neighbourhood | None) -> dict[str, Any]:
        return {"holds_real_rows": model.donors} if model else {}

    def max_passes(self) -> int:
        return 1

    def working_memory(self, rows: int, columns: int) -> int:
        cells = min(self._donors(rows, columns) * columns, donors.SHARD_CELLS)
        found = min(rows * columns // 4, 2_000_000) * self.k
        return 150 * 2**20 + 28 * cells + 20 * found

    def _donors(self, rows: int, columns: int) -> int:
        if self.max_donors is None:
            return min(rows, _DEFAULT_DONORS, donors.SHARD_CELLS // max(columns, 1))
        return rows if self.max_donors == "all" else min(rows, self.max_donors)

    def _weights(self, squares: np.ndarray, is_donor: np.ndarray) -> np.ndarray:
        if self.weights == "uniform":
            return is_donor
        # Donors at distance zero share all the weight.
        inverse = 1 / np.sqrt(np.maximum(squares, 1e-30), dtype=float)
        return np.where(squares[:, :1] == 0, squares == 0, inverse)


def _totals(weights: np.ndarray) -> np.ndarray:
    totals = np.einsum("ij->i", weights, dtype=float)
    return np.where(totals > 0, totals, 1)


def _average(
    values: np.ndarray, weights: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """The donors' mean, and how far they lie from it."""
    totals = _totals(weights)
    means = np.einsum("ij,ij->i", values, weights) / totals
    offsets = (values - means[:, None]) / scale
    squares = np.einsum("ij,ij,ij->i", offsets, offsets, weights) / totals
    return means, np.sqrt(squares + _MIN_SPREAD**2) * scale


def _vote(codes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class with the most weight (of tied classes, the nearest donor's), and its share."""
    support = np.stack([((codes == one[:, None]) * weights).sum(axis=1) for one in codes.T], axis=1)
    winners, k = (np.arange(len(codes)), support.argmax(axis=1)), codes.shape[1]
    return codes[winners], support[winners] / _totals(weights) * (k + 0.5) / (k + 1)
