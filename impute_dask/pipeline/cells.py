"""A batch's cells while the steps run, and the log that accounts for each of its gaps."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.table.arrays import concat, is_present, patch, value_type, working_type
from impute_dask.table.batch import Batch
from impute_dask.table.edits import (
    Action,
    AuditRecords,
    Changes,
    MissingAs,
)
from impute_dask.table.hashing import hash_rows
from impute_dask.table.missing import NullifiedColumn
from impute_dask.table.source import RawBatch
from impute_dask.table.where import Where, matches

LEFT_ALONE, DROPPED = "left_alone", "dropped"
"""The outcomes of gaps that have no audit record of their own."""

TallyKey = tuple[str | None, str, str | None, str | None]


class Cells:
    """A batch's cells as the steps so far have left them.

    Rows are positions in the raw batch, dropped ones too, except in `batch`.
    """

    def __init__(self, raw: RawBatch, bound_model: BoundModel) -> None:
        self.raw, self._bound_model, self._recipe = raw, bound_model, bound_model.model.recipe
        self.added: dict[str, pa.Array] = {}
        self.keep: np.ndarray | None = None
        """A mask of the rows that stay, once any have gone."""
        self._kept_rows: np.ndarray | None = None
        self._cleaned: dict[str, NullifiedColumn] = {}
        self._current: dict[str, pa.Array] = {}
        self._unpatched: dict[str, list[tuple[np.ndarray, pa.Array]]] = {}
        self._missing: dict[str, np.ndarray] = {}

    def batch(self) -> Batch:
        """The rows that are left."""
        kept = self._kept_rows
        if kept is None:
            return Batch(self.column, self._ordinals, row_hashes=cache(self._row_hashes))
        read = cache(lambda name: self.column(name).take(kept))
        row_hashes = cache(lambda: self._row_hashes()[kept])
        return Batch(read, self.raw.first + kept, row_hashes=row_hashes)

    def all_rows(self) -> Batch:
        return Batch(self.column, self._ordinals)

    def to_batch(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._kept_rows is None else np.searchsorted(self._kept_rows, rows)

    def from_batch(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._kept_rows is None else self._kept_rows[rows]

    def as_read(self, name: str) -> pa.Array:
        """A column before any step, with every missing cell and every sentinel null."""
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
        self._kept_rows = np.flatnonzero(self.keep)

    def gaps(self, name: str) -> np.ndarray:
        """A mask of the cells that are missing now, and that the column's `where` says exist.
        It changes with the next `put`."""
        if name not in self._missing:
            self._missing[name] = ~is_present(self.column(name))
            if (ignored := self.ignored(name)) is not None:
                self._missing[name] &= ~ignored
        exists = self.where(self._recipe.rule(name).where)
        return self._missing[name] if exists is None else self._missing[name] & exists

    def where(self, where: Where) -> np.ndarray | None:
        """A mask of the rows that meet the conditions, if there are any."""
        rows = Batch(self._with_ignored, self._ordinals) if where else None
        return None if rows is None else matches(where, rows, self._bound_model.model.columns)

    def inherit_sentinels(self, name: str, parents: np.ndarray, values: pa.Array) -> pa.Array:
        """The values of added rows, with the undeclared sentinel of each parent that has one."""
        if (ignored := self.ignored(name)) is None:
            return values
        at = np.flatnonzero(ignored[parents])
        return patch(values, at, self.raw[name].take(parents[at]))

    def ignored(self, name: str) -> np.ndarray | None:
        """A mask of the cells that are null only so that nothing learns from their sentinel."""
        return self._clean(name).ignored if name in self._bound_model.sentinels else None

    def may_have_gaps(self, name: str, by_footer: bool = False) -> bool:
        """A footer's count can be wrong, as pyarrow's was for categoricals before version 6, so
        it must not decide whether a column is filled."""
        if name not in self.raw.types or self._bound_model.is_gapless(name):
            return False
        is_counted = name not in self._bound_model.surveyed and not self._hides_gaps(name)
        if not is_counted:
            return True
        return (self.raw.null_count(name) if by_footer else self.raw[name].null_count) != 0

    def count_unread(self, name: str) -> int | None:
        """A column's gaps by its footer, where that tells."""
        if self._hides_gaps(name) or self._recipe.rule(name).where or name in self._missing:
            return None
        return self.raw.null_count(name)

    def causes(self, name: str, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray | None]]:
        """What these gaps held (null, NaN, a sentinel), each with a mask unless all held it."""
        cleaned, otherwise = (
            self._clean(name),
            MissingAs.ABSENT if self.raw.is_absent(name) else MissingAs.NULL,
        )
        return (
            cleaned.by_cause(rows, otherwise)
            if cleaned.missing_masks
            else iter([(otherwise, None)])
        )

    @cached_property
    def _ordinals(self) -> np.ndarray:
        return np.arange(self.raw.first, self.raw.first + self.raw.rows)

    def _with_ignored(self, name: str) -> pa.Array:
        if (ignored := self.ignored(name)) is None:
            return self.column(name)
        return patch(self.column(name), np.flatnonzero(ignored), self.raw[name].filter(ignored))

    def _row_hashes(self) -> np.ndarray:
        if not self._recipe.key:
            return self.raw.row_hashes()
        return hash_rows(list(map(self.as_read, self._recipe.key)), self.raw.rows)

    def _clean(self, name: str) -> NullifiedColumn:
        if name not in self.raw.types:  # the target, which new data need not have
            type_ = working_type(self._bound_model.model.columns[name].type)
            return NullifiedColumn(pa.nulls(self.raw.rows, type_), {})
        if name not in self._cleaned:
            sentinels = self._recipe.missing_values.get(name, ())
            undeclared = self._bound_model.sentinels.get(name, ())
            self._cleaned[name] = NullifiedColumn.of(self.raw[name], sentinels, undeclared)
        return self._cleaned[name]

    def _hides_gaps(self, name: str) -> bool:
        """Whether the column can have gaps that a null count leaves out."""
        is_float = types.is_floating(value_type(self.raw.types[name]))
        return is_float or name in self._recipe.missing_values


