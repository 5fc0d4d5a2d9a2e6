"""The commands. Each imports what it needs when it runs, so that help is instant."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from typer import Argument, Exit, Option

from impute_dask.cli.options import (
    DryRunFlag,
    InputArgument,
    JsonFlag,
    OutputArgument,
    PrefectFlag,
    run_options,
)
from impute_dask.drawing.text import counted
from impute_dask.errors import CheckError, InputError
from impute_dask.options import ENGINE_OPTIONS, METHOD_OPTIONS, OPTIONS, REPROCESS_OPTIONS

if TYPE_CHECKING:
    from impute_dask.engine import EngineOptions
    from impute_dask.pipeline.result import Imputations, Result

_RECORDS_AT_ONCE = 10_000
_RECORDS_SHOWN = 30


def demo(
    output: Annotated[str, Argument(metavar="[OUTPUT]", help="Where to write.")] = "demo-output",
) -> None:
    """Run the Prefect flow on a bundled table of weather readings. Nothing to set up."""
    from impute_dask import demo as bundled
    from impute_dask.cli import summary, terminal
    from impute_dask.orchestration import launch

    terminal.say(f"Filling {bundled.CREDIT}\nStarting Prefect, which takes a few seconds...")
    result = cast("Result", launch.run(bundled.job(output)))
    terminal.out.print(summary.before_and_after(*bundled.examples(result)), summary.of_run(result))


@run_options("workers", "memory_limit", "scheduler")
def profile(
    input: InputArgument,
    html: Annotated[str | None, Option(metavar="FILE", help="Also save it as a page.")] = None,
    write_recipe: Annotated[
        str | None, Option(metavar="FILE", help="Save a commented starter recipe for `run`.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace these files if they exist.")
    ] = False,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="The label, whose class balance is shown.")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="FILE", help="Apply a recipe's sentinels, kinds and `where`.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seeds the sample. Default: 0.")] = None,
    json: JsonFlag = False,
    **values: Any,
) -> None:
    """Show what is missing, where, and with what."""
    from impute_dask.cli import terminal, views
    from impute_dask.pipeline.job import MethodSpec
    from impute_dask.profiling import profile as profiling

    spec = MethodSpec(recipe=recipe, target=target, seed=seed)
    saving = profiling.Saving(html, write_recipe, overwrite)
    with terminal.progress_display() as callback:
        result = profiling.profile(input, spec, saving, _engine(values), callback)
    terminal.show(result, views.of_profile, json)
    for title, path in (("Page", html), ("Recipe", write_recipe)):
        if path:
            terminal.say(f"{title}: {path}")


@run_options("seed", "workers", "scheduler")
def evaluate(
    input: InputArgument,
    method: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[:OPTION=VALUE,...]",
            help="A candidate; repeat it. Default: mean, mice, knn and auto.",
        ),
    ] = None,
    recipe: Annotated[
        list[str] | None, Option(metavar="FILE", help="A recipe as a candidate; repeat it.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="Also compare models that predict this label.")
    ] = None,
    downstream: Annotated[
        Literal["boost", "vote"], Option(help="That model: boosted trees or a voting ensemble.")
    ] = "boost",
    hide: Annotated[
        Literal["gaps", "random", "patterns"],
        Option(help="Hide cells as the real gaps lie, at random, or as other rows' gaps."),
    ] = "gaps",
    share: Annotated[float, Option(help="The share of observed cells to hide.")] = 0.1,
    rows: Annotated[int, Option(metavar="N", help="The rows to sample.")] = 20_000,
    json: JsonFlag = False,
    **values: Any,
) -> None:
    """Hide observed cells, fill them with each method, and rank the methods."""
    from impute_dask.cli import terminal, views
    from impute_dask.evaluation import evaluate as evaluation

    settings = evaluation.EvaluationSettings(
        method or (), recipe or (), target, hide, share, rows, downstream, values["seed"] or 0
    )
    with terminal.progress_display() as callback:
        result = evaluation.evaluate(input, settings, _engine(values), callback)
    terminal.show(result, views.of_evaluation, json)


@run_options(*METHOD_OPTIONS, "incremental", "accept", "delta", "overwrite", *ENGINE_OPTIONS)
def run(
    input: InputArgument,
    output: Annotated[str, Argument(metavar="OUTPUT", help=OPTIONS["output"].help)],
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
    prefect: PrefectFlag = False,
    **values: Any,
) -> None:
    """Fit, fill and audit: write OUTPUT/data, audit, model and manifest.json."""
    _run_job(values | {"input": input, "output": output}, dry_run, prefect, json)


@run_options("method", "options", "recipe", "target", "seed", "overwrite", *ENGINE_OPTIONS)
def fit(
    input: InputArgument,
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where to save the model.")],
    json: JsonFlag = False,
    prefect: PrefectFlag = False,
    **values: Any,
) -> None:
    """Fit only, and save the model for `run --model FOLDER`."""
    from impute_dask.cli import summary, terminal
    from impute_dask.pipeline import run as pipeline
    from impute_dask.pipeline.job import Job

    job = Job.from_options(values | {"input": input, "output": folder})
    if prefect:
        from impute_dask.orchestration import launch

        result = launch.fit(job)
    else:
        with terminal.progress_display() as callback:
            result = pipeline.fit(job, callback)
    terminal.show(result, summary.of_fit, json)


@run_options(*REPROCESS_OPTIONS, "method", "options", "recipe", "model", "accept", *ENGINE_OPTIONS)
def reprocess(
    input: InputArgument,
    output: OutputArgument,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
    prefect: PrefectFlag = False,
    **values: Any,
) -> None:
    """Write a range of partitions, or all, again. Other partitions stay as they are."""
    _run_job(values | {"input": input, "output": output}, dry_run, prefect, json, reprocess=True)


def serve(
    jobs: Annotated[
        list[str], Argument(metavar="JOB.yaml...", help="What to run, when and where.")
    ],
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="For a server that it starts. Default: 4200 if it is free."),
    ] = None,
) -> None:
    """Schedule jobs and watch them in the Prefect UI. Starts a server, unless one is configured."""
    from impute_dask.cli import terminal
    from impute_dask.orchestration import serving

    serving.serve(jobs, port, terminal.print_line)


def history(output: OutputArgument, json: JsonFlag = False) -> None:
    """List the runs: what each read, filled, held and removed, and its model."""
    from impute_dask.cli import terminal, views
    from impute_dask.incremental.history import history as read_history

    with terminal.progress_display():
        records = read_history(output)
    if json:
        terminal.print_json({"runs": records})
    else:
        terminal.out.print(views.of_history(records))


@run_options("workers", "memory_limit", "scheduler")
def forget(
    output: OutputArgument,
    where: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="The rows with this value. Repeat for more."),
    ] = None,
    partition: Annotated[
        list[str] | None,
        Option("--partition", metavar="PARTITION", help="All rows of a partition."),
    ] = None,
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="The rows that a run added. See `history`.")
    ] = None,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
    **values: Any,
) -> None:
    """Erase rows that have left the input: from data, audit, models and Delta history."""
    from impute_dask.cli import summary, terminal
    from impute_dask.pipeline.forget import erase
    from impute_dask.pipeline.forget.selection import Selector

    selector = Selector(where or (), partition or (), run)
    with terminal.progress_display() as callback:
        result = erase.forget(output, selector, dry_run, _engine(values), callback)
    terminal.show(result, summary.of_forget, json)


def audit(
    output: OutputArgument,
    key: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]VALUE", help="Rows by the recipe's key, or by any column."),
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="One column.")] = None,
    file: Annotated[
        str | None, Option(metavar="PATH", help="One file or partition, by its relative path.")
    ] = None,
    row: Annotated[
        int | None, Option(metavar="N", min=0, help="One position in a file, from 0.")
    ] = None,
    action: Annotated[
        str | None, Option(metavar="NAME", help="filled, unfilled, dropped_row or added_row.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="The method that made the value.")
    ] = None,
    limit: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help=f"The maximum number of records. Default: {_RECORDS_SHOWN}; all with --json.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Show what was filled, with what, how, and from which donors."""
    from impute_dask.auditing.query import AuditQuery, explain_empty_result, find_records
    from impute_dask.cli import terminal, views
    from impute_dask.threads import blocks

    query = AuditQuery(column, key or (), file, row, action, method)
    shown = limit or _RECORDS_SHOWN
    with terminal.progress_display():
        records = find_records(output, query, limit if json else shown + 1)
    if json:
        parts = (records[rows] for rows in blocks(len(records), _RECORDS_AT_ONCE))
        terminal.print_json_list("records", map(views.audit_documents, parts))
    elif len(records):
        terminal.out.print(views.of_audit(records, shown))
    else:
        terminal.out.print(terminal.text(explain_empty_result(output, query)))


