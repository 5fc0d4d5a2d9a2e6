"""Finds gaps that mean "does not exist": groups in which a column is never observed."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from math import lgamma, log
from typing import NamedTuple

import numpy as np

from impute_dask.stats.data import Data
from impute_dask.stats.summary import FEW_LEVELS, Summary
from impute_dask.table.arrays import factorize, find, is_present, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text
from impute_dask.table.stored import stored

MIN_GROUP_ROWS = 100
_CHANCE = 1e-6

Grouping = tuple[str, ...]
LargeGroups = dict[int, tuple[str, int]]
"""For the hash of each group of at least `MIN_GROUP_ROWS` rows, its label and its rows."""
ObservedColumns = dict[Grouping, tuple[np.ndarray, np.ndarray]]
"""The groups that some rows have, and for each a bit for every column that it observes."""


@stored("blank-groups", "column by groups labels")
class StructuralGaps:
    """The groups of `by` in which `column` is never observed."""

    column: str
    by: Grouping
    groups: np.ndarray
    labels: list[str]

    @property
    def reason(self) -> str:
        more = f" and {len(self.labels) - 3:,} more groups" if len(self.labels) > 3 else ""
        return f"never observed where {' or '.join(self.labels[:3])}{more}"

    def holds(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        return find(self.groups, batch.groups(self.by, rows)) >= 0


def level_groups(summaries: Mapping[str, Summary]) -> dict[Grouping, LargeGroups]:
    """The large groups of every column that has few levels."""
    found: dict[Grouping, LargeGroups] = {}
    for name, summary in summaries.items():
        if summary.levels is not None and 1 < len(summary.levels.counts) <= FEW_LEVELS:
            values, counts = summary.levels.values, summary.levels.counts.tolist()
            hashes, labels = hash_rows([values], len(values)).tolist(), as_text(values).to_pylist()
            found[name,] = {
                group: (f"{name}={label}", rows)
                for group, label, rows in zip(hashes, labels, counts, strict=True)
                if rows >= MIN_GROUP_ROWS
            }
    return found


class _Suspects(NamedTuple):
    """The groups of one grouping in which some column has shown no value yet."""

    groups: np.ndarray
    blank: np.ndarray
    """A mask of groups x columns."""


def find_structural_gaps(
    data: Data,
    columns: Sequence[str],
    groupings: Mapping[Grouping, LargeGroups],
    sample_rows: int,
    only: Mapping[str, Sequence[StructuralGaps]],
) -> list[StructuralGaps]:
    """Rule out on a sample the groups that observe a column, then check the rest on all rows.
    For the columns in `only`, no other groups than those are candidates."""
    summaries = {
        n: s for n, s in data.summaries(columns).items() if MIN_GROUP_ROWS <= s.missing < s.rows
    }
    if not summaries or not any(groupings.values()):
        return []
    columns, most = list(summaries), np.array([summary.missing for summary in summaries.values()])
    least = np.array([_least_beyond_chance(summary) for summary in summaries.values()])
    suspects: dict[Grouping, _Suspects] = {}
    for by, large in groupings.items():
        groups = sorted(large)
        rows = np.array([large[group][1] for group in groups], np.int64)[:, None]
        suspects[by] = _Suspects(np.array(groups, np.uint64), (least <= rows) & (rows <= most))
        for name in only.keys() & summaries.keys():
            allowed = {g for blank in only[name] if blank.by == by for g in blank.groups.tolist()}
            suspects[by].blank[:, columns.index(name)] &= np.array(
                [g in allowed for g in groups], bool
            )

    def unsettled() -> tuple[np.ndarray, list[Grouping]]:
        open_columns = np.any([own.blank.any(axis=0) for own in suspects.values()], axis=0)
        return np.flatnonzero(open_columns), [by for by in suspects if suspects[by].blank.any()]

    def clear(positions: np.ndarray, observed: ObservedColumns) -> None:
        for by, (groups, bits) in observed.items():
            at = find(suspects[by].groups, groups)
            seen = np.unpackbits(bits[at >= 0], axis=1, count=len(positions)).view(bool)
            suspects[by].blank[np.ix_(at[at >= 0], positions)] &= ~seen

    for part in [None, *(data.parts() if sample_rows < data.rows else ())]:
        positions, bys = unsettled()
        if not bys:
            return []
        names = [columns[c] for c in positions]
        read, observe = [*names, *chain(*bys)], partial(_observe, names, bys)
        if part is None:
            clear(positions, observe(data.sample(sample_rows, read)))
        else:
            clear(positions, part.reduce(observe, _merge, read))
    return [
        StructuralGaps(
            name, by, groups[mask], sorted(groupings[by][g][0] for g in groups[mask].tolist())
        )
        for by, (groups, blank) in suspects.items()
        for name, mask in zip(columns, blank.T, strict=True)
        if mask.any()
    ]


def _observe(
    columns: Sequence[str], groupings: Sequence[Grouping], batch: Batch
) -> ObservedColumns:
    present = np.packbits(np.stack([is_present(batch[name]) for name in columns], axis=1), axis=1)
    return {by: _any_by_group(batch.groups(by), present) for by in groupings}


def _merge(parts: list[ObservedColumns]) -> ObservedColumns:
    return {
        by: _any_by_group(*map(np.concatenate, zip(*(part[by] for part in parts), strict=True)))
        for by in parts[0]
    }


def _any_by_group(groups: np.ndarray, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, index = factorize(groups)
    order = np.argsort(index.astype(np.min_scalar_type(len(distinct))), kind="stable")
    return distinct, np.bitwise_or.reduceat(bits[order], run_starts(index[order]))


def _least_beyond_chance(summary: Summary) -> int:
    """The fewest rows that, drawn at random, would hardly ever all be missing (hypergeometric)."""

    def is_beyond(rows: int) -> bool:
        all_missing = lgamma(summary.missing + 1) - lgamma(summary.missing - rows + 1)
        any_rows = lgamma(summary.rows + 1) - lgamma(summary.rows - rows + 1)
        return all_missing - any_rows < log(_CHANCE)

    return bisect_left(range(summary.missing + 1), True, key=is_beyond)
