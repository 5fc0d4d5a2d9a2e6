"""Answers series whose batches overlap: sorts all rows into partitions, and sends back parcels.

The sort is by ranges, not by hash, so that even one huge series is cut to a bounded size.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.statistics.data import Data, Keep
from impute_dask.statistics.ordering import Groups, sort_order, stable_order
from impute_dask.statistics.series.answers import Answers
from impute_dask.statistics.series.edges import Edges, exchange
from impute_dask.statistics.series.question import Question
from impute_dask.statistics.series.segment import Beyond, Segment
from impute_dask.table.arrays import find, is_present, plain, run_starts, whole, within
from impute_dask.table.batch import Batch
from impute_dask.table.stored import Stash, stored

PARTITION_CELLS = 500_000
"""Small beside a shuffle's share, so that the shares come out about even."""
_SAMPLED_A_PARTITION = 64
_LINGERING_BYTES = 140 * 2**20
"""The parcels of two ranges, which the next batches are likely to need again."""


@stored("series-partition")
class Partition:
    """A stretch of all the series, sorted."""

    ordinals: np.ndarray
    columns: dict[str, pa.Array]
    groups: np.ndarray
    lengths: np.ndarray
    """Of each group's run."""

    def segment(self, order_by: Sequence[str]) -> Segment:
        batch = Batch.of(self.columns, self.ordinals)
        codes = np.repeat(np.arange(len(self.groups), dtype=np.uint32), self.lengths)
        return Segment(batch, Groups(self.groups, codes), order_by, np.arange(len(codes)))


@stored("series-solved")
class Solved:
    """One column's answers, and the ordinals of their gaps."""

    ordinals: np.ndarray
    answers: Answers

    @classmethod
    def join(cls, parts: Sequence["Solved"]) -> "Solved":
        ordinals = np.concatenate([part.ordinals for part in parts])
        order = stable_order(ordinals)
        return cls(ordinals.take(order), Answers.join([p.answers for p in parts]).take(order))

    def between(self, first: int, end: int) -> "Solved":
        at = within(self.ordinals, slice(first, end))
        return Solved(self.ordinals[at], self.answers.take(at))


Parcel = Stash[dict[str, Solved]]


def solve(
    question: Question, data: Data, columns: Sequence[str], firsts: np.ndarray
) -> list[list[Parcel]]:
    """The parcels for each of the ranges of ordinals that begin at `firsts`."""
    names = list(dict.fromkeys([*question.order_by, *columns]))
    chunk = partial(_records, question, names, _splitters(question, data, len(names) + 2))
    finish = partial(_sort, question, names, columns, data.keep)
    shares = data.shuffle(chunk, finish, [*names, *question.by]).get("series", [])
    edges = dict(sorted((i, e) for share in shares for i, _, e in share))
    beyond = dict(zip(edges, exchange(list(edges.values()), question.reach) or [], strict=True))
    work = [[(stash, beyond[i]) for i, stash, _ in share] for share in shares]
    packed = data.spread(partial(_pack, question, columns, firsts, data.keep), work)
    return [[own[i] for own in packed if i in own] for i in range(len(firsts))]


def unpack(
    parcels: Sequence[Parcel], batch: Batch, gaps: Mapping[str, np.ndarray]
) -> dict[str, Answers]:
    parts: dict[str, list[Solved]] = {column: [] for column in gaps}
    for parcel in parcels:
        held = parcel.load()
        for column in held.keys() & parts.keys():
            parts[column].append(held[column].between(batch.ordinals[0], batch.ordinals[-1] + 1))
        parcel.release(_LINGERING_BYTES)
    answers = {}
    for column, rows in gaps.items():
        solved = Solved.join(parts[column])
        answers[column] = solved.answers
        if len(rows) < len(solved.ordinals):
            answers[column] = solved.answers.take(find(solved.ordinals, batch.ordinals[rows]))
    return answers


def _put_away(keep: Keep, value: object) -> Stash[Any]:
    """Otherwise a worker's cache would fill with all the data that passes through it."""
    stash = keep(value)
    stash.release()
    return stash


