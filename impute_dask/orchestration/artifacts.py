"""The Prefect artifacts of a run (report, holds, checks, fills, model quality), and their keys.

Users' names and values go into table cells, which the UI shows as plain text, into pictures and
into escaped HTML. Descriptions are Markdown, and hold only our own words and numbers.
"""

import os
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import starmap
from typing import Any, NamedTuple

from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import ArtifactSort
from prefect.exceptions import ObjectNotFound

from impute_dask.drawing import page
from impute_dask.drawing.page import as_markdown, join, tag
from impute_dask.drawing.text import counted
from impute_dask.errors import InputError
from impute_dask.incremental.remedies import AdviceFormatter
from impute_dask.io.location import locate
from impute_dask.io.manifest import CheckResult, Manifest, ManifestHeader
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.report import summary
from impute_dask.report.page import Report

Rows = list[dict[str, Any]]

_MAX_ROWS = 1_000


class Artifact(NamedTuple):
    kind: str
    """The suffix of its key."""
    content: Rows | str
    """A table, or Markdown."""
    description: str


def of_run(
    result: Result | FitResult | None,
    findings: Sequence[CheckResult] | None,
    wording: AdviceFormatter,
) -> list[Artifact]:
    """The artifacts that are not empty, the most important first."""
    artifacts = [*_of_output(result, wording)] if isinstance(result, Result) else []
    held = result.held if isinstance(result, Result) else {}
    if findings is not None or held:
        new = findings or []
        older = [f for hold in held.values() for f in hold["checks"] if f not in new]
        artifacts.append(_table("checks", _checks(new, older, wording), _verdict(new, len(held))))
    if isinstance(result, Result) and result.changed:
        pictures = "\n\n".join(starmap(_picture, result.pictures()))
        artifacts += [
            _table("fills", _fills(result.manifest), _headline(result)),
            Artifact("pictures", pictures, "The main pictures of the report"),
        ]
    if isinstance(result, FitResult) or (result and result.changed):
        errors = summary.held_out(result.manifest).records()
        convergence = list(_convergence(result.manifest))
        artifacts += [
            _table("convergence", convergence, "Did each column's fit converge?"),
            _table("held-out-error", errors, "Error on cells hidden from the fit"),
        ]
    return [artifact for artifact in artifacts if artifact.content]


def key_prefix(output: str) -> str:
    """The prefix of the artifact keys of all runs into one output, so the UI groups versions.

    It is the name of the output's folder, unless another output already uses those keys.
    """
    short = _slug(output_name(output))
    try:
        url = locate(output).url
    except InputError:  # the run is about to say so
        return short
    parent = output_name(url.rpartition("/")[0])
    long = f"{_slug(parent)}-{short}-{sha256(os.fsencode(url)).hexdigest()[:6]}".lstrip("-")
    return long if _output_using(long) or _output_using(short) not in (None, url) else short


def artifact_key(prefix: str, kind: str) -> str:
    return f"{prefix}-{kind}".lstrip("-")


def output_name(output: str) -> str:
    """The last part of a path or URL, without a query or credentials."""
    return output.rstrip("/").rpartition("/")[2].partition("?")[0].rpartition("@")[2]


def _of_output(result: Result, wording: AdviceFormatter) -> Iterator[Artifact]:
    """What every run shows, even one that changed nothing."""
    report = Report(result.manifest, locate(result.output), result.changed, wording)
    place = page.caption(join("The report as a file: ", tag("code", report.place)))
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
        description = "Each column's missing share over the runs, the largest changes first"
        yield Artifact("trend", as_markdown(report.trend), description)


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


def _verdict(findings: Sequence[CheckResult], held: int) -> str:
    counts = Counter(finding["status"] for finding in findings)
    numbers = {
        "Failed": counts["failed"],
        "Held back": held,
        "Warnings": counts["warning"],
        "Accepted": counts["accepted"],
    }
    return " ".join(f"{name}: {n:,}." for name, n in numbers.items() if n) or "Every check passed."


def _checks(
    findings: Sequence[CheckResult], older: Sequence[CheckResult], wording: AdviceFormatter
) -> Rows:
    worst_first = sorted(findings, key=lambda finding: finding["status"] != "failed")
    rows = [(finding["status"], finding) for finding in worst_first]
    rows += [("still held", finding) for finding in older]
    return [
        {
            "status": status,
            "check": finding["check"],
            "partition": finding["partition"] or "all",
            "finding": wording.text(finding["message"]),
        }
        for status, finding in rows
    ] or [{"status": "passed", "check": "all"}]


def _convergence(manifest: ManifestHeader) -> Iterator[dict[str, Any]]:
    for step in manifest["steps"]:
        for name, column in step.get("convergence", {}).items():
            yield {
                "step": f"{step['step']} ({step['method']})",
                "column": name,
                "converged": "yes" if column["converged"] else "no",
                "sweeps": len(column["change"]),
                "last changes": ", ".join(f"{change:.2g}" for change in column["change"][-6:]),
            }


def _output_using(prefix: str) -> str | None:
    """The output of the last run that had these keys. Each run begins with a progress bar."""
    wanted = ArtifactFilter.model_validate({"key": {"any_": [artifact_key(prefix, "progress")]}})
    with suppress(ObjectNotFound, InputError, KeyError), get_client(sync_client=True) as client:
        latest = client.read_artifacts(
            artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC, limit=1
        )
        if latest and latest[0].flow_run_id:
            return locate(client.read_flow_run(latest[0].flow_run_id).parameters["output"]).url
    return None


def _slug(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower())[:40]
