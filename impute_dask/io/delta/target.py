"""The Delta table that a manifest calls for: its schema, and one file for each file of data/."""

import json
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa
import xxhash
from pyarrow import types

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.delta.log import Json, Snapshot
from impute_dask.io.deltalake import import_deltalake
from impute_dask.io.files import FileDigest
from impute_dask.io.location import Location
from impute_dask.io.manifest import Manifest, decode_schema
from impute_dask.io.schemas import output_schema
from impute_dask.parquet.footer import Footer
from impute_dask.retry import retried
from impute_dask.table.arrays import value_type, working_type
from impute_dask.table.literals import as_text, parse

FieldPath = tuple[str, ...]
"""The names that lead to a field. A list's or map's parts are named as in Delta's JSON."""

_PARTS = ("elementType", "keyType", "valueType")

_SAME_IN_DELTA = (
    types.is_boolean, types.is_signed_integer, types.is_float32, types.is_float64,
    types.is_string, types.is_binary, types.is_date32, types.is_decimal128,
)  # fmt: skip

PartitionValues = tuple[tuple[str, str | None], ...]
"""Partition columns and their values, each value in canonical form."""


def table_schema(
    columns: pa.Schema, keys: Mapping[str, pa.DataType], instants: Container[str] = ()
) -> pa.Schema:
    """The schema as Delta has it, without metadata. `instants` names the INT96 columns.

    A type that Delta would change or cannot name is refused.
    """

    def in_delta(type_: pa.DataType, name: str) -> pa.DataType:
        type_ = value_type(type_) if types.is_float16(type_) else working_type(type_)
        if types.is_timestamp(type_) and type_.unit != "ns":
            return pa.timestamp("us", "UTC" if type_.tz or name in instants else None)
        if types.is_struct(type_):
            _refuse_case_variants([f"{name}.{field.name}" for field in type_])
            return pa.struct([pa.field(f.name, in_delta(f.type, name), f.nullable) for f in type_])
        if types.is_map(type_):
            return pa.map_(in_delta(type_.key_type, name), in_delta(type_.item_type, name))
        if types.is_list(type_) or types.is_large_list(type_):
            return pa.list_(in_delta(type_.value_type, name))
        if any(test(type_) for test in _SAME_IN_DELTA):
            return type_
        raise InputError(
            f"Delta Lake has no type for column {name!r} ({type_}). Cast it, or add --no-delta."
        )

    import_deltalake()
    if binary := [name for name, type_ in keys.items() if types.is_binary(working_type(type_))]:
        raise InputError(
            "Delta Lake's readers disagree on binary partition values, as in "
            f"{quoted_list(binary)}. Cast the column to a string, or add --no-delta."
        )
    fields = [*columns, *(pa.field(name, type_) for name, type_ in keys.items())]
    _refuse_case_variants([field.name for field in fields])
    return pa.schema(pa.field(f.name, in_delta(f.type, f.name), f.nullable) for f in fields)


def walk(type_: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Json]]:
    """Every field of a schema, nested ones too."""
    if isinstance(type_, str):
        return
    for field in type_.get("fields", []):
        yield (*path, field["name"]), field
        yield from walk(field["type"], (*path, field["name"]))
    for part in _PARTS:
        yield from walk(type_.get(part, ""), (*path, part))


def without_metadata(type_: Any) -> Any:
    """A type reduced to its fields' names, order and types, which decide how a file is read."""
    if isinstance(type_, str):
        return type_
    if "fields" in type_:
        return [(field["name"], without_metadata(field["type"])) for field in type_["fields"]]
    return {part: without_metadata(type_[part]) for part in _PARTS if part in type_}


def has_type(type_: Any, name: str) -> bool:
    """Whether a type is, or holds, the primitive type of that name."""
    if isinstance(type_, str):
        return type_ == name
    inner = [field["type"] for field in type_.get("fields", [])]
    return any(has_type(t, name) for t in [*inner, *(type_.get(part, "") for part in _PARTS)])


