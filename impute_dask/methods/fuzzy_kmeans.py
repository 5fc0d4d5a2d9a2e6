from typing import Any

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.modelled import Modelled
from impute_dask.models.features import Embedding, sample_matrix
from impute_dask.models.fuzzy import Clusters
from impute_dask.models.validation import HiddenCells
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill

_FUZZINESS = (2.0, 1.5, 1.3, 1.15, 1.08)
"""The more columns, the lower it must be, or all centres end at the mean."""
_TRIAL_SWEEPS = 40


class FuzzyKmeans(Modelled):
    """Fill with the centres of clusters, weighted by the row's membership and their sizes.

    Fuzzy c-means (Li et al., 2004) is fitted on a sample of up to 20,000 rows. It suits data that
    falls into a few types. Where the clusters say little of a column, its fills stay near the
    mean. An outlier distorts the fills near it.
    """

    name = "fuzzy_kmeans"

    clusters: int = Field(16, ge=1, le=1_000, description="How many centres to fit.")
    fuzziness: float | None = Field(
        None,
        ge=1.01,
        le=10,
        description="Near 1 a row belongs to one cluster; higher, to all of them alike. "
        "Default: chosen on held-out cells.",
    )
    sweeps: int = Field(100, ge=1, le=10_000, description="The most sweeps over the sample.")
    tolerance: float = Field(
        0.003,
        gt=0,
        description="It has converged when no centre moves by this many standard deviations.",
    )

    def learn(self, data: Data) -> tuple[Embedding, Clusters] | None:
        features, values = sample_matrix(data)
        if not features.predicts.any():
            return None
        design = Embedding.of(features)
        points, is_predictor = design.points(values), features.predicts[design.axis_features]
        points = points[:, ~np.isnan(points[is_predictor]).all(axis=0)]
        if not points.size:
            return None
        # With a cluster for every few rows, a row would be filled from itself.
        count = min(self.clusters, max(points.shape[1] // 2, 1))

        def fit(points: np.ndarray, fuzziness: float, sweeps: int, tolerance: float) -> Clusters:
            clusters = Clusters.fit(
                points, is_predictor, count, fuzziness, sweeps, tolerance, data.seed
            )
            return clusters.calibrated(points, is_predictor, design.starts)

        fuzziness = self.fuzziness
        if fuzziness is None:
            hidden = HiddenCells(points, design.axis_features, data.seed)
            predictors = np.where(is_predictor[:, None], hidden.masked, np.nan)
            candidates = (
                fit(hidden.masked, value, _TRIAL_SWEEPS, self.tolerance) for value in _FUZZINESS
            )
            fuzziness = min(
                candidates, key=lambda t: round(hidden.loss(t.complete(predictors)), 6)
            ).fuzziness
        return design, fit(points, fuzziness, self.sweeps, self.tolerance)

    def predict(self, model: tuple[Embedding, Clusters] | None, batch: Batch) -> list[Fill]:
        if model is None:
            return []
        design, clusters = model
        return design.fills(batch, clusters.complete)

    def describe(self, model: tuple[Embedding, Clusters] | None) -> dict[str, Any]:
        if model is None:
            return {}
        _, clusters = model
        return {
            "clusters": len(clusters.centres),
            "fuzziness": clusters.fuzziness,
            "sweeps": clusters.sweeps,
            "converged": clusters.has_converged,
        }

    def working_memory(self, rows: int, columns: int) -> int:
        return 50 * 2**20 + 40 * 20_000 * self.clusters
