"""Finds structural gaps, which mean "does not exist": groups that never observe a column."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.stats.data import Data
from impute_dask.stats.significance import is_all_missing_significant
from impute_dask.stats.summary import FEW_LEVELS, Summary
from impute_dask.table.arrays import codes, factorize, find, is_present, run_starts, value_type
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text
from impute_dask.table.numbers import is_number
from impute_dask.table.stored import stored

# Rules of thumb: a smaller or less significant group may lack a column by accident.
MIN_GROUP_ROWS = 100
_LEVEL = 1e-6
_MIN_EVENT_ROWS, _EVENT_LEVEL, _SAMPLE_LEVEL = 3, 1e-3, 0.01
FLAG_LEVELS = 3
"""A column with no more levels is a flag."""
_MAX_EXCEPTIONS, _MIN_ELSEWHERE = 0.01, 0.5
"""The observed share of a column in the rows that a flag or a zero marks, and in the others."""
_MIN_WITNESSED = 0.1
"""The share of the rows without a time that must have some other value, or they are just blank."""

Grouping = tuple[str, ...]
LargeGroups = dict[int, tuple[str, int]]
"""For the hash of each group of at least `MIN_GROUP_ROWS` rows, its label and its rows."""
ObservedColumns = dict[Grouping, tuple[np.ndarray, np.ndarray]]
"""The groups of some rows, and for each group a bit mask of the columns that it observes."""


@stored("blank-groups", "column by groups labels is_event exceptions")
class StructuralGaps:
    """The groups of `by` in which `column` is never observed."""

    column: str
    by: Grouping
    groups: np.ndarray
    labels: list[str]
    is_event: bool = False
    """Whether `by` is a time, and the one group is the rows that lack it."""
    exceptions: int = 0
    """The few cells that these groups do observe."""

    @property
    def condition(self) -> str:
        more = f" and {len(self.labels) - 3:,} more groups" if len(self.labels) > 3 else ""
        return " or ".join(self.labels[:3]) + more

    @property
    def description(self) -> str:
        return f"{'almost ' * bool(self.exceptions)}never observed where {self.condition}"

    @property
    def reason(self) -> str:
        if self.is_event:
            return f"an event that did not happen: {self.condition}"
        return self.description

    def matches(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        return find(self.groups, batch.groups(self.by, rows)) >= 0


def level_groups(summaries: Mapping[str, Summary]) -> dict[Grouping, LargeGroups]:
    """The large groups of every column that has few levels."""
    groupings: dict[Grouping, LargeGroups] = {}
    for name, summary in summaries.items():
        if summary.levels is not None and 1 < len(summary.levels.counts) <= FEW_LEVELS:
            values, counts = summary.levels.values, summary.levels.counts.tolist()
            hashes, labels = hash_rows([values], len(values)).tolist(), as_text(values).to_pylist()
            groupings[name,] = {
                group: (f"{name}={label}", rows)
                for group, label, rows in zip(hashes, labels, counts, strict=True)
                if rows >= MIN_GROUP_ROWS
            }
    return groupings


class _Candidates(NamedTuple):
    """The groups of one grouping in which some column has not been observed yet."""

    groups: np.ndarray
    unobserved: np.ndarray
    """A mask of groups x columns."""


def find_structural_gaps(
    data: Data,
    columns: Sequence[str],
    groupings: Mapping[Grouping, LargeGroups],
    sample_rows: int,
    only: Mapping[str, Sequence[StructuralGaps]],
) -> list[StructuralGaps]:
    """Rule out on a sample the groups that observe a column, then check the rest on all rows.

    For the columns in `only`, just the groups given there are candidates.
    """
    summaries = {
        n: s for n, s in data.summaries(columns).items() if MIN_GROUP_ROWS <= s.missing < s.rows
    }
    if not summaries or not any(groupings.values()):
        return []
    columns = list(summaries)
    max_rows = np.array([summary.missing for summary in summaries.values()])
    min_rows = np.array([_min_significant_rows(summary) for summary in summaries.values()])
    candidates: dict[Grouping, _Candidates] = {}
    for by, large in groupings.items():
        groups = sorted(large)
        rows = np.array([large[group][1] for group in groups], np.int64)[:, None]
        mask = (min_rows <= rows) & (rows <= max_rows)
        for name in only.keys() & summaries.keys():
            allowed = {g for gaps in only[name] if gaps.by == by for g in gaps.groups.tolist()}
            mask[:, columns.index(name)] &= np.array([g in allowed for g in groups], bool)
        candidates[by] = _Candidates(np.array(groups, np.uint64), mask)

    for part in [None, *(data.parts() if sample_rows < data.rows else ())]:
        bys = [by for by in candidates if candidates[by].unobserved.any()]
        if not bys:
            return []
        positions = np.flatnonzero(
            np.any([candidates[by].unobserved.any(axis=0) for by in bys], axis=0)
        )
        names = [columns[c] for c in positions]
        read, observe = [*names, *chain(*bys)], partial(_observe, names, bys)
        if part is None:
            observed = observe(data.sample(sample_rows, read))
        else:
            observed = part.reduce(observe, _merge, read)
        for by, (hashes, bits) in observed.items():
            at = find(candidates[by].groups, hashes)
            seen = np.unpackbits(bits[at >= 0], axis=1, count=len(positions)).view(bool)
            candidates[by].unobserved[np.ix_(at[at >= 0], positions)] &= ~seen
    return [
        StructuralGaps(name, by, empty, sorted(groupings[by][g][0] for g in empty.tolist()))
        for by, (hashes, unobserved) in candidates.items()
        for name, mask in zip(columns, unobserved.T, strict=True)
        if len(empty := hashes[mask])
    ]


def find_marked_gaps(
    data: Data, columns: Sequence[str], markers: Sequence[str], sample: Batch
) -> list[StructuralGaps]:
    """The columns that exist only where a flag has another value, or an amount is not zero.

    Real tables have a few exceptions, such as the date of death of someone recorded as alive.
    """
    summaries = data.summaries([*columns, *markers])
    columns = [n for n in columns if MIN_GROUP_ROWS <= summaries[n].missing < data.rows]
    marks = [(n, v) for n in markers if columns for v in _marks(summaries[n], sample[n])]
    if not marks:
        return []

    def count(marks: list[tuple[str, pa.Array]], names: list[str], batch: Batch) -> np.ndarray:
        """For each mark: its rows that have each column, and last all its rows."""
        marked = np.array([codes(batch[by], value) == 0 for by, value in marks], np.float32)
        present = [*(is_present(batch[name]) for name in names), np.ones(len(batch), bool)]
        return (marked @ np.array(present, np.float32).T).astype(np.int64)

    def is_marked(counts: np.ndarray, names: list[str], rows: int, slack: float) -> np.ndarray:
        observed = np.array([1 - summaries[name].missing / data.rows for name in names]) * rows
        inside, size = counts[:, :-1], counts[:, -1:]
        return (
            (size * data.rows >= MIN_GROUP_ROWS * rows / slack)
            & (inside <= slack * _MAX_EXCEPTIONS * size)
            & (observed - inside >= np.maximum(_MIN_ELSEWHERE * (rows - size), 1) / slack)
        )

    counts = count(marks, columns, sample)
    if len(sample) < data.rows:
        is_candidate = is_marked(counts, columns, len(sample), 2)
        marks = [marks[m] for m in np.flatnonzero(is_candidate.any(axis=1))]
        if not (columns := [columns[c] for c in np.flatnonzero(is_candidate.any(axis=0))]):
            return []
        read = [*columns, *(by for by, _ in marks)]
        counts = data.reduce(partial(count, marks, columns), partial(np.sum, axis=0), read)
    found = []
    for m, c in np.argwhere(is_marked(counts, columns, data.rows, 1)).tolist():
        (by, value), name, exceptions = marks[m], columns[c], int(counts[m, c])
        if counts[m, -1] - exceptions >= _min_significant_rows(summaries[name]):
            label, group = f"{by}={as_text(value)[0]}", hash_rows([value], 1)
            found.append(StructuralGaps(name, (by,), group, [label], exceptions=exceptions))
    return found


def is_explained(gaps: StructuralGaps, others: Sequence[StructuralGaps], sample: Batch) -> bool:
    """Whether the column's other structural gaps cover these rows, but for a few exceptions."""
    rows = np.flatnonzero(gaps.matches(sample, np.arange(len(sample))))
    same = (g for g in others if g.column == gaps.column)
    covered = np.any([other.matches(sample, rows) for other in same], axis=0)
    return bool(np.sum(covered) >= (1 - 2 * _MAX_EXCEPTIONS) * len(rows))


