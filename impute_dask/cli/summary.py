"""What a run, a fit or a dry run did, for the terminal."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from impute_dask.cli.terminal import line, table, text, without_gaps
from impute_dask.drawing.figures import counted
from impute_dask.engine.memory import spell_size
from impute_dask.errors import listing
from impute_dask.pipeline.publishing.report import grids
from impute_dask.pipeline.publishing.report.pictures import step_title
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.storage.output.manifest import Manifest

if TYPE_CHECKING:
    from impute_dask.pipeline.dry_run import Plan

_MOST_ROWS = 100
_MOST_PROBLEMS = 30
_MOST_SHIFTS = 5


def of_run(result: Result | Imputations) -> RenderableType:
    if isinstance(result, Sequence):
        places = f"Each of the {len(result)} imputations is in {result.output}/imputation-N."
        return Group(of_run(result[0]), line(places, "bold"))
    manifest = result.manifest
    notes = (text(note, "yellow") for note in manifest["notes"])
    remarks = [*notes, *_advice(manifest), *_checks(manifest)]
    return Group(
        *_columns(manifest),
        *_steps(manifest),
        "",
        *remarks,
        *[""] * bool(remarks),
        text(_totals(result), "bold"),
        line(f"Data:   {result.data}"),
        line(f"Audit:  {result.audit}"),
        line(f"Report: {result.report}"),
    )


def _columns(manifest: Manifest) -> Iterator[RenderableType]:
    holed = [(name, column) for name, column in manifest["columns"].items() if column["missing"]]
    if holed:
        yield from (table(*grids.fills(dict(holed[:_MOST_ROWS]))), "")
    if len(holed) > _MOST_ROWS:
        yield f"{len(holed) - _MOST_ROWS:,} more columns with gaps are in manifest.json."
    yield from without_gaps({n: c for n, c in manifest["columns"].items() if not c["missing"]})
    for title, names in grids.changed_columns(manifest).items():
        yield text(f"{title}: {listing(names, 12)}")


def _steps(manifest: Manifest) -> Iterator[RenderableType]:
    for step in manifest["steps"]:
        if columns := step.get("convergence"):
            settled = sum(column["converged"] for column in columns.values())
            yield (
                f"{step_title(step)}: {settled} of {counted(len(columns), 'column')} converged in "
                f"{counted(step['sweeps'], 'sweep')}."
            )
    for headings, rows, numbers in (grids.held_out(manifest), grids.shifts(manifest, _MOST_SHIFTS)):
        if rows:
            yield from ("", table(headings, rows[:_MOST_ROWS], numbers))


def _advice(manifest: Manifest) -> Iterator[RenderableType]:
    if steps := [column["advice"] for column in manifest["columns"].values() if column["advice"]]:
        yield "To fill what was left, add to the recipe's steps:"
        yield from (line(f"  - {step}") for step in steps[:_MOST_PROBLEMS])


def _checks(manifest: Manifest) -> Iterator[RenderableType]:
    for found in manifest["checks"][:_MOST_PROBLEMS]:
        where = f" in {found['partition']}" if found["partition"] else ""
        style = "red" if found["status"] == "failed" else "yellow"
        yield text(f"{found['status'].capitalize()}{where}: {found['message']}", style)
    if (more := len(manifest["checks"]) - _MOST_PROBLEMS) > 0:
        yield text(f"{more:,} more findings are in manifest.json.")
    if manifest["held"]:
        yield text(f"Held back until mended or accepted: {listing(manifest['held'], 12)}", "red")


def _totals(result: Result) -> str:
    counts = result.counts
    said = f"Filled {counts['filled']:,} of {counted(counts['missing'], 'missing cell')}"
    said += f" in {counted(counts['rows_in'], 'row')}"
    for verb in ("dropped", "added"):
        said += f"; {verb} {counted(rows, 'row')}" if (rows := counts[f"{verb}_rows"]) else ""
    if not result.changed:
        return f"{said}. Nothing has changed since, so nothing was written."
    if counts["files_written"] < counts["files"]:
        said += ". This run wrote {files_written:,} of the {files:,} files".format_map(counts)
    return f"{said}."


def of_fit(result: FitResult) -> RenderableType:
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
        f"Input:  {counted(plan.rows, 'row')} in {counted(plan.files, 'file')}",
        f"Splits: {plan.splits:,}, in {counted(plan.tasks, 'task')}",
        f"Passes: {fewest if fewest == most else f'{fewest} to {most}'} over the data",
        f"Memory: about {spell_size(plan.memory_needed)} for each of {plan.workers} workers; "
        f"the limit is {spell_size(plan.memory_limit)}",
        "Nothing was written.",
    )
