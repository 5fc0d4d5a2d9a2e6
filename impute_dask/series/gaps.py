"""What a series method makes of some gaps.

The gaps of a segment, and the observations around them.

What a series method wants to know, and how one segment answers it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from functools import cached_property

import numpy as np
import pyarrow as pa

from impute_dask.series.segments import Extents, Halo, Points, Reach, Segment
from impute_dask.stats.sorting import Groups, has_sort_key
from impute_dask.table import numbers
from impute_dask.table.arrays import concat, find, patch
from impute_dask.table.batch import Batch
from impute_dask.table.stored import stored
from impute_dask.threads import blocks


class SkipReason(IntEnum):
    NONE = 0
    NOTHING_EARLIER = 1
    NOTHING_LATER = 2
    EMPTY_WINDOW = 3
    TOO_FAR = 4
    TOO_LONG = 5


class Truncated(IntFlag):
    """On which sides of a gap its series ended before the method had seen all it looks at."""

    BEFORE = 1
    AFTER = 2


REASONS = {
    SkipReason.NOTHING_EARLIER: "no earlier value",
    SkipReason.NOTHING_LATER: "no later value",
    SkipReason.EMPTY_WINDOW: "no value in its window",
    SkipReason.TOO_FAR: "the nearest value is beyond `limit`",
    SkipReason.TOO_LONG: "the gap is longer than `max_gap`",
}


@stored("series-answers", "values donors refusals shorts")
class SeriesFills:
    values: pa.Array
    donors: np.ndarray
    """A row of ordinals for each gap, which may be empty."""
    refusals: np.ndarray
    shorts: np.ndarray

    @classmethod
    def of(cls, values: pa.Array, *donors: np.ndarray) -> "SeriesFills":
        stacked = np.column_stack(donors) if donors else np.empty((len(values), 0), np.int64)
        return cls(values, stacked, *np.zeros((2, len(values)), np.int8))

    @classmethod
    def join(cls, parts: Sequence["SeriesFills"]) -> "SeriesFills":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(*((part.donors, part.refusals, part.shorts) for part in parts), strict=True)
        return cls(concat([part.values for part in parts]), *map(np.concatenate, arrays))

    def only(self, holds: np.ndarray, otherwise: SkipReason) -> "SeriesFills":
        """Refuse the gaps where something does not hold. The first refusal stands."""
        refusals = np.where(holds | (self.refusals > 0), self.refusals, np.int8(otherwise))
        return replace(self, refusals=refusals)

    def take(self, at: np.ndarray | slice) -> "SeriesFills":
        if isinstance(at, slice):
            return SeriesFills(self.values[at], self.donors[at], self.refusals[at], self.shorts[at])
        arrays = (array.take(at, axis=0) for array in (self.donors, self.refusals, self.shorts))
        return SeriesFills(self.values.take(at), *arrays)


@dataclass(frozen=True)
class SeriesGaps:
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
    def at(cls, segment: Segment, column: str, positions: np.ndarray, beyond: Halo) -> "SeriesGaps":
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

    def __getitem__(self, part: slice) -> "SeriesGaps":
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
            (Truncated.BEFORE, earliest, earliest < first),
            (Truncated.AFTER, latest, latest >= end),
        ):
            far = np.flatnonzero(is_far)
            shorts[far[self.beyond(far, at[far]) < 0]] |= np.int8(side)
        return shorts

    # Not cached: the cycle would keep a whole batch alive until the next garbage collection.
    @property
    def previous(self) -> "Observations":
        return Observations(self, self.following - 1)

    @property
    def next(self) -> "Observations":
        return Observations(self, self.following)

    def around(self, before: int, after: int) -> "Observations":
        """So many observations on either side, as arrays with one column for each gap."""
        return Observations(self, self.following + np.arange(-before, after)[:, None])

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


class Observations:
    """An observation for each gap. Where none `exists`, its other facts are arbitrary."""

    def __init__(self, gaps: SeriesGaps, at: np.ndarray) -> None:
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
        return np.where(self.exists, numbers.raw(self.values).reshape(self.exists.shape), 0)

    @cached_property
    def _rows(self) -> np.ndarray:
        return self._segment.order.take(self._positions)

    def _merged(self, near: np.ndarray, far: np.ndarray) -> np.ndarray:
        near[self._far] = far
        return near.reshape(self.exists.shape)


_NEIGHBOURS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class SeriesQuery:
    by: Sequence[str]
    order_by: Sequence[str]
    reach: Reach
    answer: Callable[[SeriesGaps], SeriesFills]

    def is_placed(self, batch: Batch) -> np.ndarray:
        return has_sort_key([batch[name] for name in self.order_by], len(batch))

    def groups(self, batch: Batch) -> Groups:
        return Groups.by([batch[name] for name in self.by], len(batch))

    def segment(self, batch: Batch) -> Segment:
        return Segment.sorting(batch, self.groups(batch), self.order_by)

    def solve(self, segment: Segment, column: str, rows: np.ndarray, beyond: Halo) -> SeriesFills:
        gaps = SeriesGaps.at(segment, column, segment.positions.take(rows), beyond)
        before, after = self.reach[:2]
        parts = (gaps[part] for part in blocks(len(gaps), _NEIGHBOURS_AT_ONCE // (before + after)))
        return SeriesFills.join(
            [replace(self.answer(part), shorts=part.shorts(before, after)) for part in parts]
        )
