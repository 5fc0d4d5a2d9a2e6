"""Encodes a mixed table as a matrix of floats, and decodes a model's predictions into fills.

The size limits here are empirical: they bound time and memory.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError
from impute_dask.stats.data import Data
from impute_dask.stats.summary import MAX_LEVELS, Counts, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import codes
from impute_dask.table.batch import Batch, Column
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_MAX_INDICATORS = 32
"""For one category. Its rarer levels share one."""
_MAX_TOTAL_INDICATORS = 256
_MAX_DIMENSIONS = 1_500
_MIN_SCALE = 1e-300
"""The reciprocal of anything much smaller is infinite."""
CELLS_IN_CACHE = 100_000
ByFeature = dict[int, np.ndarray]
"""An array for some features, by their position. Usually the rows of their gaps."""


def sample_rows(data: Data, cells: int = 1_000_000, least: int = 4_000, most: int = 50_000) -> int:
    """A sample on which a sweep takes about the same time at any width."""
    return int(np.clip(cells // max(len({*data.targets, *data.predictors}), 1), least, most))


def refuse_wide(dimensions: int, method: str) -> None:
    """For a method whose time is cubic in the dimensions."""
    if dimensions > _MAX_DIMENSIONS:
        raise InputError(
            f"{method} takes up to {_MAX_DIMENSIONS:,} numbers and category levels, and this "
            f"step has {dimensions:,}. Name fewer in `columns` and `predictors`, or use mice."
        )


@stored("feature", "name predicts levels center scale")
class Feature:
    name: str
    predicts: bool
    """False for a column that is filled, but that other fills may not depend on."""
    levels: pa.Array | None = None
    """A category's values, commonest first. Its cells are coded by their position here."""
    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, column: Column, predicts: bool, summary: Summary, sample: pa.Array) -> "Feature":
        if not column.is_numeric:
            counts = summary.levels or Counts.of(sample)
            commonest = np.argsort(-counts.counts, kind="stable")[:MAX_LEVELS]
            return cls(column.name, predicts, counts.values.take(commonest))
        center = float(summary.total / summary.observed * numbers.raw_unit(column.type))
        low, high = numbers.floats(summary.extremes(column.type)).tolist()
        if high - low == np.inf:  # a distance from the mean might not fit in a float
            center = 0.0
        extent = max(high - center, center - low) or 1.0
        scaled = (numbers.floats(sample)[numbers.is_finite(sample)] - center) / extent
        spread = np.sqrt(np.mean(scaled**2)) if len(scaled) > 1 else 0.0
        scale = max(float(extent * (spread or 1.0)), _MIN_SCALE)
        return cls(column.name, predicts, None, center, scale)

    def encode(self, array: pa.Array, out: np.ndarray) -> None:
        """Write natural units or level codes; NaN for a gap, an infinity or an unseen level."""
        if self.levels is not None:
            out[:] = positions = codes(array, self.levels)
            out[positions < 0] = np.nan
        elif types.is_floating(array.type):
            if (infinite := np.isinf(numbers.floats(array, out))).any():
                out[infinite] = np.nan
        else:
            numbers.floats(array, out)

    def standard(self, values: np.ndarray) -> np.ndarray:
        """Numbers in standard deviations from their mean. Level codes stay as they are."""
        return (values - self.center) / self.scale

    def natural(self, standard: np.ndarray) -> np.ndarray:
        return standard.astype(np.float64) * self.scale + self.center

    def fill(
        self,
        rows: np.ndarray,
        answers: np.ndarray,
        donors: np.ndarray | None = None,
        uncertainty: np.ndarray | None = None,
    ) -> Fill:
        """The inverse of `encode`."""
        values = answers if self.levels is None else self.levels.take(answers.astype(np.int64))
        return Fill(self.name, rows, values, donors=donors, uncertainty=uncertainty)


