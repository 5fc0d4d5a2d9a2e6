"""The values that a model's estimate of a number may become.

Makes each fill a value that its column can hold. Every method's fills pass through here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import is_present, set_null, value_type, working_type
from impute_dask.table.stored import stored

_MIN_TO_SNAP = 100


@stored("domain", "type low high levels")
class Domain:
    type: pa.DataType
    low: float
    high: float
    """The observed range, in natural units."""
    levels: pa.Array | None
    """The values of an integer column that has few, such as codes or clock times."""

    @classmethod
    def of(cls, summary: Summary, type_: pa.DataType) -> "Domain":
        """Of a column that has any value."""
        snaps = types.is_integer(value_type(type_)) and summary.observed >= _MIN_TO_SNAP
        levels = summary.levels.values if snaps and summary.levels is not None else None
        low, high = numbers.floats(summary.extremes(type_)).tolist()
        return cls(working_type(type_), low, high, levels)

    def held(self, estimates: np.ndarray) -> np.ndarray:
        """As they are written where no bound is declared. NaN stays."""
        estimates = np.clip(estimates, self.low, self.high)
        if self.levels is None:
            return self.rounded(estimates)
        return np.where(np.isnan(estimates), np.nan, numbers.floats(self.snapped(estimates)))

    def rounded(self, estimates: np.ndarray) -> np.ndarray:
        """The nearest that the type can hold. NaN stays."""
        found = numbers.floats(numbers.from_floats(np.nan_to_num(estimates), self.type))
        return np.where(np.isnan(estimates), np.nan, found)

    def snapped(
        self,
        estimates: np.ndarray,
        least: np.ndarray | float = -np.inf,
        most: np.ndarray | float = np.inf,
    ) -> pa.Array:
        """The nearest level between the bounds, if there is one; of two as near, an even one."""
        assert self.levels is not None
        levels = numbers.floats(self.levels)
        above = np.minimum(np.searchsorted(levels, estimates), len(levels) - 1)
        below = np.maximum(above - 1, 0)
        down, up = estimates - levels[below], levels[above] - estimates
        nearest = np.where((down < up) | ((down == up) & (levels % 2 == 0)[below]), below, above)
        first, last = np.searchsorted(levels, least), np.searchsorted(levels, most, "right") - 1
        return self.levels.take(np.clip(np.clip(nearest, first, last), 0, len(levels) - 1))


_ROUNDING = 1e-9


@dataclass(frozen=True)
class Limits:
    type: pa.DataType
    """The column's type in the dataset that is being filled."""
    summary: Summary | None
    fitted_type: pa.DataType
    lower: Sequence[pa.Array]
    upper: Sequence[pa.Array]
    """Declared bounds, each one value or one for every fill. Null is no bound."""
    is_fixed: tuple[bool, bool]
    """On which sides a declared value takes the place of the observed range."""


class Conformed(NamedTuple):
    values: pa.Array
    beyond_range: np.ndarray
    beyond_bounds: np.ndarray
    impossible: np.ndarray
    """Masks of the fills that were clipped, and of those for which no value will do."""


def conform(values: pa.Array | np.ndarray, limits: Limits) -> Conformed:
    beyond_range, beyond_bounds, impossible = np.zeros((3, len(values)), bool)
    if isinstance(values, np.ndarray):
        values = values.astype(np.float64, copy=False)
        impossible = ~np.isfinite(values)
        estimates = np.where(impossible, 0, values) if impossible.any() else values
        values, beyond_range, beyond_bounds = _from_estimates(estimates, limits)
    values = _cast(values, limits.type)
    if not (limits.lower or limits.upper):
        return Conformed(values, beyond_range, beyond_bounds, impossible)

    before = ticks = numbers.raw(values)
    lower = [_inward(bound, limits.type, +1) for bound in limits.lower]
    for bound, applies in lower:
        ticks = np.where(applies & (ticks < bound), bound, ticks)
    for bound, applies in (_inward(bound, limits.type, -1) for bound in limits.upper):
        ticks = np.where(applies & (ticks > bound), bound, ticks)
    for bound, applies in lower:
        impossible |= applies & (ticks < bound)
    beyond_bounds |= ticks != before
    bounded = numbers.from_raw(ticks, values.type)
    if values.null_count:  # an added row keeps its parent's gaps
        bounded = set_null(bounded, ~is_present(values))
    return Conformed(bounded, beyond_range, beyond_bounds, impossible)


def _from_estimates(
    estimates: np.ndarray, limits: Limits
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Keep a model's estimates within the observed range, and round them."""
    summary, type_ = limits.summary, working_type(limits.type)
    beyond_range = beyond_bounds = np.zeros(len(estimates), bool)
    if summary is None or not summary.observed:
        return numbers.from_floats(estimates, type_), beyond_range, beyond_bounds.copy()

    domain = Domain.of(summary, limits.fitted_type)
    low, high = domain.low, domain.high
    slack = _ROUNDING * max(abs(low), abs(high))
    low, high = -np.inf if limits.is_fixed[0] else low, np.inf if limits.is_fixed[1] else high
    beyond_range = (estimates < low - slack) | (estimates > high + slack)
    estimates = np.clip(estimates, low, high)

    if domain.levels is not None:
        least = np.fmax.reduce(np.broadcast_arrays(-np.inf, *map(numbers.floats, limits.lower)))
        most = np.fmin.reduce(np.broadcast_arrays(np.inf, *map(numbers.floats, limits.upper)))
        beyond_bounds = (estimates < least) | (estimates > most)
        return domain.snapped(estimates, least, most), beyond_range, beyond_bounds

    values = numbers.from_floats(estimates, type_)
    if not types.is_floating(type_) and type_ == domain.type:
        # Beyond 2^53 the range itself was rounded, so it is applied again in ticks.
        ends, ticks = numbers.raw(summary.extremes(type_)), numbers.raw(values)
        ticks = ticks if limits.is_fixed[0] else np.maximum(ticks, ends[:1])
        values = numbers.from_raw(
            ticks if limits.is_fixed[1] else np.minimum(ticks, ends[1:]), type_
        )
    return values, beyond_range, beyond_bounds.copy()


def _cast(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """A model may have been fitted on another width, scale or unit than the data now has."""
    wanted = working_type(type_)
    if value_type(values.type) != wanted:
        try:
            values = values.cast(wanted)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = numbers.from_floats(numbers.floats(values), wanted)
    if types.is_float16(value_type(type_)):
        return numbers.from_floats(numbers.floats(values), pa.float16()).cast(wanted)
    return values


def _inward(bound: pa.Array, type_: pa.DataType, sign: int) -> tuple[np.ndarray, np.ndarray]:
    """The bound in the column's ticks, rounded to the allowed side, and where it applies."""
    applies, exact = is_present(bound), value_type(type_)
    if bound.type == exact:
        return numbers.raw(bound), applies
    wanted = np.nan_to_num(numbers.floats(bound))
    rounded = numbers.from_floats(wanted, exact)
    ticks, is_outside = numbers.raw(rounded), (numbers.floats(rounded) - wanted) * sign < 0
    if types.is_floating(exact):
        return np.where(
            is_outside, np.nextafter(ticks, ticks.dtype.type(sign * np.inf)), ticks
        ), applies
    low, high = numbers.raw_range(exact)
    stepped = np.clip(ticks.astype(object) + sign, low, high) if is_outside.any() else ticks
    return np.where(is_outside, stepped, ticks), applies
