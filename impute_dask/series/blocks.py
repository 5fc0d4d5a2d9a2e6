"""Returns fills that were made in another order to the batches whose gaps they fill.

They travel in shuffle blocks, each for one range of ordinals.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from impute_dask.stats.data import ArtifactStore
from impute_dask.stats.sorting import stable_order
from impute_dask.table.arrays import within
from impute_dask.table.stored import LazyArtifact, stored

BLOCK_GAPS = 2_000_000
_CACHED_BLOCK_BYTES = 140 * 2**20
"""Caches the shuffle blocks of two ranges, which the next batches are likely to need again."""


@stored("series-solved", "ordinals answers")
class ColumnFills:
    """One column's fills, and the ordinals of their gaps."""

    ordinals: np.ndarray
    fills: Any
    """A stored class with `join` and `take`."""

    @classmethod
    def join(cls, parts: Sequence["ColumnFills"]) -> "ColumnFills":
        ordinals = np.concatenate([part.ordinals for part in parts])
        order, fills = stable_order(ordinals), parts[0].fills.join([p.fills for p in parts])
        return cls(ordinals.take(order), fills.take(order))

    def between(self, first: int, end: int) -> "ColumnFills":
        at = within(self.ordinals, slice(first, end))
        return ColumnFills(self.ordinals[at], self.fills.take(at))


ShuffleBlock = LazyArtifact[dict[str, ColumnFills]]


def write_blocks(
    parts: Mapping[str, Sequence[ColumnFills]], firsts: np.ndarray, keep: ArtifactStore
) -> dict[int, ShuffleBlock]:
    """By position, a block for each of the ranges that begin at `firsts` and have a fill."""
    joined = {column: ColumnFills.join(fills) for column, fills in parts.items()}
    shuffle_blocks = {}
    for i, (first, end) in enumerate(zip(firsts, [*firsts[1:], 2**62], strict=True)):
        cuts = ((column, fills.between(first, end)) for column, fills in joined.items())
        if block := {column: cut for column, cut in cuts if len(cut.ordinals)}:
            shuffle_blocks[i] = spill(keep, block)
    return shuffle_blocks


def read_blocks(
    shuffle_blocks: Iterable[ShuffleBlock], first: int, end: int, columns: Iterable[str]
) -> dict[str, ColumnFills]:
    """The fills between two ordinals, of those columns that have any."""
    parts: dict[str, list[ColumnFills]] = {column: [] for column in columns}
    for block in shuffle_blocks:
        loaded = block.load()
        for column in loaded.keys() & parts.keys():
            if len((cut := loaded[column].between(first, end)).ordinals):
                parts[column].append(cut)
        block.release(_CACHED_BLOCK_BYTES)
    return {column: ColumnFills.join(found) for column, found in parts.items() if found}


def spill(keep: ArtifactStore, value: object) -> LazyArtifact[Any]:
    """Save and evict, or a worker's cache would fill with all the data that passes through it."""
    artifact = keep(value)
    artifact.release()
    return artifact