@run_options("workers", "scheduler")
def verify(
    output: OutputArgument,
    input: Annotated[str | None, Option(metavar="PATH", help="Where the input is now.")] = None,
    no_input: Annotated[bool, Option("--no-input", help="Check the output alone.")] = False,
    json: JsonFlag = False,
    **values: Any,
) -> None:
    """Check that data, audit and manifest agree, and match the input. Exit 3 if not."""
    from impute_dask.auditing.verify import verify as verify_output
    from impute_dask.cli import terminal, views

    with terminal.progress_display() as callback:
        result = verify_output(output, input, not no_input, _engine(values), callback)
    terminal.show(result, views.of_verification, json)
    if not result.ok:
        raise Exit(CheckError.exit_code)


@run_options("workers", "scheduler")
def restore(
    output: OutputArgument,
    folder: Annotated[str, Argument(metavar="FOLDER", help="A new or empty folder.")],
    **values: Any,
) -> None:
    """Write the input's values, order and schema again, from OUTPUT alone."""
    from impute_dask.auditing.restore import restore as restore_input
    from impute_dask.cli import terminal

    with terminal.progress_display() as callback:
        result = restore_input(output, folder, _engine(values), callback)
    rows, files = counted(result.rows, "row"), counted(result.files, "file")
    terminal.print_line(f"Restored {rows} in {files} to {result.folder}")


