"""The exact median, by selection between two sampled values (Floyd and Rivest, 1975).

A sample brackets the median of each large group. One pass then counts the values outside the
bracket and keeps those inside. With a sample of n^(2/3) rows, about 5 n^(2/3) values are kept.
Small groups are kept whole, and shared out among the workers.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.statistics.data import Data
from impute_dask.statistics.groups import ByGroup, Statistic, observed
from impute_dask.statistics.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import find, run_starts, whole
from impute_dask.table.batch import Batch
from impute_dask.table.column import Column
from impute_dask.threads import blocks

_SIGMAS = 5
_LEAST_SAMPLED = 100
_SAMPLE_CELLS = 16_000_000
_BELOW, _EXACT, _ABOVE = -1, 0, 1


class Brackets(NamedTuple):
    groups: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray, values: pa.Array) -> "Brackets":
        ticks = numbers.ticks(values)
        order = np.argsort(ticks)
        order = order[np.argsort(groups[order], kind="stable")]
        groups, ticks = groups[order], ticks[order]
        starts = run_starts(groups)
        sizes = np.diff(starts, append=len(groups))
        starts, sizes = starts[sizes >= _LEAST_SAMPLED], sizes[sizes >= _LEAST_SAMPLED]
        middle, reach = starts + sizes // 2, np.ceil(_SIGMAS * np.sqrt(sizes) / 2).astype(int)
        return cls(groups[starts], ticks[middle - reach], ticks[middle + reach])


class Median(Statistic):
    name = "median"

    def __init__(self, brackets: Mapping[str, Brackets] | None = None) -> None:
        self.brackets = brackets or {}

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array | None:
        if summary.levels is None:
            return None
        values, counts = summary.levels.values, summary.levels.counts
        lower, upper = _middles(counts, np.zeros(1, np.int64))
        return _midpoints(values, lower, upper)

    def compute(self, data: Data, columns: list[Column], by: Sequence[str]) -> dict[str, ByGroup]:
        rows = max(int(data.rows ** (2 / 3)), 20_000)
        brackets: dict[str, Brackets] = {}
        for wave in blocks(len(columns), max(_SAMPLE_CELLS // rows, 1)):
            names = [column.name for column in columns[wave]]
            brackets |= _brackets(data.sample(rows, [*names, *by]), names, by)
        medians = Statistic.compute(Median(brackets), data, columns, by)
        # About one bracket in two million misses. Its group is then selected from all its values.
        missed = [column for column in columns if medians[column.name].values.null_count]
        for column in missed:
            found, bracket = medians[column.name], brackets[column.name]
            hit = found.values.is_valid().to_numpy(zero_copy_only=False)[found.find(bracket.groups)]
            brackets[column.name] = Brackets(*(part[hit] for part in bracket))
        return medians | (Statistic.compute(Median(brackets), data, missed, by) if missed else {})

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        bracket = self.brackets[column]
        if not len(bracket.groups):
            return _records(groups, values, np.ones(len(groups), np.int64), _EXACT)
        ticks = numbers.ticks(values)
        is_one_group = len(bracket.groups) == 1 and (groups == bracket.groups[0]).all()
        at = np.zeros(1, np.int64) if is_one_group else find(bracket.groups, groups)
        low, high, bracketed = bracket.low[at], bracket.high[at], at >= 0
        inside = np.flatnonzero(~bracketed | ((ticks > low) & (ticks < high)))
        tables = [_records(groups[inside], values.take(inside), np.ones_like(inside), _EXACT)]
        for mask, end, side in (
            (ticks < low, bracket.low, _BELOW),
            (ticks == low, bracket.low, _EXACT),
            ((ticks == high) & (high > low), bracket.high, _EXACT),
            (ticks > high, bracket.high, _ABOVE),
        ):
            if is_one_group:
                counts = np.array([np.count_nonzero(mask)])
            else:
                counts = np.bincount(at[mask & bracketed], minlength=len(end))
            some = counts > 0
            ends = numbers.from_ticks(end[some], values.type)
            tables.append(_records(bracket.groups[some], ends, counts[some], side))
        return pa.concat_tables(tables)

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        records = records.combine_chunks()
        order = pc.sort_indices(records, [(key, "ascending") for key in ("hash", "value", "side")])
        records = records.take(order)
        groups, sides = records["hash"].to_numpy(), records["side"].to_numpy()
        starts = run_starts(groups)
        lower, upper = _middles(records["count"].to_numpy(), starts)
        medians = _midpoints(whole(records["value"]), lower, upper)
        hit = (sides[lower] == _EXACT) & (sides[upper] == _EXACT)
        return pa.table({"group": groups[starts], "value": pc.if_else(hit, medians, None)})


def _brackets(sample: Batch, names: Sequence[str], by: Sequence[str]) -> dict[str, Brackets]:
    groups = sample.groups(by)
    return {name: Brackets.of(*observed(groups, sample[name])) for name in names}


def _records(groups: np.ndarray, values: pa.Array, counts: np.ndarray, side: int) -> pa.Table:
    sides = np.full(len(groups), side, np.int8)
    return pa.table({"hash": groups, "value": values, "side": sides, "count": counts})


def _middles(counts: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the sorted, counted values hold each group's two middle ranks."""
    ends = np.cumsum(counts)
    before, sizes = (ends - counts)[starts], np.add.reduceat(counts, starts)
    lower = np.searchsorted(ends, before + (sizes - 1) // 2, side="right")
    return lower, np.searchsorted(ends, before + sizes // 2, side="right")


def _midpoints(values: pa.Array, lower: np.ndarray, upper: np.ndarray) -> pa.Array:
    ticks = numbers.ticks(values)
    return numbers.from_ticks(numbers.midpoint(ticks[lower], ticks[upper]), values.type)