def _placed(question: Question, batch: Batch, names: Sequence[str]) -> Batch:
    placed = question.is_placed(batch)
    return batch if placed.all() else batch.take(np.flatnonzero(placed), [*names, *question.by])


def _places(question: Question, batch: Batch) -> pa.Table:
    """What the rows sort by. Ordinals break ties, as the stored order does."""
    hashes, codes = question.groups(batch)
    keys = [plain(batch[name]) for name in question.order_by]
    columns = [hashes.take(codes), *keys, batch.ordinals]
    return pa.table(columns, [f"key {i}" for i in range(len(columns))])


def _in_order(places: pa.Table) -> np.ndarray:
    groups, *keys = map(whole, places.columns)
    return sort_order(groups.to_numpy(), keys)


def _splitters(question: Question, data: Data, width: int) -> pa.Table:
    partitions = -(-data.rows * width // PARTITION_CELLS)
    sample = data.sample(_SAMPLED_A_PARTITION * partitions, [*question.by, *question.order_by])
    places = _places(question, _placed(question, sample, question.order_by))
    step = max(-(-len(places) // partitions), 1)
    return places.take(_in_order(places)[step::step])


def _records(
    question: Question, names: Sequence[str], splitters: pa.Table, batch: Batch
) -> dict[str, pa.Table]:
    batch = _placed(question, batch, names)
    places = _places(question, batch)
    order = _in_order(pa.concat_tables([places, splitters]) if len(splitters) else places)
    is_splitter = order >= len(batch)
    partition, rows = np.cumsum(is_splitter, dtype=np.uint64)[~is_splitter], order[~is_splitter]
    # Sorted here, in the cache, the rows are later moved in runs and not one by one.
    cells = (plain(batch[name].take(rows)) for name in names)
    columns = [partition, places[0].take(rows), batch.ordinals.take(rows), *cells]
    return {"series": pa.table(columns, ["hash", "group", "ordinal", *map(str, range(len(names)))])}


def _sort(
    question: Question,
    names: Sequence[str],
    columns: Sequence[str],
    keep: Keep,
    _: str,
    records: pa.Table,
) -> list[tuple[int, Stash[Partition], Edges]]:
    numbers, groups, ordinals = (column.to_numpy() for column in records.columns[:3])
    cells = dict(zip(names, map(whole, records.columns[3:]), strict=True))
    by_number, found = stable_order(numbers), []
    for rows in np.split(by_number, run_starts(numbers.take(by_number))[1:]):
        rows = rows.take(
            sort_order(groups.take(rows), [cells[n].take(rows) for n in question.order_by])
        )
        heads = run_starts(hashes := groups.take(rows))
        own = {name: array.take(rows) for name, array in cells.items()}
        partition = Partition(
            ordinals.take(rows), own, hashes[heads], np.diff(heads, append=len(rows))
        )
        # Only the series at its two ends can go on in another partition.
        ends = np.unique([0, len(heads) - 1])
        edges = Edges.of(partition.segment(question.order_by), ends, columns, question.reach)
        found.append((int(numbers[rows[0]]), _put_away(keep, partition), edges))
    return found


def _pack(
    question: Question,
    columns: Sequence[str],
    firsts: np.ndarray,
    keep: Keep,
    share: list[tuple[Stash[Partition], Beyond]],
) -> dict[int, Parcel]:
    parts: dict[str, list[Solved]] = {}
    for stash, beyond in share:
        segment = stash.load().segment(question.order_by)
        stash.release()
        for column in columns:
            if len(rows := np.flatnonzero(~is_present(segment.batch[column]))):
                answers = question.solve(segment, column, rows, beyond)
                parts.setdefault(column, []).append(Solved(segment.batch.ordinals[rows], answers))
    solved, parcels = {column: Solved.join(own) for column, own in parts.items()}, {}
    for i, (first, end) in enumerate(zip(firsts, [*firsts[1:], 2**62], strict=True)):
        cuts = ((column, own.between(first, end)) for column, own in solved.items())
        if parcel := {column: cut for column, cut in cuts if len(cut.ordinals)}:
            parcels[i] = _put_away(keep, parcel)
    return parcels
