"""Answers series whose batches overlap: sorts all rows into partitions, and sends back parcels.

The sort is by ranges, not by hash, so that even one huge series is cut to a bounded size.

Answers the gaps of a whole dataset: in its batches if they allow, else through a shuffle.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.series.gaps import SeriesFills, SeriesQuery
from impute_dask.series.segments import Boundaries, Halo, Segment, exchange_halos
from impute_dask.stats.data import ArtifactStore, Data
from impute_dask.stats.sorting import Groups, sort_order, stable_order
from impute_dask.table.arrays import contiguous, decoded, find, is_present, run_starts, within
from impute_dask.table.batch import Batch
from impute_dask.table.stored import LazyArtifact, stored

PARTITION_CELLS = 500_000
"""Small beside a shuffle's share, so that the shares come out about even."""
_SAMPLED_PER_PARTITION = 64
_LINGERING_BYTES = 140 * 2**20
"""The parcels of two ranges, which the next batches are likely to need again."""


@stored("series-partition", "ordinals columns groups lengths")
class SortedRange:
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


@stored("series-solved", "ordinals answers")
class ColumnFills:
    """One column's answers, and the ordinals of their gaps."""

    ordinals: np.ndarray
    answers: SeriesFills

    @classmethod
    def join(cls, parts: Sequence["ColumnFills"]) -> "ColumnFills":
        ordinals = np.concatenate([part.ordinals for part in parts])
        order = stable_order(ordinals)
        return cls(ordinals.take(order), SeriesFills.join([p.answers for p in parts]).take(order))

    def between(self, first: int, end: int) -> "ColumnFills":
        at = within(self.ordinals, slice(first, end))
        return ColumnFills(self.ordinals[at], self.answers.take(at))


ShuffleBlock = LazyArtifact[dict[str, ColumnFills]]


def _fill_by_shuffle(
    question: SeriesQuery, data: Data, columns: Sequence[str], firsts: np.ndarray
) -> list[list[ShuffleBlock]]:
    """The parcels for each of the ranges of ordinals that begin at `firsts`."""
    names = list(dict.fromkeys([*question.order_by, *columns]))
    chunk = partial(_records, question, names, _splitters(question, data, len(names) + 2))
    finish = partial(_sort, question, names, columns, data.keep)
    shares = data.shuffle(chunk, finish, [*names, *question.by]).get("series", [])
    edges = dict(sorted((i, e) for share in shares for i, _, e in share))
    beyond = dict(
        zip(edges, exchange_halos(list(edges.values()), question.reach) or [], strict=True)
    )
    work = [[(artifact, beyond[i]) for i, artifact, _ in share] for share in shares]
    packed = data.spread(partial(_pack, question, columns, firsts, data.keep), work)
    return [[own[i] for own in packed if i in own] for i in range(len(firsts))]


def _read_blocks(
    shuffle_blocks: Sequence[ShuffleBlock], batch: Batch, gaps: Mapping[str, np.ndarray]
) -> dict[str, SeriesFills]:
    parts: dict[str, list[ColumnFills]] = {column: [] for column in gaps}
    for block in shuffle_blocks:
        held = block.load()
        for column in held.keys() & parts.keys():
            parts[column].append(held[column].between(batch.ordinals[0], batch.ordinals[-1] + 1))
        block.release(_LINGERING_BYTES)
    answers = {}
    for column, rows in gaps.items():
        solved = ColumnFills.join(parts[column])
        answers[column] = solved.answers
        if len(rows) < len(solved.ordinals):
            answers[column] = solved.answers.take(find(solved.ordinals, batch.ordinals[rows]))
    return answers


def _put_away(keep: ArtifactStore, value: object) -> LazyArtifact[Any]:
    """Otherwise a worker's cache would fill with all the data that passes through it."""
    artifact = keep(value)
    artifact.release()
    return artifact


def _placed(question: SeriesQuery, batch: Batch, names: Sequence[str]) -> Batch:
    placed = question.is_placed(batch)
    return batch if placed.all() else batch.take(np.flatnonzero(placed), [*names, *question.by])


def _places(question: SeriesQuery, batch: Batch) -> pa.Table:
    """What the rows sort by. Ordinals break ties, as the stored order does."""
    hashes, codes = question.groups(batch)
    keys = [decoded(batch[name]) for name in question.order_by]
    columns = [hashes.take(codes), *keys, batch.ordinals]
    return pa.table(columns, [f"key {i}" for i in range(len(columns))])


def _in_order(places: pa.Table) -> np.ndarray:
    groups, *keys = map(contiguous, places.columns)
    return sort_order(groups.to_numpy(), keys)


