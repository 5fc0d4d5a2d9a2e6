"""The rows on which methods are compared, and the cells that are hidden in them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.models.context.discovery import Request
from impute_dask.models.context.fit import propose
from impute_dask.models.context.model import masking_of
from impute_dask.models.context.panel import Panel, PanelIndex
from impute_dask.models.context.tiles import sample_panel
from impute_dask.models.masking import AtRandom, ByPatterns, LikeGaps
from impute_dask.pipeline.fit import kinds
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.recipe import Recipe
from impute_dask.table.arrays import contiguous, decoded
from impute_dask.table.batch import Batch

_MAX_CELLS = 100_000_000
_COMPLETE_SHARE = 0.25
"""Where some columns have gaps, the others lose this part of the share: real rows have them."""


def predictors_of(view: DatasetView) -> list[str]:
    recipe = view.bound_model.model.recipe
    return [name for name, column in view.columns.items() if kinds.is_predictor(column, recipe)]


def take_sample(
    view: DatasetView, recipes: Sequence[Recipe], rows: int
) -> tuple[pa.Table, PanelIndex | None]:
    """Whole entities or stretches if the rows have an order or an entity, and then that index."""
    model, predictors = view.bound_model.model, predictors_of(view)
    targets = [name for name in model.summaries if name not in model.unsafe]
    labels = [n for n, column in view.columns.items() if kinds.may_be_entity(column, model.recipe)]
    labels = [name for name in labels if name in view.cache.sampled] or labels
    data = replace(view, targets=targets, predictors=predictors, seed=abs(model.seed))
    proposed = propose(data, _request(recipes), [*predictors, *labels]) if view.rows else None

    wanted = {name for recipe in recipes for name in recipe.mentioned()} | model.summaries.keys()
    wanted.update(proposed[0].index.columns if proposed else ())
    names = [name for name in view.columns if name in wanted]
    if min(rows, view.rows) * len(names) > _MAX_CELLS:
        raise InputError(
            f"`evaluate` holds its sample in memory, and takes {_MAX_CELLS:,} cells at most. "
            f"Lower --rows to {_MAX_CELLS // len(names):,}."
        )
    index = proposed[0].index if proposed else None
    if proposed:
        batch = sample_panel(proposed[0].index, view, names, rows, proposed[2])
    elif any(recipe.series_steps() for recipe in recipes):
        # A series needs its rows next to each other, so these are the first ones.
        batch = view.only(lambda batch: batch.ordinals < rows, []).sample(rows, names)
        index = PanelIndex([], None, [], past_only=False)
    else:
        batch = view.sample(rows, names)
    return pa.table({name: decoded(batch[name]) for name in names}), index


def _request(recipes: Sequence[Recipe]) -> Request:
    """The first entity and time that a candidate names."""
    for step in (step for recipe in recipes for step in recipe.steps):
        named = step.references()
        entity = named.get("by") if step.is_series else named.get("entity")
        time = named.get("order_by") or named.get("time") or []
        if entity or time:
            return Request(entity or None, time[0] if len(time) == 1 else None, past_only=False)
    return Request(recipes[0].entity, recipes[0].time, past_only=False)


def hide_cells(
    table: pa.Table,
    index: PanelIndex | None,
    observed: np.ndarray,
    how: str,
    share: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the cells to score, and of all that are hidden."""
    if how != "gaps" or observed.all():
        masking = ByPatterns(share) if how == "patterns" else AtRandom(share, "F")
        return (mask := masking(observed, rng)), mask
    if index is None:
        return LikeGaps(share, complete_share=_COMPLETE_SHARE * share).draw(observed, rng)
    panel = Panel(index, Batch(lambda name: contiguous(table[name]), np.arange(len(table))))
    own, hidden = np.zeros((2, *observed.shape), bool)
    drawn = masking_of(panel, share, _COMPLETE_SHARE * share).draw(observed[:, panel.order], rng)
    own[:, panel.order], hidden[:, panel.order] = drawn
    return own, hidden
