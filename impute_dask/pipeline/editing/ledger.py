"""Keeps a batch's records while its steps run, and in the end accounts for every gap."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from impute_dask.pipeline.editing.cells import Cells
from impute_dask.pipeline.fitted.model import Model
from impute_dask.table.changes import Action, Changes, Records

LEFT_ALONE, GONE = "left_alone", "dropped"
"""The outcomes of gaps that have no audit record of their own."""

TallyKey = tuple[str | None, str, str | None, str | None]


class Ledger:
    def __init__(self, cells: Cells, model: Model) -> None:
        self._cells, self._model = cells, model
        self._edits: list[Records] = []
        self._refusals: dict[str | None, list[Records]] = {}

    def enter(self, records: Records) -> None:
        if not len(records.rows):
            return
        if records.action == Action.UNFILLED:
            self._refusals.setdefault(records.column, []).append(records)
        else:
            self._edits += [records] if records.column is None else self._by_cause(records)

    def entries(self) -> list[Records]:
        """With each step's refusals, also those that a later step made good."""
        return [*self._edits, *(part for own in self._refusals.values() for part in own)]

    def close(self) -> tuple[Changes, Counter[TallyKey]]:
        """The final edits, and a count of what became of every gap."""
        cells, keep, tally = self._cells, self._cells.keep, Counter[TallyKey]()
        dropped, records = set(self._model.dropped_columns), []
        for part in self._edits:
            if part.action == Action.FILLED and (keep is not None or part.column in dropped):
                stays = np.full(len(part.rows), part.column not in dropped)
                stays = stays if keep is None else stays & keep[part.rows]
                tally[part.column, GONE, None, None] += int(np.sum(~stays))
                part = part.subset(stays)
            records.append(part)

        for name in filter(cells.may_have_gaps, cells.raw.types):
            is_tried = name in self._model.filled_columns and name not in dropped
            untried = name, GONE if name in dropped else LEFT_ALONE, None, None
            if not is_tried and keep is None and (count := cells.count_unread(name)) is not None:
                tally[untried] += count
                continue
            left = gaps = cells.gaps(name)
            if keep is not None:
                left = gaps & keep
                tally[name, GONE, None, None] += int(np.count_nonzero(gaps & ~keep))
            if not is_tried:
                tally[untried] += int(np.count_nonzero(left))
            elif left.any():
                records += self._unfilled(name, left.copy())

        records = [part for part in records if len(part.rows)]
        for part in records:
            tally[part.column, part.action, part.method, part.reason] += len(part.rows)
        return Changes(records, keep, cells.added), +tally

    def _unfilled(self, name: str, is_open: np.ndarray) -> Iterator[Records]:
        """The gaps that are left, each with the reason of the last step that tried it."""
        rows, reason = np.flatnonzero(is_open), "outside every step's `where`"
        unreached = Records(Action.UNFILLED, rows, name, reason=reason)
        for refusal in [*reversed(self._refusals.get(name, [])), unreached]:
            yield from self._by_cause(refusal.subset(is_open[refusal.rows]))
            is_open[refusal.rows] = False

    def _by_cause(self, records: Records) -> list[Records]:
        assert records.column is not None
        return [
            replace(records if mask is None else records.subset(mask), was=was)
            for was, mask in self._cells.causes(records.column, records.rows)
            if mask is None or mask.any()
        ]
