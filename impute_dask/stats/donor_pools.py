"""Decks of donors: a random sample of rows in which every group is represented.

Each row has a random priority, and a group's donors for a column are those of its observed rows
that come first. That makes them a uniform sample of the group however the data is cut.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from impute_dask.stats.data import Data
from impute_dask.stats.sorting import sort_order
from impute_dask.table.arrays import contiguous, decoded, factorize, find, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import uniform
from impute_dask.table.numbers import is_finite
from impute_dask.table.stored import LazyArtifact, stored

MIN_GROUP_DONORS = 100


@stored("deck", "groups ordinals values members starts")
class DonorPool:
    """The donors of some groups, sorted by group."""

    groups: np.ndarray
    ordinals: np.ndarray
    values: dict[str, pa.Array]
    members: dict[str, np.ndarray]
    """For each column, the rows that may give it."""
    starts: dict[str, np.ndarray]
    """For each column, where each group begins among its members."""

    def find(self, groups: np.ndarray) -> np.ndarray:
        return find(self.groups, groups)

    def has(self, column: str, at: np.ndarray) -> np.ndarray:
        """Whether each group that `find` gave has a donor of the column."""
        return (at >= 0) & (np.diff(self.starts[column])[at] > 0)

    def draw(self, column: str, at: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        first, end = self.starts[column][at], self.starts[column][at + 1]
        return self.members[column][first + (uniforms * (end - first)).astype(np.int64)]


def sample_donor_pools(
    data: Data, columns: Sequence[str], groupings: Sequence[tuple[Sequence[str], int]]
) -> list[tuple[LazyArtifact[DonorPool], int, int]]:
    """For each grouping, about so many donors, and `MIN_GROUP_DONORS` or all of every group.

    Gives each deck, the number of its grouping and its rows. Workers build and keep the decks.
    """
    keep, seed, shares = data.keep, data.seed, [rows / max(data.rows, 1) for _, rows in groupings]

    def chunk(batch: Batch) -> dict[str, pa.Table]:
        priorities, tables = uniform(batch.ordinals, seed), {}
        observed = [is_finite(batch[name]) for name in columns]
        for i, ((by, _), share) in enumerate(zip(groupings, shares, strict=True)):
            groups = batch.groups(by)
            order, members = _choose(groups, priorities, observed, share)
            rows = order[np.logical_or.reduce(members)]
            cells = [
                groups[rows],
                batch.ordinals[rows],
                *(decoded(batch[n].take(rows)) for n in columns),
            ]
            tables[str(i)] = pa.table(cells, ["hash", "ordinal", *map(str, range(len(columns)))])
        return tables

    def finish(name: str, records: pa.Table) -> tuple[LazyArtifact[DonorPool], int, int]:
        groups, ordinals = records["hash"].to_numpy(), records["ordinal"].to_numpy()
        cells = list(map(contiguous, records.columns[2:]))
        observed = list(map(is_finite, cells))
        order, members = _choose(groups, uniform(ordinals, seed), observed, shares[int(name)])
        is_used = np.logical_or.reduce(members)
        rows = order[is_used]
        heads = run_starts(groups[rows])
        giving = {n: np.flatnonzero(m[is_used]) for n, m in zip(columns, members, strict=True)}
        pool = DonorPool(
            groups[rows][heads],
            ordinals[rows],
            {n: array.take(rows) for n, array in zip(columns, cells, strict=True)},
            {n: at.astype(np.int32) for n, at in giving.items()},
            {n: np.searchsorted(at, np.append(heads, len(rows))) for n, at in giving.items()},
        )
        return keep(pool), int(name), len(rows)

    read = [*columns, *(name for by, _ in groupings for name in by)]
    dealt = data.shuffle(chunk, finish, read) if columns else {}
    return [pool for i in range(len(groupings)) for pool in dealt.get(str(i), [])]


def _choose(
    groups: np.ndarray, priorities: np.ndarray, observed: list[np.ndarray], share: float
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Candidate rows by group and priority, and for each column a mask of its donors among them."""
    distinct, index = factorize(groups)
    is_early = priorities < share
    early, is_short = np.flatnonzero(is_early), np.zeros(len(distinct), bool)
    for mask in observed:
        is_short |= (
            np.bincount(index[early[mask[early]]], minlength=len(distinct)) < MIN_GROUP_DONORS
        )
    rows = np.flatnonzero(is_early | is_short[index])
    rows = rows[np.argsort(priorities[rows])]
    rows = rows[sort_order(groups[rows], [])]
    heads = run_starts(groups[rows])
    head, members = np.repeat(heads, np.diff(heads, append=len(rows))), []
    for mask in (mask[rows] for mask in observed):
        before = np.cumsum(mask) - mask
        members.append(mask & (is_early[rows] | (before - before[head] < MIN_GROUP_DONORS)))
    return rows, members
