"""Reads a job file, and makes Prefect deployments of it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import Flow
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from impute_dask.errors import InputError
from impute_dask.io.location import Location, Place, locate
from impute_dask.orchestration import flows, launch
from impute_dask.pipeline.job import Job, MethodSpec, Reprocess, read_settings
from impute_dask.recipe import jobfile
from impute_dask.recipe.document import SettingPath
from impute_dask.recipe.jobfile import JobFile, Schedule


def deployments(path: Place) -> list[RunnerDeployment]:
    """The job's own deployment, and one that reprocesses its output."""
    location = locate(path)
    source, folder = read_settings(location, "job"), location.parent
    file = jobfile.from_yaml(source, location.name, partial(_problems, folder))
    name = file.name or jobfile.usable_name(os.path.splitext(location.name)[0])
    recipe = _beside(folder, file.recipe) if isinstance(file.recipe, str) else file.recipe
    model = file.model and _beside(folder, file.model)
    job = Job(
        _beside(folder, file.input),
        _beside(folder, file.output),
        MethodSpec(file.method, (), recipe, model, None, file.seed, file.imputations),
        file.engine.options(),
        delta=file.delta,
    )
    if file.imputations and not model:
        job.choice.chains()  # refuses a recipe that draws nothing now, rather than tonight
    again = file.reprocess
    reprocessing = replace(job, reprocess=Reprocess(**again.model_dump(exclude={"schedule"})))
    return [
        _deployment(flows.nightly if file.incremental else flows.impute, name, file, job),
        _deployment(flows.reprocess, name, file, reprocessing),
    ]


def _deployment(flow: Flow[..., Any], name: str, file: JobFile, job: Job) -> RunnerDeployment:
    schedule: Schedule | None = file.reprocess.schedule if job.reprocess else file.schedule
    retrying = {"retries": file.retries, "retry_delay": file.retry_delay}
    return RunnerDeployment.from_flow(
        flow,
        name,
        schedules=[CronSchedule(**schedule.model_dump())] if schedule else [],
        parameters=launch.parameters(flow, job) | retrying,
        tags=["impute-dask"],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _beside(folder: Location, place: str) -> str:
    """A relative path is relative to the job file, wherever `serve` was started."""
    if "://" in place or os.path.isabs(os.path.expanduser(place)):
        return place
    return (folder / place).url


def _problems(folder: Location, document: Mapping[str, Any]) -> Iterator[tuple[SettingPath, str]]:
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
            MethodSpec(recipe=_beside(folder, recipe)).draft()[1].raise_any()
        except InputError as error:
            yield ("recipe",), str(error).replace("\n", "\n  ")
