"""Turns arrays into column chunks, which pyarrow writes in memory under stand-in names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from impute_dask.storage.parquet import physical
from impute_dask.storage.parquet.chunks import Chunk
from impute_dask.storage.parquet.footer import ColumnSchema, Leaf, footer_bytes
from impute_dask.storage.parquet.format import (
    ColumnChunk,
    FileMetaData,
    Repetition,
    Statistics,
    Type,
)
from impute_dask.storage.parquet.style import Style
from impute_dask.table import numbers
from impute_dask.table.arrays import is_present
from impute_dask.threads import blocks, fan_out

T = TypeVar("T")

_CELLS_AT_ONCE = 100_000
"""Short columns share a writer, whose start costs as much as some thousand cells. A long one is
made and encoded by itself, while it is still in the cache."""
_PAGE_ROWS = 2**16
"""Unless the pages are indexed: then pyarrow's shorter ones let readers skip more."""


class Unencoded(NamedTuple):
    array: pa.Array
    """Physical values, or of the type that `schema` came from."""
    schema: ColumnSchema
    style: Style


def encode(make: Callable[[T], Unencoded], items: Sequence[T], rows: int) -> list[list[Chunk]]:
    """For each item, a chunk for each leaf of the column that `make` gives, which has `rows`."""
    bundles = blocks(len(items), max(_CELLS_AT_ONCE // rows, 1))
    encoded = fan_out(lambda part: _encode_bundle(list(map(make, items[part]))), bundles)
    return [chunks for bundle in encoded for chunks in bundle]


def _encode_bundle(columns: Sequence[Unencoded]) -> list[list[Chunk]]:
    alike: dict[tuple[Style, bool], dict[str, Unencoded]] = {}
    for i, column in enumerate(columns):
        # Page statistics cannot be corrected afterwards, so a column that needs that gets none.
        is_ordered = all(map(_sorts_natively, column.schema.leaves))
        alike.setdefault((column.style.tuned(column.array), is_ordered), {})[str(i)] = column

    chunks: dict[str, list[Chunk]] = {}
    for (style, is_ordered), named in alike.items():
        file = _write(named, style, is_ordered)
        (group,) = FileMetaData.decode_known(footer_bytes(file)).row_groups
        written = iter(group.columns)
        for name, (array, schema, _) in named.items():
            chunks[name] = []
            for leaf, chunk in zip(schema.leaves, written, strict=False):
                chunk.meta.path, chunk.meta.type = leaf.path, leaf.element.type
                if schema.is_flat:
                    _mend_statistics(chunk, array, leaf, is_ordered)
                chunks[name].append(Chunk.within(file, chunk))
    return [chunks[str(i)] for i in range(len(columns))]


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


def _sorts_natively(leaf: Leaf) -> bool:
    element = leaf.element
    as_bytes = element.type in (Type.BYTE_ARRAY, Type.FIXED) and physical.is_decimal(element)
    if as_bytes and not types.is_decimal(physical.physical_type(element)):
        return False
    return physical.sort_key(element) is not None


def _mend_statistics(column: ColumnChunk, array: pa.Array, leaf: Leaf, is_ordered: bool) -> None:
    if not is_ordered:
        statistics = column.meta.statistics = Statistics().but(null_count=array.null_count)
        if key := physical.sort_key(leaf.element):
            values = array.drop_null().unique().to_pylist()
            statistics.min, statistics.max = (f(values, key=key, default=None) for f in (min, max))
    elif types.is_floating(array.type) and (found := column.meta.statistics):
        is_nan = np.isnan(numbers.ticks(array))
        found.nan_count = int(np.count_nonzero(is_nan & is_present(array))) if is_nan.any() else 0
        # A bound of zero has the outer sign, which in IEEE 754's total order no cell need have.
        if found.min == bytes(array.type.byte_width - 1) + b"\x80":
            found.is_min_exact = False
        if found.max == bytes(array.type.byte_width):
            found.is_max_exact = False
