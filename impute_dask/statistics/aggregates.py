"""The mean, the minimum and the exact mode."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.statistics.groups import Statistic
from impute_dask.statistics.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import factorize, run_starts, whole
from impute_dask.table.hashing import hash_rows, mix

_EXACT_TOTAL = pa.decimal256(76, 0)


class Mean(Statistic):
    """Exact for integers, decimals and times, whose totals cannot overflow."""

    name = "mean"

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array:
        mean = summary.total / summary.observed
        value = float(mean) if types.is_floating(type_) else round(mean)
        return numbers.from_ticks(np.array([value], object), type_)

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        distinct, counts, parts = _weigh(groups, np.ones(len(groups), np.int64), values)
        if parts.dtype.kind != "f":
            parts = numbers.from_ticks(parts, _EXACT_TOTAL)
        return pa.table({"hash": distinct, "count": counts, "part": parts})

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        columns = records["hash"].to_numpy(), records["count"].to_numpy(), whole(records["part"])
        distinct, counts, parts = _weigh(*columns)
        means = parts if parts.dtype.kind == "f" else numbers.divide(parts, counts)
        return pa.table({"group": distinct, "value": numbers.from_ticks(means, type_)})


def _weigh(
    groups: np.ndarray, counts: np.ndarray, parts: pa.Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per group: its count, and its total of whole numbers or its mean of floats.

    A total of floats could overflow where their mean cannot.
    """
    distinct, index = factorize(groups)
    sizes = _add(index, counts, len(distinct))
    values = numbers.summable(numbers.ticks(parts), len(parts))
    if values.dtype.kind != "f":
        return distinct, sizes, _add(index, values, len(distinct))
    scale = 2.0**64 if np.abs(values).max(initial=0) > 1e280 else 1.0
    return distinct, sizes, _add(index, values / scale * counts, len(distinct)) / sizes * scale


def _add(index: np.ndarray, values: np.ndarray, groups: int) -> np.ndarray:
    totals = np.zeros(groups, values.dtype)
    np.add.at(totals, index, values)
    return totals


def _member(index: np.ndarray, groups: int) -> np.ndarray:
    """The position of one member of each group."""
    members = np.empty(groups, np.int64)
    members[index] = np.arange(len(index))
    return members


class Minimum(Statistic):
    name = "min"

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array:
        return summary.extremes(type_)[:1]

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        distinct, index = factorize(groups)
        ticks = numbers.ticks(values)
        lowest = ticks[_member(index, len(distinct))]
        np.minimum.at(lowest, index, ticks)
        return pa.table({"hash": distinct, "value": numbers.from_ticks(lowest, values.type)})

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        lowest = self.chunk("", records["hash"].to_numpy(), whole(records["value"]))
        return lowest.rename_columns(["group", "value"])


class Mode(Statistic):
    """Records are shared out by group and value, so no worker counts all of a column's values."""

    name = "mode"

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array | None:
        if summary.levels is None:
            return None
        return summary.levels.values.take([int(summary.levels.counts.argmax())])

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        pairs = mix(groups) ^ hash_rows([values], len(values))
        counts = np.ones(len(values), np.int64)
        return _count(pa.table({"hash": pairs, "group": groups, "value": values, "count": counts}))

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        return self.finalize(_count(records))

    def finalize(self, shares: pa.Table) -> pa.Table:
        distinct, index = factorize(shares["group"].to_numpy())
        counts, highest = shares["count"].to_numpy(), np.zeros(len(distinct), np.int64)
        np.maximum.at(highest, index, counts)
        tied = shares.filter(counts == highest[index])
        tied = tied.take(pc.sort_indices(tied, [("group", "ascending"), ("value", "ascending")]))
        return tied.take(run_starts(tied["group"].to_numpy()))


def _count(records: pa.Table) -> pa.Table:
    distinct, index = factorize(records["hash"].to_numpy())
    counts = _add(index, records["count"].to_numpy(), len(distinct))
    merged = records.drop_columns("count").take(_member(index, len(distinct)))
    return merged.append_column("count", pa.array(counts))
