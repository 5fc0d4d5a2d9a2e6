"""Finds gaps that mean "does not exist": groups in which a column is never observed."""

from collections.abc import Mapping, Sequence
from math import lgamma, log

import numpy as np

from impute_dask.statistics.data import Data
from impute_dask.statistics.summary import FEW_LEVELS, Summary
from impute_dask.table.arrays import factorize, find, is_present, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text
from impute_dask.table.stored import stored

LEAST_ROWS = 100
_CHANCE = 1e-6

Grouping = tuple[str, ...]
Large = dict[int, tuple[str, int]]
"""For the hash of each group of at least `LEAST_ROWS` rows, its label and its rows."""
Suspects = dict[tuple[str, Grouping], list[int]]
"""For a column and a grouping, the groups in which no value has been seen yet."""


@stored("blank-groups")
class BlankGroups:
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


def level_groups(summaries: Mapping[str, Summary]) -> dict[Grouping, Large]:
    """The large groups of every column that has few levels."""
    found: dict[Grouping, Large] = {}
    for name, summary in summaries.items():
        if summary.levels is not None and 1 < len(summary.levels.counts) <= FEW_LEVELS:
            values, counts = summary.levels.values, summary.levels.counts.tolist()
            hashes, labels = hash_rows([values], len(values)).tolist(), as_text(values).to_pylist()
            found[name,] = {
                group: (f"{name}={label}", rows)
                for group, label, rows in zip(hashes, labels, counts, strict=True)
                if rows >= LEAST_ROWS
            }
    return found


def find_blank_groups(
    data: Data, columns: Sequence[str], groupings: Mapping[Grouping, Large], sample_rows: int
) -> list[BlankGroups]:
    """Rule out on a sample the groups that observe a column, then check the rest on all rows."""
    summaries = data.summaries(columns)
    columns = [name for name, s in summaries.items() if LEAST_ROWS <= s.missing < s.rows]
    groupings = {by: large for by, large in groupings.items() if large}
    if not columns or not groupings:
        return []
    groups = {by: np.array(sorted(large), np.uint64) for by, large in groupings.items()}
    sample = data.sample(sample_rows, _names(columns, groups))
    suspects: Suspects = {}
    for by, seen in _observing(sample, columns, groups).items():
        for g, c in zip(*np.nonzero(~seen), strict=True):
            group, name = int(groups[by][g]), columns[c]
            if _beyond_chance(summaries[name], groupings[by][group][1]):
                suspects.setdefault((name, by), []).append(group)
    for part in data.parts() if len(sample) < data.rows else ():
        suspects = suspects and _still_blank(part, suspects)
    return [
        BlankGroups(
            name, by, np.array(blank, np.uint64), sorted(groupings[by][g][0] for g in blank)
        )
        for (name, by), blank in suspects.items()
    ]


def _still_blank(data: Data, suspects: Suspects) -> Suspects:
    columns = list(dict.fromkeys(name for name, _ in suspects))
    wanted: dict[Grouping, set[int]] = {}
    for (_, by), blank in suspects.items():
        wanted.setdefault(by, set()).update(blank)
    groups = {by: np.array(sorted(blank), np.uint64) for by, blank in wanted.items()}
    seen = data.reduce(
        lambda batch: _observing(batch, columns, groups),
        lambda parts: {by: np.any([part[by] for part in parts], axis=0) for by in groups},
        _names(columns, groups),
    )
    left, position = {}, {name: c for c, name in enumerate(columns)}
    for (name, by), blank in suspects.items():
        hashes = np.array(blank, np.uint64)
        left[name, by] = hashes[~seen[by][find(groups[by], hashes), position[name]]].tolist()
    return {key: blank for key, blank in left.items() if blank}


def _names(columns: Sequence[str], groupings: Mapping[Grouping, object]) -> list[str]:
    return list(dict.fromkeys([*columns, *(name for by in groupings for name in by)]))


def _observing(
    batch: Batch, columns: Sequence[str], groups: Mapping[Grouping, np.ndarray]
) -> dict[Grouping, np.ndarray]:
    """For each grouping, a groups x columns matrix of whether any row observes the column."""
    present = np.packbits(np.stack([is_present(batch[name]) for name in columns], axis=1), axis=1)
    seen = {}
    for by, wanted in groups.items():
        bits = np.zeros((len(wanted), present.shape[1]), np.uint8)
        distinct, index = factorize(batch.groups(by))
        order = np.argsort(index.astype(np.min_scalar_type(len(distinct))), kind="stable")
        if len(order):
            merged = np.bitwise_or.reduceat(present[order], run_starts(index[order]))
            at = find(wanted, distinct)
            bits[at[at >= 0]] = merged[at >= 0]
        seen[by] = np.unpackbits(bits, axis=1, count=len(columns)).view(bool)
    return seen


def _beyond_chance(summary: Summary, group_rows: int) -> bool:
    """Whether so many rows drawn at random would hardly ever all be missing (hypergeometric)."""
    if group_rows > summary.missing:
        return False
    all_missing = lgamma(summary.missing + 1) - lgamma(summary.missing - group_rows + 1)
    any_rows = lgamma(summary.rows + 1) - lgamma(summary.rows - group_rows + 1)
    return all_missing - any_rows < log(_CHANCE)
