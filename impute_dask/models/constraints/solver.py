"""Moves the fills of some rows as little as it can, until they satisfy a set of relations.

1. Constraint propagation: the only gap of an equation follows from it.
2. Data reconciliation: the other fills move onto the equations by weighted least squares, each in
   proportion to its variance. For normal draws this gives the conditional distribution.
3. One column after another takes the nearest value of its domain that leaves the rest a solution,
   and whatever then follows is derived. Coarse columns go first, and fine ones take up the rest.
4. Rows that still break a relation start again: from nearby estimates, and with wider ranges.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from impute_dask.models.constraints.domain import Domain
from impute_dask.models.constraints.relations import Relation, Values
from impute_dask.table.hashing import seed_of
from impute_dask.threads import blocks

_CELLS_AT_ONCE = 200_000
_RECONCILIATIONS = 3
_RESTARTS = 24


class Solution(NamedTuple):
    values: dict[str, np.ndarray]
    causes: dict[str, np.ndarray]
    """For each cell, the position of the relation that last moved it, or -1."""
    is_certain: dict[str, np.ndarray]
    """Whether a cell follows from observed cells alone."""
    broken: np.ndarray
    """A mask of relations x rows."""


def solve(
    relations: Sequence[Relation],
    domains: Mapping[str, Domain],
    values: Values,
    errors: Values,
) -> Solution:
    """`values` has observed cells and estimates. `errors` has the standard error of each
    estimate, and NaN elsewhere."""
    best = _Solver(relations, domains, values, errors).run()
    wider = {name: domain.widened() for name, domain in domains.items()}
    for restart in range(_RESTARTS):
        if not len(rows := np.flatnonzero(best.broken.any(axis=0))):
            break
        subset, shifted = {name: cells[rows] for name, cells in errors.items()}, {}
        for name, error in subset.items():
            steps = (restart + 1) // 2 * (-1) ** (restart + seed_of(name, (restart + 1) // 2) % 2)
            shift = steps * np.maximum(error / 4, domains[name].step)
            shifted[name] = values[name][rows] + np.nan_to_num(shift)
        again = _Solver(relations, wider if restart % 2 == 0 else domains, shifted, subset).run()
        is_solved = ~again.broken.any(axis=0)
        # The relation that made a row start again is the cause of all its moves.
        cause, rows = best.broken[:, rows[is_solved]].argmax(axis=0), rows[is_solved]
        for name in values:
            best.values[name][rows], best.causes[name][rows] = again.values[name][is_solved], cause
        best.broken[:, rows] = False
    return best


def bounds(
    relation: Relation, values: Values, name: str, domain: Domain
) -> tuple[np.ndarray, np.ndarray]:
    """What an inequality allows one column, given the others."""
    limit, slope = relation.solve(values, name, domain), relation.slope(values, name, domain)
    margin = 0.0 if domain.step else 4e-16 * np.abs(limit)
    is_outside = relation.residual({**values, name: limit}) > 0
    if relation.comparison.sign == "<":
        margin, is_outside = (
            domain.step / 4 or 1e-6 * np.abs(limit) + 1e-30,
            np.ones(len(limit), bool),
        )
    limit = limit - np.sign(slope) * margin * is_outside
    has_limit = np.isfinite(limit)
    lower = np.where(has_limit & (slope < 0), limit, -np.inf)
    return lower, np.where(has_limit & (slope > 0), limit, np.inf)


class _Solver:
    def __init__(
        self,
        relations: Sequence[Relation],
        domains: Mapping[str, Domain],
        values: Values,
        errors: Values,
    ) -> None:
        self.relations, self.domains, self.errors = relations, domains, errors
        self.values = {name: cells.copy() for name, cells in values.items()}
        self.is_free = {name: ~np.isnan(cells) for name, cells in errors.items()}
        self.causes = {name: np.full(len(cells), -1) for name, cells in values.items()}
        # A relation binds in the rows in which each of its cells has a value or will get one.
        has_value = {name: ~np.isnan(cells) for name, cells in values.items()}
        self.binds = [np.all([has_value[n] for n in r.columns], axis=0) for r in relations]
        self.equations = [i for i, relation in enumerate(relations) if relation.is_equation]

    def run(self) -> Solution:
        is_checked = [self._gaps(i) > 0 for i in range(len(self.relations))]
        self._propagate()
        if sum(map(self._derive_zero, self.equations)):
            self._propagate()
        is_certain = {name: ~is_free for name, is_free in self.is_free.items()}
        for i, relation in enumerate(self.relations):
            if relation.is_found and not relation.is_equation:
                # A value that follows from observed cells is the true one, and refutes the rule.
                is_checked[i] &= self._gaps(i) > 0
            if relation.is_one_hot:
                self._choose_one(i)
        for _ in range(_RECONCILIATIONS):
            self._reconcile()
        derived = {relation.derives for relation in self.relations}
        for name in sorted(self.values, key=lambda n: (n in derived, -self._coarseness(n), n)):
            if len(rows := np.flatnonzero(self.is_free[name])):
                self._fix(name, rows)
                self._propagate()
        broken = np.zeros((len(self.relations), len(self.binds[0])), bool)
        for i, relation in enumerate(self.relations):
            rows = np.flatnonzero(is_checked[i])
            values = relation.at(self.values, rows)
            broken[i, rows] = relation.violations(values, self.domains)
            broken[i, rows] |= bool(relation.derives) & np.isnan(relation.residual(values))
        return Solution(self.values, self.causes, is_certain, broken)

    def _gaps(self, i: int) -> np.ndarray:
        """How many of a relation's cells are still free, in the rows in which it binds."""
        return (
            sum(self.is_free[name].astype(int) for name in self.relations[i].columns)
            * self.binds[i]
        )

    def _is_shared(self, i: int) -> np.ndarray:
        """Where several gaps share an equation. A derived column would take it on alone."""
        derives = self.relations[i].derives
        return (self._gaps(i) > 1) & (~self.is_free[derives] if derives else True)

    def _coarseness(self, name: str) -> float:
        return self.domains[name].step / self.domains[name].spread

    def _set(
        self, name: str, rows: np.ndarray, values: np.ndarray, cause: np.ndarray | int
    ) -> None:
        self.values[name][rows], self.causes[name][rows] = values, cause

    def _propagate(self) -> None:
        has_derived = True
        while has_derived:
            has_derived = False
            for i in self.equations:
                relation, is_alone = self.relations[i], self._gaps(i) == 1
                for name in relation.columns if is_alone.any() else ():
                    if not len(rows := np.flatnonzero(is_alone & self.is_free[name])):
                        continue
                    domain = self.domains[name]
                    roots = relation.solve(relation.at(self.values, rows), name, domain)
                    rows, roots = rows[np.isfinite(roots)], roots[np.isfinite(roots)]
                    # Rounding in the other cells must not make a count or an amount negative.
                    floor = 0 if domain.low >= 0 and not relation.is_exact else -np.inf
                    self._set(name, rows, domain.lattice().held(roots, floor), i)
                    self.is_free[name][rows], has_derived = False, has_derived or bool(len(rows))

    def _derive_zero(self, i: int) -> bool:
        """In a product that must be zero, set the only gap that can be. Tells if there was one."""
        relation = self.relations[i]
        names = [n for n in relation.columns if self.domains[n].low <= 0 <= self.domains[n].high]
        if relation.is_sum or not names or not len(rows := np.flatnonzero(self._gaps(i) > 1)):
            return False
        others = {
            name: np.where(self.is_free[name][rows], np.pi, cells)  # any value but zero
            for name, cells in relation.at(self.values, rows).items()
        }
        zero = np.zeros(len(rows))
        solves = np.array(
            [self.is_free[n][rows] & (relation.residual(others | {n: zero}) == 0) for n in names]
        )
        solves &= (solves.sum(axis=0) == 1) & (relation.residual(others) != 0)
        for name, mask in zip(names, solves, strict=True):
            self._set(name, rows[mask], zero[mask], i)
            self.is_free[name][rows[mask]] = False
        return bool(solves.any())

    def _choose_one(self, i: int) -> None:
        """Set the likeliest of a one-hot group, unless another is set or none need be."""
        relation, rows = self.relations[i], np.flatnonzero(self._gaps(i))
        scores = np.array([self.values[name][rows] for name in relation.columns])
        is_free = np.array([self.is_free[name][rows] for name in relation.columns])
        is_taken = np.any(~is_free & (scores == 1), axis=0)
        scores = np.where(is_free, scores, 0)
        is_set = relation.is_equation | (scores.max(axis=0) > 1 - scores.sum(axis=0))
        winner = np.where(is_set & ~is_taken, np.where(is_free, scores, -np.inf).argmax(axis=0), -1)
        for j, name in enumerate(relation.columns):
            self._set(name, rows[is_free[j]], winner[is_free[j]] == j, i)
            self.is_free[name][rows] = False

    @np.errstate(all="ignore")
    def _reconcile(self) -> None:
        """One Gauss-Newton step towards all equations at once."""
        shared = {i: mask for i in self.equations if (mask := self._is_shared(i)).any()}
        if not shared:
            return
        rows = np.flatnonzero(np.any(list(shared.values()), axis=0))
        names = list(dict.fromkeys(name for i in shared for name in self.relations[i].columns))
        errors = np.array([np.where(self.is_free[n], self.errors[n], 0)[rows] for n in names]).T
        for block in blocks(len(rows), max(_CELLS_AT_ONCE // (len(shared) * len(names)), 1)):
            at = rows[block]
            # For each row and equation: the slopes in standard errors, and last the residual.
            system = np.zeros((len(at), len(shared), len(names) + 1))
            for k, (i, mask) in enumerate(shared.items()):
                relation, values = self.relations[i], self.relations[i].at(self.values, at)
                for name in relation.columns:
                    system[:, k, names.index(name)] = relation.slope(
                        values, name, self.domains[name]
                    )
                system[:, k, -1] = relation.residual(values)
                system[~mask[at], k] = 0
            system[:, :, :-1] *= errors[block, None]
            system /= np.linalg.norm(system[:, :, :-1], axis=2, keepdims=True)
            system[~np.isfinite(system).all(axis=2)] = 0
            slopes, residuals = system[:, :, :-1], system[:, :, -1:]
            gram = slopes @ slopes.mT + 1e-12 * np.eye(len(shared))
            moves = (slopes.mT @ np.linalg.solve(gram, residuals))[:, :, 0] * errors[block]
            causes = np.array(list(shared))[np.abs(slopes).argmax(axis=1)]
            for name, move, cause in zip(names, moves.T, causes.T, strict=True):
                domain, moved = self.domains[name], at[move != 0]
                new = np.clip(self.values[name][moved] - move[move != 0], domain.low, domain.high)
                self._set(name, moved, new, cause[move != 0])

    def _fix(self, name: str, rows: np.ndarray) -> None:
        """Inequalities bind more than the other gaps' ranges, and those more than its own range."""
        domain = self.domains[name]
        estimates = np.clip(self.values[name][rows], domain.low, domain.high)
        lower, upper = np.full(len(rows), -np.inf), np.full(len(rows), np.inf)
        involved = [i for i, relation in enumerate(self.relations) if name in relation.columns]
        for i in sorted(involved, key=lambda i: i not in self.equations):
            relation = self.relations[i]
            applies = self._is_shared(i) if relation.is_equation else self._gaps(i) == 1
            at = np.flatnonzero(applies[rows])
            if not len(at):
                continue
            values = relation.at(self.values, rows[at]) | {name: estimates[at]}
            if relation.is_equation:
                low, high = self._room(relation, values, name, rows[at])
            else:
                low, high = bounds(relation, values, name, domain)
                lower[at], upper[at] = np.maximum(lower[at], low), np.minimum(upper[at], high)
            # Rounding too may cross a bound, so the nearest value of the domain is tested.
            nearest = domain.held(estimates[at])
            self.causes[name][rows[at[(nearest < low) | (nearest > high)]]] = i
            estimates[at] = np.clip(estimates[at], low, high)
        self.values[name][rows] = domain.held(estimates, lower, upper)
        self.is_free[name][rows] = False

    def _room(
        self, relation: Relation, values: Values, name: str, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The interval in which a cell leaves the equation's other gaps within their ranges."""
        corners: list[dict[str, np.ndarray]] = [dict(values), dict(values)]
        for other in (other for other in relation.columns if other != name):
            domain, is_free = self.domains[other], self.is_free[other][rows]
            rises = relation.slope(values, other, domain) > 0
            for corner, is_high in zip(corners, (rises, ~rises), strict=True):
                end = np.where(is_high, domain.high, domain.low)
                corner[other] = np.where(is_free, end, values[other])
        low, high = np.sort([relation.solve(c, name, self.domains[name]) for c in corners], axis=0)
        is_known = np.isfinite(low) & np.isfinite(high)
        return np.where(is_known, low, -np.inf), np.where(is_known, high, np.inf)
