"""Encodes a row group that is too large to hold, slice by slice, and joins the pieces."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.storage.edited import Edited
from impute_dask.storage.parquet.chunks import Chunk, join
from impute_dask.storage.parquet.encoding import Unencoded, encode
from impute_dask.storage.parquet.style import Style
from impute_dask.storage.targets import Target
from impute_dask.table.arrays import concat

_MOST_ROWS_AT_ONCE = 2**26
"""pyarrow cuts anything longer into several row groups."""


class GiantGroup(ExitStack):
    """Takes every column that a later slice could change. The pieces of those that never do are
    thrown away."""

    def __init__(self, targets: Sequence[Target], styles: Mapping[str, Style], rows: int) -> None:
        super().__init__()
        self.rows, self.filled = 0, set[str]()
        self._targets, self._styles = targets, styles
        # Pieces can be joined only if their pages do not refer to each other.
        self._piece_styles = {
            name: Style(own.codec, encoding=own.encoding, checksums=own.checksums)
            for name, own in styles.items()
        }
        # A categorical's dictionary page holds the order of its levels, so it is encoded in one go.
        self._held: dict[str, list[pa.Array]] = {
            target.name: []
            for target in targets
            if types.is_dictionary(target.field.type) and rows <= _MOST_ROWS_AT_ONCE
        }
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

        def piece(target: Target) -> Unencoded:
            array, styles = edited.column(target, rows), self._piece_styles
            styles[target.name] = styles[target.name].tuned(array)
            return Unencoded(array, target.schema, styles[target.name])

        streamed = [target for target in self._targets if target.name not in self._held]
        for target, chunks in zip(streamed, encode(piece, streamed, count), strict=True):
            self._pieces.setdefault(target.name, []).append(list(map(self._set_aside, chunks)))
        for target in (target for target in self._targets if target.name in self._held):
            self._held[target.name].append(edited.column(target, rows))

    def chunks(self, target: Target) -> list[Chunk]:
        if target.name not in self._held:
            by_leaf = zip(*self._pieces[target.name], strict=True)
            return list(map(join, by_leaf, target.schema.leaves))
        array, style = concat(self._held.pop(target.name)), self._styles[target.name]
        return encode(lambda t: Unencoded(array, t.schema, style), [target], self.rows)[0]

    def _set_aside(self, piece: Chunk) -> Chunk:
        ((start, length),) = piece.ranges
        offset = self._spill.seek(0, 2)
        self._spill.write(piece.file.read_at(length, start))
        return Chunk(piece.column, self._file, [(offset, length)])
