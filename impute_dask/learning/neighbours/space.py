"""The two ways to measure how alike rows are."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from impute_dask.learning.features import Features
from impute_dask.learning.gaussian.kernels import LEVEL
from impute_dask.learning.gaussian.linear import Linear
from impute_dask.learning.neighbours.index import Exact, Found, Index, Queries, Tree
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_MOST_DIMENSIONS = 64
_TRIAL_ROWS = 10_000
_TRIAL_DONORS = 5
_CLEAR_GAIN = 0.8
_CELLS_AT_ONCE = 1_000_000


class Space(ABC):
    features: Features

    @property
    def dimensions(self) -> int:
        return len(self.features)

    @abstractmethod
    def points(self, evidence: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The float32 coordinates of some rows of a matrix in which only predictors show."""

    @abstractmethod
    def build(self, points: np.ndarray, observed: np.ndarray) -> Index: ...

    def queries(self, evidence: np.ndarray, rows: np.ndarray) -> Queries:
        return Queries(self.points(evidence, rows))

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
    """Euclidean distance to donors that the linear model completed.

    A query's own linear guesses steady its search, but where a relation is curved they lead to the
    donors that agree with the straight line. So they count only for features where hidden cells
    show no harm. A table too wide for the tree is measured on its principal axes instead.
    """

    features: Features
    linear: Linear
    projection: np.ndarray
    candidates: int
    owners: np.ndarray | None = None
    """The feature of each dimension."""
    trusted: np.ndarray | None = None
    """For each feature, whether a query's guess of it counts."""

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
        owners = np.empty(d, int)
        for j, span in linear.spans.items():
            owners[span] = j
        if len(used := np.flatnonzero(features.predicts[owners])) > _MOST_DIMENSIONS:
            points = linear.complete(values, np.arange(values.shape[1])) @ metric
            axes = np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :_MOST_DIMENSIONS]
            return cls(features, linear, metric @ axes, candidates)
        spare = (0, -len(used) % 4)  # the kernel takes dimensions four at a time
        projection, owners = np.pad(metric[:, used], ((0, 0), spare)), np.pad(owners[used], spare)
        trusting = cls(
            features, linear, projection, candidates, owners, np.ones(len(features), bool)
        )
        doubting = replace(trusting, trusted=np.zeros(len(features), bool))
        with_guess, without = _errors(
            [trusting, doubting], values[:, :: values.shape[1] // _TRIAL_ROWS + 1].copy()
        )
        return replace(trusting, trusted=without >= _CLEAR_GAIN * with_guess)

    @property
    def dimensions(self) -> int:
        return self.projection.shape[1]

    def queries(self, evidence: np.ndarray, rows: np.ndarray) -> Queries:
        if self.trusted is None or self.trusted.all():
            return super().queries(evidence, rows)
        counts = (self.trusted[:, None] | ~np.isnan(evidence))[self.owners].T[rows]
        return Queries(self.points(evidence, rows), np.ascontiguousarray(counts, np.float32))

    def points(self, evidence: np.ndarray, rows: np.ndarray) -> np.ndarray:
        points = np.empty((len(rows), self.projection.shape[1]), np.float32)

        def project(part: slice) -> None:
            points[part] = self.linear.complete(evidence, rows[part]) @ self.projection

        fan_out(project, blocks(len(rows), _CELLS_AT_ONCE // len(self.projection) + 1))
        return points

    def build(self, points: np.ndarray, observed: np.ndarray) -> Index:
        return Tree.build(points, observed, self.candidates)


def _errors(spaces: list[Completed], values: np.ndarray) -> list[np.ndarray]:
    """Each space's squared error by feature, on observed cells that are hidden one to a row."""
    width, rows = values.shape
    index = spaces[0].index(values)
    asked = np.arange(4_000)
    sources, hidden = asked * 7_919 % max(rows, 1), asked % width
    usable = ~np.isnan(values[hidden, sources]) if rows else np.zeros(len(asked), bool)
    sources, hidden, asked = sources[usable], hidden[usable], asked[: usable.sum()]
    evidence, truth = values.take(sources, axis=1), values[hidden, sources][:, None]
    evidence[~spaces[0].features.predicts] = evidence[hidden, asked] = np.nan
    cells = np.full((len(asked), width), -1, np.int32)
    cells[asked, hidden] = asked

    errors = []
    for space in spaces:
        found = Found.nothing(len(asked), _TRIAL_DONORS + 1)
        index.search(space.queries(evidence, asked), cells, found)
        is_donor = (found.squares < np.inf) & (found.donors != sources[:, None])
        lent = values[hidden[:, None], found.donors]
        offsets = (lent - truth) / space.features.scales[hidden, None]
        offsets = np.where(space.features.is_category[hidden, None], lent != truth, offsets)
        misses = np.where(is_donor, offsets, 0).sum(axis=1) / np.maximum(is_donor.sum(axis=1), 1)
        errors.append(np.bincount(hidden, misses**2, width))
    return errors
