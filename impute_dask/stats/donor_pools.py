"""Donor pools: a stratified random sample of rows, in which every group is represented.

Each row has a random priority, and a group's donors for a column are its observed rows of lowest
priority (bottom-k sampling). They are a uniform sample of the group however the data is split.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from impute_dask.stats.data import Data
from impute_dask.stats.sorting import sort_order
from impute_dask.table.arrays import contiguous, decoded, factorize, find, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import seed_of, uniform
from impute_dask.table.numbers import is_finite
from impute_dask.table.stored import LazyArtifact, stored

MIN_GROUP_DONORS = 100  # a rule of thumb; a smaller group keeps all its rows
_POISSON = np.cumsum([1 / (math.e * math.factorial(k)) for k in range(16)])
"""The distribution function of a row's copies in a Poisson bootstrap."""


@stored("deck", "groups ordinals values members starts")
class DonorPool:
    """The donors of some groups, sorted by group."""

    groups: np.ndarray
    ordinals: np.ndarray
    values: dict[str, pa.Array]
    members: dict[str, np.ndarray]
    """For each column, the rows that are its donors."""
    starts: dict[str, np.ndarray]
    """For each column, where each group begins among its members."""

    def find(self, groups: np.ndarray) -> np.ndarray:
        return find(self.groups, groups)

    def has(self, column: str, at: np.ndarray) -> np.ndarray:
        """Whether each group, at the position that `find` gave, has a donor for the column."""
        return (at >= 0) & (np.diff(self.starts[column])[at] > 0)

    def draw(self, column: str, at: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        first, end = self.starts[column][at], self.starts[column][at + 1]
        return self.members[column][first + (uniforms * (end - first)).astype(np.int64)]


def sample_donor_pools(
    data: Data,
    columns: Sequence[str],
    groupings: Sequence[tuple[Sequence[str], int]],
    bootstrap: bool,
) -> list[tuple[LazyArtifact[DonorPool], int, int]]:
    """For each grouping, about the given number of donors, and `MIN_GROUP_DONORS` of every group.

    Returns each pool with the index of its grouping and its size. Workers build and save the pools.
    """
    keep, seed = data.keep, data.seed
    shares = [rows / max(data.rows, 1) for _, rows in groupings]
    fields = ["hash", "ordinal", *map(str, range(len(columns)))]

    def chunk(batch: Batch) -> dict[str, pa.Table]:
        priorities, tables = uniform(batch.ordinals, seed), {}
        observed = [is_finite(batch[name]) for name in columns]
        for i, ((by, _), share) in enumerate(zip(groupings, shares, strict=True)):
            groups = batch.groups(by)
            order, members = _select(groups, priorities, observed, share)
            rows = order[np.logical_or.reduce(members)]
            cells = (decoded(batch[name].take(rows)) for name in columns)
            tables[str(i)] = pa.table([groups[rows], batch.ordinals[rows], *cells], fields)
        return tables

    def finish(name: str, records: pa.Table) -> tuple[LazyArtifact[DonorPool], int, int]:
        groups, ordinals = records["hash"].to_numpy(), records["ordinal"].to_numpy()
        cells = list(map(contiguous, records.columns[2:]))
        observed = list(map(is_finite, cells))
        order, members = _select(groups, uniform(ordinals, seed), observed, shares[int(name)])
        is_used = np.logical_or.reduce(members)
        rows = order[is_used]
        starts = run_starts(groups[rows])
        donors = {n: np.flatnonzero(m[is_used]) for n, m in zip(columns, members, strict=True)}
        if bootstrap:
            copies = np.searchsorted(_POISSON, uniform(ordinals[rows], seed_of(seed, "bootstrap")))
            donors = {n: _resampled(at, copies[at], groups[rows][at]) for n, at in donors.items()}
        pool = DonorPool(
            groups[rows][starts],
            ordinals[rows],
            {n: array.take(rows) for n, array in zip(columns, cells, strict=True)},
            {n: at.astype(np.int32) for n, at in donors.items()},
            {n: np.searchsorted(at, np.append(starts, len(rows))) for n, at in donors.items()},
        )
        return keep(pool), int(name), len(rows)

    read = [*columns, *(name for by, _ in groupings for name in by)]
    pools = data.shuffle(chunk, finish, read) if columns else {}
    return [pool for i in range(len(groupings)) for pool in pools.get(str(i), [])]


def _resampled(donors: np.ndarray, copies: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each donor so many times. A group that would have none keeps them all."""
    _, index = factorize(groups)
    return np.repeat(donors, copies + (np.bincount(index, copies) == 0)[index])


def _select(
    groups: np.ndarray, priorities: np.ndarray, observed: list[np.ndarray], share: float
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Candidate rows by group and priority, and for each column a mask of its donors among them."""
    distinct, index = factorize(groups)
    is_sampled = priorities < share
    sampled, has_too_few = np.flatnonzero(is_sampled), np.zeros(len(distinct), bool)
    for mask in observed:
        donors = np.bincount(index[sampled[mask[sampled]]], minlength=len(distinct))
        has_too_few |= donors < MIN_GROUP_DONORS
    rows = np.flatnonzero(is_sampled | has_too_few[index])
    rows = rows[np.argsort(priorities[rows])]
    rows = rows[sort_order(groups[rows], [])]
    starts = run_starts(groups[rows])
    group_start, members = np.repeat(starts, np.diff(starts, append=len(rows))), []
    for mask in (mask[rows] for mask in observed):
        before = np.cumsum(mask) - mask
        rank = before - before[group_start]
        members.append(mask & (is_sampled[rows] | (rank < MIN_GROUP_DONORS)))
    return rows, members
