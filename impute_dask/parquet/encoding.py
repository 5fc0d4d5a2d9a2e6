"""How to encode a column chunk: as its writer did, but without work that buys nothing.

Turns arrays into column chunks, which pyarrow writes in memory under stand-in names.

Encodes a column that is a few long runs of equal values, in time that follows the runs.

Most columns of an audit are like that, and handing them to pyarrow cell by cell would cost more
than writing the data.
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

_LEVELS = {"gzip": 6, "brotli": 4, "zstd": 1}
"""pyarrow's own for gzip and brotli, 9 and 8, take up to twice as long for much the same size."""
_HASTY_ZSTD = -7
_HASTY_GROWTH = 1.06
_TRIAL_STRETCHES, _STRETCH_BYTES = 4, 2**13


@dataclass(frozen=True)
class Style:
    codec: str = "zstd"
    dictionary: bool = False
    encoding: str | None = None
    """In a nested column it is for the integers, and `dictionary` is for the other leaves."""
    page_index: bool = False
    bloom_filter: bool = False
    checksums: bool = False
    level: int | None = None
    """Of compression. None until it is `tuned`."""

    @classmethod
    def like(cls, column: ColumnChunk) -> "Style":
        meta, dictionary = column.meta, _dictionary_paid(column)
        kept = [e.name for e in _KEPT_ENCODINGS if e in meta.encodings]
        return cls(
            CODECS[meta.codec],
            dictionary,
            kept[0] if kept and not dictionary else None,
            page_index=column.offset_index_offset is not None,
            bloom_filter=meta.bloom_filter_offset is not None and meta.type != Type.BOOLEAN,
        )

    @classmethod
    def new(cls, beside: ColumnChunk) -> "Style":
        return cls(CODECS[beside.meta.codec], dictionary=True)

    def tuned(self, array: pa.Array) -> "Style":
        """zstd spends most of a run's time on the noise in the last digits of floats, to save a
        twentieth. A trial on a few cells tells whether its hasty level would do about as well."""
        if self.level is not None or self.codec not in _LEVELS:
            return self
        is_bare = not (self.dictionary or self.encoding) and types.is_floating(array.type)
        is_hasty = self.codec == "zstd" and is_bare and _haste_pays(array)
        return _at_level(self, _HASTY_ZSTD if is_hasty else _LEVELS[self.codec])


@cache
def _at_level(style: Style, level: int) -> Style:
    return replace(style, level=level)


def _haste_pays(array: pa.Array) -> bool:
    width = array.type.byte_width
    length, step = _STRETCH_BYTES // width, len(array) // _TRIAL_STRETCHES
    if step < 2 * length:
        return False
    stretches = (array.slice(i * step, length).drop_null() for i in range(_TRIAL_STRETCHES))
    cells = np.concatenate([buffer_view(stretch, f"u{width}") for stretch in stretches])
    hasty, usual = (
        len(pa.Codec("zstd", level).compress(cells)) for level in (_HASTY_ZSTD, _LEVELS["zstd"])
    )
    return len(cells) > 0 and hasty <= _HASTY_GROWTH * usual


def _dictionary_paid(column: ColumnChunk) -> bool:
    """One that overflowed, or that made numbers no smaller, would waste its time again."""
    meta = column.meta
    used = [s.encoding for s in meta.encoding_stats or [] if s.page_type != Page.DICTIONARY]
    if not any(e in DICTIONARY for e in meta.encodings) or any(e not in DICTIONARY for e in used):
        return False
    if meta.type not in _WIDTHS:
        return True
    # Gaps count as values: once they are filled, a dictionary may well pay for them.
    return meta.uncompressed_size < _WIDTHS[meta.type] * meta.num_values


T = TypeVar("T")

_CELLS_AT_ONCE = 100_000
"""Short columns share a writer, whose start costs as much as some thousand cells. A long one is
made and encoded by itself, while it is still in the cache."""
_MIN_FOR_NUMPY = 4096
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
    encoded = thread_map(lambda part: _encode_bundle(list(map(make, items[part]))), bundles)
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
    is_worth = len(array) >= _MIN_FOR_NUMPY and not style.page_index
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


Run = tuple[bytes | None, int]
"""A value's plain bytes, without the length that precedes a string, and how often it repeats."""


def encode_runs(runs: Sequence[Run], leaf: Leaf) -> Chunk:
    """For an optional flat column, or for a leaf of a nested one that is all null."""
    runs = [(value, sum(map(itemgetter(1), same))) for value, same in groupby(runs, itemgetter(0))]
    pages, column = _one_run(runs[0], leaf) if len(runs) == 1 else _encode(runs, leaf)
    return Chunk.within(pa.BufferReader(pages), column)


@lru_cache(maxsize=2048)
def _one_run(run: Run, leaf: Leaf) -> tuple[bytes, ColumnChunk]:
    """The audits of small files are mostly the same few of these."""
    return _encode([run], leaf)


def _encode(runs: Sequence[Run], leaf: Leaf) -> tuple[bytes, ColumnChunk]:
    rows = sum(length for _, length in runs)
    present = [(value, length) for value, length in runs if value is not None]
    levels = _sized(_rle([(0, rows)], 1)) if leaf.is_repeated else b""
    levels += _sized(_rle([(value is not None, length) for value, length in runs], 1))
    statistics = Statistics().but(null_count=rows - sum(length for _, length in present))

    pages, encoding = b"\0", Encoding.PLAIN  # an offset of 0 would mean that there is no page
    if present:
        codes = {value: code for code, value in enumerate(dict(present))}
        entries = b"".join(map(_sized, codes) if leaf.element.type == Type.BYTE_ARRAY else codes)
        header = DictionaryPageHeader().but(num_values=len(codes), encoding=Encoding.PLAIN)
        pages += _page(entries, type=Page.DICTIONARY, dictionary=header)
        bits = max((len(codes) - 1).bit_length(), 1)
        levels += bytes([bits]) + _rle(
            [(codes[v], length) for v, length in present], (bits + 7) // 8
        )
        encoding, key = Encoding.RLE_DICTIONARY, sort_key(leaf.element) or bytes
        if leaf.element.type != Type.DOUBLE:
            statistics.min, statistics.max = min(codes, key=key), max(codes, key=key)
    data_offset = len(pages)
    data = DataPageHeader().but(
        num_values=rows,
        encoding=encoding,
        definition_encoding=Encoding.RLE,
        repetition_encoding=Encoding.RLE,
    )
    pages += _page(levels, type=Page.DATA, data=data)
    meta = ColumnMetaData().but(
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
    return pages, ColumnChunk().but(file_offset=0, meta=meta)


def _page(body: bytes, **fields: object) -> bytes:
    sizes = {"uncompressed_size": len(body), "compressed_size": len(body)}
    return PageHeader().but(**sizes, **fields).encode() + body


def _sized(raw: bytes) -> bytes:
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
