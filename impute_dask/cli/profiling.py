"""The `profile` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from impute_dask.cli import options as o
from impute_dask.errors import quoted_list

if TYPE_CHECKING:
    from rich.console import RenderableType

    from impute_dask.profiling.profile import Profile

_MAX_COLUMNS = 100
_MAX_LINES = 5


def profile(
    input: o.Input,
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
    seed: Annotated[int | None, Option(metavar="N", help="Decides the sample. Default: 0.")] = None,
    json: o.Json = False,
    workers: o.Workers = None,
    memory_limit: o.MemoryLimit = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Show what is missing, where, and with what."""
    from rich.console import Group

    from impute_dask.cli import terminal
    from impute_dask.engine import EngineOptions
    from impute_dask.pipeline.job import MethodSpec
    from impute_dask.profiling import profile as profiling

    choice = MethodSpec(recipe=recipe, target=target, seed=seed)
    saving = profiling.Saving(html, write_recipe, overwrite)
    engine = EngineOptions(workers, memory_limit, scheduler)
    with terminal.watching() as callback:
        found = profiling.profile(input, choice, saving, engine, callback)
    terminal.show(found, lambda _: Group(*_columns(found), *_lists(found), *_verdict(found)), json)
    for title, path in (("Page", html), ("Recipe", write_recipe)):
        if path:
            terminal.say(f"{title}: {path}")


def _columns(found: "Profile") -> Iterator["RenderableType"]:
    from impute_dask.cli.terminal import table, without_gaps
    from impute_dask.drawing.text import percent
    from impute_dask.profiling.page import suspects

    shown = found.holed | {name: c for name, c in found.columns.items() if c["sentinels"]}
    rows = [
        [
            name,
            column["kind"],
            column["missing"],
            percent(column["missing_share"]),
            suspects(column),
            ", ".join(predictor["column"] for predictor in column["predictors"]),
        ]
        for name, column in list(shown.items())[:_MAX_COLUMNS]
    ]
    if rows:
        headings = ["column", "kind", "missing", "share", "sentinels?", "gaps predicted by"]
        yield from (table(headings, rows, ["missing", "share"]), "")
    if len(shown) > len(rows):
        yield f"--json has {len(shown) - len(rows):,} more columns with gaps."
    yield from without_gaps({n: c for n, c in found.columns.items() if n not in shown})


def _lists(found: "Profile") -> Iterator["RenderableType"]:
    from impute_dask.cli.terminal import table
    from impute_dask.drawing.text import percent
    from impute_dask.profiling.conclusions import worth_collecting

    patterns = [
        [
            quoted_list(p["missing"], 8) or "(complete rows)",
            p["rows"],
            percent(p["rows"] / found.rows),
        ]
        for p in found.patterns[: _MAX_LINES * bool(found.missing)]
    ]
    worst = sorted(found.partitions, key=lambda p: -p["missing"] / p["rows"])[:_MAX_LINES]
    partitions = [
        [p["name"], p["rows"], percent(p["missing"] / p["rows"] / len(found.columns))]
        for p in worst
        if p["missing"] and len(worst) > 1
    ]
    classes = [
        [c["value"], c["rows"], percent(c["share"])]
        for c in (found.target["classes"][:_MAX_COLUMNS] if found.target else [])
    ]
    wanted = [[w["column"], w["where"], w["cells"], w["why"]] for w in worth_collecting(found)]
    for headings, rows in (
        (["commonest patterns of gaps", "rows", "share"], patterns),
        (["partitions with most gaps", "rows", "cells missing"], partitions),
        (["class", "rows", "share"], classes),
        (["most worth collecting", "where", "gaps", "why"], wanted),
    ):
        if rows:
            yield from ("", table(headings, rows, ["rows", "share", "cells missing", "gaps"]))


def _verdict(found: "Profile") -> Iterator["RenderableType"]:
    from impute_dask.cli.terminal import text
    from impute_dask.profiling.conclusions import CAVEAT, about_little, topics

    yield ""
    for topic in topics(found.findings):
        yield text(topic.title, "bold yellow" if topic.alarm else "bold")
        yield from (text(f"- {message}") for message in topic.messages)
        yield text(f"{topic.advice}\n".lstrip(), "dim")
    yield text(f"{found.missing:,} missing cells in {found.rows:,} rows. {found.verdict}", "bold")
    if found.missing:
        yield from (about_little(found), CAVEAT)
