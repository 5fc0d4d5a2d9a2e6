"""`serve`: runs the deployments of job files when they are due."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.states import Crashed
from prefect.utilities.services import ServiceErrorThresholdExceeded

from impute_dask.errors import ImputeError, InputError
from impute_dask.io.listing import list_input
from impute_dask.io.location import Place, locate
from impute_dask.orchestration import server
from impute_dask.orchestration.deploying import deployments
from impute_dask.orchestration.stopping import few_retries, run_until_signalled

_SILENCE = timedelta(minutes=1)
"""A deployment that nobody has asked about for so long is no longer served."""


def serve(paths: Sequence[Place], port: int | None, say: Callable[[str], None]) -> None:
    """Runs until it is interrupted, and then pauses the schedules."""
    jobs = _read(paths)
    made = [deployment for job in jobs for deployment in job]
    with server.connected(with_ui=True, port=port) as connection:
        for deployment in made:
            _refuse_namesake(deployment)
        for first, *_ in jobs:
            try:
                list_input(locate(first.parameters["input"]))
            except (InputError, OSError) as error:  # it may well arrive before the first run
                say(f"Warning: a run of {first.full_name} would fail now. {error}")
        # One at a time: an output takes only one writer, and a local run takes every core.
        runner = Runner(limit=1, pause_on_shutdown=False)
        ids = [runner.add_deployment(deployment) for deployment in made]
        for deployment in made:
            say(f"Serving {deployment.full_name}: {_when(deployment)}")
        say(f"Prefect UI: {connection.ui}")
        if connection.password_file:
            say(f"Its password is in {connection.password_file}")
        for handler in logging.getLogger().handlers:
            handler.addFilter(_shorten_outages)
        try:
            run_until_signalled(runner, lambda: say("Press Ctrl-C to stop."))
            with few_retries():
                _shut_down(ids)
        except* (httpx.HTTPError, ServiceErrorThresholdExceeded):
            raise ImputeError(
                f"The Prefect server of {connection.ui} no longer answers, so the schedules were "
                "not paused. Start `serve` again once it is back."
            ) from None


def _read(paths: Sequence[Place]) -> list[list[RunnerDeployment]]:
    """The deployments of each job. Raises the mistakes of all files at once."""
    jobs, errors, files = [], [], dict[str, Place]()
    for path in paths:
        try:
            jobs.append(deployments(path))
        except InputError as error:
            errors.append(str(error))
            continue
        if (name := jobs[-1][0].name) in files:
            errors.append(
                f"{files[name]} and {path} are both named {name!r}. Give one a `name:` of its own."
            )
        files[name] = path
    if errors:
        raise InputError("\n".join(errors))
    return jobs


def _refuse_namesake(deployment: RunnerDeployment) -> None:
    """Prefect would replace the other job's deployment, and that job would silently end."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        other = client.read_deployment_by_name(deployment.full_name)
        is_served = other.last_polled and datetime.now(UTC) - other.last_polled < _SILENCE
        output = other.parameters.get("output")
        if is_served and not other.paused and output != deployment.parameters["output"]:
            raise InputError(
                f"Another job is being served as {deployment.full_name}, into {output}. Give this "
                "one a `name:` of its own."
            )


def _shorten_outages(record: logging.LogRecord) -> bool:
    """The runner logs a lost connection with a traceback, also where it only warns."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, httpx.TransportError) or record.levelno == logging.WARNING:
        record.exc_info = record.exc_text = None
    return True


def _shut_down(deployment_ids: list[Any]) -> None:
    """Pause the schedules, and end the killed runs, which the UI would show as running for ever."""
    unfinished = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": deployment_ids},
            "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
        }
    )
    with get_client(sync_client=True) as client:
        for deployment_id in deployment_ids:
            client.pause_deployment(deployment_id)
        for run in client.read_flow_runs(flow_run_filter=unfinished):
            state: Any = Crashed(message="`serve` was stopped. The next run goes on from here.")
            client.set_flow_run_state(run.id, state, force=True)


def _when(deployment: RunnerDeployment) -> str:
    for scheduled in deployment.schedules or []:
        return f"on the schedule {scheduled.schedule.cron} ({scheduled.schedule.timezone})"  # type: ignore[union-attr]
    return "when you start it in the UI"
