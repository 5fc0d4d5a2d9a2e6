"""Reads chosen columns of a span of rows, streaming a row group that is too large to hold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from impute_dask import threads
from impute_dask.errors import InputError
from impute_dask.retry import is_transient
from impute_dask.table.arrays import concat, contiguous, value_type

REQUEST_BYTES = 16 * 2**20
"""Bytes per request to an object store: enough for transfer time to outweigh latency."""
_STREAM_BUFFER = 1 << 16
_REMOTE_BUFFERS = 64 * 2**20
_SHORT_BYTES = 2**20
_STREAM_ROWS = 1 << 14


@dataclass(frozen=True)
class Span:
    """A batch's rows: a run of whole row groups, or a slice of a giant one."""

    groups: tuple[int, ...]
    start: int
    """The position of the first row in the file."""
    rows: int
    size: int
    """An estimate of the decoded bytes."""
    skip: int | None = None
    """For a slice, the rows of its group that come before it."""


def is_remote(file: pa.NativeFile) -> bool:
    """Whether each read is a network request. Only such files are opened through Python."""
    return isinstance(file, pa.PythonFile)


def open_reader(
    file: pa.NativeFile,
    metadata: pq.FileMetaData | None = None,
    dictionaries: Sequence[int] = (),
    buffer_size: int = 0,
) -> pq.ParquetReader:
    """This reader takes leaves by position, so a dot in a name cannot be mistaken for nesting."""
    reader = pq.ParquetReader()
    reader.open(
        file,
        metadata=metadata,
        read_dictionary=dictionaries,
        buffer_size=buffer_size,
        pre_buffer=is_remote(file) and not buffer_size,  # one request for neighbouring chunks
        coerce_int96_timestamp_unit="us",  # nanoseconds would wrap around outside 1677-2262
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
        thrift_string_size_limit=2**30,
        thrift_container_size_limit=2**26,
    )
    return reader


def leaf_positions(schema: pa.Schema) -> dict[str, range]:
    def count(type_: pa.DataType) -> int:
        type_ = value_type(type_)
        return sum(count(type_.field(i).type) for i in range(type_.num_fields)) or 1

    positions, first = {}, 0
    for field in schema:
        positions[field.name] = range(first, first := first + count(field.type))
    return positions


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn pyarrow's errors about corrupt data into an `InputError` that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        is_system = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        if is_system or is_transient(error) or isinstance(error, MemoryError):
            raise
        raise InputError(
            f"{name} is corrupt or cannot be read: {str(error).strip()}. Write or copy it again, "
            "or move it out of the input."
        ) from error


class ColumnStream:
    """Reads one column of some row groups sequentially, any number of rows at a time."""

    def __init__(self, reader: pq.ParquetReader, groups: Sequence[int], leaves: range) -> None:
        self.position = 0
        self._batches = _batches(reader, groups, leaves)
        self._rest: pa.Array | None = None

    def take(self, rows: int) -> pa.Array:
        """The next rows, of which there must be at least one."""
        return concat(list(self._pieces(rows)))

    def skip(self, rows: int) -> None:
        for _ in self._pieces(rows):
            pass

    def _pieces(self, rows: int) -> Iterator[pa.Array]:
        self.position += rows
        while rows:
            if self._rest is None or not len(self._rest):
                if (batch := next(self._batches, None)) is None:
                    raise pa.ArrowInvalid("a column has fewer rows than its row group")
                self._rest = batch.column(0)
            piece, self._rest = self._rest[:rows], self._rest[rows:]
            rows -= len(piece)
            yield piece


class SpanReader:
    """Reads the spans of one file. Slices of a giant row group must be read in order."""

    def __init__(
        self,
        file: pa.NativeFile,
        metadata: pq.FileMetaData,
        leaves: Mapping[str, range],
        dictionaries: Sequence[int] = (),
    ) -> None:
        self._file, self._metadata, self._leaves = file, metadata, leaves
        self._dictionaries = dictionaries
        self._streams: dict[str, tuple[tuple[int, ...], ColumnStream]] = {}

    def read(self, span: Span, names: Sequence[str]) -> dict[str, pa.Array]:
        if span.skip is not None:
            for name in names:
                if name not in self._streams or self._streams[name][0] != span.groups:
                    self._streams[name] = span.groups, self.stream(name, span.groups)
            slices = threads.thread_map(partial(self._slice, span, span.skip), names)
            return dict(zip(names, slices, strict=True))
        leaves = [leaf for name in names for leaf in self._leaves[name]]
        table = self._buffered.read_row_groups(span.groups, leaves, threads.allowed.get() > 1)
        if len(table) != span.rows:
            raise pa.ArrowInvalid("a column has another number of rows than its row group")
        for column in (c for c in table.columns if pa.types.is_dictionary(c.type)):
            for chunk in column.chunks:  # pyarrow does not check the indices of a corrupt page
                pa.DictionaryArray.from_arrays(chunk.indices, chunk.dictionary, safe=True)
        return dict(zip(table.column_names, map(contiguous, table.columns), strict=True))

    def decode(self, span: Span, name: str) -> None:
        """Decode a column and discard it. Streaming keeps a long one in the CPU cache."""
        if span.skip is None and span.rows > _STREAM_ROWS:
            ColumnStream(self._buffered, span.groups, self._leaves[name]).skip(span.rows)
        else:
            self.read(span, [name])

    def stream(self, name: str, groups: Sequence[int]) -> ColumnStream:
        return ColumnStream(self._streaming, groups, self._leaves[name])

    def _slice(self, span: Span, skip: int, name: str) -> pa.Array:
        stream = self._streams[name][1]
        stream.skip(skip - stream.position)
        return stream.take(span.rows)

    @cached_property
    def _buffered(self) -> pq.ParquetReader:
        return open_reader(self._file, self._metadata, self._dictionaries)

    @cached_property
    def _streaming(self) -> pq.ParquetReader:
        # Each stream has a buffer of its own, and from a store each refill is a request.
        share = min(_REMOTE_BUFFERS // max(self._metadata.num_columns, 1), REQUEST_BYTES)
        buffer = max(share, _STREAM_BUFFER) if is_remote(self._file) else _STREAM_BUFFER
        return open_reader(self._file, self._metadata, self._dictionaries, buffer)


def _batches(
    reader: pq.ParquetReader, groups: Sequence[int], leaves: range
) -> Iterator[pa.RecordBatch]:
    if _is_short(reader.metadata, groups, leaves):
        yield from reader.read_row_groups(groups, leaves, False).to_batches()
    else:
        yield from reader.iter_batches(_STREAM_ROWS, list(groups), list(leaves), False)


def _is_short(metadata: pq.FileMetaData, groups: Sequence[int], leaves: range) -> bool:
    """Whether a column of numbers is smaller than the pages and dictionary that a stream holds."""
    leaf = metadata.schema.column(leaves[0])
    if len(leaves) > 1 or leaf.max_repetition_level or leaf.physical_type == "BYTE_ARRAY":
        return False
    rows = accumulate(metadata.row_group(g).num_rows for g in groups)
    return all(total * max(leaf.length, 8) <= _SHORT_BYTES for total in rows)
