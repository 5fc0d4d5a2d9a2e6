"""Runs a job of the command line as a flow, here and now."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import httpx
from prefect import Flow

from impute_dask.errors import ImputeError
from impute_dask.io.location import Place, locate, refuse_credentials
from impute_dask.orchestration import conducting, flows, server
from impute_dask.orchestration.parameters import recipe_text
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.result import FitResult, Imputations, Result


def run(job: Job) -> Result | Imputations:
    flow = flows.reprocess if job.reprocess else flows.nightly if job.incremental else flows.impute
    return _launch(flow, job)


def fit(job: Job) -> FitResult:
    return _launch(flows.fit, job)


def parameters(flow: Flow[..., Any], job: Job) -> dict[str, Any]:
    """Prefect stores and shows parameters, so any that holds credentials is refused here."""
    choice = job.choice
    refuse_credentials(job.engine.scheduler or "")
    recipe: Any = choice.recipe
    if isinstance(recipe, str | os.PathLike):
        recipe = _url(recipe)  # the flow reads the file, and so knows the line of each mistake
    elif recipe is not None:
        recipe = recipe_text(recipe if isinstance(recipe, Mapping) else recipe.document())
    given = {
        "input": _url(job.input),
        "output": _url(job.output),
        "method": choice.method,
        "options": list(choice.options) or None,
        "recipe": recipe,
        "model": _url(choice.model),
        "target": choice.target,
        "seed": choice.seed,
        "imputations": choice.imputations,
        "accept": list(job.accept) or None,
        "delta": job.delta,
        "overwrite": job.overwrite,
        "engine": {name: v for name, v in asdict(job.engine).items() if v is not None},
        **(asdict(job.reprocess) if job.reprocess else {}),
    }
    return {
        name: value
        for name, value in given.items()
        if value is not None and name in flow.parameters.properties
    }


def _url(place: Place | None) -> str | None:
    return None if place is None else locate(place).url


def _is_printed(record: logging.LogRecord, has_ui: bool) -> bool:
    """The command line tells of a failure itself, once, and shows no link that leads nowhere."""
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
        ended: list[Any] = []
        token = conducting.outcomes.set(ended)
        try:
            state = flow(**given, return_state=True)
        except httpx.HTTPError as error:
            return _without_server(ended, error)
        finally:
            conducting.outcomes.reset(token)
        if state.is_cancelled():
            raise ImputeError("The run was cancelled in Prefect. Run it again to go on.")
        return state.result()


def _without_server(ended: list[Any], error: httpx.HTTPError) -> Any:
    """A run whose work is done ends as it would have with the server."""
    if not ended:
        raise ImputeError(f"The Prefect server failed: {error!r}. Run again to resume.") from None
    if isinstance(ended[0], Exception):
        raise ended[0] from None
    return ended[0]
