"""Fits a recipe's steps in order, and binds a fitted model to a dataset."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.errors import InputError, quoted_list
from impute_dask.io.location import Location
from impute_dask.io.schemas import is_compatible
from impute_dask.methods.protocol import Method
from impute_dask.models.constraints.discovery import find_constraints
from impute_dask.pipeline.batch import BatchImputer, step_transforms
from impute_dask.pipeline.fit import kinds
from impute_dask.pipeline.fit.view import DatasetView, StatisticsCache
from impute_dask.pipeline.model import BoundModel, FittedStep, Model
from impute_dask.progress import ProgressCallback
from impute_dask.recipe.document import Origin, ValidationErrors
from impute_dask.recipe.validation import check, indicator_name
from impute_dask.stats.data import default_sample_rows
from impute_dask.stats.summary import Counts
from impute_dask.stats.transforms import source_names
from impute_dask.table import numbers
from impute_dask.table.arrays import codes
from impute_dask.table.batch import Basis, Column, Kind
from impute_dask.table.hashing import seed_of
from impute_dask.table.source import BatchReader, MemoryBatch, Source

_SHIFT_SAMPLE_CELLS = 500_000


def fit(view: DatasetView, callback: ProgressCallback, origin: Origin) -> BoundModel:
    """Fit each step on what the earlier ones leave. `view` comes from `survey`."""
    view = _with_found_constraints(view)
    for number, method in enumerate(view.bound_model.model.recipe.steps):
        name = f"Fit step {number + 1}: {method.name}"
        view = callback.stage(name, partial(_fit_step, view, number, origin))
    return view.bound_model


def _with_found_constraints(view: DatasetView) -> DatasetView:
    model = view.bound_model.model
    recipe = model.recipe
    steps = [step for step in recipe.steps if step.related_columns() != []]
    if not (recipe.infer and steps):
        return view
    safe = [name for name in model.summaries if name not in model.unsafe]
    filled = {name for step in steps for name in step.columns or safe} & model.summaries.keys()
    related = [n for n in model.summaries if kinds.may_be_related(model.columns[n], recipe)]
    names = [n for n in model.summaries if n in related or n in filled]
    sample = view.sample(default_sample_rows(len(model.summaries)), names)
    found = find_constraints(replace(view, label="Finding relations"), sample, related, filled)
    return replace(view, bound_model=replace(view.bound_model, model=replace(model, found=found)))


def _fit_step(view: DatasetView, number: int, origin: Origin) -> DatasetView:
    method = view.bound_model.model.recipe.steps[number]
    data = for_step(view, number, origin)
    transformed = _transformed(data, number)
    fitted_model = method.fit(transformed)
    indicated = []
    if method.indicator:
        summaries = data.summaries(data.targets)
        gaps_in = data.bound_model.model.gaps_in
        indicated = [n for n in data.targets if method.columns or gaps_in(n, summaries[n])]
    dropped = method.dropped_columns(fitted_model)
    errors = ValidationErrors(origin)
    existing = view.columns.keys() | view.bound_model.types.keys()
    if taken := quoted_list(name for name in map(indicator_name, indicated) if name in existing):
        errors.add(("steps", number, "indicator"), f"{taken} is taken. Rename that column.")
    if not view.columns.keys() - {*dropped, *view.source.layout.keys}:
        errors.add(("steps", number), "this would drop every column. Raise `max_missing`.")
    errors.raise_any()
    keys = method.context_columns(fitted_model)
    inputs = source_names(transformed.transforms, [*method.inputs(transformed), *keys])
    step = FittedStep(number, list(data.targets), inputs, indicated, dropped, fitted_model)
    if method.selects_rows:
        step = replace(step, shifts=_selection_shifts(data, step))
    return _advance(data, step)


def for_step(view: DatasetView, number: int, origin: Origin) -> DatasetView:
    """The view with the step's targets, predictors and seed."""
    model, errors = view.bound_model.model, ValidationErrors(origin)
    recipe, method = model.recipe, model.recipe.steps[number]
    for option, names in method.references().items():
        if gone := [name for name in names if name not in view.columns]:
            errors.add(("steps", number, option), f"{quoted_list(gone)} is not there at this step.")
    errors.raise_any()

    names = [name for name in view.columns if name in model.columns]
    if method.columns is not None:
        targets = [name for name in view.columns if name in method.columns]
    else:
        safe = [name for name in names if _is_default_target(model, method, name, number, errors)]
        in_files = (name for name in names if name not in view.source.layout.keys)
        removable = [name for name in in_files if recipe.rule(name).fill is not False]
        targets = method.default_targets(safe, removable, {*recipe.key, recipe.target})
    errors.raise_any()
    predictors = method.choose_predictors(
        [name for name in names if kinds.is_predictor(model.columns[name], recipe)],
        recipe.target if recipe.target in model.summaries else None,
    )
    identifiers = [
        n
        for n in names
        if kinds.may_be_entity(model.columns[n], recipe)
        if n in view.cache.sampled or view.cache.sample is None  # a step has changed the rows
    ]
    return _at_step(
        view, number, "Fitting", targets=targets, predictors=predictors, identifiers=identifiers
    )


