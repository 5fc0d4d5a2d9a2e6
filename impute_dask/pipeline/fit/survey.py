"""The first pass: each column's kind and summary, its structural gaps, and the key's check."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.errors import InputError
from impute_dask.io.location import Location
from impute_dask.pipeline.drift import Reference
from impute_dask.pipeline.fit import kinds
from impute_dask.pipeline.fit.view import DatasetView, Scan, StatisticsCache
from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.recipe import Recipe
from impute_dask.stats import structural
from impute_dask.stats.data import default_sample_rows
from impute_dask.stats.structural import Grouping, LargeGroups, StructuralGaps
from impute_dask.stats.summary import FEW_LEVELS, Summary
from impute_dask.table.arrays import contiguous, decoded, factorize
from impute_dask.table.batch import Batch, Column, Kind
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
    outages: Mapping[str, Sequence[StructuralGaps]] | None = None,
) -> DatasetView:
    """A view of the input under a model that has no steps yet.

    `outages` are the columns whose outages were accepted, each with the structural gaps that it
    had before. Other groups that never observe it are those outages, which go on being filled.
    """
    layout, partitions = source.layout, source.partitions()
    keys = list(dict.fromkeys(key for values, _ in partitions for key in values))
    columns = {n: kinds.by_type(n, type_, recipe, n in keys) for n, type_ in layout.types.items()}
    model = Model(recipe.document(), seed, columns, {}, {}, [], source.row_index, [])
    bound_model = BoundModel(model, layout.types, source.row_index, is_surveyed=True)
    view = DatasetView(
        source, engine, bound_model, StatisticsCache(source.rows), staging, "Profiling"
    )

    # The first rows are enough to show that a column is text, which then need not be counted.
    may_be_text = [
        n for n, c in columns.items() if kinds.may_be_text(c) or c.kind == Kind.IDENTIFIER
    ]
    head = _first_batch(view, may_be_text) if len(source.tasks) > 1 else {}
    columns |= {name: kinds.by_values(columns[name], s, False) for name, s in head.items()}
    named = set(recipe.rule_columns())
    for step in recipe.steps:
        named.update(*step.references().values())
    surveyed = [
        name
        for name, column in columns.items()
        if column.kind != Kind.NESTED
        and (name in named or _is_used(column, recipe, head.get(name)))
    ]
    sample_rows = default_sample_rows(len(surveyed))
    # Those that may name entities are only sampled.
    seeks = any(step.may_use_context() for step in recipe.steps)
    labels = [
        n
        for n, c in columns.items()
        if seeks and n not in surveyed and kinds.may_be_entity(c, recipe)
    ]
    view.survey([*surveyed, *labels], sample_rows)
    view.cache.summaries = {name: view.cache.summaries[name] for name in surveyed}
    summaries = dict(view.cache.summaries)
    columns |= {name: kinds.by_values(columns[name], s, True) for name, s in summaries.items()}
    view.columns = columns

    unsafe = {n: why for n, c in columns.items() if (why := kinds.why_unsafe(c, recipe))}
    grouping = {n: s for n, s in summaries.items() if n != recipe.target and n not in keys}
    groupings = structural.level_groups(grouping)
    groupings |= _partition_groups(partitions, [key for key in keys if key != recipe.target])
    fillable = [name for name in summaries if name not in unsafe or name in named]
    structural_gaps = structural.find_structural_gaps(
        view, fillable, groupings, sample_rows, outages or {}
    )
    model = replace(
        model, columns=columns, unsafe=unsafe, summaries=summaries, structural_gaps=structural_gaps
    )
    if staging:
        model = replace(model, references=_references(view, model, keys))
    view.bound_model = replace(bound_model, model=model)
    return view


def _references(view: DatasetView, model: Model, keys: Collection[str]) -> dict[str, Reference]:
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


def _first_batch(view: DatasetView, columns: Sequence[str]) -> dict[str, Summary]:
    scan = Scan(view.source.layout, view.bound_model, (), columns, _HEAD_ROWS)

    def summarise(task: Any) -> dict[str, Summary]:
        batch = next(scan.joined(task))
        return {name: Summary.of(batch[name]) for name in columns}

    return view.spread(summarise, view.source.tasks[:1])[0] if columns else {}


def _partition_groups(
    partitions: Sequence[tuple[dict[str, pa.Array], int]], keys: Collection[str]
) -> dict[Grouping, LargeGroups]:
    """The large groups of each partition key, and of all the keys together."""
    if not keys:
        return {}
    values = {key: pa.concat_arrays([found[key] for found, _ in partitions]) for key in keys}
    texts = {key: as_text(array).to_pylist() for key, array in values.items()}
    sizes = np.array([rows for _, rows in partitions])
    groupings: dict[Grouping, LargeGroups] = {}
    for by in dict.fromkeys([*((key,) for key in keys), tuple(keys)]):
        groups, index = factorize(hash_rows([values[key] for key in by], len(sizes)))
        example, rows = np.zeros(len(groups), int), np.bincount(index, sizes).astype(int)
        example[index] = np.arange(len(index))
        groupings[by] = {
            int(groups[g]): (
                "/".join(f"{key}={texts[key][example[g]]}" for key in by),
                int(rows[g]),
            )
            for g in np.flatnonzero(rows >= structural.MIN_GROUP_ROWS)
        }
    return groupings


def check_key(view: DatasetView, key: Sequence[str]) -> None:
    def chunk(batch: Batch) -> dict[str, pa.Table]:
        columns = [batch.groups(key), batch.ordinals, *(decoded(batch[name]) for name in key)]
        return {"key": pa.table(columns, ["hash", "ordinal", *map(str, range(len(key)))])}

    def repeated(_: str, records: pa.Table) -> tuple[tuple[str, ...], int, int] | None:
        """Equal hashes only point to rows that might be equal; among billions, some are not."""
        _distinct, index = factorize(records["hash"].to_numpy())
        suspects = records.filter(np.bincount(index)[index] > 1).sort_by("hash")[:1000]
        texts = zip(
            *(as_text(contiguous(column)).to_pylist() for column in suspects.columns[2:]),
            strict=True,
        )
        seen: dict[tuple[str, ...], int] = {}
        for values, ordinal in zip(texts, suspects["ordinal"].to_pylist(), strict=True):
            if seen.setdefault(values, ordinal) != ordinal:
                return values, seen[values], ordinal
        return None

    for found in view.shuffle(chunk, repeated, key).get("key", []):
        if found:
            values, row_index = found[0], view.source.row_index
            files, rows = row_index.locate(np.array(found[1:]))
            places = [
                f"row {row} of {row_index.files[f]}" for f, row in zip(files, rows, strict=True)
            ]
            key_text = ", ".join(f"{name}={value}" for name, value in zip(key, values, strict=True))
            raise InputError(
                f"The key is not unique: {key_text} is in {' and in '.join(places)}. Add a "
                "column to `key` that tells them apart, or remove the repeated rows."
            )
