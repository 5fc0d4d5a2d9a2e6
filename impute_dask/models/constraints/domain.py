"""The values that one column can take: its type, its grid or codes, and its observed range."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, decoded, value_type, working_type
from impute_dask.table.batch import Column
from impute_dask.table.stored import stored

# These are rules of thumb.
_MIN_CELLS_FOR_LEVELS = 100
"""In fewer, many possible values of an integer have not been seen yet."""
_MIN_CELLS_FOR_GRID = 12
_MAX_DECIMALS = 4
_MAX_CODES = 12
_MAX_UNSEEN_SHARE = 0.02
"""The Good-Turing estimate of the chance that the next value is a new one."""
_MIN_VALUES_FOR_MULTIPLES = 8
"""So many distinct whole numbers are all even, or all odd, once in 128 times."""

_MONEY = re.compile(
    r"(?i)price|amount|cost|revenue|salary|wage|income|balance|payment|paid|profit|spend|sales|"
    r"charge|premium|(?<![a-z])(fee|fare|tax|tip|net|gross|total|amt|usd|eur|gbp|cent)s?(?![a-z])"
)


@stored("grid", "step origin decimals has_levels has_codes is_measurement")
class ValueGrid:
    """What a column's values show that its type does not: floats may be counts, codes or cents."""

    step: float
    """The values are `origin` plus multiples of this. 0 if they are not."""
    origin: float
    decimals: int
    has_levels: bool
    """Whether the column's distinct values are known, and new ones are unlikely."""
    has_codes: bool
    """Whether they are so few that even a draw must be one of them."""
    is_measurement: bool
    """Whether the step is only the precision of an instrument, so that averages stay exact."""

    @classmethod
    def find(cls, name: str, summary: Summary, sample: pa.Array) -> "ValueGrid | None":
        """`sample` has some of the cells of a column of integers or floats."""
        values = numbers.floats(sample)[numbers.is_finite(sample)]
        counts = np.zeros(0) if summary.levels is None else summary.levels.counts
        is_saturated = np.sum(counts == 1) <= _MAX_UNSEEN_SHARE * summary.observed
        has_levels = is_saturated and 0 < 5 * len(counts) <= summary.observed
        if len(values) < _MIN_CELLS_FOR_GRID and not (has_levels and len(counts) > 1):
            return None
        step, origin, decimals = _lattice(values, sample.type)
        has_codes = bool(has_levels and len(counts) <= _MAX_CODES)
        is_money = decimals <= 2 and _MONEY.search(name)
        is_measurement = not step or (decimals > 0 and not is_money)
        grid = cls(step, origin, decimals, bool(has_levels), has_codes, is_measurement)
        return grid if step or has_levels else None