@stored("features", "members")
class Features:
    """In the order of their names, so that the order of a table's columns changes no fill."""

    members: list[Feature]

    @classmethod
    def sampled(
        cls, data: Data, rows: int, only: Sequence[str] | None = None
    ) -> tuple["Features", Batch]:
        """The step's targets and predictors that have any value, and a sample of them."""
        wanted = {*data.targets, *data.predictors} if only is None else only
        summaries = data.summaries(sorted(wanted))
        names = [name for name, summary in summaries.items() if summary.observed]
        sample, predictors = data.sample(rows, names), set(data.predictors)
        members = [
            Feature.of(data.columns[n], n in predictors, summaries[n], sample[n]) for n in names
        ]
        return cls([m for m in members if m.levels is None or len(m.levels)]), sample

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, position: int) -> Feature:
        return self.members[position]

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.members]

    @cached_property
    def is_category(self) -> np.ndarray:
        return np.array([feature.levels is not None for feature in self.members], bool)

    @property
    def predicts(self) -> np.ndarray:
        return np.array([feature.predicts for feature in self.members], bool)

    @cached_property
    def level_counts(self) -> np.ndarray:
        """0 for a number."""
        return np.array([0 if f.levels is None else len(f.levels) for f in self.members], int)

    @cached_property
    def widths(self) -> np.ndarray:
        """Each feature's `indicator_widths`. If the total is too large, the widest are cut."""
        for limit in range(_MAX_INDICATORS, 0, -1):
            widths = indicator_widths(self.level_counts, limit)
            if np.sum(widths - 1) <= _MAX_TOTAL_INDICATORS:
                break
        return widths

    @cached_property
    def centers(self) -> np.ndarray:
        return np.array([feature.center for feature in self.members], float)

    @cached_property
    def scales(self) -> np.ndarray:
        return np.array([feature.scale for feature in self.members], float)

    def positions(self, names: Sequence[str]) -> list[int]:
        """The positions of the named columns, leaving out those that are no feature."""
        wanted = set(names)
        return [j for j, feature in enumerate(self.members) if feature.name in wanted]

    def matrix(self, batch: Batch) -> np.ndarray:
        """One row of the matrix for each feature, one column for each row of the batch."""
        values = np.empty((len(self), len(batch)))
        for feature, out in zip(self.members, values, strict=True):
            feature.encode(batch[feature.name], out)
        return values

    def predictor_matrix(
        self, batch: Batch, keep_blank: bool = False
    ) -> tuple[np.ndarray, ByFeature]:
        """The matrix with all but the predictors set to NaN, and the gaps to predict.

        Gaps in rows without any observed predictor are left out, unless `keep_blank` is set.
        """
        values = self.matrix(batch)
        values[~self.predicts] = np.nan
        is_blank = np.isnan(values).all(axis=0)
        gaps = {j: batch.gaps[self[j].name] for j in self.positions(list(batch.gaps))}
        if is_blank.any() and not keep_blank:
            gaps = {j: rows[~is_blank[rows]] for j, rows in gaps.items()}
        return values, {j: rows for j, rows in gaps.items() if len(rows)}


def indicator_widths(level_counts: np.ndarray, limit: int = _MAX_INDICATORS) -> np.ndarray:
    """1 for a number (0 levels); for a category, an indicator for each level but the commonest."""
    return np.clip(level_counts - 1, 1, limit)


def one_hot(
    values: np.ndarray, is_category: np.ndarray, widths: np.ndarray, drop_first: bool
) -> np.ndarray:
    """Replace the row of each category by `widths` rows of indicators, which are NaN at a gap.

    With `drop_first` (dummy coding), level 0 has no indicator and the last one pools the rarer
    levels; `gaussian.kernels.complete_rows` has this layout built in. Otherwise they have none.
    """
    if not is_category.any():
        return values
    encoded, ends = np.repeat(values, widths, axis=0), np.cumsum(widths)
    for j in np.flatnonzero(is_category).tolist():
        indicators = encoded[ends[j] - widths[j] : ends[j]]
        positions = np.minimum(values[j], widths[j]) - 1 if drop_first else values[j]
        indicators[:] = np.arange(widths[j])[:, None] == positions
        indicators[:, np.isnan(positions)] = np.nan
    return encoded