def methods(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Show one method's options.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """List the methods, or show one with its options."""
    from impute_dask import methods as registry
    from impute_dask.cli import terminal, views
    from impute_dask.methods.protocol.reference import describe
    from impute_dask.recipe.schema import method_class

    try:
        described = [describe(method_class(n)) for n in ([name] if name else registry.names())]
    except ValueError as error:
        raise InputError(f"T{str(error)[1:]}") from error
    if json:
        terminal.print_json(described[0] if name else {"methods": described})
    else:
        terminal.out.print(views.of_method(described[0]) if name else views.of_methods(described))


def schema(
    what: Annotated[Literal["recipe", "job"], Argument(help="The kind of file.")] = "recipe",
) -> None:
    """Print the JSON Schema of recipes or of job files, with which editors complete them."""
    from impute_dask.cli import terminal
    from impute_dask.recipe import Recipe
    from impute_dask.recipe.jobfile import JobFile

    document = (Recipe if what == "recipe" else JobFile).model_json_schema()
    terminal.print_json({"$schema": "https://json-schema.org/draft/2020-12/schema"} | document)


COMMANDS = (
    demo, profile, evaluate, run, fit, reprocess, serve,
    history, forget, audit, verify, restore, methods, schema,
)  # fmt: skip


def _engine(values: dict[str, Any]) -> "EngineOptions":
    from impute_dask.engine import EngineOptions
    from impute_dask.options import from_options

    return from_options(EngineOptions, values)


def _run_job(
    values: dict[str, Any], dry_run: bool, prefect: bool, json: bool, reprocess: bool = False
) -> None:
    from impute_dask.cli import summary, terminal
    from impute_dask.pipeline.job import Job
    from impute_dask.pipeline.run import run_job

    job = Job.from_options(values, reprocess)
    if dry_run:
        from impute_dask.pipeline.dry_run import plan

        with terminal.progress_display() as callback:
            planned = plan(job, callback)
        terminal.show(planned, summary.of_plan, json)
        return
    result: Result | Imputations
    try:
        if prefect:
            from impute_dask.orchestration import launch

            result = launch.run(job)
        else:
            with terminal.progress_display() as callback:
                result = run_job(job, callback)
    except CheckError as error:
        if error.result is not None:
            terminal.show(error.result, summary.of_run, json)
        elif json:
            terminal.print_json({"changed": False, "checks": error.checks})
        raise
    terminal.show(result, summary.of_run, json)
