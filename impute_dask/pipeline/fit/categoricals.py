"""The order of ordered categories: as a categorical stores it, or as the recipe declares it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import chain, pairwise
from typing import Any

import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError, quoted_list, suggest
from impute_dask.io.splits import DatasetLayout
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.recipe import Recipe
from impute_dask.stats.summary import Counts
from impute_dask.table.arrays import codes, working_type
from impute_dask.table.batch import Basis, Column, Kind
from impute_dask.table.literals import as_text, parse
from impute_dask.table.numbers import is_quantity
from impute_dask.table.source import BatchReader, MemoryBatch, RawBatch


def categoricals(layout: BatchReader) -> dict[str, bool]:
    """The columns that were written as categoricals, and whether each is ordered."""
    in_metadata = dict(layout.categoricals) if isinstance(layout, DatasetLayout) else {}
    return in_metadata | {n: t.ordered for n, t in layout.types.items() if types.is_dictionary(t)}


def with_stored_levels(view: DatasetView, ordered: Sequence[str]) -> dict[str, Column]:
    """The ordered categoricals with their levels, unless their files contradict each other."""
    layout, tasks = view.source.layout, view.source.tasks
    observed = {
        name: levels.values.to_pylist()
        for name in ordered
        if view.columns[name].kind == Kind.CATEGORY and view.columns[name].levels is None
        if (levels := view.cache.summaries[name].levels) is not None
    }

    def read(task: Any) -> list[tuple[str, list[Any]]]:
        batches = layout.batches(task)
        return [(n, part) for raw in batches for n in observed for part in _dictionaries(raw, n)]

    # A dictionary mostly has all levels, also those that its own rows lack.
    orders: dict[str, list[list[Any]]] = {name: [] for name in observed}
    for part in (tasks[:1], tasks[1:]):
        if any(not set(observed[n]) <= set(chain(*orders[n])) for n in observed):
            for name, dictionary in chain(*view.spread(read, part)):
                orders[name] += [dictionary] * (dictionary not in orders[name])
    columns = {}
    for name, dictionaries in orders.items():
        column, sorter = view.columns[name], TopologicalSorter[Any]()
        # Parquet keeps no dictionary of numbers, which then have their own order.
        for dictionary in dictionaries or [observed[name]] * is_quantity(working_type(column.type)):
            for level in dictionary:
                sorter.add(level)
            for lower, higher in pairwise(dictionary):
                sorter.add(higher, lower)
        with suppress(CycleError):
            if order := list(sorter.static_order()):
                columns[name] = replace(column, levels=pa.array(order, working_type(column.type)))
    return columns


def check_levels(view: DatasetView, recipe: Recipe) -> None:
    """Refuse values outside declared levels, and comparisons with a text that is no level."""
    ordinals: Mapping[str, pa.Array] = {
        name: column.levels for name, column in view.columns.items() if column.levels is not None
    }
    for name in (name for name in ordinals if view.columns[name].why == Basis.DECLARED):
        counts = view.cache.summaries[name].levels
        values = (counts or Counts.of(view.sample(10_000, [name])[name])).values
        if len(others := values.filter(codes(values, ordinals[name]) < 0)):
            raise InputError(
                f"Column {name!r} holds {quoted_list(as_text(others).to_pylist())}, which its "
                "`levels` lack. Add them there, or list them under `missing_values`."
            )
    for name, condition in (pair for where in recipe.wheres() for pair in where.items()):
        if name in ordinals and not is_quantity((levels := ordinals[name]).type):
            for text in condition.bounds().values():
                if codes(parse(text, levels.type), levels)[0] < 0:
                    hint = suggest(text, as_text(levels).to_pylist())
                    raise InputError(
                        f"`where` compares {name!r} with {text!r}, which is no level of it. {hint}"
                    )


def _dictionaries(raw: RawBatch, name: str) -> Iterator[list[Any]]:
    if isinstance(raw, MemoryBatch):
        arrays = raw.table[name].chunks
    else:
        arrays = [raw[name]] if types.is_dictionary(raw.types[name]) else []
    return (a.dictionary.drop_null().to_pylist() for a in arrays if types.is_dictionary(a.type))
