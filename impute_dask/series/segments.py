"""Sorted segments of series, and the halo exchange between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.stats.sorting import Groups, has_sort_key, ranks, sort_order, stable_order
from impute_dask.table import numbers
from impute_dask.table.arrays import decoded, find, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.stored import stored


@stored("series-points", "groups ranks times ordinals values")
class Points:
    """Observations of one column, sorted by group and rank."""

    groups: np.ndarray
    ranks: np.ndarray
    """Rows from the start of the run. A halo point's rank is negative, or past the run's end."""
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


@stored("series-extents", "groups ranks times")
class Extents:
    """The rank and the time of the first and of the last row of some whole series."""

    groups: np.ndarray
    ranks: np.ndarray
    times: np.ndarray


@stored("series-beyond", "points extents")
class Halo:
    """What a segment needs from the other segments."""

    points: dict[str, Points]
    extents: Extents | None


class Segment:
    """A batch in series order. A *position* counts its rows that have a sort key, in that order."""

    def __init__(
        self, batch: Batch, groups: Groups, order_by: Sequence[str], order: np.ndarray
    ) -> None:
        self.batch, self.keys, self.order = batch, [batch[name] for name in order_by], order
        codes = groups.codes.take(self.order)
        self.starts = run_starts(codes)
        self.ends = np.append(self.starts, len(codes))[1:]
        self.groups = groups.hashes[codes[self.starts]]

    @classmethod
    def from_batch(cls, batch: Batch, groups: Groups, order_by: Sequence[str]) -> "Segment":
        keys = [batch[name] for name in order_by]
        if (has_key := has_sort_key(keys, len(batch))).all():
            return cls(batch, groups, order_by, stable_order(groups.codes, *map(ranks, keys)))
        rows = np.flatnonzero(has_key)
        order = stable_order(groups.codes[rows], *(ranks(decoded(key.take(rows))) for key in keys))
        return cls(batch, groups, order_by, rows[order])

    @cached_property
    def positions(self) -> np.ndarray:
        """The position of each row of the batch, or -1."""
        positions = np.full(len(self.batch), -1)
        positions[self.order] = np.arange(len(self.order))
        return positions

    @cached_property
    def runs(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts)), self.ends - self.starts)

    @cached_property
    def time_unit(self) -> float | None:
        """One unit of `times` in natural units. None if the order has no distances."""
        if len(self.keys) != 1 or not numbers.is_quantity(type_ := self.keys[0].type):
            return None
        return 1.0 if types.is_decimal(type_) else float(numbers.raw_unit(type_))

    def times(self, positions: np.ndarray) -> np.ndarray:
        """Integers where possible: a float cannot hold today's date in nanoseconds."""
        if self.time_unit is None:
            return np.zeros(positions.shape, np.int64)
        return self._row_times.take(self.order.take(positions))

    @cached_property
    def _row_times(self) -> np.ndarray:
        (key,) = self.keys
        if types.is_floating(key.type) or types.is_decimal(key.type):
            return numbers.floats(key)
        return numbers.raw(key).astype(np.int64, copy=False)

    def is_observed(self, column: str) -> np.ndarray:
        """For each position, whether the column has a usable value."""
        return numbers.is_finite(self.batch[column]).take(self.order)

    def points(self, column: str, positions: np.ndarray) -> Points:
        rows, runs = self.order[positions], np.searchsorted(self.ends, positions, "right")
        location = self.groups[runs], positions - self.starts[runs], self.times(positions)
        return Points(*location, self.batch.ordinals[rows], decoded(self.batch[column].take(rows)))

    def extents(self, runs: np.ndarray) -> Extents:
        """The extents of these runs, as if each were a whole series."""
        ends = np.column_stack([self.starts[runs], self.ends[runs] - 1])
        return Extents(self.groups[runs], ends - ends[:, :1], self.times(ends))


class Reach(NamedTuple):
    """How many observations a fill may need on either side of its gap."""

    before: int
    after: int
    extents: bool = False
    """Whether it needs to know where the series begins and ends."""


