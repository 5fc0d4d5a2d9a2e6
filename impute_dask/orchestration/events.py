"""The events that Prefect's automations can act on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from prefect.events import emit_event

from impute_dask.pipeline.checking.checks import spell
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import Finding

_MOST_LISTED = 50


def emit(
    output: Location, result: Result | FitResult | None, findings: Sequence[Finding] | None
) -> None:
    """`findings` is None if no check ran, and `result` if nothing was published."""

    def send(event: str, payload: dict[str, Any]) -> None:
        resource = {
            "prefect.resource.id": f"impute-dask.output.{output.url}"[:500],
            "prefect.resource.name": output.name,
        }
        emit_event(f"impute-dask.{event}", resource, payload={"output": output.url} | payload)

    if findings is not None:
        counts = Counter(found["status"] for found in findings)
        send("checks.finished", {s: counts[s] for s in ("failed", "warning", "accepted")})
        for event, status in (("checks.failed", "failed"), ("checks.warned", "warning")):
            if some := [found for found in findings if found["status"] == status][:_MOST_LISTED]:
                send(event, {"checks": some, "message": "\n".join(map(spell, some))})
    if isinstance(result, Result):
        held = list(result.manifest["held"])[:_MOST_LISTED]
        send("run.finished", {"changed": result.changed, "counts": result.counts, "held": held})
