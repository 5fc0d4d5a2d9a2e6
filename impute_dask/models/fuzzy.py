"""Fuzzy c-means on points with gaps, by partial distances (Hathaway and Bezdek, 2001)."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from impute_dask.table.stored import stored

_STARTS = 3
_SWEEPS_PER_START = 8
_CALIBRATION_ROWS = 4_000


class PartialPoints:
    """Points as `Design` lays them out, split into what is known and where."""

    def __init__(self, points: np.ndarray) -> None:
        is_known = ~np.isnan(points)
        self.stacked = np.vstack([np.where(is_known, points, 0), is_known])
        self.values, self.known = np.split(self.stacked, 2)
        self.norms = np.einsum("ij,ij->j", self.values, self.values)

    def squares(self, centres: np.ndarray) -> np.ndarray:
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
    trust: np.ndarray | float = 1.0
    """For each axis, how far from the mean towards the centres a fill goes."""

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        is_evidence: np.ndarray,
        count: int,
        fuzziness: float,
        sweeps: int,
        tolerance: float,
        seed: int,
    ) -> "Clusters":
        """Only the axes that are evidence decide memberships, but the centres have all."""
        whole = PartialPoints(points)
        seen = (
            whole
            if is_evidence.all()
            else PartialPoints(np.where(is_evidence[:, None], points, np.nan))
        )
        rng = np.random.default_rng(seed)
        starts = [
            cls(_spread_out(whole, seen, count, rng), np.ones((count, len(points))), fuzziness)
            for _ in range(_STARTS)
        ]
        tried = [s._swept(whole, seen, min(_SWEEPS_PER_START, sweeps), tolerance) for s in starts]
        best = min(tried, key=lambda clusters: clusters._loss(seen))
        return best._swept(whole, seen, sweeps, tolerance)

    def calibrated(
        self, points: np.ndarray, is_evidence: np.ndarray, starts: np.ndarray
    ) -> "Clusters":
        """Trust the centres on a column only as far as they predict it where it is hidden.

        Clusters that one column splits look sure of it, but rows without it join them by chance.
        Column j has the axes from `starts[j]` to `starts[j + 1]`.
        """
        points = points[:, :: points.shape[1] // _CALIBRATION_ROWS + 1]
        shown = np.where(is_evidence[:, None], points, np.nan)
        squares, trust = PartialPoints(shown).squares(self.centres), np.ones((len(points), 1))
        for axes in map(slice, starts, starts[1:]):
            rest = np.maximum(
                squares - PartialPoints(shown[axes]).squares(self.centres[:, axes]), 1e-9
            )
            is_known = ~np.isnan(points[axes])
            offered = (self._averages(self._memberships(rest), axes) - self._mean[axes])[is_known]
            wanted = (points[axes] - self._mean[axes])[is_known]
            trust[axes] = np.clip(wanted @ offered / (offered @ offered + 1e-9), 0, 1)
        return replace(self, trust=trust)

    def memberships(self, points: PartialPoints) -> np.ndarray:
        return self._memberships(points.squares(self.centres))

    def complete(self, points: np.ndarray) -> np.ndarray:
        averages = self._averages(self.memberships(PartialPoints(points)), slice(None))
        return self._mean + self.trust * (averages - self._mean)

    @cached_property
    def _mean(self) -> np.ndarray:
        return self._averages(np.ones((len(self.centres), 1)), slice(None))

    def _memberships(self, squares: np.ndarray) -> np.ndarray:
        pulls = (squares.min(axis=0) / squares) ** (1 / (self.fuzziness - 1))
        return pulls / pulls.sum(axis=0)

    def _averages(self, memberships: np.ndarray, axes: slice) -> np.ndarray:
        """The centres, weighted by membership and by size.

        Without the sizes, a few outliers on one axis would draw every point that lacks that axis.
        """
        centres, sizes = self.centres[:, axes], self.sizes[:, axes]
        return (centres * sizes).T @ memberships / (sizes.T @ memberships)

    def _loss(self, points: PartialPoints) -> float:
        return np.sum(self.memberships(points) ** self.fuzziness * points.squares(self.centres))

    def _swept(
        self, whole: PartialPoints, seen: PartialPoints, most: int, tolerance: float
    ) -> "Clusters":
        now = self
        while now.sweeps < most and not now.has_converged:
            sums, weights = np.hsplit(now.memberships(seen) ** now.fuzziness @ whole.stacked.T, 2)
            centres = np.divide(sums, weights, out=now.centres.copy(), where=weights > 1e-200)
            is_still = bool(np.abs(centres - now.centres).max() <= tolerance)
            now = Clusters(centres, weights + 1e-100, now.fuzziness, now.sweeps + 1, is_still)
        return now


def _spread_out(
    whole: PartialPoints, seen: PartialPoints, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007), with a centre's gaps at the mean."""
    mean = whole.values.sum(axis=1) / np.maximum(whole.known.sum(axis=1), 1)
    nearest, centres = np.full(len(seen.norms), 1e30), []
    for _ in range(count):
        rows = rng.choice(len(nearest), 4, p=nearest / nearest.sum())
        candidates = whole.values[:, rows].T + (1 - whole.known[:, rows].T) * mean
        squares = np.minimum(seen.squares(candidates), nearest)
        best = squares.sum(axis=1).round(6).argmin()
        nearest = squares[best]
        centres.append(candidates[best])
    return np.array(centres)
