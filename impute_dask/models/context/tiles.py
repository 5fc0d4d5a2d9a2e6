"""Cuts a dataset into tiles that fit in memory, each a panel of its own, and fills them.

Short entities are dealt whole into tiles by their hash. Long ones go in bands of several entities,
which are cut by time, with a halo at each cut. The cuts depend on the rows alone.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.models.context.model import PanelModel
from impute_dask.models.context.panel import PanelIndex
from impute_dask.series import blocks
from impute_dask.series.blocks import ColumnFills, ShuffleBlock
from impute_dask.stats.data import ArtifactStore, Data, default_sample_rows
from impute_dask.stats.sorting import stable_order
from impute_dask.table.arrays import contiguous, decoded, find, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import mix

_TILE_CELLS = 2_000_000
_TILE_ROWS = 20_000, 160_000
_MIN_ENTITIES = 16
"""An entity is long if a tile would hold fewer of its size."""
_BAND_ENTITIES = 64
_HALO = 0.04
"""As a share of a tile, on either side."""
_STRETCHES = 12
"""A sample of long entities takes so many, spread over their whole time."""
_SAMPLED_PER_TILE = 200


def tile_rows(columns: int) -> int:
    return int(np.clip(_TILE_CELLS // max(columns, 1), *_TILE_ROWS))


@dataclass(frozen=True)
class Tiling:
    index: PanelIndex
    long: np.ndarray
    """The hashes of the long entities, ascending."""
    times: np.ndarray
    """A sorted sample of their rows' times."""
    last: int
    """About the highest ordinal."""
    bands: int
    long_tiles: float
    short_tiles: float
    """How many tiles the rows of each sort would fill."""

    @classmethod
    def of(cls, index: PanelIndex, data: Data, rows: int, sample: Batch | None = None) -> "Tiling":
        """Tiles of about so many `rows`."""
        if data.rows <= rows:
            return cls(index, np.zeros(0, np.uint64), np.zeros(0), 1, 1, 0, 1)
        size = max(default_sample_rows(len(data.columns)), _SAMPLED_PER_TILE * data.rows // rows)
        sample = data.sample(size, index.keys) if sample is None else sample
        times, weight = index.times(sample), data.rows / max(len(sample), 1)
        entities, times = sample.groups(index.entity)[times == times], times[times == times]
        hashes, counts = np.unique(entities, return_counts=True)
        long = hashes[(counts - 1) * weight > rows / _MIN_ENTITIES]
        times = np.sort(times[find(long, entities) >= 0])
        tiles, bands = len(times) * weight / rows, max(-(-len(long) // _BAND_ENTITIES), 1)
        return cls(
            index,
            long,
            times,
            int(sample.ordinals.max()) + 1,
            bands,
            tiles,
            data.rows / rows - tiles,
        )

    def _place(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each row's time, its entity's random share and band (-1 if short), and for a long one
        the share of the rows that come before it."""
        times, entities = self.index.times(batch), batch.groups(self.index.entity)
        long = find(self.long, entities)
        low, high = (self.times.searchsorted(times[long >= 0], side) for side in ("left", "right"))
        # Rows of one time stay together, unless they alone would fill tiles.
        is_crowded = (high - low) * self.long_tiles > len(self.times) * self.bands / 2
        ties = np.where(is_crowded, np.minimum(batch.ordinals[long >= 0] / self.last, 1), 0.5)
        progress = np.zeros(len(batch))
        progress[long >= 0] = (low + ties * (high - low)) / (len(self.times) + 1e-3)
        entities = np.where(times == times, entities, batch.ordinals.astype(np.uint64))
        shares = (mix(entities) >> np.uint64(11)) * 2.0**-53
        return (
            times,
            shares,
            np.where((long < 0) | np.isnan(times), -1, long % self.bands),
            progress,
        )

    def in_sample(self, batch: Batch) -> np.ndarray:
        """A mask of about one tile's rows: whole short entities, and stretches of long ones."""
        _, shares, bands, progress = self._place(batch)
        share = 1 / (self.long_tiles + self.short_tiles)
        in_stretch = (1 - progress) * _STRETCHES % 1 <= share * self.bands
        return np.where(bands < 0, shares < share, (bands == 0) & in_stretch)

    def assign(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows, the tile of each, and whether it is that tile's own and not of its halo."""
        times, shares, bands, progress = self._place(batch)
        short, cuts = (
            int(np.ceil(self.short_tiles)) or 1,
            int(np.ceil(self.long_tiles / self.bands)),
        )
        cut, inside = np.divmod(progress * cuts, 1)
        tiles = np.where(bands < 0, shares * short, short + bands * cuts + cut).astype(np.uint64)
        own = np.flatnonzero(times == times)
        early = np.flatnonzero((bands >= 0) & (inside < _HALO) & (cut > 0))
        late = np.flatnonzero((bands >= 0) & (inside > 1 - _HALO) & (cut < cuts - 1))
        rows = np.concatenate([own, early, late])
        found = np.concatenate([tiles[own], tiles[early] - 1, tiles[late] + 1])
        return rows, found, np.arange(len(rows)) < len(own)


def sample_panel(
    index: PanelIndex, data: Data, columns: Sequence[str], rows: int, scattered: Batch
) -> Batch:
    """About so many rows, as whole entities or stretches. `scattered` is a sample of the keys."""
    if data.rows <= rows:
        return data.sample(data.rows, columns)
    tiling = Tiling.of(index, data, rows, scattered)

    def chunk(batch: Batch) -> Batch:
        taken = batch.take(np.flatnonzero(tiling.in_sample(batch)), columns)
        return Batch.of({name: decoded(taken[name]) for name in columns}, taken.ordinals)

    return data.reduce(chunk, partial(Batch.join, columns=columns), columns)


@dataclass(frozen=True)
class Estimated(Mapping[int, "Estimated"]):
    """The estimates of a dataset's gaps, by ordinal. As a mapping, it gives each batch itself."""

    block_rows: int
    blocks: Mapping[int, Sequence[ShuffleBlock]]

    def __getitem__(self, key: int) -> "Estimated":
        return self

    def __iter__(self) -> Iterator[int]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def read(self, batch: Batch) -> dict[str, tuple[np.ndarray, Any]]:
        """For each column, the rows of `batch.gaps` that have an estimate, and those."""
        first, last = int(batch.ordinals.min()), int(batch.ordinals.max())
        wanted = range(first // self.block_rows, last // self.block_rows + 1)
        stored = (block for i in wanted for block in self.blocks.get(i, ()))
        found = {}
        for name, fills in blocks.read_blocks(stored, first, last + 1, batch.gaps).items():
            at = find(fills.ordinals, batch.ordinals[batch.gaps[name]])
            found[name] = batch.gaps[name][at >= 0], fills.fills.take(at[at >= 0])
        return found


def estimate(model: PanelModel, data: Data, gaps_per_row: float) -> Estimated:
    """One shuffle brings each tile's rows together, and estimates their gaps."""
    columns, block_rows = model.inputs, int(blocks.BLOCK_GAPS / max(gaps_per_row, 0.5))
    chunk = partial(_records, Tiling.of(model.index, data, tile_rows(len(columns))), columns)
    finish = partial(_estimate_tiles, model, block_rows, data.keep)
    by_range = defaultdict(list)
    for share in data.shuffle(chunk, finish, columns).get("tiles", []):
        for i, block in share.items():
            by_range[i].append(block)
    return Estimated(block_rows, dict(by_range))


def _records(tiling: Tiling, columns: Sequence[str], batch: Batch) -> dict[str, pa.Table]:
    rows, tiles, is_own = tiling.assign(batch)
    cells = [tiles, batch.ordinals[rows], is_own, *(decoded(batch[n].take(rows)) for n in columns)]
    return {"tiles": pa.table(cells, ["hash", "ordinal", "own", *map(str, range(len(columns)))])}


def _estimate_tiles(
    model: PanelModel, block_rows: int, keep: ArtifactStore, _: str, records: pa.Table
) -> dict[int, ShuffleBlock]:
    tiles, ordinals = (column.to_numpy() for column in records.columns[:2])
    order, parts = stable_order(tiles, ordinals), defaultdict(list)
    for rows in np.split(order, run_starts(tiles[order])[1:]):
        is_own, *cells = (contiguous(column.take(rows)) for column in records.columns[2:])
        batch = Batch.of(dict(zip(model.inputs, cells, strict=True)), ordinals[rows])
        for name, (at, found) in model.estimates(batch, is_own.to_numpy(False)).items():
            parts[name].append(ColumnFills(batch.ordinals[at], found))
    return blocks.write_blocks(parts, np.arange(0, ordinals.max() + 1, block_rows), keep)
