"""The rows that the candidates are tried on, and their recipes as they apply to such a sample."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.pipeline.fitting import kinds
from impute_dask.pipeline.fitting.view import View
from impute_dask.recipe import ColumnRule, Recipe
from impute_dask.table.arrays import plain
from impute_dask.table.batch import Batch
from impute_dask.table.column import Kind

MOST_CELLS = 100_000_000


def for_sample(recipe: Recipe, view: View) -> Recipe:
    """In a sample, partition keys are plain columns, and the kinds must stay those of the whole."""
    rules = dict(recipe.columns)
    for name in view.source.layout.keys:
        rules[name] = recipe.rule(name).model_copy(update={"fill": False})
    for name, column in view.columns.items():
        if column.kind in (Kind.CATEGORY, Kind.TEXT) and name in view.program.model.summaries:
            rules[name] = rules.get(name, ColumnRule()).model_copy(
                update={"kind": str(column.kind)}
            )
    # Draws would otherwise learn from the label, and carry it into the downstream model.
    steps = [
        step.model_copy(update={"predictors": predictors(view)})
        if getattr(step, "draw", False) and getattr(step, "predictors", ()) is None
        else step
        for step in recipe.steps
    ]
    return recipe.model_copy(update={"columns": rules, "steps": steps})


def predictors(view: View) -> list[str]:
    recipe = view.program.model.recipe
    return [name for name, column in view.columns.items() if kinds.is_predictor(column, recipe)]


def sample(view: View, recipes: Sequence[Recipe], rows: int) -> pa.Table:
    wanted = set(view.program.model.summaries).union(*(recipe.mentioned() for recipe in recipes))
    names = [name for name in view.columns if name in wanted]
    if min(rows, view.rows) * len(names) > MOST_CELLS:
        raise InputError(
            f"`evaluate` holds its sample in memory, and takes {MOST_CELLS:,} cells at most. "
            f"Lower --rows to {MOST_CELLS // len(names):,}."
        )
    if any(step.is_series for recipe in recipes for step in recipe.steps):
        # A series needs its rows next to each other, so these are the first ones.
        view = view.only(partial(_is_among_first, rows), [])
    batch = view.sample(rows, names)
    return pa.table({name: plain(batch[name]) for name in names})


def _is_among_first(rows: int, batch: Batch) -> np.ndarray:
    return batch.ordinals < rows
