from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.modelled import Modelled
from impute_dask.models.features import Features, refuse_wide, rows_with, sample_rows
from impute_dask.models.gaussian.joint import MAX_PASSES, JointModel
from impute_dask.models.gaussian.normal import Gaussian, with_ridge
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill

_MAX_REPORTED = 50
_ROWS_PER_DIMENSION = 20
"""With fewer, the likeliest covariance overfits."""


class Em(Modelled):
    """Fit a multivariate normal by maximum likelihood, and fill gaps with conditional means.

    Expectation-maximization (Dempster, Laird and Rubin, 1977) converges on a sample and then
    sweeps all rows. Skewed columns and curved relations mislead it. A category takes its likeliest
    indicator.
    """

    name = "em"

    sweeps: int = Field(200, ge=1, le=10_000, description="The most sweeps over the sample.")
    tolerance: float = Field(
        0.005,
        gt=0,
        description="It has converged when a sweep moves no column's predictions by this many "
        "standard deviations. A table that fits in the sample is taken 100 times further.",
    )
    ridge: float | None = Field(
        None,
        ge=1e-12,
        description="Add so much to the variance of each standardized column. Default: 1e-6, or "
        "chosen on held-out cells where there are under 20 rows for each column or level.",
    )

    def learn(self, data: Data) -> JointModel | None:
        features, sample = Features.sampled(data, sample_rows(data))
        if not len(features):
            return None
        refuse_wide(features.widths.sum(), self.name)
        start = Gaussian.independent(features, np.arange(len(features)), features.widths)
        values, is_whole = features.matrix(sample), len(sample) == data.rows
        if self.ridge is not None:
            start = replace(start, ridge=self.ridge)
        elif data.rows < _ROWS_PER_DIMENSION * start.dimensions:
            start = with_ridge(start.maximize(start.expect(values)), values, data.seed)
        model = JointModel(features, [start], np.empty((0, len(features))))
        for _ in range(self.sweeps):
            model = model.sweep_once(values)
            if model.has_converged(self.tolerance / (100 if is_whole else 2)):
                break
        return model if is_whole else model.fit_all_rows(data, values, self.tolerance)

    def predict(self, model: JointModel | None, batch: Batch) -> list[Fill]:
        if model is None:
            return []
        values, gaps = model.features.predictor_matrix(batch)
        rows, position = rows_with(gaps, len(batch))
        (completed, errors), fills = model.complete_with_errors(values, rows), []
        for j, targets in gaps.items():
            feature, at = model.features[j], position[targets]
            if feature.levels is None:
                spread = model.error(j, errors, at)
                fills.append(feature.fill(targets, model.number(j, completed, at), None, spread))
                continue
            shares = model.shares(j, completed, at)
            if shares.shape[1] < len(feature.levels):
                shares = shares[:, :-1]  # all the rare levels together are no one level
            probability = shares.max(axis=1).clip(0.01, 0.99)
            fills.append(feature.fill(targets, shares.round(9).argmax(axis=1), None, probability))
        return fills

    def describe(self, model: JointModel | None) -> dict[str, Any]:
        if model is None:
            return {}
        facts = model.convergence(self.tolerance)
        numbers = np.flatnonzero(~model.features.is_category)
        if len(numbers) > _MAX_REPORTED:
            return facts
        (normal,), scales = model.blocks, model.features.scales[numbers]
        axes = [model.spans[j].start for j in numbers.tolist()]
        with np.errstate(over="ignore", invalid="ignore"):
            covariance = normal.covariance[np.ix_(axes, axes)] * np.outer(scales, scales)
        estimates = {
            "columns": [model.features.names[j] for j in numbers],
            "mean": (normal.mean[axes] * scales + model.features.centers[numbers]).tolist(),
            "covariance": covariance.tolist(),
        }
        return facts | ({"estimates": estimates} if np.isfinite(covariance).all() else {})

    def max_passes(self) -> int:
        return MAX_PASSES

    def working_memory(self, rows: int, columns: int) -> int:
        return 150 * 2**20 + 80 * columns**2
