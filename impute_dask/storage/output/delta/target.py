"""The table that a manifest asks for: its schema, and a file for each file of data/."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow as pa
import xxhash
from pyarrow import types

from impute_dask.retrying import retried
from impute_dask.storage.checksums import Written
from impute_dask.storage.deltalake import library
from impute_dask.storage.location import Location
from impute_dask.storage.output.delta.log import Json, Snapshot
from impute_dask.storage.output.delta.schema import bare, has_type, table_schema
from impute_dask.storage.output.manifest import FileEntry, Manifest, decode_schema
from impute_dask.storage.parquet.footer import Footer
from impute_dask.storage.schemas import output_schema
from impute_dask.table.literals import as_text, parse

Partition = tuple[tuple[str, str | None], ...]
"""Partition columns and their values, each value in one spelling."""


@dataclass(frozen=True)
class DataFile:
    location: Location
    """Its place in data/."""
    written: Written
    rows: int
    partition: Partition


@dataclass(frozen=True)
class Target:
    arrow: pa.Schema
    keys: pa.Schema
    """The partition columns, which are also the last of `arrow`."""
    files: dict[str, DataFile]
    """By their names in the table."""

    @classmethod
    def of(cls, output: Location, manifest: Manifest, table: Snapshot) -> "Target":
        keys, entries = decode_schema(manifest["keys"]), manifest["files"]
        columns = output_schema(
            decode_schema(manifest["schema"]),
            manifest["dropped_columns"],
            manifest["added_columns"],
        )
        first = output / _data_path(entries[0]) if entries else None
        key_types = dict(zip(keys.names, keys.types, strict=True))
        arrow = table_schema(columns, key_types, _instants(first, table))

        # A name stands for all that the file's `add` action says, so that a file never changes
        # under a reader, and a commit never both adds and removes one path.
        shape = xxhash.xxh3_64_hexdigest(f"{_as_json(arrow)} {keys.names}".encode())
        files = {}
        for entry in entries:
            path = _data_path(entry)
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
        return (bare(table.schema), table.partition_columns) == (bare(self.schema), self.keys.names)

    def partition(self, values: Mapping[str, str | None]) -> Partition:
        return _partition(values, self.keys)

    def mapped(self, table: Snapshot) -> set[str]:
        """The table's files that each stand for a whole file of data/, in its partition."""
        return {
            name
            for name, file in self.files.items()
            if (add := table.files.get(name))
            and add["size"] == file.written["size"]
            and self.partition(add["partitionValues"]) == file.partition
            and not add.get("deletionVector")
        }


def _data_path(entry: FileEntry) -> str:
    return next(path for path in entry["outputs"] if path.startswith("data/"))


def _as_json(schema: pa.Schema) -> str:
    return library().Schema.from_arrow(schema).to_json()


def _instants(file: Location | None, table: Snapshot) -> set[str]:
    """Spark stores instants as INT96, which Arrow reads as if they had no time zone."""
    with suppress(FileNotFoundError, pa.ArrowInvalid):
        if file is not None:
            return retried(lambda: _int96_columns(file))
    return {f["name"] for f in table.schema["fields"] if has_type(f["type"], "timestamp")}


def _int96_columns(location: Location) -> set[str]:
    with location.open(fetch=False) as file:
        return {name for name, column in Footer.read(file).columns.items() if column.is_int96}


def _partition(texts: Mapping[str, str | None], keys: pa.Schema) -> Partition:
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
    spelt = as_text(value)[0].as_py()
    # With a time zone, Delta asks for ISO 8601.
    return spelt.replace(" ", "T") if types.is_timestamp(type_) and type_.tz else spelt
