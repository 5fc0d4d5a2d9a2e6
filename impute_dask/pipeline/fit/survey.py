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
from impute_dask.pipeline.fit import kinds, unmatched
from impute_dask.pipeline.fit.categoricals import categoricals, check_levels, with_stored_levels
from impute_dask.pipeline.fit.view import DatasetView, Scan, StatisticsCache
from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.recipe import Recipe
from impute_dask.stats import sentinels, structural
from impute_dask.stats.data import default_sample_rows
from impute_dask.stats.structural import Grouping, LargeGroups, StructuralGaps
from impute_dask.stats.summary import FEW_LEVELS, Summary
from impute_dask.table.arrays import contiguous, decoded, factorize, working_type
from impute_dask.table.batch import Batch, Column, Kind
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text
from impute_dask.table.numbers import is_number
from impute_dask.table.source import Source

_REFERENCE_ROWS = 4_000
_HEAD_ROWS = 16_384
_MAX_LABEL_BYTES = 100
"""Longer text is not sampled in search of an entity."""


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
    is_ordered = categoricals(layout)
    columns = {
        name: kinds.by_type(name, type_, recipe, name in keys, name in is_ordered)
        for name, type_ in layout.types.items()
    }
    model = Model(recipe.document(), seed, columns, {}, {}, [], source.row_index, [])
    bound_model = BoundModel(model, layout.types, source.row_index, is_surveyed=True)
    view = DatasetView(
        source, engine, bound_model, StatisticsCache(source.rows), staging, "Profiling"
    )

    # The first rows are enough to show that a column is text, which then need not be counted.
    may_be_text = [
        n for n, c in columns.items() if kinds.may_be_text(c) or c.kind == Kind.IDENTIFIER
    ]
    head: dict[str, Summary] = {}
    prose: list[str] = []
    if len(source.tasks) > 1:
        for column, summary, cell_bytes in _first_batch(view, may_be_text):
            prose += [column.name] * (cell_bytes > _MAX_LABEL_BYTES)
            columns[column.name], head[column.name] = column, summary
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
        if seeks and n not in (*surveyed, *prose) and kinds.may_be_entity(c, recipe)
    ]
    view.survey([*surveyed, *labels], sample_rows)
    view.cache.summaries = {name: view.cache.summaries[name] for name in surveyed}
    view.columns = columns = columns | _by_values(view, columns, is_ordered, recipe.infer)
    columns |= with_stored_levels(view, [name for name in surveyed if is_ordered.get(name)])
    check_levels(view, recipe)
    misses = unmatched.find_unmatched(view)
    messages: dict[str, list[str]] = {}
    for name, message in unmatched.describe(view, misses):
        messages.setdefault(name, []).append(message)
    summaries = dict(view.cache.summaries)
    # A group that has a sentinel in a column does observe it.
    as_stored = replace(view, cache=replace(view.cache, summaries=dict(summaries)))
    if recipe.infer:
        summaries |= _ignore_sentinels(view, unmatched.matched_sentinels(view, misses), sample_rows)

    unsafe = {n: why for n, c in columns.items() if (why := kinds.why_unsafe(c, recipe))}
    grouping = {n: s for n, s in summaries.items() if n != recipe.target and n not in keys}
    groupings = structural.level_groups(grouping)
    groupings |= _partition_groups(partitions, [key for key in keys if key != recipe.target])
    fillable = [name for name in summaries if name not in unsafe or name in named]
    structural_gaps = structural.find_structural_gaps(
        as_stored, fillable, groupings, sample_rows, outages or {}
    )
    if recipe.infer:
        structural_gaps = _missing_events(view, fillable, recipe) + structural_gaps
        names = [name for name in fillable if not summaries[name].ignored]
        sampled = [gaps for gaps in structural_gaps if summaries.keys() >= set(gaps.by)]
        structural_gaps += [
            gaps
            for gaps in structural.find_marked_gaps(view, names, list(grouping), _sample(view))
            if not structural.is_explained(gaps, sampled, _sample(view))
            if any(gaps.by == old.by for old in (outages or {}).get(gaps.column, [gaps]))
        ]
    model = replace(
        view.bound_model.model,
        columns=columns,
        unsafe=unsafe,
        summaries=summaries,
        structural_gaps=structural_gaps,
        unmatched=messages,
    )
    if staging:
        model = replace(model, references=_references(view, model, keys))
    view.bound_model = replace(bound_model, model=model)
    return view


def _sample(view: DatasetView) -> Batch:
    assert view.cache.sample is not None
    return view.cache.sample


