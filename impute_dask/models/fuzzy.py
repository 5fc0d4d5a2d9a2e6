"""Fuzzy c-means on points with gaps, by partial distances (Hathaway and Bezdek, 2001)."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from impute_dask.models.linalg import shrinkage_slope
from impute_dask.table.stored import stored

_STARTS = 3
_SWEEPS_PER_START = 8
_CALIBRATION_ROWS = 4_000


class PartialPoints:
    """An `Embedding`'s points, split into their known values and a mask of those."""

    def __init__(self, points: np.ndarray) -> None:
        is_known = ~np.isnan(points)
        self.stacked = np.vstack([np.where(is_known, points, 0), is_known])
        self.values, self.known = np.split(self.stacked, 2)
        self.norms = np.einsum("ij,ij->j", self.values, self.values)

    def squared_distances(self, centres: np.ndarray) -> np.ndarray:
        """From each centre to each point, over the axes that the point has.

        Scaling that up to all axes would change no membership, as they depend on ratios alone.
        """
        return np.maximum(np.hstack([-2 * centres, centres**2]) @ self.stacked + self.norms, 1e-12)


@stored("fuzzy-clusters", "centres sizes fuzziness sweeps has_converged trust")
class Clusters:
    centres: np.ndarray
    sizes: np.ndarray
    """For each centre and axis, the weight of the points that it was averaged from."""
    fuzziness: float
    sweeps: int = 0
    has_converged: bool = False
    slopes: np.ndarray | float = 1.0
    """For each axis, how far from the mean towards the centres a fill goes."""

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        is_predictor: np.ndarray,
        count: int,
        fuzziness: float,
        sweeps: int,
        tolerance: float,
        seed: int,
    ) -> "Clusters":
        """The best of a few starts. Only predictors decide memberships; centres have all axes."""
        full = visible = PartialPoints(points)
        if not is_predictor.all():
            visible = PartialPoints(np.where(is_predictor[:, None], points, np.nan))
        rng = np.random.default_rng(seed)
        centres = (_kmeans_plus_plus(full, visible, count, rng) for _ in range(_STARTS))
        starts = [cls(start, np.ones(start.shape), fuzziness) for start in centres]
        first_sweeps = min(_SWEEPS_PER_START, sweeps)
        candidates = [start._iterate(full, visible, first_sweeps, tolerance) for start in starts]
        best = min(candidates, key=lambda clusters: clusters._loss(visible))
        return best._iterate(full, visible, sweeps, tolerance)

    def calibrated(
        self, points: np.ndarray, is_predictor: np.ndarray, starts: np.ndarray
    ) -> "Clusters":
        """Shrink each column's fills to its mean, by their regression slope when it is hidden.

        Clusters that one column splits seem to predict it, but rows without it join them by chance.
        Column j has the axes from `starts[j]` to `starts[j + 1]`.
        """
        points = points[:, :: points.shape[1] // _CALIBRATION_ROWS + 1]
        predictors = np.where(is_predictor[:, None], points, np.nan)
        squares = PartialPoints(predictors).squared_distances(self.centres)
        slopes = np.ones((len(points), 1))
        for axes in map(slice, starts, starts[1:]):
            column = PartialPoints(predictors[axes]).squared_distances(self.centres[:, axes])
            memberships = self._memberships(np.maximum(squares - column, 1e-9))
            is_known = ~np.isnan(points[axes])
            predicted = (self._averages(memberships, axes) - self._mean[axes])[is_known]
            slopes[axes] = shrinkage_slope(predicted, (points[axes] - self._mean[axes])[is_known])
        return replace(self, slopes=slopes)

    def memberships(self, points: PartialPoints) -> np.ndarray:
        return self._memberships(points.squared_distances(self.centres))

    def complete(self, points: np.ndarray) -> np.ndarray:
        averages = self._averages(self.memberships(PartialPoints(points)), slice(None))
        return self._mean + self.slopes * (averages - self._mean)

    @cached_property
    def _mean(self) -> np.ndarray:
        return self._averages(np.ones((len(self.centres), 1)), slice(None))

    def _memberships(self, squares: np.ndarray) -> np.ndarray:
        weights = (squares.min(axis=0) / squares) ** (1 / (self.fuzziness - 1))
        return weights / weights.sum(axis=0)

    def _averages(self, memberships: np.ndarray, axes: slice) -> np.ndarray:
        """The centres, weighted by membership and by size.

        Without the sizes, a few outliers on one axis would draw every point that lacks that axis.
        """
        centres, sizes = self.centres[:, axes], self.sizes[:, axes]
        return (centres * sizes).T @ memberships / (sizes.T @ memberships)

    def _loss(self, points: PartialPoints) -> float:
        squares = points.squared_distances(self.centres)
        return np.sum(self._memberships(squares) ** self.fuzziness * squares)

    def _iterate(
        self, full: PartialPoints, visible: PartialPoints, max_sweeps: int, tolerance: float
    ) -> "Clusters":
        fit = self
        while fit.sweeps < max_sweeps and not fit.has_converged:
            memberships = fit.memberships(visible) ** fit.fuzziness
            sums, weights = np.hsplit(memberships @ full.stacked.T, 2)
            centres = np.divide(sums, weights, out=fit.centres.copy(), where=weights > 1e-200)
            converged = bool(np.abs(centres - fit.centres).max() <= tolerance)
            fit = Clusters(centres, weights + 1e-100, fit.fuzziness, fit.sweeps + 1, converged)
        return fit


def _kmeans_plus_plus(
    full: PartialPoints, visible: PartialPoints, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007), with a centre's gaps at the mean."""
    mean = full.values.sum(axis=1) / np.maximum(full.known.sum(axis=1), 1)
    nearest, centres = np.full(len(visible.norms), 1e30), []
    for _ in range(count):
        rows = rng.choice(len(nearest), 4, p=nearest / nearest.sum())
        candidates = full.values[:, rows].T + (1 - full.known[:, rows].T) * mean
        squares = np.minimum(visible.squared_distances(candidates), nearest)
        best = squares.sum(axis=1).round(6).argmin()
        nearest = squares[best]
        centres.append(candidates[best])
    return np.array(centres)
