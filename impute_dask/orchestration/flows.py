"""Flows around the pipeline: a Prefect task for each stage, and plain Dask inside it."""

from collections.abc import Callable
from typing import Any, TypeVar

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE

from impute_dask.engine import EngineOptions
from impute_dask.pipeline import run as pipeline
from impute_dask.pipeline.job import Choice, Job
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.pipeline.watcher import Watcher

T = TypeVar("T")


class FlowWatcher(Watcher):
    def stage(self, name: str, work: Callable[[], T]) -> T:
        # The result stays in this process: Prefect would otherwise search or store a whole model.
        results: list[T] = []

        @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        def stage() -> None:
            results.append(work())

        stage()
        return results[0]

    def dashboard(self, url: str) -> None:
        get_run_logger().info("Dask dashboard: %s", url)


@flow(name="impute", persist_result=False)
def impute(
    input: str,
    output: str,
    recipe: dict[str, Any] | str | None = None,
    model: str | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    engine: EngineOptions | None = None,
) -> Result:
    """Fit, fill and audit one dataset."""
    choice = Choice(recipe=recipe, model=model, seed=seed)
    return pipeline.run(
        Job(input, output, choice, engine or EngineOptions(), overwrite), FlowWatcher()
    )


@flow(name="fit", persist_result=False)
def fit(
    input: str,
    folder: str,
    recipe: dict[str, Any] | str | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    engine: EngineOptions | None = None,
) -> FitResult:
    """Fit a model and save it."""
    choice = Choice(recipe=recipe, seed=seed)
    return pipeline.fit(
        Job(input, folder, choice, engine or EngineOptions(), overwrite), FlowWatcher()
    )
