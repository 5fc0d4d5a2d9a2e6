"""Systematic gaps: a group, or all rows before or after a value, that never observe a column.

Candidates are found on the sample and confirmed on all rows.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.pipeline.findings import unobserved_groups
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.profiling.counts import GapCounts
from impute_dask.profiling.measurements import SystematicGaps
from impute_dask.stats import structural
from impute_dask.stats.significance import LEVEL, is_all_missing_significant
from impute_dask.stats.structural import StructuralGaps
from impute_dask.stats.summary import FEW_LEVELS, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import is_present, is_true
from impute_dask.table.batch import Batch, Kind
from impute_dask.table.literals import as_text

# Rules of thumb.
_MAJOR_SHARE, _MIN_SHARE = 0.5, 0.05  # of a column's gaps


class _Candidate(NamedTuple):
    column: str
    reads: list[str]
    matches: Callable[[Batch], np.ndarray]
    where: str
    elsewhere: dict[str, Any] | None
    is_marked: bool


def find_systematic_gaps(view: DatasetView, counts: GapCounts) -> dict[str, SystematicGaps]:
    """For each column that has any, the group or range that holds most of its gaps."""
    candidates = [*_group_candidates(view, counts), *_cutoff_candidates(view, counts)]
    masks = counts.masks
    if not candidates:
        return {}

    def count(batch: Batch) -> np.ndarray:
        gaps = (c.matches(batch) & masks.is_gap(batch, c.column) for c in candidates)
        return np.array([np.sum(mask) for mask in gaps])

    reads = [name for c in candidates for name in masks.reads([c.column]) + c.reads]
    sizes = view.reduce(count, partial(np.sum, axis=0), reads).tolist()
    level = LEVEL / (len(counts.incomplete) * len(view.columns) * FEW_LEVELS)
    largest: dict[str, SystematicGaps] = {}
    for candidate, rows in zip(candidates, sizes, strict=True):
        name, missing = candidate.column, counts.missing[candidate.column]
        is_largest = rows > (largest[name]["rows"] if name in largest else 0)
        if is_largest and is_all_missing_significant(rows, missing, counts.cells[name], level):
            is_major = rows >= _MAJOR_SHARE * missing
            is_dated = view.columns[candidate.reads[0]].kind == Kind.TIME
            largest[name] = {
                "where": candidate.where,
                "rows": rows,
                "does_not_exist": candidate.is_marked and is_major,
                "elsewhere": candidate.elsewhere if is_major or is_dated else None,
            }
    return largest


def _in_groups(gaps: StructuralGaps, batch: Batch) -> np.ndarray:
    return gaps.matches(batch, np.arange(len(batch)))


def _group_candidates(view: DatasetView, counts: GapCounts) -> Iterator[_Candidate]:
    """The groups that a run would leave unfilled, and those of columns that it never fills."""
    model = view.bound_model.model
    unfilled = [n for n in counts.analysed if n in model.unsafe and n in model.summaries]
    groupings = structural.level_groups(model.summaries)
    by_column = dict(model.structural_by_column)
    for gaps in structural.find_structural_gaps(view, unfilled, groupings, len(counts.sample), {}):
        by_column[gaps.column] = [*by_column.get(gaps.column, []), gaps]
    for name, options in by_column.items():
        gaps = max(options, key=lambda b: (np.sum(_in_groups(b, counts.sample)), -len(b.labels)))
        *_, is_flag, elsewhere = unobserved_groups(model, gaps)
        holds = partial(_in_groups, gaps)
        yield _Candidate(name, list(gaps.by), holds, gaps.condition, elsewhere, is_flag)


def _is_beyond(axis: str, is_low: bool, edge: pa.Scalar, batch: Batch) -> np.ndarray:
    return is_true((pc.less if is_low else pc.greater)(batch[axis], edge))


def _cutoff_candidates(view: DatasetView, counts: GapCounts) -> Iterator[_Candidate]:
    """Columns that are never observed before or after a cut-off, in a date or a number."""
    cutoffs, sample = _sampled_cutoffs(view, counts), counts.sample
    if not cutoffs:
        return

    def observed_ranges(batch: Batch) -> list[Summary]:
        return [Summary.of(batch[a].filter(is_present(batch[n]))) for n, (a, _) in cutoffs.items()]

    def combine(parts: list[list[Summary]]) -> list[Summary]:
        return [Summary.merge(summaries) for summaries in zip(*parts, strict=True)]

    reads = [*cutoffs, *(axis for axis, _ in cutoffs.values())]
    ranges = view.reduce(observed_ranges, combine, reads)
    for (name, (axis, is_low)), summary in zip(cutoffs.items(), ranges, strict=True):
        column, cells = view.columns[axis], sample[axis]
        if not summary.observed:
            continue
        edge = summary.extremes(column.type)[int(not is_low) :][:1]
        text, holds = as_text(edge)[0].as_py(), partial(_is_beyond, axis, is_low, edge[0])
        is_zero = column.kind == Kind.NUMBER and not numbers.floats(cells)[holds(sample)].any()
        words = ("before", "after") if column.kind == Kind.TIME else ("below", "above")
        where = f"{axis} is {words[not is_low]} {text}"
        # A `where` would exclude the rows that lack the axis, and new data may lack the target.
        is_usable = not counts.missing[axis] and axis != view.bound_model.model.recipe.target
        elsewhere = {axis: {"ge" if is_low else "le": text}} if is_usable else None
        yield _Candidate(name, [axis], holds, where, elsewhere, is_zero)


def _sampled_cutoffs(view: DatasetView, counts: GapCounts) -> Mapping[str, tuple[str, bool]]:
    """For each column, the axis and end (low or high) with the sample's longest run of gaps."""
    names, summaries = counts.analysed, view.bound_model.model.summaries
    # Dates come first, so that they win a tie against a serial number.
    axes = [n for k in (Kind.TIME, Kind.NUMBER) for n in summaries if view.columns[n].kind == k]
    if not names:
        return {}
    is_observed = np.stack([counts.sampled_cells[n] & ~counts.sampled_gaps[n] for n in names], 1)
    longest, best = np.zeros(len(names), int), dict[str, tuple[str, bool]]()
    for axis in axes:
        values = numbers.floats(counts.sample[axis])
        for is_low, signed in ((True, values), (False, -values)):
            order = np.argsort(signed)[: np.count_nonzero(~np.isnan(values))]
            if not len(order):
                continue
            first = _first_observed(is_observed, order)
            runs = np.searchsorted(signed[order], signed[order[first]])
            best |= {names[j]: (axis, is_low) for j in np.flatnonzero(runs > longest)}
            longest = np.maximum(longest, runs)
    rows, tests = len(is_observed), 2 * len(axes) * len(names)
    return {
        name: best[name]
        for name, run, missing in zip(names, longest, rows - is_observed.sum(axis=0), strict=True)
        if run
        and run >= _MIN_SHARE * missing
        and is_all_missing_significant(run, missing, rows, LEVEL / tests)
    }


def _first_observed(is_observed: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each column, the first position in `order` that observes it, or 0 if none does."""
    head = is_observed[order[:64]]
    first, late = head.argmax(axis=0), np.flatnonzero(~head.any(axis=0))
    first[late] = is_observed[:, late][order].argmax(axis=0)
    return first
