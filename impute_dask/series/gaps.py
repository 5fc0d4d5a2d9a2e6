"""The interface to a series method: a segment's gaps, their neighbours, and the resulting fills."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from functools import cached_property

import numpy as np
import pyarrow as pa

from impute_dask.series.order import ColumnOrder
from impute_dask.series.segments import Extents, Halo, Points, Reach, Segment
from impute_dask.stats.sorting import Groups, has_sort_key
from impute_dask.table import numbers
from impute_dask.table.arrays import concat, find, patch
from impute_dask.table.batch import Batch
from impute_dask.table.stored import stored
from impute_dask.threads import blocks

_KEY_PREFIX = "\0order of "
_NEIGHBOURS_AT_ONCE = 2_000_000


class SkipReason(IntEnum):
    NONE = 0
    NOTHING_EARLIER = 1
    NOTHING_LATER = 2
    EMPTY_WINDOW = 3
    TOO_FAR = 4
    TOO_LONG = 5


class Truncated(IntFlag):
    """The sides of a gap on which its series ended within the method's reach."""

    BEFORE = 1
    AFTER = 2


REASONS = {
    SkipReason.NOTHING_EARLIER: "no earlier value",
    SkipReason.NOTHING_LATER: "no later value",
    SkipReason.EMPTY_WINDOW: "no value in its window",
    SkipReason.TOO_FAR: "the nearest value is beyond `limit`",
    SkipReason.TOO_LONG: "the gap is longer than `max_gap`",
}


@stored("series-answers", "values donors skip_reasons shorts")
class SeriesFills:
    values: pa.Array
    donors: np.ndarray
    """A row of ordinals for each gap, which may be empty."""
    skip_reasons: np.ndarray
    truncated: np.ndarray
    """For each gap, its `SkipReason` and its `Truncated` flags."""

    @classmethod
    def of(cls, values: pa.Array, *donors: np.ndarray) -> "SeriesFills":
        stacked = np.column_stack(donors) if donors else np.empty((len(values), 0), np.int64)
        return cls(values, stacked, *np.zeros((2, len(values)), np.int8))

    @classmethod
    def join(cls, parts: Sequence["SeriesFills"]) -> "SeriesFills":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(
            *((part.donors, part.skip_reasons, part.truncated) for part in parts), strict=True
        )
        return cls(concat([part.values for part in parts]), *map(np.concatenate, arrays))

    def only(self, holds: np.ndarray, otherwise: SkipReason) -> "SeriesFills":
        """Skip the gaps where `holds` is false. A gap keeps its first skip reason."""
        skip_reasons = np.where(
            holds | (self.skip_reasons > 0), self.skip_reasons, np.int8(otherwise)
        )
        return replace(self, skip_reasons=skip_reasons)

    def take(self, at: np.ndarray | slice) -> "SeriesFills":
        if isinstance(at, slice):
            return SeriesFills(
                self.values[at], self.donors[at], self.skip_reasons[at], self.truncated[at]
            )
        arrays = (
            array.take(at, axis=0) for array in (self.donors, self.skip_reasons, self.truncated)
        )
        return SeriesFills(self.values.take(at), *arrays)


