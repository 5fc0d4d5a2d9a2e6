"""The gaps of a segment, and the observations around them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from impute_dask.statistics.series.answers import Short
from impute_dask.statistics.series.segment import Beyond, Extents, Points, Segment
from impute_dask.table import numbers
from impute_dask.table.arrays import find, patch


@dataclass(frozen=True)
class Gaps:
    """Some gaps of one column of a segment."""

    segment: Segment
    column: str
    outside: Points
    extents: Extents | None
    observed: np.ndarray
    """The positions of the segment's own observations, and one more to have some to point at."""
    bounds: np.ndarray
    """Where each run begins among them."""
    positions: np.ndarray
    following: np.ndarray
    """For each gap, the first of `observed` after it."""

    @classmethod
    def at(cls, segment: Segment, column: str, positions: np.ndarray, beyond: Beyond) -> "Gaps":
        is_observed = segment.is_observed(column)
        holes, seen = np.flatnonzero(~is_observed), np.empty(len(is_observed), np.int32)
        seen[holes] = holes - np.arange(len(holes))
        observed = np.flatnonzero(np.append(is_observed, True))
        observed[-1] = 0
        bounds = np.searchsorted(observed[:-1], np.append(segment.starts, len(is_observed)))
        outside = beyond.points.get(column) or segment.points(column, positions[:0])
        following = seen.take(positions).astype(np.int64)
        return cls(segment, column, outside, beyond.extents, observed, bounds, positions, following)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, part: slice) -> "Gaps":
        return replace(self, positions=self.positions[part], following=self.following[part])

    @cached_property
    def runs(self) -> np.ndarray:
        return self.segment.runs.take(self.positions)

    @cached_property
    def times(self) -> np.ndarray:
        return self.segment.times(self.positions)

    @cached_property
    def own(self) -> tuple[np.ndarray, np.ndarray]:
        """For each gap, where its run begins and ends among `observed`."""
        return self.bounds.take(self.runs), self.bounds[1:].take(self.runs)

    @cached_property
    def _outside_bounds(self) -> np.ndarray:
        """Where among `outside` each run's earlier points begin, and then its later ones."""
        sides = 2 * find(self.segment.groups, self.outside.groups) + (self.outside.ranks >= 0)
        return np.searchsorted(sides, np.arange(2 * len(self.segment.groups) + 1))

    def beyond(self, gaps: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Counts on past the ends of these gaps' runs: the points of `outside` that `at` would
        be if they were among `observed`, or -1 where the series has ended."""
        (first, end), sides = (bound[gaps] for bound in self.own), 2 * self.runs[gaps]
        low, turn, high = (self._outside_bounds[sides + i] for i in range(3))
        index = turn + at - np.where(at < first, first, end)
        return np.where((index >= low) & (index < high), index, -1)

    def shorts(self, before: int, after: int) -> np.ndarray:
        """For each gap, the sides on which it has fewer observations than that."""
        shorts, (first, end) = np.zeros(len(self), np.int8), self.own
        earliest, latest = self.following - before, self.following + (after - 1)
        for side, at, is_far in (
            (Short.BEFORE, earliest, earliest < first),
            (Short.AFTER, latest, latest >= end),
        ):
            far = np.flatnonzero(is_far)
            shorts[far[self.beyond(far, at[far]) < 0]] |= np.int8(side)
        return shorts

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
            first, last = (whole.times[self.runs] - self.times[:, None]).T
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
        self.exists = (at >= gaps.own[0]) & (at < gaps.own[1])
        far = np.flatnonzero(~self.exists)
        points = gaps.beyond(far % len(gaps), at.ravel()[far])
        self._far, self._outside = far[points >= 0], gaps.outside.take(points[points >= 0])
        self.exists.put(self._far, True)
        self._positions = gaps.observed.take(at.ravel(), mode="clip")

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
        times = self._merged(self._segment.times(self._positions), self._outside.times)
        return times - self._gaps.times

    @cached_property
    def ordinals(self) -> np.ndarray:
        return self._merged(self._segment.batch.ordinals.take(self._rows), self._outside.ordinals)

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
        return self._segment.order.take(self._positions)

    def _merged(self, near: np.ndarray, far: np.ndarray) -> np.ndarray:
        near[self._far] = far
        return near.reshape(self.exists.shape)
