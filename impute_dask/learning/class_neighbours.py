"""The rows of each class of a label, indexed so that a row can find its nearest classmates."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from impute_dask.learning.design import Design
from impute_dask.learning.neighbours.index import Found, Queries, Tree
from impute_dask.statistics.classes import Classes
from impute_dask.statistics.data import Data
from impute_dask.table.arrays import plain, whole
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import uniform
from impute_dask.table.stored import Stash, stored

_CANDIDATES = 4096
"""A search compares at least so many rows, so it is exact in a class that has no more."""


@stored("classmates")
class Classmates:
    ordinals: np.ndarray
    columns: dict[str, pa.Array]
    tree: Tree

    def nearest(self, design: Design, batch: Batch, k: int) -> np.ndarray:
        """For each row, its k nearest others, nearest first. Fewer in a class that has fewer."""
        k, points = min(k, len(self.ordinals) - 1), _points(design, batch)
        if k == 0:
            return np.zeros((len(batch), 1), np.int32)
        found = Found.nothing(len(batch), k + 1)
        self.tree.search(Queries(points), np.arange(len(batch), dtype=np.int32)[:, None], found)
        is_self = self.ordinals[found.donors] == batch.ordinals[:, None]
        others = np.argsort(is_self, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(found.donors, others, axis=1)


def gather(
    data: Data, classes: Classes, sizes: np.ndarray, design: Design, columns: Sequence[str]
) -> dict[int, tuple[Stash[Classmates], int]]:
    """Index a seeded sample of about `sizes` rows of each class, on the workers."""
    keep, seed, shares = data.keep, data.seed, np.append(sizes / classes.sizes, 0)

    def chunk(batch: Batch) -> dict[str, pa.Table]:
        codes = classes.codes(batch)
        rows = np.flatnonzero(uniform(batch.ordinals, seed) < shares[codes])
        cells = [codes[rows].astype(np.uint64), batch.ordinals[rows]]
        cells += [plain(batch[name].take(rows)) for name in columns]
        return {"rows": pa.table(cells, ["hash", "ordinal", *map(str, range(len(columns)))])}

    def finish(_: str, records: pa.Table) -> dict[int, tuple[Stash[Classmates], int]]:
        codes, found = records["hash"].to_numpy(), {}
        for code in np.unique(codes).tolist():
            ordinals, *cells = map(whole, records.filter(codes == code).columns[1:])
            arrays = dict(zip(columns, cells, strict=True))
            points = _points(design, Batch.of(arrays, ordinals.to_numpy()))
            tree = Tree.build(points, np.ones((len(points), 1), bool), _CANDIDATES)
            found[code] = keep(Classmates(ordinals.to_numpy(), arrays, tree)), len(points)
        return found

    found = data.shuffle(chunk, finish, [classes.label, *columns]).get("rows", [])
    return dict(sorted(pair for share in found for pair in share.items()))


def _points(design: Design, batch: Batch) -> np.ndarray:
    """A gap lies at the centre. The tree takes dimensions four at a time."""
    points = np.zeros((len(batch), -(-design.dimensions // 4) * 4), np.float32)
    points[:, : design.dimensions] = design.points(design.features.matrix(batch)).T
    return np.nan_to_num(points, copy=False)
