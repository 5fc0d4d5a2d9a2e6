"""The exact median, by selection between two sampled values (Floyd and Rivest, 1975).

A sample brackets the median of each large group. One pass then counts the values outside the
bracket and keeps those inside. With a sample of n^(2/3) rows, about 5 n^(2/3) values are kept.
Small groups are kept whole, and partitioned among the workers.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.stats.aggregates import ByGroup, Statistic, observed
from impute_dask.stats.data import Data, default_sample_rows
from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import contiguous, find, is_present, run_starts, set_null
from impute_dask.table.batch import Batch, Column
from impute_dask.threads import blocks

_SIGMAS = 5  # half a bracket's width, in standard errors of the median's rank
_MIN_SAMPLED = 100  # a group with fewer sampled values gets no bracket
_SAMPLE_CELLS = 16_000_000
_BYTES_PER_KEPT_VALUE = 75  # empirical
_BELOW, _EXACT, _ABOVE = -1, 0, 1

_Part = tuple[np.ndarray, np.ndarray, np.ndarray, int]
"""Groups, raw values and counts, and on which side of their brackets they lie."""


class Brackets(NamedTuple):
    groups: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray, values: pa.Array) -> "Brackets":
        raw = numbers.raw(values)
        order = _by_group_and_value(groups, raw)
        groups, raw = groups[order], raw[order]
        starts = run_starts(groups)
        sizes = np.diff(starts, append=len(groups))
        starts, sizes = starts[sizes >= _MIN_SAMPLED], sizes[sizes >= _MIN_SAMPLED]
        middle, margin = starts + sizes // 2, np.ceil(_SIGMAS * np.sqrt(sizes) / 2).astype(int)
        return cls(groups[starts], raw[middle - margin], raw[middle + margin])


class Median(Statistic):
    name = "median"

    def __init__(self, brackets: Mapping[str, Brackets] | None = None) -> None:
        self.brackets = brackets or {}

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array | None:
        if summary.levels is None:
            return None
        lower, upper = _middles(summary.levels.counts, np.zeros(1, np.int64))
        return _midpoints(summary.levels.values, lower, upper)

    def compute(self, data: Data, columns: list[Column], by: Sequence[str]) -> dict[str, ByGroup]:
        rows, default = int(data.rows ** (2 / 3)), default_sample_rows(len(data.columns))
        # The sample that every run draws saves a pass, for a bracket up to three times as wide.
        rows = default if rows < 9 * default and not by else max(rows, default)
        brackets: dict[str, Brackets] = {}
        for block in blocks(len(columns), max(_SAMPLE_CELLS // rows, 1)):
            names = [column.name for column in columns[block]]
            brackets |= _brackets(data.sample(rows, [*names, *by]), names, by)
        medians = Statistic.compute(Median(brackets), data, columns, by)
        # About one bracket in two million misses. Its group is then selected from all its values.
        missed = [column for column in columns if medians[column.name].values.null_count]
        for column in missed:
            median, bracket = medians[column.name], brackets[column.name]
            hit = is_present(median.values)[median.find(bracket.groups)]
            brackets[column.name] = Brackets(*(part[hit] for part in bracket))
        return medians | (Statistic.compute(Median(brackets), data, missed, by) if missed else {})

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        bracket, raw = self.brackets[column], numbers.raw(values)
        if not len(bracket.groups):
            return _records(values.type, (groups, raw, np.ones(len(groups), np.int64), _EXACT))
        is_one_group = len(bracket.groups) == 1 and (groups == bracket.groups[0]).all()
        at = np.zeros(1, np.int64) if is_one_group else find(bracket.groups, groups)
        low, high, bracketed = bracket.low[at], bracket.high[at], at >= 0

        def counted(mask: np.ndarray, ends: np.ndarray, side: int) -> _Part:
            if is_one_group:
                counts = np.array([np.count_nonzero(mask)])
            else:
                counts = np.bincount(at[mask & bracketed], minlength=len(ends))
            return bracket.groups[counts > 0], ends[counts > 0], counts[counts > 0], side

        is_inside = (raw > low) & (raw < high)
        inside = np.flatnonzero(is_inside if is_one_group else is_inside | ~bracketed)
        # Ties at the ends are counted, since one value can be most of a column.
        return _records(
            values.type,
            (groups[inside], raw[inside], np.ones_like(inside), _EXACT),
            counted(raw < low, bracket.low, _BELOW),
            counted(on_low := raw == low, bracket.low, _EXACT),
            counted((raw == high) > on_low, bracket.high, _EXACT),
            counted(raw > high, bracket.high, _ABOVE),
        )

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        values, groups = contiguous(records["value"]), records["hash"].to_numpy()
        order = _by_group_and_value(groups, numbers.raw(values))
        starts = run_starts(groups[order])
        counts, sides = records["count"].to_numpy()[order], records["side"].to_numpy()[order]
        lower, upper = _middles(counts, starts)
        medians = _midpoints(values, order[lower], order[upper])
        # A bracket has missed if half of its group lies on one side of it.
        below, above = (np.add.reduceat(counts * (sides == s), starts) for s in (_BELOW, _ABOVE))
        hit = 2 * np.maximum(below, above) < np.add.reduceat(counts, starts)
        return pa.table({"group": groups[order[starts]], "value": set_null(medians, ~hit)})

    def memory(self, rows: int) -> int:
        return _BYTES_PER_KEPT_VALUE * int(_SIGMAS * rows ** (2 / 3))


def _by_group_and_value(groups: np.ndarray, raw: np.ndarray) -> np.ndarray:
    order = np.argsort(raw)
    is_one_group = (groups == groups[:1]).all()
    return order if is_one_group else order[np.argsort(groups[order], kind="stable")]


def _brackets(sample: Batch, names: Sequence[str], by: Sequence[str]) -> dict[str, Brackets]:
    groups = sample.groups(by)
    return {name: Brackets.of(*observed(groups, sample[name])) for name in names}


def _records(type_: pa.DataType, *parts: _Part) -> pa.Table:
    groups, raw, counts, sides = zip(*parts, strict=True)
    columns = {
        "hash": np.concatenate(groups),
        "value": numbers.from_raw(np.concatenate(raw), type_),
        "side": np.repeat(np.array(sides, np.int8), list(map(len, groups))),
        "count": np.concatenate(counts),
    }
    return pa.table(columns)


def _middles(counts: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the sorted, counted values hold each group's two middle ranks."""
    ends = np.cumsum(counts)
    before, sizes = (ends - counts)[starts], np.add.reduceat(counts, starts)
    lower = np.searchsorted(ends, before + (sizes - 1) // 2, side="right")
    return lower, np.searchsorted(ends, before + sizes // 2, side="right")


def _midpoints(values: pa.Array, lower: np.ndarray, upper: np.ndarray) -> pa.Array:
    raw = numbers.raw(values)
    return numbers.from_raw(numbers.midpoint(raw[lower], raw[upper]), values.type)