def _transformed(view: DatasetView, number: int) -> DatasetView:
    transforms = step_transforms(view.bound_model, number)
    return view.transformed({name: t for name, t in transforms.items() if name in view.columns})


def _at_step(view: DatasetView, number: int, activity: str, **columns: Any) -> DatasetView:
    model = view.bound_model.model
    recipe, seed = model.recipe, seed_of(model.seed, number)
    label = f"{activity} {recipe.steps[number].name}"
    return replace(view, seed=seed, label=label, key=recipe.key, target=recipe.target, **columns)


def _is_default_target(
    model: Model, method: Method, name: str, number: int, errors: ValidationErrors
) -> bool:
    if name in model.unsafe:
        return False
    summary = model.summaries[name]
    if objection := method.objection(model.columns[name]):
        if summary.missing:
            remedy = "Change the value, or name the columns to fill with `columns`"
            errors.add(("steps", number), f"column {name!r}: {objection}. {remedy}.")
        return False
    return bool(summary.observed or model.recipe.rule(name).derive) or not method.needs_observed


def _advance(data: DatasetView, step: FittedStep) -> DatasetView:
    """The view after one more fitted step."""
    bound_model, method = data.bound_model, data.bound_model.model.recipe.steps[step.number]
    transformed = _transformed(data, step.number)
    prepared = method.prepare(step.fitted_model, transformed) if bound_model.applies(method) else {}
    contexts = {**bound_model.contexts, step.number: prepared}
    model = replace(bound_model.model, steps=[*bound_model.model.steps, step])
    columns = with_columns_of(data.columns, step)
    changed = [name for name in model.filled_by(step) if not bound_model.is_gapless(name)]
    cache = StatisticsCache() if method.changes_rows else data.cache.without(changed)
    return replace(
        data,
        bound_model=replace(bound_model, model=model, contexts=contexts),
        columns=columns,
        cache=cache,
    )


def with_columns_of(columns: Mapping[str, Column], step: FittedStep) -> dict[str, Column]:
    """The columns that the step leaves and adds."""
    added = map(indicator_name, step.indicated)
    kept = {name: column for name, column in columns.items() if name not in step.dropped}
    return kept | {name: Column(name, pa.bool_(), Kind.CATEGORY, Basis.INDICATOR) for name in added}


def view_of(
    source: Source,
    model: Model,
    engine: Engine,
    staging: Location | None,
    is_surveyed: bool = False,
    new_files: frozenset[str] | None = None,
) -> DatasetView:
    """A dataset as a fitted model sees it before its first step."""
    types = source.layout.types
    bound_model = BoundModel(
        replace(model, steps=[]), types, source.row_index, is_surveyed, {}, new_files
    )
    columns = {n: replace(c, type=types[n]) for n, c in model.columns.items() if n in types}
    return DatasetView(
        source, engine, bound_model, StatisticsCache(source.rows), staging, columns=columns
    )


def bind(view: DatasetView, model: Model) -> BoundModel:
    """Prepare a fitted model for the view's dataset. The view's own model has no steps."""
    for step in model.steps:
        targets = [name for name in step.targets if name in view.columns]
        view = _advance(_at_step(view, step.number, "Preparing", targets=targets), step)
    return view.bound_model


