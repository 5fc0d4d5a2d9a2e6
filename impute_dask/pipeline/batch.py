"""Runs the steps on one batch: hands each its gaps, and constrains and records its edits."""

from collections import Counter
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from impute_dask.models.constraints.stage import Constrained
from impute_dask.pipeline.cells import AuditLog, Cells, TallyKey
from impute_dask.pipeline.model import BoundModel
from impute_dask.recipe.validation import indicator_name
from impute_dask.stats.structural import StructuralGaps
from impute_dask.stats.transforms import (
    Circle,
    LogScale,
    Ranks,
    Transform,
    transform,
    transform_back,
)
from impute_dask.table.batch import Batch
from impute_dask.table.edits import (
    Action,
    AddedRows,
    AuditRecords,
    Changes,
    Edits,
    Fill,
    PendingGaps,
    ReasonPrefix,
)
from impute_dask.table.hashing import seed_of
from impute_dask.table.source import RawBatch

EXTRAPOLATED = f"{ReasonPrefix.EXTRAPOLATED}: never observed in its group"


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
        method, transforms = self._method, step_transforms(self._bound, step.number)

        def apply(rows: Batch) -> Edits:
            edits = method.apply(step.fitted_model, transform(transforms, rows), context)
            edits.fills = [replace(fill, is_average=method.averages) for fill in edits.fills]
            return transform_back(transforms, edits, len(rows)) if transforms else edits

        edits = apply(batch)
        if filled := self._model.filled_by(step):
            related = method.related_columns()
            readable = (
                None if related is None else frozenset([*related, *filled] if related else ())
            )
            kept = self._bound.constraints.enforce(
                edits.fills, batch, lambda rows: apply(rows).fills, readable
            )
            edits.fills, edits.unfilled = kept.fills, edits.unfilled + kept.unfilled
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
        constrained = self._constrain(fill, rows)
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
        cells = {n: self._constrain(Fill(n, rows, v), rows).values for n, v in added.values.items()}
        cells = {name: self.cells.inherit_sentinels(name, rows, v) for name, v in cells.items()}
        records = replace(self._records(Action.ADDED_ROW, rows), cells=cells)
        donors, row_index = np.column_stack(parents), self._bound.row_index
        self.audit_log.enter(replace(records, donors=donors, row_index=row_index))

    def _records(
        self, action: Action, rows: np.ndarray, name: str | None = None, reason: str | None = None
    ) -> AuditRecords:
        return AuditRecords(action, rows, name, self._step.number + 1, self._method.name, reason)

    def _constrain(self, fill: Fill, rows: np.ndarray) -> Constrained:
        return self._bound.constraints.apply(fill, lambda name: self.cells.column(name).take(rows))


def step_transforms(bound_model: BoundModel, number: int) -> dict[str, Transform]:
    """The columns that a step's method sees on another scale."""
    model, transforms = bound_model.model, dict[str, Transform]()
    method = model.recipe.steps[number]
    if not method.averages:
        return transforms
    for name in model.found.skewed if method.uses_log_scale() else ():
        line = bound_model.constraints.line(name)
        transforms[name] = LogScale(model.columns[name], line.mean, line.domain.low)
    for name, rule in model.recipe.columns.items():
        if rule.levels:
            transforms[name] = Ranks(model.columns[name])
        elif rule.period:
            wrap = partial(bound_model.constraints.line(name).domain.wrapped, rule.period)
            transforms[name] = Circle(model.columns[name], rule.period, wrap)
    return transforms
