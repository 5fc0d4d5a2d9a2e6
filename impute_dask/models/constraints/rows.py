"""Makes one step's fills agree with the rest of their rows: lookups, then relations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.models.constraints.domain import NumberLine
from impute_dask.models.constraints.relations import Lookup, Relation
from impute_dask.models.constraints.solver import solve
from impute_dask.table.arrays import codes, decoded, is_present, is_true, patch, value_type
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, Unfilled
from impute_dask.threads import blocks

DERIVE = "derive"
_CANDIDATES_AT_ONCE = 2_000_000


class Proposal:
    """A batch with a step's fills in place, each of which can still be changed or withdrawn."""

    def __init__(
        self, batch: Batch, fills: list[Fill], written: Callable[[Fill], pa.Array]
    ) -> None:
        """`written` gives a fill's values as its own column's constraints leave them."""
        self.batch, self._written = batch, written
        self.fills: dict[str, list[Fill]] = {}
        for fill in (fill for fill in fills if len(fill.rows)):
            self.fills.setdefault(fill.column, []).append(fill)
        self._cells: dict[str, pa.Array] = {}
        self._reasons: dict[str, dict[tuple[str, bool], np.ndarray]] = {}
        self._unfilled: list[Unfilled] = []

    def cells(self, name: str) -> pa.Array:
        if name not in self._cells:
            self._cells[name] = decoded(self.batch[name])
            for fill in self.fills.get(name, ()):
                self._cells[name] = patch(self._cells[name], fill.rows, self._written(fill))
        return self._cells[name]

    def is_filled(self, name: str) -> np.ndarray:
        return is_present(self.cells(name)) & ~is_present(self.batch[name])

    def change(
        self, name: str, rows: np.ndarray, values: pa.Array, reason: str, is_certain: bool = False
    ) -> None:
        """`is_certain` if the values follow from observed cells alone."""
        before = self.cells(name).take(rows)
        differs = is_true(pc.not_equal(before, values := values.cast(before.type, safe=False)))
        if len(rows := rows[differs]):
            self._cells[name] = patch(self._cells[name], rows, values.filter(differs))
            reasons = self._reasons.setdefault(name, {})
            for mask in reasons.values():
                mask[rows] = False
            reasons.setdefault((reason, is_certain), np.zeros(len(self.batch), bool))[rows] = True

    def withdraw(self, name: str, rows: np.ndarray, reason: str) -> None:
        if len(rows := rows[self.is_filled(name)[rows]]):
            nulls = pa.nulls(len(rows), self._cells[name].type)
            self._cells[name] = patch(self._cells[name], rows, nulls)
            self._unfilled.append(Unfilled(name, rows, reason))

    def edits(self) -> Edits:
        fills = [
            part for fills in self.fills.values() for fill in fills for part in self._final(fill)
        ]
        return Edits(fills, self._unfilled)

    def _final(self, fill: Fill) -> Iterator[Fill]:
        if (cells := self._cells.get(fill.column)) is None:
            yield fill
            return
        is_unchanged = is_present(cells)[fill.rows]
        for (reason, is_certain), mask in self._reasons.get(fill.column, {}).items():
            part = fill.subset(is_changed := mask[fill.rows] & is_present(cells)[fill.rows])
            is_unchanged &= ~is_changed
            uncertainty = part.uncertainty
            if is_certain and uncertainty is not None:
                is_class = isinstance(fill.values, pa.Array) and not types.is_floating(cells.type)
                is_class &= not types.is_integer(cells.type) or uncertainty.max(initial=0) <= 1
                uncertainty = np.full(len(part.rows), float(is_class))
            values = cells.take(part.rows)
            yield Fill(fill.column, part.rows, values, fill.method, reason, None, uncertainty)
        yield fill.subset(is_unchanged)


