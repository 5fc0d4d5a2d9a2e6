"""The two ways to measure how alike rows are."""

from abc import ABC, abstractmethod

import numpy as np

from impute_dask.learning.conditional import LEVEL
from impute_dask.learning.features import Features
from impute_dask.learning.linear import Linear
from impute_dask.learning.neighbours.index import Exact, Index, Tree
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_MOST_DIMENSIONS = 64
_ROWS_AT_ONCE = 16_384


class Space(ABC):
    features: Features

    @abstractmethod
    def points(self, evidence: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The float32 coordinates of some rows of a matrix in which only predictors show."""

    @abstractmethod
    def build(self, points: np.ndarray, observed: np.ndarray) -> Index: ...

    def index(self, values: np.ndarray) -> Index:
        predicts = self.features.predicts
        evidence = values if predicts.all() else np.where(predicts[:, None], values, np.nan)
        points = self.points(evidence, np.arange(values.shape[1]))
        return self.build(points, np.ascontiguousarray((values == values).T))


@stored("observed-space")
class Observed(Space):
    """NaN-Euclidean distance, as in scikit-learn: over the columns that both rows have."""

    features: Features
    scale: bool

    def points(self, evidence: np.ndarray, rows: np.ndarray) -> np.ndarray:
        features = self.features
        # Centring first keeps the differences that float32 would lose on large values.
        points = evidence.T[rows] - features.centers
        return np.ascontiguousarray(points / features.scales if self.scale else points, np.float32)

    def build(self, points: np.ndarray, observed: np.ndarray) -> Index:
        return Exact.build(points, self.features.is_category, observed)


@stored("completed-space")
class Completed(Space):
    """Euclidean distance between rows that the linear model completed, on their principal axes."""

    features: Features
    linear: Linear
    projection: np.ndarray
    candidates: int

    @classmethod
    def fit(cls, linear: Linear, values: np.ndarray, scale: bool, candidates: int) -> "Completed":
        features, d = linear.features, len(linear.mean)
        metric = np.zeros((d, d))
        for j, span in linear.spans.items():
            if not features[j].predicts:
                continue
            if features[j].levels is None:
                metric[span, span] = 1.0 if scale else features[j].scale
            else:
                # The square root of (I + 11') / 2 puts any two levels at distance 1 (Hamming).
                width = span.stop - span.start
                root = np.eye(width) + (np.sqrt(width + 1) - 1) / width
                metric[span, span] = root / (np.sqrt(2) * LEVEL)
        points = linear.complete(values, np.arange(values.shape[1])) @ metric
        axes = np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :_MOST_DIMENSIONS]
        # The kernel takes dimensions four at a time.
        projection = np.pad(metric @ axes, ((0, 0), (0, -axes.shape[1] % 4)))
        return cls(features, linear, projection, candidates)

    def points(self, evidence: np.ndarray, rows: np.ndarray) -> np.ndarray:
        points = np.empty((len(rows), self.projection.shape[1]), np.float32)

        def project(part: slice) -> None:
            points[part] = self.linear.complete(evidence, rows[part]) @ self.projection

        fan_out(project, blocks(len(rows), _ROWS_AT_ONCE))
        return points

    def build(self, points: np.ndarray, observed: np.ndarray) -> Index:
        return Tree.build(points, observed, self.candidates)
