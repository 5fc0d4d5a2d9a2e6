"""Column chunks: found in a file, or joined from pieces.

Builds a Parquet file from column chunks, wherever their bytes lie.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from impute_dask.io.files import Sink
from impute_dask.io.location import Location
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

    @property
    def has_checksums(self) -> bool:
        start = self.file.read_at(_HEADER_START, self.ranges[0][0])
        return "checksum" in PageHeader.leading_numbers(start)


def join(pieces: Sequence[Chunk], leaf: Leaf) -> Chunk:
    """One chunk from consecutive pieces in one file, which have no dictionary and no index."""
    metas = [piece.column.meta for piece in pieces]
    meta = metas[0].but(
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
    return Chunk(ColumnChunk().but(file_offset=0, meta=meta), pieces[0].file, ranges)


_LONGEST_HEADER = 100
_SHORT_SIZES = re.compile(rb"parquet-mr( version (0\.|1\.[01]\.|1\.2\.[0-8]\b)|$)")
"""These writers left the dictionary page's header out of a chunk's size (PARQUET-816)."""


class Assembler:
    def __init__(self, sink: Sink, footer: Footer) -> None:
        """`footer` gives everything but the row groups."""
        self.groups: list[RowGroup] = []
        self._sink, self._footer = sink, footer
        self._column_indexes: list[tuple[ColumnChunk, bytes]] = []
        self._offset_indexes: list[tuple[ColumnChunk, bytes]] = []
        self._slack = _LONGEST_HEADER if _SHORT_SIZES.match(footer.meta.created_by or b"") else 0

    def add(self, chunks: Sequence[Chunk], rows: int, like: RowGroup | None = None) -> None:
        """Write a row group. It takes its other fields, such as its sort order, from `like`."""
        self._begin()
        start = self._sink.size
        columns = [self._copy_pages(chunk) for chunk in chunks]
        for chunk, column in zip(chunks, columns, strict=True):
            self._copy_bloom_filter(chunk, column)
        like = like or RowGroup()
        has_ordinal = like.ordinal is not None and len(self.groups) < 2**15
        group = like.but(
            columns=columns,
            num_rows=rows,
            file_offset=start,
            uncompressed_size=sum(column.meta.uncompressed_size for column in columns),
            compressed_size=sum(column.meta.compressed_size for column in columns),
            ordinal=len(self.groups) if has_ordinal else None,
        )
        self.groups.append(group)

    def copy(self, file: pa.NativeFile, group: RowGroup) -> None:
        self.add([Chunk.within(file, column) for column in group.columns], group.num_rows, group)

    def finish(self) -> None:
        self._begin()
        for column, index in self._column_indexes:
            column.column_index_offset, column.column_index_length = self._sink.size, len(index)
            self._sink.write(index)
        for column, index in self._offset_indexes:
            column.offset_index_offset, column.offset_index_length = self._sink.size, len(index)
            self._sink.write(index)
        rows = sum(group.num_rows for group in self.groups)
        self._sink.write(
            Footer(self._footer.meta.but(row_groups=self.groups, num_rows=rows)).tail()
        )

    def _begin(self) -> None:
        if not self._sink.size:
            self._sink.write(MAGIC)

    def _copy_pages(self, chunk: Chunk) -> ColumnChunk:
        old, start = chunk.column, self._sink.size
        shift = start - chunk.ranges[0][0]
        for offset, length in chunk.ranges:
            self._sink.copy(chunk.file, offset, length)
        if self._slack:
            self._sink.write(chunk.file.read_at(self._slack, sum(chunk.ranges[-1])))

        def moved(offset: int | None) -> int | None:
            return offset + shift if offset else None

        meta = old.meta.but(
            data_page_offset=moved(old.meta.data_page_offset) or start,
            dictionary_page_offset=moved(old.meta.dictionary_page_offset),
            index_page_offset=None,
        )
        new = old.but(meta=meta, file_offset=0)  # the format has deprecated any other value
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


def join_files(fragments: Sequence[Location], sink: Sink) -> None:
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
