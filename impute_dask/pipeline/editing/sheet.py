"""Runs the steps on one batch: hands each its gaps, and takes its edits to `Cells` and `Ledger`."""

from collections import Counter
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa

from impute_dask.methods.protocol import Method
from impute_dask.pipeline.editing.cells import Cells
from impute_dask.pipeline.editing.conform import Conformed, Limits, conform
from impute_dask.pipeline.editing.ledger import Ledger, TallyKey
from impute_dask.pipeline.fitted.bounds import Bound
from impute_dask.pipeline.fitted.model import FittedStep
from impute_dask.pipeline.fitted.program import Program
from impute_dask.recipe.checking import indicator_name
from impute_dask.statistics.structural import BlankGroups
from impute_dask.table.batch import Batch
from impute_dask.table.changes import Action, Changes, Records
from impute_dask.table.edits import AddedRows, Fill, LooseEnds
from impute_dask.table.hashing import seed_of
from impute_dask.table.source import RawBatch

EXTRAPOLATED = "extrapolated: never observed in its group"


class Sheet:
    def __init__(self, raw: RawBatch, program: Program) -> None:
        self.raw, self._program = raw, program
        self.cells = Cells(raw, program)
        self.ledger = Ledger(self.cells, program.model)
        self.loose_ends: list[LooseEnds] = []
        for step, method in program.steps:
            if program.applies(method, raw.path):
                self._run(step, method)

    def batch(self) -> Batch:
        """The rows that are left, as the steps have made them."""
        return self.cells.batch()

    def as_read(self, name: str) -> pa.Array:
        return self.cells.as_read(name)

    def finish(self) -> tuple[Changes, Counter[TallyKey]]:
        return self.ledger.close()

    def _run(self, step: FittedStep, method: Method) -> None:
        gaps, cells = self._gaps(step, method), self.cells
        if not gaps and not method.rebalances:
            return
        self.raw.load(step.inputs)
        context = self._program.contexts.get(step.number, {}).get(self.raw.first)
        seed = seed_of(self._program.model.seed, step.number)
        edits = method.apply(step.learnt, replace(cells.batch(), gaps=gaps, seed=seed), context)
        for fill in edits.fills:
            if len(fill.rows):
                self._fill(fill, cells.from_batch(fill.rows), step, method)
        for gap in edits.unfilled:
            self._refuse(gap.column, cells.from_batch(gap.rows), gap.reason, step, method)
        if edits.added_rows is not None and len(edits.added_rows.parents):
            self._add(edits.added_rows, cells.from_batch(edits.added_rows.parents), step, method)
        if edits.dropped_rows is not None and len(edits.dropped_rows):
            rows = cells.from_batch(edits.dropped_rows)
            self.ledger.enter(Records(Action.DROPPED_ROW, rows, None, step.number + 1, method.name))
            cells.drop(rows)
        if edits.loose_ends is not None:
            self.loose_ends.append(edits.loose_ends)

    def _gaps(self, step: FittedStep, method: Method) -> dict[str, np.ndarray]:
        """What the step is to work on, among the rows that are left. Adds its indicators too."""
        cells, model = self.cells, self._program.model
        candidates = list(filter(cells.may_have_gaps, step.targets))
        self.raw.load(candidates)
        for name in step.indicated:
            flags = cells.gaps(name) if name in candidates else np.zeros(self.raw.rows, bool)
            cells.added[indicator_name(name)] = pa.array(flags)
        scopes = [mask for mask in (cells.where(method.where), cells.keep) if mask is not None]
        gaps = {}
        for name in candidates:
            rows = np.flatnonzero(reduce(np.logical_and, scopes, cells.gaps(name)))
            is_named = method.columns is not None or model.recipe.rule(name).fill is True
            for blank in self._blanks(name) if method.fills and not is_named else ():
                is_blank = blank.holds(cells.all_rows(), rows)
                self._refuse(name, rows[is_blank], blank.reason, step, method)
                rows = rows[~is_blank]
            if len(rows):
                gaps[name] = cells.to_batch(rows)
        return gaps

    def _blanks(self, name: str) -> list[BlankGroups]:
        """A partition that was blank at fit and has values now has been repaired."""
        return [
            blank
            for blank in self._program.model.blanks_by_column.get(name, [])
            if not self.raw.is_one_group(blank.by) or self.as_read(name).null_count == self.raw.rows
        ]

    def _fill(self, fill: Fill, rows: np.ndarray, step: FittedStep, method: Method) -> None:
        name, program = fill.column, self._program
        conformed = self._conform(name, rows, fill.values, fill.is_draw)
        values, beyond_range, beyond_bounds, impossible = conformed
        whole = Records(
            Action.FILLED,
            rows,
            name,
            step.number + 1,
            fill.method or method.name,
            fill.reason,
            values=values,
            donors=fill.donors,
            origins=program.origins if method.is_series else program.model.origins,
            uncertainty=fill.uncertainty,
        )
        parts, blanks = [whole], self._blanks(name)
        if blanks or np.count_nonzero(beyond_range | beyond_bounds | impossible):
            self._refuse(name, rows[impossible], "no value fits its bounds", step, method)
            in_blanks = (blank.holds(self.cells.all_rows(), rows) for blank in blanks)
            remarks = {
                EXTRAPOLATED: reduce(np.logical_or, in_blanks, np.zeros(len(rows), bool)),
                "clipped to the observed range": beyond_range & ~beyond_bounds,
                "clipped to its bounds": beyond_bounds,
            }
            parts = whole.remarked(~impossible, remarks)
        for part in parts:
            self.ledger.enter(part)
            self.cells.put(name, part.rows, part.values)

    def _refuse(
        self, name: str, rows: np.ndarray, reason: str, step: FittedStep, method: Method
    ) -> None:
        self.ledger.enter(
            Records(Action.UNFILLED, rows, name, step.number + 1, method.name, reason)
        )

    def _add(self, added: AddedRows, rows: np.ndarray, step: FittedStep, method: Method) -> None:
        parents = [rows + self.raw.first, *([] if added.partners is None else [added.partners])]
        cells = {name: self._conform(name, rows, v).values for name, v in added.values.items()}
        records = Records(Action.ADDED_ROW, rows, None, step.number + 1, method.name, cells=cells)
        donors, origins = np.column_stack(parents), self._program.origins
        self.ledger.enter(replace(records, donors=donors, origins=origins))

    def _conform(
        self, name: str, rows: np.ndarray, values: pa.Array | np.ndarray, is_draw: bool = False
    ) -> Conformed:
        def at_rows(bound: Bound) -> pa.Array:
            return self.cells.column(bound).take(rows) if isinstance(bound, str) else bound

        program = self._program
        limits = Limits(
            program.types[name],
            program.model.summaries.get(name),
            program.model.columns[name].type,
            list(map(at_rows, program.bounds.lower(name))),
            list(map(at_rows, program.bounds.upper(name))),
            (True, True) if is_draw else program.bounds.is_fixed(name),
        )
        return conform(values, limits)
