"""Low-rank matrix completion of a tall table, without ever holding a factor for each row.

Every method here minimises a function of the completed table's singular values, and those follow
from its columns-by-columns Gram matrix. So a sweep folds each row into the column factors (a ridge
regression of its known cells on them), adds up the Gram matrix, and shrinks its spectrum. The
methods differ only in their `Shrink`. The constants are empirical.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from impute_dask.models.features import CELLS_IN_CACHE, known_mean
from impute_dask.models.linalg import Gram, back_substitute, cholesky, forward_substitute, kernel
from impute_dask.models.validation import HiddenCells
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_MIN_FLOOR = 1e-9
"""Of the largest weight. It keeps the systems solvable when the data has exactly the rank."""
Shrink = Callable[[np.ndarray, int], tuple[np.ndarray, float]]
"""From the singular values over the root of the rows, largest first, and the sweep's number: the
weights of the leading components, and a floor. What lies above the floor makes the factors."""
T = TypeVar("T")
_TUNING_SWEEPS, _TUNING_TOLERANCE = 25, 2e-3
_PATIENCE = 4
"""A further rank often does harm before the next few do good."""
_MIN_GAIN = 0.001
_BISCALE_SWEEPS = 20
_MIN_SPREAD = 1e-6


@kernel
def fold_in(points: np.ndarray, factors: np.ndarray, floor: float, precision: np.ndarray) -> None:
    """Replace the gaps m of each centred point z by B_m (B_o'B_o + floor I)^-1 B_o' z_o.

    With P = (BB' + floor I)^-1 that equals -P_mm^-1 P_mo z_o. The first system is as large as the
    rank and the second as the gaps, and each row solves whichever is less work.
    """
    d, rank = factors.shape
    system, lower, x, z = np.empty((d, d)), np.empty((d, d)), np.empty(d), np.empty(d)
    missing, identity = np.empty(d, np.uint32), np.arange(d).astype(np.uint32)
    for i in range(points.shape[1]):
        m = 0
        for j in range(d):
            value = points[j, i]
            z[j], missing[m] = value if value == value else 0.0, j
            m += value != value
        by_rank = rank**2 * (3 * (d - m) + rank) < m * (m**2 + 6 * d)
        size = rank if by_rank else m
        if by_rank:
            system[:rank, :rank], x[:rank] = 0.0, 0.0
            for j in range(d):
                for a in range(rank if points[j, i] == points[j, i] else 0):
                    x[a] += factors[j, a] * z[j]
                    for b in range(a + 1):
                        system[a, b] += factors[j, a] * factors[j, b]
            for a in range(rank):
                system[a, a] += floor
            cholesky(system, identity, 0, rank, lower)
        else:
            for a in range(m):
                total, gap = 0.0, missing[a]
                for j in range(d):
                    total -= precision[gap, j] * z[j]
                x[a] = total
            cholesky(precision, missing, 0, m, lower)
        forward_substitute(lower, x, size)
        back_substitute(lower, x, size)

        for a in range(m):
            total = 0.0 if by_rank else x[a]
            for b in range(rank if by_rank else 0):
                total += factors[missing[a], b] * x[b]
            points[missing[a], i] = total


@stored("factors", "mean moments axes weights floor is_centred sweeps change")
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
        d, mean = len(points), known_mean(points, 1)[:, 0]
        empty = cls(mean, np.zeros((d, d)), np.empty((d, 0)), np.empty(0), 1.0, is_centred)
        gram = empty.gram(points)
        moments = gram.products / gram.rows
        if is_centred:
            return replace(empty, moments=moments)
        return replace(empty, mean=np.zeros(d), moments=moments + np.outer(mean, mean))

    @property
    def rank(self) -> int:
        return len(self.weights)

    @cached_property
    def singular_values(self) -> np.ndarray:
        return np.sqrt(np.maximum(np.linalg.eigvalsh(self.moments)[::-1], 0))

    def complete(self, points: np.ndarray) -> np.ndarray:
        return self._fold_in(points) + self.mean[:, None]

    def gram(self, points: np.ndarray) -> Gram:
        def part_of(part: slice) -> Gram:
            centred = self._fold_in(points[:, part])
            return Gram(centred.shape[1], centred.sum(axis=1), centred @ centred.T)

        rows = max(CELLS_IN_CACHE // len(points), 2 * len(points))
        return Gram.merge(thread_map(part_of, blocks(points.shape[1], rows) or [slice(0, 0)]))

    def sweep_once(self, gram: Gram, shrink: Shrink) -> "Factors":
        shift = gram.sums / gram.rows * self.is_centred
        moments = gram.products / gram.rows - np.outer(shift, shift)
        change = np.linalg.norm(moments - self.moments) / (np.linalg.norm(moments) + 1e-300)
        updated = replace(self, mean=self.mean + shift, moments=moments, sweeps=self.sweeps + 1)
        return replace(updated.shrunk(shrink), change=float(change))

    def shrunk(self, shrink: Shrink) -> "Factors":
        squares, axes = np.linalg.eigh(self.moments)
        weights, floor = shrink(np.sqrt(np.maximum(squares[::-1], 0)), self.sweeps)
        floor = max(floor, _MIN_FLOOR * weights.max(initial=0)) or 1.0
        weights = weights[weights > floor]
        axes = np.ascontiguousarray(axes[:, ::-1][:, : len(weights)])
        return replace(self, axes=axes, weights=weights, floor=float(floor), change=np.inf)

    def iterate(
        self, points: np.ndarray, shrink: Shrink, sweeps: int, tolerance: float
    ) -> "Factors":
        factors = replace(self, sweeps=0).shrunk(shrink)
        while factors.sweeps < sweeps and factors.change > tolerance:
            factors = factors.sweep_once(factors.gram(points), shrink)
        return factors

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, float, np.ndarray]:
        kept = self.axes * (1 - self.floor / self.weights)
        precision = (np.eye(len(self.mean)) - kept @ self.axes.T) / self.floor
        return self.axes * np.sqrt(self.weights - self.floor), self.floor, precision

    def _fold_in(self, points: np.ndarray) -> np.ndarray:
        centred = np.subtract(points, self.mean[:, None], order="C")
        fold_in(centred, *self._kernel_arguments)
        return centred


class Tuner:
    """Chooses a rank or a shrinkage by its error on hidden cells."""

    def __init__(self, cells: HiddenCells, is_centred: bool) -> None:
        self._cells, self._masked = cells, cells.masked
        self.factors = Factors.start(self._masked, is_centred)
        """Those of the best setting so far."""

    def best(self, values: Sequence[T], shrink: Callable[[T], Shrink]) -> T:
        """Follow the regularization path from the simplest value, with warm starts."""
        factors, masked, chosen, best_loss = self.factors, self._masked, 0, np.inf
        for i, value in enumerate(values):
            factors = factors.iterate(masked, shrink(value), _TUNING_SWEEPS, _TUNING_TOLERANCE)
            loss = self._cells.loss(factors.complete(masked))
            if loss < best_loss * (1 - _MIN_GAIN) - 1e-5:
                self.factors, chosen, best_loss = factors, i, loss
            elif i == chosen + _PATIENCE:
                break
        return values[chosen]

    def ranks(self) -> list[int]:
        max_rank = max(min(self._masked.shape) - 1, 1)
        return sorted({min(round(1.15**i), max_rank) for i in range(60)})

    def shrinkages(self) -> list[float]:
        largest = self.factors.singular_values[0] or 1
        return [float(f"{largest / 2**i:.3g}") for i in range(1, 15)]


@stored("biscale", "axes levels spreads")
class Biscale:
    """Standardizes rows as well as columns (Hastie, Mazumder, Lee and Zadeh, 2015).

    A cell is `row level + column level + row spread * column spread * z`. The columns' part is
    fitted and a row's part follows from its known cells, so a new row needs nothing else.
    """

    axes: np.ndarray
    """Those of numbers. Categories stay as they are."""
    levels: np.ndarray
    spreads: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, is_number: np.ndarray) -> "Biscale":
        cells = points[is_number]
        levels, spreads = known_mean(cells, 1), np.ones((len(cells), 1))
        for _ in range(_BISCALE_SWEEPS):
            levels = known_mean(cells - known_mean(cells - levels, 0), 1)
        squares = (cells - levels - known_mean(cells - levels, 0)) ** 2
        for _ in range(_BISCALE_SWEEPS):
            spreads = _spread(squares / _spread(squares / spreads**2, 0) ** 2, 1)
        return cls(np.flatnonzero(is_number), levels, spreads)

    def standardize(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Works in place. Gives each cell's level and spread."""
        cells = points[self.axes]
        levels = self.levels + known_mean(cells - self.levels, 0)
        spreads = self.spreads * _spread(((cells - levels) / self.spreads) ** 2, 0)
        points[self.axes] = (cells - levels) / spreads
        return levels, spreads


def _spread(squares: np.ndarray, axis: int) -> np.ndarray:
    """1 where the known cells do not vary, as a single one cannot."""
    spreads = np.sqrt(known_mean(squares, axis))
    return np.where(spreads > _MIN_SPREAD, spreads, 1)
