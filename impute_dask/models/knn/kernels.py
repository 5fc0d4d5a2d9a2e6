"""Distance and top-k in one loop, so that no distance matrix is ever built.

Donors lie in tiles of shape (dimensions, donors), which keeps a tile in the cache and lets each
inner loop run over donors in vector registers. `cells[q, c]` is the row of `distances` and
`donors` for query q's gap in feature c, or -1 where it has none. Each such row is kept sorted.
"""

import numpy as np

from impute_dask.models.linalg import aligned, inlined, kernel

LANES = 64
"""Tiles are a multiple of this wide, which leaves no remainder to the vector loops."""
_QUERIES_PER_TILE = 128
_MAX_EXTRACTED = 10
"""Times k. Empirical."""


@kernel
def search_exact(
    queries: np.ndarray,
    query_bits: np.ndarray,
    cells: np.ndarray,
    tiles: np.ndarray,
    tile_bits: np.ndarray,
    is_category: np.ndarray,
    observed: np.ndarray,
    distances: np.ndarray,
    donors: np.ndarray,
) -> None:
    """Compare each query with every donor, by the mean square over the dimensions both have.

    The codes of a category count by Hamming distance. The `bits` are laid out like the points, with
    a word for each 32 dimensions, and tell which of them are present.
    """
    dimensions, width, zero, one = tiles.shape[1], tiles.shape[2], np.float32(0), np.float32(1)
    sums, shared = aligned(width), aligned(width)
    capacity = cells.shape[1] + 1
    features, rows = np.empty(capacity, np.uint32), np.empty(capacity, np.uint32)
    # Each query's numbers, padded to a multiple of four with NaN, and then its categories.
    axes = np.zeros((_QUERIES_PER_TILE, dimensions + 4), np.uint32)
    points = np.empty((_QUERIES_PER_TILE, dimensions + 4), np.float32)
    numbers, ends = np.empty(_QUERIES_PER_TILE, np.int64), np.empty(_QUERIES_PER_TILE, np.int64)
    limits = np.empty(_QUERIES_PER_TILE, np.float32)
    for first in range(0, len(queries), _QUERIES_PER_TILE):
        size = min(_QUERIES_PER_TILE, len(queries) - first)
        for q in range(size):
            n, limits[q] = 0, np.inf
            for are_categories in (False, True):
                numbers[q] = n
                for j in range(dimensions):
                    axes[q, n], points[q, n] = j, queries[first + q, j]
                    n += points[q, n] == points[q, n] and is_category[j] == are_categories
                while n % 4 and not are_categories:
                    points[q, n] = np.nan
                    n += 1
            ends[q] = n

        for t in range(len(tiles)):
            for q in range(size):
                for j in range(0, numbers[q], 4):
                    a, b, c, d = axes[q, j], axes[q, j + 1], axes[q, j + 2], axes[q, j + 3]
                    xa, xb = points[q, j], points[q, j + 1]
                    xc, xd = points[q, j + 2], points[q, j + 3]
                    for i in range(width):
                        total = sums[i]
                        for offset in (
                            xa - tiles[t, a, i],
                            xb - tiles[t, b, i],
                            xc - tiles[t, c, i],
                            xd - tiles[t, d, i],
                        ):
                            total = total + offset * offset if offset == offset else total
                        sums[i] = total
                for j in range(numbers[q], ends[q]):
                    a, x = axes[q, j], points[q, j]
                    for i in range(width):
                        sums[i] += one if abs(x - tiles[t, a, i]) > np.float32(0.5) else zero
                for j in range(tile_bits.shape[1]):
                    word = query_bits[first + q, j]
                    for i in range(width):
                        shared[i] += np.float32(_popcount(np.uint32(word & tile_bits[t, j, i])))

                limit, start, end = limits[q], np.int32(width), np.int32(0)
                for i in range(width):
                    is_near = sums[i] < limit * shared[i]
                    start = min(start, np.int32(i) if is_near else np.int32(width))
                    end = max(end, np.int32(i) if is_near else np.int32(0))
                if start <= end:
                    count = _list_gaps(cells, first + q, features, rows)
                    for i in range(start, end + 1):
                        if sums[i] < limit * shared[i]:
                            limit = _insert_donor(
                                sums[i] / shared[i], t * width + i, count, features, rows,
                                observed, distances, donors,
                            )  # fmt: skip
                    limits[q] = limit
                for i in range(width):
                    sums[i] = shared[i] = zero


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
    """Best-bin-first search (Beis and Lowe, 1997): visit the `probes` nearest leaves of a k-d tree.

    Each query has a weight of 0 or 1 for each dimension; `boxes` are the nodes' lowest and highest
    corners. A query that still lacks donors goes on, into the subtrees that observed what it lacks.
    """
    leaves, dimensions, width = tiles.shape
    k, probes = distances.shape[1], min(probes, leaves)
    sums = aligned(probes * width).reshape(probes, width)
    visited_leaves = np.empty(probes, np.int64)
    bits, min_keys = sums.view(np.uint32), np.empty(probes, np.uint64)
    capacity = cells.shape[1] + 1
    features, rows = np.empty(capacity, np.uint32), np.empty(capacity, np.uint32)
    top_distances = np.empty((capacity, k + 1), np.float32)
    top_donors = np.empty((capacity, k + 1), np.int32)
    filled = np.empty(capacity, np.uint32)
    nodes, bounds = np.empty(leaves + 1, np.uint32), np.empty(leaves + 1, np.float32)
    for q in order:
        count, limit = _list_gaps(cells, q, features, rows), np.float32(np.inf)
        nodes[0], bounds[0], queued, is_first = 1, 0.0, 1, True
        while queued and limit == np.inf:
            visited = 0
            while queued and visited < (probes if is_first else 1):
                best, bound = 0, bounds[0]
                for w in range(queued):
                    best, bound = (w, bounds[w]) if bounds[w] < bound else (best, bound)
                node = np.int64(nodes[best])
                queued -= 1
                nodes[best], bounds[best] = nodes[queued], bounds[queued]

                while True:
                    is_useful, w = False, 0
                    while w < count and not is_useful:
                        is_useful = node_observed[node, features[w]] and (
                            is_first or distances[rows[w], k - 1] == np.inf
                        )
                        w += 1
                    if node >= leaves or not is_useful:
                        break
                    if weights[q, axes[node]]:
                        offset = queries[q, axes[node]] - cuts[node]
                        node, farther = 2 * node + (offset >= 0), bound + offset * offset
                    else:  # the query ignores this axis, so the children's bounding boxes decide
                        left = _box_distance(queries, weights, q, boxes, 2 * node)
                        right = _box_distance(queries, weights, q, boxes, 2 * node + 1)
                        node, farther = 2 * node + (right < left), max(left, right)
                    nodes[queued], bounds[queued] = node ^ 1, farther
                    queued += 1
                if is_useful:
                    visited_leaves[visited] = node - leaves
                    visited += 1

            for v in range(visited):
                t = np.uint64(visited_leaves[v])
                for i in range(width):
                    sums[v, i] = 0
                for j in range(0, dimensions, 4):
                    a, b, c, d = np.uint64(j), np.uint64(j + 1), np.uint64(j + 2), np.uint64(j + 3)
                    xa, xb, xc, xd = queries[q, a], queries[q, b], queries[q, c], queries[q, d]
                    wa, wb, wc, wd = weights[q, a], weights[q, b], weights[q, c], weights[q, d]
                    for i in range(width):
                        ga, gb = xa - tiles[t, a, i], xb - tiles[t, b, i]
                        gc, gd = xc - tiles[t, c, i], xd - tiles[t, d, i]
                        sums[v, i] += wa * ga * ga + wb * gb * gb + wc * gc * gc + wd * gd * gd
                min_keys[v] = _min_key(bits, v)

            if is_first and visited:
                lacking = _extract_nearest(
                    sums, bits, min_keys, visited_leaves, visited, count, features, observed,
                    top_distances, top_donors, filled,
                )  # fmt: skip
                for w in range(count):
                    for at in range(filled[w]):
                        distances[rows[w], at] = top_distances[w, at]
                        donors[rows[w], at] = top_donors[w, at]
                if not lacking:
                    break
            for v in range(visited):
                for i in range(width):
                    if sums[v, i] < limit:
                        limit = _insert_donor(
                            sums[v, i], visited_leaves[v] * width + i, count, features, rows,
                            observed, distances, donors,
                        )  # fmt: skip
            is_first = False


