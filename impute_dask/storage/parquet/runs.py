"""Encodes a column that is a few long runs of equal values, in time that follows the runs.

Most columns of an audit are like that, and handing them to pyarrow cell by cell would cost more
than writing the data.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

import pyarrow as pa

from impute_dask.storage.parquet.chunks import Chunk
from impute_dask.storage.parquet.footer import Leaf
from impute_dask.storage.parquet.format import (
    ColumnChunk,
    ColumnMetaData,
    DataPageHeader,
    DictionaryPageHeader,
    Encoding,
    Page,
    PageHeader,
    Statistics,
    Type,
)
from impute_dask.storage.parquet.physical import sort_key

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
