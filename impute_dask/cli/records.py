"""Audit records for people and for JSON."""

from typing import Any

import pyarrow as pa
from pyarrow import types
from rich.console import Group, RenderableType

from impute_dask.cli.summary import table
from impute_dask.table.arrays import whole
from impute_dask.table.literals import as_text

_VALUES = ["value_float", "value_int", "value_text"]
_DONORS_SHOWN = 10


def as_documents(records: pa.Table) -> list[dict[str, Any]]:
    """The three value columns become one `value`."""
    if "key" in records.column_names:
        key = whole(records["key"])
        parts = [part if types.is_integer(part.type) else as_text(part) for part in key.flatten()]
        named = pa.StructArray.from_arrays(parts, [field.name for field in key.type])
        records = records.drop_columns("key").append_column("key", named)
    documents = records.to_pylist()
    for document in documents:
        values = [document.pop(name) for name in _VALUES]
        document["value"] = next((value for value in values if value is not None), None)
    return documents


def as_table(records: pa.Table, most: int) -> RenderableType:
    if not len(records):
        return "No record matches: nothing was edited there."
    documents = as_documents(records[:most])
    for document in documents:
        document["key"] = ", ".join(f"{k}={v}" for k, v in (document.get("key") or {}).items())
        document["donors"] = _donors(document["donors"] or [])
    names = ["file", "row", "key", "column", "action", "value", "was", "method", "reason", "donors"]
    names = [name for name in names if any(d[name] not in (None, "") for d in documents)]
    shown = table(names, (["" if d[n] is None else str(d[n]) for n in names] for d in documents))
    more = f"These are the first {most:,}. Narrow the filters, raise --limit or use --json."
    return Group(shown, more) if len(records) > most else shown


def _donors(donors: list[dict[str, Any]]) -> str:
    rows: dict[str, list[str]] = {}
    for donor in donors[:_DONORS_SHOWN]:
        rows.setdefault(donor["file"], []).append(str(donor["row"]))
    more = [f"and {len(donors) - _DONORS_SHOWN} more"] if len(donors) > _DONORS_SHOWN else []
    return "\n".join([*(f"{file} row {', '.join(found)}" for file, found in rows.items()), *more])
