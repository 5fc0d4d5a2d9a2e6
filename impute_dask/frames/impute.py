"""`impute`: fill a data frame."""

from typing import Any

from impute_dask.frames.held import hold
from impute_dask.pipeline import in_memory
from impute_dask.pipeline.job import Choice, Place, RecipeLike
from impute_dask.pipeline.model import Model, SavedModel
from impute_dask.storage.location import locate


def impute(
    frame: Any,
    method: str | None = None,
    *,
    recipe: RecipeLike | None = None,
    model: Place | None = None,
    target: str | None = None,
    seed: int | None = None,
    imputations: int | None = None,
    **options: Any,
) -> Any:
    """Fill a pandas, Polars or Dask DataFrame or an Arrow table, and return a new one of its kind.

    Takes a `method` with its options, a `recipe` or a saved `model`, as `run` does. With
    `imputations=M`, returns a list of M frames of draws.
    """
    choice = Choice(method, options, recipe, model, target, seed, imputations)
    if imputations is None:
        return _fill(frame, choice)
    return [_fill(frame, chain) for chain in choice.chains()]


def _fill(frame: Any, choice: Choice) -> Any:
    if choice.model is not None:
        return apply(SavedModel.load(locate(choice.model)).model, frame)
    held = hold(frame)
    with held.engine() as engine:
        return held.filled(in_memory.fit(held.source, choice.draft(), choice.seed or 0, engine))


def fit(frame: Any, choice: Choice) -> Model:
    held = hold(frame)
    with held.engine() as engine:
        return in_memory.fit(held.source, choice.draft(), choice.seed or 0, engine).model


def apply(model: Model, frame: Any) -> Any:
    held = hold(frame, {name: column.type for name, column in model.columns.items()})
    with held.engine() as engine:
        return held.filled(in_memory.bind(held.source, model, engine))
