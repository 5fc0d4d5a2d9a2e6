"""Builds a Parquet file by copying encoded column chunks from other files or from memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from impute_dask.parquet import statistics
from impute_dask.parquet.footer import Footer, Leaf
from impute_dask.parquet.format import (
    MAGIC,
    BloomFilterHeader,
    ColumnChunk,
    OffsetIndex,
    PageHeader,
    RowGroup,
)

_HEADER_START = 32
"""Enough bytes for a page header's type, two sizes and checksum."""

_LONGEST_HEADER = 100
_SHORT_SIZES = re.compile(rb"parquet-mr( version (0\.|1\.[01]\.|1\.2\.[0-8]\b)|$)")
"""These writers left the dictionary page's header out of a chunk's size (PARQUET-816)."""


class ByteSink(Protocol):
    size: int

    def write(self, block: bytes) -> int: ...
    def copy(self, file: pa.NativeFile, start: int, length: int) -> None: ...


class Openable(Protocol):
    def open(self) -> pa.NativeFile: ...


@dataclass(frozen=True)
class Chunk:
    """A leaf's pages for one row group. The offsets in `column` are those of `file`."""

    column: ColumnChunk
    file: pa.NativeFile
    ranges: list[tuple[int, int]]
    """The start and length of each run of its bytes."""

    @classmethod
    def in_file(cls, file: pa.NativeFile, column: ColumnChunk) -> "Chunk":
        offsets = (column.meta.dictionary_page_offset, column.meta.data_page_offset)
        start = min(filter(None, offsets), default=0)
        return cls(column, file, [(start, column.meta.compressed_size)])

    @property
    def has_checksums(self) -> bool:
        start = self.file.read_at(_HEADER_START, self.ranges[0][0])
        return "checksum" in PageHeader.leading_int_fields(start)


def join_chunks(pieces: Sequence[Chunk], leaf: Leaf) -> Chunk:
    """One chunk from consecutive pieces in one file, which have no dictionary and no index."""
    metas = [piece.column.meta for piece in pieces]
    meta = metas[0].replace(
        encodings=sorted({encoding for meta in metas for encoding in meta.encodings}),
        num_values=sum(meta.num_values for meta in metas),
        uncompressed_size=sum(meta.uncompressed_size for meta in metas),
        compressed_size=sum(meta.compressed_size for meta in metas),
        data_page_offset=pieces[0].ranges[0][0],
        statistics=statistics.merge(metas, leaf),
        encoding_stats=None,
        size_statistics=None,
    )
    ranges = [span for piece in pieces for span in piece.ranges]
    return Chunk(ColumnChunk().replace(file_offset=0, meta=meta), pieces[0].file, ranges)


class Assembler:
    def __init__(self, sink: ByteSink, footer: Footer) -> None:
        """`footer` gives everything but the row groups."""
        self.groups: list[RowGroup] = []
        self._sink, self._footer = sink, footer
        self._column_indexes: list[tuple[ColumnChunk, bytes]] = []
        self._offset_indexes: list[tuple[ColumnChunk, bytes]] = []
        self._padding = _LONGEST_HEADER if _SHORT_SIZES.match(footer.meta.created_by or b"") else 0

    def add(self, chunks: Sequence[Chunk], rows: int, like: RowGroup | None = None) -> None:
        """Write a row group. It takes its other fields, such as its sort order, from `like`."""
        self._begin()
        start = self._sink.size
        columns = [self._copy_pages(chunk) for chunk in chunks]
        for chunk, column in zip(chunks, columns, strict=True):
            self._copy_bloom_filter(chunk, column)
        like = like or RowGroup()
        # DataFusion refuses a file in which only some row groups have one.
        has_ordinal = (self.groups[0] if self.groups else like).ordinal is not None
        if len(self.groups) == 2**15:  # the field has 16 bits
            self.groups, has_ordinal = [g.replace(ordinal=None) for g in self.groups], False
        group = like.replace(
            columns=columns,
            num_rows=rows,
            file_offset=start,
            uncompressed_size=sum(column.meta.uncompressed_size for column in columns),
            compressed_size=sum(column.meta.compressed_size for column in columns),
            ordinal=len(self.groups) if has_ordinal else None,
        )
        self.groups.append(group)

    def copy(self, file: pa.NativeFile, group: RowGroup) -> None:
        self.add([Chunk.in_file(file, column) for column in group.columns], group.num_rows, group)

    def finish(self) -> None:
        self._begin()
        for column, index in self._column_indexes:
            column.column_index_offset, column.column_index_length = self._sink.size, len(index)
            self._sink.write(index)
        for column, index in self._offset_indexes:
            column.offset_index_offset, column.offset_index_length = self._sink.size, len(index)
            self._sink.write(index)
        rows = sum(group.num_rows for group in self.groups)
        meta = self._footer.meta.replace(row_groups=self.groups, num_rows=rows)
        self._sink.write(Footer(meta).tail())

    def _begin(self) -> None:
        if not self._sink.size:
            self._sink.write(MAGIC)

    def _copy_pages(self, chunk: Chunk) -> ColumnChunk:
        old, start = chunk.column, self._sink.size
        shift = start - chunk.ranges[0][0]
        for offset, length in chunk.ranges:
            self._sink.copy(chunk.file, offset, length)
        if self._padding:
            self._sink.write(chunk.file.read_at(self._padding, sum(chunk.ranges[-1])))

        def moved(offset: int | None) -> int | None:
            return offset + shift if offset else None

        meta = old.meta.replace(
            data_page_offset=moved(old.meta.data_page_offset) or start,
            dictionary_page_offset=moved(old.meta.dictionary_page_offset),
            index_page_offset=None,
        )
        new = old.replace(meta=meta, file_offset=0)  # the format has deprecated any other value
        if old.column_index_offset and old.column_index_length:
            index = chunk.file.read_at(old.column_index_length, old.column_index_offset)
            self._column_indexes.append((new, index))
        if old.offset_index_offset and old.offset_index_length:
            encoded = chunk.file.read_at(old.offset_index_length, old.offset_index_offset)
            offsets = OffsetIndex.decode(encoded)
            if not offsets.pages or any(page.offset is None for page in offsets.pages):
                raise pa.ArrowInvalid("a page index is damaged")
            for page in offsets.pages:
                page.offset += shift
            self._offset_indexes.append((new, offsets.encode()))
        return new

    def _copy_bloom_filter(self, chunk: Chunk, column: ColumnChunk) -> None:
        if not (offset := column.meta.bloom_filter_offset):
            return
        if not (length := column.meta.bloom_filter_length):
            header = BloomFilterHeader.decode(chunk.file.read_at(_LONGEST_HEADER, offset))
            length = len(header.encode()) + header.num_bytes
        column.meta.bloom_filter_offset, column.meta.bloom_filter_length = self._sink.size, length
        self._sink.copy(chunk.file, offset, length)


def join_files(fragments: Sequence[Openable], sink: ByteSink) -> None:
    """One file with the row groups of several that have the same schema."""
    assembler = None
    for fragment in fragments:
        with fragment.open() as file:
            footer = Footer.read(file)
            assembler = assembler or Assembler(sink, footer)
            for group in footer.meta.row_groups:
                assembler.copy(file, group)
    if assembler:
        assembler.finish()
