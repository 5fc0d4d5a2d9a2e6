"""`audit`: finds the audit records of an output that match a query."""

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


def find_records(place: Place, query: AuditQuery, limit: int | None) -> pa.Table:
    output = locate(place)
    manifest = read_manifest(output)
    schema = audit.read_schema(output / audit.EMPTY)
    filters, key = list(_filters(query, manifest)), _key_values(query, manifest)
    files: Iterable[tuple[FileEntry, list[pc.Expression]]]
    if key.keys() <= set(manifest["recipe"].get("key", [])):
        filters += [
            pc.field("key", name) == parse(text, schema.field("key").type.field(name).type)[0]
            for name, text in key.items()
        ]
        files = ((entry, filters) for entry in manifest["files"])
    else:
        files = (
            (entry, [*filters, pc.field("row").isin(rows)])
            for entry, rows in _rows_with(output, manifest, key)
        )
    tables, count = [schema.empty_table()], 0
    for entry, conditions in files:
        path = audit.audit_path(entry["path"])
        has_column = query.column is None or any(t[0] == query.column for t in entry["tally"])
        if path in entry["outputs"] and query.covers(entry["path"]) and has_column:
            for records in audit.scan(
                output / path, reduce(operator.and_, conditions) if conditions else None
            ):
                tables.append(records.sort_by("row"))
                if limit is not None and (count := count + len(records)) >= limit:
                    return pa.concat_tables(tables, promote_options="permissive")[:limit]
    return pa.concat_tables(tables, promote_options="permissive")


def explain_empty_result(place: Place, query: AuditQuery) -> str:
    """Explain why no record matches the query."""
    output = locate(place)
    manifest = read_manifest(output)
    key, column = _key_values(query, manifest), manifest["columns"].get(query.column or "")
    if key and not any(_rows_with(output, manifest, key)):
        return f"The output has no row with {', '.join(map('='.join, key.items()))}."
    sizes = (e["source"]["rows"] for e in manifest["files"] if query.covers(e["path"]))
    if query.row is not None and query.row >= (most := max(sizes, default=0)):
        return f"There is no row {query.row}: positions in a file run from 0 to {most - 1}."
    if column and column["left_alone"]:
        return f"No step fills {query.column!r} ({column['left_alone']}), so it has no records."
    if query.action or query.method:
        return "No record passes these filters."
    return "Nothing was edited there: it is as in the input."


def validate_key_value(name: str, text: str, types: Mapping[str, pa.DataType]) -> None:
    """Refuse a column that does not exist, or a value that its type cannot parse."""
    if name not in types:
        raise InputError(f"There is no column {name!r}. {suggest(name, types)}")
    try:
        parse(text, types[name])
    except ValueError as error:
        raise InputError(f"Column {name!r}: {error}.") from error


def _rows_with(
    output: Location, manifest: Manifest, values: Mapping[str, str]
) -> Iterator[tuple[FileEntry, np.ndarray]]:
    """Each file that has rows with these values, and their positions in its input."""
    keys = {key.name: key.type for key in decode_schema(manifest["keys"]) if key.name in values}
    cells = {name: text for name, text in values.items() if name not in keys}
    for entry in manifest["files"]:
        if all(
            (stored := entry["partition"].get(name)) is not None
            and parse(stored, type_) == parse(values[name], type_)
            for name, type_ in keys.items()
        ):
            rows = _matching_rows(output / f"data/{entry['path']}", cells) if cells else None
            rows = _input_positions(output, entry, rows)
            if len(rows):
                yield entry, rows


def _matching_rows(location: Location, cells: Mapping[str, str]) -> np.ndarray:
    positions, start = [np.zeros(0, int)], 0
    with location.open() as file:
        reader = pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
        for batch in reader.iter_batches(columns=list(cells)):
            is_equal = [position_among(working(batch[n]), [text]) == 0 for n, text in cells.items()]
            positions.append(start + np.flatnonzero(np.all(is_equal, axis=0)))
            start += len(batch)
    return np.concatenate(positions)


def _input_positions(output: Location, entry: FileEntry, rows: np.ndarray | None) -> np.ndarray:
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


def _filters(query: AuditQuery, manifest: Manifest) -> Iterator[pc.Expression]:
    paths = [entry["path"] for entry in manifest["files"]]
    if query.file is not None and not any(map(query.covers, paths)):
        raise InputError(f"There is no file {query.file!r}. {suggest(query.file, paths)}")
    for name, choices in (
        ("column", list(manifest["columns"])),
        ("action", [action.value for action in Action]),
        ("method", methods.names()),
    ):
        if (value := getattr(query, name)) is None:
            continue
        if value not in choices:
            raise InputError(f"There is no {name} {value!r}. {suggest(value, choices)}")
        yield pc.field(name) == value
    if query.row is not None:
        yield pc.field("row") == query.row


def _key_values(query: AuditQuery, manifest: Manifest) -> dict[str, str]:
    """The query's key as text by column, checked against the columns' types."""
    declared: list[str] = manifest["recipe"].get("key", [])
    fields = (*decode_schema(manifest["schema"]), *decode_schema(manifest["keys"]))
    types = {f.name: f.type for f in fields if f.name not in manifest["dropped_columns"]}
    key = query.key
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
        validate_key_value(name, text, types)
    return texts
