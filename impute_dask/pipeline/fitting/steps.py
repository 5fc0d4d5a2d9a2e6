"""Fits a recipe's steps in order, and binds a fitted model to a dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.errors import InputError, listing
from impute_dask.methods.protocol import Method
from impute_dask.pipeline.fitted.model import FittedStep, Model
from impute_dask.pipeline.fitted.program import Program
from impute_dask.pipeline.fitting import kinds
from impute_dask.pipeline.fitting.shifts import shifts
from impute_dask.pipeline.fitting.view import Known, View
from impute_dask.pipeline.watcher import Watcher
from impute_dask.recipe.checking import check, indicator_name
from impute_dask.recipe.mistakes import Mistakes, Origin
from impute_dask.storage.location import Location
from impute_dask.storage.schemas import is_compatible
from impute_dask.table.column import Column, Kind
from impute_dask.table.hashing import seed_of
from impute_dask.table.source import Reader, Source


def fit(view: View, watcher: Watcher, origin: Origin) -> Program:
    """Fit each step on what the earlier ones leave. `view` comes from `survey`."""
    for number, method in enumerate(view.program.model.recipe.steps):
        name = f"Fit step {number + 1}: {method.name}"
        view = watcher.stage(name, lambda v=view, n=number: _fit_step(v, n, origin))  # type: ignore[misc]
    return view.program


def _fit_step(view: View, number: int, origin: Origin) -> View:
    method = view.program.model.recipe.steps[number]
    data = for_step(view, number, origin)
    learnt = method.fit(data)
    indicated = []
    if method.indicator:
        summaries = data.summaries(data.targets)
        indicated = [name for name in data.targets if method.columns or summaries[name].missing]
    dropped = method.dropped_columns(learnt)
    mistakes = Mistakes(origin)
    if taken := [
        n for n in map(indicator_name, indicated) if n in view.columns or n in view.program.types
    ]:
        mistakes.add(
            ("steps", number, "indicator"), f"{listing(taken)} is taken. Rename that column."
        )
    if not view.columns.keys() - {*dropped, *view.source.layout.keys}:
        mistakes.add(("steps", number), "this would drop every column. Raise `max_missing`.")
    mistakes.raise_any()
    inputs = list(dict.fromkeys(method.inputs(data)))
    step = FittedStep(number, list(data.targets), inputs, indicated, dropped, learnt)
    if method.changes_rows and not method.rebalances:
        step = replace(step, shifts=shifts(data, step))
    return _advance(data, step)


def for_step(view: View, number: int, origin: Origin) -> View:
    """The view with the step's targets, predictors and seed."""
    model, mistakes = view.program.model, Mistakes(origin)
    recipe, method = model.recipe, model.recipe.steps[number]
    references = method.references()
    for option, names in references.items():
        if gone := [name for name in names if name not in view.columns]:
            mistakes.add(("steps", number, option), f"{listing(gone)} is not there at this step.")
    mistakes.raise_any()

    own = [name for name in view.columns if name in model.columns]
    if method.columns is not None:
        targets = [name for name in view.columns if name in method.columns]
    elif method.fills:
        targets = [
            name for name in own if _is_default_target(model, method, name, number, mistakes)
        ]
    else:
        spared = {*recipe.key, recipe.target} if not method.changes_rows else set()
        spared |= set(view.source.layout.keys)
        targets = [
            name for name in own if name not in spared and recipe.rule(name).fill is not False
        ]
    mistakes.raise_any()
    predictors = [name for name in own if kinds.is_predictor(model.columns[name], recipe)]
    if getattr(method, "predictors", None) is not None:
        predictors = references["predictors"]
    # Draws that ignored the label would weaken its relation to the columns that they fill.
    is_draw = getattr(method, "draw", False) and getattr(method, "predictors", None) is None
    if is_draw and recipe.target in model.summaries:
        predictors = [*predictors, str(recipe.target)]
    if method.rebalances:
        targets = []
    return _at_step(view, number, "Fitting", targets=targets, predictors=predictors)


