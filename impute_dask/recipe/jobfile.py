"""The job file: what `impute-dask serve` runs, when and where."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from impute_dask.engine import EngineOptions
from impute_dask.engine.base import parse_size
from impute_dask.errors import InputError, RecipeError, suggest
from impute_dask.io.location import locate, refuse_credentials
from impute_dask.recipe.document import SettingPath, ValidationErrors, read_yaml
from impute_dask.recipe.reading import from_document, from_settings, salvage
from impute_dask.recipe.schema import Recipe, Settings

Problems = Callable[[Mapping[str, Any]], Iterable[tuple[SettingPath, str]]]
"""Finds what the model cannot: it is given the document as it was written."""

_CHOICES = ("method", "recipe", "model")


def _passing(check: Callable[[Any], object]) -> AfterValidator:
    """Makes a check of the command line one more mistake of the document."""

    def validate(value: Any) -> Any:
        try:
            check(value)
        except InputError as error:
            raise ValueError(re.sub(r"^--\S+ ", "", str(error))) from error
        return value

    return AfterValidator(validate)


def _time_zone(name: str) -> str:
    if name not in (zones := available_timezones()):
        cities = [zone for zone in zones if zone.casefold().endswith(f"/{name.casefold()}")]
        hint = f"Did you mean {min(cities)!r}?" if cities else suggest(name, sorted(zones))
        raise ValueError(f"there is no time zone {name!r}. {hint}")
    return name


def usable_name(name: str) -> str:
    """Without what Prefect forbids in a name."""
    return re.sub("[/%&<>]", "-", name)[:100]


def _name(name: str) -> str:
    if not name or name != usable_name(name):
        raise ValueError("write 1 to 100 characters, without / % & < or >")
    return name


def _method(text: str) -> None:
    for path, message in from_settings(text, [])[1].found:
        raise ValueError(": ".join([*map(str, path[2:3]), message]))


Place = Annotated[str, _passing(locate)]
Retries = Annotated[
    int,
    Field(ge=0, le=100, description="How often a run is tried again after a passing failure."),
]
RetryDelay = Annotated[float, Field(ge=0, le=86_400, description="Seconds before each retry.")]


class Schedule(Settings):
    cron: str = Field(description="Minute, hour, day, month and weekday, as in `30 2 * * *`.")
    timezone: Annotated[str, AfterValidator(_time_zone)] = Field(
        "UTC", description="An IANA name, such as Europe/Berlin."
    )


When = Annotated[
    Schedule,
    BeforeValidator(
        lambda given: {"cron": given} if isinstance(given, str) else given,
        json_schema_input_type=Schedule | str,
    ),
]


class EngineSettings(Settings):
    """Where the work runs."""

    scheduler: Annotated[str, _passing(refuse_credentials)] | None = Field(
        None, description="The address of a Dask cluster. Default: this machine."
    )
    workers: int | None = Field(
        None, ge=1, le=1024, description="Local workers. Default: one for each core."
    )
    memory_limit: Annotated[str, _passing(parse_size)] | None = Field(
        None, description="For each worker, such as 2GB."
    )
    stall_timeout: float = Field(
        300, ge=1, description="Give up on a cluster that does no work for so many seconds."
    )
    dashboard: bool = Field(True, description="Give a local run a Dask dashboard, on loopback.")

    @model_validator(mode="after")
    def _is_local_or_not(self) -> Self:
        if self.scheduler and self.workers:
            raise ValueError("`workers` is for local runs; a cluster has its own. Leave it out")
        return self

    def options(self) -> EngineOptions:
        return EngineOptions(**self.model_dump())


class Reprocessing(Settings):
    start: str | None = Field(None, description="The first partition, such as day=2026-03-01.")
    end: str | None = Field(None, description="The last partition.")
    refit: bool = Field(False, description="Fit a new model on the input.")
    fit_from: str | None = Field(
        None, description="With refit: the first partition to fit on. Default: all."
    )
    schedule: When | None = Field(None, description="Default: only when started by hand.")

    @model_validator(mode="after")
    def _fits_only_in_a_refit(self) -> Self:
        if self.fit_from and not self.refit:
            raise ValueError("`fit_from` says what a new model is fitted on. Add `refit: true`")
        return self


class JobFile(Settings):
    name: Annotated[str, AfterValidator(_name)] | None = Field(
        None, description="Of the deployments in Prefect. Default: the file's name."
    )
    input: Place = Field(description="A Parquet file, a folder, a glob or an fsspec URL.")
    output: Place = Field(description="A new folder, or an earlier output.")
    incremental: bool = Field(
        False, description="Keep the model, and fill only what is new or changed."
    )
    method: Annotated[str, _passing(_method)] | None = Field(
        None, description="One method, such as mice or knn:k=10,weights=distance."
    )
    recipe: Place | Recipe | None = Field(None, description="A recipe, or the file of one.")
    model: Place | None = Field(None, description="The folder of a saved model.")
    seed: int | None = Field(None, description="Decides every sample. Default: 0.")
    imputations: int | None = Field(None, ge=1, description="Draw so many tables.")
    delta: bool | None = Field(
        None, description="Also keep a Delta table. Default: if the input is one."
    )
    schedule: When | None = Field(None, description="Default: only when started by hand.")
    reprocess: Reprocessing = Field(
        default_factory=Reprocessing, description="For the job's `reprocess` deployment."
    )
    engine: EngineSettings = Field(default_factory=EngineSettings)
    retries: Retries = 2
    retry_delay: RetryDelay = 60


_SECTIONS: dict[str | int, type[BaseModel]] = {
    "schedule": Schedule,
    "engine": EngineSettings,
    "reprocess": Reprocessing,
}


def from_yaml(source: bytes | str, name: str, problems: Problems) -> JobFile:
    """Raises all mistakes at once, those of an inline recipe among them."""
    document, origin = read_yaml(source, name)
    if not isinstance(document, dict):
        raise RecipeError(f"{name} is no job file. It needs at least `input:` and `output:`.")
    if "steps" in document and "input" not in document:
        raise RecipeError(
            f"{name} is a recipe. A job file has `input:`, `output:` and `recipe: {name}`."
        )
    errors = ValidationErrors(origin)
    for path, message in problems(document):
        errors.add(path, message)
    for setting in [setting for setting in _CHOICES if document.get(setting) is not None][1:]:
        errors.add([setting], "give only one of `method`, `recipe` and `model`.")
    recipe = {}
    if isinstance(document.get("recipe"), dict):
        recipe["recipe"], inner = from_document(document.pop("recipe"))
        for path, message in inner.found:
            errors.add(("recipe", *path), message)
    job = salvage(JobFile, document, errors, _hint)
    errors.raise_any()
    return job.model_copy(update=recipe)


def _hint(document: Any, location: SettingPath) -> str:
    name, model = str(location[-1]), _SECTIONS[location[-2]] if location[1:] else JobFile
    for section, other in _SECTIONS.items():
        if model is JobFile and name in other.model_fields:
            return f"It belongs under `{section}`."
    if name in Recipe.model_fields:
        return "It belongs under `recipe`."
    hint = suggest(name, model.model_fields)
    if model is JobFile and "method" in document and not hint.endswith("?"):
        return "Write an option of the method as in `method: knn:k=10`."
    return hint