def enforce_lookup(lookup: Lookup, proposal: Proposal) -> None:
    """A filled key takes a value that agrees with its row, and a key decides what depends on it."""
    reason, is_guess = f"set by {lookup.text}", proposal.is_filled(lookup.key)
    if len(rows := np.flatnonzero(is_guess & lookup_violations(lookup, proposal))):
        for block in blocks(len(rows), max(_CANDIDATES_AT_ONCE // len(lookup.keys), 1)):
            best = _best_keys(lookup, proposal, rows[block])
            keys = lookup.keys.take(best[best >= 0])
            proposal.change(lookup.key, rows[block][best >= 0], keys, reason)
    at = _codes(proposal.cells(lookup.key), lookup.keys)
    for name in lookup.values.keys() & proposal.fills.keys():
        is_known = np.append(is_present(lookup.values[name]), False)[at] & proposal.is_filled(name)
        for is_certain in (True, False):
            rows = np.flatnonzero(is_known & (is_guess != is_certain))
            proposal.change(name, rows, lookup.values[name].take(at[rows]), reason, is_certain)


def lookup_violations(lookup: Lookup, proposal: Proposal) -> np.ndarray:
    """A mask of the rows whose filled key contradicts another cell."""
    is_broken = np.zeros(len(proposal.batch), bool)
    if len(rows := np.flatnonzero(proposal.is_filled(lookup.key))):
        at = _codes(proposal.cells(lookup.key).take(rows), lookup.keys)
        for name, values in lookup.values.items():
            cells, expected = (
                proposal.cells(name).take(rows),
                values.take(pa.array(at, mask=at < 0)),
            )
            is_broken[rows] |= is_true(pc.not_equal(cells, expected.cast(cells.type, safe=False)))
    return is_broken


def _best_keys(lookup: Lookup, proposal: Proposal, rows: np.ndarray) -> np.ndarray:
    """The key that agrees with all observed cells and with most fills, or -1. Of several, the
    nearest to the proposed number, or the commonest."""
    agreements = np.zeros((len(rows), len(lookup.keys)))
    for name, values in lookup.values.items():
        levels = values.drop_null().unique()
        cells, known = _codes(proposal.cells(name).take(rows), levels), codes(values, levels)
        is_observed = is_present(proposal.batch[name])[rows, None]
        agreements += (cells[:, None] == known) & (known >= 0)
        agreements[is_observed & (cells[:, None] != known) & (known >= 0)] = -np.inf
    if types.is_integer(lookup.keys.type) or types.is_floating(lookup.keys.type):
        proposed = proposal.cells(lookup.key).take(rows).to_numpy().astype(float)
        distances = np.abs(proposed[:, None] - lookup.keys.to_numpy())
        agreements -= distances / (2 * distances.max(axis=1, keepdims=True) + 1e-300)
    return np.where(agreements.max(axis=1) > -np.inf, agreements.argmax(axis=1), -1)


def _codes(cells: pa.Array, levels: pa.Array) -> np.ndarray:
    """The data may have another width now than at fit."""
    return codes(cells, levels.cast(value_type(cells.type), safe=False))


def enforce_relations(
    relations: Sequence[Relation], lines: Mapping[str, NumberLine], proposal: Proposal
) -> None:
    """For relations that share columns. Only rows that need it go to the solver."""
    is_filled = {name: proposal.is_filled(name) for name in lines}
    rows = np.flatnonzero(np.any(list(is_filled.values()), axis=0))
    values = {name: line.numbers(proposal.cells(name).take(rows)) for name, line in lines.items()}
    domains = {name: line.domain for name, line in lines.items()}
    needs = np.array(
        [
            np.any([is_filled[name][rows] for name in relation.columns], axis=0)
            & (
                np.all([~np.isnan(values[name]) for name in relation.columns], axis=0)
                if relation.is_equation and not relation.is_one_hot
                else relation.violations(values, domains)
            )
            for relation in relations
        ]
    )
    is_needed = needs.any(axis=0)
    if not is_needed.any():
        return
    rows, first_cause, errors = rows[is_needed], needs[:, is_needed].argmax(axis=0), {}
    for name, line in lines.items():
        estimates, errors[name] = (part[rows] for part in _estimates(proposal, name, line))
        errors[name][~is_filled[name][rows]] = np.nan
        values[name] = np.where(np.isnan(estimates), values[name][is_needed], estimates)
        if any(fill.is_draw for fill in proposal.fills.get(name, ())):
            domains[name] = line.domain.widened()
    solution = solve(relations, domains, values, errors)
    for name in lines.keys() & proposal.fills.keys():
        causes = np.where(solution.causes[name] < 0, first_cause, solution.causes[name])
        kinds = np.where(is_filled[name][rows], 2 * causes + solution.is_certain[name], -1)
        for kind in np.unique(kinds[kinds >= 0]).tolist():
            cells = lines[name].cells(solution.values[name][kinds == kind])
            reason = f"set by {relations[kind // 2].text}"
            proposal.change(name, rows[kinds == kind], cells, reason, bool(kind % 2))
    for relation, is_broken in zip(relations, solution.broken, strict=True):
        for name in relation.columns if is_broken.any() else ():
            proposal.withdraw(name, rows[is_broken], f"no value satisfies {relation.text}")


def _estimates(proposal: Proposal, name: str, line: NumberLine) -> np.ndarray:
    """A column's fills before rounding, where they differ from it, and their standard errors."""
    estimates, errors = both = np.full((2, len(proposal.batch)), np.nan)
    for fill in proposal.fills.get(name, ()):
        errors[fill.rows] = line.domain.spread / 4
        if line.is_boolean:  # the probability of true; the column's mean breaks ties
            chance = 0.75 if fill.uncertainty is None else fill.uncertainty
            estimates[fill.rows] = np.where(is_true(fill.values), chance, 1 - chance)
            estimates[fill.rows] += 1e-3 * (line.mean - 0.5)
        elif isinstance(fill.values, np.ndarray):
            estimates[fill.rows] = np.where(np.isfinite(fill.values), fill.values, np.nan)
            if fill.uncertainty is not None:
                errors[fill.rows] = np.fmax(fill.uncertainty, 1e-6 * line.domain.spread)
        elif line.domain.has_codes and line.domain.spread == 1:
            estimates[fill.rows] = line.numbers(fill.values) + 1e-3 * (line.mean - 0.5)
    return both


def placeholders(relations: Sequence[Relation], proposal: Proposal) -> Iterator[Fill]:
    """A fill for each gap of a derived column that the method has left, and whose inputs have
    values. The solver gives it its value."""
    has_value: dict[str, np.ndarray] = {}
    for relation in [r for r in relations if r.derives in proposal.batch.gaps] * len(relations[:3]):
        for name in relation.columns:
            has_value.setdefault(name, is_present(proposal.cells(name)))
        name = str(relation.derives)
        is_ready = np.all([has_value[n] != (n == name) for n in relation.columns], axis=0)
        rows = proposal.batch.gaps[name]
        has_value[name][rows := rows[is_ready[rows]]] = True
        yield replace(Fill(name, rows, np.ones(len(rows)), DERIVE), is_draw=True)
