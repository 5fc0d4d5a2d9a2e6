"""A Parquet file's footer: the schema of each column, and the key-value metadata."""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from impute_dask.parquet.format import (
    MAGIC,
    ColumnOrder,
    FileMetaData,
    KeyValue,
    Marker,
    Repetition,
    SchemaElement,
    Type,
)
from impute_dask.parquet.reader import open_reader

SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_ARROW_SCHEMA = b"ARROW:schema"
# These repeat the schema, and their readers would trust them over a changed one.
_FOREIGN_SCHEMAS = (SPARK_SCHEMA, b"parquet.avro.schema", b"avro.schema")


@dataclass(frozen=True, eq=False)
class Leaf:
    element: SchemaElement
    path: list[str]
    is_repeated: bool


@dataclass(frozen=True)
class ColumnSchema:
    """One top-level column: its schema elements, and the index of its first leaf in the file."""

    elements: list[SchemaElement]
    first_leaf: int = 0

    @property
    def name(self) -> str:
        return self.elements[0].name

    @property
    def is_flat(self) -> bool:
        return len(self.elements) == 1 and self.elements[0].repetition != Repetition.REPEATED

    @property
    def is_int96(self) -> bool:
        return any(element.type == Type.INT96 for element in self.elements)

    @cached_property
    def leaves(self) -> list[Leaf]:
        if self.is_flat and self.elements[0].type is not None:
            return [Leaf(self.elements[0], [self.name], False)]

        def walk(elements: Iterator[SchemaElement], path: list[str], repeated: bool) -> list[Leaf]:
            element = next(elements)
            path = [*path, element.name]
            repeated = repeated or element.repetition == Repetition.REPEATED
            if not element.num_children:
                return [] if element.type is None else [Leaf(element, path, repeated)]
            return [f for _ in range(element.num_children) for f in walk(elements, path, repeated)]

        return walk(iter(self.elements), [], False)

    @property
    def positions(self) -> range:
        return range(self.first_leaf, self.first_leaf + len(self.leaves))

    def optional(self) -> "ColumnSchema":
        top = self.elements[0].replace(repetition=Repetition.OPTIONAL)
        return ColumnSchema([top, *self.elements[1:]], self.first_leaf)


class Footer:
    def __init__(self, meta: FileMetaData) -> None:
        self.meta = meta

    @cached_property
    def columns(self) -> dict[str, ColumnSchema]:
        columns, elements = {}, self.meta.schema
        start, leaves, unread = 1, 0, 1
        for end, element in enumerate(elements[1:], 2):
            unread += (element.num_children or 0) - 1
            if unread == 0:
                column = ColumnSchema(elements[start:end], leaves)
                columns[column.name] = column
                start, leaves, unread = end, leaves + len(column.leaves), 1
        return columns

    @classmethod
    def read(cls, file: pa.NativeFile) -> "Footer":
        return cls(FileMetaData.decode(footer_bytes(file)))

    @classmethod
    def of(cls, schema: pa.Schema) -> "Footer":
        """What pyarrow would write for an empty file."""
        sink = pa.BufferOutputStream()
        pq.ParquetWriter(sink, schema, store_schema=False).close()
        return cls.read(pa.BufferReader(sink.getvalue()))

    def tail(self) -> bytes:
        """The bytes that end a file."""
        encoded = self.meta.encode()
        return encoded + len(encoded).to_bytes(4, "little") + MAGIC

    def for_pyarrow(self) -> pq.FileMetaData:
        return pq.read_metadata(pa.BufferReader(MAGIC + self.tail()))

    def arrow_schema(self) -> pa.Schema:
        return open_reader(pa.BufferReader(b""), self.for_pyarrow()).schema_arrow

    def with_columns(self, columns: Sequence[ColumnSchema]) -> "Footer":
        """The same writer and metadata over other columns, with no row groups."""
        root = self.meta.schema[0].replace(num_children=len(columns))
        elements = [root, *(element for column in columns for element in column.elements)]
        orders = None
        if self.meta.column_orders:
            orders = []
            for column in columns:
                original = self.columns.get(column.name)
                if original is not None and original.elements == column.elements:
                    orders += [self.meta.column_orders[leaf] for leaf in original.positions]
                else:
                    orders += [ColumnOrder().replace(by_type=Marker())] * len(column.leaves)
        return Footer(
            self.meta.replace(schema=elements, column_orders=orders, row_groups=[], num_rows=0)
        )

    def with_schema_metadata(self, old: pa.Schema, new: pa.Schema) -> "Footer":
        """Update the key-value metadata that repeats the schema, for Arrow, pandas and Spark."""
        pairs = {pair.key: pair.value for pair in self.meta.key_value_metadata or []}
        had_arrow_schema = pairs.pop(_ARROW_SCHEMA, None) is not None
        pairs = {key: value for key, value in pairs.items() if key not in _FOREIGN_SCHEMAS}
        if pandas := pairs.get(b"pandas"):
            pairs[b"pandas"] = _pandas_metadata(pandas, old, new)
        meta = self.meta.replace(key_value_metadata=None)
        if had_arrow_schema or not Footer(meta).arrow_schema().equals(new):
            embedded = new.with_metadata({key: value or b"" for key, value in pairs.items()})
            pairs[_ARROW_SCHEMA] = base64.b64encode(embedded.serialize())
        items = [KeyValue().replace(key=key, value=value) for key, value in pairs.items()]
        return Footer(meta.replace(key_value_metadata=items or None))


def footer_bytes(file: pa.NativeFile) -> bytes:
    end = file.size() - 8
    length = int.from_bytes(file.read_at(4, end), "little")
    return file.read_at(length, end - length)


def _pandas_metadata(encoded: bytes, old: pa.Schema, new: pa.Schema) -> bytes:
    """Remove the entries of dropped or retyped columns. pandas infers the types that it lacks."""
    types = dict(zip(new.names, new.types, strict=True))
    metadata = json.loads(encoded)
    indexes = [i for i in metadata["index_columns"] if not isinstance(i, str) or i in types]
    # A range index that has become a column.
    for position, index in enumerate(indexes):
        if isinstance(index, dict) and (name := index.get("name")) in types.keys() - old.names:
            indexes[position] = name
            entry = {"name": name, "field_name": name, "metadata": None}
            metadata["columns"].append(entry | {"pandas_type": "int64", "numpy_type": "int64"})
    kept = {f.name for f in old if types.get(f.name) == f.type}
    kept |= {i for i in indexes if isinstance(i, str)}
    columns = [c for c in metadata["columns"] if c.get("field_name", c["name"]) in kept]
    return json.dumps(metadata | {"index_columns": indexes, "columns": columns}).encode()
