"""What segments tell each other: the first and the last observations of each run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.statistics.ordering import sort_order, stable_order
from impute_dask.statistics.series.segment import Beyond, Extents, Points, Segment
from impute_dask.table.arrays import find, plain, run_starts


class Reach(NamedTuple):
    """How many observations a fill may need on either side of its gap."""

    before: int
    after: int
    extents: bool = False
    """Whether it needs to know where the series begins and ends."""


@dataclass(frozen=True)
class Edges:
    runs: Extents
    keys: list[pa.Array]
    """Of the first and the last row of each run in turn."""
    points: dict[str, Points]
    needs: dict[str, np.ndarray]
    """For each column and run: whether a gap looks beyond its start, and beyond its end."""

    @classmethod
    def of(
        cls, segment: Segment, runs: np.ndarray, columns: Sequence[str], reach: Reach
    ) -> "Edges":
        starts, ends = segment.starts[runs], segment.ends[runs]
        rows = segment.order[np.column_stack([starts, ends - 1]).ravel()]
        points, needs = {}, {}
        for column in columns:
            observed = np.flatnonzero(segment.is_observed(column))
            first, end = np.searchsorted(observed, starts), np.searchsorted(observed, ends)
            head = np.minimum(first + reach.after, end)
            at, _ = _outer(first, head, np.maximum(end - reach.before, head), end)
            points[column] = segment.points(column, observed[at])
            # No gap looks beyond an end at which a run has enough observations in a row.
            early, late = (np.minimum(side, ends - starts) for side in reach[:2])
            needs[column] = np.column_stack(
                [
                    np.searchsorted(observed, starts + early) - first < early,
                    end - np.searchsorted(observed, ends - late) < late,
                ]
            )
        keys = [plain(key.take(rows)) for key in segment.keys]
        return cls(segment.extents(runs), keys, points, needs)


def exchange(edges: Sequence[Edges], reach: Reach) -> list[Beyond] | None:
    """What lies beyond each segment; None if two of them overlap in a series.

    Rows of equal keys are taken in the order of their segments.
    """
    if not edges:
        return []
    groups = np.concatenate([part.runs.groups for part in edges])
    keys = [pa.concat_arrays(key) for key in zip(*(part.keys for part in edges), strict=True)]
    ends = sort_order(np.repeat(groups, 2), keys)
    if (ends[::2] // 2 != ends[1::2] // 2).any():
        return None

    # Lay all the runs end to end, one series after another, on one line.
    order, lengths = ends[::2] // 2, np.concatenate([part.runs.ranks[:, 1] + 1 for part in edges])
    starts = np.empty_like(lengths)
    starts[order] = np.cumsum(lengths[order]) - lengths[order]
    heads = run_starts(groups[order])
    series = find(groups[order][heads], groups)
    first, last = order[heads][series], order[np.append(heads, len(order))[1:] - 1][series]
    line = np.column_stack([starts[first], starts, starts + lengths, (starts + lengths)[last]])
    cuts = np.cumsum([len(part.runs.groups) for part in edges])[:-1]
    lines = np.split(line, cuts)

    beyond = [Beyond({}, None) for _ in edges]
    if reach.extents:
        times = np.concatenate([part.runs.times for part in edges])
        spans = np.split(np.column_stack([times[first, 0], times[last, 1]]), cuts)
        beyond = [
            Beyond({}, Extents(part.runs.groups, own[:, ::3] - own[:, 1:2] - [0, 1], span))
            for part, own, span in zip(edges, lines, spans, strict=True)
        ]
    for column in edges[0].points:
        points = _on_line(edges, lines, column)
        for part, own, found in zip(edges, lines, beyond, strict=True):
            is_needy = part.needs[column].any(axis=1)
            own, (before, after) = own[is_needy], (part.needs[column][is_needy] * reach[:2]).T
            lowest, low, high, highest = np.searchsorted(points.ranks, own).T
            lowest, highest = np.maximum(low - before, lowest), np.minimum(high + after, highest)
            at, run = _outer(lowest, low, high, highest)
            if len(at):
                near = points.take(at)
                found.points[column] = replace(near, ranks=near.ranks - own[run, 1])
    return beyond


def _on_line(edges: Sequence[Edges], lines: Sequence[np.ndarray], column: str) -> Points:
    """Every segment's points of a column, ranked by their place on the line."""
    parts = []
    for part, line in zip(edges, lines, strict=True):
        own = part.points[column]
        parts.append(replace(own, ranks=own.ranks + line[find(part.runs.groups, own.groups), 1]))
    points = Points.join(parts)
    return points.take(stable_order(points.ranks))


def _outer(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each i in turn, the numbers from a[i] to b[i] and from c[i] to d[i]; and their i."""
    starts, sizes = np.column_stack([a, c]).ravel(), np.column_stack([b - a, d - c]).ravel()
    which = np.repeat(np.arange(len(sizes)), sizes)
    return np.arange(len(which)) + (starts - np.cumsum(sizes) + sizes)[which], which // 2