def known_mean(cells: np.ndarray, axis: int) -> np.ndarray:
    """Like `np.nanmean` with `keepdims`, but 0 where no cell is known."""
    counts = np.maximum(np.sum(~np.isnan(cells), axis, keepdims=True), 1)
    return np.nansum(cells, axis, keepdims=True) / counts


def rows_with(gaps: ByFeature, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have any gap, and for each row of the batch its position among those."""
    has_gap = np.zeros(length, bool)
    for rows in gaps.values():
        has_gap[rows] = True
    return np.flatnonzero(has_gap), np.cumsum(has_gap) - 1


def predict_in_blocks(
    predict: Callable[[np.ndarray, ByFeature], ByFeature],
    values: np.ndarray,
    gaps: ByFeature,
    block_rows: int,
    mapper: Callable = thread_map,
) -> ByFeature:
    """Call `predict` on blocks of the incomplete rows, with the positions of each block's gaps.

    Its results have a feature's gaps along their last axis, and are concatenated.
    """
    rows, position = rows_with(gaps, values.shape[1])
    positions = {j: position[gap_rows] for j, gap_rows in gaps.items()}

    def run(block: slice) -> ByFeature:
        bounds = block.start, block.stop
        local = {j: at[slice(*at.searchsorted(bounds))] - bounds[0] for j, at in positions.items()}
        return predict(values.take(rows[block], axis=1), local)

    parts = list(mapper(run, blocks(len(rows), block_rows)))
    return {j: np.concatenate([part[j] for part in parts], axis=-1) for j in gaps}


def sample_matrix(data: Data) -> tuple[Features, np.ndarray]:
    """The features, and the matrix of a sample that is small enough for hundreds of sweeps."""
    features, sample = Features.sampled(data, sample_rows(data, 400_000, most=20_000))
    return features, features.matrix(sample)


@stored("design", "features starts centers scales")
class Embedding:
    """Rows as points in Euclidean space: numbers standardized, and categories one-hot encoded."""

    features: Features
    starts: np.ndarray
    """Feature j has the axes from `starts[j]` to `starts[j + 1]`."""
    centers: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, features: Features, standardize: bool = True) -> "Embedding":
        # The commonest level has an axis too, so that it lies as far from each other level.
        starts = np.append(0, np.cumsum(features.widths + (features.level_counts > 1)))
        if standardize:
            return cls(features, starts, features.centers, features.scales)
        return cls(features, starts, np.zeros(len(features)), np.ones(len(features)))

    @property
    def dimensions(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def axis_features(self) -> np.ndarray:
        """The feature of each axis."""
        return np.repeat(np.arange(len(self.features)), np.diff(self.starts))

    @property
    def is_number(self) -> np.ndarray:
        return ~self.features.is_category[self.axis_features]

    def points(self, values: np.ndarray) -> np.ndarray:
        """From `Features.matrix`, in the same layout. A gap is NaN on all its feature's axes."""
        standard = np.subtract(values, self.centers[:, None], order="C")
        standard /= self.scales[:, None]
        return one_hot(standard, self.features.is_category, np.diff(self.starts), drop_first=False)

    def fills(self, batch: Batch, complete: Callable[[np.ndarray], np.ndarray]) -> list[Fill]:
        """Fill the gaps from completed points. A category takes the level with the highest axis."""

        def decode(j: int, axes: np.ndarray) -> np.ndarray:
            if self.features[j].levels is None:
                return axes[0] * self.scales[j] + self.centers[j]
            # Rounded, so that a tie goes to the commonest level on any machine.
            return axes.round(9).argmax(axis=0)

        def predict(values: np.ndarray, gaps: ByFeature) -> ByFeature:
            points, starts = complete(self.points(values)), self.starts
            return {j: decode(j, points[starts[j] : starts[j + 1], at]) for j, at in gaps.items()}

        values, gaps = self.features.predictor_matrix(batch)
        block_rows = max(CELLS_IN_CACHE // self.dimensions, 256)
        answers = predict_in_blocks(predict, values, gaps, block_rows)
        return [self.features[j].fill(rows, answers[j]) for j, rows in gaps.items()]
