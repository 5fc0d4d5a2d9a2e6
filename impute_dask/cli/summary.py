"""What a run, a fit or a dry run did, for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from impute_dask.cli.terminal import line, table, text, without_gaps
from impute_dask.drawing.text import counted
from impute_dask.engine.base import format_size
from impute_dask.errors import quoted_list
from impute_dask.incremental.remedies import Command
from impute_dask.io.manifest import Manifest, RunRecord
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.report import summary
from impute_dask.report.advice import findings_without_hold
from impute_dask.report.pictures import step_title

if TYPE_CHECKING:
    from impute_dask.pipeline.dry_run import DryRun

_MAX_ROWS = 100
_MAX_PROBLEMS = 30
_MAX_SHIFTS = 5
_MAX_NAMED = 12
_MAX_HOLDS = 5
_MAX_REASONS = 5


def of_run(result: Result | Imputations) -> RenderableType:
    if isinstance(result, Sequence):
        places = f"Each of the {len(result)} imputations is in {result.output}/imputation-N."
        return Group(of_run(result[0]), line(places, "bold"))
    manifest, record = result.manifest, result.this_run
    is_whole = summary.is_whole(manifest, record)
    opening = [text(summary.headline(manifest, record), "bold")]
    opening += map(text, summary.partitions(record, _MAX_NAMED))
    paragraphs: list[Iterable[RenderableType]] = [opening]
    if record is None:
        opening.append(text(summary.last_change(manifest)))
    else:
        notes = (text(note, "yellow") for note in manifest["notes"])
        paragraphs += [
            _columns(manifest) if is_whole else _own_columns(manifest, record),
            *(_steps(manifest) if is_whole or record["fitted"] else ()),
            [*notes, *_advice(manifest, record), *_checks(manifest)],
        ]
    closing = [] if is_whole else [text(f"Whole output: {summary.totals(manifest)}")]
    closing += [
        line(f"Data:   {result.data}"),
        line(f"Audit:  {result.audit}"),
        line(f"Report: {result.report}"),
    ]
    paragraphs += [_holds(result), closing]
    lines = [part for parts in map(list, paragraphs) if parts for part in ("", *parts)]
    return Group(*lines[1:])


def _own_columns(manifest: Manifest, record: RunRecord) -> Iterator[RenderableType]:
    headings, rows, numbers = summary.columns(manifest, record)
    if rows:
        yield table(headings, rows[:_MAX_ROWS], numbers)
    if len(rows) > _MAX_ROWS:
        yield f"{len(rows) - _MAX_ROWS:,} more columns with gaps are in manifest.json."


def _columns(manifest: Manifest) -> Iterator[RenderableType]:
    holed = [(name, column) for name, column in manifest["columns"].items() if column["missing"]]
    if holed:
        yield from (table(*summary.fills(dict(holed[:_MAX_ROWS]))), "")
    if len(holed) > _MAX_ROWS:
        yield f"{len(holed) - _MAX_ROWS:,} more columns with gaps are in manifest.json."
    yield from without_gaps({n: c for n, c in manifest["columns"].items() if not c["missing"]})
    for title, names in summary.changed_columns(manifest).items():
        yield text(f"{title}: {quoted_list(names, 12)}")


def _steps(manifest: Manifest) -> Iterator[list[RenderableType]]:
    """Paragraphs on the fit."""
    yield [
        f"{step_title(step)}: {sum(column['converged'] for column in columns.values())} of "
        f"{counted(len(columns), 'column')} converged in {counted(step['sweeps'], 'sweep')}."
        for step in manifest["steps"]
        if (columns := step.get("convergence"))
    ]
    for headings, rows, numbers in (
        summary.held_out(manifest),
        summary.shifts(manifest, _MAX_SHIFTS),
    ):
        if rows:
            yield [table(headings, rows[:_MAX_ROWS], numbers)]


def _advice(manifest: Manifest, record: RunRecord) -> Iterator[RenderableType]:
    left = (name for name, cells in record["columns"].items() if cells["filled"] < cells["missing"])
    if steps := [step for name in left if (step := manifest["columns"][name]["advice"])]:
        yield "To fill what was left, add to the recipe's steps:"
        yield from (line(f"  - {step}") for step in steps[:_MAX_PROBLEMS])


def _checks(manifest: Manifest) -> Iterator[RenderableType]:
    findings = findings_without_hold(manifest)
    for found in findings[:_MAX_PROBLEMS]:
        where = f" in {found['partition']}" if found["partition"] else ""
        style = "red" if found["status"] == "failed" else "yellow"
        yield text(f"{found['status'].capitalize()}{where}: {found['message']}", style)
    if (more := len(findings) - _MAX_PROBLEMS) > 0:
        yield text(f"{more:,} more findings are in manifest.json.")


def _holds(result: Result) -> Iterator[RenderableType]:
    holds = summary.holds(result.manifest, result.this_run, result.output)
    for hold in holds[:_MAX_HOLDS]:
        yield text(hold.title, "bold red")
        yield from (text(f"  {reason}", "red") for reason in hold.reasons[:_MAX_REASONS])
        for remedy in hold.remedies:
            yield text(f"  {remedy.said}")
            if remedy.command:
                yield line(f"    {remedy.command.line()}")
    if others := [hold.partition for hold in holds[_MAX_HOLDS:]]:
        yield text(f"Also holding back {summary.named(others, _MAX_NAMED)}", "bold red")


def of_fit(result: FitResult) -> RenderableType:
    rows = (
        [step["step"], step["method"], quoted_list(step["columns"], 12)]
        for step in result.manifest["steps"]
    )
    notes = (text(note, "yellow") for note in result.manifest["notes"])
    command = Command("run", ("INPUT", "OUTPUT"), {"model": result.model})
    saved = line(f"Saved. Apply it with: {command.line()}", "bold")
    return Group(table(["step", "method", "columns"], rows), "", *notes, saved)


def of_plan(plan: "DryRun") -> RenderableType:
    rows = (
        [name, c["kind"], c["missing"], ", then ".join(c["steps"]) or f"none: {c['left_alone']}"]
        for name, c in plan.columns.items()
    )
    fewest, most = plan.passes
    return Group(
        table(["column", "kind", "missing", "steps"], rows, numbers=["missing"]),
        "",
        f"Input:  {counted(plan.rows, 'row')} in {counted(plan.files, 'file')}",
        f"Splits: {plan.splits:,}, in {counted(plan.tasks, 'task')}",
        f"Passes: {fewest if fewest == most else f'{fewest} to {most}'} over the data",
        f"Memory: about {format_size(plan.memory_needed)} for each of {plan.workers} workers; "
        f"the limit is {format_size(plan.memory_limit)}",
        *(
            text(f"{title}: {quoted_list(names, _MAX_NAMED)}")
            for title, names in (
                ("Write", plan.write),
                ("Remove", plan.remove),
                ("Hold", plan.hold),
            )
            if names
        ),
        "Nothing was written.",
    )
