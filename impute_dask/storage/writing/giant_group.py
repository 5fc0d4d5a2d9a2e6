"""Encodes a row group that is too large to hold, slice by slice, and joins the pieces."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa

from impute_dask.storage.parquet.chunks import Chunk, join
from impute_dask.storage.parquet.encoding import Unencoded, encode
from impute_dask.storage.parquet.style import Style
from impute_dask.storage.writing.edited import Edited
from impute_dask.storage.writing.targets import Target
from impute_dask.table.arrays import concat

HELD_BYTES = 64 * 2**20
"""For the columns that wait to be encoded whole, as dictionaries, indexes and filters need."""
_MOST_ROWS_AT_ONCE = 2**26
"""pyarrow cuts anything longer into several row groups."""


class GiantGroup(ExitStack):
    """Takes every column that a later slice could change. Those that never do are thrown away."""

    def __init__(self, targets: Sequence[Target], styles: Mapping[str, Style], rows: int) -> None:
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
            if rows <= _MOST_ROWS_AT_ONCE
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

    def chunks(self, targets: Sequence[Target]) -> dict[str, list[Chunk]]:
        def whole(target: Target) -> Unencoded:
            return Unencoded(self._release(target), target.schema, self._styles[target.name])

        held = [target for target in targets if target.name in self._held]
        encoded = encode(whole, held, self.rows)
        chunks = {target.name: own for target, own in zip(held, encoded, strict=True)}
        for target in (target for target in targets if target.name not in chunks):
            by_leaf = zip(*self._pieces[target.name], strict=True)
            chunks[target.name] = list(map(join, by_leaf, target.schema.leaves))
        return chunks

    def _release(self, target: Target) -> pa.Array:
        return concat(self._held.pop(target.name))

    def _add_pieces(
        self, targets: Sequence[Target], cells: Callable[[Target], pa.Array], rows: int
    ) -> None:
        def piece(target: Target) -> Unencoded:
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
