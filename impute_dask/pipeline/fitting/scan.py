"""The part of a view that runs on the workers: it turns a task into batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.pipeline.editing.cells import Cells
from impute_dask.pipeline.editing.sheet import Sheet
from impute_dask.pipeline.fitted.program import Program
from impute_dask.table.arrays import working_type
from impute_dask.table.batch import Batch
from impute_dask.table.source import RawBatch, Reader

_JOINED_ROWS = 100_000

Filter = tuple[Callable[[Batch], np.ndarray], Sequence[str]]


@dataclass(frozen=True)
class Scan:
    reader: Reader
    program: Program
    filters: Sequence[Filter]
    columns: Sequence[str]
    head: int | None = None
    """For a look at the first batch alone: how many rows are enough."""

    def keyed(self, task: Any) -> Iterator[tuple[int, Batch]]:
        for raw in self.reader.batches(task):
            raw = raw.head(self.head) if self.head else raw
            raw.load(self.columns)
            batch = Sheet(raw, self.program).batch()
            if self.filters:
                wanted = np.all([test(batch) for test, _ in self.filters], axis=0)
                batch = batch.take(np.flatnonzero(wanted), self.columns)
            yield raw.first, batch

    def joined(self, task: Any) -> Iterator[Batch]:
        """The batches of small files as one, since each call on a batch has a fixed cost."""
        waiting: list[Batch] = []
        is_empty = True
        for _, batch in self.keyed(task):
            waiting.append(Batch.of({name: batch[name] for name in self.columns}, batch.ordinals))
            del batch
            if len(task) == 1 or sum(map(len, waiting)) >= (self.head or _JOINED_ROWS):
                yield Batch.join(waiting, self.columns)
                waiting, is_empty = [], False
        if waiting or is_empty:
            yield Batch.join(waiting or [self._empty()], self.columns)

    def passing(self, task: Any) -> Iterator[Batch]:
        """Like `joined`, for a reader that asks for each column once, and keeps none."""
        if len(task) != 1 or self.program.steps or self.filters:
            yield from self.joined(task)
            return
        raw = None
        for raw in self.reader.batches(task):
            read = partial(self._as_read, raw.passing(self.columns))
            yield Batch(read, np.arange(raw.first, raw.first + raw.rows))
        if raw is None:
            yield self._empty()

    def _as_read(self, source: Callable[[str], RawBatch], name: str) -> pa.Array:
        return Cells(source(name), self.program).as_read(name)

    def _empty(self) -> Batch:
        types = (self.program.types.get(name, pa.bool_()) for name in self.columns)
        arrays = [pa.nulls(0, working_type(type_)) for type_ in types]
        return Batch.of(dict(zip(self.columns, arrays, strict=True)), np.zeros(0, np.int64))