def _by_values(
    view: DatasetView, columns: Mapping[str, Column], is_ordered: Mapping[str, bool], infer: bool
) -> dict[str, Column]:
    """The surveyed columns, with the kinds that their values show."""
    summaries, sample = view.cache.summaries, _sample(view)
    found = {name: columns[name] for name in summaries}
    found |= {column.name: column for column in (kinds.by_digits(found, sample) if infer else ())}
    for name, summary in summaries.items():
        if not (infer and is_ordered.get(name) and summary.levels):
            found[name] = kinds.by_values(found[name], summary, sample[name], True, infer)
    return found


def _ignore_sentinels(
    view: DatasetView, declared: Collection[str], sample_rows: int
) -> dict[str, Summary]:
    """Hide near-certain sentinels from the view, and summarise their columns again.

    The view's own summaries then count them as missing, and the returned ones do not.
    """
    model, before, sample = view.bound_model.model, dict(view.cache.summaries), _sample(view)
    recipe = model.recipe
    exempt = {*declared, *recipe.key, recipe.target}
    exempt.update(name for name, texts in recipe.missing_values.items() if not texts)
    exempt.update(*(step.references().get("by", []) for step in recipe.steps))
    names = [
        name
        for name, column in view.columns.items()
        if name in before and name not in exempt and not column.is_partition
        if column.kind in (Kind.NUMBER, Kind.TIME) and is_number(working_type(column.type))
    ]
    found = {n: texts for n in names if (texts := sentinels.near_certain(before[n], sample[n]))}
    if not found:
        return {}
    known = set().union(*found.values())
    found = {n: t for n in names if (t := sentinels.near_certain(before[n], sample[n], known))}
    view.bound_model = replace(view.bound_model, model=replace(model, sentinels=found))
    view.survey(list(found), sample_rows)
    cells = {name: (_sample(view) if name in found else sample)[name] for name in before}
    view.cache.sample, view.cache.sampled = Batch.of(cells, sample.ordinals), frozenset(before)
    return {
        name: replace(s, missing=before[name].missing, ignored=s.missing - before[name].missing)
        for name, s in view.summaries(found).items()
    }


def _missing_events(
    view: DatasetView, fillable: Sequence[str], recipe: Recipe
) -> list[StructuralGaps]:
    columns = [view.columns[name] for name in view.cache.summaries]
    columns = [c for c in columns if not c.is_partition and c.kind != Kind.IDENTIFIER]
    unfit = {*recipe.named_fills(), recipe.target}
    times = [c.name for c in columns if kinds.is_time(c) and c.name not in unfit]
    others = [column.name for column in columns]
    return structural.find_missing_events(view, times, fillable, others, _sample(view))


def _references(view: DatasetView, model: Model, keys: Collection[str]) -> dict[str, Reference]:
    names = [name for name in model.summaries if name not in keys and name != model.recipe.target]
    sample = view.sample(_REFERENCE_ROWS, names)
    found = {n: Reference.of(model.columns[n], model.summaries[n], sample[n]) for n in names}
    return {name: reference for name, reference in found.items() if reference}


def _is_used(column: Column, recipe: Recipe, head: Summary | None) -> bool:
    """Whether a step may fill the column or learn from it, or it may divide rows into groups."""
    if recipe.rule(column.name).fill or kinds.is_predictor(column, recipe):
        return True
    if recipe.infer and recipe.rule(column.name).predictor is not False:
        has_gaps = head is not None and head.missing > 0
        if kinds.may_be_related(column, recipe) or (kinds.is_time(column) and has_gaps):
            return True
    if column.kind == Kind.IDENTIFIER:
        return head is None or (head.levels is not None and len(head.levels.counts) <= FEW_LEVELS)
    return column.kind in (Kind.NUMBER, Kind.CATEGORY)


def _first_batch(view: DatasetView, names: Sequence[str]) -> list[tuple[Column, Summary, float]]:
    scan, model = (
        Scan(view.source.layout, view.bound_model, (), names, _HEAD_ROWS),
        view.bound_model.model,
    )

    def summarise(task: Any) -> list[tuple[Column, Summary, float]]:
        batch, infer = next(scan.joined(task)), model.recipe.infer
        summaries = ((name, Summary.of(batch[name])) for name in names)
        sizes = {name: decoded(batch[name][:100]).nbytes / 100 for name in names}
        return [
            (kinds.by_values(model.columns[n], s, batch[n], False, infer), s, sizes[n])
            for n, s in summaries
        ]

    return view.spread(summarise, view.source.tasks[:1])[0] if names else []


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
