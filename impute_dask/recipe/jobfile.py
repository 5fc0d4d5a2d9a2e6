"""The job file: what `impute-dask serve` runs, when and where."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from impute_dask.engine.base import parse_size
from impute_dask.errors import InputError, RecipeError, suggest
from impute_dask.io.location import locate, refuse_credentials
from impute_dask.options import OPTIONS, check_options, option_of
from impute_dask.recipe.document import SettingPath, ValidationErrors, read_yaml
from impute_dask.recipe.reading import from_document, from_settings, validate_partially
from impute_dask.recipe.schema import Recipe, StrictModel

ExtraChecks = Callable[[Mapping[str, Any]], Iterable[tuple[SettingPath, str]]]
"""Extra checks on the raw document, for what the pydantic model cannot check."""

_EXCLUSIVE = ("method", "recipe", "model")


def _validator(check: Callable[[Any], object]) -> AfterValidator:
    """Wrap a check that raises `InputError` as a pydantic validator."""

    def validate(value: Any) -> Any:
        try:
            check(value)
        except InputError as error:
            raise ValueError(re.sub(r"^--\S+ ", "", str(error))) from error
        return value

    return AfterValidator(validate)


def _option(name: str) -> Any:
    spec = OPTIONS[name]
    return Field(spec.default, description=spec.help, ge=spec.minimum, le=spec.maximum)


def _as_setting(flag: re.Match[str]) -> str:
    name = option_of(flag[0])
    return f"`{name}: true`" if OPTIONS[name].type is bool else f"`{name}`"


def _check_time_zone(name: str) -> str:
    if name not in (zones := available_timezones()):
        cities = [zone for zone in zones if zone.casefold().endswith(f"/{name.casefold()}")]
        hint = f"Did you mean {min(cities)!r}?" if cities else suggest(name, sorted(zones))
        raise ValueError(f"there is no time zone {name!r}. {hint}")
    return name


def usable_name(name: str) -> str:
    """Replace the characters that Prefect forbids in a name."""
    return re.sub("[/%&<>]", "-", name)[:100]


def _check_name(name: str) -> str:
    if not name or name != usable_name(name):
        raise ValueError("write 1 to 100 characters, without / % & < or >")
    return name


def _check_method(text: str) -> None:
    for path, message in from_settings(text, [])[1].found:
        raise ValueError(": ".join([*map(str, path[2:3]), message]))


PathOrUrl = Annotated[str, _validator(locate)]
Retries = Annotated[
    int,
    Field(ge=0, le=100, description="How often a run is tried again after a transient failure."),
]
RetryDelay = Annotated[float, Field(ge=0, le=86_400, description="Seconds before each retry.")]


class Schedule(StrictModel):
    cron: str = Field(description="Minute, hour, day, month and weekday, as in `30 2 * * *`.")
    timezone: Annotated[str, AfterValidator(_check_time_zone)] = Field(
        "UTC", description="An IANA name, such as Europe/Berlin."
    )


ScheduleOrCron = Annotated[
    Schedule,
    BeforeValidator(
        lambda given: {"cron": given} if isinstance(given, str) else given,
        json_schema_input_type=Schedule | str,
    ),
]


class _OptionSection(StrictModel):
    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            check_options(dict(self))
        except InputError as error:
            raise ValueError(re.sub("--[a-z-]+", _as_setting, str(error))) from error
        return self


class EngineSettings(_OptionSection):
    """Where the work runs."""

    scheduler: Annotated[str, _validator(refuse_credentials)] | None = _option("scheduler")
    workers: int | None = _option("workers")
    memory_limit: Annotated[str, _validator(parse_size)] | None = _option("memory_limit")
    stall_timeout: float = _option("stall_timeout")
    dashboard: bool = Field(True, description="Give a local run a Dask dashboard, on loopback.")


class Reprocessing(_OptionSection):
    start: str | None = _option("start")
    end: str | None = _option("end")
    refit: bool = _option("refit")
    fit_from: str | None = _option("fit_from")
    schedule: ScheduleOrCron | None = Field(None, description="Default: only when started by hand.")


class JobFile(StrictModel):
    name: Annotated[str, AfterValidator(_check_name)] | None = Field(
        None, description="Of the deployments in Prefect. Default: the file's name."
    )
    input: PathOrUrl = Field(description=OPTIONS["input"].help)
    output: PathOrUrl = Field(description=OPTIONS["output"].help)
    incremental: bool = _option("incremental")
    method: Annotated[str, _validator(_check_method)] | None = _option("method")
    recipe: PathOrUrl | Recipe | None = _option("recipe")
    model: PathOrUrl | None = _option("model")
    seed: int | None = _option("seed")
    imputations: int | None = _option("imputations")
    delta: bool | None = _option("delta")
    schedule: ScheduleOrCron | None = Field(None, description="Default: only when started by hand.")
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


def from_yaml(source: bytes | str, name: str, problems: ExtraChecks) -> JobFile:
    """Parse a job file. All errors are raised at once, including those of an inline recipe."""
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
    for setting in [setting for setting in _EXCLUSIVE if document.get(setting) is not None][1:]:
        errors.add([setting], "give only one of `method`, `recipe` and `model`.")
    recipe = {}
    if isinstance(document.get("recipe"), dict):
        recipe["recipe"], recipe_errors = from_document(document.pop("recipe"))
        for path, message in recipe_errors.found:
            errors.add(("recipe", *path), message)
    job = validate_partially(JobFile, document, errors, _hint)
    errors.raise_any()
    return job.model_copy(update=recipe)


def _hint(document: Any, location: SettingPath) -> str:
    name, model = str(location[-1]), _SECTIONS[location[-2]] if location[1:] else JobFile
    for section, other in _SECTIONS.items():
        if model is JobFile and name in other.model_fields:
            return f"It belongs under `{section}`."
    if name in Recipe.model_fields:
        return "It belongs under `recipe`."
    may_be_option = model is JobFile and "method" in document
    hint = "Write an option of the method as in `method: knn:k=10`." if may_be_option else None
    return suggest(name, model.model_fields, hint)
