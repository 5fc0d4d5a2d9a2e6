"""What a run leaves in the UI: fills for each column, checks, and how well the models did.

Users' names and values go into table cells, which the UI shows as plain text, and into pictures
and their titles. Descriptions are Markdown, and hold nothing but our words and numbers.
"""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from impute_dask.drawing.figures import counted
from impute_dask.orchestration.naming import artifact_key
from impute_dask.pipeline.publishing.report import grids
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.storage.output.manifest import Finding, Head, Manifest
from impute_dask.table.changes import Action

Rows = list[dict[str, Any]]

_MOST_ROWS = 1_000


def headline(outcome: Result | Imputations | FitResult) -> str:
    if isinstance(outcome, FitResult):
        return "Saved the model."
    if isinstance(outcome, Imputations):
        return f"{len(outcome)} imputations. In the first: {headline(outcome[0])}"
    if not outcome.changed:
        return "Nothing has changed, so nothing was written."
    cells, files = _filled_now(outcome.manifest).total(), counted(outcome.counts["files"], "file")
    return f"Filled {counted(cells, 'cell')} in {outcome.counts['files_written']:,} of {files}."


def create(
    output: str, result: Result | FitResult | None, findings: Sequence[Finding] | None
) -> None:
    def table(what: str, rows: Rows, description: str) -> None:
        if len(rows) > _MOST_ROWS:
            description += f" The first {_MOST_ROWS:,} rows; manifest.json has all."
        if rows:
            create_table_artifact(rows[:_MOST_ROWS], artifact_key(what, output), description)

    if findings is not None:
        held = result.manifest["held"] if isinstance(result, Result) else {}
        older = [f for hold in held.values() for f in hold["checks"] if f not in findings]
        table("checks", _checks(findings, older), _verdict(findings, len(held)))
    if isinstance(result, Result) and result.changed:
        table("fills", _fills(result.manifest), headline(result))
        if pictures := "\n\n".join(starmap(_picture, result.pictures())):
            about = "The main pictures of report.html"
            create_markdown_artifact(pictures, artifact_key("pictures", output), about)
    if isinstance(result, FitResult) or (result and result.changed):
        table(
            "convergence",
            list(_convergence(result.manifest)),
            "Did each column's fit settle?",
        )
        table(
            "held-out-error",
            grids.held_out(result.manifest).records(),
            "Error on cells hidden from the fit",
        )


def _picture(title: str, svg: str) -> str:
    """The title is a block of code, the only text in which the UI makes no links."""
    image = f"![](data:image/svg+xml;base64,{b64encode(svg.encode()).decode()})"
    return f"~~~\n{' '.join(title.split())}\n~~~\n\n{image}"


def _filled_now(manifest: Manifest) -> Counter[str | None]:
    filled: Counter[str | None] = Counter()
    for file in manifest["files"]:
        if file["run"] == manifest["run"]:
            for column, outcome, _, _, cells in file["tally"]:
                filled[column] += cells * (outcome == Action.FILLED)
    return filled


def _fills(manifest: Manifest) -> Rows:
    now = _filled_now(manifest)
    return [
        {
            "column": name,
            "filled now": now[name],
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


def _checks(findings: Sequence[Finding], older: Sequence[Finding]) -> Rows:
    worst_first = sorted(findings, key=lambda found: found["status"] != "failed")
    rows = [(found["status"], found) for found in worst_first]
    rows += [("still held", found) for found in older]
    return [
        {
            "status": status,
            "check": found["check"],
            "partition": found["partition"] or "all",
            "finding": found["message"],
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
