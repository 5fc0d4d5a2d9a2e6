"""`impute`: fill a data frame."""

import logging
from collections.abc import Mapping
from typing import Any

from impute_dask.errors import quoted_list
from impute_dask.frames import revision
from impute_dask.frames.source import Frame, frame_source
from impute_dask.io.location import Place, locate
from impute_dask.pipeline.check.data_quality import data_quality_warnings
from impute_dask.pipeline.fill.summary import left_alone
from impute_dask.pipeline.job import MethodSpec, RecipeLike
from impute_dask.pipeline.model import BoundModel, Model, SavedModel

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
    choice = MethodSpec(method, options, recipe, model, target, seed, imputations)
    chains = [choice] if imputations is None else choice.chains()
    filled = [_fill(frame, chain, is_quiet=number > 0) for number, chain in enumerate(chains)]
    return filled[0] if imputations is None else filled


def _fill(frame: Any, choice: MethodSpec, is_quiet: bool) -> Any:
    if choice.model is None:
        held, bound_model = _fitted(frame, choice)
    else:
        held, bound_model = _bound(SavedModel.load(locate(choice.model)).model, frame)
    filled = held.filled(bound_model)
    if not is_quiet:
        _warn(bound_model, held.left)
    return filled


def _warn(bound_model: BoundModel, left: Mapping[str, str | None]) -> None:
    """A frame has no summary and no audit, so the log tells what nobody asked for."""
    model, recipe = bound_model.model, bound_model.model.recipe
    for said in (
        data_quality_warnings(model)
        if bound_model.is_surveyed and recipe.checks.doubts == "warn"
        else ()
    ):
        logger.warning("%s", said)
    is_sweeping = any(step.fills and step.columns is None for step in recipe.steps)
    by_reason: dict[str | None, list[str]] = {}
    for name, reason in left.items():
        is_meant = name == recipe.target or recipe.rule(name).fill is False
        if reason or (is_sweeping and not is_meant):
            by_reason.setdefault(reason or left_alone(model, name), []).append(name)
    if by_reason:
        parts = (f"{quoted_list(names)} ({reason})" for reason, names in by_reason.items())
        logger.warning("Gaps are left in %s.", "; ".join(parts))


def _fitted(frame: Any, choice: MethodSpec) -> tuple[Frame, BoundModel]:
    draft = choice.draft()
    held = frame_source(frame, wanted=draft[0].mentioned())
    with held.engine() as engine:
        return held, revision.fit(held.source, draft, choice.seed or 0, engine)


def _bound(model: Model, frame: Any) -> tuple[Frame, BoundModel]:
    held = frame_source(frame, {name: column.type for name, column in model.columns.items()})
    with held.engine() as engine:
        return held, revision.bind(held.source, model, engine)


def fit(frame: Any, choice: MethodSpec) -> Model:
    return _fitted(frame, choice)[1].model


def fit_and_fill(frame: Any, choice: MethodSpec) -> tuple[Model, Any]:
    held, bound_model = _fitted(frame, choice)
    return bound_model.model, held.filled(bound_model)


def apply(model: Model, frame: Any) -> Any:
    held, bound_model = _bound(model, frame)
    return held.filled(bound_model)
