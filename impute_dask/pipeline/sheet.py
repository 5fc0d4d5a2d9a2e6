"""One batch on its way through the steps. A missing cell's whole journey is in this file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.methods.protocol import Method
from impute_dask.pipeline.bounds import Bound
from impute_dask.pipeline.conform import Conformed, Limits, conform
from impute_dask.pipeline.missing import Cleaned
from impute_dask.pipeline.model import FittedStep
from impute_dask.pipeline.program import Program
from impute_dask.recipe.checking import indicator_name
from impute_dask.table.arrays import concat, is_present, patch, value_type, working_type
from impute_dask.table.batch import Batch
from impute_dask.table.changes import Action, Changes, Records, Was
from impute_dask.table.edits import AddedRows, Fill
from impute_dask.table.hashing import hash_rows, seed_of
from impute_dask.table.source import RawBatch
from impute_dask.table.where import Where, matches

EXTRAPOLATED = "extrapolated: never observed in its group"
LEFT_ALONE, GONE = "left_alone", "dropped"
"""The outcomes of gaps that have no audit record of their own."""

TallyKey = tuple[str | None, str, str | None, str | None]


class Sheet:
    def __init__(self, raw: RawBatch, program: Program) -> None:
        self.raw, self._program, self._recipe = raw, program, program.model.recipe
        self._cleaned: dict[str, Cleaned] = {}
        self._current: dict[str, pa.Array] = {}
        self._unpatched: dict[str, list[Records]] = {}
        self._missing: dict[str, np.ndarray] = {}
        self._records: list[Records] = []
        self._refusals: dict[str, list[Records]] = {}
        self._added: dict[str, pa.Array] = {}
        self._alive: np.ndarray | None = None
        for step, method in program.steps:
            self._run(step, method)

    def batch(self) -> Batch:
        """The rows that are left, as the steps so far have made them."""
        alive, first = self._alive, self.raw.first
        if alive is None:
            ordinals = np.arange(first, first + self.raw.rows)
            return Batch(self.column, ordinals, identities=cache(self._identities))
        read = cache(lambda name: self.column(name).take(alive))
        return Batch(read, first + alive, identities=cache(lambda: self._identities()[alive]))

    def column(self, name: str) -> pa.Array:
        """All rows of a column, dropped ones too. Fills are patched in only when it is read."""
        if name not in self._current:
            self._current[name] = (
                self._added[name] if name in self._added else self._clean(name).array
            )
        if fills := self._unpatched.pop(name, None):
            rows, values = (
                np.concatenate([f.rows for f in fills]),
                concat([f.values for f in fills]),
            )
            self._current[name] = patch(self._current[name], rows, values)
        return self._current[name]

    def edits_so_far(self) -> list[Records]:
        """With each step's refusals, also those that a later step made good."""
        return [*self._records, *(part for own in self._refusals.values() for part in own)]

    def as_read(self, name: str) -> pa.Array:
        """A column before any step, with every missing cell null."""
        return self._clean(name).array

    def finish(self) -> tuple[Changes, Counter[TallyKey]]:
        """The final edits, and a count of what became of every gap."""
        model, keep, tally = self._program.model, None, Counter[TallyKey]()
        if self._alive is not None:
            keep = np.zeros(self.raw.rows, bool)
            keep[self._alive] = True
        dropped, records = set(model.dropped_columns), []
        for part in self._records:
            if part.action == Action.FILLED:
                stays = np.full(len(part.rows), part.column not in dropped)
                stays = stays if keep is None else stays & keep[part.rows]
                tally[part.column, GONE, None, None] += int(np.sum(~stays))
                part = part.subset(stays)
            records.append(part)

        for name in self.raw.types:
            is_tried = name in model.filled_columns and name not in dropped
            if not self._may_have_gaps(name):
                continue
            if not is_tried and keep is None and (count := self._count_unread(name)) is not None:
                tally[name, GONE if name in dropped else LEFT_ALONE, None, None] += count
                continue
            missing = self._missing_now(name) & self._holds(self._recipe.rule(name).where)
            left = np.flatnonzero(missing if keep is None else missing & keep)
            tally[name, GONE, None, None] += int(np.count_nonzero(missing)) - len(left)
            if is_tried:
                records += self._unfilled(name, left)
            else:
                tally[name, GONE if name in dropped else LEFT_ALONE, None, None] += len(left)

        records = [part for part in records if len(part.rows)]
        for part in records:
            tally[part.column, part.action, part.method, part.reason] += len(part.rows)
        return Changes(records, keep, self._added), +tally

    def _run(self, step: FittedStep, method: Method) -> None:
        candidates = [name for name in step.targets if self._may_have_gaps(name)]
        self.raw.load(candidates)
        in_scope = self._holds(method.where)
        if self._alive is not None:
            in_scope &= np.bincount(self._alive, minlength=self.raw.rows) > 0
        gaps, indicators = {}, dict.fromkeys(step.indicated, np.zeros(self.raw.rows, bool))
        for name in candidates:
            missing = self._missing_now(name) & self._holds(self._recipe.rule(name).where)
            indicators |= {name: missing} if name in indicators else {}
            rows = np.flatnonzero(missing & in_scope)
            if method.fills and not self._is_named(name, method):
                rows = self._without_blank_groups(name, rows, step, method)
            if len(rows):
                gaps[name] = rows if self._alive is None else np.searchsorted(self._alive, rows)
        self._added |= {indicator_name(name): pa.array(mask) for name, mask in indicators.items()}
        if not gaps and not method.rebalances:
            return

        self.raw.load(step.inputs)
        context = self._program.contexts.get(step.number, {}).get(self.raw.first)
        seed = seed_of(self._program.model.seed, step.number)
        edits = method.apply(step.learnt, replace(self.batch(), gaps=gaps, seed=seed), context)
        for fill in edits.fills:
            if len(fill.rows):
                self._fill(replace(fill, rows=self._raw_rows(fill.rows)), step, method)
        for gap in edits.unfilled:
            self._refuse(gap.column, self._raw_rows(gap.rows), gap.reason, step, method)
        if edits.added_rows is not None and len(edits.added_rows.parents):
            self._add(edits.added_rows, self._raw_rows(edits.added_rows.parents), step, method)
        if edits.dropped_rows is not None and len(edits.dropped_rows):
            rows = self._raw_rows(edits.dropped_rows)
            self._records.append(
                Records(Action.DROPPED_ROW, rows, None, step.number + 1, method.name)
            )
            self._alive = np.delete(
                self._raw_rows(np.arange(len(self.batch()))), edits.dropped_rows
            )

    def _conform(
        self, name: str, rows: np.ndarray, values: pa.Array | np.ndarray, is_draw: bool = False
    ) -> Conformed:
        program = self._program
        limits = Limits(
            program.types[name],
            program.model.summaries.get(name),
            program.model.columns[name].type,
            [self._bound(bound, rows) for bound in program.bounds.lower(name)],
            [self._bound(bound, rows) for bound in program.bounds.upper(name)],
            (True, True) if is_draw else program.bounds.is_fixed(name),
        )
        return conform(values, limits)

    def _add(self, added: AddedRows, rows: np.ndarray, step: FittedStep, method: Method) -> None:
        parents = [rows + self.raw.first, *([] if added.partners is None else [added.partners])]
        cells = {name: self._conform(name, rows, v).values for name, v in added.values.items()}
        records = Records(Action.ADDED_ROW, rows, None, step.number + 1, method.name, cells=cells)
        donors, origins = np.column_stack(parents), self._program.origins
        self._records.append(replace(records, donors=donors, origins=origins))

    def _fill(self, fill: Fill, step: FittedStep, method: Method) -> None:
        name, program = fill.column, self._program
        conformed = self._conform(name, fill.rows, fill.values, fill.is_draw)
        values, beyond_range, beyond_bounds, impossible = conformed
        self._refuse(name, fill.rows[impossible], "no value fits its bounds", step, method)
        whole = Records(
            Action.FILLED,
            fill.rows,
            name,
            step.number + 1,
            fill.method or method.name,
            fill.reason,
            values=values,
            donors=fill.donors,
            origins=program.origins if method.is_series else program.model.origins,
            uncertainty=fill.uncertainty,
        )
        remarks = {
            EXTRAPOLATED: self._in_blank_group(name, fill.rows),
            "clipped to the observed range": beyond_range & ~beyond_bounds,
            "clipped to its bounds": beyond_bounds,
        }
        for part in whole.remarked(~impossible, remarks):
            self._records += self._by_cause(part)
            self._unpatched.setdefault(name, []).append(part)
            self._missing[name][part.rows] = False

    def _refuse(
        self, name: str, rows: np.ndarray, reason: str, step: FittedStep, method: Method
    ) -> None:
        if len(rows):
            records = Records(Action.UNFILLED, rows, name, step.number + 1, method.name, reason)
            self._refusals.setdefault(name, []).append(records)

    def _unfilled(self, name: str, rows: np.ndarray) -> Iterator[Records]:
        """The gaps that are left, each with the reason of the last step that tried it."""
        if not len(rows):
            return
        is_open = np.bincount(rows, minlength=self.raw.rows) > 0
        unreached = Records(Action.UNFILLED, rows, name, reason="outside every step's `where`")
        for refusal in [*reversed(self._refusals.get(name, [])), unreached]:
            yield from self._by_cause(refusal.subset(is_open[refusal.rows]))
            is_open[refusal.rows] = False

    def _by_cause(self, records: Records) -> list[Records]:
        assert records.column is not None
        otherwise = Was.ABSENT if self.raw.is_absent(records.column) else Was.NULL
        causes = self._clean(records.column).by_cause(records.rows, otherwise)
        return [replace(records.subset(mask), was=was) for was, mask in causes if mask.any()]

    def _identities(self) -> np.ndarray:
        if not self._recipe.key:
            return self.raw.identities()
        return hash_rows([self._clean(name).array for name in self._recipe.key], self.raw.rows)

    def _clean(self, name: str) -> Cleaned:
        if name not in self.raw.types:  # the target, which new data need not have
            type_ = working_type(self._program.model.columns[name].type)
            return Cleaned(pa.nulls(self.raw.rows, type_), {})
        if name not in self._cleaned:
            self._cleaned[name] = Cleaned.of(
                self.raw[name], self._recipe.missing_values.get(name, ())
            )
        return self._cleaned[name]

    def _missing_now(self, name: str) -> np.ndarray:
        if name not in self._missing:
            self._missing[name] = ~is_present(self.column(name))
        return self._missing[name]

    def _hides_gaps(self, name: str) -> bool:
        """Whether the column can have gaps that a null count leaves out."""
        is_float = types.is_floating(value_type(self.raw.types[name]))
        return is_float or name in self._recipe.missing_values

    def _may_have_gaps(self, name: str) -> bool:
        if name not in self.raw.types or self._program.is_gapless(name):
            return False
        return (
            name in self._program.surveyed
            or self._hides_gaps(name)
            or self.raw.null_count(name) != 0
        )

    def _count_unread(self, name: str) -> int | None:
        """A column's gaps by its footer, where that tells."""
        is_plain = not (
            self._hides_gaps(name) or self._recipe.rule(name).where or name in self._missing
        )
        return self.raw.null_count(name) if is_plain else None

    def _holds(self, where: Where) -> np.ndarray:
        if not where:
            return np.ones(self.raw.rows, bool)
        return matches(where, Batch(self.column, np.arange(self.raw.rows)))

    def _is_named(self, name: str, method: Method) -> bool:
        return method.columns is not None or self._recipe.rule(name).fill is True

    def _in_blank_group(self, name: str, rows: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(rows), bool)
        for blank in self._program.model.blanks_by_column.get(name, []):
            mask |= blank.holds(Batch(self.column, np.arange(self.raw.rows)), rows)
        return mask

    def _without_blank_groups(
        self, name: str, rows: np.ndarray, step: FittedStep, method: Method
    ) -> np.ndarray:
        for blank in self._program.model.blanks_by_column.get(name, []):
            mask = blank.holds(Batch(self.column, np.arange(self.raw.rows)), rows)
            self._refuse(name, rows[mask], blank.reason, step, method)
            rows = rows[~mask]
        return rows

    def _bound(self, bound: Bound, rows: np.ndarray) -> pa.Array:
        return self.column(bound).take(rows) if isinstance(bound, str) else bound

    def _raw_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._alive is None else self._alive[rows]