@inlined
def _list_gaps(cells: np.ndarray, q: int, features: np.ndarray, rows: np.ndarray) -> int:
    count = 0
    for c in range(cells.shape[1]):
        features[count], rows[count] = c, cells[q, c]
        count += cells[q, c] >= 0
    return count


@inlined
def _insert_donor(
    distance: float,
    donor: int,
    count: int,
    features: np.ndarray,
    rows: np.ndarray,
    observed: np.ndarray,
    distances: np.ndarray,
    donors: np.ndarray,
) -> np.float32:
    """Insert a donor in the top k of each gap that it observed. Returns the largest distance."""
    limit, last = np.float32(0), distances.shape[1] - 1
    for w in range(count):
        cell = rows[w]
        if distance < distances[cell, last] and observed[donor, features[w]]:
            at = last
            while at > 0 and distances[cell, at - 1] > distance:
                distances[cell, at] = distances[cell, at - 1]
                donors[cell, at] = donors[cell, at - 1]
                at -= 1
            distances[cell, at], donors[cell, at] = distance, donor
        limit = max(limit, distances[cell, last])
    return limit


@inlined
def _popcount(word: np.uint32) -> np.int32:
    """The compiler recognizes this form of population count, and makes it one instruction."""
    u = np.uint32
    word = u(word - u(u(word >> u(1)) & u(0x55555555)))
    word = u(u(word & u(0x33333333)) + u(u(word >> u(2)) & u(0x33333333)))
    word = u(u(word + u(word >> u(4))) & u(0x0F0F0F0F))
    return np.int32(u(word * u(0x01010101)) >> u(24))


