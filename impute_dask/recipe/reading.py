"""Builds a recipe from YAML, from a dictionary or from the command line."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import reduce
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from impute_dask.errors import RecipeError, suggest
from impute_dask.recipe.document import Origin, SettingPath, ValidationErrors, read_yaml
from impute_dask.recipe.schema import Checks, ColumnRule, Recipe, method_class
from impute_dask.table.literals import as_list
from impute_dask.table.where import Condition

M = TypeVar("M", bound=BaseModel)

ParsedRecipe = tuple[Recipe, ValidationErrors]
"""The valid part of a recipe and the errors in the rest. Checking that part against the data
adds to them, so that users see both kinds in one message."""


Hint = Callable[[Any, SettingPath], str]
"""Gives a suggestion for the unknown setting at a path in a document."""

_SYNONYMS = {
    "strategy": "method", "n_neighbors": "k", "fill_value": "value", "max_iter": "sweeps",
    "add_indicator": "indicator", "sample_posterior": "draw", "limit": "max_gap",
    "group_by": "by", "groupby": "by", "subset": "columns", "na_values": "missing_values",
    "random_state": "seed",
}  # fmt: skip
"""What pandas and scikit-learn call our settings."""


def from_yaml(source: bytes | str, name: str) -> ParsedRecipe:
    document, origin = read_yaml(source, name)
    if document is None:
        raise RecipeError(f"{name} is empty. A recipe needs at least `steps: [{{method: mice}}]`.")
    return from_document(document, origin)


def from_document(document: Any, origin: Origin | None = None) -> ParsedRecipe:
    errors = ValidationErrors(origin or Origin())
    if isinstance(document, Recipe):
        return document, errors
    return validate_partially(Recipe, document, errors, _hint), errors


def from_settings(method: str, settings: Sequence[str]) -> ParsedRecipe:
    """The one-step recipe of `--method` and its `--set OPTION=VALUE`s.

    The method may bring options of its own, as in knn:k=10,weights=distance.
    """
    method, _, inline = method.partition(":")
    step: dict[str, Any] = {"method": method}
    for setting in [*filter(None, re.split(r",(?=\s*[\w-]+=)", inline)), *settings]:
        option, equals, text = setting.partition("=")
        if not equals:
            raise RecipeError(f"--set {setting}: write OPTION=VALUE, as in --set k=10.")
        option = option.strip().replace("-", "_")
        step[option] = _parse_option(method, option, text)
    return from_document({"steps": [step]}, Origin("the options"))


def _parse_option(method: str, option: str, text: str) -> Any:
    try:
        fields = method_class(method).model_fields
    except ValueError:
        return text
    field = next((f for name, f in fields.items() if (f.alias or name) == option), None)
    containers = _containers(field.annotation) if field else set()
    if dict in containers or (list in containers and text.lstrip().startswith("[")):
        return read_yaml(text, f"--set {option}")[0]
    return [part.strip() for part in text.split(",")] if list in containers else text


def _containers(annotation: Any) -> set[Any]:
    """The generic types, such as `list`, anywhere in an annotation."""
    return {get_origin(annotation)}.union(*map(_containers, get_args(annotation)))


def validate_partially(model: type[M], document: Any, errors: ValidationErrors, hint: Hint) -> M:
    """Validate a document. Record its errors, and return what is valid without them."""
    if not isinstance(document, Mapping):
        errors.add((), "write settings as `name: value`, as in `steps: [{method: mice}]`.")
        errors.raise_any()
    document = deepcopy(_without_blanks(document))
    for attempt in range(3):
        try:
            return model.model_validate(document)
        except ValidationError as invalid:
            details = invalid.errors()
        # A value that fits no branch of a union has an error for each; the first will do.
        first_errors = {_existing(document, error["loc"]): error for error in reversed(details)}
        for error in details if attempt == 0 else []:
            path = _existing(document, error["loc"])
            is_branch = any(other[: len(path)] == path for other in first_errors.keys() - {path})
            if error["type"] in ("missing", "extra_forbidden") or (
                error is first_errors[path] and not is_branch
            ):
                errors.add(path, _explain(error, document, hint))
        for path in reversed(dict.fromkeys(_existing(document, error["loc"]) for error in details)):
            if _existing(document, path) == path:
                _remove(document, path)
    errors.raise_any()
    raise AssertionError("an invalid document has errors")


def _without_blanks(value: Any, name: Any = None) -> Any:
    """A heading with nothing under it sets nothing. In a `where`, nothing means missing."""
    if name == "missing_values" and isinstance(value, Mapping):
        return {
            k: [item for item in as_list(v) or [] if item is not None] for k, v in value.items()
        }
    if isinstance(value, Mapping) and name != "where":
        return {k: _without_blanks(v, k) for k, v in value.items() if v is not None}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value


def _existing(document: Any, location: SettingPath) -> SettingPath:
    """The part of pydantic's location that is in the document; it also lists union branches."""
    path: list[str | int] = []
    for part in location:
        inside = dict(enumerate(document)) if isinstance(document, list) else document
        if not isinstance(inside, Mapping) or part not in inside:
            break
        path.append(part)
        document = inside[part]
    return tuple(path)


def _remove(document: Any, path: SettingPath) -> None:
    if not path:
        return
    parent = reduce(lambda inner, part: inner[part], path[:-1], document)
    if len(path) == 2 and path[0] == "steps":
        parent[path[-1]] = {"method": "mode"}  # a stand-in keeps the later steps' numbers
    else:
        del parent[path[-1]]


def _explain(error: ErrorDetails, document: Any, hint: Hint) -> str:
    name = str(error["loc"][-1]) if error["loc"] else ""
    if error["type"] == "extra_forbidden":
        return f"there is no such setting. {hint(document, error['loc'])}"
    if error["type"] == "missing":
        return f"`{name}` is required. Add it."
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return message if message.endswith((".", "?")) else f"{message}."
    if error["type"] in ("dict_type", "model_type"):
        return f"found {error['input']!r}; write `name: value` pairs here."
    return f"found {error['input']!r}; it {error['msg'].removeprefix('Input ')}."


def _hint(document: Any, location: SettingPath) -> str:
    name = _SYNONYMS.get(str(location[-1]), str(location[-1]))
    choices = _choices(document, location)
    if name == "seed":
        return "Give `seed` to the run, as --seed or as a keyword."
    if location[0] == "steps" and name not in choices:
        if name in Recipe.model_fields:
            return f"`{name}` is a setting of the whole recipe, beside `steps`."
        choices.append("method")
    return suggest(name, choices)


def _choices(document: Any, location: SettingPath) -> list[str]:
    """The settings that are allowed beside the one at this location."""
    model: type[BaseModel] = Recipe
    if len(location) > 3 and location[-3] == "where":
        model = Condition
    elif location[0] == "columns" and len(location) > 1:
        model = ColumnRule
    elif location[0] == "checks" and len(location) > 1:
        model = Checks
    elif location[0] == "steps" and len(location) > 1:
        steps = document["steps"]
        step = steps[int(location[1])] if isinstance(steps, list) else steps
        model = method_class(step["method"])
    return [field.alias or name for name, field in model.model_fields.items()]
