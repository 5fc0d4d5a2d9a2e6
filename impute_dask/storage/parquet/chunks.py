"""Column chunks: found in a file, or joined from pieces."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from impute_dask.storage.parquet import statistics
from impute_dask.storage.parquet.footer import Leaf
from impute_dask.storage.parquet.format import ColumnChunk, PageHeader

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
