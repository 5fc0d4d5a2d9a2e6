"""The pipeline's stages on rows that are in memory: no file, no cluster, and no audit."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.pipeline.batch import LEFT_ALONE, BatchImputer
from impute_dask.pipeline.fit import steps
from impute_dask.pipeline.fit.survey import check_key, survey
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.progress import ProgressCallback
from impute_dask.recipe.reading import ParsedRecipe
from impute_dask.recipe.validation import check
from impute_dask.table.arrays import concat
from impute_dask.table.edits import Action
from impute_dask.table.source import RawBatch, Source


@dataclass
class Revision:
    """How to turn a frame into its result: pick rows, then put values, then change columns."""

    rows: np.ndarray | None = None
    """The rows of the result, by their position in the frame; None for all of them as they are."""
    added_rows: int = 0
    """How many of them, at the end, are new."""
    values: dict[str, tuple[np.ndarray, pa.Array]] = field(default_factory=dict)
    """For each column, positions in the result and what to put there."""
    dropped: list[str] = field(default_factory=list)
    added: dict[str, np.ndarray] = field(default_factory=dict)
    left: dict[str, str | None] = field(default_factory=dict)
    """The columns that keep gaps, with a reason if a step tried them."""


def surveyed(source: Source, draft: ParsedRecipe, seed: int, engine: Engine) -> DatasetView:
    recipe, errors = draft
    check(recipe, source.layout.types, source.layout.keys, errors)
    errors.raise_any()
    return survey(source, recipe, seed, engine, None)


def fit(source: Source, draft: ParsedRecipe, seed: int, engine: Engine) -> BoundModel:
    (recipe, errors), view = draft, surveyed(source, draft, seed, engine)
    if recipe.key:
        check_key(view, recipe.key)
    return steps.fit(view, ProgressCallback(), errors.origin)


def bind(source: Source, model: Model, engine: Engine) -> BoundModel:
    steps.check_model(model, source.layout)
    return steps.bind(steps.view_of(source, model, engine, None), model)


def revise(batches: Iterable[RawBatch], bound_model: BoundModel) -> Revision:
    """What the program does to some consecutive batches."""
    kept, parents, start, added_rows = list[np.ndarray](), list[np.ndarray](), 0, 0
    fills: dict[str, list[tuple[np.ndarray, pa.Array]]] = {}
    cells: dict[str, list[tuple[np.ndarray, pa.Array]]] = {}
    added: dict[str, list[np.ndarray]] = {
        n: [np.zeros(0, bool)] for n in bound_model.model.added_columns
    }
    left: dict[str, str | None] = {}
    for raw in batches:
        changes, tally = BatchImputer(raw, bound_model).finish()
        for (column, outcome, _, reason), count in tally.items():
            if count and column is not None and outcome in (Action.UNFILLED, LEFT_ALONE):
                left[column] = reason
        kept.append(
            start + (np.arange(raw.rows) if changes.keep is None else np.flatnonzero(changes.keep))
        )
        for name, parts in changes.fills().items():
            fills.setdefault(name, []).extend((start + part.rows, part.values) for part in parts)
        for part in (part for part in changes.records if part.action == Action.ADDED_ROW):
            parents.append(start + part.rows)
            for name, values in part.cells.items():
                cells.setdefault(name, []).append((added_rows + np.arange(len(values)), values))
            added_rows += len(part.rows)
        for name, flags in changes.added.items():
            added[name].append(flags.to_numpy(zero_copy_only=False))
        start += raw.rows

    revision = Revision(
        None, added_rows, _joined(fills), bound_model.model.dropped_columns, left=left
    )
    revision.added = {name: np.concatenate(parts) for name, parts in added.items()}
    if not added_rows and sum(map(len, kept)) == start:
        return revision
    revision.rows = rows = np.concatenate([*kept, *parents])
    revision.added = {name: flags[rows] for name, flags in revision.added.items()}
    for name, (positions, values) in revision.values.items():
        index = np.full(start, -1)
        index[positions] = np.arange(len(positions))
        at = np.flatnonzero(index[rows] >= 0)
        fills[name] = [(at, values.take(index[rows[at]]))]
    # A later value wins, so an added row's own cells replace the fills of its parent.
    for name, (positions, values) in _joined(cells).items():
        fills.setdefault(name, []).append((len(rows) - added_rows + positions, values))
    revision.values = _joined(fills)
    return revision


def _joined(
    parts: dict[str, list[tuple[np.ndarray, pa.Array]]],
) -> dict[str, tuple[np.ndarray, pa.Array]]:
    return {
        name: (np.concatenate([rows for rows, _ in own]), concat([values for _, values in own]))
        for name, own in parts.items()
    }
