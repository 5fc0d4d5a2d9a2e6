"""Rewrites a file: chunks that changed are encoded again, and all others are copied as bytes."""

import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import IO

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.storage.checksums import Sink
from impute_dask.storage.layout import OpenSplit, StoredBatch
from impute_dask.storage.parquet.assembler import Assembler
from impute_dask.storage.parquet.chunks import Chunk, Style, encode, join
from impute_dask.storage.parquet.format import RowGroup
from impute_dask.storage.targets import Target, Targets
from impute_dask.table.arrays import concat, is_present, patch
from impute_dask.table.changes import Action, Changes, Records
from impute_dask.threads import blocks, fan_out

_MOST_ROWS_AT_ONCE = 2**26
"""pyarrow cuts anything longer into several row groups."""
_ADDED_CELLS_AT_ONCE = 4_000_000


@dataclass
class _Giant:
    """The pieces of a giant row group. Those of a column that never changes are thrown away."""

    spill: IO[bytes]
    rows: int = 0
    changed: set[str] = field(default_factory=set)
    pieces: dict[str, list[list[Chunk]]] = field(default_factory=dict)
    arrays: dict[str, list[pa.Array]] = field(default_factory=dict)

    @cached_property
    def _file(self) -> pa.NativeFile:
        return pa.PythonFile(self.spill, "r")

    def set_aside(self, piece: Chunk) -> Chunk:
        ((start, length),) = piece.ranges
        offset = self.spill.seek(0, 2) or self.spill.write(b"\0")  # offset 0 would mean no page
        self.spill.write(piece.file.read_at(length, start))
        return Chunk(piece.column, self._file, [(offset, length)])


