"""The flows. Each builds a job from its parameters, and hands it to the pipeline."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from prefect import flow
from prefect.states import State

from impute_dask.orchestration import parameters as p
from impute_dask.orchestration.conducting import AnyResult, conduct
from impute_dask.orchestration.naming import run_name
from impute_dask.pipeline import run as pipeline
from impute_dask.pipeline.job import Job, MethodSpec, Reprocess
from impute_dask.pipeline.run import run_job
from impute_dask.progress import ProgressCallback
from impute_dask.recipe.jobfile import EngineSettings, Retries, RetryDelay
from impute_dask.version import __version__

_THIS_MACHINE = EngineSettings()
_flow = partial(flow, flow_run_name=run_name, version=__version__, persist_result=False)


@_flow
def impute(
    input: p.Input,
    output: p.Output,
    method: p.Method = "",
    options: p.Options = (),
    recipe: p.Recipe = "",
    model: p.Model = "",
    target: p.Target = "",
    seed: p.Seed = None,
    imputations: p.Imputations = None,
    accept: p.Accept = (),
    delta: p.Delta = None,
    overwrite: p.Overwrite = False,
    engine: EngineSettings = _THIS_MACHINE,
    retries: Retries = 0,
    retry_delay: RetryDelay = 60,
) -> State[AnyResult]:
    """Fit, fill and audit one dataset. If a check fails, nothing is published."""
    return _run(run_job, locals())


@_flow
def nightly(
    input: p.Input,
    output: p.Output,
    accept: p.Accept = (),
    method: p.Method = "",
    options: p.Options = (),
    recipe: p.Recipe = "",
    model: p.Model = "",
    target: p.Target = "",
    seed: p.Seed = None,
    imputations: p.Imputations = None,
    delta: p.Delta = None,
    overwrite: p.Overwrite = False,
    engine: EngineSettings = _THIS_MACHINE,
    retries: Retries = 0,
    retry_delay: RetryDelay = 60,
) -> State[AnyResult]:
    """Fill new, changed and late partitions under the saved model, and hold back bad ones."""
    return _run(run_job, locals(), incremental=True)


@_flow
def reprocess(
    input: p.Input,
    output: p.Output,
    start: p.Start = "",
    end: p.End = "",
    refit: p.Refit = False,
    fit_from: p.FitFrom = "",
    accept: p.Accept = (),
    method: p.Method = "",
    options: p.Options = (),
    recipe: p.Recipe = "",
    model: p.Model = "",
    target: p.Target = "",
    seed: p.Seed = None,
    imputations: p.Imputations = None,
    delta: p.Delta = None,
    engine: EngineSettings = _THIS_MACHINE,
    retries: Retries = 0,
    retry_delay: RetryDelay = 60,
) -> State[AnyResult]:
    """Write a range of partitions, or all history, again. Other partitions stay as they are."""
    wanted = Reprocess(start or None, end or None, refit, fit_from or None)
    return _run(run_job, locals(), reprocess=wanted)


@_flow
def fit(
    input: p.Input,
    output: p.Output,
    method: p.Method = "",
    options: p.Options = (),
    recipe: p.Recipe = "",
    target: p.Target = "",
    seed: p.Seed = None,
    overwrite: p.Overwrite = False,
    engine: EngineSettings = _THIS_MACHINE,
    retries: Retries = 0,
    retry_delay: RetryDelay = 60,
) -> State[AnyResult]:
    """Fit a model and save it, for the `model` of another flow."""
    return _run(pipeline.fit, locals())


def _run(
    action: Callable[[Job, ProgressCallback], AnyResult], given: Mapping[str, Any], **mode: Any
) -> State[AnyResult]:
    def attempt(callback: ProgressCallback) -> AnyResult:
        choice = MethodSpec(
            given["method"] or None,
            given["options"],
            p.recipe_of(given["recipe"]) or None,
            given.get("model") or None,
            given["target"] or None,
            given["seed"],
            given.get("imputations"),
        )
        job = Job(
            given["input"],
            given["output"],
            choice,
            given["engine"].options(),
            overwrite=given.get("overwrite", False),
            accept=given.get("accept", ()),
            delta=given.get("delta"),
            **mode,
        )
        return action(job, callback)

    return conduct(attempt, given["output"], given["retries"], given["retry_delay"])
