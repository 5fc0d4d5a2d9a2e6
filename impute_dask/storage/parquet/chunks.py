"""Column chunks: found in a file, newly encoded, or joined from pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from impute_dask.storage.parquet import physical
from impute_dask.storage.parquet.footer import ColumnSchema, Footer, Leaf
from impute_dask.storage.parquet.format import (
    DICTIONARY,
    ColumnChunk,
    Encoding,
    Page,
    Repetition,
    Statistics,
    Type,
)
from impute_dask.table import numbers
from impute_dask.table.arrays import is_present

# pyarrow cannot write Hadoop's framing of LZ4 (5), which the format has replaced with LZ4_RAW (7).
CODECS = {0: "none", 1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4", 6: "zstd", 7: "lz4"}
_KEPT_ENCODINGS = (
    Encoding.DELTA_BINARY_PACKED,
    Encoding.DELTA_LENGTH_BYTE_ARRAY,
    Encoding.DELTA_BYTE_ARRAY,
    Encoding.BYTE_STREAM_SPLIT,
)
_CARRIER = "c"


@dataclass(frozen=True)
class Chunk:
    """A leaf's pages for one row group. The offsets in `column` are those of `file`."""

    column: ColumnChunk
    file: pa.NativeFile
    ranges: list[tuple[int, int]]
    """The start and length of each run of its bytes."""

    @classmethod
    def within(cls, file: pa.NativeFile, column: ColumnChunk) -> "Chunk":
        meta = column.meta
        offsets = (meta.dictionary_page_offset, meta.data_page_offset)
        return cls(
            column, file, [(min((o for o in offsets if o), default=0), meta.compressed_size)]
        )


@dataclass(frozen=True)
class Style:
    """How to encode a chunk."""

    codec: str = "zstd"
    dictionary: bool = False
    encoding: str | None = None
    page_index: bool = False
    bloom_filter: bool = False

    @classmethod
    def like(cls, column: ColumnChunk) -> "Style":
        meta = column.meta
        used = [s.encoding for s in meta.encoding_stats or [] if s.page_type != Page.DICTIONARY]
        # A dictionary that overflowed once would overflow again, after wasting its time.
        dictionary = all(e in DICTIONARY for e in used) and any(
            e in DICTIONARY for e in meta.encodings
        )
        return cls(
            CODECS[meta.codec],
            dictionary,
            next((e.name for e in _KEPT_ENCODINGS if e in meta.encodings and not dictionary), None),
            page_index=column.offset_index_offset is not None,
            bloom_filter=meta.bloom_filter_offset is not None,
        )

    @classmethod
    def new(cls, beside: ColumnChunk) -> "Style":
        return cls(CODECS[beside.meta.codec], dictionary=True)


def encode(array: pa.Array, schema: ColumnSchema, style: Style) -> list[Chunk]:
    """One chunk for each leaf. The array is physical, or has the type that `schema` came from."""
    element = schema.elements[0]
    options: dict[str, Any] = {"use_dictionary": style.dictionary}
    if schema.is_flat and style.encoding:
        options["column_encoding"] = {_CARRIER: style.encoding}
    if schema.is_flat and style.bloom_filter:
        options["bloom_filter_options"] = {_CARRIER: {"ndv": max(len(array.unique()), 1)}}
    # Page statistics cannot be corrected afterwards, so a column that needs that gets none.
    is_ordered = all(_sorts_natively(leaf) for leaf in schema.leaves)
    field = pa.field(_CARRIER, array.type, element.repetition == Repetition.OPTIONAL)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        pa.schema([field]),
        compression=style.codec,
        data_page_version="1.0",  # readers mis-decode version 2 under an old `created_by`
        store_schema=False,
        write_statistics=is_ordered,
        write_page_index=style.page_index,
        write_batch_size=8192,
        **options,
    ) as writer:
        writer.write_table(pa.Table.from_arrays([array], schema=writer.schema), len(array))

    file = pa.BufferReader(sink.getvalue())
    (group,) = Footer.read(file).meta.row_groups
    for column, leaf in zip(group.columns, schema.leaves, strict=True):
        column.meta.path, column.meta.type = leaf.path, leaf.element.type
        if schema.is_flat and not is_ordered:
            column.meta.statistics = _statistics(array, leaf)
        elif schema.is_flat and types.is_floating(array.type) and column.meta.statistics:
            is_nan = np.isnan(numbers.ticks(array))
            count = np.count_nonzero(is_nan & is_present(array)) if is_nan.any() else 0
            column.meta.statistics.nan_count = int(count)
    return [Chunk.within(file, column) for column in group.columns]


def _sorts_natively(leaf: Leaf) -> bool:
    element = leaf.element
    as_bytes = element.type in (Type.BYTE_ARRAY, Type.FIXED) and physical.is_decimal(element)
    if as_bytes and not types.is_decimal(physical.physical_type(element)):
        return False
    return physical.sort_key(element) is not None


def _statistics(array: pa.Array, leaf: Leaf) -> Statistics:
    statistics = Statistics().but(null_count=array.null_count)
    if key := physical.sort_key(leaf.element):
        values = array.drop_null().unique().to_pylist()
        statistics.min, statistics.max = (f(values, key=key, default=None) for f in (min, max))
    return statistics


def join(pieces: Sequence[Chunk], leaf: Leaf) -> Chunk:
    """One chunk from consecutive pieces in one file, which have no dictionary and no index."""
    metas = [piece.column.meta for piece in pieces]
    meta = metas[0].but(
        encodings=sorted({encoding for meta in metas for encoding in meta.encodings}),
        num_values=sum(meta.num_values for meta in metas),
        uncompressed_size=sum(meta.uncompressed_size for meta in metas),
        compressed_size=sum(meta.compressed_size for meta in metas),
        data_page_offset=pieces[0].ranges[0][0],
        statistics=None,
        encoding_stats=None,
        size_statistics=None,
    )
    if all(m.statistics and m.statistics.null_count is not None for m in metas):
        parts = [(m.statistics, m.num_values) for m in metas if m.statistics]
        meta.statistics = Statistics().but(null_count=sum(s.null_count or 0 for s, _ in parts))
        if all(s.nan_count is not None for s, _ in parts):
            meta.statistics.nan_count = sum(s.nan_count or 0 for s, _ in parts)
        valued = [s for s, values in parts if (s.null_count or 0) + (s.nan_count or 0) < values]
        lows, highs = (
            [s.min for s in valued if s.min is not None],
            [s.max for s in valued if s.max is not None],
        )
        if (key := physical.sort_key(leaf.element)) and len(lows) == len(highs) == len(valued) > 0:
            meta.statistics.min, meta.statistics.max = min(lows, key=key), max(highs, key=key)
    ranges = [span for piece in pieces for span in piece.ranges]
    return Chunk(ColumnChunk().but(file_offset=0, meta=meta), pieces[0].file, ranges)
