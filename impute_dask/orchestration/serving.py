"""`serve`: turns job files into Prefect deployments, and runs them until Ctrl-C or SIGTERM."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.settings import temporary_settings
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.services import ServiceErrorThresholdExceeded
from pydantic import ValidationError

from impute_dask.errors import ImputeError, InputError
from impute_dask.io.listing import list_input
from impute_dask.io.location import Location, Place, locate
from impute_dask.orchestration import launch, server
from impute_dask.pipeline.job import Job, MethodSpec, read_settings
from impute_dask.recipe import jobfile
from impute_dask.recipe.document import SettingPath
from impute_dask.recipe.jobfile import JobFile

_STALE_AFTER = timedelta(minutes=1)
"""A deployment that no runner has polled for this long is no longer served."""
_POLL_SECONDS = 0.05


def serve(paths: Sequence[Place], port: int | None, say: Callable[[str], None]) -> None:
    """Runs until it is interrupted, and then pauses the schedules."""
    jobs = _read_jobs(paths)
    served = [deployment for job in jobs for deployment in job]
    with server.connected(with_ui=True, port=port) as connection:
        for deployment in served:
            _refuse_name_clash(deployment)
        for first, *_ in jobs:
            try:
                list_input(locate(first.parameters["input"]))
            except (InputError, OSError) as error:  # it may well arrive before the first run
                say(f"Warning: a run of {first.full_name} would fail now. {error}")
        # One at a time: an output takes only one writer, and a local run takes every core.
        runner = Runner(limit=1, pause_on_shutdown=False)
        ids = [runner.add_deployment(deployment) for deployment in served]
        for deployment in served:
            say(f"Serving {deployment.full_name}: {_describe_schedule(deployment)}")
        say(f"Prefect UI: {connection.ui}")
        if connection.password_file:
            say(f"Its password is in {connection.password_file}")
        for handler in logging.getLogger().handlers:
            handler.addFilter(_drop_outage_traceback)
        try:
            _run_until_signalled(runner, lambda: say("Press Ctrl-C to stop."))
            with _few_retries():
                _shut_down(ids)
        except* (httpx.HTTPError, ServiceErrorThresholdExceeded):
            raise ImputeError(
                f"The Prefect server of {connection.ui} no longer answers, so the schedules were "
                "not paused. Start `serve` again once it is back."
            ) from None


def deployments(path: Place) -> list[RunnerDeployment]:
    """The job's own deployment, and one that reprocesses its output."""
    location = locate(path)
    source, folder = read_settings(location, "job"), location.parent
    file = jobfile.from_yaml(source, location.name, partial(_problems, folder))
    name = file.name or jobfile.usable_name(os.path.splitext(location.name)[0])
    values = dict(file) | dict(file.engine) | dict(file.reprocess)
    for option in ("input", "output", "recipe", "model"):
        if isinstance(values[option], str):
            values[option] = _resolve(folder, values[option])
    job = Job.from_options(values)
    if file.imputations and not file.model:
        job.method_spec.chains()  # refuses a recipe that draws nothing now, rather than tonight
    reprocessing = Job.from_options(values | {"incremental": False}, reprocess=True)
    return [_deployment(name, file, job), _deployment(name, file, reprocessing)]


def _read_jobs(paths: Sequence[Place]) -> list[list[RunnerDeployment]]:
    """The deployments of each job. Raises the errors of all files at once."""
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


def _refuse_name_clash(deployment: RunnerDeployment) -> None:
    """Prefect would replace the other job's deployment, and that job would silently end."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        other = client.read_deployment_by_name(deployment.full_name)
        is_served = other.last_polled and datetime.now(UTC) - other.last_polled < _STALE_AFTER
        output = other.parameters.get("output")
        if is_served and not other.paused and output != deployment.parameters["output"]:
            raise InputError(
                f"Another job is being served as {deployment.full_name}, into {output}. Give this "
                "one a `name:` of its own."
            )


def _drop_outage_traceback(record: logging.LogRecord) -> bool:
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


def _describe_schedule(deployment: RunnerDeployment) -> str:
    for scheduled in deployment.schedules or []:
        return f"on the schedule {scheduled.schedule.cron} ({scheduled.schedule.timezone})"  # type: ignore[union-attr]
    return "when you start it in the UI"


def _deployment(name: str, file: JobFile, job: Job) -> RunnerDeployment:
    flow = launch.flow_of(job)
    schedule = file.reprocess.schedule if job.reprocess else file.schedule
    retrying = {"retries": file.retries, "retry_delay": file.retry_delay}
    return RunnerDeployment.from_flow(
        flow,
        name,
        schedules=[CronSchedule(**schedule.model_dump())] if schedule else [],
        parameters=launch.parameters(flow, job) | retrying,
        tags=["impute-dask"],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _resolve(folder: Location, place: str) -> str:
    """A relative path is relative to the job file, wherever `serve` was started."""
    if "://" in place or os.path.isabs(os.path.expanduser(place)):
        return place
    return (folder / place).url


def _problems(folder: Location, document: Mapping[str, Any]) -> Iterator[tuple[SettingPath, str]]:
    """Errors in a job file's cron expressions, and in the recipe file that it names."""
    for path in (("schedule",), ("reprocess", "schedule")):
        cron: Any = document
        for part in path:
            cron = cron.get(part) if isinstance(cron, dict) else None
        setting = (*path, "cron") if isinstance(cron, dict) else path
        cron = cron.get("cron") if isinstance(cron, dict) else cron
        try:
            if isinstance(cron, str):
                CronSchedule(cron=cron)
        except ValidationError:
            yield setting, f'{cron!r} is no cron expression. "30 2 * * *" is every night at 02:30.'
    if isinstance(recipe := document.get("recipe"), str):
        try:
            MethodSpec(recipe=_resolve(folder, recipe)).parse_recipe()[1].raise_any()
        except InputError as error:
            yield ("recipe",), str(error).replace("\n", "\n  ")


def _run_until_signalled(runner: Runner, ready: Callable[[], None]) -> None:
    """Run until Ctrl-C or SIGTERM. `ready` is called once a signal would stop it cleanly."""
    with _sigint_blocked_in_children():
        asyncio.run(_run(runner, ready))


def _few_retries() -> AbstractContextManager[object]:
    """Whoever stops `serve` should wait seconds for a server that is down, not minutes."""
    return temporary_settings({"client.max_retries": 2})


async def _run(runner: Runner, ready: Callable[[], None]) -> None:
    running, signalled = asyncio.create_task(runner.start()), asyncio.Event()
    running.add_done_callback(lambda _: signalled.set())
    # The runner sets a handler as it starts, which exits at once on a second signal.
    await asyncio.sleep(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    ready()
    await signalled.wait()
    while not (runner.started or running.done()):
        await asyncio.sleep(_POLL_SECONDS)
    if not running.done():
        with _few_retries():
            await runner.astop()
    await running


@contextmanager
def _sigint_blocked_in_children() -> Iterator[None]:
    """A terminal sends Ctrl-C to the processes of the flow runs too, which die with a traceback.

    They inherit this thread's signal mask, so it is blocked here and left to another thread.
    """
    ended = threading.Event()
    threading.Thread(target=ended.wait, name="signals", daemon=True).start()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        ended.set()
