"""Reads one input file's footer: validates it, and cuts its rows into spans."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.listing import not_parquet
from impute_dask.io.location import Location
from impute_dask.io.schemas import (
    as_declared,
    categoricals_in,
    deserialize,
    with_types,
)
from impute_dask.io.splits import RangeIndex
from impute_dask.parquet.encoding import CODECS
from impute_dask.parquet.footer import ColumnSchema, Footer
from impute_dask.parquet.format import ENCRYPTED_MAGIC, MAGIC, ColumnChunk, Repetition
from impute_dask.parquet.reader import Span, leaf_positions, open_reader, reading
from impute_dask.threads import blocks

SPAN_BYTES = 32 * 2**20
"""Small row groups are joined, and giant ones are sliced, to about this many decoded bytes."""
GIANT_BYTES = 96 * 2**20
MAX_COLUMNS = 20_000
_OLD_DUCKDB = re.compile(r"DuckDB($| version v(0|1\.[0-4])\.)")


@dataclass(frozen=True)
class FileInfo:
    schema: bytes
    """The Arrow schema without its metadata, serialized so that equal ones can be shared."""
    spans: list[Span]
    categoricals: Mapping[str, bool]
    empty: frozenset[str]
    """The flat columns that hold no value."""
    int96: frozenset[str]
    index: RangeIndex | None = None
    spells_null: bool = False
    """Whether its writer names the folder of a missing key NULL, as DuckDB 1 did."""

    def columns(self, declared: pa.Schema | None, others: pa.Schema | None) -> pa.Schema:
        """Its schema beside the columns that `others` types. A column without a value takes any
        type, and INT96 does not say whether it is in UTC."""
        schema = as_declared(deserialize(self.schema), declared)
        typed = {field.name: field.type for field in others or [] if not types.is_null(field.type)}
        if self.index and self.index.name in typed.keys() - schema.names:
            schema = schema.append(pa.field(self.index.name, pa.int64()))
        zoned = {n: typed[n] for n in self.int96 & typed.keys() if getattr(typed[n], "tz", None)}
        return with_types(schema, zoned | dict.fromkeys(self.empty & typed.keys(), pa.null()))


def inspect(location: Location) -> FileInfo:
    with location.open(fetch=False) as file, reading(location):
        _check_ends(location, file)
        reader = open_reader(file)
        metadata, schema = reader.metadata, reader.schema_arrow
        if len(schema) > MAX_COLUMNS:
            raise InputError(
                f"{location} has {len(schema):,} columns; the limit is {MAX_COLUMNS:,}. "
                "Split it by columns."
            )
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise InputError(
                f"{location} has several columns named {quoted_list(repeated)}. Rename them."
            )
        _check_chunks(location, footer := Footer.read(file), file.size())
        flat = [column for column in footer.columns.values() if column.is_flat]
        serialized = schema.remove_metadata().serialize().to_pybytes()
        stored = metadata.metadata or {}
        return FileInfo(
            serialized,
            _spans(metadata, schema),
            categoricals_in(stored.get(b"pandas"), stored.get(b"ARROW:schema")),
            frozenset(c.name for c in flat if metadata.num_rows and _is_empty(footer, c)),
            frozenset(column.name for column in flat if column.is_int96),
            _range_index(schema, metadata.num_rows),
            bool(_OLD_DUCKDB.match(metadata.created_by or "")),
        )


def _is_empty(footer: Footer, column: ColumnSchema) -> bool:
    return column.elements[0].repetition == Repetition.OPTIONAL and all(
        (statistics := group.columns[column.first_leaf].meta.statistics) is not None
        and statistics.null_count == group.num_rows
        for group in footer.meta.row_groups
    )


def _range_index(schema: pa.Schema, rows: int) -> RangeIndex | None:
    """Like pyarrow, this ignores an index of another length, which was copied from elsewhere."""
    pandas = (schema.metadata or {}).get(b"pandas", b"")
    if b'"range"' in pandas and b'"range", "name": null' not in pandas:
        with suppress(ValueError, KeyError, TypeError):
            (index,) = json.loads(pandas)["index_columns"]
            values = range(index["start"], index["stop"], index["step"])
            if index["name"] is not None and len(values) == rows:
                return RangeIndex(str(index["name"]), values)
    return None


def _check_ends(location: Location, file: pa.NativeFile) -> None:
    head, tail = file.read_at(4, 0), file.read_at(4, max(file.size() - 4, 0))
    if ENCRYPTED_MAGIC in (head, tail):
        raise _encrypted(location)
    if not MAGIC.startswith(head):
        raise not_parquet(location)
    if tail != MAGIC or file.size() < 12:
        raise InputError(
            f"{location} is {'truncated: its Parquet footer is missing' if head else 'empty'}. Its "
            "writer may have failed or may still be running. Write or copy it again."
        )


def _check_chunks(location: Location, footer: Footer, size: int) -> None:
    if footer.meta.encryption is not None:
        raise _encrypted(location)
    physical = [leaf.element.type for column in footer.columns.values() for leaf in column.leaves]
    for group in footer.meta.row_groups:
        if group.num_rows < 0 or [c.meta and c.meta.type for c in group.columns] != physical:
            raise pa.ArrowInvalid("a row group does not match its schema")
        for chunk in group.columns:
            if chunk.file_path:
                raise InputError(
                    f"{location} only points at other files. Give their folder instead."
                )
            if group.num_rows and not _lies_within(chunk, size):
                raise pa.ArrowInvalid("a column chunk lies outside the file")
            if chunk.meta.codec not in CODECS:
                raise InputError(
                    f"{location} is corrupt, or compressed with LZO. Write it with zstd."
                )


def _lies_within(chunk: ColumnChunk, size: int) -> bool:
    meta = chunk.meta
    ranges = (
        (meta.data_page_offset, 0),
        (meta.dictionary_page_offset or meta.data_page_offset, meta.compressed_size),
        (meta.bloom_filter_offset, meta.bloom_filter_length),
        (chunk.column_index_offset, chunk.column_index_length),
        (chunk.offset_index_offset, chunk.offset_index_length),
    )
    return all(0 <= (at or 0) <= (at or 0) + (length or 0) <= size for at, length in ranges)


def _encrypted(location: Location) -> InputError:
    return InputError(f"{location} is encrypted, which is not supported. Write a decrypted copy.")


def _spans(metadata: pq.FileMetaData, schema: pa.Schema) -> list[Span]:
    # Encoded sizes understate what dictionaries and runs decode to: a cell counts 8 bytes or more.
    width = 8 * sum(map(len, leaf_positions(schema).values()))
    spans: list[Span] = []
    start = 0
    for g in range(metadata.num_row_groups):
        group = metadata.row_group(g)
        rows, size = group.num_rows, max(group.total_byte_size, group.num_rows * width)
        if rows and size > GIANT_BYTES:
            for part in blocks(rows, max(rows * SPAN_BYTES // size, 1)):
                skip, length = part.start, part.stop - part.start
                spans.append(Span((g,), start + skip, length, size * length // rows, skip))
        elif rows and spans and spans[-1].skip is None and spans[-1].size + size <= SPAN_BYTES:
            last = spans[-1]
            spans[-1] = Span((*last.groups, g), last.start, last.rows + rows, last.size + size)
        elif rows:
            spans.append(Span((g,), start, rows, size))
        start += rows
    return spans
