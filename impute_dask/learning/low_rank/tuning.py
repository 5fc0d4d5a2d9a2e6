"""Chooses a rank or a shrinkage by how well it brings back cells that were hidden."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from impute_dask.learning.hidden_cells import HiddenCells
from impute_dask.learning.low_rank.solver import Factors, Shrink

T = TypeVar("T")

_SWEEPS, _TOLERANCE = 25, 2e-3
_PATIENCE = 4
"""A further rank often does harm before the next few do good."""
_LEAST_GAIN = 0.001


class Tuner:
    def __init__(self, cells: HiddenCells, is_centred: bool) -> None:
        self._cells, self._holed = cells, cells.holed
        self.factors = Factors.start(self._holed, is_centred)
        """Those of the best setting so far."""

    def best(self, values: Sequence[T], shrink: Callable[[T], Shrink]) -> T:
        """Walk on from the simplest value, each fit starting where the last ended."""
        factors, chosen, least = self.factors, 0, np.inf
        for i, value in enumerate(values):
            factors = factors.settled(self._holed, shrink(value), _SWEEPS, _TOLERANCE)
            loss = self._cells.loss(factors.complete(self._holed))
            if loss < least * (1 - _LEAST_GAIN) - 1e-5:
                self.factors, chosen, least = factors, i, loss
            elif i == chosen + _PATIENCE:
                break
        return values[chosen]

    def ranks(self) -> list[int]:
        most = max(min(self._holed.shape) - 1, 1)
        return sorted({min(round(1.15**i), most) for i in range(60)})

    def shrinkages(self) -> list[float]:
        largest = self.factors.singular_values[0] or 1
        return [float(f"{largest / 2**i:.3g}") for i in range(1, 15)]
