"""The events that Prefect's automations can act on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from prefect import get_client
from prefect.events import Event, RelatedResource, Resource
from prefect.events.related import related_resources_from_run_context
from prefect.utilities.asyncutils import run_coro_as_sync

from impute_dask.incremental.remedies import Wording
from impute_dask.io.location import Location
from impute_dask.io.manifest import Finding
from impute_dask.pipeline.check.checks import format_finding
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.report import summary

_MAX_LISTED = 50


def related_resources() -> list[RelatedResource]:
    """The flow run, its flow, deployment and tags, by which an automation picks its events."""

    async def ask() -> list[RelatedResource]:
        async with get_client() as client:
            return await related_resources_from_run_context(client)

    return run_coro_as_sync(ask()) or []


def of_run(
    output: Location,
    related: list[RelatedResource],
    result: Result | FitResult | None,
    findings: Sequence[Finding] | None,
    wording: Wording,
) -> list[Event]:
    """`findings` is None if no check ran, and `result` if nothing was published."""
    payloads = [
        *(_of_checks(findings, wording) if findings is not None else ()),
        *(_of_result(result, wording) if isinstance(result, Result) else ()),
    ]
    resource = Resource(
        {
            "prefect.resource.id": f"impute-dask.output.{output.url}"[:500],
            "prefect.resource.name": output.name,
        }
    )
    return [
        Event(
            event=f"impute-dask.{name}",
            resource=resource,
            related=related,
            payload={"output": output.url} | payload,
        )
        for name, payload in payloads
    ]


def _of_checks(
    findings: Sequence[Finding], wording: Wording
) -> Iterator[tuple[str, dict[str, Any]]]:
    counts = Counter(found["status"] for found in findings)
    yield "checks.finished", {s: counts[s] for s in ("failed", "warning", "accepted")}
    for name, status in (("checks.failed", "failed"), ("checks.warned", "warning")):
        if some := [found for found in findings if found["status"] == status][:_MAX_LISTED]:
            yield (
                name,
                {"checks": some, "message": wording.text("\n".join(map(format_finding, some)))},
            )


def _of_result(result: Result, wording: Wording) -> Iterator[tuple[str, dict[str, Any]]]:
    manifest, record = result.manifest, result.this_run
    holds = summary.holds(manifest, record, result.output)[:_MAX_LISTED]
    held = [hold.partition for hold in holds]
    if holds:
        lines = [
            line
            for hold in holds
            for line in (
                f"{hold.title}. {wording.text(' '.join(hold.reasons[:1]))}",
                *map(wording.remedy, hold.remedies),
            )
        ]
        yield "partitions.held", {"held": held, "message": "\n".join(lines)}
    own = record and {
        name: value[:_MAX_LISTED] if isinstance(value, list) else value
        for name, value in record.items()
        if name != "columns"
    }
    said = {"changed": result.changed, "message": summary.brief(manifest, record)}
    yield "run.finished", said | {"this_run": own, "counts": result.counts, "held": held}
