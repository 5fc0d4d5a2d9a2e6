"""Some known cells of a `Design`'s points, hidden so that settings can be compared on them."""

import numpy as np

_ROWS = 5_000
_HIDDEN = 0.1


class HiddenCells:
    def __init__(self, points: np.ndarray, owners: np.ndarray, seed: int) -> None:
        """`owners` is the column of each axis."""
        rng = np.random.default_rng(seed)
        points = points.take(rng.permutation(points.shape[1])[:_ROWS], axis=1)
        is_hidden = (rng.random((owners[-1] + 1, points.shape[1])) < _HIDDEN)[owners]
        is_hidden &= ~np.isnan(points)
        self.holed, self._at = np.where(is_hidden, np.nan, points), np.flatnonzero(is_hidden)
        self._truth, axes = points.ravel()[self._at], self._at // points.shape[1]
        self._columns = owners[axes]
        means = np.nansum(points, axis=1) / np.maximum(np.sum(~np.isnan(points), axis=1), 1)
        baseline, counts = self._errors(means[axes]), np.sqrt(np.bincount(self._columns))
        # Padded, as a column's few hidden cells may all lie at its mean.
        self._baseline = baseline + 0.1 * counts * baseline.sum() / max(counts.sum(), 1) + 1e-300

    def loss(self, completed: np.ndarray) -> float:
        """Each column's error over that of its mean, averaged: one outlier decides little."""
        ratios = self._errors(completed.ravel()[self._at]) / self._baseline
        return float(ratios.sum() / max(len(ratios), 1))

    def _errors(self, guesses: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(self._columns, (guesses - self._truth) ** 2))
