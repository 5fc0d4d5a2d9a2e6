"""Answers the gaps of a whole dataset: in its batches if they allow, else through a shuffle."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.statistics.data import Data, Keep
from impute_dask.statistics.ordering import is_placed, sort_order
from impute_dask.statistics.series.answers import Answers
from impute_dask.statistics.series.edges import Edges, Reach, exchange
from impute_dask.statistics.series.segment import Beyond, Gaps, Segment
from impute_dask.table.arrays import find, is_present, plain, run_starts, whole
from impute_dask.table.batch import Batch
from impute_dask.table.stored import Stash, stored
from impute_dask.threads import blocks

MOST_POINTS = 2_000_000
"""The most observations that pass through the driver. More series than that take are shuffled."""
PARTITION_CELLS = 500_000
"""Small beside a shuffle's share, so that the shares come out about even."""
PARCEL_GAPS = 2_000_000
_SAMPLED_A_PARTITION = 64
_NEIGHBOURS_AT_ONCE = 2_000_000


@stored("series-partition")
class Partition:
    """A stretch of all the series, sorted."""

    groups: np.ndarray
    ordinals: np.ndarray
    columns: dict[str, pa.Array]


@stored("series-solved")
class Solved:
    """One column's answers, and the ordinals of their gaps."""

    ordinals: np.ndarray
    answers: Answers

    @classmethod
    def join(cls, parts: Sequence["Solved"]) -> "Solved":
        ordinals = np.concatenate([part.ordinals for part in parts])
        order = np.argsort(ordinals, kind="stable")
        return cls(ordinals[order], Answers.join([part.answers for part in parts]).take(order))

    def between(self, first: int, end: int) -> "Solved":
        at = np.arange(*np.searchsorted(self.ordinals, [first, end]))
        return Solved(self.ordinals[at], self.answers.take(at))


Parcel = Stash[dict[str, Solved]]
Context = Beyond | list[Parcel]


class _Seen(NamedTuple):
    """What the first pass tells of a batch."""

    first: int
    gaps: int
    edges: Edges | None


