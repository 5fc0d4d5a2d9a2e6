"""Stretches of a table that never observe a column: a group, or all rows before or after a value.

They are found on the sample and confirmed on all rows.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.profiling.census import Census
from impute_dask.stats import significance, structural
from impute_dask.stats.structural import StructuralGaps
from impute_dask.stats.summary import FEW_LEVELS, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import find, is_present, is_true
from impute_dask.table.batch import Batch, Kind
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text

_FLAG_LEVELS = 3
_MIN_EXPLAINED = 0.5
_MIN_OF_THE_GAPS = 0.05


class Stretch(TypedDict):
    where: str
    rows: int
    does_not_exist: bool
    """Whether a flag or a zero marks these rows, so that they probably have no such value."""
    elsewhere: dict[str, Any] | None
    """A recipe's `where` for all other rows, if the column is best confined to them."""


@dataclass(frozen=True)
class _Candidate:
    column: str
    reads: list[str]
    holds: Callable[[Batch], np.ndarray]
    where: str
    elsewhere: dict[str, Any] | None
    is_marked: bool


def blank_stretches(view: DatasetView, census: Census) -> dict[str, Stretch]:
    """For each column that has any, the stretch that holds most of its gaps."""
    candidates, gaps = [*_groups(view, census), *_ends(view, census)], census.gaps
    if not candidates:
        return {}

    def count(batch: Batch) -> np.ndarray:
        return np.array([np.sum(c.holds(batch) & gaps.of(batch, c.column)) for c in candidates])

    reads = [name for c in candidates for name in gaps.reads([c.column]) + c.reads]
    counts = view.reduce(count, partial(np.sum, axis=0), reads).tolist()
    tests, found = len(census.holed) * len(view.columns) * FEW_LEVELS, dict[str, Stretch]()
    for candidate, rows in zip(candidates, counts, strict=True):
        name, missing = candidate.column, census.missing[candidate.column]
        if rows > (found[name]["rows"] if name in found else 0) and significance.is_never_observed(
            rows, missing, census.cells[name], tests
        ):
            is_major = rows >= _MIN_EXPLAINED * missing
            is_dated = view.columns[candidate.reads[0]].kind == Kind.TIME
            found[name] = {
                "where": candidate.where,
                "rows": rows,
                "does_not_exist": candidate.is_marked and is_major,
                "elsewhere": candidate.elsewhere if is_major or is_dated else None,
            }
    return found


def _in_groups(blank: StructuralGaps, batch: Batch) -> np.ndarray:
    return blank.holds(batch, np.arange(len(batch)))


def _groups(view: DatasetView, census: Census) -> Iterator[_Candidate]:
    """The groups that a run would leave unfilled, and those of columns that it never fills."""
    model = view.bound_model.model
    unfilled = [name for name in census.studied if name in model.unsafe and name in model.summaries]
    groupings = structural.level_groups(model.summaries)
    blanks = dict(model.structural_by_column)
    for blank in structural.find_structural_gaps(view, unfilled, groupings, len(census.sample), {}):
        blanks[blank.column] = [*blanks.get(blank.column, []), blank]
    keys = {key for values, _ in view.source.partitions()[:1] for key in values} if blanks else ()
    for name, own in blanks.items():
        blank = max(own, key=lambda b: (np.sum(_in_groups(b, census.sample)), -len(b.labels)))
        by, levels = blank.by[0], model.summaries[blank.by[0]].levels
        elsewhere, is_flag = None, False
        if len(blank.by) == 1 and levels is not None:
            is_blank = find(blank.groups, hash_rows([levels.values], len(levels.values))) >= 0
            values = as_text(levels.values.filter(is_blank)).to_pylist()
            is_none = len(values) == 1 and values[0].lower().split(" ")[0] in ("0", "no", "none")
            is_flag = by not in keys and (len(levels.counts) <= _FLAG_LEVELS or is_none)
            # A run leaves such groups unfilled anyway. A `where` also stops it counting them.
            elsewhere = {by: {"not_in": values}} if is_flag and not census.missing[by] else None
        where = blank.reason.removeprefix("never observed where ")
        yield _Candidate(
            name, list(blank.by), partial(_in_groups, blank), where, elsewhere, is_flag
        )


