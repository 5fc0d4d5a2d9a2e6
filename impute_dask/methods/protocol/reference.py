"""A method's help, drawn from its docstring and its options."""

import inspect
import json
from typing import Any, TypedDict

from impute_dask.methods.protocol.method import Method


class OptionHelp(TypedDict):
    name: str
    default: str
    choices: list[str]
    description: str


class MethodHelp(TypedDict):
    name: str
    summary: str
    details: str
    options: list[OptionHelp]


def describe(method: type[Method]) -> MethodHelp:
    summary, _, details = (inspect.getdoc(method) or "").partition("\n\n")
    schema = method.model_json_schema()
    # A method's own options come before those that all methods have.
    names = sorted(schema["properties"], key=lambda name: name in Method.model_fields)
    return {
        "name": method.name,
        "summary": " ".join(summary.split()),
        "details": " ".join(details.split()),
        "options": [
            _option(n, schema["properties"][n], n in schema.get("required", [])) for n in names
        ],
    }


def _option(name: str, schema: dict[str, Any], is_required: bool) -> OptionHelp:
    default = schema.get("default")
    text = "" if default in (None, [], {}) else json.dumps(default).strip('"')
    return {
        "name": name,
        "default": "required" if is_required else text,
        "choices": [c for branch in schema.get("anyOf", [schema]) for c in branch.get("enum", [])],
        "description": schema.get("description", ""),
    }
