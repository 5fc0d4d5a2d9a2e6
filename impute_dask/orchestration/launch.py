"""Runs a job from the command line as a flow, in this process."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import httpx
from prefect import Flow

from impute_dask.errors import ImputeError
from impute_dask.io.location import locate, refuse_credentials
from impute_dask.orchestration import flows, runner, server
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.recipe import Recipe


def run(job: Job) -> Result | Imputations:
    return _launch(flow_of(job), job)


def fit(job: Job) -> FitResult:
    return _launch(flows.fit, job)


def flow_of(job: Job) -> Flow[..., Any]:
    return flows.reprocess if job.reprocess else flows.nightly if job.incremental else flows.impute


def parameters(flow: Flow[..., Any], job: Job) -> dict[str, Any]:
    """A job as a flow's parameters. Prefect stores and shows them, so credentials are refused."""
    refuse_credentials(job.engine.scheduler or "")
    given = vars(job) | vars(job.method_spec) | (vars(job.reprocess) if job.reprocess else {})
    given["engine"] = {name: value for name, value in vars(job.engine).items() if value is not None}
    for name in ("options", "accept"):
        given[name] = list(given[name]) or None
    # A recipe file is left for the flow to read, which then knows the line of each error.
    for name in ("input", "output", "recipe", "model"):
        if isinstance(value := given[name], Recipe | Mapping):
            given[name] = flows.recipe_text(
                value.document() if isinstance(value, Recipe) else value
            )
        elif value is not None:
            given[name] = locate(value).url
    return {
        name: value
        for name, value in given.items()
        if value is not None and name in flow.parameters.properties
    }


def _is_printed(record: logging.LogRecord, has_ui: bool) -> bool:
    """Drop failures, which the command line reports itself, and links if there is no UI."""
    if record.name not in ("prefect.flow_runs", "prefect.task_runs"):
        return True
    unwanted = ("Finished in state Failed", *([] if has_ui else ["View at"]))
    return record.levelno < logging.ERROR and not record.getMessage().startswith(unwanted)


def _launch(flow: Flow[..., Any], job: Job) -> Any:
    given = parameters(flow, job)
    with server.connected() as connection:
        for handler in logging.getLogger().handlers:
            handler.addFilter(partial(_is_printed, has_ui=connection.ui is not None))
        given["engine"]["dashboard"] = connection.ui is not None
        outcomes: list[Any] = []
        token = runner.outcomes.set(outcomes)
        try:
            state = flow(**given, return_state=True)
        except httpx.HTTPError as error:
            return _without_server(outcomes, error)
        finally:
            runner.outcomes.reset(token)
        if state.is_cancelled():
            raise ImputeError("The run was cancelled in Prefect. Run it again to go on.")
        return state.result()


def _without_server(outcomes: list[Any], error: httpx.HTTPError) -> Any:
    """A run whose work is done ends as it would have with the server."""
    if not outcomes:
        raise ImputeError(f"The Prefect server failed: {error!r}. Run again to resume.") from None
    if isinstance(outcomes[0], Exception):
        raise outcomes[0] from None
    return outcomes[0]
