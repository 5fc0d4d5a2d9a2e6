"""Nearest-neighbour indexes of donors: plain tiles for brute-force search, or a k-d tree."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from impute_dask.models.knn import kernels
from impute_dask.models.linalg import aligned
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_LEAF_SIZE = 128
_LEAVES_AT_ONCE = 16
_TILE_CELLS = 8192
_QUERIES_PER_THREAD = 2048


class Queries(NamedTuple):
    points: np.ndarray
    weights: np.ndarray | None = None
    """For a tree: 1 or 0, whether each dimension counts for each query. Default: all do."""


class TopK(NamedTuple):
    """For each gap, its k nearest donors, nearest first. A distance of infinity is no donor."""

    squares: np.ndarray
    donors: np.ndarray

    @classmethod
    def empty(cls, gaps: int, k: int) -> "TopK":
        return cls(np.full((gaps, k), np.inf, np.float32), np.zeros((gaps, k), np.int32))


class Index(ABC):
    @abstractmethod
    def search(self, queries: Queries, cells: np.ndarray, result: TopK) -> None:
        """Write into `result` the donors' rows, for the gaps that `cells` lists (see `kernels`)."""


@stored("exact-index", "tiles bits is_category observed")
class Exact(Index):
    tiles: np.ndarray
    bits: np.ndarray
    is_category: np.ndarray
    observed: np.ndarray

    @classmethod
    def build(cls, points: np.ndarray, is_category: np.ndarray, observed: np.ndarray) -> "Exact":
        width = max(_TILE_CELLS // points.shape[1] // kernels.LANES, 1) * kernels.LANES
        padded = np.pad(points, ((0, -len(points) % width), (0, 0)), constant_values=np.nan)
        bits = _tiles(_presence(padded), width)
        return cls(_tiles(padded, width), bits, is_category, np.ascontiguousarray(observed))

    def search(self, queries: Queries, cells: np.ndarray, result: TopK) -> None:
        def run(part: slice) -> None:
            points = queries.points[part]
            layout = self.tiles, self.bits, self.is_category, self.observed
            kernels.search_exact(points, _presence(points), cells[part], *layout, *result)

        thread_map(run, blocks(len(queries.points), _QUERIES_PER_THREAD))


@stored("tree-index", "tiles axes cuts boxes node_observed observed rows probes")
class Tree(Index):
    """A balanced k-d tree whose leaves are tiles."""

    tiles: np.ndarray
    axes: np.ndarray
    cuts: np.ndarray
    boxes: np.ndarray
    node_observed: np.ndarray
    observed: np.ndarray
    rows: np.ndarray
    """The donor in each slot of the tiles. Unused slots lie at NaN, which is near nothing."""
    probes: int

    @classmethod
    def build(cls, points: np.ndarray, observed: np.ndarray, candidates: int) -> "Tree":
        """`candidates` is how many donors a search should compare at least."""
        axes, cuts, slots = _partition(points)
        leaves, width = slots.shape
        tiles = aligned(slots.size * points.shape[1]).reshape(leaves, points.shape[1], width)
        for part in blocks(leaves, _LEAVES_AT_ONCE):
            leaf_points = points.take(slots[part], axis=0)
            leaf_points[slots[part] < 0] = np.nan
            tiles[part] = leaf_points.transpose(0, 2, 1)
        observed = observed.take(rows := slots.ravel(), axis=0)
        observed[rows < 0] = False
        boxes = np.stack([_by_node(f, f.reduce(tiles, axis=2)) for f in (np.fmin, np.fmax)])
        node_observed = _by_node(np.logical_or, observed.reshape(leaves, width, -1).max(axis=1))
        probes = -(-candidates * leaves // max(len(points), 1))
        return cls(tiles, axes, cuts, boxes, node_observed, observed, rows, int(probes))

    def search(self, queries: Queries, cells: np.ndarray, result: TopK) -> None:
        points = queries.points
        weights = np.ones_like(points) if queries.weights is None else queries.weights
        # Queries of one leaf visit the same tiles, so they run together while those are cached.
        order = np.argsort(kernels.home_leaves(points, self.axes, self.cuts))

        def run(part: slice) -> None:
            tree = self.tiles, self.axes, self.cuts, self.boxes, self.node_observed, self.probes
            kernels.search_tree(points, weights, order[part], cells, *tree, self.observed, *result)

        thread_map(run, blocks(len(queries.points), _QUERIES_PER_THREAD))
        result.donors[:] = self.rows.take(result.donors)


def _partition(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split recursively at the widest axis's median. Returns axes, cuts and each leaf's rows."""
    leaves = 1 << max(int(np.ceil(np.log2(max(len(points), 1) / _LEAF_SIZE))), 0)
    width = max(-(-len(points) // (leaves * 16)), 1) * 16
    axes, cuts = np.zeros(leaves, np.uint32), np.zeros(leaves, np.float32)
    slots = np.full((leaves, width), -1, np.int32)
    # Depth first, so that the points of a small node are still in the cache.
    pending = [(1, np.arange(len(points), dtype=np.int32))]
    while pending:
        node, rows = pending.pop()
        if node >= leaves:
            slots[node - leaves, : len(rows)] = np.sort(rows)
            continue
        sample = points.take(rows[:: max(len(rows) // 64, 1)], axis=0)
        sample -= sample.sum(axis=0) / len(sample)
        axes[node] = np.einsum("ij,ij->j", sample, sample).argmax()
        coordinates, half = points[:, axes[node]][rows], len(rows) // 2
        order = np.argpartition(coordinates, half)
        cuts[node], rows = coordinates[order[half]], rows[order]
        pending += [(2 * node, rows[:half]), (2 * node + 1, rows[half:])]
    return axes, cuts, slots


def _tiles(rows: np.ndarray, width: int) -> np.ndarray:
    tiles = aligned(rows.size).view(rows.dtype).reshape(-1, rows.shape[1], width)
    tiles[:] = rows.reshape(-1, width, rows.shape[1]).transpose(0, 2, 1)
    return tiles


def _presence(points: np.ndarray) -> np.ndarray:
    """A bit for each coordinate, in words of 32: whether it is there."""
    is_present = np.pad(points == points, ((0, 0), (0, -points.shape[1] % 32)))
    return np.packbits(is_present, axis=1).view(np.uint32)


def _by_node(combine: np.ufunc, by_leaf: np.ndarray) -> np.ndarray:
    """A row for each node of a tree, combined from those of its leaves. Row 0 is unused."""
    levels = [by_leaf]
    while len(levels[0]) > 1:
        levels.insert(0, combine(levels[0][::2], levels[0][1::2]))
    return np.concatenate([levels[0], *levels])
