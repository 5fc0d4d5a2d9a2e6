"""The passes that fill a dataset's series: batch by batch with halos, or else through a shuffle.

The shuffle is needed when batches overlap in a series. It is a sample sort: it partitions by
range, not by hash, so that even one huge series is cut to a bounded size. The fills then return
to their batches in shuffle blocks.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.series import blocks
from impute_dask.series.blocks import ColumnFills, ShuffleBlock
from impute_dask.series.gaps import SeriesFills, SeriesQuery
from impute_dask.series.segments import Boundaries, Halo, Segment, exchange_halos
from impute_dask.stats.data import ArtifactStore, Data
from impute_dask.stats.sorting import Groups, sort_order, stable_order
from impute_dask.table.arrays import contiguous, decoded, find, is_present, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.stored import LazyArtifact, stored

MAX_POINTS = 2_000_000
"""The most halo points that pass through the driver. Series that need more are shuffled."""
PARTITION_CELLS = 500_000
"""Much smaller than a shuffle partition, so that those come out about even."""
_SAMPLED_PER_PARTITION = 64


@stored("series-partition", "ordinals columns groups lengths")
class SortedRange:
    """One range partition of the rows, sorted by series and order key."""

    ordinals: np.ndarray
    columns: dict[str, pa.Array]
    groups: np.ndarray
    lengths: np.ndarray
    """The length of each group's run."""

    def segment(self, order_by: Sequence[str]) -> Segment:
        batch = Batch.of(self.columns, self.ordinals)
        codes = np.repeat(np.arange(len(self.groups), dtype=np.uint32), self.lengths)
        return Segment(batch, Groups(self.groups, codes), order_by, np.arange(len(codes)))


Context = Halo | list[ShuffleBlock]


class _BatchScan(NamedTuple):
    """The first pass's result for one batch."""

    first: int
    gaps: int
    boundaries: Boundaries | None