@inlined
def _box_distance(
    queries: np.ndarray, weights: np.ndarray, q: int, boxes: np.ndarray, node: int
) -> np.float32:
    total = np.float32(0)
    for j in range(queries.shape[1]):
        x = queries[q, j]
        outside = max(boxes[0, node, j] - x, x - boxes[1, node, j], np.float32(0))
        total += weights[q, j] * outside * outside
    return total


@inlined
def _min_key(bits: np.ndarray, v: int) -> np.uint64:
    """The least distance of row v, packed with its position. Such floats sort as their bits do."""
    key = np.uint64(2**64 - 1)
    for i in range(bits.shape[1]):
        key = min(key, np.uint64(bits[v, i]) << np.uint64(32) | np.uint64(i))
    return key | np.uint64(v << 16)


@inlined
def _extract_nearest(
    sums: np.ndarray,
    bits: np.ndarray,
    min_keys: np.ndarray,
    visited_leaves: np.ndarray,
    visited: int,
    count: int,
    features: np.ndarray,
    observed: np.ndarray,
    top_distances: np.ndarray,
    top_donors: np.ndarray,
    filled: np.ndarray,
) -> int:
    """Take the donors of the visited leaves nearest first, so that none is ever displaced.

    That stops paying where few of them observed a gap. Returns how many are then still lacking.
    """
    k = top_distances.shape[1] - 1
    lacking = count * k
    for w in range(count):
        filled[w] = 0
    for _ in range(_MAX_EXTRACTED * k):
        key = min_keys[0]
        for v in range(visited):
            key = min(key, min_keys[v])
        v, i = int(np.int64(key) >> 16 & 0xFFFF), np.int64(key) & 0xFFFF
        distance, donor = sums[v, i], np.uint64(visited_leaves[v] * sums.shape[1] + i)
        if not distance < np.inf:
            break
        for w in range(count):
            at = filled[w]
            top_distances[w, at], top_donors[w, at] = distance, donor
            is_taken = observed[donor, features[w]] & (at < k)
            filled[w] += is_taken
            lacking -= is_taken
        if not lacking:
            break
        sums[v, i] = np.inf
        min_keys[v] = _min_key(bits, v)
    return lacking
