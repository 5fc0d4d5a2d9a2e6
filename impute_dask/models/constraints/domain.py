"""The values that a model's estimate of a number may become."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.stats.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import value_type, working_type
from impute_dask.table.stored import stored

_MIN_CELLS_FOR_LEVELS = 100
"""A rule of thumb: in fewer, many possible values of an integer have not been seen yet."""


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
        snaps = types.is_integer(value_type(type_)) and summary.observed >= _MIN_CELLS_FOR_LEVELS
        levels = summary.levels.values if snaps and summary.levels is not None else None
        low, high = numbers.floats(summary.extremes(type_)).tolist()
        return cls(working_type(type_), low, high, levels)

    def project(
        self,
        estimates: np.ndarray,
        lower: np.ndarray | float = -np.inf,
        upper: np.ndarray | float = np.inf,
    ) -> pa.Array:
        """The nearest value of the domain. Of levels: the nearest between `lower` and `upper`, if
        there is one, and of two as near an even one."""
        estimates = np.clip(estimates, self.low, self.high)
        if self.levels is None:
            return numbers.from_floats(estimates, self.type)
        levels = numbers.floats(self.levels)
        above = np.minimum(np.searchsorted(levels, estimates), len(levels) - 1)
        below = np.maximum(above - 1, 0)
        down, up = estimates - levels[below], levels[above] - estimates
        nearest = np.where((down < up) | ((down == up) & (levels % 2 == 0)[below]), below, above)
        first, last = np.searchsorted(levels, lower), np.searchsorted(levels, upper, "right") - 1
        return self.levels.take(np.clip(np.clip(nearest, first, last), 0, len(levels) - 1))

    def held(self, estimates: np.ndarray) -> np.ndarray:
        """`project` in natural units. NaN stays."""
        projected = numbers.floats(self.project(np.nan_to_num(estimates)))
        return np.where(np.isnan(estimates), np.nan, projected)

    def type_only(self) -> "Domain":
        return Domain(self.type, -np.inf, np.inf, None)
