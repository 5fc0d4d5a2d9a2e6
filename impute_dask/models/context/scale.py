"""The scale on which a number is modelled: a shifted logarithm if that makes it more symmetric."""

from dataclasses import replace

import numpy as np

from impute_dask.models.features import Feature
from impute_dask.table.stored import stored

_MIN_SKEWNESS = 1.0
_MAX_SHARE_AT_FLOOR = 0.7
_SHIFTS = 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0
"""As multiples of the mean."""
_TAIL, _FENCE = 0.001, 3.0
"""A value is cut back if it lies beyond that quantile by so many times its distance from the
median. A sensor's wild reading would otherwise spread to the gaps around it."""
_LIMIT = 1e3
"""In standard deviations: far from overflowing a 32-bit float."""


@stored("context-scale", "low high zero shift center spread")
class Scale:
    """It applies to a feature's standard values."""

    low: float = -_LIMIT
    high: float = _LIMIT
    zero: float | None = None
    """Where 0 lies, if no value is below it."""
    shift: float | None = None
    """What is added before the logarithm is taken, if it is."""
    center: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, feature: Feature, values: np.ndarray) -> "Scale":
        values = feature.standard(values[values == values])
        if feature.levels is not None:
            return cls(0, len(feature.levels))
        if len(values) < 2 or not np.ptp(values):
            return cls()
        median, *tails = np.quantile(values, [0.5, _TAIL, 1 - _TAIL])
        reach = _FENCE * max(tails[1] - median, median - tails[0]) or _LIMIT
        low, high = float(tails[0] - reach), float(tails[1] + reach)
        values, zero = np.clip(values, low, high), -feature.center / feature.scale
        least, some = float(values.min()), values[:: len(values) // 20_000 + 1]
        plain = cls(low, high, zero if least >= zero - 1e-9 else None, None, 0.0, float(values.std()))
        is_spread = np.mean(values == least) < _MAX_SHARE_AT_FLOOR
        if plain.zero is None or not is_spread or _skewness(some) < _MIN_SKEWNESS:
            return replace(plain, center=float(values.mean()))
        shifts = [-zero - zero * share for share in (0,) * (least > zero + 1e-9) + _SHIFTS]
        shift = min(shifts, key=lambda shift: abs(_skewness(np.log(some + shift))))
        logs = np.log(values + shift)
        # Later data may go lower, but a logarithm must stay finite.
        return cls((least - shift) / 2, high, zero, shift, float(logs.mean()), float(logs.std()))

    def clip(self, standard: np.ndarray) -> np.ndarray:
        return np.clip(standard, self.low, self.high)

    def forward(self, standard: np.ndarray) -> np.ndarray:
        values = self.clip(standard)
        values = values if self.shift is None else np.log(values + self.shift)
        return ((values - self.center) / self.spread).astype(np.float32)

    def back(self, modelled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standard values, and their slope against the modelled ones."""
        values = modelled.astype(float) * self.spread + self.center
        if self.shift is None:
            return values, np.full(len(values), self.spread)
        values = np.exp(np.clip(values, *np.log(np.add([self.low, self.high], self.shift))))
        return values - self.shift, values * self.spread


def _skewness(values: np.ndarray) -> float:
    centred = values - values.mean()
    return float(np.mean(centred**2 * centred) / (np.mean(centred**2) ** 1.5 + 1e-30))
