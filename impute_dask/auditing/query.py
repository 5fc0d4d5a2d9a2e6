"""Finds the input's rows by what the output's data holds in them.

`audit`: the records of an output that answer a question.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from impute_dask import methods
from impute_dask.auditing import records as audit
from impute_dask.errors import InputError, quoted_list, suggest
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import FileEntry, Manifest, decode_schema, read_manifest
from impute_dask.table.arrays import working
from impute_dask.table.edits import Action
from impute_dask.table.literals import as_literal, parse
from impute_dask.table.where import position_among


def rows_with(
    output: Location, manifest: Manifest, values: Mapping[str, str]
) -> Iterator[tuple[FileEntry, np.ndarray]]:
    """Each file that has rows with these values, and their positions in its input."""
    keys = {key.name: key.type for key in decode_schema(manifest["keys"]) if key.name in values}
    cells = {name: text for name, text in values.items() if name not in keys}
    for entry in manifest["files"]:
        if all(
            (own := entry["partition"].get(name)) is not None
            and parse(own, type_) == parse(values[name], type_)
            for name, type_ in keys.items()
        ):
            rows = _matching(output / f"data/{entry['path']}", cells) if cells else None
            rows = _in_input(output, entry, rows)
            if len(rows):
                yield entry, rows


def _matching(location: Location, cells: Mapping[str, str]) -> np.ndarray:
    found, start = [np.zeros(0, int)], 0
    with location.open() as file:
        reader = pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
        for batch in reader.iter_batches(columns=list(cells)):
            tests = [position_among(working(batch[n]), [text]) == 0 for n, text in cells.items()]
            found.append(start + np.flatnonzero(np.all(tests, axis=0)))
            start += len(batch)
    return np.concatenate(found)


def _in_input(output: Location, entry: FileEntry, rows: np.ndarray | None) -> np.ndarray:
    """Dropped rows shift the positions, and added rows, which come last, have none."""
    size = entry["source"]["rows"]
    if rows is None:
        return np.arange(size)
    if not len(rows) or all(tally[1] != Action.DROPPED_ROW for tally in entry["tally"]):
        return rows[rows < size]
    is_kept, wanted = np.ones(size, bool), pc.field("action") == Action.DROPPED_ROW.value
    for records in audit.scan(output / audit.audit_path(entry["path"]), wanted):
        is_kept[records["row"].to_numpy()] = False
    kept = np.flatnonzero(is_kept)
    return kept[rows[rows < len(kept)]]


@dataclass(frozen=True)
class AuditQuery:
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


def find_records(place: Place, question: AuditQuery, limit: int | None) -> pa.Table:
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


def why_none(place: Place, question: AuditQuery) -> str:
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


def _tests(question: AuditQuery, manifest: Manifest) -> Iterator[pc.Expression]:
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


def _key(question: AuditQuery, manifest: Manifest) -> dict[str, str]:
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
            known = f"The key is {quoted_list(declared)}" if declared else "The recipe has no `key`"
            raise InputError(f"{known}. Name each column, as in --key NAME=VALUE.")
    texts = {name: str(as_literal(value)) for name, value in key.items()}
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
