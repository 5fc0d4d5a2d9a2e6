"""Audit records for people and for JSON."""

from itertools import groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa
from pyarrow import types
from rich.console import Group, RenderableType

from impute_dask.cli.terminal import line, table
from impute_dask.drawing.text import number
from impute_dask.table.arrays import contiguous
from impute_dask.table.literals import as_text

_VALUES = ["value_float", "value_int", "value_text", "cells"]
_SHOWN = [
    "row", "key", "column", "action", "value", "uncertainty", "was", "method", "reason", "donors",
]  # fmt: skip
_DONORS_SHOWN = 10


def as_documents(records: pa.Table) -> list[dict[str, Any]]:
    """The three value columns, and an added row's cells, become one `value`."""
    for name in {"key", "cells"}.intersection(records.column_names):
        struct = contiguous(records[name])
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
    """A table for each file, since paths are long."""
    parts: list[RenderableType] = []
    for file, own in groupby(as_documents(records[:most]), itemgetter("file")):
        rows = [_spelt(document) for document in own]
        names = [name for name in _SHOWN if any(row[name] is not None for row in rows)]
        parts += [line(file, "bold"), table(names, ([row[n] for n in names] for row in rows)), ""]
    more = f"These are the first {most:,}. Narrow the filters, raise --limit or use --json."
    return Group(*parts, more) if len(records) > most else Group(*parts[:-1])


def _spelt(record: dict[str, Any]) -> dict[str, Any]:
    value, uncertainty, key = record["value"], record["uncertainty"], record.get("key")
    return record | {
        "row": str(record["row"]),
        "key": key and ", ".join(f"{name}={part}" for name, part in key.items()),
        "value": None
        if value is None
        else f"{value:.15g}"
        if isinstance(value, float)
        else str(value),
        "uncertainty": None if uncertainty is None else number(uncertainty),
        "donors": _donors(record["donors"] or [], record["file"]) or None,
    }


def _donors(donors: list[dict[str, Any]], own_file: str) -> str:
    rows: dict[str, list[str]] = {}
    for donor in donors[:_DONORS_SHOWN]:
        rows.setdefault(donor["file"], []).append(str(donor["row"]))
    lines = [
        f"row{'s' * (len(found) > 1)} {', '.join(found)}" + f" of {file}" * (file != own_file)
        for file, found in rows.items()
    ]
    more = len(donors) - _DONORS_SHOWN
    return "\n".join(lines + [f"and {more} more"] * (more > 0))
