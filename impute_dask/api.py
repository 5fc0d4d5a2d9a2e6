"""The Python interface. Each function does what the command of its name does."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from impute_dask.auditing import query
from impute_dask.auditing.restore import Restored
from impute_dask.auditing.restore import restore as restore_input
from impute_dask.auditing.verify import Verification
from impute_dask.auditing.verify import verify as verify_output
from impute_dask.engine import EngineOptions
from impute_dask.io.location import Place
from impute_dask.options import STALL_TIMEOUT
from impute_dask.pipeline import run as pipeline
from impute_dask.pipeline.dry_run import plan
from impute_dask.pipeline.forget import erase
from impute_dask.pipeline.forget.selection import Selector
from impute_dask.pipeline.job import Job, MethodSpec, RecipeLike
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.pipeline.run import run_job
from impute_dask.progress import ProgressCallback
from impute_dask.table.literals import as_list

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
    stall_timeout: float = STALL_TIMEOUT,
    **options: Any,
) -> Any:
    """Fill the gaps of a Parquet dataset, and write data, audit, model and manifest to `output`.

    Give a `method` with its options as keywords, or a `recipe` (a YAML file, a dictionary or a
    `Recipe`), or a saved `model`. Returns a `Result`; with `imputations` a sequence of them; with
    `dry_run` a `DryRun`. Bad input raises `InputError`, and a failed check `CheckError`.
    """
    job = Job.from_options(locals())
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
    return pipeline.run(Job.from_options(locals(), reprocess=True), ProgressCallback())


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
) -> erase.Forgotten:
    """Erase rows that have left the input from `output`, with whatever was made from them.

    `where` gives columns' values, such as `{"customer_id": [1042, 1043]}`.
    """
    where = where if isinstance(where, Mapping) else as_list(where)
    selector = Selector(where, as_list(partition), run)
    engine = EngineOptions(workers, memory_limit, scheduler)
    return erase.forget(output, selector, dry_run, engine, ProgressCallback())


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
    stall_timeout: float = STALL_TIMEOUT,
    **options: Any,
) -> FitResult:
    """Fit a model and save it in `folder`, for `run(..., model=folder)`."""
    return pipeline.fit(Job.from_options({**locals(), "output": folder}), ProgressCallback())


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
    filters = query.AuditQuery(column, key, file, row, action, method)
    return query.find_records(output, filters, limit)


def verify(
    output: Place,
    *,
    input: Place | None = None,
    with_input: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Verification:
    """Check that data, audit and manifest agree, and match the input. See `.ok` and `.problems`."""
    engine = EngineOptions(workers, scheduler=scheduler)
    return verify_output(output, input, with_input, engine, ProgressCallback())


def restore(
    output: Place, folder: Place, *, workers: int | None = None, scheduler: str | None = None
) -> Restored:
    """Write the input's values, order and schema to `folder`, from `output` alone."""
    engine = EngineOptions(workers, scheduler=scheduler)
    return restore_input(output, folder, engine, ProgressCallback())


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

    spec = MethodSpec(recipe=recipe, target=target, seed=seed)
    saving = profiling.Saving(html, write_recipe, overwrite)
    engine = EngineOptions(workers, memory_limit, scheduler)
    return profiling.profile(input, spec, saving, engine, ProgressCallback())


def evaluate(
    input: Any,
    methods: Candidates = (),
    *,
    method: Candidates = (),
    recipes: RecipeLike | Sequence[RecipeLike] = (),
    recipe: RecipeLike | Sequence[RecipeLike] = (),
    target: str | None = None,
    downstream: Literal["boost", "vote"] = "boost",
    hide: Literal["gaps", "random", "patterns"] = "gaps",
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
    settings = evaluation.EvaluationSettings(
        *candidates, target, hide, share, rows, downstream, seed
    )
    engine = EngineOptions(workers, scheduler=scheduler)
    return evaluation.evaluate(input, settings, engine, ProgressCallback())
