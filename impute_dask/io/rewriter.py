"""Rewrites a Parquet file: changed column chunks are encoded again, and the others are copied."""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, takewhile

import numpy as np
import pyarrow as pa

from impute_dask.io.columns import EditedBatch, OutputColumn, OutputColumns
from impute_dask.io.files import Sink
from impute_dask.io.splits import OpenSplit
from impute_dask.parquet.chunks import Assembler, Chunk, join_chunks
from impute_dask.parquet.encoding import ColumnData, WriteOptions, encode
from impute_dask.parquet.format import RowGroup
from impute_dask.table.arrays import concat
from impute_dask.table.edits import AuditRecords
from impute_dask.threads import blocks

BUFFER_BYTES = 64 * 2**20
"""Memory for columns that must be encoded whole, to keep a dictionary, index or Bloom filter."""
_MAX_ROWS_AT_ONCE = 2**26
"""pyarrow cuts anything longer into several row groups."""

_ADDED_CELLS_AT_ONCE = 4_000_000

ColumnGetter = Callable[[OutputColumn], pa.Array]


class GiantGroupWriter(ExitStack):
    """Encodes a row group that is too large for memory slice by slice, and joins the pieces.

    It takes every column that a later slice could change, and discards those that none did.
    """

    def __init__(
        self, targets: Sequence[OutputColumn], options: Mapping[str, WriteOptions], rows: int
    ) -> None:
        super().__init__()
        self.rows, self.filled = 0, set[str]()
        self._targets, self._options = targets, options
        # Pieces can be joined only if their pages do not refer to each other.
        self._piece_options = {
            name: WriteOptions(whole.codec, encoding=whole.encoding, checksums=whole.checksums)
            for name, whole in options.items()
        }
        self._buffered: dict[str, list[pa.Array]] = {
            t.name: []
            for t in targets
            if rows <= _MAX_ROWS_AT_ONCE
            and (t.is_categorical or options[t.name] != self._piece_options[t.name])
        }
        self._buffered_bytes = Counter[str]()
        self._pieces: dict[str, list[list[Chunk]]] = {}
        self._spill = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._spill.write(b"\0")  # an offset of 0 would mean that there is no page
        self._file = pa.PythonFile(self._spill, "r")

    def add(self, edited: EditedBatch) -> None:
        whole = slice(0, edited.batch.rows)
        self.filled |= edited.filled(whole)
        kept = edited.kept(whole)
        rows: slice | np.ndarray = whole if kept is None else kept
        if not (count := edited.batch.rows if kept is None else len(kept)):
            return
        self.rows += count
        edited.load(self._targets)
        streamed = [target for target in self._targets if target.name not in self._buffered]
        self._add_pieces(streamed, lambda target: edited.column(target, rows), count)

        buffered = {
            target.name: target for target in self._targets if target.name in self._buffered
        }
        for name, target in buffered.items():
            self._buffered[name].append(array := edited.column(target, rows))
            if not target.is_categorical:
                self._buffered_bytes[name] += array.nbytes
        while self._buffered_bytes.total() > BUFFER_BYTES:
            ((name, _),) = self._buffered_bytes.most_common(1)
            del self._buffered_bytes[name]
            self._add_pieces([buffered[name]], self._take_buffered, self.rows)

    def chunks(self, targets: Sequence[OutputColumn]) -> dict[str, list[Chunk]]:
        buffered = [target for target in targets if target.name in self._buffered]
        chunks = _encode(buffered, self._take_buffered, self._options, self.rows)
        for target in (target for target in targets if target.name not in chunks):
            by_leaf = zip(*self._pieces[target.name], strict=True)
            chunks[target.name] = list(map(join_chunks, by_leaf, target.schema.leaves))
        return chunks

    def _take_buffered(self, target: OutputColumn) -> pa.Array:
        return concat(self._buffered.pop(target.name))

    def _add_pieces(self, targets: Sequence[OutputColumn], cells: ColumnGetter, rows: int) -> None:
        options = self._piece_options

        def piece(target: OutputColumn) -> pa.Array:
            # All pieces of a column keep the compression level that suits the first.
            options[target.name] = options[target.name].tuned(array := cells(target))
            return array

        for name, chunks in _encode(targets, piece, options, rows).items():
            self._pieces.setdefault(name, []).append(list(map(self._spill_piece, chunks)))

    def _spill_piece(self, piece: Chunk) -> Chunk:
        ((start, length),) = piece.ranges
        offset = self._spill.seek(0, 2)
        self._spill.write(piece.file.read_at(length, start))
        return Chunk(piece.column, self._file, [(offset, length)])


