"""Standardizes rows as well as columns (Hastie, Mazumder, Lee and Zadeh, 2015).

A cell is `row level + column level + row spread * column spread * z`. The columns' part is fitted
and a row's part follows from its own known cells, so a new row needs nothing else.
"""

import numpy as np

from impute_dask.table.stored import stored

_SWEEPS = 20
_LEAST_SPREAD = 1e-6


@stored("biscale")
class Biscale:
    axes: np.ndarray
    """Those of numbers. Categories stay as they are."""
    levels: np.ndarray
    spreads: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, is_number: np.ndarray) -> "Biscale":
        cells = points[is_number]
        levels, spreads = _mean(cells, 1), np.ones((len(cells), 1))
        for _ in range(_SWEEPS):
            levels = _mean(cells - _mean(cells - levels, 0), 1)
        squares = (cells - levels - _mean(cells - levels, 0)) ** 2
        for _ in range(_SWEEPS):
            spreads = _spread(squares / _spread(squares / spreads**2, 0) ** 2, 1)
        return cls(np.flatnonzero(is_number), levels, spreads)

    def standardize(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Works in place. Gives each cell's level and spread."""
        cells = points[self.axes]
        levels = self.levels + _mean(cells - self.levels, 0)
        spreads = self.spreads * _spread(((cells - levels) / self.spreads) ** 2, 0)
        points[self.axes] = (cells - levels) / spreads
        return levels, spreads


def _mean(cells: np.ndarray, axis: int) -> np.ndarray:
    """Of the known cells; 0 if there is none."""
    is_known = ~np.isnan(cells)
    counts = np.maximum(is_known.sum(axis, keepdims=True), 1)
    return np.where(is_known, cells, 0).sum(axis, keepdims=True) / counts


def _spread(squares: np.ndarray, axis: int) -> np.ndarray:
    """1 where the known cells do not vary, as a single one cannot."""
    spreads = np.sqrt(_mean(squares, axis))
    return np.where(spreads > _LEAST_SPREAD, spreads, 1)
