"""The scale on which a number is modelled: cut back to a fence, and standardized."""

import numpy as np

from impute_dask.models.features import Feature
from impute_dask.table.stored import stored

_TAIL, _FENCE = 0.001, 3.0
"""A value is cut back if it lies beyond that quantile by so many times its distance from the
median. A sensor's wild reading would otherwise spread to the gaps around it."""
_LIMIT = 1e3
"""In standard deviations: far from overflowing a 32-bit float."""


@stored("context-scale", "low high center spread zero")
class Scale:
    low: float = -_LIMIT
    high: float = _LIMIT
    center: float = 0.0
    spread: float = 1.0
    zero: float | None = None
    """Where 0 lies on this scale, if no value is below it."""

    @classmethod
    def of(cls, feature: Feature, natural: np.ndarray) -> "Scale":
        if feature.levels is not None:
            return cls(0, len(feature.levels))
        values = feature.standard(natural[natural == natural])
        if len(values) < 2 or not np.ptp(values):
            return cls()
        median, low, high = np.quantile(values, [0.5, _TAIL, 1 - _TAIL]).tolist()
        reach = _FENCE * max(high - median, median - low) or _LIMIT
        values = np.clip(values, low - reach, high + reach)
        center, spread = float(values.mean()), float(values.std())
        zero = (-feature.center / feature.scale - center) / spread
        is_amount = np.nanmin(natural) >= 0 and zero > -_LIMIT
        return cls(low - reach, high + reach, center, spread, zero if is_amount else None)

    def forward(self, feature: Feature, natural: np.ndarray) -> np.ndarray:
        values = np.clip(feature.standard(natural), self.low, self.high)
        return ((values - self.center) / self.spread).astype(np.float32)

    def back(self, feature: Feature, modelled: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """A row of values in natural units, and a row of their errors."""
        values = feature.natural(modelled * self.spread + self.center)
        return np.array([values, errors * self.spread * feature.scale])