def arrow_comments(schema: pa.Schema) -> dict[FieldPath, str]:
    """The comments in the metadata of Arrow's fields."""

    def within(type_: pa.DataType, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
        type_ = value_type(type_)
        if types.is_struct(type_):
            for field in type_:
                if comment := (field.metadata or {}).get(b"comment"):
                    yield (*path, field.name), comment.decode(errors="replace")
                yield from within(field.type, (*path, field.name))
        elif types.is_map(type_):
            yield from within(type_.key_type, (*path, "keyType"))
            yield from within(type_.item_type, (*path, "valueType"))
        elif types.is_nested(type_):
            yield from within(type_.value_type, (*path, "elementType"))

    return dict(within(pa.struct(schema), ()))


@dataclass(frozen=True)
class DataFile:
    location: Location
    """Its place in data/."""
    written: FileDigest
    rows: int
    partition: PartitionValues


@dataclass(frozen=True)
class TargetTable:
    arrow: pa.Schema
    keys: pa.Schema
    """The partition columns, which are also the last of `arrow`."""
    files: dict[str, DataFile]
    """By their names in the table."""

    @classmethod
    def of(cls, output: Location, manifest: Manifest, table: Snapshot) -> "TargetTable":
        keys, entries = decode_schema(manifest["keys"]), manifest["files"]
        schema = decode_schema(manifest["schema"])
        columns = output_schema(schema, manifest["dropped_columns"], manifest["added_columns"])
        paths = [next(p for p in entry["outputs"] if p.startswith("data/")) for entry in entries]
        first = output / paths[0] if paths else None
        key_types = dict(zip(keys.names, keys.types, strict=True))
        arrow = table_schema(columns, key_types, _utc_columns(first, table))

        # A name is a hash of all that the file's `add` action says, so that a file never changes
        # under a reader, and a commit never both adds and removes one path.
        shape = xxhash.xxh3_64_hexdigest(f"{_as_json(arrow)} {keys.names}".encode())
        files = {}
        for path, entry in zip(paths, entries, strict=True):
            written = entry["outputs"][path]
            identity = f"{path} {written['checksum']} {entry['partition']} {shape}"
            name = f"{xxhash.xxh3_128_hexdigest(identity.encode())}.parquet"
            partition = _partition(entry["partition"], keys)
            files[name] = DataFile(output / path, written, entry["rows"], partition)
        return cls(arrow, keys, files)

    @cached_property
    def schema(self) -> Json:
        return json.loads(_as_json(self.arrow))

    def has_layout_of(self, table: Snapshot) -> bool:
        return (without_metadata(table.schema), table.partition_columns) == (
            without_metadata(self.schema),
            self.keys.names,
        )

    def partition(self, values: Mapping[str, str | None]) -> PartitionValues:
        return _partition(values, self.keys)

    def mapped(self, table: Snapshot) -> set[str]:
        """The table's files that are a link to, or a copy of, a whole file of data/."""
        return {
            name
            for name, file in self.files.items()
            if (add := table.files.get(name))
            and add["size"] == file.written["size"]
            and self.partition(add["partitionValues"]) == file.partition
            and not add.get("deletionVector")
        }


def _refuse_case_variants(names: list[str]) -> None:
    counts = Counter(map(str.lower, names))
    if clashing := [name for name in names if counts[name.lower()] > 1]:
        raise InputError(
            f"Delta Lake cannot tell {quoted_list(clashing)} apart. Rename one, or add --no-delta."
        )


def _as_json(schema: pa.Schema) -> str:
    return import_deltalake().Schema.from_arrow(schema).to_json()


def _utc_columns(file: Location | None, table: Snapshot) -> set[str]:
    """Spark stores instants as INT96, which Arrow reads as if they had no time zone."""
    with suppress(FileNotFoundError, pa.ArrowInvalid):
        if file is not None:
            return retried(lambda: _int96_columns(file))
    return {f["name"] for f in table.schema["fields"] if has_type(f["type"], "timestamp")}


def _int96_columns(location: Location) -> set[str]:
    with location.open(fetch=False) as file:
        return {name for name, column in Footer.read(file).columns.items() if column.is_int96}


def _partition(texts: Mapping[str, str | None], keys: pa.Schema) -> PartitionValues:
    return tuple((key.name, _partition_value(texts.get(key.name), key.type)) for key in keys)


@lru_cache(maxsize=4096)
def _partition_value(text: str | None, type_: pa.DataType) -> str | None:
    """A value as Delta's log has it. There, the empty string is null."""
    if not text:
        return None
    try:
        value = parse(text, type_)
    except ValueError:
        return text
    formatted = as_text(value)[0].as_py()
    # With a time zone, Delta asks for ISO 8601.
    return formatted.replace(" ", "T") if types.is_timestamp(type_) and type_.tz else formatted