def needed_columns(model: Model) -> list[str]:
    """The columns without which the model would fill differently."""
    names = [
        *model.recipe.key,
        *model.recipe.rule_columns(),
        *(name for gaps in model.structural_gaps for name in gaps.by),
    ]
    for step, method in ((step, model.recipe.steps[step.number]) for step in model.steps):
        if method.applies_to_new_data():
            names += step.inputs + model.filled_by(step)
    for name, rule in model.recipe.columns.items():
        names += [*rule.where, *(b for b in (rule.min, rule.max) if b)] if name in names else []
    return [n for n in dict.fromkeys(names) if n in model.columns and n != model.recipe.target]


def misfits(model: Model, types: Mapping[str, pa.DataType]) -> list[str]:
    """The columns whose type the model cannot work with."""
    return [
        f"{name!r} is {types[name]} but was {model.columns[name].type}"
        for name in needed_columns(model)
        if name in types and not is_compatible(types[name], model.columns[name].type)
    ]


def check_model(model: Model, layout: BatchReader) -> None:
    if absent := [name for name in needed_columns(model) if name not in layout.types]:
        raise InputError(
            f"The input lacks {quoted_list(absent)}, which the model uses. Add the columns, "
            "empty if need be, or fit a model on this input."
        )
    if wrong := misfits(model, layout.types):
        raise InputError(
            f"The input's types differ from those the model was fitted on: {'; '.join(wrong)}. "
            "Cast the columns, or fit a model on this input."
        )
    if taken := [name for name in model.added_columns if name in layout.types]:
        raise InputError(
            f"The model adds {quoted_list(taken)}, which the input already has. Rename it."
        )
    errors = ValidationErrors(Origin("the model's recipe, for this input"))
    fitted = {name: column.type for name, column in model.columns.items()}
    check(model.recipe, fitted | dict(layout.types), layout.keys, errors)
    errors.raise_any()


@np.errstate(over="ignore", invalid="ignore")  # a shift that overflows is left out
def _selection_shifts(data: DatasetView, step: FittedStep) -> dict[str, dict[str, Any]]:
    """The selection bias of a step that drops rows, measured on a sample.

    For a number: its mean before and after, and their distance in standard deviations. For a
    category: the level whose share moved most, that share before and after, and their distance.
    """
    model = data.bound_model.model
    measured = [
        n
        for n, c in data.columns.items()
        if c.kind in (Kind.NUMBER, Kind.CATEGORY) and n in model.summaries
    ]
    tested = [name for rule in model.recipe.columns.values() for name in rule.where]
    names = list(dict.fromkeys([*measured, *step.targets, *step.inputs, *tested]))
    # The same rows are drawn each time, and only the columns that the survey left cost a pass.
    rows = max(_SHIFT_SAMPLE_CELLS // max(len(names), 1), 4_000)
    surveyed = [name for name in names if name in data.cache.sampled]
    sample: dict[str, pa.Array] = {}
    for part in filter(None, (surveyed, [name for name in names if name not in surveyed])):
        drawn = data.sample(rows, part)
        sample |= {name: drawn[name] for name in part}
    table = pa.table(sample)
    types = {name: data.columns[name].type for name in names}
    bound_model = BoundModel(
        replace(model, steps=[step]), types, data.bound_model.row_index, is_surveyed=True
    )
    after = BatchImputer(MemoryBatch(table, 0, types), bound_model).batch()

    shifts: dict[str, dict[str, Any]] = {}
    for name in measured:
        old, new = (cells.filter(numbers.is_finite(cells)) for cells in (sample[name], after[name]))
        if not len(new):
            continue
        if data.columns[name].is_numeric:
            old, new = numbers.floats(old), numbers.floats(new)
            shift = (new.mean() - old.mean()) / (old.std() or 1)
            shifts[name] = {"before": old.mean(), "after": new.mean(), "shift": shift}
        else:
            levels = Counts.of(old)
            before = levels.counts / len(old)
            now = np.bincount(codes(new, levels.values), minlength=len(before)) / len(new)
            at = int(np.abs(now - before).argmax())
            shifts[name] = {
                "level": str(levels.values[at]),
                "before": before[at],
                "after": now[at],
                "shift": now[at] - before[at],
            }
    return {name: shift for name, shift in shifts.items() if np.isfinite(shift["shift"])}
