"""The values that a model's estimate of a number may become."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.statistics.summary import Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import value_type, working_type
from impute_dask.table.stored import stored

_LEAST_TO_SNAP = 100


@stored("domain")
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
        snaps = types.is_integer(value_type(type_)) and summary.observed >= _LEAST_TO_SNAP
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
