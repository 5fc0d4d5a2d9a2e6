"""The sweep that all low-rank methods share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from impute_dask.learning.gram import Gram
from impute_dask.learning.low_rank.folding import fold_in
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_CELLS_IN_CACHE = 100_000
_LEAST_FLOOR = 1e-9
"""Of the largest weight. It keeps the systems solvable when the data has exactly the rank."""

Shrink = Callable[[np.ndarray, int], tuple[np.ndarray, float]]
"""From the singular values over the root of the rows, largest first, and the sweep's number: the
weights of the leading components, and a floor. What lies above the floor makes the factors."""


@stored("factors")
class Factors:
    mean: np.ndarray
    moments: np.ndarray
    """The second moments, about `mean`, of the rows as the last sweep completed them."""
    axes: np.ndarray
    weights: np.ndarray
    floor: float
    is_centred: bool
    sweeps: int = 0
    change: float = np.inf
    """How far the last sweep moved the moments, as a share of their size."""

    @classmethod
    def start(cls, points: np.ndarray, is_centred: bool) -> "Factors":
        """No component yet, and the moments of the points with their gaps at the mean."""
        d, known = len(points), np.maximum(np.sum(~np.isnan(points), axis=1), 1)
        mean = np.nansum(points, axis=1) / known
        blank = cls(mean, np.zeros((d, d)), np.empty((d, 0)), np.empty(0), 1.0, is_centred)
        gram = blank.gram(points)
        moments = gram.products / gram.rows
        if is_centred:
            return replace(blank, moments=moments)
        return replace(blank, mean=np.zeros(d), moments=moments + np.outer(mean, mean))

    @property
    def rank(self) -> int:
        return len(self.weights)

    @cached_property
    def singular_values(self) -> np.ndarray:
        return np.sqrt(np.maximum(np.linalg.eigvalsh(self.moments)[::-1], 0))

    def complete(self, points: np.ndarray) -> np.ndarray:
        return self._centred(points) + self.mean[:, None]

    def gram(self, points: np.ndarray) -> Gram:
        def part_of(part: slice) -> Gram:
            centred = self._centred(points[:, part])
            return Gram(centred.shape[1], centred.sum(axis=1), centred @ centred.T)

        rows = max(_CELLS_IN_CACHE // len(points), 2 * len(points))
        return Gram.merge(fan_out(part_of, blocks(points.shape[1], rows) or [slice(0, 0)]))

    def swept(self, gram: Gram, shrink: Shrink) -> "Factors":
        shift = gram.sums / gram.rows * self.is_centred
        moments = gram.products / gram.rows - np.outer(shift, shift)
        change = np.linalg.norm(moments - self.moments) / (np.linalg.norm(moments) + 1e-300)
        moved = replace(self, mean=self.mean + shift, moments=moments, sweeps=self.sweeps + 1)
        return replace(moved.shrunk(shrink), change=float(change))

    def shrunk(self, shrink: Shrink) -> "Factors":
        squares, axes = np.linalg.eigh(self.moments)
        weights, floor = shrink(np.sqrt(np.maximum(squares[::-1], 0)), self.sweeps)
        floor = max(floor, _LEAST_FLOOR * weights.max(initial=0)) or 1.0
        weights = weights[weights > floor]
        axes = np.ascontiguousarray(axes[:, ::-1][:, : len(weights)])
        return replace(self, axes=axes, weights=weights, floor=float(floor), change=np.inf)

    def settled(
        self, points: np.ndarray, shrink: Shrink, sweeps: int, tolerance: float
    ) -> "Factors":
        factors = replace(self, sweeps=0).shrunk(shrink)
        while factors.sweeps < sweeps and factors.change > tolerance:
            factors = factors.swept(factors.gram(points), shrink)
        return factors

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, float, np.ndarray]:
        kept = self.axes * (1 - self.floor / self.weights)
        precision = (np.eye(len(self.mean)) - kept @ self.axes.T) / self.floor
        return self.axes * np.sqrt(self.weights - self.floor), self.floor, precision

    def _centred(self, points: np.ndarray) -> np.ndarray:
        centred = np.subtract(points, self.mean[:, None], order="C")
        fold_in(centred, *self._kernel_arguments)
        return centred
