"""Turns arrays into column chunks, which pyarrow writes in memory under stand-in names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from impute_dask.storage.parquet import statistics
from impute_dask.storage.parquet.chunks import Chunk
from impute_dask.storage.parquet.footer import ColumnSchema, footer_bytes
from impute_dask.storage.parquet.format import (
    FileMetaData,
    Repetition,
    Statistics,
    Type,
)
from impute_dask.storage.parquet.style import Style
from impute_dask.threads import blocks, fan_out

T = TypeVar("T")

_CELLS_AT_ONCE = 100_000
"""Short columns share a writer, whose start costs as much as some thousand cells. A long one is
made and encoded by itself, while it is still in the cache."""
_LEAST_FOR_NUMPY = 4096
"""The rows from which NumPy finds a column's bounds sooner than pyarrow's writer does."""
_PAGE_ROWS = 2**16
"""Unless the pages are indexed: then pyarrow's shorter ones let readers skip more."""


class Unencoded(NamedTuple):
    array: pa.Array
    """Physical values, or of the type that `schema` came from."""
    schema: ColumnSchema
    style: Style


def encode(make: Callable[[T], Unencoded], items: Sequence[T], rows: int) -> list[list[Chunk]]:
    """For each item, a chunk for each leaf of the column that `make` gives, which has `rows`."""
    bundles = blocks(len(items), max(_CELLS_AT_ONCE // max(rows, 1), 1))
    encoded = fan_out(lambda part: _encode_bundle(list(map(make, items[part]))), bundles)
    return [chunks for bundle in encoded for chunks in bundle]


def _encode_bundle(columns: Sequence[Unencoded]) -> list[list[Chunk]]:
    alike: dict[tuple[Style, bool], dict[str, Unencoded]] = {}
    own = list(map(_own_statistics, columns))
    for i, (array, schema, style) in enumerate(columns):
        # Page statistics cannot be corrected afterwards, so a column that needs that gets none.
        has_statistics = own[i] is None and all(map(statistics.sorts_natively, schema.leaves))
        style = style.tuned(array)
        if own[i] is not None and types.is_floating(array.type) and style.dictionary:
            array = array.view(
                pa.int64() if array.type == pa.float64() else pa.int32()
            )  # hashes faster
        alike.setdefault((style, has_statistics), {})[str(i)] = Unencoded(array, schema, style)

    chunks: list[list[Chunk]] = [[] for _ in columns]
    for (style, has_statistics), named in alike.items():
        file = _write(named, style, has_statistics)
        (group,) = FileMetaData.decode_known(footer_bytes(file)).row_groups
        written = iter(group.columns)
        for i in map(int, named):
            array, schema, _ = columns[i]
            for leaf, chunk in zip(schema.leaves, written, strict=False):
                meta = chunk.meta
                meta.path, meta.type = leaf.path, leaf.element.type
                meta.statistics = own[i] or meta.statistics
                if schema.is_flat and types.is_floating(array.type) and meta.statistics:
                    statistics.complete_for_floats(meta.statistics, array)
                chunks[i].append(Chunk.within(file, chunk))
    return chunks


def _own_statistics(column: Unencoded) -> Statistics | None:
    """Where pyarrow's would be wrong, or slower."""
    array, schema, style = column
    if not schema.is_flat:
        return None
    if not statistics.sorts_natively(schema.leaves[0]):
        return statistics.of_values(array, schema.leaves[0])
    is_worth = len(array) >= _LEAST_FOR_NUMPY and not style.page_index
    return statistics.of_numbers(array) if is_worth else None


def _write(columns: dict[str, Unencoded], style: Style, has_statistics: bool) -> pa.NativeFile:
    options: dict[str, Any] = {"use_dictionary": style.dictionary}
    if style.encoding:
        is_encoded = {
            ".".join([name, *leaf.path[1:]]): column.schema.is_flat
            or leaf.element.type in (Type.INT32, Type.INT64)
            for name, column in columns.items()
            for leaf in column.schema.leaves
        }
        options["column_encoding"] = {p: style.encoding for p, is_ in is_encoded.items() if is_}
        options["use_dictionary"] = style.dictionary and [
            p for p in is_encoded if not is_encoded[p]
        ]
    if style.bloom_filter:
        options["bloom_filter_options"] = {
            name: {"ndv": max(len(column.array.unique()), 1)}
            for name, column in columns.items()
            if column.schema.is_flat
        }
    schema = pa.schema(
        pa.field(name, array.type, own.elements[0].repetition == Repetition.OPTIONAL)
        for name, (array, own, _) in columns.items()
    )
    table = pa.Table.from_arrays([column.array for column in columns.values()], schema=schema)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        schema,
        compression=style.codec,
        compression_level=style.level,
        data_page_version="1.0",  # readers mis-decode version 2 under an old `created_by`
        store_schema=False,
        write_statistics=has_statistics,
        write_page_index=style.page_index,
        write_page_checksum=style.checksums,
        write_batch_size=8192,
        max_rows_per_page=None if style.page_index else _PAGE_ROWS,
        **options,
    ) as writer:
        writer.write_table(table, len(table))
    return pa.BufferReader(sink.getvalue())
