"""The `evaluate` command."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from impute_dask.cli import options as o
from impute_dask.drawing.text import counted

if TYPE_CHECKING:
    from rich.console import RenderableType

    from impute_dask.evaluation.evaluate import Evaluation

_MAX_COLUMNS = 60
_LEGEND = (
    "Relative error: 1 is no better than the mean or mode. Variance kept: 1 is the spread of the "
    "true values. Distance: 0 is their distribution."
)


def evaluate(
    input: o.Input,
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
        Literal["random", "patterns"], Option(help="Hide at random, or copy the data's own gaps.")
    ] = "random",
    share: Annotated[float, Option(help="The share of observed cells to hide.")] = 0.1,
    rows: Annotated[int, Option(metavar="N", help="The rows to sample.")] = 20_000,
    seed: o.Seed = None,
    json: o.Json = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Hide observed cells, fill them with each method, and rank the methods."""
    from impute_dask.cli import terminal
    from impute_dask.engine import EngineOptions
    from impute_dask.evaluation import evaluate as evaluation

    trial = evaluation.EvaluationSettings(
        method or (), recipe or (), target, hide, share, rows, downstream, seed or 0
    )
    with terminal.watching() as callback:
        found = evaluation.evaluate(
            input, trial, EngineOptions(workers, scheduler=scheduler), callback
        )
    terminal.show(found, _render, json)


def _render(found: "Evaluation") -> "RenderableType":
    from rich.console import Group

    from impute_dask.cli.terminal import table, text
    from impute_dask.evaluation.evaluate import by_column, grid

    shown = found.ranked_on[:_MAX_COLUMNS]
    parts: list[RenderableType] = [table(*by_column(found, shown)), ""]
    if others := len(found.columns) - len(shown):
        parts.append(f"--json has {counted(others, 'other column')}.")
    over = "all columns" if len(found.ranked_on) == len(found.columns) else "the columns with gaps"
    parts += [text(f"Over {over}, in {counted(found.rows, 'row')}", "bold")]
    parts += [table(*grid(found.ranking)), "", _LEGEND]
    if about := found.downstream:
        title = "Predicting {target!r} with {model}, cross-validated, on the {gaps} gaps"
        parts += ["", text(title.format_map(about), "bold"), table(*grid(about["scores"]))]
    return Group(*parts)
