"""The events that Prefect's automations can act on, and their delivery (the outbox pattern).

`emit_event` sends in the background and drops what it cannot send. Here the server acknowledges
each batch, and a batch that it has not acknowledged waits in the output folder, with the run's
final state, for a later run. Prefect knows an event by its id, so sending one twice does no harm.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.events import Event, RelatedResource, Resource
from prefect.events.related import related_resources_from_run_context
from prefect.exceptions import ObjectNotFound
from prefect.settings import temporary_settings
from prefect.states import State
from prefect.utilities.asyncutils import run_coro_as_sync
from pydantic import BaseModel

from impute_dask.incremental.remedies import AdviceFormatter
from impute_dask.io.listing import CONTROL_FOLDER
from impute_dask.io.location import Location
from impute_dask.io.manifest import CheckResult
from impute_dask.pipeline.check.checks import format_finding
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.report import summary
from impute_dask.retry import retried

_MAX_LISTED = 50

logger = logging.getLogger(__name__)


class RunEnd(BaseModel):
    """How a flow run ended."""

    flow_run: UUID
    state: StateType
    message: str | None
    events: list[Event]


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
    findings: Sequence[CheckResult] | None,
    wording: AdviceFormatter,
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


def deliver(output: Location, run_end: RunEnd) -> bool:
    """Send the events, and say whether the server has them. The flow itself sets the state."""
    with suppress(httpx.HTTPError), temporary_settings({"client.max_retries": 0}):
        _send(run_end)
        return True
    # Saved before the attempt with retries, during which this process may be stopped.
    file = _outbox(output) / f"{run_end.flow_run}.json"
    try:
        retried(lambda: file.write(run_end.model_dump_json().encode()))
        note = f"They are saved in {file}, and the next flow run on this output sends them."
    except OSError as error:
        note = f"Nor could they be saved: {error}"
    try:
        _send(run_end)
    except httpx.HTTPError as error:
        logger.warning(
            "Prefect did not take this run's events (%s). %s", type(error).__name__, note
        )
        return False
    with suppress(OSError):
        file.unlink()
    return True


def deliver_saved(output: Location) -> None:
    """Send the events that earlier runs saved, and correct their states."""
    folder = _outbox(output)
    for file in (folder / name for name in sorted(folder.files()) if name.endswith(".json")):
        try:
            run_end = RunEnd.model_validate_json(file.read())
            _send(run_end)
            _set_state(run_end)
        except (httpx.HTTPError, ValueError) as error:
            logger.warning("Could not send %s to Prefect (%s).", file, type(error).__name__)
        else:
            file.unlink()
            logger.info("Sent the events that flow run %s could not send", run_end.flow_run)


def _of_checks(
    findings: Sequence[CheckResult], wording: AdviceFormatter
) -> Iterator[tuple[str, dict[str, Any]]]:
    counts = Counter(finding["status"] for finding in findings)
    yield "checks.finished", {s: counts[s] for s in ("failed", "warning", "accepted")}
    for name, status in (("checks.failed", "failed"), ("checks.warned", "warning")):
        if listed := [finding for finding in findings if finding["status"] == status][:_MAX_LISTED]:
            message = wording.text("\n".join(map(format_finding, listed)))
            yield name, {"checks": listed, "message": message}


def _of_result(result: Result, wording: AdviceFormatter) -> Iterator[tuple[str, dict[str, Any]]]:
    manifest, record = result.manifest, result.this_run
    holds = summary.holds(manifest, record, result.output)[:_MAX_LISTED]
    held = [hold.partition for hold in holds]
    if holds:
        lines = []
        for hold in holds:
            lines.append(f"{hold.title}. {wording.text(' '.join(hold.reasons[:1]))}")
            lines += map(wording.remedy, hold.remedies)
        yield "partitions.held", {"held": held, "message": "\n".join(lines)}
    this_run = record and {
        name: value[:_MAX_LISTED] if isinstance(value, list) else value
        for name, value in record.items()
        if name != "columns"
    }
    payload = {"changed": result.changed, "message": summary.brief(manifest, record)}
    yield "run.finished", payload | {"this_run": this_run, "counts": result.counts, "held": held}


def _outbox(output: Location) -> Location:
    return output / f"{CONTROL_FOLDER}/outbox"


def _send(run_end: RunEnd) -> None:
    with get_client(sync_client=True) as client:
        client.request("POST", "/events", json=run_end.model_dump(mode="json")["events"])


def _set_state(run_end: RunEnd) -> None:
    """A run that lost its server shows as running for ever, or as crashed."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        if client.read_flow_run(run_end.flow_run).state_type != run_end.state:
            state: State = State(type=run_end.state, message=run_end.message)
            client.set_flow_run_state(run_end.flow_run, state, force=True)
