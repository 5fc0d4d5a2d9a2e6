"""What runs and artifacts are called in the UI."""

import re
from zoneinfo import ZoneInfo

from prefect import get_client
from prefect.context import FlowRunContext


def run_name() -> str:
    """The job or else the output, and the time by the schedule's clock: sales 2026-03-01 02:30."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    run, subject, zone = context.flow_run, _last_part((context.parameters or {})["output"]), None
    if run.deployment_id:
        with get_client(sync_client=True) as client:
            deployment = client.read_deployment(run.deployment_id)
        zones = (getattr(own.schedule, "timezone", None) for own in deployment.schedules)
        subject, zone = deployment.name, next(map(ZoneInfo, filter(None, zones)), None)
    assert run.expected_start_time
    return f"{subject} {run.expected_start_time.astimezone(zone):%Y-%m-%d %H:%M}"


def artifact_key(what: str, output: str) -> str:
    """The same for every run into one output, so that the UI lines up their versions."""
    subject = re.sub("[^a-z0-9]+", "-", _last_part(output).lower())[:40]
    return f"{subject}-{what}".lstrip("-")


def _last_part(output: str) -> str:
    return output.rstrip("/").rpartition("/")[2].partition("?")[0].rpartition("@")[2]