class AuditLog:
    """Collects a batch's records while its steps run, and in the end accounts for every gap."""

    def __init__(self, cells: Cells, model: Model) -> None:
        self._cells, self._model = cells, model
        self._edits: list[AuditRecords] = []
        self._skipped: dict[str | None, list[AuditRecords]] = {}

    def enter(self, records: AuditRecords) -> None:
        if not len(records.rows):
            return
        if records.action == Action.UNFILLED:
            self._skipped.setdefault(records.column, []).append(records)
        else:
            self._edits += [records] if records.column is None else self._by_cause(records)

    def entries(self) -> list[AuditRecords]:
        """With each step's unfilled gaps, also those that a later step filled."""
        return [*self._edits, *(part for parts in self._skipped.values() for part in parts)]

    def close(self) -> tuple[Changes, Counter[TallyKey]]:
        """The final edits, and a count of what became of every gap."""
        cells, keep, tally = self._cells, self._cells.keep, Counter[TallyKey]()
        dropped, records = set(self._model.dropped_columns), []
        for part in self._edits:
            if part.action == Action.FILLED and (keep is not None or part.column in dropped):
                stays = np.full(len(part.rows), part.column not in dropped)
                stays = stays if keep is None else stays & keep[part.rows]
                tally[part.column, DROPPED, None, None] += int(np.sum(~stays))
                part = part.subset(stays)
            records.append(part)

        for name in (n for n in cells.raw.types if cells.may_have_gaps(n, by_footer=True)):
            is_tried = name in self._model.filled_columns and name not in dropped
            untried = name, DROPPED if name in dropped else LEFT_ALONE, None, None
            if not is_tried and keep is None and (count := cells.count_unread(name)) is not None:
                tally[untried] += count
                continue
            left = gaps = cells.gaps(name)
            if keep is not None:
                left = gaps & keep
                tally[name, DROPPED, None, None] += int(np.count_nonzero(gaps & ~keep))
            if not is_tried:
                tally[untried] += int(np.count_nonzero(left))
            elif left.any():
                records += self._unfilled(name, left.copy())

        records = [part for part in records if len(part.rows)]
        for part in records:
            tally[part.column, part.action, part.method, part.reason] += len(part.rows)
        return Changes(records, keep, cells.added), +tally

    def _unfilled(self, name: str, is_open: np.ndarray) -> Iterator[AuditRecords]:
        """The gaps that are left, each with the reason of the last step that tried it."""
        rows, reason = np.flatnonzero(is_open), "outside every step's `where`"
        unreached = AuditRecords(Action.UNFILLED, rows, name, reason=reason)
        for skipped in [*reversed(self._skipped.get(name, [])), unreached]:
            yield from self._by_cause(skipped.subset(is_open[skipped.rows]))
            is_open[skipped.rows] = False

    def _by_cause(self, records: AuditRecords) -> list[AuditRecords]:
        assert records.column is not None
        return [
            replace(records if mask is None else records.subset(mask), was=was)
            for was, mask in self._cells.causes(records.column, records.rows)
            if mask is None or mask.any()
        ]
