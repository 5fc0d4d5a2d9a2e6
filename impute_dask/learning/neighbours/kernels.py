"""Distance and top-k in one loop, so that no distance matrix is ever built.

Donors lie in tiles of shape (dimensions, donors), which keeps a tile in the cache and lets each
inner loop run over donors in vector registers. `cells[q, c]` is the row of `distances` and
`donors` for query q's gap in feature c, or -1 where it has none. Each such row is kept sorted.
"""

import numpy as np

from impute_dask.learning.kernel import inlined, kernel

LANES = 64
"""Tiles are a multiple of this wide, and are tested against the k-th distance so many at a time."""
_QUERIES_A_TILE = 128


@inlined
def _wanted(cells: np.ndarray, q: int, features: np.ndarray, rows: np.ndarray) -> int:
    count = 0
    for c in range(cells.shape[1]):
        features[count], rows[count] = c, cells[q, c]
        count += cells[q, c] >= 0
    return count


@inlined
def _offer(
    distance: float,
    donor: int,
    count: int,
    features: np.ndarray,
    rows: np.ndarray,
    observed: np.ndarray,
    distances: np.ndarray,
    donors: np.ndarray,
) -> np.float32:
    """Enter a donor for each gap that it observed and is near enough to. Gives the new limit."""
    limit, last = np.float32(0), distances.shape[1] - 1
    for w in range(count):
        cell = rows[w]
        if distance < distances[cell, last] and observed[donor, features[w]]:
            at = last
            while at > 0 and distances[cell, at - 1] > distance:
                distances[cell, at], donors[cell, at] = (
                    distances[cell, at - 1],
                    donors[cell, at - 1],
                )
                at -= 1
            distances[cell, at], donors[cell, at] = distance, donor
        limit = max(limit, distances[cell, last])
    return limit


