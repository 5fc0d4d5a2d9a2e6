"""Grouped aggregation as chunk, combine and finalize, with the mean, minimum and exact mode."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.stats.data import Data
from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import contiguous, decoded, factorize, find, run_starts, working_type
from impute_dask.table.batch import Batch, Column
from impute_dask.table.hashing import hash_rows, mix
from impute_dask.table.stored import stored

_EXACT_TOTAL = pa.decimal256(76, 0)


@stored("by-group", "groups values")
class ByGroup:
    groups: np.ndarray
    """Group hashes in ascending order. Without `by` there is one group, 0."""
    values: pa.Array

    @classmethod
    def of(cls, groups: np.ndarray, values: pa.Array) -> "ByGroup":
        order = np.argsort(groups)
        return cls(groups[order], values.take(order))

    def find(self, groups: np.ndarray) -> np.ndarray:
        """Each group's position in `values`, or -1."""
        return find(self.groups, groups)


class Statistic(ABC):
    """An aggregation in three steps. `per_group` does the reading and the grouping.

    Intermediate states are tables with a `hash` column; records of equal hash are combined.
    """

    name: ClassVar[str]

    @abstractmethod
    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array | None:
        """The whole column's value, if its summary already decides it."""

    @abstractmethod
    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        """The state of one batch's observed values."""

    @abstractmethod
    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        """Reduce one shuffle partition of the records to a table with `group` and `value`."""

    def finalize(self, combined: pa.Table) -> pa.Table:
        """One row for each group, from the results of `combine` for all partitions."""
        return combined

    def memory(self, rows: int) -> int:
        """The bytes that `combine` needs for one group of this many rows."""
        return 0

    def per_group(
        self, data: Data, columns: Sequence[str], by: Sequence[str]
    ) -> dict[str, ByGroup]:
        """Each column's value in each group that observed it."""
        results = {}
        for name, summary in data.summaries(columns).items():
            type_ = working_type(data.columns[name].type)
            if not summary.observed:
                results[name] = ByGroup(np.zeros(0, np.uint64), pa.array([], type_))
            elif not by and (value := self.from_summary(summary, type_)) is not None:
                results[name] = ByGroup(np.zeros(1, np.uint64), value)
        if rest := [data.columns[name] for name in columns if name not in results]:
            results |= self.compute(data, rest, by)
        return results

    def compute(self, data: Data, columns: list[Column], by: Sequence[str]) -> dict[str, ByGroup]:
        types = {column.name: working_type(column.type) for column in columns}

        def chunk(batch: Batch) -> dict[str, pa.Table]:
            groups = batch.groups(by)
            return {name: self.chunk(name, *observed(groups, batch[name])) for name in types}

        def combine(name: str, records: pa.Table) -> pa.Table:
            return self.combine(records, types[name])

        results = {}
        for name, combined in data.shuffle(chunk, combine, [*types, *by]).items():
            table = self.finalize(pa.concat_tables(combined))
            results[name] = ByGroup.of(table["group"].to_numpy(), contiguous(table["value"]))
        return results


def observed(groups: np.ndarray, values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The groups and values of the cells that are neither missing nor infinite."""
    usable = numbers.is_finite(values)
    if not usable.all():
        groups, values = groups[usable], values.filter(usable)
    return groups, decoded(values)


class Mean(Statistic):
    """Exact for integers, decimals and times, whose totals cannot overflow."""

    name = "mean"

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array:
        mean = summary.total / summary.observed
        value = float(mean) if types.is_floating(type_) else round(mean)
        return numbers.from_raw(np.array([value], object), type_)

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        distinct, counts, parts = _group_totals(groups, np.ones(len(groups), np.int64), values)
        if parts.dtype.kind != "f":
            parts = numbers.from_raw(parts, _EXACT_TOTAL)
        return pa.table({"hash": distinct, "count": counts, "part": parts})

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        groups, counts = records["hash"].to_numpy(), records["count"].to_numpy()
        distinct, counts, parts = _group_totals(groups, counts, contiguous(records["part"]))
        means = parts if parts.dtype.kind == "f" else numbers.divide(parts, counts)
        return pa.table({"group": distinct, "value": numbers.from_raw(means, type_)})


class Minimum(Statistic):
    name = "min"

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array:
        return summary.extremes(type_)[:1]

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        distinct, index = factorize(groups)
        raw = numbers.raw(values)
        lowest = raw[_any_member(index, len(distinct))]
        np.minimum.at(lowest, index, raw)
        return pa.table({"hash": distinct, "value": numbers.from_raw(lowest, values.type)})

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        lowest = self.chunk("", records["hash"].to_numpy(), contiguous(records["value"]))
        return lowest.rename_columns(["group", "value"])


class Mode(Statistic):
    """Records are partitioned by group and value, so no worker counts all of a column's values."""

    name = "mode"

    def from_summary(self, summary: Summary, type_: pa.DataType) -> pa.Array | None:
        if summary.levels is None:
            return None
        return summary.levels.values.take([int(summary.levels.counts.argmax())])

    def chunk(self, column: str, groups: np.ndarray, values: pa.Array) -> pa.Table:
        pairs = mix(groups) ^ hash_rows([values], len(values))
        counts = np.ones(len(values), np.int64)
        return _merge_counts(
            pa.table({"hash": pairs, "group": groups, "value": values, "count": counts})
        )

    def combine(self, records: pa.Table, type_: pa.DataType) -> pa.Table:
        return self.finalize(_merge_counts(records))

    def finalize(self, combined: pa.Table) -> pa.Table:
        distinct, index = factorize(combined["group"].to_numpy())
        counts, highest = combined["count"].to_numpy(), np.zeros(len(distinct), np.int64)
        np.maximum.at(highest, index, counts)
        tied = combined.filter(counts == highest[index])
        tied = tied.take(pc.sort_indices(tied, [("group", "ascending"), ("value", "ascending")]))
        return tied.take(run_starts(tied["group"].to_numpy()))


def _merge_counts(records: pa.Table) -> pa.Table:
    distinct, index = factorize(records["hash"].to_numpy())
    counts = _sum_by(index, records["count"].to_numpy(), len(distinct))
    merged = records.drop_columns("count").take(_any_member(index, len(distinct)))
    return merged.append_column("count", pa.array(counts))


def _group_totals(
    groups: np.ndarray, counts: np.ndarray, parts: pa.Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per group: its count, and its total of integers or its weighted mean of floats.

    A total of floats could overflow where their mean cannot.
    """
    distinct, index = factorize(groups)
    sizes = _sum_by(index, counts, len(distinct))
    values = numbers.summable(numbers.raw(parts), len(parts))
    if values.dtype.kind != "f":
        return distinct, sizes, _sum_by(index, values, len(distinct))
    scale = 2.0**64 if np.abs(values).max(initial=0) > 1e280 else 1.0
    return distinct, sizes, _sum_by(index, values / scale * counts, len(distinct)) / sizes * scale


def _sum_by(index: np.ndarray, values: np.ndarray, groups: int) -> np.ndarray:
    totals = np.zeros(groups, values.dtype)
    np.add.at(totals, index, values)
    return totals


def _any_member(index: np.ndarray, groups: int) -> np.ndarray:
    """The position of one member of each group."""
    members = np.empty(groups, np.int64)
    members[index] = np.arange(len(index))
    return members
