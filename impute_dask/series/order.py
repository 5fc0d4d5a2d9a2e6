"""Decides how a series is ordered: how its `order_by` columns are read, or by its files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.errors import InputError
from impute_dask.stats.data import Data, default_sample_rows
from impute_dask.stats.summary import Summary
from impute_dask.table import numbers, ordering
from impute_dask.table.arrays import decoded, working_type
from impute_dask.table.paths import unordered
from impute_dask.table.stored import stored

_DATES_AS_INTEGERS = range(1900_01, 2099_13), range(1900_01_01, 2099_12_32)


@stored("column-order", "column readings levels")
class ColumnOrder:
    """How to sort a column whose values do not sort as they are stored."""

    column: str
    readings: list[str]
    """The first is used. The others gave the same order on the data seen so far."""
    levels: pa.Array | None = None

    @classmethod
    def fit(cls, data: Data, name: str) -> "ColumnOrder | None":
        column = data.columns[name]
        type_, levels = working_type(column.type), column.levels
        if levels is not None:
            is_ascending = numbers.is_quantity(type_) and levels.equals(levels.sort())
            return None if is_ascending else cls(name, [], levels)
        if types.is_string(type_):
            return cls(name, []).narrowed(data)
        summary = data.summaries([name])[name] if types.is_integer(type_) else None
        if summary and summary.observed and _may_be_dates(summary):
            with suppress(ordering.ParseError):
                return cls(name, ordering.readings_of(_values(data, name), ["dates"]))
        return None

    @property
    def is_decided(self) -> bool:
        return self.levels is not None or len(self.readings) == 1

    @property
    def is_time(self) -> bool:
        return any(map(ordering.is_time, self.readings))

    def narrowed(self, data: Data) -> "ColumnOrder":
        """With the readings that fit these rows too. Refuses if they order them differently."""
        if self.is_decided:
            return self
        if not len(values := _values(data, self.column)):
            return self
        with self._refusing_unparsable():
            readings = ordering.readings_of(values, self.readings)
        if example := ordering.disagreement(values, readings):
            raise InputError(
                f"The order of {self.column!r} is ambiguous: {example}. Store it as dates or "
                "numbers, write dates as 2024-01-31, or give it `kind: ordinal` and its `levels` "
                "under `columns` in the recipe."
            )
        return replace(self, readings=readings)

    def keys(self, array: pa.Array) -> pa.Array:
        with self._refusing_unparsable():
            if self.levels is not None:
                return ordering.by_levels(array, self.levels)
            return ordering.read(array, self.readings[0] if self.readings else ordering.TEXT)

    @contextmanager
    def _refusing_unparsable(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(
                f"Cannot order by {self.column!r}: {error}. Correct it, list it under "
                "`missing_values`, or give the column `kind: ordinal` and all its `levels` under "
                "`columns` in the recipe."
            ) from error


def check_file_order(data: Data, columns: Sequence[str]) -> None:
    """Refuse if rows that agree in `columns` lie in files whose names do not tell their order."""
    index = data.row_index
    for reason, branches in unordered(index.files.to_pylist()):
        seen = np.zeros((0, 2), np.uint64)
        for part in data.parts():  # a series that spans two files mostly shows in the first few
            groups = part.map(lambda batch: np.unique(batch.groups(columns)), columns)
            files, _ = index.locate(np.array(list(groups), np.int64))
            pairs = [seen]
            for hashes, (folder, name) in zip(groups.values(), branches[files], strict=True):
                pairs.append(np.column_stack([hashes + folder, np.full(len(hashes), name)]))
            seen = np.unique(np.concatenate(pairs), axis=0)
            if (seen[1:, 0] == seen[:-1, 0]).any():
                raise InputError(
                    f"A series would follow the order of its files, but {reason}. Name the column "
                    "that orders the rows, as in --set order_by=time."
                )


def _may_be_dates(summary: Summary) -> bool:
    return any(summary.low in span and summary.high in span for span in _DATES_AS_INTEGERS)


def _values(data: Data, name: str) -> pa.Array:
    """The column's distinct values, or those of a sample if they are many."""
    if (levels := data.summaries([name])[name].levels) is not None:
        return levels.values
    return pc.unique(decoded(data.sample(default_sample_rows(1), [name])[name])).drop_null()
