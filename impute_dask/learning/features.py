"""Turns a mixed table into a matrix of floats, and a model's answers back into fills."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError
from impute_dask.statistics.data import Data
from impute_dask.statistics.summary import MOST_LEVELS, Counts, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import codes
from impute_dask.table.batch import Batch
from impute_dask.table.column import Column
from impute_dask.table.edits import Fill
from impute_dask.table.stored import stored

MOST_INDICATORS = 32
"""A category has no more, so its rarer levels share one."""
_MOST_INDICATORS_IN_ALL = 256
_MOST_DIMENSIONS = 1_500
_LEAST_SCALE = 1e-300
"""The reciprocal of anything much smaller is infinite."""


def sample_rows(data: Data, cells: int = 1_000_000, least: int = 4_000, most: int = 50_000) -> int:
    """A sample on which a sweep takes about the same time at any width."""
    return int(np.clip(cells // max(len({*data.targets, *data.predictors}), 1), least, most))


def refuse_wide(dimensions: int, method: str) -> None:
    """For a method that takes the cube of the dimensions."""
    if dimensions > _MOST_DIMENSIONS:
        raise InputError(
            f"{method} takes up to {_MOST_DIMENSIONS:,} numbers and category levels, and this "
            f"step has {dimensions:,}. Name fewer in `columns` and `predictors`, or use mice."
        )


@stored("feature")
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
            commonest = np.argsort(-counts.counts, kind="stable")[:MOST_LEVELS]
            return cls(column.name, predicts, counts.values.take(commonest))
        center = float(summary.total / summary.observed * numbers.tick_size(column.type))
        low, high = numbers.floats(summary.extremes(column.type)).tolist()
        if high - low == np.inf:  # a distance from the mean might not fit in a float
            center = 0.0
        reach = max(high - center, center - low) or 1.0
        shares = (numbers.floats(sample)[numbers.is_finite(sample)] - center) / reach
        spread = np.sqrt(np.mean(shares**2)) if len(shares) > 1 else 0.0
        return cls(
            column.name, predicts, None, center, max(float(reach * (spread or 1.0)), _LEAST_SCALE)
        )

    def encode(self, array: pa.Array, out: np.ndarray) -> None:
        """Write natural units or level codes; NaN for a gap, an infinity or an unseen level."""
        if self.levels is not None:
            out[:] = found = codes(array, self.levels)
            out[found < 0] = np.nan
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


@stored("features")
class Features:
    """In the order of their names, so that the order of a table's columns changes no fill."""

    members: list[Feature]

    @classmethod
    def sampled(
        cls, data: Data, rows: int, only: Sequence[str] | None = None
    ) -> tuple["Features", Batch]:
        """The step's targets and predictors that have any value, and a sample of them."""
        summaries = data.summaries(
            sorted({*data.targets, *data.predictors} if only is None else only)
        )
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

    @property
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
        """1 for a number; for a category, an indicator for each level but the commonest.

        Where there would be too many, the categories with the most levels give way first.
        """
        for most in range(MOST_INDICATORS, 0, -1):
            widths = np.clip(self.level_counts - 1, 1, most)
            if np.sum(widths - 1) <= _MOST_INDICATORS_IN_ALL:
                break
        return widths

    @cached_property
    def centers(self) -> np.ndarray:
        return np.array([feature.center for feature in self.members], float)

    @cached_property
    def scales(self) -> np.ndarray:
        return np.array([feature.scale for feature in self.members], float)

    def positions(self, names: Sequence[str]) -> list[int]:
        """Where the named columns stand, leaving out those that are no feature."""
        wanted = set(names)
        return [j for j, feature in enumerate(self.members) if feature.name in wanted]

    def matrix(self, batch: Batch) -> np.ndarray:
        """One row of the matrix for each feature, one column for each row of the batch."""
        values = np.empty((len(self), len(batch)))
        for feature, out in zip(self.members, values, strict=True):
            feature.encode(batch[feature.name], out)
        return values

    def evidence(
        self, batch: Batch, keep_blank: bool = False
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The matrix with only predictors showing, and by feature the gaps it can speak to."""
        values = self.matrix(batch)
        values[~self.predicts] = np.nan
        is_blank = np.isnan(values).all(axis=0)
        gaps = {j: batch.gaps[self[j].name] for j in self.positions(list(batch.gaps))}
        if is_blank.any() and not keep_blank:
            gaps = {j: rows[~is_blank[rows]] for j, rows in gaps.items()}
        return values, {j: rows for j, rows in gaps.items() if len(rows)}


def rows_with(gaps: dict[int, np.ndarray], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have any gap, and for each row of the batch its position among those."""
    has_gap = np.zeros(length, bool)
    for rows in gaps.values():
        has_gap[rows] = True
    return np.flatnonzero(has_gap), np.cumsum(has_gap) - 1
