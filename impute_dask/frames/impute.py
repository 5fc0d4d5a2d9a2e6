"""`impute`: fill a data frame."""

import logging
from collections.abc import Mapping
from typing import Any

from impute_dask.errors import listing
from impute_dask.frames.held import Frame, hold
from impute_dask.pipeline import in_memory
from impute_dask.pipeline.checking.doubts import doubts
from impute_dask.pipeline.filling.accounts import left_alone
from impute_dask.pipeline.fitted.model import Model, SavedModel
from impute_dask.pipeline.fitted.program import Program
from impute_dask.pipeline.job import Choice, Place, RecipeLike
from impute_dask.storage.location import locate

logger = logging.getLogger(__name__)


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
    """Fill a pandas, Polars or Dask frame or series, an Arrow table or a NumPy array.

    Takes a `method` with its options, a `recipe` or a saved `model`, as `run` does. Returns a new
    object of the same kind, or with `imputations=M` a list of M that hold draws.
    """
    choice = Choice(method, options, recipe, model, target, seed, imputations)
    chains = [choice] if imputations is None else choice.chains()
    filled = [_fill(frame, chain, is_quiet=number > 0) for number, chain in enumerate(chains)]
    return filled[0] if imputations is None else filled


def _fill(frame: Any, choice: Choice, is_quiet: bool) -> Any:
    if choice.model is None:
        held, program = _fitted(frame, choice)
    else:
        held, program = _bound(SavedModel.load(locate(choice.model)).model, frame)
    filled = held.filled(program)
    if not is_quiet:
        _warn(program, held.left)
    return filled


def _warn(program: Program, left: Mapping[str, str | None]) -> None:
    """A frame has no summary and no audit, so the log tells what nobody asked for."""
    model, recipe = program.model, program.model.recipe
    for said in doubts(model) if program.is_surveyed and recipe.checks.doubts == "warn" else ():
        logger.warning("%s", said)
    is_sweeping = any(step.fills and step.columns is None for step in recipe.steps)
    by_reason: dict[str | None, list[str]] = {}
    for name, reason in left.items():
        is_meant = name == recipe.target or recipe.rule(name).fill is False
        if reason or (is_sweeping and not is_meant):
            by_reason.setdefault(reason or left_alone(model, name), []).append(name)
    if by_reason:
        parts = (f"{listing(names)} ({reason})" for reason, names in by_reason.items())
        logger.warning("Gaps are left in %s.", "; ".join(parts))


def _fitted(frame: Any, choice: Choice) -> tuple[Frame, Program]:
    draft = choice.draft()
    held = hold(frame, wanted=draft[0].mentioned())
    with held.engine() as engine:
        return held, in_memory.fit(held.source, draft, choice.seed or 0, engine)


def _bound(model: Model, frame: Any) -> tuple[Frame, Program]:
    held = hold(frame, {name: column.type for name, column in model.columns.items()})
    with held.engine() as engine:
        return held, in_memory.bind(held.source, model, engine)


def fit(frame: Any, choice: Choice) -> Model:
    return _fitted(frame, choice)[1].model


def fit_and_fill(frame: Any, choice: Choice) -> tuple[Model, Any]:
    held, program = _fitted(frame, choice)
    return program.model, held.filled(program)


def apply(model: Model, frame: Any) -> Any:
    held, program = _bound(model, frame)
    return held.filled(program)
