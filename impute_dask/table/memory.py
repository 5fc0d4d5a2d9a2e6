"""A table in memory as a source, so that a frame runs the same code as a dataset."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import pyarrow as pa

from impute_dask.table.arrays import whole, working
from impute_dask.table.source import Origins, RawBatch
from impute_dask.threads import blocks

_BATCH_CELLS = 4_000_000


class MemoryBatch(RawBatch):
    def __init__(self, table: pa.Table, first: int, types: Mapping[str, pa.DataType]) -> None:
        self.table, self.first, self.rows, self.types = table, first, len(table), types
        self._columns: dict[str, pa.Array] = {}

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._columns:
            self._columns[name] = working(whole(self.table[name]))
        return self._columns[name]


class MemorySource:
    def __init__(self, table: pa.Table) -> None:
        self.table, self.rows, self.layout = table, len(table), self
        self.types = dict(zip(table.schema.names, table.schema.types, strict=True))
        self.keys: dict[str, pa.DataType] = {}

    @cached_property
    def tasks(self) -> list[list[slice]]:
        parts = blocks(self.rows, max(_BATCH_CELLS // max(len(self.types), 1), 1))
        return [[part] for part in parts] or [[]]

    @cached_property
    def origins(self) -> Origins:
        return Origins.of({"": 0})

    def batches(self, task: Sequence[slice]) -> Iterator[MemoryBatch]:
        return (MemoryBatch(self.table[part], part.start, self.types) for part in task)

    def partitions(self) -> list[tuple[dict[str, pa.Array], int]]:
        return []