class Rewriter:
    def __init__(
        self,
        source: OpenSplit,
        targets: Targets,
        sink: Sink,
        may_fill: Collection[str] = (),
        may_drop_rows: bool = False,
    ) -> None:
        """The two `may` arguments tell what a later slice of a giant row group could change."""
        self._source, self._targets, self._sink = source, targets, sink
        self._may_fill, self._may_drop_rows = may_fill, may_drop_rows
        self._giant: _Giant | None = None
        self._temporaries = ExitStack()
        # Row groups wait here until one changes, so that an untouched file can stay identical.
        self._untouched: list[int] | None = (
            [] if targets.is_identity and source.split.of == 1 else None
        )
        self.rows = 0

    def write(self, batch: StoredBatch, changes: Changes) -> None:
        fills = changes.fills()
        if batch.span.skip is not None:
            self._write_slice(batch, changes, fills)
            return
        if not fills and changes.keep is None and self._untouched is not None:
            self._untouched += batch.span.groups
            self.rows += batch.rows
            return
        arrays: dict[str, pa.Array] = {}
        start = 0
        for g in batch.span.groups:
            rows = slice(start, start := start + self._group(g).num_rows)
            keep = None if changes.keep is None or changes.keep[rows].all() else changes.keep[rows]
            if keep is not None and not keep.any():
                self._release_untouched()
                continue
            filled = {name for name, all_ in fills.items() if any(_hits(r, rows) for r in all_)}
            encoded = self._to_encode(filled, keep is not None)
            batch.load(target.name for target in encoded)
            for target in encoded:
                if target.name not in arrays:
                    arrays[target.name] = _patched(target, batch, changes, fills)
            parts = [arrays[target.name][rows] for target in encoded]
            parts = parts if keep is None else [part.filter(keep) for part in parts]
            work = [(target, part, g) for target, part in zip(encoded, parts, strict=True)]
            chunks = fan_out(lambda item: self._encode(*item), work)
            count = rows.stop - rows.start if keep is None else int(keep.sum())
            self._add(g, dict(zip((t.name for t in encoded), chunks, strict=True)), count, filled)

    def append(self, batch: StoredBatch, changes: Changes) -> None:
        """Write the batch's added rows, and only those."""
        fills, g, targets = changes.fills(), batch.span.groups[0], self._targets.columns
        for added in (part for part in changes.records if part.action == Action.ADDED_ROW):
            copied = [
                t for t in targets if t.name not in added.cells or added.cells[t.name].null_count
            ]
            batch.load(target.name for target in copied)
            parents = {t.name: _patched(t, batch, changes, fills) for t in copied}
            for part in blocks(len(added.rows), max(_ADDED_CELLS_AT_ONCE // len(targets), 1)):
                work = [(t, _added(t, parents.get(t.name), added, part), g) for t in targets]
                encoded = fan_out(lambda item: self._encode(*item), work)
                self._untouched, rows = None, part.stop - part.start
                self._assembler.add([chunk for chunks in encoded for chunk in chunks], rows)
                self.rows += rows

    def finish(self) -> None:
        if self._untouched is not None:
            self._sink.copy(self._source.file, 0, self._source.file.size())
        else:
            self._assembler.finish()

    def close(self) -> None:
        self._temporaries.close()

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self._sink, self._targets.footer)

    def _group(self, g: int) -> RowGroup:
        return self._source.footer.meta.row_groups[g]

    def _to_encode(self, filled: Collection[str], rows_change: bool) -> list[Target]:
        return [
            t for t in self._targets.columns if rows_change or t.name in filled or not t.is_copy
        ]

    def _style(self, target: Target, g: int) -> Style:
        columns = self._group(g).columns
        if target.own is None:
            return Style.new(columns[0])
        style = Style.like(columns[target.own.first_leaf])
        return style if target.keeps_type else replace(style, encoding=None)

    def _encode(self, target: Target, array: pa.Array, g: int) -> list[Chunk]:
        return encode(array, target.schema, self._style(target, g))

    def _write_slice(
        self, batch: StoredBatch, changes: Changes, fills: dict[str, list[Records]]
    ) -> None:
        (g,), skip = batch.span.groups, batch.span.skip or 0
        total = self._group(g).num_rows
        if self._giant is None:
            self._giant = _Giant(self._temporary_file())
        giant = self._giant
        giant.changed |= set(fills)
        kept = batch.rows if changes.keep is None else int(changes.keep.sum())
        giant.rows += kept
        encoded = self._to_encode(self._may_fill, self._may_drop_rows)
        work = []
        for target in encoded if kept else []:
            array = _patched(target, batch, changes, fills)
            array = array if changes.keep is None else array.filter(changes.keep)
            if types.is_dictionary(target.field.type) and total <= _MOST_ROWS_AT_ONCE:
                # Its dictionary page holds the order of its levels, so it is encoded in one go.
                giant.arrays.setdefault(target.name, []).append(array)
            else:
                style = self._style(target, g)
                work.append((array, target.schema, Style(style.codec, encoding=style.encoding)))
        for item, pieces in zip(work, fan_out(lambda item: encode(*item), work), strict=True):
            giant.pieces.setdefault(item[1].name, []).append(list(map(giant.set_aside, pieces)))
        if skip + batch.rows < total:
            return

        chunks = {}
        for target in self._to_encode(giant.changed, giant.rows < total) if giant.rows else []:
            if target.name in giant.arrays:
                chunks[target.name] = self._encode(target, concat(giant.arrays.pop(target.name)), g)
            else:
                by_leaf = zip(*giant.pieces[target.name], strict=True)
                chunks[target.name] = list(map(join, by_leaf, target.schema.leaves))
        self._add(g, chunks, giant.rows, giant.changed)
        self._giant = None
        self._temporaries.close()

    def _temporary_file(self) -> IO[bytes]:
        return self._temporaries.enter_context(tempfile.TemporaryFile())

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


def _hits(records: Records, rows: slice) -> bool:
    first, end = np.searchsorted(records.rows, (rows.start, rows.stop))
    return bool(first < end)


def _patched(
    target: Target, batch: StoredBatch, changes: Changes, fills: dict[str, list[Records]]
) -> pa.Array:
    if target.name in changes.added:
        return changes.added[target.name]
    array = target.read(batch)
    parts: Sequence[Records] = fills.get(target.name, ())
    if not parts:
        return array
    rows = np.concatenate([records.rows for records in parts])
    return patch(array, rows, concat([target.store(records.values) for records in parts]))


def _added(target: Target, parents: pa.Array | None, added: Records, part: slice) -> pa.Array:
    """A column of some added rows. Where one has no value of its own it repeats its parent's
    cell, be that null, NaN or a sentinel."""
    if parents is None:
        return target.store(added.cells[target.name][part])
    copies = parents.take(added.rows[part])
    if target.name not in added.cells:
        return copies
    cells = added.cells[target.name][part]
    return patch(copies, np.flatnonzero(is_present(cells)), target.store(cells.drop_null()))
