"""The commands that fit and fill."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from impute_dask.cli import options as o
from impute_dask.errors import CheckError

if TYPE_CHECKING:
    from impute_dask.pipeline.job import Job
    from impute_dask.pipeline.result import Imputations, Result


def run(
    input: o.Input,
    output: Annotated[str, Argument(metavar="OUTPUT", help="A new folder, or an earlier output.")],
    method: o.Method = None,
    settings: o.Settings = None,
    recipe: o.Recipe = None,
    model: o.Model = None,
    target: o.Target = None,
    seed: o.Seed = None,
    imputations: Annotated[
        int | None, Option(metavar="M", help="Draw M tables, in OUTPUT/imputation-1 and so on.")
    ] = None,
    incremental: Annotated[
        bool, Option("--incremental", help="Keep the model, and fill only what is new or changed.")
    ] = False,
    accept: o.Accept = None,
    delta: Annotated[
        bool | None,
        Option(help="Also keep OUTPUT/delta, a Delta table. Default: if INPUT is one."),
    ] = None,
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
    json: o.Json = False,
    workers: o.Workers = None,
    memory_limit: o.MemoryLimit = None,
    scheduler: o.Scheduler = None,
    stall_timeout: o.StallTimeout = 300,
    prefect: o.Prefect = False,
) -> None:
    """Fit, fill and audit: write OUTPUT/data, audit, model and manifest.json."""
    from impute_dask.engine import EngineOptions
    from impute_dask.pipeline.job import Job, MethodSpec

    choice = MethodSpec(method, settings or (), recipe, model, target, seed, imputations)
    engine = EngineOptions(workers, memory_limit, scheduler, stall_timeout)
    job = Job(input, output, choice, engine, overwrite, incremental, accept or (), delta)
    _perform(job, dry_run, prefect, json)


def reprocess(
    input: o.Input,
    output: o.Output,
    start: Annotated[
        str | None, Option("--from", metavar="PARTITION", help="The first, such as day=2026-03-01.")
    ] = None,
    end: Annotated[str | None, Option("--to", metavar="PARTITION", help="The last.")] = None,
    refit: Annotated[bool, Option("--refit", help="Fit a new model first.")] = False,
    fit_from: Annotated[
        str | None,
        Option(metavar="PARTITION", help="Fit it on this partition and later ones only."),
    ] = None,
    method: o.Method = None,
    settings: o.Settings = None,
    recipe: o.Recipe = None,
    model: o.Model = None,
    accept: o.Accept = None,
    dry_run: o.DryRun = False,
    json: o.Json = False,
    workers: o.Workers = None,
    memory_limit: o.MemoryLimit = None,
    scheduler: o.Scheduler = None,
    stall_timeout: o.StallTimeout = 300,
    prefect: o.Prefect = False,
) -> None:
    """Write a range of partitions, or all, again. Other partitions stay as they are."""
    from impute_dask.engine import EngineOptions
    from impute_dask.pipeline.job import Job, MethodSpec, Reprocess

    choice = MethodSpec(method, settings or (), recipe, model)
    wanted = Reprocess(start, end, refit, fit_from)
    engine = EngineOptions(workers, memory_limit, scheduler, stall_timeout)
    _perform(
        Job(input, output, choice, engine, accept=accept or (), reprocess=wanted),
        dry_run,
        prefect,
        json,
    )


def _perform(job: "Job", dry_run: bool, prefect: bool, json: bool) -> None:
    from impute_dask.cli import summary, terminal
    from impute_dask.pipeline.run import run_job

    if dry_run:
        from impute_dask.pipeline.dry_run import plan

        with terminal.watching() as callback:
            planned = plan(job, callback)
        terminal.show(planned, summary.of_plan, json)
        return
    result: Result | Imputations
    try:
        if prefect:
            from impute_dask.orchestration import launch

            result = launch.run(job)
        else:
            with terminal.watching() as callback:
                result = run_job(job, callback)
    except CheckError as error:
        if error.result is not None:
            terminal.show(error.result, summary.of_run, json)
        elif json:
            terminal.print_json({"changed": False, "checks": error.checks})
        raise
    terminal.show(result, summary.of_run, json)


def fit(
    input: o.Input,
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where to save the model.")],
    method: o.Method = None,
    settings: o.Settings = None,
    recipe: o.Recipe = None,
    target: o.Target = None,
    seed: o.Seed = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    workers: o.Workers = None,
    memory_limit: o.MemoryLimit = None,
    scheduler: o.Scheduler = None,
    stall_timeout: o.StallTimeout = 300,
    prefect: o.Prefect = False,
) -> None:
    """Fit only, and save the model for `run --model FOLDER`."""
    from impute_dask.cli import summary, terminal
    from impute_dask.engine import EngineOptions
    from impute_dask.pipeline import run as pipeline
    from impute_dask.pipeline.job import Job, MethodSpec

    choice = MethodSpec(method, settings or (), recipe, None, target, seed)
    engine = EngineOptions(workers, memory_limit, scheduler, stall_timeout)
    job = Job(input, folder, choice, engine, overwrite)
    if prefect:
        from impute_dask.orchestration import launch

        result = launch.fit(job)
    else:
        with terminal.watching() as callback:
            result = pipeline.fit(job, callback)
    terminal.show(result, summary.of_fit, json)
