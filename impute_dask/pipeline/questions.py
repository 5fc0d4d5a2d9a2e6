"""`audit`: the records of an output that answer a question."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from impute_dask import methods
from impute_dask.errors import InputError, listing, suggest
from impute_dask.pipeline.job import Place
from impute_dask.storage import audit
from impute_dask.storage.location import locate
from impute_dask.storage.manifest import Manifest, read_manifest
from impute_dask.table.changes import Action
from impute_dask.table.literals import as_typed, parse


@dataclass(frozen=True)
class Question:
    column: str | None = None
    key: Mapping[str, Any] | Sequence[Any] = ()
    """The key's values by name, or in the recipe's order."""
    file: str | None = None
    row: int | None = None
    action: str | None = None
    method: str | None = None


def ask(place: Place, question: Question, limit: int | None) -> pa.Table:
    output = locate(place)
    manifest = read_manifest(output)
    schema = audit.read_schema(output / audit.EMPTY)
    tests = list(_tests(question, manifest, schema))
    wanted = reduce(operator.and_, tests) if tests else None
    found, count = [schema.empty_table()], 0
    for entry in manifest["files"]:
        path = audit.audit_path(entry["path"])
        has_column = question.column is None or any(t[0] == question.column for t in entry["tally"])
        if path in entry["outputs"] and question.file in (None, entry["path"]) and has_column:
            for records in audit.scan(output / path, wanted):
                found.append(records.sort_by("row"))
                if limit is not None and (count := count + len(records)) >= limit:
                    return pa.concat_tables(found, promote_options="permissive")[:limit]
    return pa.concat_tables(found, promote_options="permissive")


def _tests(question: Question, manifest: Manifest, schema: pa.Schema) -> Iterator[pc.Expression]:
    for name, choices in (
        ("column", list(manifest["columns"])),
        ("file", [entry["path"] for entry in manifest["files"]]),
        ("action", list(Action)),
        ("method", methods.names()),
    ):
        if (value := getattr(question, name)) is not None:
            if value not in choices:
                raise InputError(
                    f"There is no {name} {value!r}. {suggest(value, map(str, choices))}"
                )
            yield pc.field(name) == value
    if question.row is not None:
        yield pc.field("row") == question.row
    if not question.key:
        return
    names: list[str] = manifest["recipe"].get("key", [])
    if not names:
        raise InputError(
            "This output's recipe declares no `key`. Ask by --file and --row, or add `key` to the "
            "recipe and run again."
        )
    key = question.key if isinstance(question.key, Mapping) else _by_name(question.key, names)
    for name, value in key.items():
        if name not in names:
            raise InputError(f"{name!r} is not part of the key. {suggest(name, names)}")
        try:
            typed = parse(as_typed(value), schema.field("key").type.field(name).type)
        except ValueError as error:
            raise InputError(f"Key {name}: {error}.") from error
        yield pc.field("key", name) == typed[0]


def _by_name(values: Sequence[Any], names: list[str]) -> dict[str, Any]:
    """Takes NAME=VALUE texts, or bare values in the key's order."""
    pairs = [str(value).partition("=") for value in values]
    if all(name in names and equals for name, equals, _ in pairs):
        return {name: value for name, _, value in pairs}
    if len(values) != len(names):
        raise InputError(f"The key is {listing(names)}. Give each part as --key NAME=VALUE.")
    return dict(zip(names, values, strict=True))
