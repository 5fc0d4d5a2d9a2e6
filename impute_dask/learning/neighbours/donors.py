"""The rows that lend their values, in shards of bounded size, and the search across the shards."""

from collections.abc import Sequence
from itertools import chain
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
_SAMPLE_CELLS = 4_000_000
"""`Data.sample` gives an exact count of rows, but holds several copies of them on the way."""

_Rows = tuple[np.ndarray, np.ndarray]
"""A matrix, and the ordinals of its rows."""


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
    """Index a seeded sample of about so many rows. Workers build the shards of a large one."""
    features, keep, seed, share = space.features, data.keep, data.seed, most / max(data.rows, 1)
    cells = min(most, data.rows) * len(features)

    def shard(values: np.ndarray, ordinals: np.ndarray) -> Stash[Shard]:
        pa.default_memory_pool().release_unused()  # Arrow would keep what reading took
        return keep(Shard(values, ordinals, space.index(values)))

    def draw(batch: Batch) -> list[_Rows]:
        batch = batch.take(np.flatnonzero(uniform(batch.ordinals, seed) < share), features.names)
        return [(features.matrix(batch), batch.ordinals)]

    def chunk(batch: Batch) -> dict[str, pa.Table]:
        ((values, ordinals),) = draw(batch)
        names = ["hash", "ordinal", *map(str, range(len(features)))]
        return {"donors": pa.table([mix(ordinals), ordinals, *values], names)}

    def finish(_: str, records: pa.Table) -> Stash[Shard]:
        values = np.stack([column.to_numpy() for column in records.columns[2:]])
        return shard(values, records["ordinal"].to_numpy())

    if cells <= min(_SAMPLE_CELLS, SHARD_CELLS):
        sample = data.sample(most, features.names)
        return [shard(features.matrix(sample), sample.ordinals)]
    if cells <= SHARD_CELLS:
        parts = data.reduce(draw, lambda lists: list(chain(*lists)), features.names)
        return [shard(*_joined(parts))]
    return data.shuffle(chunk, finish, features.names)["donors"]


def _joined(parts: list[_Rows]) -> _Rows:
    """Empties the list as it goes, so that the rows are never held twice."""
    ordinals = np.concatenate([own for _, own in parts])
    values, end = np.empty((len(parts[0][0]), len(ordinals))), len(ordinals)
    while parts:
        own = parts.pop()[0]
        values[:, end - own.shape[1] : end] = own
        end -= own.shape[1]
    return values, ordinals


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
