"""Data frames, local or partitioned by Dask, as sources for the pipeline."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as arrow_types

from impute_dask.engine import Engine, EngineOptions, open_engine
from impute_dask.frames.adapters import ConvertBack, adapter_of, as_frame, library_of
from impute_dask.frames.revision import revise
from impute_dask.io.dataset import Dataset, inspect_files
from impute_dask.io.listing import list_input
from impute_dask.io.location import locate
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

    def __init__(self, frame: Any, back: ConvertBack) -> None:
        self._frame, self._back = frame, back
        self.left: dict[str, str | None] = {}
        """Once it is filled: the columns that still have gaps, and why, if the model cannot say."""

    @abstractmethod
    def engine(self) -> AbstractContextManager[Engine]: ...

    @abstractmethod
    def filled(self, bound_model: BoundModel) -> Any:
        """A new frame of the same kind."""


def frame_source(given: Any, hints: Types | None = None, wanted: Collection[str] = ()) -> Frame:
    """`hints` gives the types of columns that hold nothing but nulls."""
    frame, back = as_frame(given, {*wanted, *(hints or {})})
    return (DaskFrame if library_of(frame) == "dask" else LocalFrame)(frame, back, hints or {})


def name_of(source: Any) -> str:
    return locate(source).url if isinstance(source, str | os.PathLike) else "the data frame"


@contextmanager
def open_input(
    source: Any, parsed: ParsedRecipe, seed: int, options: EngineOptions, callback: ProgressCallback
) -> Iterator[DatasetView]:
    """Survey files or a frame under the recipe's sentinels and kinds, without writing anything."""
    recipe = parsed[0]
    if not isinstance(source, str | os.PathLike):
        frame = frame_source(source, wanted=recipe.mentioned())
        with frame.engine() as engine:
            check_recipe(frame.source, parsed)
            yield survey(frame.source, recipe, seed, engine, None)
        return
    listing = list_input(locate(source))
    with open_engine(options, callback.progress) as engine:
        footers = inspect_files(listing, engine.map)
        dataset = Dataset.of(listing, footers, aliases=recipe.aliases(), wanted=recipe.mentioned())
        check_recipe(dataset, parsed)
        engine.admit(*memory_need(dataset, recipe.model_copy(update={"steps": []})))
        yield survey(dataset, recipe, seed, engine, None)


def check_recipe(source: Source, parsed: ParsedRecipe) -> None:
    """Raise the recipe's parsing errors together with those against the source's columns."""
    recipe, errors = parsed
    check(recipe, source.layout.types, source.layout.keys, errors)
    errors.raise_any()


def _cast_null_columns(table: pa.Table, hints: Types) -> pa.Table:
    for position, name in enumerate(table.column_names):
        if name in hints and table[name].null_count == len(table):
            table = table.set_column(position, name, pa.nulls(len(table), hints[name]))
    return table


class LocalFrame(Frame):
    def __init__(self, frame: Any, back: ConvertBack, hints: Types) -> None:
        super().__init__(frame, back)
        self._adapter = adapter_of(frame)
        table = self._adapter.to_arrow(frame)
        # pandas calls a column of nothing but NaN a float, whatever it was meant to hold.
        mistyped = {
            f.name: hints[f.name]
            for f in table.schema
            if f.name in hints and not is_compatible(f.type, hints[f.name])
        }
        self.source = MemorySource(_cast_null_columns(table, mistyped))

    def engine(self) -> AbstractContextManager[Engine]:
        return open_engine(EngineOptions(), lambda *_: None)

    def filled(self, bound_model: BoundModel) -> Any:
        batches = chain.from_iterable(map(self.source.layout.batches, self.source.tasks))
        revision = revise(batches, bound_model)
        mixed = self._adapter.unconverted(self._frame, self.source.layout.types)
        self.left = revision.left | dict.fromkeys(mixed, "it mixes Python types")
        return self._back(self._adapter.revised(self._frame, revision))


@dataclass(frozen=True)
class _Partitions:
    types: Types
    keys: Types = field(default_factory=dict)

    def batches(self, task: Sequence[tuple[int, Any]]) -> Iterator[MemoryBatch]:
        for first, frame in task:
            if len(frame):
                table = _cast_null_columns(adapter_of(frame).to_arrow(frame), self.types)
                table = table.select(list(self.types)).cast(pa.schema(self.types))
                yield MemoryBatch(table, first, self.types)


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

    def __init__(self, frame: Any, back: ConvertBack, hints: Types) -> None:
        from impute_dask.engine.collection import CollectionEngine

        super().__init__(frame, back)
        self._engine, parts = CollectionEngine(), frame.to_delayed()
        described = self._engine.map(_describe, list(parts), "Reading")
        offsets = np.cumsum([0, *(rows for rows, _ in described)]).tolist()
        names = [f"partition {i}" for i in range(len(parts))]
        schema = unify([schema for _, schema in described], names)
        types = {
            f.name: hints.get(f.name, f.type) if arrow_types.is_null(f.type) else f.type
            for f in schema
        }
        tasks = [[pair] for pair in zip(offsets, parts, strict=False)]
        self._offsets, self._layout = offsets, _Partitions(types)
        self.source = _DaskSource(self._layout, tasks, offsets[-1], RowIndex.of({"": 0}))

    def engine(self) -> AbstractContextManager[Engine]:
        return nullcontext(self._engine)

    def filled(self, bound_model: BoundModel) -> Any:
        from impute_dask.engine.collection import map_partitions

        fill = partial(_fill_partition, self._layout, bound_model)
        filled = map_partitions(self._frame, fill, self._offsets[:-1])
        return self._back(filled.clear_divisions() if bound_model.changes_rows else filled)


def _describe(frame: Any) -> tuple[int, pa.Schema]:
    return len(frame), adapter_of(frame).to_arrow(frame).schema


def _fill_partition(layout: _Partitions, bound_model: BoundModel, frame: Any, first: int) -> Any:
    return adapter_of(frame).revised(frame, revise(layout.batches([(first, frame)]), bound_model))