def prepare(query: SeriesQuery, data: Data, columns: Sequence[str]) -> Mapping[int, Context]:
    scan = partial(_scan, query, columns, MAX_POINTS / max(data.rows, 1))
    results = data.map(scan, [*columns, *query.by, *query.order_by])
    scans = {key: part for key, part in results.items() if part is not None}
    boundaries = [part.boundaries for part in scans.values() if part.boundaries is not None]
    halos = exchange_halos(boundaries, query.reach) if len(boundaries) == len(scans) else None
    if halos is not None:
        return dict(zip(scans, halos, strict=True))
    # Fills come back in shuffle blocks, each for the batches of one range of ordinals.
    gaps = np.array([part.gaps for part in scans.values()])
    heads = run_starts((np.cumsum(gaps) - gaps) // blocks.BLOCK_GAPS)
    firsts = np.array([part.first for part in scans.values()])
    shuffle_blocks = _fill_by_shuffle(query, data, columns, firsts[heads])
    ranges = np.searchsorted(firsts[heads], firsts, "right") - 1
    return {key: shuffle_blocks[i] for key, i in zip(scans, ranges, strict=True)}


def fills_of(
    query: SeriesQuery, batch: Batch, gaps: Mapping[str, np.ndarray], context: Context
) -> dict[str, SeriesFills]:
    """The fills of these gaps, whose rows must have a sort key. The batch is `keyed`."""
    if not isinstance(context, Halo):
        return _read_blocks(context, batch, gaps)
    segment = query.segment(batch)
    return {name: query.fills(segment, name, rows, context) for name, rows in gaps.items()}


def _scan(
    query: SeriesQuery, columns: Sequence[str], points_per_row: float, batch: Batch
) -> _BatchScan | None:
    if not len(batch):
        return None
    segment, reach, boundaries = query.segment(query.keyed(batch)), query.reach, None
    runs = np.arange(len(segment.starts))
    points = min(len(runs) * (reach.before + reach.after), len(batch)) * len(columns)
    if len(runs) == 1 or points <= points_per_row * len(batch):
        boundaries = Boundaries.of(segment, runs, columns, reach)
    gaps = sum(batch[name].null_count for name in columns)
    return _BatchScan(batch.ordinals[0], gaps, boundaries)


def _fill_by_shuffle(
    query: SeriesQuery, data: Data, columns: Sequence[str], firsts: np.ndarray
) -> list[list[ShuffleBlock]]:
    """The shuffle blocks for each of the ranges of ordinals that begin at `firsts`."""
    names = list(dict.fromkeys([*query.keys, *columns]))
    chunk = partial(_records, query, names, _splitters(query, data, len(names) + 2))
    finish = partial(_sort_partitions, query, names, columns, data.keep)
    shares = data.shuffle(chunk, finish, [*query.order_by, *columns, *query.by]).get("series", [])
    boundaries = dict(sorted((i, e) for share in shares for i, _, e in share))
    exchanged = exchange_halos(list(boundaries.values()), query.reach) or []
    halos = dict(zip(boundaries, exchanged, strict=True))
    work = [[(artifact, halos[i]) for i, artifact, _ in share] for share in shares]
    packed = data.spread(partial(_fill_partitions, query, columns, firsts, data.keep), work)
    return [[share[i] for share in packed if i in share] for i in range(len(firsts))]


def _splitters(query: SeriesQuery, data: Data, width: int) -> pa.Table:
    partitions = -(-data.rows * width // PARTITION_CELLS)
    sample = data.sample(_SAMPLED_PER_PARTITION * partitions, [*query.by, *query.order_by])
    sort_keys = _sort_keys(query, _with_sort_key(query, sample, query.keys))
    step = max(-(-len(sort_keys) // partitions), 1)
    return sort_keys.take(_order(sort_keys)[step::step])


def _records(
    query: SeriesQuery, names: Sequence[str], splitters: pa.Table, batch: Batch
) -> dict[str, pa.Table]:
    batch = _with_sort_key(query, batch, names)
    sort_keys = _sort_keys(query, batch)
    order = _order(pa.concat_tables([sort_keys, splitters]) if len(splitters) else sort_keys)
    is_splitter = order >= len(batch)
    partition, rows = np.cumsum(is_splitter, dtype=np.uint64)[~is_splitter], order[~is_splitter]
    # Sorted here, while they fit the CPU cache, the rows are later moved in runs.
    cells = (decoded(batch[name].take(rows)) for name in names)
    columns = [partition, sort_keys[0].take(rows), batch.ordinals.take(rows), *cells]
    return {"series": pa.table(columns, ["hash", "group", "ordinal", *map(str, range(len(names)))])}


def _sort_partitions(
    query: SeriesQuery,
    names: Sequence[str],
    columns: Sequence[str],
    keep: ArtifactStore,
    _: str,
    records: pa.Table,
) -> list[tuple[int, LazyArtifact[SortedRange], Boundaries]]:
    partitions, groups, ordinals = (column.to_numpy() for column in records.columns[:3])
    cells = dict(zip(names, map(contiguous, records.columns[3:]), strict=True))
    order, results = stable_order(partitions), []
    for rows in np.split(order, run_starts(partitions.take(order))[1:]):
        keys = [cells[name].take(rows) for name in query.keys]
        rows = rows.take(sort_order(groups.take(rows), keys))
        heads = run_starts(hashes := groups.take(rows))
        sorted_cells = {name: array.take(rows) for name, array in cells.items()}
        lengths = np.diff(heads, append=len(rows))
        partition = SortedRange(ordinals.take(rows), sorted_cells, hashes[heads], lengths)
        # Only the series at its two ends can go on in another partition.
        ends = np.unique([0, len(heads) - 1])
        boundaries = Boundaries.of(partition.segment(query.keys), ends, columns, query.reach)
        results.append((int(partitions[rows[0]]), blocks.spill(keep, partition), boundaries))
    return results


def _fill_partitions(
    query: SeriesQuery,
    columns: Sequence[str],
    firsts: np.ndarray,
    keep: ArtifactStore,
    share: list[tuple[LazyArtifact[SortedRange], Halo]],
) -> dict[int, ShuffleBlock]:
    parts = defaultdict[str, list[ColumnFills]](list)
    for artifact, halo in share:
        segment = artifact.load().segment(query.keys)
        artifact.release()
        for column in columns:
            if len(rows := np.flatnonzero(~is_present(segment.batch[column]))):
                fills = query.fills(segment, column, rows, halo)
                parts[column].append(ColumnFills(segment.batch.ordinals[rows], fills))
    return blocks.write_blocks(parts, firsts, keep)


def _read_blocks(
    shuffle_blocks: Sequence[ShuffleBlock], batch: Batch, gaps: Mapping[str, np.ndarray]
) -> dict[str, SeriesFills]:
    found = blocks.read_blocks(shuffle_blocks, batch.ordinals[0], batch.ordinals[-1] + 1, gaps)
    fills = {}
    for column, rows in gaps.items():
        fills[column] = found[column].fills
        if len(rows) < len(found[column].ordinals):
            fills[column] = fills[column].take(find(found[column].ordinals, batch.ordinals[rows]))
    return fills


def _with_sort_key(query: SeriesQuery, batch: Batch, names: Sequence[str]) -> Batch:
    batch = query.keyed(batch)
    has_key = query.has_order_key(batch)
    return batch if has_key.all() else batch.take(np.flatnonzero(has_key), [*names, *query.by])


def _sort_keys(query: SeriesQuery, batch: Batch) -> pa.Table:
    """The sort keys of the rows. Ordinals break ties, which keeps the stored order."""
    hashes, codes = query.groups(batch)
    keys = [decoded(batch[name]) for name in query.keys]
    columns = [hashes.take(codes), *keys, batch.ordinals]
    return pa.table(columns, [f"key {i}" for i in range(len(columns))])


def _order(sort_keys: pa.Table) -> np.ndarray:
    groups, *keys = map(contiguous, sort_keys.columns)
    return sort_order(groups.to_numpy(), keys)
