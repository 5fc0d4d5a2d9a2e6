"""The parameters of the flows, which Prefect shows as a form. Empty text sets nothing."""

import io
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field
from ruamel.yaml import YAML

from impute_dask.recipe.document import read_yaml
from impute_dask.recipe.jobfile import JobFile, Reprocessing

# The server checks parameters before it stores them, so it turns away a URL with a password.
_NO_CREDENTIALS: dict[str, Any] = {
    "not": {"type": "string", "pattern": r"://[^/@]*:[^@]*@|[?&](sig|token|[Xx]-[Aa]mz-\w+)="}
}
_SETTINGS = JobFile.model_fields | Reprocessing.model_fields


def _setting(name: str) -> Any:
    return Field(description=_SETTINGS[name].description)


def _place(name: str) -> Any:
    return Field(description=_SETTINGS[name].description, json_schema_extra=_NO_CREDENTIALS)


Input = Annotated[str, _place("input")]
Output = Annotated[str, _place("output")]
Method = Annotated[str, Field(description="Such as mice or knn. Or give a recipe or model.")]
Options = Annotated[tuple[str, ...], Field(description="Of the method, each as OPTION=VALUE.")]
Recipe = Annotated[str | dict[str, Any], _place("recipe")]
Model = Annotated[str, _place("model")]
Target = Annotated[str, Field(description="The label: never filled, and no predictor.")]
Seed = Annotated[int | None, _setting("seed")]
Imputations = Annotated[int | None, _setting("imputations")]
Delta = Annotated[bool | None, _setting("delta")]
Overwrite = Annotated[bool, Field(description="Replace the result of another recipe.")]
Accept = Annotated[
    tuple[str, ...], Field(description="Partitions to publish although they fail a check.")
]
Start = Annotated[str, _setting("start")]
End = Annotated[str, _setting("end")]
Refit = Annotated[bool, _setting("refit")]
FitFrom = Annotated[str, _setting("fit_from")]


def recipe_text(document: Mapping[str, Any]) -> str:
    """The form can show and edit text, but not a free dictionary."""
    yaml, text = YAML(typ="rt", pure=True), io.StringIO()
    yaml.dump(dict(document), text)
    return text.getvalue()


def recipe_of(value: str | dict[str, Any]) -> Any:
    """Text is the recipe itself if it reads as YAML settings, and otherwise names its file."""
    if isinstance(value, str) and re.search(r"\n.|^\s*(\{|\w+:\s)", value):
        return read_yaml(value, "the recipe")[0]
    return value
