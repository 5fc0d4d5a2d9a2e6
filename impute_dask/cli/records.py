"""Audit records for people and for JSON."""

from typing import Any

import pyarrow as pa
from pyarrow import types
from rich.console import Group, RenderableType

from impute_dask.cli.summary import table
from impute_dask.table.arrays import whole
from impute_dask.table.literals import as_text

_VALUES = ["value_float", "value_int", "value_text", "cells"]
_DONORS_SHOWN = 10


def as_documents(records: pa.Table) -> list[dict[str, Any]]:
    """The three value columns, and an added row's cells, become one `value`."""
    for name in {"key", "cells"}.intersection(records.column_names):
        struct = whole(records[name])
        parts = [part if _is_json(name, part.type) else as_text(part) for part in struct.flatten()]
        named = pa.StructArray.from_arrays(parts, struct.type.names, mask=struct.is_null())
        records = records.set_column(records.column_names.index(name), name, named)
    documents = records.to_pylist()
    for document in documents:
        values = [document.pop(name, None) for name in _VALUES]
        document["value"] = next((value for value in values if value is not None), None)
    return documents


def _is_json(struct: str, type_: pa.DataType) -> bool:
    """A key's floats are text, as they may be infinite."""
    return types.is_integer(type_) or (struct == "cells" and types.is_floating(type_))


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
