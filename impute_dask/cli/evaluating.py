"""The `evaluate` command."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from impute_dask.cli import options as o

if TYPE_CHECKING:
    from rich.console import RenderableType

    from impute_dask.evaluation.evaluate import Evaluation

_MOST_COLUMNS = 60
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

    trial = evaluation.Trial(
        method or (), recipe or (), target, hide, share, rows, downstream, seed or 0
    )
    with terminal.watching() as watcher:
        found = evaluation.evaluate(
            input, trial, EngineOptions(workers, scheduler=scheduler), watcher
        )
    terminal.show(found, _render, json)


def _render(found: "Evaluation") -> "RenderableType":
    from rich.console import Group

    from impute_dask.cli.summary import table
    from impute_dask.cli.terminal import text

    def grid(rows: list[dict[str, Any]]) -> "RenderableType":
        names = list(dict.fromkeys(name for row in rows for name in row))
        if all(row.get("filled") == 1 for row in rows):
            names.remove("filled")
        headings = [name.replace("_", " ") for name in names]
        cells = ([_spell(name, row.get(name)) for name in names] for row in rows)
        return table(
            headings, cells, [h for h in headings if h not in ("column", "method", "note")]
        )

    shown = list(found.columns.items())[:_MOST_COLUMNS]
    by_column = [
        {"column": "" if i else name} | row for name, rows in shown for i, row in enumerate(rows)
    ]
    parts = [grid(by_column), ""]
    if len(found.columns) > len(shown):
        parts.append(f"--json has the other {len(found.columns) - len(shown):,} columns.")
    parts += [
        text(f"Over all columns ({found.hidden:,} cells hidden in {found.rows:,} rows)", "bold")
    ]
    parts += [grid(found.ranking), "", _LEGEND]
    if about := found.downstream:
        title = "Predicting {target!r} with {model}, cross-validated, on the {gaps} gaps"
        parts += ["", text(title.format_map(about), "bold"), grid(about["scores"])]
    return Group(*parts)


def _spell(name: str, value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return f"{value:.4g}" if name in ("error", "rmse") else f"{value:.3f}"