def _beyond(axis: str, is_low: bool, edge: pa.Scalar, batch: Batch) -> np.ndarray:
    return is_true((pc.less if is_low else pc.greater)(batch[axis], edge))


def _ends(view: DatasetView, census: Census) -> Iterator[_Candidate]:
    """Columns that are absent before or after some date or number."""
    suspects = _suspected_ends(view, census)
    if not suspects:
        return

    def reach(batch: Batch) -> list[Summary]:
        return [Summary.of(batch[a].filter(is_present(batch[n]))) for n, (a, _) in suspects.items()]

    def combine(parts: list[list[Summary]]) -> list[Summary]:
        return [Summary.merge(own) for own in zip(*parts, strict=True)]

    reads = [*suspects, *(axis for axis, _ in suspects.values())]
    reached = view.reduce(reach, combine, reads)
    for (name, (axis, is_low)), summary in zip(suspects.items(), reached, strict=True):
        column, cells = view.columns[axis], census.sample[axis]
        if not summary.observed:
            continue
        edge = summary.extremes(column.type)[int(not is_low) :][:1]
        text, holds = as_text(edge)[0].as_py(), partial(_beyond, axis, is_low, edge[0])
        is_zero = (
            column.kind == Kind.NUMBER and not numbers.floats(cells)[holds(census.sample)].any()
        )
        words = ("before", "after") if column.kind == Kind.TIME else ("below", "above")
        where = f"{axis} is {words[not is_low]} {text}"
        # A `where` would shut out the rows that lack the axis, and new data may lack the target.
        is_usable = not census.missing[axis] and axis != view.bound_model.model.recipe.target
        elsewhere = {axis: {"ge" if is_low else "le": text}} if is_usable else None
        yield _Candidate(name, [axis], holds, where, elsewhere, is_zero)


def _suspected_ends(view: DatasetView, census: Census) -> Mapping[str, tuple[str, bool]]:
    """For each column, the axis and the end at which most of the sample's rows all lack it."""
    names = census.studied
    axes = [
        n
        for n in view.bound_model.model.summaries
        if view.columns[n].kind in (Kind.TIME, Kind.NUMBER)
    ]
    # Dates come first, so that they win a tie against a serial number.
    axes.sort(key=lambda name: view.columns[name].kind != Kind.TIME)
    if not names:
        return {}
    is_seen = np.stack([census.sampled_cells[n] & ~census.sampled_gaps[n] for n in names], 1)
    longest, best = np.zeros(len(names), int), dict[str, tuple[str, bool]]()
    for axis in axes:
        values = numbers.floats(census.sample[axis])
        for is_low, signed in ((True, values), (False, -values)):
            order = np.argsort(signed)[: np.count_nonzero(~np.isnan(values))]
            if not len(order):
                continue
            first = _first_seen(is_seen, order)
            runs = np.searchsorted(signed[order], signed[order[first]])
            best |= dict.fromkeys(
                (names[j] for j in np.flatnonzero(runs > longest)), (axis, is_low)
            )
            longest = np.maximum(longest, runs)
    suspects = {}
    for name, run, seen in zip(names, longest, is_seen.sum(axis=0), strict=True):
        missing, rows = len(is_seen) - seen, len(is_seen)
        if (
            run
            and run >= _MIN_OF_THE_GAPS * missing
            and significance.is_never_observed(run, missing, rows, 2 * len(axes) * len(names))
        ):
            suspects[name] = best[name]
    return suspects


def _first_seen(is_seen: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each column, the first position in `order` that observes it, or 0 if none does."""
    head = is_seen[order[:64]]
    first, late = head.argmax(axis=0), np.flatnonzero(~head.any(axis=0))
    first[late] = is_seen[:, late][order].argmax(axis=0)
    return first
