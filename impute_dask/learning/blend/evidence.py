"""What a blend's models may read of some rows. Each column is worked out when it is first read."""

from collections.abc import Callable

import numpy as np

from impute_dask.learning.blend.column import Rows
from impute_dask.learning.blend.similar import MOST_FEATURES
from impute_dask.learning.features import Features
from impute_dask.learning.gaussian.linear import Linear

_KNOTS = 65


def knots_of(features: Features, values: np.ndarray) -> np.ndarray:
    """Each feature's quantiles, by which neighbours rank its values."""
    knots = np.zeros((len(features), _KNOTS))
    for feature, cells, out in zip(features.members, values, knots, strict=True):
        if len(seen := np.sort(feature.standard(cells[cells == cells]).astype(np.float32))):
            out[:] = seen[np.linspace(0, len(seen) - 1, _KNOTS).round().astype(int)]
    return knots


class Evidence:
    def __init__(
        self,
        linear: Linear,
        knots: np.ndarray,
        values: np.ndarray,
        guesses: np.ndarray | None = None,
    ) -> None:
        """`guesses` stands in for the linear model's expectations and errors."""
        self._linear, self._knots, self._values = linear, knots, values
        self._standards: dict[int, np.ndarray] = {}
        self._ranks: dict[int, np.ndarray] = {}
        if guesses is None:
            completed, self.errors = linear.complete_with_errors(values, np.arange(values.shape[1]))
            completed += linear.mean
            self.expectations = completed.astype(np.float32)
        else:
            self.expectations, self.errors = guesses

    def rows(
        self, j: int, at: np.ndarray, for_trees: np.ndarray, for_neighbours: np.ndarray
    ) -> Rows:
        """Some rows with feature j hidden, and the predictors that each kind of model is to see."""
        span = self._linear.spans[j]
        return Rows(
            _gathered(self._standard, for_trees, at),
            _gathered(self._ranked, for_neighbours[:MOST_FEATURES], at),
            self.expectations[at, span],
            self.errors[at, span.start],
        )

    def _standard(self, j: int) -> np.ndarray:
        """In standard deviations. Codes stay as they are."""
        if j not in self._standards:
            cells = self._linear.features[j].standard(self._values[j])
            self._standards[j] = np.clip(cells, -1e30, 1e30).astype(np.float32)
        return self._standards[j]

    def _ranked(self, j: int) -> np.ndarray:
        """From 0 to 1. Codes stay as they are."""
        if self._linear.features[j].levels is not None:
            return self._standard(j)
        if j not in self._ranks:
            knots, first, ties = np.unique(self._knots[j], return_index=True, return_counts=True)
            ranks = np.interp(self._standard(j), knots, (first + ties / 2) / _KNOTS)
            self._ranks[j] = ranks.astype(np.float32)
        return self._ranks[j]


def _gathered(
    column: Callable[[int], np.ndarray], features: np.ndarray, at: np.ndarray
) -> np.ndarray:
    cells = np.empty((len(features), len(at)), np.float32)
    for j, out in zip(features.tolist(), cells, strict=True):
        out[:] = column(j).take(at)
    return cells.T
