"""`serve`: runs the deployments of a job file when they are due."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.states import Crashed

from impute_dask.errors import InputError
from impute_dask.orchestration import server
from impute_dask.orchestration.deploying import deployments
from impute_dask.pipeline.job import Place
from impute_dask.storage.location import locate
from impute_dask.storage.reading.listing import list_input

_SILENCE = timedelta(minutes=1)
"""A deployment that nobody has asked about for so long is no longer served."""


def serve(path: Place, port: int | None, say: Callable[[str], None]) -> None:
    """Runs until it is interrupted, and then pauses the schedules."""
    made = deployments(path)
    with server.connected(with_ui=True, port=port) as connection:
        for deployment in made:
            _refuse_namesake(deployment)
        try:
            list_input(locate(made[0].parameters["input"]))
        except (InputError, OSError) as error:  # it may well arrive before the first run
            say(f"Warning: a run would fail now. {error}")
        # One at a time: the deployments share an output, which takes only one writer.
        runner = Runner(limit=1)
        ids = [runner.add_deployment(deployment) for deployment in made]
        for deployment in made:
            say(f"Serving {deployment.full_name}: {_when(deployment)}")
        say(f"Prefect UI: {connection.ui}")
        if connection.password_file:
            say(f"Its password is in {connection.password_file}")
        say("Press Ctrl-C to stop.")
        with suppress(KeyboardInterrupt):
            asyncio.run(runner.start())
        _end_unfinished(ids)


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


def _end_unfinished(deployment_ids: list[Any]) -> None:
    """The runner kills its runs as it stops, and the UI would show them as running for ever."""
    unfinished = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": deployment_ids},
            "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
        }
    )
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=unfinished):
            state: Any = Crashed(message="`serve` was stopped. The next run goes on from here.")
            client.set_flow_run_state(run.id, state, force=True)


def _when(deployment: RunnerDeployment) -> str:
    for scheduled in deployment.schedules or []:
        return f"on the schedule {scheduled.schedule.cron} ({scheduled.schedule.timezone})"  # type: ignore[union-attr]
    return "when you start it in the UI"
