"""A batch's cells as the steps so far have left them."""

from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.pipeline.editing.missing import Cleaned
from impute_dask.pipeline.fitted.program import Program
from impute_dask.table.arrays import concat, is_present, patch, value_type, working_type
from impute_dask.table.batch import Batch
from impute_dask.table.changes import Was
from impute_dask.table.hashing import hash_rows
from impute_dask.table.source import RawBatch
from impute_dask.table.where import Where, matches


class Cells:
    """Rows are positions in the raw batch, dropped ones too, except in `batch`."""

    def __init__(self, raw: RawBatch, program: Program) -> None:
        self.raw, self._program, self._recipe = raw, program, program.model.recipe
        self.added: dict[str, pa.Array] = {}
        self.keep: np.ndarray | None = None
        """A mask of the rows that stay, once any have gone."""
        self._alive: np.ndarray | None = None
        self._cleaned: dict[str, Cleaned] = {}
        self._current: dict[str, pa.Array] = {}
        self._unpatched: dict[str, list[tuple[np.ndarray, pa.Array]]] = {}
        self._missing: dict[str, np.ndarray] = {}

    def batch(self) -> Batch:
        """The rows that are left."""
        alive = self._alive
        if alive is None:
            return Batch(self.column, self._ordinals, identities=cache(self._identities))
        read = cache(lambda name: self.column(name).take(alive))
        identities = cache(lambda: self._identities()[alive])
        return Batch(read, self.raw.first + alive, identities=identities)

    def all_rows(self) -> Batch:
        return Batch(self.column, self._ordinals)

    def to_batch(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._alive is None else np.searchsorted(self._alive, rows)

    def from_batch(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._alive is None else self._alive[rows]

    def as_read(self, name: str) -> pa.Array:
        """A column before any step, with every missing cell null."""
        return self._clean(name).array

    def column(self, name: str) -> pa.Array:
        """Fills are patched in only when a column is read."""
        if name not in self._current:
            self._current[name] = self.added[name] if name in self.added else self.as_read(name)
        if fills := self._unpatched.pop(name, None):
            rows, values = zip(*fills, strict=True)
            self._current[name] = patch(self._current[name], np.concatenate(rows), concat(values))
        return self._current[name]

    def put(self, name: str, rows: np.ndarray, values: pa.Array) -> None:
        self._unpatched.setdefault(name, []).append((rows, values))
        self._missing[name][rows] = False

    def drop(self, rows: np.ndarray) -> None:
        self.keep = np.ones(self.raw.rows, bool) if self.keep is None else self.keep
        self.keep[rows] = False
        self._alive = np.flatnonzero(self.keep)

    def gaps(self, name: str) -> np.ndarray:
        """A mask of the cells that are missing now, and that the column's `where` says exist.
        It changes with the next `put`."""
        if name not in self._missing:
            self._missing[name] = ~is_present(self.column(name))
        exists = self.where(self._recipe.rule(name).where)
        return self._missing[name] if exists is None else self._missing[name] & exists

    def where(self, where: Where) -> np.ndarray | None:
        """A mask of the rows that meet the conditions, if there are any."""
        return matches(where, self.all_rows()) if where else None

    def may_have_gaps(self, name: str) -> bool:
        if name not in self.raw.types or self._program.is_gapless(name):
            return False
        is_counted = name not in self._program.surveyed and not self._hides_gaps(name)
        return not is_counted or self.raw.null_count(name) != 0

    def count_unread(self, name: str) -> int | None:
        """A column's gaps by its footer, where that tells."""
        if self._hides_gaps(name) or self._recipe.rule(name).where or name in self._missing:
            return None
        return self.raw.null_count(name)

    def causes(self, name: str, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray | None]]:
        """Each thing that stood in these gaps, with a mask of them unless it stood in all."""
        cleaned, otherwise = self._clean(name), Was.ABSENT if self.raw.is_absent(name) else Was.NULL
        return cleaned.by_cause(rows, otherwise) if cleaned.disguises else iter([(otherwise, None)])

    @cached_property
    def _ordinals(self) -> np.ndarray:
        return np.arange(self.raw.first, self.raw.first + self.raw.rows)

    def _identities(self) -> np.ndarray:
        if not self._recipe.key:
            return self.raw.identities()
        return hash_rows(list(map(self.as_read, self._recipe.key)), self.raw.rows)

    def _clean(self, name: str) -> Cleaned:
        if name not in self.raw.types:  # the target, which new data need not have
            type_ = working_type(self._program.model.columns[name].type)
            return Cleaned(pa.nulls(self.raw.rows, type_), {})
        if name not in self._cleaned:
            sentinels = self._recipe.missing_values.get(name, ())
            self._cleaned[name] = Cleaned.of(self.raw[name], sentinels)
        return self._cleaned[name]

    def _hides_gaps(self, name: str) -> bool:
        """Whether the column can have gaps that a null count leaves out."""
        is_float = types.is_floating(value_type(self.raw.types[name]))
        return is_float or name in self._recipe.missing_values
