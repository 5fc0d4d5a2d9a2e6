"""Rows in the order of their series."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.statistics.ordering import Groups, is_placed, ranks, stable_order
from impute_dask.table import numbers
from impute_dask.table.arrays import plain, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.stored import stored


@stored("series-points")
class Points:
    """Observations of one column, sorted by group and rank."""

    groups: np.ndarray
    ranks: np.ndarray
    """Rows from the start of a run. Those of a point beyond the run are negative, or too high."""
    times: np.ndarray
    ordinals: np.ndarray
    values: pa.Array

    @classmethod
    def join(cls, parts: Sequence["Points"]) -> "Points":
        columns = zip(*((p.groups, p.ranks, p.times, p.ordinals) for p in parts), strict=True)
        groups, ranks, times, ordinals = map(np.concatenate, columns)
        return cls(groups, ranks, times, ordinals, pa.concat_arrays([p.values for p in parts]))

    def take(self, at: np.ndarray) -> "Points":
        arrays = self.groups[at], self.ranks[at], self.times[at], self.ordinals[at]
        return Points(*arrays, self.values.take(at))


@stored("series-extents")
class Extents:
    """The rank and the time of the first and of the last row of some whole series."""

    groups: np.ndarray
    ranks: np.ndarray
    times: np.ndarray


@stored("series-beyond")
class Beyond:
    """What a segment must know of the others."""

    points: dict[str, Points]
    extents: Extents | None


class Segment:
    """A *position* counts the placed rows of a batch in the order of their series."""

    def __init__(
        self, batch: Batch, groups: Groups, order_by: Sequence[str], order: np.ndarray
    ) -> None:
        self.batch, self.keys, self.order = batch, [batch[name] for name in order_by], order
        codes = groups.codes.take(self.order)
        self.starts = run_starts(codes)
        self.ends = np.append(self.starts, len(codes))[1:]
        self.groups = groups.hashes[codes[self.starts]]

    @classmethod
    def sorting(cls, batch: Batch, groups: Groups, order_by: Sequence[str]) -> "Segment":
        keys = [batch[name] for name in order_by]
        if (placed := is_placed(keys, len(batch))).all():
            return cls(batch, groups, order_by, stable_order(groups.codes, *map(ranks, keys)))
        rows = np.flatnonzero(placed)
        order = stable_order(groups.codes[rows], *(ranks(plain(key.take(rows))) for key in keys))
        return cls(batch, groups, order_by, rows[order])

    @cached_property
    def positions(self) -> np.ndarray:
        """Of each row of the batch, or -1."""
        positions = np.full(len(self.batch), -1)
        positions[self.order] = np.arange(len(self.order))
        return positions

    @cached_property
    def runs(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts)), self.ends - self.starts)

    @cached_property
    def tick(self) -> float | None:
        """One unit of `times` in natural units. None if the order has no distances."""
        if len(self.keys) != 1 or not numbers.has_ticks(type_ := self.keys[0].type):
            return None
        return 1.0 if types.is_decimal(type_) else float(numbers.tick_size(type_))

    def times(self, positions: np.ndarray) -> np.ndarray:
        """Whole numbers where they can be: a float cannot hold today's date in nanoseconds."""
        if self.tick is None:
            return np.zeros(positions.shape, np.int64)
        return self._clock.take(self.order.take(positions))

    @cached_property
    def _clock(self) -> np.ndarray:
        (key,) = self.keys
        if types.is_floating(key.type) or types.is_decimal(key.type):
            return numbers.floats(key)
        return numbers.ticks(key).astype(np.int64, copy=False)

    def is_observed(self, column: str) -> np.ndarray:
        """For each position, whether the column has a usable value."""
        return numbers.is_finite(self.batch[column]).take(self.order)

    def points(self, column: str, positions: np.ndarray) -> Points:
        rows, runs = self.order[positions], np.searchsorted(self.ends, positions, "right")
        place = self.groups[runs], positions - self.starts[runs], self.times(positions)
        return Points(*place, self.batch.ordinals[rows], plain(self.batch[column].take(rows)))

    def extents(self, runs: np.ndarray) -> Extents:
        """As if the runs were whole series."""
        ends = np.column_stack([self.starts[runs], self.ends[runs] - 1])
        return Extents(self.groups[runs], ends - ends[:, :1], self.times(ends))
