"""Reads one input file's footer, refuses what cannot be read, and cuts it into spans."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from impute_dask.errors import InputError, listing
from impute_dask.storage.location import Location
from impute_dask.storage.parquet.footer import Footer, open_reader
from impute_dask.storage.parquet.format import ENCRYPTED_MAGIC, MAGIC, ColumnChunk
from impute_dask.storage.parquet.reader import Span, leaf_positions, reading
from impute_dask.storage.parquet.style import CODECS
from impute_dask.storage.reading.listing import not_parquet
from impute_dask.threads import blocks

SPAN_BYTES = 32 * 2**20
"""Small row groups are joined, and giant ones are sliced, to about this many decoded bytes."""
GIANT_BYTES = 96 * 2**20
MOST_COLUMNS = 20_000


@dataclass(frozen=True)
class Inspected:
    schema: bytes
    """The Arrow schema without its metadata, serialized so that equal ones can be shared."""
    spans: list[Span]


def inspect(location: Location) -> Inspected:
    with location.open(fetch=False) as file, reading(location):
        _check_ends(location, file)
        reader = open_reader(file)
        metadata, schema = reader.metadata, reader.schema_arrow
        if len(schema) > MOST_COLUMNS:
            raise InputError(
                f"{location} has {len(schema):,} columns; the limit is {MOST_COLUMNS:,}. "
                "Split it by columns."
            )
        if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise InputError(f"{location} has several columns named {listing(twice)}. Rename them.")
        _check_chunks(location, Footer.read(file), file.size())
        return Inspected(
            schema.remove_metadata().serialize().to_pybytes(), _spans(metadata, schema)
        )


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
    types = [leaf.element.type for column in footer.columns.values() for leaf in column.leaves]
    for group in footer.meta.row_groups:
        if (
            group.num_rows < 0
            or [chunk.meta and chunk.meta.type for chunk in group.columns] != types
        ):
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
    for offset, length in (
        (meta.data_page_offset, 0),
        (meta.dictionary_page_offset or meta.data_page_offset, meta.compressed_size),
        (meta.bloom_filter_offset, meta.bloom_filter_length),
        (chunk.column_index_offset, chunk.column_index_length),
        (chunk.offset_index_offset, chunk.offset_index_length),
    ):
        if not 0 <= (offset or 0) <= (offset or 0) + (length or 0) <= size:
            return False
    return True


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
                length = part.stop - part.start
                spans.append(
                    Span((g,), start + part.start, length, size * length // rows, part.start)
                )
        elif rows and spans and spans[-1].skip is None and spans[-1].size + size <= SPAN_BYTES:
            last = spans[-1]
            spans[-1] = Span((*last.groups, g), last.start, last.rows + rows, last.size + size)
        elif rows:
            spans.append(Span((g,), start, rows, size))
        start += rows
    return spans