def _marks(summary: Summary, sample: pa.Array) -> list[pa.Array]:
    """Each level of a flag, or the zero of an amount."""
    if summary.levels is not None and len(summary.levels.counts) <= FLAG_LEVELS:
        return [summary.levels.values[i : i + 1] for i in range(len(summary.levels.counts))]
    is_amount = summary.low == 0 and is_number(value_type(sample.type))
    return [pa.array([0], value_type(sample.type))] if is_amount else []


def find_missing_events(
    data: Data, times: Sequence[str], columns: Sequence[str], others: Sequence[str], sample: Batch
) -> list[StructuralGaps]:
    """The columns that are never observed where one of the `times` is missing, beyond chance.

    Rows that have none of the `others` either are blank all over, and show nothing.
    """
    gaps = {name: s.missing for name, s in data.summaries([*times, *columns]).items()}
    pairs = []
    for time in sorted((t for t in times if gaps[t] >= _MIN_EVENT_ROWS), key=gaps.__getitem__):
        rows = np.flatnonzero(~is_present(sample[time]))
        level = _EVENT_LEVEL / max(len(times) * len(columns), 1)
        names = [
            name
            for name in columns
            if name != time
            and gaps[time] <= gaps[name] < data.rows
            and is_all_missing_significant(gaps[time], gaps[name], data.rows, level)
            and is_all_missing_significant(len(rows), gaps[name], data.rows, _SAMPLE_LEVEL)
            and not is_present(sample[name])[rows].any()
        ]
        if names and any(is_present(sample[n])[rows].mean() > _MIN_WITNESSED for n in others):
            pairs += [(time, name) for name in names]

    def refuted(batch: Batch) -> list[bool]:
        return [(is_present(batch[name]) & ~is_present(batch[time])).any() for time, name in pairs]

    if pairs and len(sample) < data.rows:
        is_refuted = data.reduce(refuted, partial(np.any, axis=0), list(chain(*pairs)))
        pairs = [pair for pair, is_wrong in zip(pairs, is_refuted, strict=True) if not is_wrong]
    group = hash_rows([pa.nulls(1)], 1)
    return [
        StructuralGaps(name, (time,), group, [f"{time} is missing"], True) for time, name in pairs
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


def _min_significant_rows(summary: Summary) -> int:
    """The size of the smallest group whose being all gaps is significant."""
    test = partial(
        is_all_missing_significant, all_gaps=summary.missing, all_rows=summary.rows, level=_LEVEL
    )
    return bisect_left(range(summary.missing + 1), True, key=test)
