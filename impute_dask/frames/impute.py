"""`impute`: fill a data frame."""

import logging
from collections.abc import Mapping
from typing import Any

from impute_dask.errors import quoted_list
from impute_dask.frames.source import Frame, check_recipe, frame_source
from impute_dask.io.location import Place, locate
from impute_dask.pipeline.check.data_quality import data_quality_warnings
from impute_dask.pipeline.fill.summary import left_alone
from impute_dask.pipeline.fit import steps
from impute_dask.pipeline.fit.survey import check_key, survey
from impute_dask.pipeline.job import MethodSpec, RecipeLike
from impute_dask.pipeline.model import BoundModel, Model, SavedModel
from impute_dask.progress import ProgressCallback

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
    spec = MethodSpec(method, options, recipe, model, target, seed, imputations)
    chains = [spec] if imputations is None else spec.chains()
    filled = [_fill(frame, chain, is_quiet=number > 0) for number, chain in enumerate(chains)]
    return filled[0] if imputations is None else filled


def fit(frame: Any, spec: MethodSpec) -> Model:
    return _fit(frame, spec)[1].model


def fit_and_fill(frame: Any, spec: MethodSpec) -> tuple[Model, Any]:
    wrapped, bound_model = _fit(frame, spec)
    return bound_model.model, wrapped.filled(bound_model)


def apply(model: Model, frame: Any) -> Any:
    wrapped, bound_model = _bind(model, frame)
    return wrapped.filled(bound_model)


def _fill(frame: Any, spec: MethodSpec, is_quiet: bool) -> Any:
    if spec.model is None:
        wrapped, bound_model = _fit(frame, spec)
    else:
        wrapped, bound_model = _bind(SavedModel.load(locate(spec.model)).model, frame)
    filled = wrapped.filled(bound_model)
    if not is_quiet:
        _warn(bound_model, wrapped.left)
    return filled


def _warn(bound_model: BoundModel, left: Mapping[str, str | None]) -> None:
    """A frame has no summary and no audit, so log its data-quality warnings and remaining gaps."""
    model, recipe = bound_model.model, bound_model.model.recipe
    if bound_model.is_surveyed and recipe.checks.doubts == "warn":
        for warning in data_quality_warnings(model):
            logger.warning("%s", warning)
    fills_all = any(step.fills and step.columns is None for step in recipe.steps)
    by_reason: dict[str | None, list[str]] = {}
    for name, reason in left.items():
        is_excluded = name == recipe.target or recipe.rule(name).fill is False
        if reason or (fills_all and not is_excluded):
            by_reason.setdefault(reason or left_alone(model, name), []).append(name)
    if by_reason:
        parts = (f"{quoted_list(names)} ({reason})" for reason, names in by_reason.items())
        logger.warning("Gaps are left in %s.", "; ".join(parts))


def _fit(frame: Any, spec: MethodSpec) -> tuple[Frame, BoundModel]:
    recipe, errors = parsed = spec.parse_recipe()
    wrapped = frame_source(frame, wanted=recipe.mentioned())
    with wrapped.engine() as engine:
        check_recipe(wrapped.source, parsed)
        view = survey(wrapped.source, recipe, spec.seed or 0, engine, None)
        if recipe.key:
            check_key(view, recipe.key)
        return wrapped, steps.fit(view, ProgressCallback(), errors.origin)


def _bind(model: Model, frame: Any) -> tuple[Frame, BoundModel]:
    wrapped = frame_source(frame, {name: column.type for name, column in model.columns.items()})
    with wrapped.engine() as engine:
        steps.check_model(model, wrapped.source.layout)
        return wrapped, steps.bind(steps.view_of(wrapped.source, model, engine, None), model)
