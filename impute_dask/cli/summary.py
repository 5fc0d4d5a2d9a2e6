"""Terminal summaries of a run, a fit, a dry run, `forget` and the demo."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.text import Text

from impute_dask.cli.terminal import line, table, text, without_gaps
from impute_dask.drawing.text import counted
from impute_dask.engine.base import format_size
from impute_dask.errors import quoted_list
from impute_dask.incremental.remedies import Command
from impute_dask.io.manifest import Manifest, RunRecord
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.report import summary
from impute_dask.report.advice import findings_without_hold, mostly_absent
from impute_dask.report.pictures import step_title

if TYPE_CHECKING:
    from impute_dask.pipeline.dry_run import DryRun
    from impute_dask.pipeline.forget.erase import Forgotten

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
    is_whole = summary.wrote_all_files(manifest, record)
    opening = [text(summary.headline(manifest, record), "bold")]
    opening += map(text, summary.partitions(record, _MAX_NAMED))
    paragraphs: list[Iterable[RenderableType]] = [opening]
    if record is None:
        opening.append(text(summary.last_change(manifest)))
    else:
        notes = (text(note, "yellow") for note in manifest["notes"])
        paragraphs += [
            _columns_of_output(manifest) if is_whole else _columns_of_run(manifest, record),
            relations(manifest.get("relations", []) if is_whole or record["fitted"] else []),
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


def of_fit(result: FitResult) -> RenderableType:
    rows = (
        [step["step"], step["method"], quoted_list(step["columns"], 12)]
        for step in result.manifest["steps"]
    )
    notes = (text(note, "yellow") for note in result.manifest["notes"])
    command = Command("run", ("INPUT", "OUTPUT"), {"model": result.model})
    saved = line(f"Saved. Apply it with: {command.line()}", "bold")
    return Group(
        table(["step", "method", "columns"], rows),
        "",
        *relations(result.manifest.get("relations", [])),
        *notes,
        saved,
    )


def of_plan(plan: "DryRun") -> RenderableType:
    rows = (
        [name, c["kind"], c["missing"], ", then ".join(c["steps"]) or f"none: {c['left_alone']}"]
        for name, c in plan.columns.items()
    )
    fewest, most = plan.passes
    changes = ("Write", plan.write), ("Remove", plan.remove), ("Hold", plan.hold)
    return Group(
        table(["column", "kind", "missing", "steps"], rows, numbers=["missing"]),
        "",
        f"Input:  {counted(plan.rows, 'row')} in {counted(plan.files, 'file')}",
        f"Splits: {plan.splits:,}, in {counted(plan.tasks, 'task')}",
        f"Passes: {fewest if fewest == most else f'{fewest} to {most}'} over the data",
        f"Memory: about {format_size(plan.memory_needed)} for each of {plan.workers} workers; "
        f"the limit is {format_size(plan.memory_limit)}",
        *(text(f"{verb}: {quoted_list(names, _MAX_NAMED)}") for verb, names in changes if names),
        "Nothing was written.",
    )


def of_forget(result: "Forgotten") -> RenderableType:
    return text("\n".join(_forget_sentences(result)))


def relations(texts: Sequence[str]) -> Iterator[RenderableType]:
    if texts:
        yield text(summary.RELATIONS)
        yield from (text(f"  {relation}") for relation in texts[:_MAX_NAMED])
    if (more := len(texts) - _MAX_NAMED) > 0:
        yield text(f"  and {more:,} more, which the JSON lists.")


def before_and_after(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> RenderableType:
    def cell(was: Any, now: Any) -> Text:
        formatted = "-" if now is None else f"{now:.1f}" if isinstance(now, float) else now
        return text(formatted, "bold green" if was is None and now is not None else "")

    names, parts = list(before[0]), list[RenderableType]()
    for title, rows in (("Before", before), ("After", after)):
        pairs = zip(before, rows, strict=True)
        cells = ([cell(old[name], row[name]) for name in row] for old, row in pairs)
        parts += [text(title, "bold"), table(names, cells, numbers=names[2:]), ""]
    return Group(*parts)


def _columns_of_run(manifest: Manifest, record: RunRecord) -> Iterator[RenderableType]:
    headings, rows, numbers = summary.columns(manifest, record)
    if rows:
        yield table(headings, rows[:_MAX_ROWS], numbers)
    if len(rows) > _MAX_ROWS:
        yield f"{len(rows) - _MAX_ROWS:,} more columns with gaps are in manifest.json."


def _columns_of_output(manifest: Manifest) -> Iterator[RenderableType]:
    incomplete = [
        (name, column) for name, column in manifest["columns"].items() if column["missing"]
    ]
    if incomplete:
        yield from (table(*summary.fills(dict(incomplete[:_MAX_ROWS]))), "")
    if len(incomplete) > _MAX_ROWS:
        yield f"{len(incomplete) - _MAX_ROWS:,} more columns with gaps are in manifest.json."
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
    yield [
        f"{step_title(step)} used context: {step['context']['summary']}."
        for step in manifest["steps"]
        if "context" in step
    ]
    tables = summary.held_out(manifest), summary.shifts(manifest, _MAX_SHIFTS)
    for headings, rows, numbers in tables:
        if rows:
            yield [table(headings, rows[:_MAX_ROWS], numbers)]


def _advice(manifest: Manifest, record: RunRecord) -> Iterator[RenderableType]:
    for finding in mostly_absent(manifest)[:_MAX_REASONS] if record["fitted"] else ():
        yield text(f"{finding['message']} {finding['advice']}", "yellow")
    left = (name for name, cells in record["columns"].items() if cells["filled"] < cells["missing"])
    if steps := [step for name in left if (step := manifest["columns"][name]["advice"])]:
        yield "To fill what was left, add to the recipe's steps:"
        yield from (line(f"  - {step}") for step in steps[:_MAX_PROBLEMS])


def _checks(manifest: Manifest) -> Iterator[RenderableType]:
    findings = findings_without_hold(manifest)
    for finding in findings[:_MAX_PROBLEMS]:
        where = f" in {finding['partition']}" if finding["partition"] else ""
        style = "red" if finding["status"] == "failed" else "yellow"
        yield text(f"{finding['status'].capitalize()}{where}: {finding['message']}", style)
    if (more := len(findings) - _MAX_PROBLEMS) > 0:
        yield text(f"{more:,} more findings are in manifest.json.")


def _holds(result: Result) -> Iterator[RenderableType]:
    holds = summary.holds(result.manifest, result.this_run, result.output)
    for hold in holds[:_MAX_HOLDS]:
        yield text(hold.title, "bold red")
        yield from (text(f"  {reason}", "red") for reason in hold.reasons[:_MAX_REASONS])
        for remedy in hold.remedies:
            yield text(f"  {remedy.message}")
            if remedy.command:
                yield line(f"    {remedy.command.line()}")
    if others := [hold.partition for hold in holds[_MAX_HOLDS:]]:
        yield text(f"Also holding back {summary.format_partitions(others, _MAX_NAMED)}", "bold red")


def _forget_sentences(result: "Forgotten") -> Iterator[str]:
    def verb(past: str, infinitive: str) -> str:
        return f"Would {infinitive}" if result.dry_run else past

    if result.rows:
        rows = f"{counted(result.rows, 'row')} of {quoted_list(result.partitions)}"
        yield f"{verb('Erased', 'erase')} {rows} from the data, the audit and removed/."
    elif not result.held_files:
        traces = " Rows that earlier runs removed may have left traces." * result.changed
        yield f"No row of the output matches.{traces}"
    deleted = verb("Deleted", "delete")
    if result.held_files:
        yield f"{deleted} the copies of held files: {quoted_list(result.held_files)}."
    if result.models:
        yield f"{deleted} the models that may hold them: {quoted_list(result.models)}."
    if result.refitted:
        yield f"{verb('Fitted', 'fit')} a new model on the rows that stay."
    if result.refilled:
        files = counted(len(result.refilled), "other file")
        yield f"{verb('Refilled', 'refill')} {files} whose fills may have come from them."
    if result.delta:
        yield f"{deleted} the earlier versions of the Delta table."
    if result.dry_run or not result.changed:
        yield "Nothing was changed."