def _at_step(view: View, number: int, doing: str, **columns: Any) -> View:
    model = view.program.model
    recipe, seed = model.recipe, seed_of(model.seed, number)
    label = f"{doing} {recipe.steps[number].name}"
    return replace(view, seed=seed, label=label, key=recipe.key, target=recipe.target, **columns)


def _is_default_target(
    model: Model, method: Method, name: str, number: int, mistakes: Mistakes
) -> bool:
    if name in model.unsafe:
        return False
    summary = model.summaries[name]
    if objection := method.objection(model.columns[name]):
        if summary.missing:
            remedy = "Change the value, or name the columns to fill with `columns`"
            mistakes.add(("steps", number), f"column {name!r}: {objection}. {remedy}.")
        return False
    return bool(summary.observed) or not method.needs_observed


def _advance(data: View, step: FittedStep) -> View:
    """The view after one more fitted step."""
    program, method = data.program, data.program.model.recipe.steps[step.number]
    prepared = method.prepare(step.learnt, data) if program.applies(method) else {}
    contexts = {**program.contexts, step.number: prepared}
    model = replace(program.model, steps=[*program.model.steps, step])
    columns = with_columns_of(data.columns, step)
    changed = [name for name in step.targets if method.fills and not program.is_gapless(name)]
    known = Known() if method.changes_rows else data.known.without(changed)
    return replace(
        data, program=replace(program, model=model, contexts=contexts), columns=columns, known=known
    )


def with_columns_of(columns: Mapping[str, Column], step: FittedStep) -> dict[str, Column]:
    """The columns that the step leaves and adds."""
    added = map(indicator_name, step.indicated)
    kept = {name: column for name, column in columns.items() if name not in step.dropped}
    return kept | {name: Column(name, pa.bool_(), Kind.CATEGORY, "an indicator") for name in added}


def view_of(
    source: Source,
    model: Model,
    engine: Engine,
    staging: Location | None,
    is_surveyed: bool = False,
    new_files: frozenset[str] | None = None,
) -> View:
    """A dataset as a fitted model sees it before its first step."""
    types = source.layout.types
    program = Program(replace(model, steps=[]), types, source.origins, is_surveyed, {}, new_files)
    columns = {n: replace(c, type=types[n]) for n, c in model.columns.items() if n in types}
    return View(source, engine, program, Known(source.rows), staging, columns=columns)


def bind(view: View, model: Model) -> Program:
    """Prepare a fitted model for the view's dataset. The view's own model has no steps."""
    for step in model.steps:
        targets = [name for name in step.targets if name in view.columns]
        view = _advance(_at_step(view, step.number, "Preparing", targets=targets), step)
    return view.program


def needed_columns(model: Model) -> list[str]:
    """The columns without which the model would fill differently."""
    names = [*model.recipe.key, *(name for blank in model.blank_groups for name in blank.by)]
    for step, method in ((step, model.recipe.steps[step.number]) for step in model.steps):
        if method.applies_to_new_data():
            names += step.inputs + (step.targets if method.fills else [])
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


def check_model(model: Model, layout: Reader) -> None:
    if absent := [name for name in needed_columns(model) if name not in layout.types]:
        raise InputError(
            f"The input lacks {listing(absent)}, which the model uses. Add the columns, empty if "
            "need be, or fit a model on this input."
        )
    if wrong := misfits(model, layout.types):
        raise InputError(
            f"The input's types differ from those the model was fitted on: {'; '.join(wrong)}. "
            "Cast the columns, or fit a model on this input."
        )
    if taken := [name for name in model.added_columns if name in layout.types]:
        raise InputError(
            f"The model adds {listing(taken)}, which the input already has. Rename it."
        )
    mistakes = Mistakes(Origin("the model's recipe, for this input"))
    fitted = {name: column.type for name, column in model.columns.items()}
    check(model.recipe, fitted | dict(layout.types), layout.keys, mistakes)
    mistakes.raise_any()