class Rewriter:
    def __init__(
        self,
        source: OpenSplit,
        targets: OutputColumns,
        sink: Sink,
        may_fill: Collection[str] = (),
        may_drop_rows: bool = False,
    ) -> None:
        """`may_fill` and `may_drop_rows` say what a later slice of a giant row group could
        change."""
        self._source, self._targets, self._sink = source, targets, sink
        self._may_fill, self._may_drop_rows = may_fill, may_drop_rows
        self._giant: GiantGroupWriter | None = None
        # Row groups wait here until one changes, so that an untouched file can stay identical.
        may_copy = targets.is_identity and source.split.of == 1
        self._untouched: list[int] | None = [] if may_copy else None
        self.rows = 0

    def write(self, edited: EditedBatch) -> None:
        span, start = edited.batch.span, 0
        if span.skip is not None:
            self._write_slice(edited, span.groups[0], span.skip + span.rows)
            return
        for g in span.groups:
            self._write_group(edited, g, slice(start, start := start + self._group(g).num_rows))

    def append(self, edited: EditedBatch, added: AuditRecords) -> None:
        """Write added rows, in row groups of their own."""
        targets, self._untouched = self._targets.columns, None
        cells = added.cells
        edited.load(t for t in targets if t.name not in cells or cells[t.name].null_count)
        options = self._write_options(targets, edited.batch.span.groups[0])
        for rows in blocks(len(added.rows), max(_ADDED_CELLS_AT_ONCE // len(targets), 1)):
            part = added.part(rows)
            encoded = _encode(targets, partial(edited.added, added=part), options, len(part.rows))
            self._assembler.add(list(chain(*encoded.values())), len(part.rows))
        self.rows += len(added.rows)

    def finish(self) -> None:
        if self._untouched is not None:
            self._sink.copy(self._source.file, 0, self._source.file.size())
        else:
            self._assembler.finish()

    def close(self) -> None:
        if self._giant is not None:
            self._giant.close()
        self._giant = None

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self._sink, self._targets.footer)

    @cached_property
    def _has_checksums(self) -> bool:
        """Writers give them to all pages or to none."""
        first = self._group(self._source.split.spans[0].groups[0]).columns[0]
        return Chunk.in_file(self._source.file, first).has_checksums

    def _group(self, g: int) -> RowGroup:
        return self._source.footer.meta.row_groups[g]

    def _to_encode(self, filled: Collection[str], rows_change: bool) -> list[OutputColumn]:
        targets = self._targets.columns
        return [t for t in targets if rows_change or t.name in filled or not t.is_copy]

    def _write_options(self, targets: Sequence[OutputColumn], g: int) -> dict[str, WriteOptions]:
        columns, options = self._group(g).columns, {}
        for target in targets:
            original = target.original
            chosen = (
                WriteOptions.of(columns[original.first_leaf])
                if original
                else WriteOptions.for_new_column(columns[0])
            )
            if not (target.keeps_type and target.schema.is_flat):
                chosen = replace(chosen, encoding=None)
            options[target.name] = (
                replace(chosen, checksums=True) if self._has_checksums else chosen
            )
        return options

    def _write_group(self, edited: EditedBatch, g: int, rows: slice) -> None:
        filled, kept = edited.filled(rows), edited.kept(rows)
        count = rows.stop - rows.start if kept is None else len(kept)
        targets = self._to_encode(filled, kept is not None) if count else []
        edited.load(targets)
        cells = partial(edited.column, rows=rows if kept is None else kept)
        self._add(g, _encode(targets, cells, self._write_options(targets, g), count), count, filled)

    def _write_slice(self, edited: EditedBatch, g: int, end: int) -> None:
        total = self._group(g).num_rows
        if self._giant is None:
            targets = self._to_encode(self._may_fill, self._may_drop_rows)
            self._giant = GiantGroupWriter(targets, self._write_options(targets, g), total)
        giant = self._giant
        giant.add(edited)
        if end == total:
            targets = self._to_encode(giant.filled, giant.rows < total) if giant.rows else []
            self._add(g, giant.chunks(targets), giant.rows, giant.filled)
            self.close()

    def _copy_untouched(self) -> None:
        for g in self._untouched or []:
            self._assembler.copy(self._source.file, self._group(g))
        self._untouched = None

    def _add(
        self, g: int, encoded: dict[str, list[Chunk]], rows: int, filled: Collection[str]
    ) -> None:
        group = self._group(g)
        self.rows += rows
        if not encoded and rows and self._untouched is not None:
            self._untouched.append(g)
            return
        self._copy_untouched()
        if not rows:
            return
        chunks: list[Chunk] = []
        sorted_leaves: dict[int, int] = {}
        for target in self._targets.columns:
            leaves = target.original.positions if target.original else range(0)
            old = [group.columns[leaf] for leaf in leaves]
            if target.keeps_type and target.name not in filled:
                sorted_leaves |= {leaf: len(chunks) + i for i, leaf in enumerate(leaves)}
            if target.name not in encoded:
                chunks += [Chunk.in_file(self._source.file, column) for column in old]
                continue
            chunks += encoded[target.name]
            for chunk, column in zip(encoded[target.name], old, strict=False):
                chunk.column.meta.key_value_metadata = column.meta.key_value_metadata
        # The rows are still sorted by the keys that come before the first changed one.
        keys = takewhile(lambda key: key.leaf in sorted_leaves, group.sorting_columns or [])
        sorting = [key.replace(leaf=sorted_leaves[key.leaf]) for key in keys]
        self._assembler.add(chunks, rows, group.replace(sorting_columns=sorting or None))


def _encode(
    targets: Sequence[OutputColumn],
    cells: ColumnGetter,
    options: Mapping[str, WriteOptions],
    rows: int,
) -> dict[str, list[Chunk]]:
    encoded = encode(lambda t: ColumnData(cells(t), t.schema, options[t.name]), targets, rows)
    return {target.name: chunks for target, chunks in zip(targets, encoded, strict=True)}
