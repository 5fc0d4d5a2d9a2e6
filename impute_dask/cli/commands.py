"""The commands that fit and fill."""

from typing import Annotated

from typer import Argument, Option

from impute_dask.cli import options as o


def run(
    input: o.Input,
    output: Annotated[str, Argument(metavar="OUTPUT", help="A new folder, or an earlier output.")],
    method: o.Method = None,
    settings: o.Settings = None,
    recipe: o.Recipe = None,
    model: o.Model = None,
    target: o.Target = None,
    seed: o.Seed = None,
    overwrite: o.Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, and write nothing.")] = False,
    json: o.Json = False,
    workers: o.Workers = None,
    memory_limit: o.MemoryLimit = None,
    scheduler: o.Scheduler = None,
    stall_timeout: o.StallTimeout = 300,
    prefect: o.Prefect = False,
) -> None:
    """Fit, fill and audit: write OUTPUT/data, audit, model and manifest.json."""
    from impute_dask.cli import summary, terminal
    from impute_dask.engine import EngineOptions
    from impute_dask.pipeline import run as pipeline
    from impute_dask.pipeline.job import Choice, Job

    choice = Choice(method, settings or (), recipe, model, target, seed)
    engine = EngineOptions(workers, memory_limit, scheduler, stall_timeout)
    job = Job(input, output, choice, engine, overwrite)
    if dry_run:
        from impute_dask.pipeline.dry_run import plan

        with terminal.watching() as watcher:
            planned = plan(job, watcher)
        terminal.show(planned, summary.of_plan, json)
    elif prefect:
        from impute_dask.orchestration import launch

        terminal.show(launch.run(job), summary.of_run, json)
    else:
        with terminal.watching() as watcher:
            result = pipeline.run(job, watcher)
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
    from impute_dask.pipeline.job import Choice, Job

    choice = Choice(method, settings or (), recipe, None, target, seed)
    engine = EngineOptions(workers, memory_limit, scheduler, stall_timeout)
    job = Job(input, folder, choice, engine, overwrite)
    if prefect:
        from impute_dask.orchestration import launch

        result = launch.fit(job)
    else:
        with terminal.watching() as watcher:
            result = pipeline.fit(job, watcher)
    terminal.show(result, summary.of_fit, json)


def demo(
    output: Annotated[str, Argument(metavar="[OUTPUT]", help="Where to write.")] = "demo-output",
) -> None:
    """Run the Prefect flow on a bundled table of weather readings. Nothing to set up."""
    from impute_dask import demo as bundled
    from impute_dask.cli import summary, terminal
    from impute_dask.orchestration import launch

    terminal.say(f"Filling {bundled.CREDIT}\nStarting Prefect, which takes a few seconds...")
    result = launch.run(bundled.job(output))
    terminal.out.print(summary.before_and_after(*bundled.examples(result)), summary.of_run(result))
