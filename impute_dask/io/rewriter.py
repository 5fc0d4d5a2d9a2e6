"""Encodes a row group that is too large to hold, slice by slice, and joins the pieces.

Rewrites a file: chunks that changed are encoded again, and all others are copied as bytes.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np
import pyarrow as pa

from impute_dask.io.columns import Edited, OutputColumn, OutputColumns
from impute_dask.io.files import Sink
from impute_dask.io.splits import OpenSplit
from impute_dask.parquet.chunks import Assembler, Chunk, join
from impute_dask.parquet.encoding import Style, Unencoded, encode
from impute_dask.parquet.format import RowGroup
from impute_dask.table.arrays import concat
from impute_dask.table.edits import AuditRecords
from impute_dask.threads import blocks

HELD_BYTES = 64 * 2**20
"""For the columns that wait to be encoded whole, as dictionaries, indexes and filters need."""
_MAX_ROWS_AT_ONCE = 2**26
"""pyarrow cuts anything longer into several row groups."""


class GiantGroup(ExitStack):
    """Takes every column that a later slice could change. Those that never do are thrown away."""

    def __init__(
        self, targets: Sequence[OutputColumn], styles: Mapping[str, Style], rows: int
    ) -> None:
        super().__init__()
        self.rows, self.filled = 0, set[str]()
        self._targets, self._styles = targets, styles
        # Pieces can be joined only if their pages do not refer to each other.
        self._piece_styles = {
            name: Style(own.codec, encoding=own.encoding, checksums=own.checksums)
            for name, own in styles.items()
        }
        self._held: dict[str, list[pa.Array]] = {
            t.name: []
            for t in targets
            if rows <= _MAX_ROWS_AT_ONCE
            and (t.is_categorical or styles[t.name] != self._piece_styles[t.name])
        }
        self._held_bytes = Counter[str]()
        self._pieces: dict[str, list[list[Chunk]]] = {}
        self._spill = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._spill.write(b"\0")  # an offset of 0 would mean that there is no page
        self._file = pa.PythonFile(self._spill, "r")

    def add(self, edited: Edited) -> None:
        whole = slice(0, edited.batch.rows)
        self.filled |= edited.filled(whole)
        kept = edited.kept(whole)
        rows: slice | np.ndarray = whole if kept is None else kept
        if not (count := edited.batch.rows if kept is None else len(kept)):
            return
        self.rows += count
        edited.load(self._targets)
        streamed = [target for target in self._targets if target.name not in self._held]
        self._add_pieces(streamed, lambda target: edited.column(target, rows), count)

        held = {target.name: target for target in self._targets if target.name in self._held}
        for name, target in held.items():
            self._held[name].append(array := edited.column(target, rows))
            if not target.is_categorical:
                self._held_bytes[name] += array.nbytes
        while self._held_bytes.total() > HELD_BYTES:
            ((name, _),) = self._held_bytes.most_common(1)
            del self._held_bytes[name]
            self._add_pieces([held[name]], self._release, self.rows)

    def chunks(self, targets: Sequence[OutputColumn]) -> dict[str, list[Chunk]]:
        def whole(target: OutputColumn) -> Unencoded:
            return Unencoded(self._release(target), target.schema, self._styles[target.name])

        held = [target for target in targets if target.name in self._held]
        encoded = encode(whole, held, self.rows)
        chunks = {target.name: own for target, own in zip(held, encoded, strict=True)}
        for target in (target for target in targets if target.name not in chunks):
            by_leaf = zip(*self._pieces[target.name], strict=True)
            chunks[target.name] = list(map(join, by_leaf, target.schema.leaves))
        return chunks

    def _release(self, target: OutputColumn) -> pa.Array:
        return concat(self._held.pop(target.name))

    def _add_pieces(
        self, targets: Sequence[OutputColumn], cells: Callable[[OutputColumn], pa.Array], rows: int
    ) -> None:
        def piece(target: OutputColumn) -> Unencoded:
            array, styles = cells(target), self._piece_styles
            styles[target.name] = styles[target.name].tuned(array)
            return Unencoded(array, target.schema, styles[target.name])

        for target, chunks in zip(targets, encode(piece, targets, rows), strict=True):
            self._pieces.setdefault(target.name, []).append(list(map(self._set_aside, chunks)))

    def _set_aside(self, piece: Chunk) -> Chunk:
        ((start, length),) = piece.ranges
        offset = self._spill.seek(0, 2)
        self._spill.write(piece.file.read_at(length, start))
        return Chunk(piece.column, self._file, [(offset, length)])


_ADDED_CELLS_AT_ONCE = 4_000_000


class Rewriter:
    def __init__(
        self,
        source: OpenSplit,
        targets: OutputColumns,
        sink: Sink,
        may_fill: Collection[str] = (),
        may_drop_rows: bool = False,
    ) -> None:
        """The two `may` arguments tell what a later slice of a giant row group could change."""
        self._source, self._targets, self._sink = source, targets, sink
        self._may_fill, self._may_drop_rows = may_fill, may_drop_rows
        self._giant: GiantGroup | None = None
        # Row groups wait here until one changes, so that an untouched file can stay identical.
        self._untouched: list[int] | None = (
            [] if targets.is_identity and source.split.of == 1 else None
        )
        self.rows = 0

    def write(self, edited: Edited) -> None:
        span, start = edited.batch.span, 0
        if span.skip is not None:
            self._write_slice(edited, span.groups[0], span.skip + span.rows)
            return
        for g in span.groups:
            self._write_group(edited, g, slice(start, start := start + self._group(g).num_rows))

    def append(self, edited: Edited, added: AuditRecords) -> None:
        """Write added rows, in row groups of their own."""
        targets, self._untouched = self._targets.columns, None
        edited.load(
            t for t in targets if t.name not in added.cells or added.cells[t.name].null_count
        )
        styles = self._styles(targets, edited.batch.span.groups[0])

        def write(part: AuditRecords) -> None:
            def column(target: OutputColumn) -> Unencoded:
                return Unencoded(edited.added(target, part), target.schema, styles[target.name])

            encoded = encode(column, targets, len(part.rows))
            self._assembler.add([chunk for chunks in encoded for chunk in chunks], len(part.rows))

        for rows in blocks(len(added.rows), max(_ADDED_CELLS_AT_ONCE // len(targets), 1)):
            write(added.part(rows))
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
        return Chunk.within(self._source.file, first).has_checksums

    def _group(self, g: int) -> RowGroup:
        return self._source.footer.meta.row_groups[g]

    def _to_encode(self, filled: Collection[str], rows_change: bool) -> list[OutputColumn]:
        return [
            t for t in self._targets.columns if rows_change or t.name in filled or not t.is_copy
        ]

    def _styles(self, targets: Sequence[OutputColumn], g: int) -> dict[str, Style]:
        columns, styles = self._group(g).columns, {}
        for target in targets:
            own = target.own
            style = Style.like(columns[own.first_leaf]) if own else Style.new(columns[0])
            if not (target.keeps_type and target.schema.is_flat):
                style = replace(style, encoding=None)
            styles[target.name] = replace(style, checksums=True) if self._has_checksums else style
        return styles

    def _write_group(self, edited: Edited, g: int, rows: slice) -> None:
        filled, kept = edited.filled(rows), edited.kept(rows)
        count = rows.stop - rows.start if kept is None else len(kept)
        targets = self._to_encode(filled, kept is not None) if count else []
        edited.load(targets)
        styles = self._styles(targets, g)

        def column(target: OutputColumn) -> Unencoded:
            array = edited.column(target, rows if kept is None else kept)
            return Unencoded(array, target.schema, styles[target.name])

        chunks = encode(column, targets, count)
        self._add(g, dict(zip(styles, chunks, strict=True)), count, filled)

    def _write_slice(self, edited: Edited, g: int, end: int) -> None:
        total = self._group(g).num_rows
        if self._giant is None:
            targets = self._to_encode(self._may_fill, self._may_drop_rows)
            self._giant = GiantGroup(targets, self._styles(targets, g), total)
        giant = self._giant
        giant.add(edited)
        if end == total:
            targets = self._to_encode(giant.filled, giant.rows < total) if giant.rows else []
            self._add(g, giant.chunks(targets), giant.rows, giant.filled)
            self.close()

    def _release_untouched(self) -> None:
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
        self._release_untouched()
        if not rows:
            return
        chunks: list[Chunk] = []
        sorted_leaves: dict[int, int] = {}
        for target in self._targets.columns:
            old = [group.columns[leaf] for leaf in target.own.positions] if target.own else []
            if target.own and target.keeps_type and target.name not in filled:
                sorted_leaves |= {
                    leaf: len(chunks) + i for i, leaf in enumerate(target.own.positions)
                }
            if target.name not in encoded:
                chunks += [Chunk.within(self._source.file, column) for column in old]
                continue
            chunks += encoded[target.name]
            for chunk, column in zip(encoded[target.name], old, strict=False):
                chunk.column.meta.key_value_metadata = column.meta.key_value_metadata
        # The rows are still sorted by the keys that come before the first changed one.
        keys = takewhile(lambda key: key.leaf in sorted_leaves, group.sorting_columns or [])
        sorting = [key.but(leaf=sorted_leaves[key.leaf]) for key in keys]
        self._assembler.add(chunks, rows, group.but(sorting_columns=sorting or None))
