"""The first pass: each column's kind and summary, and the groups that never observe it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.pipeline.fitted.drift import Reference
from impute_dask.pipeline.fitted.model import Model
from impute_dask.pipeline.fitted.program import Program
from impute_dask.pipeline.fitting import kinds
from impute_dask.pipeline.fitting.scan import Scan
from impute_dask.pipeline.fitting.view import Known, View
from impute_dask.recipe import Recipe
from impute_dask.statistics import structural
from impute_dask.statistics.data import usual_sample
from impute_dask.statistics.structural import BlankGroups, Grouping, Large
from impute_dask.statistics.summary import FEW_LEVELS, Summary
from impute_dask.storage.location import Location
from impute_dask.table.arrays import factorize
from impute_dask.table.column import Column, Kind
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text
from impute_dask.table.source import Source

_REFERENCE_ROWS = 4_000
_HEAD_ROWS = 16_384


def survey(
    source: Source,
    recipe: Recipe,
    seed: int,
    engine: Engine,
    staging: Location | None,
    outages: Mapping[str, Sequence[BlankGroups]] | None = None,
) -> View:
    """A view of the input under a model that has no steps yet.

    `outages` are the columns whose outages were accepted, each with the blank groups that it had
    before. Its other blank groups are those outages, which go on being filled.
    """
    layout, partitions = source.layout, source.partitions()
    keys = list(dict.fromkeys(key for values, _ in partitions for key in values))
    columns = {n: kinds.by_type(n, type_, recipe, n in keys) for n, type_ in layout.types.items()}
    model = Model(recipe.document(), seed, columns, {}, {}, [], source.origins, [])
    program = Program(model, layout.types, source.origins, is_surveyed=True)
    view = View(source, engine, program, Known(source.rows), staging, "Profiling")

    # The first rows are enough to show that a column is text, which then need not be counted.
    doubtful = [n for n, c in columns.items() if kinds.may_be_text(c) or c.kind == Kind.IDENTIFIER]
    head = _first_batch(view, doubtful) if len(source.tasks) > 1 else {}
    columns |= {name: kinds.by_values(columns[name], s, False) for name, s in head.items()}
    named = {
        name for step in recipe.steps for names in step.references().values() for name in names
    }
    wanted = [
        name
        for name, column in columns.items()
        if column.kind != Kind.NESTED
        and (name in named or _is_used(column, recipe, head.get(name)))
    ]
    sample_rows = usual_sample(len(wanted))
    view.survey(wanted, sample_rows)
    summaries = dict(view.known.summaries)
    columns |= {name: kinds.by_values(columns[name], s, True) for name, s in summaries.items()}
    view.columns = columns

    unsafe = {n: why for n, c in columns.items() if (why := kinds.why_unsafe(c, recipe))}
    grouping = {n: s for n, s in summaries.items() if n != recipe.target and n not in keys}
    groupings = structural.level_groups(grouping)
    groupings |= _partition_groups(partitions, [key for key in keys if key != recipe.target])
    fillable = [name for name in summaries if name not in unsafe or name in named]
    blanks = structural.find_blank_groups(view, fillable, groupings, sample_rows, outages or {})
    model = replace(model, columns=columns, unsafe=unsafe, summaries=summaries, blank_groups=blanks)
    if staging:
        model = replace(model, references=_references(view, model, keys))
    view.program = replace(program, model=model)
    return view


def _references(view: View, model: Model, keys: Collection[str]) -> dict[str, Reference]:
    names = [name for name in model.summaries if name not in keys and name != model.recipe.target]
    sample = view.sample(_REFERENCE_ROWS, names)
    found = {n: Reference.of(model.columns[n], model.summaries[n], sample[n]) for n in names}
    return {name: reference for name, reference in found.items() if reference}


def _is_used(column: Column, recipe: Recipe, head: Summary | None) -> bool:
    """Whether a step may fill the column or learn from it, or it may divide rows into groups."""
    if recipe.rule(column.name).fill or kinds.is_predictor(column, recipe):
        return True
    if column.kind == Kind.IDENTIFIER:
        return head is None or (head.levels is not None and len(head.levels.counts) <= FEW_LEVELS)
    return column.kind in (Kind.NUMBER, Kind.CATEGORY)


def _first_batch(view: View, columns: Sequence[str]) -> dict[str, Summary]:
    scan = Scan(view.source.layout, view.program, (), columns, _HEAD_ROWS)

    def summarise(task: Any) -> dict[str, Summary]:
        batch = next(scan.joined(task))
        return {name: Summary.of(batch[name]) for name in columns}

    return view.spread(summarise, view.source.tasks[:1])[0] if columns else {}


def _partition_groups(
    partitions: Sequence[tuple[dict[str, pa.Array], int]], keys: Collection[str]
) -> dict[Grouping, Large]:
    """The large groups of each partition key, and of all the keys together."""
    if not keys:
        return {}
    values = {key: pa.concat_arrays([found[key] for found, _ in partitions]) for key in keys}
    texts = {key: as_text(array).to_pylist() for key, array in values.items()}
    sizes = np.array([rows for _, rows in partitions])
    groupings: dict[Grouping, Large] = {}
    for by in dict.fromkeys([*((key,) for key in keys), tuple(keys)]):
        groups, index = factorize(hash_rows([values[key] for key in by], len(sizes)))
        example, rows = np.zeros(len(groups), int), np.bincount(index, sizes).astype(int)
        example[index] = np.arange(len(index))
        groupings[by] = {
            int(groups[g]): (
                "/".join(f"{key}={texts[key][example[g]]}" for key in by),
                int(rows[g]),
            )
            for g in np.flatnonzero(rows >= structural.LEAST_ROWS)
        }
    return groupings
