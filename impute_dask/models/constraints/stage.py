"""The constraints stage. Every method's fills pass through it, and leave as possible values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.models.constraints.discovery import FoundConstraints
from impute_dask.models.constraints.domain import Domain
from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import is_present, set_null, value_type, working_type
from impute_dask.table.batch import Column
from impute_dask.table.literals import parse

_ROUNDING = 1e-9

Bound: TypeAlias = str | pa.Array
"""A column's name, or one fixed value."""


class Constrained(NamedTuple):
    values: pa.Array
    beyond_range: np.ndarray
    beyond_bounds: np.ndarray
    impossible: np.ndarray
    """Masks of the fills that were clipped, and of those for which no value will do."""


class Declared(NamedTuple):
    """What the recipe says of fills."""

    bounds: Mapping[str, tuple[str | None, str | None]]
    rules: Sequence[str]
    equations: Mapping[str, str]
    """For each derived column, the rule that defines it."""


class Constraints:
    def __init__(
        self,
        types: Mapping[str, pa.DataType],
        columns: Mapping[str, Column],
        summaries: Mapping[str, Summary],
        declared: Declared,
        found: FoundConstraints,
    ) -> None:
        """`types` are those of the dataset that is filled; `columns` and `summaries` are from the
        fit. `bounds` has the recipe's `min` and `max`."""
        self._types, self._columns, self._summaries = types, columns, summaries
        bounds = declared.bounds
        self._lower: dict[str, list[Bound]] = {name: [] for name in types}
        self._upper: dict[str, list[Bound]] = {name: [] for name in types}
        sides = (self._lower, self._upper), (self._upper, self._lower)
        for name in (name for name in bounds if name in types):
            for text, (side, opposite) in zip(bounds[name], sides, strict=True):
                if text is not None and text in types:
                    side[name].append(text)
                    opposite[text].append(name)  # `start: {max: end}` bounds `end` too
                elif text is not None:
                    side[name].append(parse(text, types[name]))

    def apply(
        self,
        name: str,
        values: pa.Array | np.ndarray,
        is_draw: bool,
        read: Callable[[str], pa.Array],
    ) -> Constrained:
        """`values` are as in `Fill`, and `read` gives another column's cells in the same rows."""
        lower, upper = (
            [read(bound) if isinstance(bound, str) else bound for bound in _closure(side, name)]
            for side in (self._lower, self._upper)
        )
        beyond_range, beyond_bounds, impossible = np.zeros((3, len(values)), bool)
        if isinstance(values, np.ndarray):
            impossible = ~np.isfinite(values)
            estimates = np.where(impossible, 0, values).astype(np.float64, copy=False)
            values, beyond_range, beyond_bounds = self._project(
                name, estimates, is_draw, lower, upper
            )
        values = _cast(values, self._types[name])
        if lower or upper:
            values, is_clipped, is_empty = _clip(values, self._types[name], lower, upper)
            beyond_bounds, impossible = beyond_bounds | is_clipped, impossible | is_empty
        return Constrained(values, beyond_range, beyond_bounds, impossible)

    def _project(
        self,
        name: str,
        estimates: np.ndarray,
        is_draw: bool,
        lower: list[pa.Array],
        upper: list[pa.Array],
    ) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """Estimates in the column's domain, and which lay beyond its range and its bounds."""
        summary, type_ = self._summaries.get(name), working_type(self._types[name])
        no_fill = np.zeros(len(estimates), bool)
        if summary is None or not summary.observed:
            return numbers.from_floats(estimates, type_), no_fill, no_fill
        fitted = Domain.of(summary, self._columns[name].type)
        # A declared value takes the place of the observed range. Clipping would bias a draw.
        is_open = [
            is_draw or not all(isinstance(bound, str) for bound in side[name])
            for side in (self._lower, self._upper)
        ]
        low, high = np.where(is_open, [-np.inf, np.inf], [fitted.low, fitted.high])
        slack = _ROUNDING * max(abs(fitted.low), abs(fitted.high))
        beyond_range = (estimates < low - slack) | (estimates > high + slack)
        domain = replace(fitted, type=type_, low=low, high=high)
        if domain.levels is not None:
            floor = np.fmax.reduce(np.broadcast_arrays(-np.inf, *map(numbers.floats, lower)))
            ceiling = np.fmin.reduce(np.broadcast_arrays(np.inf, *map(numbers.floats, upper)))
            clipped = np.clip(estimates, low, high)
            beyond_bounds = (clipped < floor) | (clipped > ceiling)
            return domain.project(estimates, floor, ceiling), beyond_range, beyond_bounds
        values = domain.project(estimates)
        if not types.is_floating(type_) and type_ == fitted.type:
            # Beyond 2^53 the range itself was rounded, so it is applied again to raw values.
            ends = summary.extremes(type_)
            values = _clip(values, type_, [ends[:1]][is_open[0] :], [ends[1:]][is_open[1] :])[0]
        return values, beyond_range, no_fill


def _closure(edges: Mapping[str, list[Bound]], start: str) -> list[Bound]:
    """The transitive closure: a column's bounds, their bounds, and so on."""
    names, fixed = [start], list[Bound]()
    for name in names:
        for bound in edges.get(name, []):
            if not isinstance(bound, str):
                fixed.append(bound)
            elif bound not in names:
                names.append(bound)
    return [*names[1:], *fixed]


def _cast(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """A model may have been fitted on another width, scale or unit than the data now has."""
    target = working_type(type_)
    if value_type(values.type) != target:
        try:
            values = values.cast(target)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = numbers.from_floats(numbers.floats(values), target)
    if types.is_float16(value_type(type_)):
        return numbers.from_floats(numbers.floats(values), pa.float16()).cast(target)
    return values


def _clip(
    values: pa.Array, type_: pa.DataType, lower: list[pa.Array], upper: list[pa.Array]
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The values within the bounds, exactly; which moved; and where the bounds leave no value."""
    before = raw = numbers.raw(values)
    floors, is_empty = [_inward(bound, type_, +1) for bound in lower], np.zeros(len(values), bool)
    for bound, applies in floors:
        raw = np.where(applies & (raw < bound), bound, raw)
    for bound, applies in (_inward(bound, type_, -1) for bound in upper):
        raw = np.where(applies & (raw > bound), bound, raw)
    for bound, applies in floors:
        is_empty |= applies & (raw < bound)
    clipped = numbers.from_raw(raw, values.type)
    if values.null_count:  # an added row keeps its parent's gaps
        clipped = set_null(clipped, ~is_present(values))
    return clipped, raw != before, is_empty


def _inward(bound: pa.Array, type_: pa.DataType, sign: int) -> tuple[np.ndarray, np.ndarray]:
    """The bound as the column's raw values, rounded to the allowed side, and where it applies."""
    applies, type_ = is_present(bound), value_type(type_)
    if bound.type == type_:
        return numbers.raw(bound), applies
    exact = np.nan_to_num(numbers.floats(bound))
    rounded = numbers.from_floats(exact, type_)
    raw, is_outside = numbers.raw(rounded), (numbers.floats(rounded) - exact) * sign < 0
    if not is_outside.any():
        return raw, applies
    if types.is_floating(type_):
        stepped = np.nextafter(raw, raw.dtype.type(sign * np.inf))
    else:
        stepped = np.clip(raw.astype(object) + sign, *numbers.raw_range(type_))
    return np.where(is_outside, stepped, raw), applies
