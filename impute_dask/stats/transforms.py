"""Shows a column to a method on the scale that suits it, and takes the method's fills back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np
import pyarrow as pa

from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, value_type
from impute_dask.table.batch import Batch, Column, Kind
from impute_dask.table.edits import Edits, Fill


@dataclass(frozen=True)
class Transform(ABC):
    column: Column

    @property
    def names(self) -> list[str]:
        """Of the numeric columns that the method sees instead."""
        return [self.column.name]

    @property
    def columns(self) -> dict[str, Column]:
        return {name: Column(name, pa.float64(), Kind.NUMBER, "") for name in self.names}

    @abstractmethod
    def forward(self, cells: pa.Array) -> list[np.ndarray]:
        """An array for each of `names`, with NaN for a gap."""

    @abstractmethod
    def inverse(self, fills: Sequence[list[Fill]], rows: int) -> Iterator[Fill]:
        """From the fills of each of `names`, in a batch of so many rows."""

    def summary(self, summary: Summary, sample: Callable[[], pa.Array]) -> Summary | None:
        """That of the encoded column, if it can be had without a pass."""
        return None


class Ranks(Transform):
    """An ordinal as the positions of its levels."""

    def forward(self, cells: pa.Array) -> list[np.ndarray]:
        assert self.column.levels is not None
        ranks = codes(cells, self.column.levels.cast(value_type(cells.type)))
        return [np.where(ranks < 0, np.nan, ranks)]

    def inverse(self, fills: Sequence[list[Fill]], rows: int) -> Iterator[Fill]:
        levels = self.column.levels
        assert levels is not None
        for fill in fills[0]:
            ranks = np.clip(np.rint(fill.floats()), 0, len(levels) - 1).astype(np.int64)
            yield replace(fill, values=levels.take(ranks), uncertainty=None, is_average=False)


@dataclass(frozen=True)
class Circle(Transform):
    """A periodic number as a point of the unit circle, whose mean gives the circular mean."""

    period: float
    wrap: Callable[[np.ndarray], pa.Array]
    """Gives the column's own value for any turn of the circle."""

    @property
    def names(self) -> list[str]:
        return [f"{self.column.name} (sine)", f"{self.column.name} (cosine)"]

    def forward(self, cells: pa.Array) -> list[np.ndarray]:
        with np.errstate(invalid="ignore"):
            angles = numbers.floats(cells) * (2 * np.pi / self.period)
            return [np.sin(angles), np.cos(angles)]

    def inverse(self, fills: Sequence[list[Fill]], rows: int) -> Iterator[Fill]:
        cosines, scale = np.zeros(rows), self.period / (2 * np.pi)
        for fill in fills[1]:
            cosines[fill.rows] = fill.floats()
        for fill in fills[0]:
            values = self.wrap(scale * np.arctan2(fill.floats(), cosines[fill.rows]))
            errors = None if fill.uncertainty is None else scale * fill.uncertainty
            name = self.column.name
            yield replace(fill, column=name, values=values, uncertainty=errors, is_average=False)


@dataclass(frozen=True)
class LogScale(Transform):
    """A skewed positive number as its logarithm."""

    mean: float
    low: float
    """The column's mean and least value at fit."""

    def forward(self, cells: pa.Array) -> list[np.ndarray]:
        return [np.log(np.maximum(numbers.floats(cells), self.low / 2))]  # new data may have a 0

    def inverse(self, fills: Sequence[list[Fill]], rows: int) -> Iterator[Fill]:
        for fill in fills[0]:
            errors = np.zeros(len(fill.rows)) if fill.uncertainty is None else fill.uncertainty
            values, errors = self.natural(fill.floats(), errors, fill.is_draw)
            errors_if_any = None if fill.uncertainty is None else errors
            yield replace(fill, values=values, uncertainty=errors_if_any, is_average=False)

    @staticmethod
    def natural(
        logs: np.ndarray, errors: np.ndarray, is_draw: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean of a lognormal, and its standard error by the delta method."""
        variances = 0 if is_draw else np.minimum(np.nan_to_num(errors), 1) ** 2
        values = np.exp(np.minimum(logs + variances / 2, 700))
        return values, values * errors

    def summary(self, summary: Summary, sample: Callable[[], pa.Array]) -> Summary | None:
        """Its total is estimated, as models use it only to centre the column."""
        logs = self.forward(sample())[0]
        if not len(logs := logs[np.isfinite(logs)]):
            return None
        low, high = self.forward(summary.extremes(self.column.type))[0].tolist()
        total = Fraction(float(logs.mean())) * summary.observed
        return replace(summary, total=total, low=low, high=high, levels=None)


def transformed_names(transforms: Mapping[str, Transform], names: Sequence[str]) -> list[str]:
    return [
        new for name in names for new in (transforms[name].names if name in transforms else [name])
    ]


def source_names(transforms: Mapping[str, Transform], names: Sequence[str]) -> list[str]:
    sources = {new: name for name, mapping in transforms.items() for new in mapping.names}
    return list(dict.fromkeys(sources.get(name, name) for name in names))


def transform(transforms: Mapping[str, Transform], batch: Batch) -> Batch:
    if not transforms:
        return batch
    sources = {new: (e, i) for e in transforms.values() for i, new in enumerate(e.names)}

    @cache
    def read(name: str) -> pa.Array:
        if name not in sources:
            return batch[name]
        mapping, position = sources[name]
        return pa.array(mapping.forward(batch[mapping.column.name])[position], from_pandas=True)

    gaps = {
        new: rows for n, rows in batch.gaps.items() for new in transformed_names(transforms, [n])
    }
    return replace(batch, read=read, gaps=gaps)


def transform_back(transforms: Mapping[str, Transform], edits: Edits, rows: int) -> Edits:
    sources = {new: name for name, mapping in transforms.items() for new in mapping.names}
    fills = [fill for fill in edits.fills if fill.column not in sources]
    for mapping in transforms.values():
        parts = [[fill for fill in edits.fills if fill.column == new] for new in mapping.names]
        fills += mapping.inverse(parts, rows)
    unfilled = [replace(gap, column=sources.get(gap.column, gap.column)) for gap in edits.unfilled]
    return replace(edits, fills=fills, unfilled=unfilled)
