"""What a run leaves in the UI: its report, holds, checks and fills, and how well the models did.

Users' names and values go into table cells, which the UI shows as plain text, into pictures and
into escaped HTML. Descriptions are Markdown, and hold nothing but our words and numbers.
"""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from impute_dask.drawing import page
from impute_dask.drawing.page import as_markdown, join, tag
from impute_dask.drawing.text import counted
from impute_dask.incremental.remedies import Wording
from impute_dask.io.location import locate
from impute_dask.io.manifest import Finding, Head, Manifest
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.report import summary
from impute_dask.report.page import Report

Rows = list[dict[str, Any]]

_MAX_ROWS = 1_000


class Artifact(NamedTuple):
    kind: str
    """The end of its key."""
    content: Rows | str
    """A table, or Markdown."""
    description: str


def of_run(
    result: Result | FitResult | None, findings: Sequence[Finding] | None, wording: Wording
) -> list[Artifact]:
    """Those that have something to show, the most important first."""
    found = [*_of_output(result, wording)] if isinstance(result, Result) else []
    held = result.held if isinstance(result, Result) else {}
    if findings is not None or held:
        new = findings or []
        older = [f for hold in held.values() for f in hold["checks"] if f not in new]
        found.append(_table("checks", _checks(new, older, wording), _verdict(new, len(held))))
    if isinstance(result, Result) and result.changed:
        pictures = "\n\n".join(starmap(_picture, result.pictures()))
        found += [
            _table("fills", _fills(result.manifest), _headline(result)),
            Artifact("pictures", pictures, "The main pictures of the report"),
        ]
    if isinstance(result, FitResult) or (result and result.changed):
        errors = summary.held_out(result.manifest).records()
        found += [
            _table(
                "convergence", [*_convergence(result.manifest)], "Did each column's fit settle?"
            ),
            _table("held-out-error", errors, "Error on cells hidden from the fit"),
        ]
    return [artifact for artifact in found if artifact.content]


def _of_output(result: Result, wording: Wording) -> Iterator[Artifact]:
    """What every night shows, also an idle one."""
    report = Report(result.manifest, locate(result.output), result.changed, wording)
    place = page.remark(join("The report as a file: ", tag("code", report.place)))
    body = report.body() if result.changed else report.top()
    yield Artifact("report", as_markdown(join(body, place)), _headline(result))
    rows = [
        {
            "partition": hold.partition,
            "since": "this run" if hold.is_new else hold.run,
            "why": wording.text(" ".join(hold.reasons)),
            "what to do": " ".join(map(wording.remedy, hold.remedies)),
        }
        for hold in summary.holds(result.manifest, result.this_run, result.output)
    ]
    yield _table("holds", rows, f"Holding back {counted(len(rows), 'partition')}.")
    if report.trend:
        about = "Each column's missing share over the runs, the worst movers first"
        yield Artifact("trend", as_markdown(report.trend), about)


def _headline(result: Result) -> str:
    return summary.headline(result.manifest, result.this_run)


def _table(kind: str, rows: Rows, description: str) -> Artifact:
    if len(rows) > _MAX_ROWS:
        description += f" The first {_MAX_ROWS:,} rows; manifest.json has all."
    return Artifact(kind, rows[:_MAX_ROWS], description)


def _picture(title: str, svg: str) -> str:
    """The title is a block of code, the only text in which the UI makes no links."""
    image = f"![](data:image/svg+xml;base64,{b64encode(svg.encode()).decode()})"
    return f"~~~\n{' '.join(title.split())}\n~~~\n\n{image}"


def _fills(manifest: Manifest) -> Rows:
    now = manifest["last_run"]["columns"]
    return [
        {
            "column": name,
            "missing now": now[name]["missing"] if name in now else 0,
            "filled now": now[name]["filled"] if name in now else 0,
            "in all": column["filled"],
            "by": ", ".join(dict.fromkeys(str(fill["method"]) for fill in column["fills"])),
            "left": column["unfilled"],
            "why": "; ".join(dict.fromkeys(str(left["reason"]) for left in column["left"])),
        }
        for name, column in manifest["columns"].items()
        if column["missing"]
    ]


def _verdict(findings: Sequence[Finding], held: int) -> str:
    counts = Counter(found["status"] for found in findings)
    numbers = {
        "Failed": counts["failed"],
        "Held back": held,
        "Warnings": counts["warning"],
        "Accepted": counts["accepted"],
    }
    return " ".join(f"{name}: {n:,}." for name, n in numbers.items() if n) or "Every check passed."


def _checks(findings: Sequence[Finding], older: Sequence[Finding], wording: Wording) -> Rows:
    worst_first = sorted(findings, key=lambda found: found["status"] != "failed")
    rows = [(found["status"], found) for found in worst_first]
    rows += [("still held", found) for found in older]
    return [
        {
            "status": status,
            "check": found["check"],
            "partition": found["partition"] or "all",
            "finding": wording.text(found["message"]),
        }
        for status, found in rows
    ] or [{"status": "passed", "check": "all"}]


def _convergence(manifest: Head) -> Iterator[dict[str, Any]]:
    for step in manifest["steps"]:
        for name, column in step.get("convergence", {}).items():
            yield {
                "step": f"{step['step']} ({step['method']})",
                "column": name,
                "converged": "yes" if column["converged"] else "no",
                "sweeps": len(column["change"]),
                "last changes": ", ".join(f"{change:.2g}" for change in column["change"][-6:]),
            }
