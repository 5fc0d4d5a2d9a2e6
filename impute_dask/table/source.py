"""The interface to stored rows, and its implementation for a table in memory.

Through it, a data frame runs the same code as a dataset of files.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from impute_dask.table.arrays import contiguous, set_null, working, working_type
from impute_dask.table.hashing import hash_rows, mix
from impute_dask.table.numbers import raw
from impute_dask.table.stored import stored
from impute_dask.threads import blocks

_BATCH_CELLS = 4_000_000


class RawBatch(ABC):
    """Rows in their working types, with NaN and sentinels still in place. Columns load lazily."""

    first: int
    """The ordinal of the first row."""
    rows: int
    types: Mapping[str, pa.DataType]
    path = ""
    """The rows' file, if they have one."""

    @abstractmethod
    def __getitem__(self, name: str) -> pa.Array: ...

    def load(self, names: Iterable[str]) -> None:
        """Read several columns at once, which is faster than one by one."""
        return

    def read_once(self, names: Iterable[str]) -> Callable[[str], "RawBatch"]:
        """For columns that are read once each: a batch to read one from, without caching it."""
        self.load(names)
        return lambda _: self

    def head(self, rows: int) -> "RawBatch":
        """At least the first `rows` rows, if possible without decoding the rest."""
        return self

    def row_hashes(self) -> np.ndarray:
        """An identifier for each row. Positions alone would repeat from one frame to the next."""
        positions = np.arange(self.first, self.first + self.rows, dtype=np.uint64)
        return mix(positions) ^ self.content_hashes(self.types)

    def content_hashes(self, names: Iterable[str]) -> np.ndarray:
        """A hash of each row's flat cells. NaN counts as null, as pandas has only one of them."""
        flat = (n for n in sorted(self.types.keys() & set(names)) if _is_hashable(self.types[n]))
        return hash_rows([_without_nan(self[name]) for name in flat], self.rows)

    def is_absent(self, name: str) -> bool:
        """Whether the rows' file lacks the column altogether."""
        return False

    def is_one_group(self, columns: Iterable[str]) -> bool:
        """Whether these columns are known to be constant, as a file's partition keys are."""
        return False

    def null_count(self, name: str) -> int | None:
        """None if it is unknown without reading the column."""
        return self[name].null_count


def _without_nan(array: pa.Array) -> pa.Array:
    return set_null(array, np.isnan(raw(array))) if pa.types.is_floating(array.type) else array


def _is_hashable(type_: pa.DataType) -> bool:
    return not (pa.types.is_nested(type_ := working_type(type_)) or pa.types.is_interval(type_))


class BatchReader(Protocol):
    """The part of a source that is sent to the workers."""

    @property
    def types(self) -> Mapping[str, pa.DataType]: ...

    @property
    def keys(self) -> Mapping[str, pa.DataType]:
        """The partition keys, which are stored only in the files' paths."""

    def batches(self, task: Any) -> Iterator[RawBatch]: ...


class Source(Protocol):
    @property
    def layout(self) -> BatchReader: ...

    @property
    def tasks(self) -> Sequence[Any]: ...

    @property
    def rows(self) -> int: ...

    @property
    def row_index(self) -> "RowIndex": ...

    def partitions(self) -> list[tuple[dict[str, pa.Array], int]]: ...


@stored("origins", "files firsts")
class RowIndex:
    """Maps row ordinals to files and positions within them."""

    files: pa.Array
    first_ordinals: np.ndarray

    @classmethod
    def of(cls, firsts: Mapping[str, int]) -> "RowIndex":
        return cls(pa.array(list(firsts), pa.string()), np.array(list(firsts.values()), np.int64))

    def locate(self, ordinals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = ordinals.min(initial=2**62), ordinals.max(initial=0)
        low, high = np.searchsorted(self.first_ordinals, ends, side="right") - 1
        # Donors mostly come from one or two files, so narrowing the search first is faster.
        index = low + self.first_ordinals[low + 1 : high + 1].searchsorted(ordinals, side="right")
        return index.astype(np.int32), ordinals - self.first_ordinals.take(index)


class MemoryBatch(RawBatch):
    def __init__(self, table: pa.Table, first: int, types: Mapping[str, pa.DataType]) -> None:
        self.table, self.first, self.rows, self.types = table, first, len(table), types
        self._columns: dict[str, pa.Array] = {}

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._columns:
            self._columns[name] = working(contiguous(self.table[name]))
        return self._columns[name]


class MemorySource:
    def __init__(self, table: pa.Table) -> None:
        self.table, self.rows, self.layout = table, len(table), self
        self.types = dict(zip(table.schema.names, table.schema.types, strict=True))
        self.keys: dict[str, pa.DataType] = {}
        self.row_index = RowIndex.of({"": 0})

    @cached_property
    def tasks(self) -> list[list[slice]]:
        parts = blocks(self.rows, max(_BATCH_CELLS // max(len(self.types), 1), 1))
        return [[part] for part in parts] or [[]]

    def batches(self, task: Sequence[slice]) -> Iterator[MemoryBatch]:
        return (MemoryBatch(self.table[part], part.start, self.types) for part in task)

    def partitions(self) -> list[tuple[dict[str, pa.Array], int]]:
        return []
