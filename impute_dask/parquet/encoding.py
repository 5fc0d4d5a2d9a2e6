"""Encodes arrays as column chunks, with the options that the input's writer used.

pyarrow writes them to memory under placeholder names, and their metadata is then corrected.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from impute_dask.parquet import statistics
from impute_dask.parquet.chunks import Chunk
from impute_dask.parquet.footer import ColumnSchema, Leaf, footer_bytes
from impute_dask.parquet.format import (
    DICTIONARY,
    ColumnChunk,
    ColumnMetaData,
    DataPageHeader,
    DictionaryPageHeader,
    Encoding,
    FileMetaData,
    Page,
    PageHeader,
    Repetition,
    Statistics,
    Type,
)
from impute_dask.parquet.physical import sort_key
from impute_dask.table.arrays import buffer_view
from impute_dask.threads import blocks, thread_map

# pyarrow cannot write Hadoop's framing of LZ4 (5), which the format has replaced with LZ4_RAW (7).
CODECS = {0: "none", 1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4", 6: "zstd", 7: "lz4"}
_KEPT_ENCODINGS = (
    Encoding.DELTA_BINARY_PACKED,
    Encoding.DELTA_LENGTH_BYTE_ARRAY,
    Encoding.DELTA_BYTE_ARRAY,
    Encoding.BYTE_STREAM_SPLIT,
)
_WIDTHS: dict[int | None, int] = {Type.INT32: 4, Type.INT64: 8, Type.FLOAT: 4, Type.DOUBLE: 8}

_FLOATS = pa.float32(), pa.float64()

_LEVELS = {"gzip": 6, "brotli": 4, "zstd": 1}
"""pyarrow's defaults for gzip and brotli, 9 and 8, take up to twice as long for a similar size."""
_FAST_ZSTD = -7
_FAST_MAX_GROWTH = 1.06
"""The fast level is used if a sample grows by no more than this factor (a rule of thumb)."""
_TRIAL_SLICES, _SLICE_BYTES = 4, 2**13

T = TypeVar("T")

_CELLS_AT_ONCE = 100_000
"""Short columns share a writer, which costs as much to start as a few thousand cells to encode. A
long column is built and encoded alone, while it is still in the CPU cache."""
_MIN_FOR_NUMPY = 4096
"""The length from which NumPy finds a minimum and maximum faster than pyarrow (empirical)."""
_PAGE_ROWS = 2**16
"""Rows per page. Indexed pages keep pyarrow's shorter default, which lets readers skip more."""

ValueRun = tuple[bytes | None, int]
"""A value's plain encoding, without the length prefix of a string, and how often it repeats."""


@dataclass(frozen=True)
class WriteOptions:
    codec: str = "zstd"
    dictionary: bool = False
    encoding: str | None = None
    """In a nested column it is for the integers, and `dictionary` is for the other leaves."""
    page_index: bool = False
    bloom_filter: bool = False
    checksums: bool = False
    level: int | None = None
    """The compression level. None until `tuned` chooses it."""

    @classmethod
    def of(cls, column: ColumnChunk) -> "WriteOptions":
        meta, dictionary = column.meta, _dictionary_helped(column)
        kept = [e.name for e in _KEPT_ENCODINGS if e in meta.encodings]
        return cls(
            CODECS[meta.codec],
            dictionary,
            kept[0] if kept and not dictionary else None,
            page_index=column.offset_index_offset is not None,
            bloom_filter=meta.bloom_filter_offset is not None and meta.type != Type.BOOLEAN,
        )

    @classmethod
    def for_new_column(cls, neighbour: ColumnChunk) -> "WriteOptions":
        return cls(CODECS[neighbour.meta.codec], dictionary=True)

    def tuned(self, array: pa.Array) -> "WriteOptions":
        """Choose the compression level. zstd spends most of a run's time on the random low digits
        of floats, to save about 5%. A sample tells whether its fast level does about as well."""
        if self.level is not None or self.codec not in _LEVELS:
            return self
        is_plain_float = not (self.dictionary or self.encoding) and types.is_floating(array.type)
        is_fast = self.codec == "zstd" and is_plain_float and _suits_fast_zstd(array)
        return _at_level(self, _FAST_ZSTD if is_fast else _LEVELS[self.codec])


class ColumnData(NamedTuple):
    array: pa.Array
    """Physical values, or of the type that `schema` came from."""
    schema: ColumnSchema
    options: WriteOptions