@dataclass(frozen=True)
class Solver:
    by: Sequence[str]
    order_by: Sequence[str]
    reach: Reach
    answer: Callable[[Gaps], Answers]

    def prepare(self, data: Data, columns: Sequence[str]) -> Mapping[int, Context]:
        look = partial(self._look, columns, MOST_POINTS / max(data.rows, 1))
        found = data.map(look, [*columns, *self.by, *self.order_by])
        seen = {key: batch for key, batch in found.items() if batch is not None}
        edges = [batch.edges for batch in seen.values() if batch.edges is not None]
        if len(edges) == len(seen) and (beyond := exchange(edges, self.reach)) is not None:
            return dict(zip(seen, beyond, strict=True))
        # Answers come back in parcels, each for the batches of one range of ordinals.
        gaps = np.array([batch.gaps for batch in seen.values()])
        heads = run_starts((np.cumsum(gaps) - gaps) // PARCEL_GAPS)
        firsts = np.array([batch.first for batch in seen.values()])
        parcels = self._shuffled(data, columns, firsts[heads])
        ranges = np.searchsorted(firsts[heads], firsts, "right") - 1
        return {key: parcels[i] for key, i in zip(seen, ranges, strict=True)}

    def answers(self, batch: Batch, context: Context) -> dict[str, tuple[np.ndarray, Answers]]:
        """For each column, those of `batch.gaps` that have a place in a series, answered."""
        placed = is_placed([batch[name] for name in self.order_by], len(batch))
        wanted = {c: rows for c, all_ in batch.gaps.items() if len(rows := all_[placed[all_]])}
        if isinstance(context, Beyond):
            segment = Segment(batch, batch.groups(self.by), self.order_by)
            return {
                column: (rows, self._solve(segment, column, segment.positions[rows], context))
                for column, rows in wanted.items()
            }
        parts: dict[str, list[Solved]] = {column: [] for column in wanted}
        for parcel in context:
            for column, solved in parcel.load().items():
                if column in parts:
                    parts[column].append(solved.between(batch.ordinals[0], batch.ordinals[-1] + 1))
        answers = {}
        for column, rows in wanted.items():
            solved = Solved.join(parts[column])
            answers[column] = rows, solved.answers.take(find(solved.ordinals, batch.ordinals[rows]))
        return answers

    def _solve(
        self, segment: Segment, column: str, positions: np.ndarray, beyond: Beyond
    ) -> Answers:
        gaps = Gaps.at(segment, column, positions, beyond)
        at_once = _NEIGHBOURS_AT_ONCE // (self.reach.before + self.reach.after)
        return Answers.join([self.answer(gaps[part]) for part in blocks(len(gaps), at_once)])

    def _look(self, columns: Sequence[str], points_a_row: float, batch: Batch) -> _Seen | None:
        if not len(batch):
            return None
        segment, edges = Segment(batch, batch.groups(self.by), self.order_by), None
        runs = np.arange(len(segment.starts))
        points = min(len(runs) * (self.reach.before + self.reach.after), len(batch)) * len(columns)
        if len(runs) == 1 or points <= points_a_row * len(batch):
            edges = Edges.of(segment, runs, columns, self.reach)
        return _Seen(batch.ordinals[0], sum(batch[name].null_count for name in columns), edges)

    def _shuffled(
        self, data: Data, columns: Sequence[str], firsts: np.ndarray
    ) -> list[list[Parcel]]:
        """Sort by ranges, not by hash, so that even one huge series is cut to a bounded size."""
        names = list(dict.fromkeys([*self.order_by, *columns]))
        chunk = partial(self._records, names, self._splitters(data, len(names) + 2))
        finish = partial(self._sort, names, columns, data.keep)
        shares = data.shuffle(chunk, finish, [*names, *self.by]).get("series", [])
        edges = dict(sorted((i, e) for share in shares for i, _, e in share))
        beyond = dict(zip(edges, exchange(list(edges.values()), self.reach) or [], strict=True))
        work = [[(stash, beyond[i]) for i, stash, _ in share] for share in shares]
        packed = data.spread(partial(self._pack, columns, firsts, data.keep), work)
        return [[own[i] for own in packed if i in own] for i in range(len(firsts))]

    def _place(self, batch: Batch) -> tuple[np.ndarray, pa.Table]:
        """The placed rows, and what they sort by. Ordinals break ties, as the stored order does."""
        rows = np.flatnonzero(is_placed([batch[name] for name in self.order_by], len(batch)))
        keys = [plain(batch[name].take(rows)) for name in self.order_by]
        columns = [batch.groups(self.by)[rows], *keys, batch.ordinals[rows]]
        return rows, pa.table(columns, [f"key {i}" for i in range(len(columns))])

    def _splitters(self, data: Data, width: int) -> pa.Table:
        partitions = -(-data.rows * width // PARTITION_CELLS)
        sample = data.sample(_SAMPLED_A_PARTITION * partitions, [*self.by, *self.order_by])
        _, places = self._place(sample)
        step = max(-(-len(places) // partitions), 1)
        return places.take(_in_order(places)[step::step])

    def _records(self, names: Sequence[str], splitters: pa.Table, batch: Batch) -> dict[str, Any]:
        rows, places = self._place(batch)
        partition = np.zeros(len(rows) + len(splitters), np.uint64)
        if len(splitters):
            order = _in_order(pa.concat_tables([places, splitters]))
            partition[order] = np.cumsum(order >= len(rows))
        cells = [plain(batch[name].take(rows)) for name in names]
        columns = [partition[: len(rows)], places[0], batch.ordinals[rows], *cells]
        labels = ["hash", "group", "ordinal", *map(str, range(len(names)))]
        return {"series": pa.table(columns, labels)}

    def _sort(
        self, names: Sequence[str], columns: Sequence[str], keep: Keep, _: str, records: pa.Table
    ) -> list[tuple[int, Stash[Partition], Edges]]:
        numbers, found = records["hash"].to_numpy(), []
        order, arrays = sort_order(numbers, []), list(map(whole, records.columns[1:]))
        for rows in np.split(order, run_starts(numbers[order])[1:]):
            groups, ordinals, *cells = (array.take(rows) for array in arrays)
            batch = Batch.of(dict(zip(names, cells, strict=True)), ordinals.to_numpy())
            segment = Segment(batch, groups.to_numpy(), self.order_by)
            # Only the series at its two ends can go on in another partition.
            edges = Edges.of(segment, np.unique([0, len(segment.starts) - 1]), columns, self.reach)
            cut = batch.take(segment.order, names)
            stash = keep(
                Partition(segment.groups[segment.runs], cut.ordinals, {n: cut[n] for n in names})
            )
            found.append((int(numbers[rows[0]]), stash, edges))
        return found

    def _pack(
        self,
        columns: Sequence[str],
        firsts: np.ndarray,
        keep: Keep,
        share: list[tuple[Stash[Partition], Beyond]],
    ) -> dict[int, Parcel]:
        parts: dict[str, list[Solved]] = {}
        for stash, beyond in share:
            partition = stash.load()
            batch = Batch.of(partition.columns, partition.ordinals)
            segment = Segment(batch, partition.groups, self.order_by)
            for column in columns:
                if len(rows := np.flatnonzero(~is_present(batch[column]))):
                    answers = self._solve(segment, column, segment.positions[rows], beyond)
                    parts.setdefault(column, []).append(Solved(batch.ordinals[rows], answers))
        solved, parcels = {column: Solved.join(own) for column, own in parts.items()}, {}
        for i, (first, end) in enumerate(zip(firsts, [*firsts[1:], 2**62], strict=True)):
            cuts = ((column, own.between(first, end)) for column, own in solved.items())
            if parcel := {column: cut for column, cut in cuts if len(cut.ordinals)}:
                parcels[i] = keep(parcel)
        return parcels


def _in_order(places: pa.Table) -> np.ndarray:
    groups, *keys = map(whole, places.columns)
    return sort_order(groups.to_numpy(), keys)