@stored("domain", "type low high levels grid")
class Domain:
    type: pa.DataType
    low: float
    high: float
    """The observed range, in natural units."""
    levels: pa.Array | None
    """The values of a column that has few, such as codes."""
    grid: ValueGrid | None = None

    @classmethod
    def of(cls, summary: Summary, type_: pa.DataType, grid: ValueGrid | None = None) -> "Domain":
        """Of a column that has any value."""
        snaps = types.is_integer(value_type(type_)) and summary.observed >= _MIN_CELLS_FOR_LEVELS
        snaps = snaps or (grid is not None and grid.has_levels)
        levels = summary.levels.values if snaps and summary.levels is not None else None
        low, high = numbers.floats(summary.extremes(type_)).tolist()
        return cls(working_type(type_), low, high, levels, grid)

    @property
    def step(self) -> float:
        """The distance between neighbouring values, or 0 for a continuous column."""
        if self.grid and self.grid.step:
            return self.grid.step
        return 0.0 if types.is_floating(self.type) else float(numbers.raw_unit(self.type))

    @property
    def spread(self) -> float:
        return float(np.nan_to_num(self.high - self.low, posinf=0)) or 1.0

    @property
    def has_codes(self) -> bool:
        return self.grid is not None and self.grid.has_codes

    def widened(self, times: float = 1, keeps_sign: bool = True) -> "Domain":
        """For draws, which the observed range must not clamp."""
        low, high = self.low - times * self.spread, self.high + times * self.spread
        return replace(self, low=max(low, 0) if keeps_sign and self.low >= 0 else low, high=high)

    def wrapped(self, period: float, values: np.ndarray) -> pa.Array:
        """Periodic values in the column's own turn: from 0, up to the period, or about 0."""
        start = -period / 2 if self.low < 0 else period * (self.low // period)
        grid = None if self.grid is None or self.grid.is_measurement else self.grid
        domain = replace(self, grid=grid).lattice()
        values = domain.held((values - start) % period + start)
        is_up_to = self.low > start and self.high >= start + period
        end, other = (start, start + period) if is_up_to else (start + period, start)
        return domain.project(np.where(np.abs(values - end) < 1e-9 * period, other, values))

    def for_averages(self) -> "Domain | None":
        """What a mean, a median or an interpolation must keep to, if anything."""
        if self.grid is None or self.grid.is_measurement:
            return None
        if self.has_codes:
            return self
        return self.lattice() if types.is_floating(self.type) else None

    def lattice(self) -> "Domain":
        """Any value of the type and the grid, observed or not."""
        return replace(self, low=-np.inf, high=np.inf, levels=None)

    def project(
        self,
        estimates: np.ndarray,
        lower: np.ndarray | float = -np.inf,
        upper: np.ndarray | float = np.inf,
    ) -> pa.Array:
        """The nearest value of the domain, between `lower` and `upper` if there is one."""
        estimates = np.clip(np.clip(estimates, self.low, self.high), lower, upper)
        if self.levels is None:
            return numbers.from_floats(self._on_lattice(estimates, lower, upper), self.type)
        levels = numbers.floats(self.levels)
        above = np.minimum(np.searchsorted(levels, estimates), len(levels) - 1)
        below = np.maximum(above - 1, 0)
        down, up = estimates - levels[below], levels[above] - estimates
        nearest = np.where((down < up) | ((down == up) & (levels % 2 == 0)[below]), below, above)
        first, last = np.searchsorted(levels, lower), np.searchsorted(levels, upper, "right") - 1
        snapped = self.levels.take(np.clip(np.clip(nearest, first, last), 0, len(levels) - 1))
        # Snapping a value beyond the levels would clamp it, and bias draws.
        is_beyond = (estimates < levels[0]) | (estimates > levels[-1]) | (first > last)
        if self.grid is None or self.has_codes or not is_beyond.any():
            return snapped
        free = self.lattice().project(estimates, lower, upper)
        return pc.if_else(is_beyond, free, snapped.cast(free.type, safe=False))

    def held(
        self,
        estimates: np.ndarray,
        lower: np.ndarray | float = -np.inf,
        upper: np.ndarray | float = np.inf,
    ) -> np.ndarray:
        """`project` in natural units. NaN stays."""
        projected = numbers.floats(self.project(np.nan_to_num(estimates), lower, upper))
        return np.where(np.isnan(estimates), np.nan, projected)

    def _on_lattice(
        self, estimates: np.ndarray, lower: np.ndarray | float, upper: np.ndarray | float
    ) -> np.ndarray:
        has_bounds = np.isfinite(lower).any() or np.isfinite(upper).any()
        if not self.step or not (self.grid or has_bounds):
            return estimates
        origin = self.grid.origin if self.grid else 0.0
        first = np.ceil((lower - origin) / self.step - 1e-6)
        last = np.floor((upper - origin) / self.step + 1e-6)
        values = origin + self.step * np.clip(
            np.rint((estimates - origin) / self.step), first, last
        )
        return (values.round(self.grid.decimals) if self.grid else values) + 0.0


@dataclass(frozen=True)
class NumberLine:
    """A column as relations see it: a number, a time, a boolean or the rank of an ordered level."""

    domain: Domain
    mean: float = 0.0
    levels: pa.Array | None = None
    """Of a boolean or an ordered category."""

    @classmethod
    def of(
        cls, column: Column, summary: Summary | None, grid: ValueGrid | None
    ) -> "NumberLine | None":
        type_, levels = working_type(column.type), column.levels
        if types.is_boolean(type_) and levels is None:
            levels = pa.array([False, True])
        if levels is not None:
            ranks = pa.array(np.arange(len(levels)))
            domain = Domain(
                ranks.type, 0, len(levels) - 1, ranks, ValueGrid(1, 0, 0, True, True, False)
            )
            counted = summary.levels if summary and summary.observed else None
            mean = (
                np.average(codes(counted.values, levels), weights=counted.counts) if counted else 0
            )
            return cls(domain, float(mean), levels)
        if not numbers.is_quantity(type_):
            return None
        if summary is None or not summary.observed:
            return cls(Domain(type_, -np.inf, np.inf, None))
        mean = summary.total / summary.observed * numbers.raw_unit(type_)
        return cls(Domain.of(summary, column.type, grid), float(mean))

    @property
    def is_number(self) -> bool:
        return self.levels is None

    @property
    def is_boolean(self) -> bool:
        return self.levels is not None and types.is_boolean(self.levels.type)

    def numbers(self, cells: pa.Array) -> np.ndarray:
        """With NaN for a gap or an infinity."""
        if self.levels is not None:
            ranks = codes(cells, self.levels.cast(value_type(cells.type)))
            return np.where(ranks < 0, np.nan, ranks)
        values = numbers.floats(decoded(cells))
        values[np.isinf(values)] = np.nan
        return values

    def cells(self, values: np.ndarray) -> pa.Array:
        if self.levels is None:
            return numbers.from_floats(values, self.domain.type)
        return self.levels.take(np.clip(values, 0, len(self.levels) - 1).astype(np.int64))


def _lattice(values: np.ndarray, type_: pa.DataType) -> tuple[float, float, int]:
    """The step, origin and decimals of the coarsest evenly spaced grid that has all the values."""
    precision = np.finfo(type_.to_pandas_dtype()).eps if types.is_floating(type_) else 2.0**-52
    largest = np.abs(values).max()
    for decimals in range(_MAX_DECIMALS + 1):
        slack = 2 * precision * largest * 10**decimals
        if slack > 0.02:  # the type itself is nearly as coarse
            break
        # The first few values refute most candidates.
        scaled = (values[:rows] * 10**decimals for rows in (32, None))
        if all(np.abs(part - np.rint(part)).max() <= slack for part in scaled):
            units = np.rint(values * 10**decimals).astype(np.int64)
            multiple = int(np.gcd.reduce(units[:256] - units[0]))
            if multiple != 1:
                multiple = int(np.gcd.reduce(units - units[0]))
            if multiple != 1 and len(np.unique(units)) < _MIN_VALUES_FOR_MULTIPLES:
                multiple = 1
            return multiple / 10**decimals, int(units[0] % multiple) / 10**decimals, decimals
    return 0.0, 0.0, 0
