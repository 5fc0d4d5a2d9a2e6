"""One value for each group of rows: the result of every statistic, grouped or not."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from impute_dask.statistics.data import Data
from impute_dask.statistics.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import find, plain, whole, working_type
from impute_dask.table.batch import Batch
from impute_dask.table.column import Column
from impute_dask.table.stored import stored


@stored("by-group")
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
    """A statistic in three steps. `per_group` does the reading and the grouping for all of them.

    Its states are tables of records with a `hash` column; records of equal hash are combined.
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
        """Reduce a share of the records to a table with `group` and `value`."""

    def finalize(self, shares: pa.Table) -> pa.Table:
        """One row for each group, from what `combine` made of every share."""
        return shares

    def memory(self, rows: int) -> int:
        """The bytes that `combine` needs for one group of so many rows."""
        return 0

    def per_group(
        self, data: Data, columns: Sequence[str], by: Sequence[str]
    ) -> dict[str, ByGroup]:
        """Each column's value in each group that observed it."""
        known = {}
        for name, summary in data.summaries(columns).items():
            type_ = working_type(data.columns[name].type)
            if not summary.observed:
                known[name] = ByGroup(np.zeros(0, np.uint64), pa.array([], type_))
            elif not by and (value := self.from_summary(summary, type_)) is not None:
                known[name] = ByGroup(np.zeros(1, np.uint64), value)
        if rest := [data.columns[name] for name in columns if name not in known]:
            known |= self.compute(data, rest, by)
        return known

    def compute(self, data: Data, columns: list[Column], by: Sequence[str]) -> dict[str, ByGroup]:
        types = {column.name: working_type(column.type) for column in columns}

        def chunk(batch: Batch) -> dict[str, pa.Table]:
            groups = batch.groups(by)
            return {name: self.chunk(name, *observed(groups, batch[name])) for name in types}

        def combine(name: str, records: pa.Table) -> pa.Table:
            return self.combine(records, types[name])

        results = {}
        for name, shares in data.shuffle(chunk, combine, [*types, *by]).items():
            table = self.finalize(pa.concat_tables(shares))
            results[name] = ByGroup.of(table["group"].to_numpy(), whole(table["value"]))
        return results


def observed(groups: np.ndarray, values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The groups and values of the cells that are neither missing nor infinite."""
    usable = numbers.is_finite(values)
    if not usable.all():
        groups, values = groups[usable], values.filter(usable)
    return groups, plain(values)
