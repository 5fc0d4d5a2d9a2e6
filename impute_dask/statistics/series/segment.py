"""Rows in the order of their series, and the observations around their gaps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.statistics.ordering import is_placed, sort_order
from impute_dask.table import numbers
from impute_dask.table.arrays import find, patch, plain, run_starts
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

    def __init__(self, batch: Batch, groups: np.ndarray, order_by: Sequence[str]) -> None:
        self.batch, self.keys = batch, [batch[name] for name in order_by]
        placed = is_placed(self.keys, len(batch))
        if placed.all():
            self.order = sort_order(groups, self.keys)
        else:
            rows = np.flatnonzero(placed)
            self.order = rows[sort_order(groups[rows], [plain(k.take(rows)) for k in self.keys])]
        groups = groups[self.order]
        self.starts = run_starts(groups)
        self.ends = np.append(self.starts, len(groups))[1:]
        self.groups = groups[self.starts]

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

    @cached_property
    def times(self) -> np.ndarray:
        """Whole numbers where they can be: a float cannot hold today's date in nanoseconds."""
        if self.tick is None:
            return np.zeros(len(self.order), np.int64)
        (key,) = self.keys
        if types.is_floating(key.type) or types.is_decimal(key.type):
            return numbers.floats(key)[self.order]
        return numbers.ticks(key)[self.order].astype(np.int64, copy=False)

    def observed(self, column: str) -> np.ndarray:
        """The positions of the column's usable values."""
        return np.flatnonzero(numbers.is_finite(self.batch[column])[self.order])

    def points(self, column: str, positions: np.ndarray) -> Points:
        rows, runs = self.order[positions], np.searchsorted(self.ends, positions, "right")
        place = self.groups[runs], positions - self.starts[runs], self.times[positions]
        return Points(*place, self.batch.ordinals[rows], plain(self.batch[column].take(rows)))

    def extents(self, runs: np.ndarray) -> Extents:
        """As if the runs were whole series."""
        ends = np.column_stack([self.starts[runs], self.ends[runs] - 1])
        return Extents(self.groups[runs], ends - ends[:, :1], self.times[ends])


@dataclass(frozen=True)
class Gaps:
    """Some gaps of one column of a segment."""

    segment: Segment
    column: str
    outside: Points
    extents: Extents | None
    sources: np.ndarray
    """Every observation, in order: its position, or -1 - i for the i-th of those outside."""
    bounds: np.ndarray
    """Where each run's observations begin among `sources`."""
    positions: np.ndarray
    following: np.ndarray
    """For each gap, the first of `sources` after it."""

    @classmethod
    def at(cls, segment: Segment, column: str, positions: np.ndarray, beyond: Beyond) -> "Gaps":
        is_observed = numbers.is_finite(segment.batch[column])[segment.order]
        seen = np.append(0, np.cumsum(is_observed))
        outside = beyond.points.get(column) or segment.points(column, positions[:0])
        runs = find(segment.groups, outside.groups)
        anchors = np.where(outside.ranks < 0, segment.starts[runs], segment.ends[runs])
        sources = np.insert(np.flatnonzero(is_observed), seen[anchors], -1 - np.arange(len(runs)))
        inserted = np.searchsorted(runs, np.arange(len(segment.starts) + 1))
        bounds = seen[np.append(segment.starts, len(is_observed))] + inserted
        earlier = np.bincount(runs[outside.ranks < 0], minlength=len(segment.starts))
        following = seen[positions] + (inserted[:-1] + earlier)[segment.runs[positions]]
        # One more source, so that there is always one to point at.
        sources = np.append(sources, 0)
        return cls(segment, column, outside, beyond.extents, sources, bounds, positions, following)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, part: slice) -> "Gaps":
        return replace(self, positions=self.positions[part], following=self.following[part])

    @cached_property
    def runs(self) -> np.ndarray:
        return self.segment.runs[self.positions]

    # Not cached: the cycle would keep a whole batch alive until the next garbage collection.
    @property
    def previous(self) -> "Neighbours":
        return Neighbours(self, self.following - 1)

    @property
    def next(self) -> "Neighbours":
        return Neighbours(self, self.following)

    def around(self, before: int, after: int) -> "Neighbours":
        """So many observations on either side, as arrays with one column for each gap."""
        return Neighbours(self, self.following + np.arange(-before, after)[:, None])

    def lengths(self, in_time: bool) -> np.ndarray:
        """Of the stretch that each gap lies in: its rows, or the time between its observations.

        Where a series begins or ends with gaps, its first or last row stands in for one.
        """
        segment = self.segment
        whole = segment.extents(np.arange(len(segment.starts)))
        if self.extents is not None:
            runs = find(segment.groups, self.extents.groups)
            whole.ranks[runs], whole.times[runs] = self.extents.ranks, self.extents.times
        before, after = self.previous, self.next
        if in_time:
            first, last = (whole.times[self.runs] - segment.times[self.positions, None]).T
            ahead = np.where(after.exists, after.elapsed, last)
            return ahead - np.where(before.exists, before.elapsed, first)
        rank = self.positions - segment.starts[self.runs]
        first, last = (whole.ranks[self.runs] - rank[:, None]).T
        ahead = np.where(after.exists, after.steps, last + 1)
        return ahead - np.where(before.exists, before.steps, first - 1) - 1


class Neighbours:
    """An observation for each gap. Where none `exists`, its other facts are arbitrary."""

    def __init__(self, gaps: Gaps, at: np.ndarray) -> None:
        self._gaps, self._segment = gaps, gaps.segment
        self.exists = (at >= gaps.bounds[gaps.runs]) & (at < gaps.bounds[gaps.runs + 1])
        sources = gaps.sources.take(at.ravel(), mode="clip")
        self._far = np.flatnonzero(sources < 0)
        self._outside = gaps.outside.take(-1 - sources[self._far])
        self._positions = np.maximum(sources, 0)

    @cached_property
    def steps(self) -> np.ndarray:
        """Rows from the gap; negative for an earlier observation."""
        starts = self._segment.starts[self._gaps.runs[self._far % len(self._gaps)]]
        positions = self._merged(self._positions.copy(), starts + self._outside.ranks)
        return positions - self._gaps.positions

    @cached_property
    def elapsed(self) -> np.ndarray:
        """Ticks from the gap, or rows if the order has no distances."""
        if self._segment.tick is None:
            return self.steps
        times = self._segment.times
        own = times[self._gaps.positions]
        return self._merged(times[self._positions], self._outside.times) - own

    @cached_property
    def ordinals(self) -> np.ndarray:
        return self._merged(self._segment.batch.ordinals[self._rows], self._outside.ordinals)

    @cached_property
    def values(self) -> pa.Array:
        """Flat, whatever the shape of the rest."""
        values = self._segment.batch[self._gaps.column].take(self._rows)
        return patch(values, self._far, self._outside.values) if len(self._far) else values

    @cached_property
    def ticks(self) -> np.ndarray:
        return np.where(self.exists, numbers.ticks(self.values).reshape(self.exists.shape), 0)

    @cached_property
    def _rows(self) -> np.ndarray:
        return self._segment.order[self._positions]

    def _merged(self, near: np.ndarray, far: np.ndarray) -> np.ndarray:
        near[self._far] = far
        return near.reshape(self.exists.shape)
