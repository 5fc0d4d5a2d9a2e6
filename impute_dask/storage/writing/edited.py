"""A batch's columns as an output file is to hold them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa

from impute_dask.storage.reading.layout import StoredBatch
from impute_dask.storage.writing.targets import Target
from impute_dask.table.arrays import compact, concat, is_present, patch, within
from impute_dask.table.changes import Changes, Records


class Edited:
    """`load` the columns first. The rest may then be called from several threads."""

    def __init__(self, batch: StoredBatch, changes: Changes) -> None:
        self.batch, self._changes = batch, changes
        self._read: dict[str, pa.Array] = {}
        self._patched: dict[str, pa.Array] = {}

    @cached_property
    def _fills(self) -> dict[str, list[Records]]:
        return self._changes.fills()

    def filled(self, rows: slice) -> set[str]:
        """The columns that have a fill in these rows."""
        if rows.stop - rows.start == self.batch.rows:
            return set(self._fills)
        return {
            name
            for name, parts in self._fills.items()
            if any(len(part.rows[within(part.rows, rows)]) for part in parts)
        }

    def kept(self, rows: slice) -> np.ndarray | None:
        """The positions of those of the rows that stay, unless all do."""
        keep = self._changes.keep
        return None if keep is None or keep[rows].all() else np.flatnonzero(keep[rows]) + rows.start

    def load(self, targets: Iterable[Target]) -> None:
        added = self._changes.added
        new = [target for target in targets if target.name not in self._read]
        self.batch.load(target.name for target in new)
        self._read |= {
            t.name: added[t.name] if t.name in added else t.read(self.batch) for t in new
        }

    def column(self, target: Target, rows: slice | np.ndarray) -> pa.Array:
        """Some rows of a column, with their fills."""
        array = self._patched.get(target.name)
        if array is None:
            array = self._patch(target)
            if len(self.batch.span.groups) > 1:
                self._patched[target.name] = array  # its next row group will ask again
        array = array[rows] if isinstance(rows, slice) else array.take(rows)
        # A batch's dictionary is that of all its row groups, which each would otherwise repeat.
        return array if target.is_categorical else compact(array)

    def added(self, target: Target, added: Records) -> pa.Array:
        """A column of added rows. Where one has no value of its own it repeats its parent's cell,
        be that null, NaN or a sentinel."""
        cells = added.cells.get(target.name)
        if cells is None:
            return self.column(target, added.rows)
        if not cells.null_count:
            return target.store(cells)
        own = np.flatnonzero(is_present(cells))
        return patch(self.column(target, added.rows), own, target.store(cells.take(own)))

    def _patch(self, target: Target) -> pa.Array:
        array, parts = self._read[target.name], self._fills.get(target.name)
        if not parts:
            return array
        rows = np.concatenate([part.rows for part in parts]) if parts[1:] else parts[0].rows
        return patch(array, rows, concat([target.store(part.values) for part in parts]))
