"""The metric spaces of k-nearest-neighbour imputation, and the search across shards of donors.

The constants are empirical.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.models.features import ByFeature, Features, rows_with
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.gaussian.kernels import LEVEL
from impute_dask.models.knn.index import Exact, Index, Queries, TopK, Tree
from impute_dask.models.masking import one_per_row
from impute_dask.models.validation import residuals
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import mix, uniform
from impute_dask.table.stored import LazyArtifact, stored
from impute_dask.threads import blocks, thread_map

_MAX_DIMENSIONS = 64
_TRIAL_ROWS = 10_000
_TRIAL_QUERIES = 4_000
_TRIAL_DONORS = 5
_CLEAR_GAIN = 0.8
"""A query's linear guess is left out where that cuts the squared error to below this share."""
_CELLS_AT_ONCE = 1_000_000
SHARD_CELLS = 24_000_000
_SAMPLE_CELLS = 4_000_000
"""`Data.sample` gives an exact count of rows, but holds several copies of them on the way."""
_Rows = tuple[np.ndarray, np.ndarray]
"""A matrix, and the ordinals of its rows."""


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


@stored("observed-space", "features scale")
class ObservedSpace(Space):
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


@stored("completed-space", "features linear projection candidates owners trusted")
class CompletedSpace(Space):
    """Euclidean distance to donors that the linear model completed.

    A query's own linear guesses steady its search, but where a relation is curved they lead to the
    donors that agree with the straight line. So they count only for features where hidden cells
    show no harm. A table too wide for the tree is measured on its principal components instead.
    """

    features: Features
    linear: JointModel
    projection: np.ndarray
    candidates: int
    axis_features: np.ndarray | None = None
    """The feature of each dimension."""
    trusted: np.ndarray | None = None
    """For each feature, whether a query's guess of it counts."""

    @classmethod
    def fit(
        cls, linear: JointModel, values: np.ndarray, scale: bool, candidates: int
    ) -> "CompletedSpace":
        features, d = linear.features, len(linear.mean)
        metric, axis_features = np.zeros((d, d)), np.empty(d, int)
        for j, span in linear.spans.items():
            axis_features[span] = j
            if not features[j].predicts:
                continue
            if features[j].levels is None:
                metric[span, span] = 1.0 if scale else features[j].scale
            else:
                # The square root of (I + 11') / 2 puts any two levels at distance 1 (Hamming).
                width = span.stop - span.start
                root = np.eye(width) + (np.sqrt(width + 1) - 1) / width
                metric[span, span] = root / (np.sqrt(2) * LEVEL)
        if len(used := np.flatnonzero(features.predicts[axis_features])) > _MAX_DIMENSIONS:
            points = linear.complete(values, np.arange(values.shape[1])) @ metric
            axes = np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :_MAX_DIMENSIONS]
            return cls(features, linear, metric @ axes, candidates)
        padding = (0, -len(used) % 4)  # the kernel takes dimensions four at a time
        projection = np.pad(metric[:, used], ((0, 0), padding))
        axis_features = np.pad(axis_features[used], padding)
        space = cls(features, linear, projection, candidates, axis_features)
        observed_only = replace(space, trusted=np.zeros(len(features), bool))
        sample = values[:, :: values.shape[1] // _TRIAL_ROWS + 1].copy()
        with_guesses, without = _holdout_errors([space, observed_only], sample)
        return replace(space, trusted=without >= _CLEAR_GAIN * with_guesses)

    @property
    def dimensions(self) -> int:
        return self.projection.shape[1]

    def queries(self, evidence: np.ndarray, rows: np.ndarray) -> Queries:
        if self.trusted is None or self.trusted.all():
            return super().queries(evidence, rows)
        weights = (self.trusted[:, None] | ~np.isnan(evidence))[self.axis_features].T[rows]
        return Queries(self.points(evidence, rows), np.ascontiguousarray(weights, np.float32))

    def points(self, evidence: np.ndarray, rows: np.ndarray) -> np.ndarray:
        points = np.empty((len(rows), self.projection.shape[1]), np.float32)

        def project(part: slice) -> None:
            points[part] = self.linear.complete(evidence, rows[part]) @ self.projection

        thread_map(project, blocks(len(rows), _CELLS_AT_ONCE // len(self.projection) + 1))
        return points

    def build(self, points: np.ndarray, observed: np.ndarray) -> Index:
        return Tree.build(points, observed, self.candidates)


@stored("donors", "values ordinals index")
class Shard:
    values: np.ndarray
    ordinals: np.ndarray
    index: Index


class Nearest(NamedTuple):
    """For each gap, the squared distance, the value and the ordinal of its k nearest donors."""

    squares: np.ndarray
    values: np.ndarray
    ordinals: np.ndarray

    def without(self, ordinals: np.ndarray) -> "Nearest":
        """One donor fewer for each gap: the row itself if it is among them, or the farthest."""
        order = np.argsort(self.ordinals == ordinals[:, None], axis=1, kind="stable")[:, :-1]
        return Nearest(*(np.take_along_axis(part, order, 1) for part in self))

    def merge(self, other: "Nearest") -> "Nearest":
        squares, values, ordinals = (np.hstack(pair) for pair in zip(self, other, strict=True))
        order = np.lexsort((ordinals, squares))[:, : self.squares.shape[1]]
        return Nearest(*(np.take_along_axis(a, order, 1) for a in (squares, values, ordinals)))


def collect(data: Data, space: Space, max_rows: int) -> list[LazyArtifact[Shard]]:
    """Index a seeded sample of about so many rows. Workers build the shards of a large one."""
    features, keep, seed = space.features, data.keep, data.seed
    share, cells = max_rows / max(data.rows, 1), min(max_rows, data.rows) * len(features)

    def shard(values: np.ndarray, ordinals: np.ndarray) -> LazyArtifact[Shard]:
        pa.default_memory_pool().release_unused()  # Arrow would keep what reading took
        return keep(Shard(values, ordinals, space.index(values)))

    def draw(batch: Batch) -> list[_Rows]:
        batch = batch.take(np.flatnonzero(uniform(batch.ordinals, seed) < share), features.names)
        return [(features.matrix(batch), batch.ordinals)]

    def chunk(batch: Batch) -> dict[str, pa.Table]:
        ((values, ordinals),) = draw(batch)
        names = ["hash", "ordinal", *map(str, range(len(features)))]
        return {"donors": pa.table([mix(ordinals), ordinals, *values], names)}

    def finish(_: str, records: pa.Table) -> LazyArtifact[Shard]:
        values = np.stack([column.to_numpy() for column in records.columns[2:]])
        return shard(values, records["ordinal"].to_numpy())

    if cells <= min(_SAMPLE_CELLS, SHARD_CELLS):
        sample = data.sample(max_rows, features.names)
        return [shard(features.matrix(sample), sample.ordinals)]
    if cells <= SHARD_CELLS:
        parts = data.reduce(draw, lambda lists: list(chain(*lists)), features.names)
        return [shard(*_concatenate(parts))]
    return data.shuffle(chunk, finish, features.names)["donors"]


def search(
    space: Space,
    shards: Sequence[LazyArtifact[Shard]],
    evidence: np.ndarray,
    gaps: ByFeature,
    k: int,
) -> dict[int, Nearest]:
    """For each feature's gaps, the nearest donors that observed that feature."""
    rows, position = rows_with(gaps, evidence.shape[1])
    queries = space.queries(evidence, rows)
    cells, spans, total = np.full((len(rows), len(evidence)), -1, np.int32), {}, 0
    for j, gap_rows in gaps.items():
        spans[j] = slice(total, total := total + len(gap_rows))
        cells[position[gap_rows], j] = np.arange(spans[j].start, total)

    nearest: dict[int, Nearest] = {}
    for artifact in shards:
        shard, top = artifact.load(), TopK.empty(total, k)
        shard.index.search(queries, cells, top)
        for j, span in spans.items():
            donors = top.donors[span]
            new = Nearest(top.squares[span], shard.values[j][donors], shard.ordinals[donors])
            nearest[j] = nearest[j].merge(new) if j in nearest else new
    return nearest


def _holdout_errors(spaces: list[CompletedSpace], values: np.ndarray) -> list[np.ndarray]:
    """Each space's squared error by feature, on observed cells that are hidden one to a row."""
    features, (width, rows) = spaces[0].features, values.shape
    index = spaces[0].index(values)
    # A prime stride visits the rows in a scattered order.
    sources = np.arange(_TRIAL_QUERIES if rows else 0) * 7_919 % max(rows, 1)
    usable, hidden = np.nonzero(one_per_row(~np.isnan(values)[:, sources]).T)
    sources, queries = sources[usable], np.arange(len(usable))
    evidence, truth = values.take(sources, axis=1), values[hidden, sources][:, None]
    evidence[~features.predicts] = evidence[hidden, queries] = np.nan
    cells = np.full((len(queries), width), -1, np.int32)
    cells[queries, hidden] = queries
    is_class, scales = features.is_category[hidden, None], features.scales[hidden, None]

    errors = []
    for space in spaces:
        top = TopK.empty(len(queries), _TRIAL_DONORS + 1)
        index.search(space.queries(evidence, queries), cells, top)
        is_donor = (top.squares < np.inf) & (top.donors != sources[:, None])
        by_donor = residuals(values[hidden[:, None], top.donors], truth, is_class, scales)
        means = by_donor.sum(axis=1, where=is_donor) / np.maximum(is_donor.sum(axis=1), 1)
        errors.append(np.bincount(hidden, means**2, width))
    return errors


def _concatenate(parts: list[_Rows]) -> _Rows:
    """Empties the list as it goes, so that the rows are never held twice."""
    ordinals = np.concatenate([part[1] for part in parts])
    values, end = np.empty((len(parts[0][0]), len(ordinals))), len(ordinals)
    while parts:
        block = parts.pop()[0]
        values[:, end - block.shape[1] : end] = block
        end -= block.shape[1]
    return values, ordinals
