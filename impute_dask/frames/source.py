"""A frame as a source for the pipeline, whether it is in this process or partitioned by Dask.

Opens an input for commands that only read it.

Opens files or a frame alike, for `profile` and `evaluate`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as arrow_types

from impute_dask.engine import Engine, EngineOptions, open_engine
from impute_dask.frames import revision as in_memory
from impute_dask.frames.adapters import Back, adapter_of, as_frame, library_of
from impute_dask.frames.revision import revise
from impute_dask.io.dataset import Dataset, inspect_files
from impute_dask.io.listing import list_input
from impute_dask.io.location import Place, locate
from impute_dask.io.schemas import is_compatible, unify
from impute_dask.pipeline.fit.survey import survey
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.pipeline.memory import memory_need
from impute_dask.pipeline.model import BoundModel
from impute_dask.progress import ProgressCallback
from impute_dask.recipe.reading import ParsedRecipe
from impute_dask.recipe.validation import check
from impute_dask.table.source import MemoryBatch, MemorySource, RowIndex, Source

Types = Mapping[str, pa.DataType]


class Frame(ABC):
    source: Source

    def __init__(self, frame: Any, back: Back) -> None:
        self._frame, self._back = frame, back
        self.left: dict[str, str | None] = {}
        """Once it is filled: the columns that still have gaps, and why, if the model cannot say."""

    @abstractmethod
    def engine(self) -> AbstractContextManager[Engine]: ...

    @abstractmethod
    def filled(self, bound_model: BoundModel) -> Any:
        """A new frame of the same kind."""


def frame_source(given: Any, hints: Types | None = None, wanted: Collection[str] = ()) -> Frame:
    """`hints` gives a type to columns that have no value to tell theirs by."""
    frame, back = as_frame(given, {*wanted, *(hints or {})})
    return (DaskFrame if library_of(frame) == "dask" else LocalFrame)(frame, back, hints or {})


def _typed(table: pa.Table, hints: Types) -> pa.Table:
    for position, name in enumerate(table.column_names):
        if name in hints and table[name].null_count == len(table):
            table = table.set_column(position, name, pa.nulls(len(table), hints[name]))
    return table


class LocalFrame(Frame):
    def __init__(self, frame: Any, back: Back, hints: Types) -> None:
        super().__init__(frame, back)
        self._adapter = adapter_of(frame)
        table = self._adapter.to_arrow(frame)
        # pandas calls a column of nothing but NaN a float, whatever it was meant to hold.
        unfit = {
            f.name: hints[f.name]
            for f in table.schema
            if f.name in hints and not is_compatible(f.type, hints[f.name])
        }
        self.source = MemorySource(_typed(table, unfit))

    def engine(self) -> AbstractContextManager[Engine]:
        return open_engine(EngineOptions(), lambda *_: None)

    def filled(self, bound_model: BoundModel) -> Any:
        batches = (
            batch for task in self.source.tasks for batch in self.source.layout.batches(task)
        )
        revision = revise(batches, bound_model)
        self.left = revision.left | dict.fromkeys(
            self._adapter.passed_over(self._frame, self.source.layout.types),
            "it mixes Python types",
        )
        return self._back(self._adapter.revised(self._frame, revision))


@dataclass(frozen=True)
class _Partitions:
    types: Types
    keys: Types = field(default_factory=dict)

    def batches(self, task: Sequence[tuple[int, Any]]) -> Iterator[MemoryBatch]:
        for first, frame in task:
            if len(frame):
                table = _typed(adapter_of(frame).to_arrow(frame), self.types)
                yield MemoryBatch(
                    table.select(list(self.types)).cast(pa.schema(self.types)), first, self.types
                )


@dataclass(frozen=True)
class _DaskSource:
    layout: _Partitions
    tasks: list[list[tuple[int, Any]]]
    rows: int
    row_index: RowIndex

    def partitions(self) -> list[tuple[dict[str, pa.Array], int]]:
        return []


class DaskFrame(Frame):
    """Fitting computes the frame; filling is lazy, and no partition comes to the driver."""

    def __init__(self, frame: Any, back: Back, hints: Types) -> None:
        from impute_dask.engine.collection import CollectionEngine

        super().__init__(frame, back)
        self._engine, parts = CollectionEngine(), frame.to_delayed()
        found = self._engine.map(_describe, list(parts), "Reading")
        firsts = np.cumsum([0, *(rows for rows, _ in found)]).tolist()
        schema = unify(
            [schema for _, schema in found], [f"partition {i}" for i in range(len(parts))]
        )
        types = {
            f.name: hints.get(f.name, f.type) if arrow_types.is_null(f.type) else f.type
            for f in schema
        }
        tasks = [[pair] for pair in zip(firsts, parts, strict=False)]
        self._firsts, self._layout = firsts, _Partitions(types)
        self.source = _DaskSource(self._layout, tasks, firsts[-1], RowIndex.of({"": 0}))

    def engine(self) -> AbstractContextManager[Engine]:
        return nullcontext(self._engine)

    def filled(self, bound_model: BoundModel) -> Any:
        from impute_dask.engine.collection import map_partitions

        fill = partial(_fill_partition, self._layout, bound_model)
        filled = map_partitions(self._frame, fill, self._firsts[:-1])
        return self._back(filled.clear_divisions() if bound_model.changes_rows else filled)


def _describe(frame: Any) -> tuple[int, pa.Schema]:
    return len(frame), adapter_of(frame).to_arrow(frame).schema


def _fill_partition(layout: _Partitions, bound_model: BoundModel, frame: Any, first: int) -> Any:
    return adapter_of(frame).revised(frame, revise(layout.batches([(first, frame)]), bound_model))


@contextmanager
def open_files(
    source: Place,
    draft: ParsedRecipe,
    seed: int,
    options: EngineOptions,
    callback: ProgressCallback,
) -> Iterator[DatasetView]:
    """The surveyed input, under the recipe's sentinels and kinds."""
    recipe, errors = draft
    found = list_input(locate(source))
    with open_engine(options, callback.progress) as engine:
        dataset = Dataset.of(found, inspect_files(found, engine.map), aliases=recipe.aliases())
        check(recipe, dataset.layout.types, dataset.layout.keys, errors)
        errors.raise_any()
        engine.admit(*memory_need(dataset, recipe.model_copy(update={"steps": []})))
        yield survey(dataset, recipe, seed, engine, None)


def name_of(source: Any) -> str:
    return locate(source).url if isinstance(source, str | os.PathLike) else "the data frame"


@contextmanager
def open_input(
    source: Any, draft: ParsedRecipe, seed: int, options: EngineOptions, callback: ProgressCallback
) -> Iterator[DatasetView]:
    if isinstance(source, str | os.PathLike):
        with open_files(source, draft, seed, options, callback) as view:
            yield view
    else:
        held = frame_source(source, wanted=draft[0].mentioned())
        with held.engine() as engine:
            yield in_memory.surveyed(held.source, draft, seed, engine)
