"""The rows that lend their values, in shards of bounded size, and the search across the shards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.learning.features import rows_with
from impute_dask.learning.neighbours.index import Found, Index
from impute_dask.learning.neighbours.space import Space
from impute_dask.statistics.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import mix, uniform
from impute_dask.table.stored import Stash, stored

SHARD_CELLS = 24_000_000


@stored("donors")
class Shard:
    values: np.ndarray
    ordinals: np.ndarray
    index: Index


class Nearest(NamedTuple):
    """For each gap, the squared distance, the value and the ordinal of its k nearest donors."""

    squares: np.ndarray
    values: np.ndarray
    ordinals: np.ndarray

    def without(self, ordinals: np.ndarray) -> "Nearest":
        """One donor fewer for each gap: the row itself if it is among them, or the farthest."""
        order = np.argsort(self.ordinals == ordinals[:, None], axis=1, kind="stable")[:, :-1]
        return Nearest(*(np.take_along_axis(part, order, 1) for part in self))

    def merge(self, other: "Nearest") -> "Nearest":
        squares, values, ordinals = (np.hstack(pair) for pair in zip(self, other, strict=True))
        order = np.lexsort((ordinals, squares))[:, : self.squares.shape[1]]
        return Nearest(*(np.take_along_axis(a, order, 1) for a in (squares, values, ordinals)))


def collect(data: Data, space: Space, most: int) -> list[Stash[Shard]]:
    """Index a seeded sample of so many rows. Workers build the shards of a large one."""
    features, keep, seed, share = space.features, data.keep, data.seed, most / max(data.rows, 1)
    if min(most, data.rows) * len(features) <= SHARD_CELLS:
        sample = data.sample(most, features.names)
        values, ordinals = features.matrix(sample), sample.ordinals
        del sample
        pa.default_memory_pool().release_unused()  # Arrow would keep it, and NumPy cannot use it
        return [keep(Shard(values, ordinals, space.index(values)))]

    def chunk(batch: Batch) -> dict[str, pa.Table]:
        batch = batch.take(np.flatnonzero(uniform(batch.ordinals, seed) < share), features.names)
        columns = [mix(batch.ordinals), batch.ordinals, *features.matrix(batch)]
        return {"donors": pa.table(columns, ["hash", "ordinal", *map(str, range(len(features)))])}

    def finish(_: str, records: pa.Table) -> Stash[Shard]:
        values = np.stack([column.to_numpy() for column in records.columns[2:]])
        return keep(Shard(values, records["ordinal"].to_numpy(), space.index(values)))

    return data.shuffle(chunk, finish, features.names)["donors"]


def search(
    space: Space,
    shards: Sequence[Stash[Shard]],
    evidence: np.ndarray,
    gaps: dict[int, np.ndarray],
    k: int,
) -> dict[int, Nearest]:
    """For each feature's gaps, the nearest donors that observed that feature."""
    rows, position = rows_with(gaps, evidence.shape[1])
    queries = space.queries(evidence, rows)
    cells, spans, total = np.full((len(rows), len(evidence)), -1, np.int32), {}, 0
    for j, wanted in gaps.items():
        spans[j] = slice(total, total := total + len(wanted))
        cells[position[wanted], j] = np.arange(spans[j].start, total)

    nearest: dict[int, Nearest] = {}
    for stash in shards:
        shard, found = stash.load(), Found.nothing(total, k)
        shard.index.search(queries, cells, found)
        for j, span in spans.items():
            donors = found.donors[span]
            own = Nearest(found.squares[span], shard.values[j][donors], shard.ordinals[donors])
            nearest[j] = nearest[j].merge(own) if j in nearest else own
    return nearest