def _splitters(question: SeriesQuery, data: Data, width: int) -> pa.Table:
    partitions = -(-data.rows * width // PARTITION_CELLS)
    sample = data.sample(_SAMPLED_PER_PARTITION * partitions, [*question.by, *question.order_by])
    places = _places(question, _placed(question, sample, question.order_by))
    step = max(-(-len(places) // partitions), 1)
    return places.take(_in_order(places)[step::step])


def _records(
    question: SeriesQuery, names: Sequence[str], splitters: pa.Table, batch: Batch
) -> dict[str, pa.Table]:
    batch = _placed(question, batch, names)
    places = _places(question, batch)
    order = _in_order(pa.concat_tables([places, splitters]) if len(splitters) else places)
    is_splitter = order >= len(batch)
    partition, rows = np.cumsum(is_splitter, dtype=np.uint64)[~is_splitter], order[~is_splitter]
    # Sorted here, in the cache, the rows are later moved in runs and not one by one.
    cells = (decoded(batch[name].take(rows)) for name in names)
    columns = [partition, places[0].take(rows), batch.ordinals.take(rows), *cells]
    return {"series": pa.table(columns, ["hash", "group", "ordinal", *map(str, range(len(names)))])}


def _sort(
    question: SeriesQuery,
    names: Sequence[str],
    columns: Sequence[str],
    keep: ArtifactStore,
    _: str,
    records: pa.Table,
) -> list[tuple[int, LazyArtifact[SortedRange], Boundaries]]:
    numbers, groups, ordinals = (column.to_numpy() for column in records.columns[:3])
    cells = dict(zip(names, map(contiguous, records.columns[3:]), strict=True))
    by_number, found = stable_order(numbers), []
    for rows in np.split(by_number, run_starts(numbers.take(by_number))[1:]):
        rows = rows.take(
            sort_order(groups.take(rows), [cells[n].take(rows) for n in question.order_by])
        )
        heads = run_starts(hashes := groups.take(rows))
        own = {name: array.take(rows) for name, array in cells.items()}
        partition = SortedRange(
            ordinals.take(rows), own, hashes[heads], np.diff(heads, append=len(rows))
        )
        # Only the series at its two ends can go on in another partition.
        ends = np.unique([0, len(heads) - 1])
        edges = Boundaries.of(partition.segment(question.order_by), ends, columns, question.reach)
        found.append((int(numbers[rows[0]]), _put_away(keep, partition), edges))
    return found


def _pack(
    question: SeriesQuery,
    columns: Sequence[str],
    firsts: np.ndarray,
    keep: ArtifactStore,
    share: list[tuple[LazyArtifact[SortedRange], Halo]],
) -> dict[int, ShuffleBlock]:
    parts: dict[str, list[ColumnFills]] = {}
    for artifact, beyond in share:
        segment = artifact.load().segment(question.order_by)
        artifact.release()
        for column in columns:
            if len(rows := np.flatnonzero(~is_present(segment.batch[column]))):
                answers = question.solve(segment, column, rows, beyond)
                parts.setdefault(column, []).append(
                    ColumnFills(segment.batch.ordinals[rows], answers)
                )
    solved, shuffle_blocks = {column: ColumnFills.join(own) for column, own in parts.items()}, {}
    for i, (first, end) in enumerate(zip(firsts, [*firsts[1:], 2**62], strict=True)):
        cuts = ((column, own.between(first, end)) for column, own in solved.items())
        if block := {column: cut for column, cut in cuts if len(cut.ordinals)}:
            shuffle_blocks[i] = _put_away(keep, block)
    return shuffle_blocks


MAX_POINTS = 2_000_000
"""The most observations that pass through the driver. More series than that take are shuffled."""
BLOCK_GAPS = 2_000_000

Context = Halo | list[ShuffleBlock]


class _Seen(NamedTuple):
    """What the first pass tells of a batch."""

    first: int
    gaps: int
    edges: Boundaries | None


def prepare(question: SeriesQuery, data: Data, columns: Sequence[str]) -> Mapping[int, Context]:
    look = partial(_look, question, columns, MAX_POINTS / max(data.rows, 1))
    found = data.map(look, [*columns, *question.by, *question.order_by])
    seen = {key: batch for key, batch in found.items() if batch is not None}
    edges = [batch.edges for batch in seen.values() if batch.edges is not None]
    if len(edges) == len(seen) and (beyond := exchange_halos(edges, question.reach)) is not None:
        return dict(zip(seen, beyond, strict=True))
    # Answers come back in parcels, each for the batches of one range of ordinals.
    gaps = np.array([batch.gaps for batch in seen.values()])
    heads = run_starts((np.cumsum(gaps) - gaps) // BLOCK_GAPS)
    firsts = np.array([batch.first for batch in seen.values()])
    shuffle_blocks = _fill_by_shuffle(question, data, columns, firsts[heads])
    ranges = np.searchsorted(firsts[heads], firsts, "right") - 1
    return {key: shuffle_blocks[i] for key, i in zip(seen, ranges, strict=True)}


def fills_of(
    question: SeriesQuery, batch: Batch, gaps: Mapping[str, np.ndarray], context: Context
) -> dict[str, SeriesFills]:
    """The gaps must have a place in their series."""
    if not isinstance(context, Halo):
        return _read_blocks(context, batch, gaps)
    segment = question.segment(batch)
    return {name: question.solve(segment, name, rows, context) for name, rows in gaps.items()}


def _look(
    question: SeriesQuery, columns: Sequence[str], points_a_row: float, batch: Batch
) -> _Seen | None:
    if not len(batch):
        return None
    segment, reach, edges = question.segment(batch), question.reach, None
    runs = np.arange(len(segment.starts))
    points = min(len(runs) * (reach.before + reach.after), len(batch)) * len(columns)
    if len(runs) == 1 or points <= points_a_row * len(batch):
        edges = Boundaries.of(segment, runs, columns, reach)
    return _Seen(batch.ordinals[0], sum(batch[name].null_count for name in columns), edges)
