"""What ties the cells of one row together. Found and declared relations are the same objects."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.models.constraints.domain import Domain
from impute_dask.table.expressions import Call, Comparison, columns_of, evaluate, parse_comparisons
from impute_dask.table.stored import stored

Values = Mapping[str, np.ndarray]
"""Some rows in natural units, by column. NaN is a gap."""

_SECANT_STEPS = 40
_MIN_STEPS = 200


@stored("relation", "text is_found is_exact is_one_hot derives part")
class Relation:
    """An equation or an inequality between columns."""

    text: str
    """As a recipe's `rules` would have it."""
    is_found: bool = False
    is_exact: bool = True
    """False for an equation that holds only up to the rounding of its columns."""
    is_one_hot: bool = False
    derives: str | None = None
    """The column that is computed from the others."""
    part: int = 0
    """Which comparison of a text such as `low <= price <= high`."""

    @cached_property
    def comparison(self) -> Comparison:
        return parse_comparisons(self.text)[self.part]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(columns_of(self.comparison.difference)))

    @property
    def is_equation(self) -> bool:
        return self.comparison.sign == "=="

    @property
    def is_sum(self) -> bool:
        """Whether a side adds or subtracts."""
        difference = self.comparison.difference
        sides = difference.arguments if isinstance(difference, Call) else ()
        return any(isinstance(s, Call) and s.function in (np.add, np.subtract) for s in sides)

    def at(self, values: Values, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[name][rows] for name in self.columns}

    @np.errstate(all="ignore")
    def residual(self, values: Values) -> np.ndarray:
        return evaluate(self.comparison.difference, values)

    @np.errstate(all="ignore")
    def slope(self, values: Values, name: str, domain: Domain) -> np.ndarray:
        """The residual's derivative in one column, by a forward difference."""
        delta = _small_step(values[name], domain)
        return (
            self.residual({**values, name: values[name] + delta}) - self.residual(values)
        ) / delta

    @np.errstate(all="ignore")
    def solve(self, values: Values, name: str, domain: Domain) -> np.ndarray:
        """The column's values at which both sides are equal, by the secant method from its present
        values. NaN where there is none, or where any would do."""
        before = values[name]
        now, then = before + _small_step(before, domain), self.residual(values)
        is_moving, slope = np.ones(len(now), bool), np.full(len(now), np.nan)
        for _ in range(_SECANT_STEPS):
            residual = self.residual({**values, name: now})
            is_defined = np.isfinite(residual)
            secant = (residual - then) / (now - before)
            slope = np.where(is_defined & np.isfinite(secant) & (secant != 0), secant, slope)
            # A step out of the expression's domain, as under a root, is halved.
            move = np.where(is_defined, -residual / slope, (before - now) / 2) * is_moving
            before, then = np.where(is_defined, now, before), np.where(is_defined, residual, then)
            now = now + move
            if not (is_moving := np.abs(move) > 1e-13 * np.abs(now)).any():
                break
        is_root = np.isfinite(slope) & (np.abs(move) <= 1e-9 * (np.abs(now) + domain.spread))
        return np.where(is_root, now, np.nan)

    @np.errstate(all="ignore")
    def violations(self, values: Values, domains: Mapping[str, Domain]) -> np.ndarray:
        """A mask of the rows that have all its columns, and break it."""
        residual, sign = self.residual(values), self.comparison.sign
        if sign == "<":
            return residual >= 0
        excess = np.abs(residual) if self.is_equation else residual
        is_broken = excess > 0
        suspects, slack = self.at(values, is_broken), 0.0
        for name in self.columns if is_broken.any() else ():
            slope = np.nan_to_num(self.slope(suspects, name, domains[name]))
            slack = slack + np.abs(slope) * self._rounding(suspects[name], domains[name])
        is_broken[is_broken] = excess[is_broken] > slack
        return is_broken

    def _rounding(self, values: np.ndarray, domain: Domain) -> np.ndarray:
        """How far a column's values may lie from those that would keep the relation exactly."""
        # Doubles that are not exact have often been single floats on their way.
        is_single = types.is_floating(domain.type) and not self.is_exact
        error = np.abs(values) * (2e-7 if is_single or types.is_float32(domain.type) else 1e-13)
        if self.is_equation and not domain.step:  # its coefficients are estimates too
            error += 1e-7 * domain.spread
        # Any trend would pass for an equation up to the rounding of a count or a month.
        is_coarse = self.is_found and domain.step * _MIN_STEPS > domain.spread
        return error if self.is_exact or is_coarse else error + domain.step


@stored("lookup", "key keys values")
class Lookup:
    """Functional dependencies on one column, such as zip -> state."""

    key: str
    keys: pa.Array
    """Commonest first."""
    values: dict[str, pa.Array]
    """For each dependent column, its value at each key, or null where that was never observed."""

    @property
    def columns(self) -> list[str]:
        return [self.key, *self.values]

    @property
    def text(self) -> str:
        return f"{self.key} -> {', '.join(self.values)}"


def _small_step(values: np.ndarray, domain: Domain) -> np.ndarray:
    return 1e-6 * (np.abs(values) + domain.spread)
