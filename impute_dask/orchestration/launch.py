"""Starts a flow for a job, on the configured Prefect server or else on an embedded one."""

from typing import Any

from impute_dask.orchestration import flows
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.storage.location import locate


def run(job: Job) -> Result:
    model = job.choice.model and locate(job.choice.model).url
    parameters: dict[str, Any] = _shared(job) | {"model": model}
    return flows.impute(locate(job.input).url, locate(job.output).url, **parameters)


def fit(job: Job) -> FitResult:
    return flows.fit(locate(job.input).url, locate(job.output).url, **_shared(job))


def _shared(job: Job) -> dict[str, Any]:
    """Prefect stores parameters, so a recipe's mistakes and any credentials are refused first."""
    document = None
    if job.choice.model is None:
        recipe, mistakes = job.choice.draft()
        mistakes.raise_any()
        document = recipe.document()
    return {
        "recipe": document,
        "seed": job.choice.seed,
        "overwrite": job.overwrite,
        "engine": job.engine,
    }
