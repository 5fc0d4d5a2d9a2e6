"""The Prefect flows. Each builds a job from its parameters and hands it to the pipeline.

Prefect shows a flow's parameters as a form, in which empty text sets nothing.
"""

import inspect
import io
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from prefect import Flow, flow, get_client
from prefect.context import FlowRunContext
from prefect.states import State
from pydantic import Field
from ruamel.yaml import YAML

from impute_dask.io.location import CREDENTIALS_PATTERN
from impute_dask.options import METHOD_OPTIONS, OPTIONS, REPROCESS_OPTIONS
from impute_dask.orchestration.artifacts import output_name
from impute_dask.orchestration.runner import AnyResult, run_flow
from impute_dask.pipeline import run as pipeline
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.run import run_job
from impute_dask.progress import ProgressCallback
from impute_dask.recipe.document import read_yaml
from impute_dask.recipe.jobfile import EngineSettings, Retries, RetryDelay
from impute_dask.version import __version__

FlowBody = Callable[[dict[str, Any], ProgressCallback], AnyResult]
"""One attempt at a flow's work, given the values of its options."""

# The server checks parameters before it stores them, so it turns away a URL with a password.
_NO_CREDENTIALS: dict[str, Any] = {"not": {"type": "string", "pattern": CREDENTIALS_PATTERN}}
_LOCATIONS = ("input", "output", "recipe", "model")
_COMMON = {
    "engine": (EngineSettings, EngineSettings()),
    "retries": (Retries, 0),
    "retry_delay": (RetryDelay, 60),
}


def _flow(*names: str) -> Callable[[FlowBody], Flow[..., State[AnyResult]]]:
    """Make a flow whose parameters are `input`, `output`, these `OPTIONS` and `_COMMON`."""
    fields = {name: _form_field(name) for name in ("input", "output", *names)} | _COMMON
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [
            inspect.Parameter(name, kind, annotation=annotation, default=default)
            for name, (annotation, default) in fields.items()
        ]
    )

    def decorate(body: FlowBody) -> Flow[..., State[AnyResult]]:
        @wraps(body)
        def call(*args: Any, **kwargs: Any) -> State[AnyResult]:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            return run_flow(
                lambda callback: body(_option_values(given), callback),
                given["output"],
                given["retries"],
                given["retry_delay"],
            )

        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__annotations__ = {name: annotation for name, (annotation, _) in fields.items()}
        return flow(flow_run_name=_run_name, version=__version__, persist_result=False)(call)

    return decorate


def _form_field(name: str) -> tuple[Any, Any]:
    """The annotation and the default of an option in the form."""
    spec = OPTIONS[name]
    type_: Any = spec.type | None if spec.default is None else spec.type
    default = spec.default
    if spec.type is list:
        type_, default = tuple[str, ...], ()
    elif spec.type is str:
        type_ = str | dict[str, Any] if name == "recipe" else str
        default = inspect.Parameter.empty if name in ("input", "output") else ""
    extra = _NO_CREDENTIALS if name in _LOCATIONS else None
    return Annotated[type_, Field(description=spec.help, json_schema_extra=extra)], default


def _option_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in parameters.items() if value != ""}
    places = {name: parameters[name] for name in ("input", "output")}
    recipe = recipe_of(parameters["recipe"]) or None
    return values | places | {"recipe": recipe} | parameters["engine"].model_dump()


def _run_name() -> str:
    """The job's or output's name, and the time in the schedule's zone: sales 2026-03-01 02:30."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    run, zone = context.flow_run, None
    subject = output_name((context.parameters or {})["output"])
    if run.deployment_id:
        with get_client(sync_client=True) as client:
            deployment = client.read_deployment(run.deployment_id)
        zones = (getattr(entry.schedule, "timezone", None) for entry in deployment.schedules)
        subject, zone = deployment.name, next(map(ZoneInfo, filter(None, zones)), None)
    assert run.expected_start_time
    return f"{subject} {run.expected_start_time.astimezone(zone):%Y-%m-%d %H:%M}"


@_flow(*METHOD_OPTIONS, "accept", "delta", "overwrite")
def impute(values: dict[str, Any], callback: ProgressCallback) -> AnyResult:
    """Fit, fill and audit one dataset. If a check fails, nothing is published."""
    return run_job(Job.from_options(values), callback)


@_flow("accept", *METHOD_OPTIONS, "delta", "overwrite")
def nightly(values: dict[str, Any], callback: ProgressCallback) -> AnyResult:
    """Fill new, changed and late partitions under the saved model, and hold back bad ones."""
    return run_job(Job.from_options(values | {"incremental": True}), callback)


@_flow(*REPROCESS_OPTIONS, "accept", *METHOD_OPTIONS, "delta")
def reprocess(values: dict[str, Any], callback: ProgressCallback) -> AnyResult:
    """Write a range of partitions, or all history, again. Other partitions stay as they are."""
    return run_job(Job.from_options(values, reprocess=True), callback)


@_flow("method", "options", "recipe", "target", "seed", "overwrite")
def fit(values: dict[str, Any], callback: ProgressCallback) -> AnyResult:
    """Fit a model and save it, for the `model` of another flow."""
    return pipeline.fit(Job.from_options(values), callback)


def recipe_text(document: Mapping[str, Any]) -> str:
    """A recipe as YAML, because the form can edit text but not a free dictionary."""
    yaml, text = YAML(typ="rt", pure=True), io.StringIO()
    yaml.dump(dict(document), text)
    return text.getvalue()


def recipe_of(value: str | dict[str, Any]) -> Any:
    """Parse text that looks like YAML settings. Other text is the path of a recipe file."""
    if isinstance(value, str) and re.search(r"\n.|^\s*(\{|\w+:\s)", value):
        return read_yaml(value, "the recipe")[0]
    return value
