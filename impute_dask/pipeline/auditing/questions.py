"""`audit`: the records of an output that answer a question."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from impute_dask import methods
from impute_dask.errors import InputError, listing, suggest
from impute_dask.pipeline.auditing.lookup import rows_with
from impute_dask.pipeline.job import Place
from impute_dask.storage.location import locate
from impute_dask.storage.output.manifest import FileEntry, Manifest, decode_schema, read_manifest
from impute_dask.storage.writing import audit
from impute_dask.table.changes import Action
from impute_dask.table.literals import as_typed, parse


@dataclass(frozen=True)
class Question:
    column: str | None = None
    key: Mapping[str, Any] | Sequence[Any] = ()
    """The values of any columns by name, or those of the recipe's key in its order."""
    file: str | None = None
    """A file's relative path, or a folder of such files."""
    row: int | None = None
    action: str | None = None
    method: str | None = None

    def covers(self, path: str) -> bool:
        return self.file is None or f"{path}/".startswith(f"{self.file.rstrip('/')}/")


def ask(place: Place, question: Question, limit: int | None) -> pa.Table:
    output = locate(place)
    manifest = read_manifest(output)
    schema = audit.read_schema(output / audit.EMPTY)
    tests, key = list(_tests(question, manifest)), _key(question, manifest)
    files: Iterable[tuple[FileEntry, list[pc.Expression]]]
    if key.keys() <= set(manifest["recipe"].get("key", [])):
        tests += [
            pc.field("key", name) == parse(text, schema.field("key").type.field(name).type)[0]
            for name, text in key.items()
        ]
        files = ((entry, tests) for entry in manifest["files"])
    else:
        files = (
            (entry, [*tests, pc.field("row").isin(rows)])
            for entry, rows in rows_with(output, manifest, key)
        )
    found, count = [schema.empty_table()], 0
    for entry, own in files:
        path = audit.audit_path(entry["path"])
        has_column = question.column is None or any(t[0] == question.column for t in entry["tally"])
        if path in entry["outputs"] and question.covers(entry["path"]) and has_column:
            for records in audit.scan(output / path, reduce(operator.and_, own) if own else None):
                found.append(records.sort_by("row"))
                if limit is not None and (count := count + len(records)) >= limit:
                    return pa.concat_tables(found, promote_options="permissive")[:limit]
    return pa.concat_tables(found, promote_options="permissive")


def why_none(place: Place, question: Question) -> str:
    """What it means that no record answers the question."""
    output = locate(place)
    manifest = read_manifest(output)
    key, column = _key(question, manifest), manifest["columns"].get(question.column or "")
    if key and not any(rows_with(output, manifest, key)):
        return f"The output has no row with {', '.join(map('='.join, key.items()))}."
    sizes = (e["source"]["rows"] for e in manifest["files"] if question.covers(e["path"]))
    if question.row is not None and question.row >= (most := max(sizes, default=0)):
        return f"There is no row {question.row}: positions in a file run from 0 to {most - 1}."
    if column and column["left_alone"]:
        return f"No step fills {question.column!r} ({column['left_alone']}), so it has no records."
    if question.action or question.method:
        return "No record passes these filters."
    return "Nothing was edited there: it is as in the input."


def _tests(question: Question, manifest: Manifest) -> Iterator[pc.Expression]:
    paths = [entry["path"] for entry in manifest["files"]]
    if question.file is not None and not any(map(question.covers, paths)):
        raise InputError(f"There is no file {question.file!r}. {suggest(question.file, paths)}")
    for name, choices in (
        ("column", list(manifest["columns"])),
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


def _key(question: Question, manifest: Manifest) -> dict[str, str]:
    """The values that name the rows, as text that their columns' types can read."""
    declared: list[str] = manifest["recipe"].get("key", [])
    fields = (*decode_schema(manifest["schema"]), *decode_schema(manifest["keys"]))
    types = {f.name: f.type for f in fields if f.name not in manifest["dropped_columns"]}
    key = question.key
    if not isinstance(key, Mapping):
        pairs = [str(value).partition("=") for value in key]
        is_bare = len(key) == len(declared) and not all(name in types for name, _, _ in pairs)
        if all(equals for _, equals, _ in pairs) and not is_bare:
            key = {name: value for name, _, value in pairs}
        elif len(key) == len(declared):
            key = dict(zip(declared, key, strict=True))
        else:
            known = f"The key is {listing(declared)}" if declared else "The recipe has no `key`"
            raise InputError(f"{known}. Name each column, as in --key NAME=VALUE.")
    texts = {name: str(as_typed(value)) for name, value in key.items()}
    for name, text in texts.items():
        refuse_unreadable(name, text, types)
    return texts


def refuse_unreadable(name: str, text: str, types: Mapping[str, pa.DataType]) -> None:
    """For a value by which the user names rows."""
    if name not in types:
        raise InputError(f"There is no column {name!r}. {suggest(name, types)}")
    try:
        parse(text, types[name])
    except ValueError as error:
        raise InputError(f"Column {name!r}: {error}.") from error
