"""Runs the steps on one batch: finds their gaps, applies their edits, and records every one."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, reduce

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.models.constraints.stage import Constrained
from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.recipe.validation import indicator_name
from impute_dask.stats.structural import StructuralGaps
from impute_dask.table.arrays import concat, is_present, patch, value_type, working_type
from impute_dask.table.batch import Batch
from impute_dask.table.edits import (
    Action,
    AddedRows,
    AuditRecords,
    Changes,
    Fill,
    MissingAs,
    PendingGaps,
    ReasonPrefix,
)
from impute_dask.table.hashing import hash_rows, seed_of
from impute_dask.table.missing import NullifiedColumn
from impute_dask.table.source import RawBatch
from impute_dask.table.where import Where, matches

LEFT_ALONE, DROPPED = "left_alone", "dropped"
"""The outcomes of gaps that have no audit record of their own."""
EXTRAPOLATED = f"{ReasonPrefix.EXTRAPOLATED}: never observed in its group"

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
        self._kept_rows = np.flatnonzero(self.keep)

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
        if name not in self.raw.types or self._bound_model.is_gapless(name):
            return False
        is_counted = name not in self._bound_model.surveyed and not self._hides_gaps(name)
        return not is_counted or self.raw.null_count(name) != 0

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
            self._cleaned[name] = NullifiedColumn.of(self.raw[name], sentinels)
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

        for name in filter(cells.may_have_gaps, cells.raw.types):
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


class BatchImputer:
    def __init__(self, raw: RawBatch, bound_model: BoundModel) -> None:
        self.raw, self._bound, self._model = raw, bound_model, bound_model.model
        self.cells = Cells(raw, bound_model)
        self.audit_log = AuditLog(self.cells, bound_model.model)
        self.pending_gaps: list[PendingGaps] = []
        for step, method in bound_model.steps:
            if bound_model.applies(method, raw.path):
                self._step, self._method = step, method
                self._run_step()

    def batch(self) -> Batch:
        """The rows that are left, as the steps have made them."""
        return self.cells.batch()

    def as_read(self, name: str) -> pa.Array:
        return self.cells.as_read(name)

    def finish(self) -> tuple[Changes, Counter[TallyKey]]:
        return self.audit_log.close()

    def _run_step(self) -> None:
        step, cells, gaps = self._step, self.cells, self._gaps()
        if not self._method.has_work(gaps):
            return
        self.raw.load(step.inputs)
        context = self._bound.contexts.get(step.number, {}).get(self.raw.first)
        batch = replace(cells.batch(), gaps=gaps, seed=seed_of(self._model.seed, step.number))
        edits = self._method.apply(step.fitted_model, batch, context)
        for fill in (fill for fill in edits.fills if len(fill.rows)):
            self._fill(fill, cells.from_batch(fill.rows))
        for gap in edits.unfilled:
            self._leave(gap.column, cells.from_batch(gap.rows), gap.reason)
        if edits.added_rows is not None and len(edits.added_rows.parents):
            self._add(edits.added_rows, cells.from_batch(edits.added_rows.parents))
        if edits.dropped_rows is not None and len(edits.dropped_rows):
            rows = cells.from_batch(edits.dropped_rows)
            self.audit_log.enter(self._records(Action.DROPPED_ROW, rows))
            cells.drop(rows)
        if edits.pending_gaps is not None:
            self.pending_gaps.append(edits.pending_gaps)

    def _gaps(self) -> dict[str, np.ndarray]:
        """What the step is to work on, among the rows that are left. Adds its indicators too."""
        step, method, cells = self._step, self._method, self.cells
        candidates = list(filter(cells.may_have_gaps, step.targets))
        self.raw.load(candidates)
        for name in step.indicated:
            flags = cells.gaps(name) if name in candidates else np.zeros(self.raw.rows, bool)
            cells.added[indicator_name(name)] = pa.array(flags)
        scopes = [mask for mask in (cells.where(method.where), cells.keep) if mask is not None]
        is_default, gaps = method.columns is None and self._model.filled_by(step), {}
        for name in candidates:
            rows = np.flatnonzero(reduce(np.logical_and, scopes, cells.gaps(name)))
            if is_default and self._model.recipe.rule(name).fill is not True:
                for structural in self._structural_gaps(name):
                    is_structural = structural.matches(cells.all_rows(), rows)
                    self._leave(name, rows[is_structural], structural.reason)
                    rows = rows[~is_structural]
            if len(rows):
                gaps[name] = cells.to_batch(rows)
        return gaps

    def _structural_gaps(self, name: str) -> list[StructuralGaps]:
        """Without those of a partition that had no value at fit and has been repaired since."""
        return [
            gaps
            for gaps in self._model.structural_by_column.get(name, [])
            if not self.raw.is_one_group(gaps.by) or self.as_read(name).null_count == self.raw.rows
        ]

    def _fill(self, fill: Fill, rows: np.ndarray) -> None:
        name, structural = fill.column, self._structural_gaps(fill.column)
        constrained = self._constrain(name, rows, fill.values, fill.is_draw)
        values, beyond_range, beyond_bounds, impossible = constrained
        records = replace(
            self._records(Action.FILLED, rows, name, fill.reason),
            method=fill.method or self._method.name,
            values=values,
            donors=fill.donors,
            row_index=self._bound.donor_index(self._method),
            uncertainty=fill.uncertainty,
        )
        parts = [records]
        if structural or np.count_nonzero(beyond_range | beyond_bounds | impossible):
            self._leave(name, rows[impossible], "no value fits its bounds")
            masks = (gaps.matches(self.cells.all_rows(), rows) for gaps in structural)
            remarks = {
                EXTRAPOLATED: reduce(np.logical_or, masks, np.zeros(len(rows), bool)),
                f"{ReasonPrefix.CLIPPED} to the observed range": beyond_range & ~beyond_bounds,
                f"{ReasonPrefix.CLIPPED} to its bounds": beyond_bounds,
            }
            parts = records.split_by_reason(~impossible, remarks)
        for part in parts:
            self.audit_log.enter(part)
            self.cells.put(name, part.rows, part.values)

    def _leave(self, name: str, rows: np.ndarray, reason: str) -> None:
        self.audit_log.enter(self._records(Action.UNFILLED, rows, name, reason))

    def _add(self, added: AddedRows, rows: np.ndarray) -> None:
        parents = [rows + self.raw.first, *([] if added.partners is None else [added.partners])]
        cells = {name: self._constrain(name, rows, v).values for name, v in added.values.items()}
        records = replace(self._records(Action.ADDED_ROW, rows), cells=cells)
        donors, row_index = np.column_stack(parents), self._bound.row_index
        self.audit_log.enter(replace(records, donors=donors, row_index=row_index))

    def _records(
        self, action: Action, rows: np.ndarray, name: str | None = None, reason: str | None = None
    ) -> AuditRecords:
        return AuditRecords(action, rows, name, self._step.number + 1, self._method.name, reason)

    def _constrain(
        self, name: str, rows: np.ndarray, values: pa.Array | np.ndarray, is_draw: bool = False
    ) -> Constrained:
        def read(other: str) -> pa.Array:
            return self.cells.column(other).take(rows)

        return self._bound.constraints.apply(name, values, is_draw, read)