def encode(make: Callable[[T], ColumnData], items: Sequence[T], rows: int) -> list[list[Chunk]]:
    """Encode the column of `rows` rows that `make` builds from each item, as one chunk per leaf."""
    bundles = blocks(len(items), max(_CELLS_AT_ONCE // max(rows, 1), 1))
    encoded = thread_map(lambda part: _encode_bundle(list(map(make, items[part]))), bundles)
    return [chunks for bundle in encoded for chunks in bundle]


def encode_runs(runs: Sequence[ValueRun], leaf: Leaf) -> Chunk:
    """Write a column of a few long runs directly as RLE pages, in time proportional to the runs.

    Most audit columns are like that, and pyarrow, which goes cell by cell, takes about 200 times as
    long on a million records. The leaf must be an optional flat column, or part of a nested one
    that is all null.
    """
    runs = [(value, sum(map(itemgetter(1), same))) for value, same in groupby(runs, itemgetter(0))]
    pages, column = _one_run(runs[0], leaf) if len(runs) == 1 else _encode_run_pages(runs, leaf)
    return Chunk.in_file(pa.BufferReader(pages), column)


@cache
def _at_level(options: WriteOptions, level: int) -> WriteOptions:
    return replace(options, level=level)


def _suits_fast_zstd(array: pa.Array) -> bool:
    width = array.type.byte_width
    length, step = _SLICE_BYTES // width, len(array) // _TRIAL_SLICES
    if step < 2 * length:
        return False
    samples = (array.slice(i * step, length).drop_null() for i in range(_TRIAL_SLICES))
    cells = np.concatenate([buffer_view(sample, f"u{width}") for sample in samples])
    fast, usual = (
        len(pa.Codec("zstd", level).compress(cells)) for level in (_FAST_ZSTD, _LEVELS["zstd"])
    )
    return len(cells) > 0 and fast <= _FAST_MAX_GROWTH * usual


def _dictionary_helped(column: ColumnChunk) -> bool:
    """A dictionary that overflowed, or that made numbers no smaller, is not worth trying again."""
    meta = column.meta
    used = [s.encoding for s in meta.encoding_stats or [] if s.page_type != Page.DICTIONARY]
    if not any(e in DICTIONARY for e in meta.encodings) or any(e not in DICTIONARY for e in used):
        return False
    if meta.type not in _WIDTHS:
        return True
    # Gaps count as values: once they are filled, a dictionary may well save space.
    return meta.uncompressed_size < _WIDTHS[meta.type] * meta.num_values


def _encode_bundle(columns: Sequence[ColumnData]) -> list[list[Chunk]]:
    by_options: dict[tuple[WriteOptions, bool], dict[str, ColumnData]] = {}
    custom = list(map(_custom_statistics, columns))
    for i, (array, schema, options) in enumerate(columns):
        # Page statistics cannot be corrected afterwards, so a column that needs that gets none.
        has_statistics = custom[i] is None and all(map(statistics.sorts_natively, schema.leaves))
        options = options.tuned(array)
        if custom[i] is not None and array.type in _FLOATS and options.dictionary:
            # The dictionary encoder hashes integers faster.
            array = array.view(pa.int64() if array.type == pa.float64() else pa.int32())
        batch = by_options.setdefault((options, has_statistics), {})
        batch[str(i)] = ColumnData(array, schema, options)

    chunks: list[list[Chunk]] = [[] for _ in columns]
    for (options, has_statistics), named in by_options.items():
        file = _write(named, options, has_statistics)
        (group,) = FileMetaData.decode_known(footer_bytes(file)).row_groups
        written = iter(group.columns)
        for i in map(int, named):
            array, schema, _ = columns[i]
            for leaf, chunk in zip(schema.leaves, written, strict=False):
                meta = chunk.meta
                meta.path, meta.type = leaf.path, leaf.element.type
                meta.statistics = custom[i] or meta.statistics
                if schema.is_flat and types.is_floating(array.type) and meta.statistics:
                    statistics.complete_for_floats(meta.statistics)
                chunks[i].append(Chunk.in_file(file, chunk))
    return chunks


def _custom_statistics(column: ColumnData) -> Statistics | None:
    """Statistics that we compute because pyarrow's would be wrong or slower, or else None."""
    array, schema, options = column
    if not schema.is_flat:
        return None
    if not statistics.sorts_natively(schema.leaves[0]):
        return statistics.of_values(array, schema.leaves[0])
    is_faster = len(array) >= _MIN_FOR_NUMPY and not options.page_index
    return (statistics.of_numbers(array) if is_faster else None) or statistics.of_nans(array)


def _write(
    columns: dict[str, ColumnData], options: WriteOptions, has_statistics: bool
) -> pa.NativeFile:
    arguments: dict[str, Any] = {"use_dictionary": options.dictionary}
    if options.encoding:
        is_encoded = {
            ".".join([name, *leaf.path[1:]]): column.schema.is_flat
            or leaf.element.type in (Type.INT32, Type.INT64)
            for name, column in columns.items()
            for leaf in column.schema.leaves
        }
        others = [path for path in is_encoded if not is_encoded[path]]
        arguments["column_encoding"] = {p: options.encoding for p in is_encoded if is_encoded[p]}
        arguments["use_dictionary"] = options.dictionary and others
    if options.bloom_filter:
        arguments["bloom_filter_options"] = {
            name: {"ndv": max(len(column.array.unique()), 1)}
            for name, column in columns.items()
            if column.schema.is_flat
        }
    schema = pa.schema(
        pa.field(name, array.type, column_schema.elements[0].repetition == Repetition.OPTIONAL)
        for name, (array, column_schema, _) in columns.items()
    )
    table = pa.Table.from_arrays([column.array for column in columns.values()], schema=schema)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        schema,
        compression=options.codec,
        compression_level=options.level,
        data_page_version="1.0",  # readers mis-decode version 2 under an old `created_by`
        store_schema=False,
        write_statistics=has_statistics,
        write_page_index=options.page_index,
        write_page_checksum=options.checksums,
        write_batch_size=8192,
        max_rows_per_page=None if options.page_index else _PAGE_ROWS,
        **arguments,
    ) as writer:
        writer.write_table(table, len(table))
    return pa.BufferReader(sink.getvalue())


@lru_cache(maxsize=2048)
def _one_run(run: ValueRun, leaf: Leaf) -> tuple[bytes, ColumnChunk]:
    """The audits of small files are mostly the same few of these."""
    return _encode_run_pages([run], leaf)


def _encode_run_pages(runs: Sequence[ValueRun], leaf: Leaf) -> tuple[bytes, ColumnChunk]:
    rows = sum(length for _, length in runs)
    present = [(value, length) for value, length in runs if value is not None]
    levels = _length_prefixed(_rle([(0, rows)], 1)) if leaf.is_repeated else b""
    levels += _length_prefixed(_rle([(value is not None, length) for value, length in runs], 1))
    statistics = Statistics().replace(null_count=rows - sum(length for _, length in present))

    pages, encoding = b"\0", Encoding.PLAIN  # an offset of 0 would mean that there is no page
    if present:
        codes = {value: code for code, value in enumerate(dict(present))}
        entries = b"".join(
            map(_length_prefixed, codes) if leaf.element.type == Type.BYTE_ARRAY else codes
        )
        header = DictionaryPageHeader().replace(num_values=len(codes), encoding=Encoding.PLAIN)
        pages += _page(entries, type=Page.DICTIONARY, dictionary=header)
        bits = max((len(codes) - 1).bit_length(), 1)
        indices = [(codes[value], length) for value, length in present]
        levels += bytes([bits]) + _rle(indices, (bits + 7) // 8)
        encoding, key = Encoding.RLE_DICTIONARY, sort_key(leaf.element) or bytes
        if leaf.element.type != Type.DOUBLE:
            statistics.min, statistics.max = min(codes, key=key), max(codes, key=key)
    data_offset = len(pages)
    data = DataPageHeader().replace(
        num_values=rows,
        encoding=encoding,
        definition_encoding=Encoding.RLE,
        repetition_encoding=Encoding.RLE,
    )
    pages += _page(levels, type=Page.DATA, data=data)
    meta = ColumnMetaData().replace(
        type=leaf.element.type,
        encodings=sorted({Encoding.PLAIN, Encoding.RLE, encoding}),
        path=leaf.path,
        codec=0,
        num_values=rows,
        uncompressed_size=len(pages) - 1,
        compressed_size=len(pages) - 1,
        data_page_offset=data_offset,
        dictionary_page_offset=1 if present else None,
        statistics=statistics,
    )
    return pages, ColumnChunk().replace(file_offset=0, meta=meta)


def _page(body: bytes, **fields: object) -> bytes:
    sizes = {"uncompressed_size": len(body), "compressed_size": len(body)}
    return PageHeader().replace(**sizes, **fields).encode() + body


def _length_prefixed(raw: bytes) -> bytes:
    return len(raw).to_bytes(4, "little") + raw


def _rle(runs: Sequence[tuple[int, int]], width: int) -> bytes:
    """Each run is twice its length as a varint, and then its value."""
    encoded = bytearray()
    for value, length in runs:
        header = length << 1
        while header > 0x7F:
            encoded.append(header & 0x7F | 0x80)
            header >>= 7
        encoded.append(header)
        encoded += value.to_bytes(width, "little")
    return bytes(encoded)