@dataclass(frozen=True)
class Boundaries:
    """The first and last observations of a segment's runs, from which halos are built."""

    runs: Extents
    keys: list[pa.Array]
    """The order keys of the first and the last row of each run, interleaved."""
    points: dict[str, Points]
    needs: dict[str, np.ndarray]
    """For each column and run: whether a gap looks beyond its start, and beyond its end."""

    @classmethod
    def of(
        cls, segment: Segment, runs: np.ndarray, columns: Sequence[str], reach: Reach
    ) -> "Boundaries":
        starts, ends = segment.starts[runs], segment.ends[runs]
        rows = segment.order[np.column_stack([starts, ends - 1]).ravel()]
        points, needs = {}, {}
        for column in columns:
            observed = np.flatnonzero(segment.is_observed(column))
            first, end = np.searchsorted(observed, starts), np.searchsorted(observed, ends)
            head = np.minimum(first + reach.after, end)
            at, _ = _range_pairs(first, head, np.maximum(end - reach.before, head), end)
            points[column] = segment.points(column, observed[at])
            # No gap looks beyond an end at which a run has enough observations in a row.
            early, late = (np.minimum(side, ends - starts) for side in reach[:2])
            needs[column] = np.column_stack(
                [
                    np.searchsorted(observed, starts + early) - first < early,
                    end - np.searchsorted(observed, ends - late) < late,
                ]
            )
        keys = [decoded(key.take(rows)) for key in segment.keys]
        return cls(segment.extents(runs), keys, points, needs)


def exchange_halos(boundaries: Sequence[Boundaries], reach: Reach) -> list[Halo] | None:
    """Each segment's halo, or None if two segments overlap in a series.

    Rows of equal keys are taken in the order of their segments.
    """
    if not boundaries:
        return []
    groups = np.concatenate([part.runs.groups for part in boundaries])
    keys = [pa.concat_arrays(key) for key in zip(*(part.keys for part in boundaries), strict=True)]
    ends = sort_order(np.repeat(groups, 2), keys)
    if (ends[::2] // 2 != ends[1::2] // 2).any():
        return None

    # Global positions: all runs laid end to end, one series after another. For each run,
    # `offset` has the start of its series, its own start and end, and the end of its series.
    order = ends[::2] // 2
    lengths = np.concatenate([part.runs.ranks[:, 1] + 1 for part in boundaries])
    starts = np.empty_like(lengths)
    starts[order] = np.cumsum(lengths[order]) - lengths[order]
    heads = run_starts(groups[order])
    series = find(groups[order][heads], groups)
    first, last = order[heads][series], order[np.append(heads, len(order))[1:] - 1][series]
    offset = np.column_stack([starts[first], starts, starts + lengths, (starts + lengths)[last]])
    cuts = np.cumsum([len(part.runs.groups) for part in boundaries])[:-1]
    offsets = np.split(offset, cuts)

    halos = [Halo({}, None) for _ in boundaries]
    if reach.extents:
        times = np.concatenate([part.runs.times for part in boundaries])
        spans = np.split(np.column_stack([times[first, 0], times[last, 1]]), cuts)
        halos = [
            Halo({}, Extents(part.runs.groups, offset[:, ::3] - offset[:, 1:2] - [0, 1], span))
            for part, offset, span in zip(boundaries, offsets, spans, strict=True)
        ]
    for column in boundaries[0].points:
        points = _ranked_globally(boundaries, offsets, column)
        for part, offset, halo in zip(boundaries, offsets, halos, strict=True):
            needs_halo = part.needs[column].any(axis=1)
            offset = offset[needs_halo]
            before, after = (part.needs[column][needs_halo] * reach[:2]).T
            lowest, low, high, highest = np.searchsorted(points.ranks, offset).T
            lowest, highest = np.maximum(low - before, lowest), np.minimum(high + after, highest)
            at, run = _range_pairs(lowest, low, high, highest)
            if len(at):
                near = points.take(at)
                halo.points[column] = replace(near, ranks=near.ranks - offset[run, 1])
    return halos


def _ranked_globally(
    boundaries: Sequence[Boundaries], offsets: Sequence[np.ndarray], column: str
) -> Points:
    """Every segment's points of a column, ranked by their global position."""
    parts = []
    for part, offset in zip(boundaries, offsets, strict=True):
        points = part.points[column]
        run_start = offset[find(part.runs.groups, points.groups), 1]
        parts.append(replace(points, ranks=points.ranks + run_start))
    joined = Points.join(parts)
    return joined.take(stable_order(joined.ranks))


def _range_pairs(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate range(a[i], b[i]) and range(c[i], d[i]) for each i. Also returns each i."""
    starts, sizes = np.column_stack([a, c]).ravel(), np.column_stack([b - a, d - c]).ravel()
    which = np.repeat(np.arange(len(sizes)), sizes)
    return np.arange(len(which)) + (starts - np.cumsum(sizes) + sizes)[which], which // 2
