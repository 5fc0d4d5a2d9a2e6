"""What runs and artifacts are called in the UI."""

import os
import re
from contextlib import suppress
from hashlib import sha256
from zoneinfo import ZoneInfo

from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import ArtifactSort
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound

from impute_dask.errors import InputError
from impute_dask.io.location import locate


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


def key_prefix(output: str) -> str:
    """Begins the artifact keys of every run into one output, so that the UI lines up versions.

    It is the name of the output's folder, unless another output has that name's keys already.
    """
    short = _slug(_last_part(output))
    try:
        url = locate(output).url
    except InputError:  # the run is about to say so
        return short
    parent = _last_part(url.rpartition("/")[0])
    long = f"{_slug(parent)}-{short}-{sha256(os.fsencode(url)).hexdigest()[:6]}".lstrip("-")
    return long if _user(long) or _user(short) not in (None, url) else short


def artifact_key(prefix: str, kind: str) -> str:
    return f"{prefix}-{kind}".lstrip("-")


def _user(prefix: str) -> str | None:
    """The output of the last run that had these keys. Each run begins with a progress bar."""
    wanted = ArtifactFilter.model_validate({"key": {"any_": [artifact_key(prefix, "progress")]}})
    with suppress(ObjectNotFound, InputError, KeyError), get_client(sync_client=True) as client:
        found = client.read_artifacts(
            artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC, limit=1
        )
        if found and found[0].flow_run_id:
            return locate(client.read_flow_run(found[0].flow_run_id).parameters["output"]).url
    return None


def _slug(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower())[:40]


def _last_part(output: str) -> str:
    return output.rstrip("/").rpartition("/")[2].partition("?")[0].rpartition("@")[2]