@kernel
def search_exact(
    queries: np.ndarray,
    cells: np.ndarray,
    tiles: np.ndarray,
    caps: np.ndarray,
    observed: np.ndarray,
    distances: np.ndarray,
    donors: np.ndarray,
) -> None:
    """Compare each query with every donor, by the mean square over the dimensions both have.

    A square is capped at `caps`: 1 for the codes of a category, which gives Hamming distance.
    """
    width, zero, one = tiles.shape[2], np.float32(0), np.float32(1)
    sums, shared = np.empty(width, np.float32), np.empty(width, np.float32)
    features, rows = (
        np.empty(cells.shape[1] + 1, np.uint32),
        np.empty(cells.shape[1] + 1, np.uint32),
    )
    present = np.empty(queries.shape[1] + 4, np.uint32)
    point = np.empty(queries.shape[1] + 4, np.float32)
    limits = np.full(len(queries), np.inf, np.float32)
    for first in range(0, len(queries), _QUERIES_A_TILE):
        for t in range(len(tiles)):
            for q in range(first, min(first + _QUERIES_A_TILE, len(queries))):
                n = 0
                for j in range(queries.shape[1]):
                    present[n], point[n] = j, queries[q, j]
                    n += queries[q, j] == queries[q, j]
                for j in range(n, n + 3):
                    present[j], point[j] = 0, np.nan
                for i in range(width):
                    sums[i] = shared[i] = zero
                for j in range(0, n, 4):
                    a, b, c, d = present[j], present[j + 1], present[j + 2], present[j + 3]
                    xa, xb, xc, xd = point[j], point[j + 1], point[j + 2], point[j + 3]
                    ca, cb, cc, cd = caps[a], caps[b], caps[c], caps[d]
                    for i in range(width):
                        total, both = sums[i], shared[i]
                        for gap, cap in (
                            (xa - tiles[t, a, i], ca),
                            (xb - tiles[t, b, i], cb),
                            (xc - tiles[t, c, i], cc),
                            (xd - tiles[t, d, i], cd),
                        ):
                            square = gap * gap
                            total += (cap if square > cap else square) if gap == gap else zero
                            both += one if gap == gap else zero
                        sums[i], shared[i] = total, both

                count, limit = _wanted(cells, q, features, rows), limits[q]
                for i in range(width):
                    sums[i] /= shared[i]
                for lane in range(width // LANES):
                    near = np.int32(0)
                    for i in range(LANES):
                        near = np.int32(near | (sums[lane * LANES + i] < limit))
                    if near:
                        for i in range(lane * LANES, (lane + 1) * LANES):
                            if sums[i] < limit:
                                limit = _offer(
                                    sums[i], t * width + i, count, features, rows,
                                    observed, distances, donors,
                                )  # fmt: skip
                limits[q] = limit


@kernel
def home_leaves(queries: np.ndarray, axes: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The leaf that each query falls in. Node n has the children 2n and 2n + 1; the root is 1."""
    leaves = np.empty(len(queries), np.int32)
    for q in range(len(queries)):
        node = 1
        while node < len(axes):
            node = 2 * node + (queries[q, axes[node]] >= cuts[node])
        leaves[q] = node - len(axes)
    return leaves


@inlined
def _to_box(
    queries: np.ndarray, weights: np.ndarray, q: int, boxes: np.ndarray, node: int
) -> np.float32:
    total = np.float32(0)
    for j in range(queries.shape[1]):
        outside = max(
            boxes[0, node, j] - queries[q, j], queries[q, j] - boxes[1, node, j], np.float32(0)
        )
        total += weights[q, j] * outside * outside
    return total


@kernel
def search_tree(
    queries: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    cells: np.ndarray,
    tiles: np.ndarray,
    axes: np.ndarray,
    cuts: np.ndarray,
    boxes: np.ndarray,
    node_observed: np.ndarray,
    probes: int,
    observed: np.ndarray,
    distances: np.ndarray,
    donors: np.ndarray,
) -> None:
    """Visit the `probes` nearest leaves of a k-d tree (Beis and Lowe's best bin first).

    Each query has a weight of 0 or 1 for each dimension; `boxes` are the nodes' lowest and highest
    corners.
    A query that still lacks donors goes on, into the subtrees that observed what it lacks.
    """
    leaves, dimensions, width = tiles.shape
    last, sums = distances.shape[1] - 1, np.empty(width, np.float32)
    features, rows = (
        np.empty(cells.shape[1] + 1, np.uint32),
        np.empty(cells.shape[1] + 1, np.uint32),
    )
    nodes, bounds = np.empty(leaves + 1, np.int64), np.empty(leaves + 1, np.float32)
    for q in order:
        count, limit = _wanted(cells, q, features, rows), np.float32(np.inf)
        nodes[0], bounds[0], waiting, visited = 1, 0.0, 1, 0
        while waiting and (visited < probes or limit == np.inf):
            best = 0
            for w in range(waiting):
                best = w if bounds[w] < bounds[best] else best
            node, bound = nodes[best], bounds[best]
            waiting -= 1
            nodes[best], bounds[best] = nodes[waiting], bounds[waiting]

            while True:
                is_useful = False
                for w in range(count):
                    is_open = visited < probes or distances[rows[w], last] == np.inf
                    is_useful |= is_open and node_observed[node, features[w]]
                if node >= leaves or not is_useful:
                    break
                if weights[q, axes[node]]:
                    gap = queries[q, axes[node]] - cuts[node]
                    node, farther = 2 * node + (gap >= 0), bound + gap * gap
                else:  # the cut says nothing to this query, but the children's extents do
                    left = _to_box(queries, weights, q, boxes, 2 * node)
                    right = _to_box(queries, weights, q, boxes, 2 * node + 1)
                    node, farther = 2 * node + (right < left), max(left, right)
                nodes[waiting], bounds[waiting] = node ^ 1, farther
                waiting += 1
            if not is_useful:
                continue

            t = np.uint64(node - leaves)
            visited += 1
            for i in range(width):
                sums[i] = 0
            for j in range(0, dimensions, 4):
                a, b, c, d = np.uint64(j), np.uint64(j + 1), np.uint64(j + 2), np.uint64(j + 3)
                xa, xb, xc, xd = queries[q, a], queries[q, b], queries[q, c], queries[q, d]
                wa, wb, wc, wd = weights[q, a], weights[q, b], weights[q, c], weights[q, d]
                for i in range(width):
                    ga, gb = xa - tiles[t, a, i], xb - tiles[t, b, i]
                    gc, gd = xc - tiles[t, c, i], xd - tiles[t, d, i]
                    sums[i] += wa * ga * ga + wb * gb * gb + wc * gc * gc + wd * gd * gd
            for i in range(width):
                if sums[i] < limit:
                    limit = _offer(
                        sums[i], (node - leaves) * width + i, count, features, rows,
                        observed, distances, donors,
                    )  # fmt: skip
