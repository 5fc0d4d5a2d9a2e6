"""Results as tables for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from impute_dask.cli.terminal import text
from impute_dask.engine.memory import spell_size
from impute_dask.errors import listing

if TYPE_CHECKING:
    from impute_dask.methods.protocol.reference import MethodHelp
    from impute_dask.pipeline.dry_run import Plan
    from impute_dask.pipeline.result import FitResult, Imputations, Result
    from impute_dask.pipeline.verify import Verdict
    from impute_dask.storage.manifest import ColumnEntry, Manifest, Outcome

_MOST_ROWS = 100
_MOST_PROBLEMS = 30
_MOST_SHIFTS = 5


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[str] = ()
) -> Table:
    columns = (
        Column(text(h), justify="right" if h in numbers else "left", overflow="fold")
        for h in headings
    )
    grid = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(_spell(cell)) for cell in row))
    return grid


def line(said: str, style: str = "") -> Text:
    """Never wrapped, so that a path or a recipe line can be copied."""
    shown = text(said, style)
    shown.no_wrap, shown.overflow = True, "ignore"
    return shown


def _spell(cell: object) -> object:
    return f"{cell:,}" if isinstance(cell, int) else "" if cell is None else cell


def _outcomes(outcomes: "list[Outcome]", with_method: bool) -> str:
    lines = []
    for outcome in outcomes:
        words = ", ".join(
            filter(None, [outcome["method"] if with_method else None, outcome["reason"]])
        )
        lines.append(f"{words} ({outcome['cells']:,})" if len(outcomes) > 1 else words)
    return "\n".join(lines)


def _column_row(name: str, column: "ColumnEntry") -> list[object]:
    kind = column["kind"] if column["why"] == "its type" else f"{column['kind']} ({column['why']})"
    by = [
        _outcomes(column["fills"], True),
        f"dropped ({column['dropped']:,})" if column["dropped"] else "",
    ]
    left = _outcomes(column["left"], False)
    return [
        name,
        kind,
        column["missing"],
        column["filled"],
        "\n".join(filter(None, by)),
        column["unfilled"],
        left,
    ]


def _shifts(step: dict[str, Any]) -> Iterator[RenderableType]:
    """The columns that a step's dropping of rows moved most."""
    moved = sorted(step.get("shifts", {}).items(), key=lambda item: -abs(item[1]["shift"]))
    if moved := [(name, shift) for name, shift in moved[:_MOST_SHIFTS] if shift["shift"]]:
        yield text(f"Dropping rows in step {step['step']} moved these most:")
    for name, shift in moved:
        said = "mean {before:.4g} to {after:.4g} ({shift:+.2f} standard deviations)"
        if "level" in shift:
            said = "share of {level!r} {before:.1%} to {after:.1%}"
        yield text(f"  {name}: {said.format_map(shift)}")


def _checks(manifest: "Manifest") -> Iterator[RenderableType]:
    for found in manifest["checks"][:_MOST_PROBLEMS]:
        where = f" in {found['partition']}" if found["partition"] else ""
        style = "red" if found["status"] == "failed" else "yellow"
        yield text(f"{found['status'].capitalize()}{where}: {found['message']}", style)
    if (more := len(manifest["checks"]) - _MOST_PROBLEMS) > 0:
        yield text(f"{more:,} more findings are in manifest.json.")
    if manifest["held"]:
        yield text(f"Held back until mended or accepted: {listing(manifest['held'], 12)}", "red")


def _held_out(step: dict[str, Any], columns: Iterable[str]) -> Iterator[RenderableType]:
    scored = step.get("held_out", {})
    rows = [
        [
            name,
            step.get("chosen", {}).get(name, step["method"]),
            f"{found['error']:.4g}",
            f"{found['relative']:.2f}",
        ]
        for name in list(columns)[:_MOST_ROWS]
        if (found := scored.get(name))
    ]
    if rows:
        headings = ["column", "model", "error to expect", "against mean or mode"]
        yield from ("", table(headings, rows, numbers=headings[2:]), "")


