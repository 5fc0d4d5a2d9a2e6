"""The Python interface. Each function does what the command of its name does."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from impute_dask.auditing import query
from impute_dask.auditing import restore as restoring
from impute_dask.auditing import verify as verifying
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.io.location import Place
from impute_dask.pipeline import run as pipeline
from impute_dask.pipeline.dry_run import plan
from impute_dask.pipeline.forget import erase as forgetting
from impute_dask.pipeline.forget.selection import Selector
from impute_dask.pipeline.job import Job, MethodSpec, RecipeLike, Reprocess
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.pipeline.run import run_job
from impute_dask.progress import ProgressCallback
from impute_dask.table.literals import as_list, as_literal

if TYPE_CHECKING:
    from impute_dask.evaluation.evaluate import Evaluation
    from impute_dask.profiling.profile import Profile

Candidates = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]


def run(
    input: Place,
    output: Place,
    *,
    method: str | None = None,
    recipe: RecipeLike | None = None,
    model: Place | None = None,
    target: str | None = None,
    seed: int | None = None,
    imputations: int | None = None,
    overwrite: bool = False,
    incremental: bool = False,
    accept: str | Sequence[str] = (),
    delta: bool | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
    stall_timeout: float = 300,
    **options: Any,
) -> Any:
    """Fill the gaps of a Parquet dataset, and write data, audit, model and manifest to `output`.

    Give a `method` with its options as keywords, or a `recipe` (a YAML file, a dictionary or a
    `Recipe`), or a saved `model`. Returns a `Result`; with `imputations` a sequence of them; with
    `dry_run` a `Plan`. Bad input raises `InputError`, and a failed check `CheckError`.
    """
    _refuse_all_but_places(input, output)
    choice = MethodSpec(method, options, recipe, model, target, seed, imputations)
    engine = EngineOptions(workers, memory_limit, scheduler, stall_timeout)
    job = Job(input, output, choice, engine, overwrite, incremental, as_list(accept), delta)
    return (plan if dry_run else run_job)(job, ProgressCallback())


def reprocess(
    input: Place,
    output: Place,
    start: str | None = None,
    end: str | None = None,
    *,
    refit: bool = False,
    fit_from: str | None = None,
    recipe: RecipeLike | None = None,
    model: Place | None = None,
    accept: str | Sequence[str] = (),
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
) -> Result:
    """Write the partitions from `start` to `end` again, under the output's model or a new one."""
    _refuse_all_but_places(input, output)
    choice = MethodSpec(recipe=recipe, model=model)
    engine = EngineOptions(workers, memory_limit, scheduler)
    wanted = Reprocess(as_literal(start), as_literal(end), refit, as_literal(fit_from))
    job = Job(input, output, choice, engine, accept=as_list(accept), reprocess=wanted)
    return pipeline.run(job, ProgressCallback())


def forget(
    output: Place,
    *,
    where: Mapping[str, Any] | str | Sequence[str] = (),
    partition: str | Sequence[str] = (),
    run: str | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
) -> forgetting.Forgotten:
    """Erase rows that have left the input from `output`, with whatever was made from them.

    `where` gives columns' values, such as `{"customer_id": [1042, 1043]}`.
    """
    selector = Selector(
        where if isinstance(where, Mapping) else as_list(where), as_list(partition), run
    )
    engine = EngineOptions(workers, memory_limit, scheduler)
    return forgetting.forget(output, selector, dry_run, engine, ProgressCallback())


def fit(
    input: Place,
    folder: Place,
    *,
    method: str | None = None,
    recipe: RecipeLike | None = None,
    target: str | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
    stall_timeout: float = 300,
    **options: Any,
) -> FitResult:
    """Fit a model and save it in `folder`, for `run(..., model=folder)`."""
    _refuse_all_but_places(input, folder)
    choice = MethodSpec(method, options, recipe, None, target, seed)
    engine = EngineOptions(workers, memory_limit, scheduler, stall_timeout)
    return pipeline.fit(Job(input, folder, choice, engine, overwrite), ProgressCallback())


def audit(
    output: Place,
    *,
    column: str | None = None,
    key: Any = None,
    file: str | None = None,
    row: int | None = None,
    action: str | None = None,
    method: str | None = None,
    limit: int | None = None,
) -> pa.Table:
    """The audit records that pass every filter.

    `key` is a value or a tuple of the recipe's key, or a dictionary of any columns' values.
    """
    if not isinstance(key, Mapping | tuple | list):
        key = () if key is None else (key,)
    return query.find_records(
        output, query.AuditQuery(column, key, file, row, action, method), limit
    )


def verify(
    output: Place,
    *,
    input: Place | None = None,
    with_input: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
) -> verifying.Verification:
    """Check that data, audit and manifest agree, and match the input. See `.ok` and `.problems`."""
    engine = EngineOptions(workers, scheduler=scheduler)
    return verifying.verify(output, input, with_input, engine, ProgressCallback())


def restore(
    output: Place, folder: Place, *, workers: int | None = None, scheduler: str | None = None
) -> restoring.Restored:
    """Write the input's values, order and schema to `folder`, from `output` alone."""
    return restoring.restore(
        output, folder, EngineOptions(workers, scheduler=scheduler), ProgressCallback()
    )


def profile(
    input: Any,
    *,
    target: str | None = None,
    recipe: RecipeLike | None = None,
    seed: int | None = None,
    html: Place | None = None,
    write_recipe: Place | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
) -> "Profile":
    """Find what is missing, where, and with what. See `.findings`, `.columns` and `.recipe`.

    `input` may be a data frame. `html` and `write_recipe` name files for the page and for the
    starter recipe.
    """
    from impute_dask.profiling import profile as profiling

    choice = MethodSpec(recipe=recipe, target=target, seed=seed)
    saving = profiling.Saving(html, write_recipe, overwrite)
    engine = EngineOptions(workers, memory_limit, scheduler)
    return profiling.profile(input, choice, saving, engine, ProgressCallback())


def evaluate(
    input: Any,
    methods: Candidates = (),
    *,
    method: Candidates = (),
    recipes: RecipeLike | Sequence[RecipeLike] = (),
    recipe: RecipeLike | Sequence[RecipeLike] = (),
    target: str | None = None,
    downstream: Literal["boost", "vote"] = "boost",
    hide: Literal["random", "patterns"] = "random",
    share: float = 0.1,
    rows: int = 20_000,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
) -> "Evaluation":
    """Hide observed cells of a sample, fill them with each method, and rank the methods.

    `input` may be a data frame. `method` and `recipe` are the command's names for the plurals.
    """
    from impute_dask.evaluation import evaluate as evaluation

    candidates = [*as_list(methods), *as_list(method)], [*as_list(recipes), *as_list(recipe)]
    trial = evaluation.EvaluationSettings(*candidates, target, hide, share, rows, downstream, seed)
    return evaluation.evaluate(
        input, trial, EngineOptions(workers, scheduler=scheduler), ProgressCallback()
    )


def _refuse_all_but_places(*places: Any) -> None:
    for place in places:
        if not isinstance(place, str | os.PathLike):
            raise InputError(
                f"Expected a path or a URL, and found a {type(place).__name__}. Name several files "
                "by a folder or a glob. For a data frame, use `impute` or `Imputer`."
            )