@dataclass(frozen=True)
class SeriesGaps:
    """Some gaps of one column of a segment."""

    segment: Segment
    column: str
    halo: Points
    extents: Extents | None
    observed: np.ndarray
    """The positions of the segment's own observations, and a dummy so that it is never empty."""
    bounds: np.ndarray
    """Where each run begins among them."""
    positions: np.ndarray
    following: np.ndarray
    """For each gap, the first of `observed` after it."""

    @classmethod
    def at(cls, segment: Segment, column: str, positions: np.ndarray, halo: Halo) -> "SeriesGaps":
        is_observed = segment.is_observed(column)
        unobserved = np.flatnonzero(~is_observed)
        observed_before = np.empty(len(is_observed), np.int32)
        observed_before[unobserved] = unobserved - np.arange(len(unobserved))
        observed = np.flatnonzero(np.append(is_observed, True))
        observed[-1] = 0
        bounds = np.searchsorted(observed[:-1], np.append(segment.starts, len(is_observed)))
        points = halo.points.get(column) or segment.points(column, positions[:0])
        following = observed_before.take(positions).astype(np.int64)
        return cls(segment, column, points, halo.extents, observed, bounds, positions, following)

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
    def run_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """For each gap, where its run begins and ends in `observed`."""
        return self.bounds.take(self.runs), self.bounds[1:].take(self.runs)

    @cached_property
    def _halo_bounds(self) -> np.ndarray:
        """Where in `halo` each run's earlier points begin, and then its later ones."""
        sides = 2 * find(self.segment.groups, self.halo.groups) + (self.halo.ranks >= 0)
        return np.searchsorted(sides, np.arange(2 * len(self.segment.groups) + 1))

    def halo_index(self, gaps: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Map indices into `observed` that lie outside these gaps' runs to indices into `halo`.

        The result is -1 where the series has ended.
        """
        (first, end), sides = (bound[gaps] for bound in self.run_bounds), 2 * self.runs[gaps]
        low, middle, high = (self._halo_bounds[sides + i] for i in range(3))
        index = middle + at - np.where(at < first, first, end)
        return np.where((index >= low) & (index < high), index, -1)

    def truncation(self, before: int, after: int) -> np.ndarray:
        """For each gap, the `Truncated` sides, which have fewer observations than asked for."""
        flags, (first, end) = np.zeros(len(self), np.int8), self.run_bounds
        earliest, latest = self.following - before, self.following + (after - 1)
        for side, at, is_outside in (
            (Truncated.BEFORE, earliest, earliest < first),
            (Truncated.AFTER, latest, latest >= end),
        ):
            outside = np.flatnonzero(is_outside)
            flags[outside[self.halo_index(outside, at[outside]) < 0]] |= np.int8(side)
        return flags

    # Not cached: the cycle would keep a whole batch alive until the next garbage collection.
    @property
    def previous(self) -> "Observations":
        return Observations(self, self.following - 1)

    @property
    def next(self) -> "Observations":
        return Observations(self, self.following)

    def around(self, before: int, after: int) -> "Observations":
        """The nearest observations on either side, as arrays with one column for each gap."""
        return Observations(self, self.following + np.arange(-before, after)[:, None])

    def lengths(self, in_time: bool) -> np.ndarray:
        """The length of each gap's run of gaps: in rows, or in time between its observations.

        Where a series begins or ends with gaps, its first or last row replaces the observation.
        """
        segment = self.segment
        extents = segment.extents(np.arange(len(segment.starts)))
        if self.extents is not None:
            runs = find(segment.groups, self.extents.groups)
            extents.ranks[runs], extents.times[runs] = self.extents.ranks, self.extents.times
        before, after = self.previous, self.next
        if in_time:
            first, last = (extents.times[self.runs] - self.times[:, None]).T
            ahead = np.where(after.exists, after.elapsed, last)
            return ahead - np.where(before.exists, before.elapsed, first)
        rank = self.positions - segment.starts[self.runs]
        first, last = (extents.ranks[self.runs] - rank[:, None]).T
        ahead = np.where(after.exists, after.steps, last + 1)
        return ahead - np.where(before.exists, before.steps, first - 1) - 1


class Observations:
    """An observation for each gap. Where `exists` is false, the other attributes are arbitrary."""

    def __init__(self, gaps: SeriesGaps, at: np.ndarray) -> None:
        self._gaps, self._segment = gaps, gaps.segment
        self.exists = (at >= gaps.run_bounds[0]) & (at < gaps.run_bounds[1])
        outside = np.flatnonzero(~self.exists)
        points = gaps.halo_index(outside % len(gaps), at.ravel()[outside])
        self._in_halo = outside[points >= 0]
        self._halo = gaps.halo.take(points[points >= 0])
        self.exists.put(self._in_halo, True)
        self._positions = gaps.observed.take(at.ravel(), mode="clip")

    @cached_property
    def steps(self) -> np.ndarray:
        """Rows from the gap; negative for an earlier observation."""
        starts = self._segment.starts[self._gaps.runs[self._in_halo % len(self._gaps)]]
        positions = self._merged(self._positions.copy(), starts + self._halo.ranks)
        return positions - self._gaps.positions

    @cached_property
    def elapsed(self) -> np.ndarray:
        """Raw time from the gap, or rows if the order has no distances."""
        if self._segment.time_unit is None:
            return self.steps
        times = self._merged(self._segment.times(self._positions), self._halo.times)
        return times - self._gaps.times

    @cached_property
    def ordinals(self) -> np.ndarray:
        return self._merged(self._segment.batch.ordinals.take(self._rows), self._halo.ordinals)

    @cached_property
    def values(self) -> pa.Array:
        """One-dimensional, whatever the shape of the other attributes."""
        values = self._segment.batch[self._gaps.column].take(self._rows)
        return patch(values, self._in_halo, self._halo.values) if len(self._in_halo) else values

    @cached_property
    def raw_values(self) -> np.ndarray:
        return np.where(self.exists, numbers.raw(self.values).reshape(self.exists.shape), 0)

    @cached_property
    def _rows(self) -> np.ndarray:
        return self._segment.order.take(self._positions)

    def _merged(self, local: np.ndarray, outside: np.ndarray) -> np.ndarray:
        local[self._in_halo] = outside
        return local.reshape(self.exists.shape)


@dataclass(frozen=True)
class SeriesQuery:
    """A series method's grouping, order and reach, and its function from gaps to fills."""

    by: Sequence[str]
    order_by: Sequence[str]
    reach: Reach
    fill: Callable[[SeriesGaps], SeriesFills]
    orders: Sequence[ColumnOrder] = ()

    @property
    def keys(self) -> list[str]:
        """The columns of a `keyed` batch that sort its rows."""
        converted = {order.column for order in self.orders}
        return [_KEY_PREFIX * (name in converted) + name for name in self.order_by]

    def keyed(self, batch: Batch) -> Batch:
        """The batch with its `keys`. The columns that they come from stay as they are."""
        keys = {_KEY_PREFIX + o.column: o.keys(batch[o.column]) for o in self.orders}
        return replace(batch, read=lambda name: keys[name] if name in keys else batch[name])

    def has_order_key(self, batch: Batch) -> np.ndarray:
        return has_sort_key([batch[name] for name in self.keys], len(batch))

    def groups(self, batch: Batch) -> Groups:
        return Groups.by([batch[name] for name in self.by], len(batch))

    def segment(self, batch: Batch) -> Segment:
        return Segment.from_batch(batch, self.groups(batch), self.keys)

    def fills(self, segment: Segment, column: str, rows: np.ndarray, halo: Halo) -> SeriesFills:
        gaps = SeriesGaps.at(segment, column, segment.positions.take(rows), halo)
        before, after = self.reach[:2]
        parts = (gaps[part] for part in blocks(len(gaps), _NEIGHBOURS_AT_ONCE // (before + after)))
        return SeriesFills.join(
            [replace(self.fill(part), truncated=part.truncation(before, after)) for part in parts]
        )
