"""The `forget` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from impute_dask.cli import options as o
from impute_dask.errors import quoted_list

if TYPE_CHECKING:
    from rich.console import RenderableType

    from impute_dask.pipeline.forget.erase import Forgotten


def forget(
    output: o.Output,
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
    dry_run: o.DryRun = False,
    json: o.Json = False,
    workers: o.Workers = None,
    memory_limit: o.MemoryLimit = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Erase rows that have left the input: from data, audit, models and Delta history."""
    from impute_dask.cli import terminal
    from impute_dask.engine import EngineOptions
    from impute_dask.pipeline.forget import erase as forgetting
    from impute_dask.pipeline.forget.selection import Selector

    selector = Selector(where or (), partition or (), run)
    engine = EngineOptions(workers, memory_limit, scheduler)
    with terminal.watching() as callback:
        done = forgetting.forget(output, selector, dry_run, engine, callback)
    terminal.show(done, _summary, json)


def _summary(done: "Forgotten") -> "RenderableType":
    from impute_dask.cli.terminal import text

    return text("\n".join(_sentences(done)))


def _sentences(done: "Forgotten") -> Iterator[str]:
    from impute_dask.drawing.text import counted

    def did(past: str, infinitive: str) -> str:
        return f"Would {infinitive}" if done.dry_run else past

    if done.rows:
        yield (
            f"{did('Erased', 'erase')} {counted(done.rows, 'row')} of {quoted_list(done.partitions)} "
            "from the data, the audit and removed/."
        )
    elif not done.held_files:
        traces = " Rows that earlier runs removed may have left traces." * done.changed
        yield f"No row of the output matches.{traces}"
    if done.held_files:
        yield f"{did('Deleted', 'delete')} the copies of held files: {quoted_list(done.held_files)}."
    if done.models:
        yield f"{did('Deleted', 'delete')} the models that may hold them: {quoted_list(done.models)}."
    if done.refitted:
        yield f"{did('Fitted', 'fit')} a new model on the rows that stay."
    if done.refilled:
        files = counted(len(done.refilled), "other file")
        yield f"{did('Refilled', 'refill')} {files} whose fills may have come from them."
    if done.delta:
        yield f"{did('Deleted', 'delete')} the earlier versions of the Delta table."
    if done.dry_run or not done.changed:
        yield "Nothing was changed."