def of_run(result: "Result | Imputations") -> RenderableType:
    if isinstance(result, Sequence):
        places = line(
            f"Each of the {len(result)} imputations is in {result.output}/imputation-N.", "bold"
        )
        return Group(of_run(result[0]), places)
    manifest, counts = result.manifest, result.counts
    holed = {name: column for name, column in result.columns.items() if column["missing"]}
    parts: list[RenderableType] = []
    if holed:
        rows = [_column_row(name, column) for name, column in list(holed.items())[:_MOST_ROWS]]
        headings = ["column", "kind", "missing", "filled", "by", "left", "why"]
        parts += [table(headings, rows, numbers=["missing", "filled", "left"]), ""]
    if len(holed) > _MOST_ROWS:
        parts.append(
            text(f"{len(holed) - _MOST_ROWS:,} more columns with gaps are in manifest.json.")
        )
    whole: dict[str, list[str]] = {}
    for name, column in result.columns.items():
        if not column["missing"]:
            whole.setdefault(column["kind"], []).append(name)
    parts += [text(f"No gaps ({kind}): {listing(names, 12)}") for kind, names in whole.items()]
    for title, names in (
        ("Dropped columns", manifest["dropped_columns"]),
        ("Added columns", manifest["added_columns"]),
        ("Widened to one schema", list(manifest["widened_columns"])),
    ):
        parts += [text(f"{title}: {listing(names, 12)}")] if names else []
    for step in manifest["steps"]:
        if report := step.get("convergence"):
            settled = sum(column["converged"] for column in report.values())
            parts.append(
                text(
                    f"Step {step['step']} ({step['method']}): {settled} of {len(report)} columns "
                    f"converged in {step['sweeps']} sweeps."
                )
            )
        parts += [*_held_out(step, holed), *_shifts(step)]
    parts += [text(note, "yellow") for note in manifest["notes"]]
    parts += _checks(manifest)
    if advice := [column["advice"] for column in holed.values() if column["advice"]]:
        parts.append(text("To fill what was left, add to the recipe's steps:"))
        parts += [line(f"  - {step}") for step in advice[:_MOST_PROBLEMS]]

    done = "Filled {filled:,} of {missing:,} missing cells in {rows_in:,} rows".format_map(counts)
    done += "".join(
        f"; {verb} {counts[f'{verb}_rows']:,} rows"
        for verb in ("dropped", "added")
        if counts[f"{verb}_rows"]
    )
    if result.changed and counts["files_written"] < counts["files"]:
        done += ". This run wrote {files_written:,} of the {files:,} files".format_map(counts)
    state = "" if result.changed else " Nothing has changed since, so nothing was written."
    return Group(
        *parts,
        "",
        text(f"{done}.{state}", "bold"),
        line(f"Data:   {result.data}"),
        line(f"Audit:  {result.audit}"),
        line(f"Report: {result.report}"),
    )


def of_fit(result: "FitResult") -> RenderableType:
    rows = (
        [step["step"], step["method"], listing(step["columns"], 12)]
        for step in result.manifest["steps"]
    )
    notes = (text(note, "yellow") for note in result.manifest["notes"])
    saved = line(
        f"Saved. Apply it with: impute-dask run INPUT OUTPUT --model {result.model}", "bold"
    )
    return Group(table(["step", "method", "columns"], rows), "", *notes, saved)


def of_plan(plan: "Plan") -> RenderableType:
    rows = (
        [name, c["kind"], c["missing"], ", then ".join(c["steps"]) or f"none: {c['left_alone']}"]
        for name, c in plan.columns.items()
    )
    fewest, most = plan.passes
    return Group(
        table(["column", "kind", "missing", "steps"], rows, numbers=["missing"]),
        "",
        f"Input:  {plan.rows:,} rows in {plan.files:,} files",
        f"Splits: {plan.splits:,}, in {plan.tasks:,} tasks",
        f"Passes: {fewest if fewest == most else f'{fewest} to {most}'} over the data",
        f"Memory: about {spell_size(plan.memory_needed)} for each of {plan.workers} workers; "
        f"the limit is {spell_size(plan.memory_limit)}",
        "Nothing was written.",
    )


def of_verdict(verdict: "Verdict") -> RenderableType:
    if verdict.ok:
        said = f"OK: data, audit and manifest agree for {verdict.files:,} files"
        return text(f"{said}; {verdict.compared:,} were compared with the input.", "green")
    more = len(verdict.problems) - _MOST_PROBLEMS
    return Group(
        line(f"Verification of {verdict.output} failed:", "bold red"),
        *(line(f"  {problem}") for problem in verdict.problems[:_MOST_PROBLEMS]),
        *([f"  and {more:,} more; --json lists all."] if more > 0 else []),
    )


def of_methods(methods: "list[MethodHelp]") -> RenderableType:
    listed = table(["method", "what it does"], ([m["name"], m["summary"]] for m in methods))
    return Group(listed, "", "`impute-dask methods NAME` shows a method's options.")


def of_method(method: "MethodHelp") -> RenderableType:
    rows = (
        [
            o["name"],
            o["default"],
            o["description"] + (f" One of: {', '.join(o['choices'])}." if o["choices"] else ""),
        ]
        for o in method["options"]
    )
    about = text(f"{method['name']}: {method['summary']}", "bold"), text(method["details"])
    return Group(*about, "", table(["option", "default", "meaning"], rows))


def before_and_after(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> RenderableType:
    def cell(was: Any, now: Any) -> Text:
        spelt = "-" if now is None else f"{now:.1f}" if isinstance(now, float) else now
        return text(spelt, "bold green" if was is None and now is not None else "")

    parts: list[RenderableType] = []
    for title, rows in (("Before", before), ("After", after)):
        cells = (
            [cell(old[name], row[name]) for name in row]
            for old, row in zip(before, rows, strict=True)
        )
        parts += [
            text(title, "bold"),
            table(list(before[0]), cells, numbers=list(before[0])[2:]),
            "",
        ]
    return Group(*parts)
