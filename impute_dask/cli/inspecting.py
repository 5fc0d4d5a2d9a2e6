"""The commands that look at an output, or at the methods."""

from typing import Annotated, Literal

from typer import Argument, Exit, Option

from impute_dask.cli import options as o
from impute_dask.drawing.text import counted
from impute_dask.errors import CheckError, InputError

_RECORDS_SHOWN = 30


def audit(
    output: o.Output,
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
            help=f"The most records. Default: {_RECORDS_SHOWN}; all with --json.",
        ),
    ] = None,
    json: o.Json = False,
) -> None:
    """Show what was filled, with what, how, and from which donors."""
    from impute_dask.auditing.query import AuditQuery, find_records, why_none
    from impute_dask.cli import records, terminal

    question, shown = (
        AuditQuery(column, key or (), file, row, action, method),
        limit or _RECORDS_SHOWN,
    )
    with terminal.watching():
        found = find_records(output, question, limit if json else shown + 1)
    if json:
        terminal.print_json({"records": records.as_documents(found)}, indent=None)
    elif len(found):
        terminal.out.print(records.as_table(found, shown))
    else:
        terminal.out.print(terminal.text(why_none(output, question)))


def verify(
    output: o.Output,
    input: Annotated[str | None, Option(metavar="PATH", help="Where the input is now.")] = None,
    no_input: Annotated[bool, Option("--no-input", help="Check the output alone.")] = False,
    json: o.Json = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Check that data, audit and manifest agree, and match the input. Exit 3 if not."""
    from impute_dask.auditing import verify as pipeline
    from impute_dask.cli import answers, terminal
    from impute_dask.engine import EngineOptions

    engine = EngineOptions(workers, scheduler=scheduler)
    with terminal.watching() as callback:
        verdict = pipeline.verify(output, input, not no_input, engine, callback)
    terminal.show(verdict, answers.of_verdict, json)
    if not verdict.ok:
        raise Exit(CheckError.exit_code)


def history(output: o.Output, json: o.Json = False) -> None:
    """List the runs: what each read, filled, held and removed, and its model."""
    from impute_dask.cli import terminal
    from impute_dask.cli.history import as_table
    from impute_dask.incremental.history import history as read

    with terminal.watching():
        records = read(output)
    if json:
        terminal.print_json({"runs": records})
    else:
        terminal.out.print(as_table(records))


def restore(
    output: o.Output,
    folder: Annotated[str, Argument(metavar="FOLDER", help="A new or empty folder.")],
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Write the input's values, order and schema again, from OUTPUT alone."""
    from impute_dask.auditing import restore as pipeline
    from impute_dask.cli import terminal
    from impute_dask.engine import EngineOptions

    with terminal.watching() as callback:
        done = pipeline.restore(
            output, folder, EngineOptions(workers, scheduler=scheduler), callback
        )
    said = f"Restored {counted(done.rows, 'row')} in {counted(done.files, 'file')} to {done.folder}"
    terminal.out.print(terminal.text(said), soft_wrap=True)


def methods(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Show one method's options.")
    ] = None,
    json: o.Json = False,
) -> None:
    """List the methods, or show one with its options."""
    from impute_dask import methods as registry
    from impute_dask.cli import answers, terminal
    from impute_dask.methods.protocol.reference import describe
    from impute_dask.recipe.schema import method_class

    try:
        described = [describe(method_class(n)) for n in ([name] if name else registry.names())]
    except ValueError as error:
        raise InputError(f"T{str(error)[1:]}") from error
    if json:
        terminal.print_json(described[0] if name else {"methods": described})
    else:
        terminal.out.print(
            answers.of_method(described[0]) if name else answers.of_methods(described)
        )


def schema(
    what: Annotated[Literal["recipe", "job"], Argument(help="The kind of file.")] = "recipe",
) -> None:
    """Print the JSON Schema of recipes or of job files, with which editors complete them."""
    from impute_dask.cli import terminal
    from impute_dask.recipe import Recipe
    from impute_dask.recipe.jobfile import JobFile

    document = (Recipe if what == "recipe" else JobFile).model_json_schema()
    terminal.print_json({"$schema": "https://json-schema.org/draft/2020-12/schema"} | document)
