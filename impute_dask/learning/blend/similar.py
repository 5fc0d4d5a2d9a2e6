"""Neighbours under a metric that is learnt for one column, from how well they predict it.

This is neighbourhood components analysis (Goldberger et al., 2004) with a weight for each feature.
It finds what trees and lines miss: the other readings of that day, the other flights of that
number.
"""

from dataclasses import replace

import numpy as np

from impute_dask.learning.blend import kernels
from impute_dask.table.stored import stored

MOST_FEATURES = 16
_MOST_STEPS = 80
_QUERIES_A_STEP = 64
_RATE = 0.25


@stored("similar-rows")
class Similar:
    points: np.ndarray
    """One row for each feature, one column for each donor. See `kernels`."""
    outcome: np.ndarray
    linear: np.ndarray
    """For a number, the linear model's guess of each donor's outcome."""
    metric: np.ndarray
    classes: int
    carry: float = 0.0
    """How much of the linear model's difference between a row and its donors is added."""

    def trained(
        self,
        is_category: np.ndarray,
        skips: np.ndarray,
        trainers: np.ndarray,
        seed: int,
    ) -> "Similar":
        """Descend by Adam in the metric's logarithm, asking the `trainers` among the donors."""
        points, outcome, linear = self.points, self.outcome, self.linear
        rng, queries = np.random.default_rng(seed), np.ascontiguousarray(points.T)
        size = min(2.0, 8 / len(points))
        start = size * np.where(is_category, [[0.0], [0.7], [0.5]], [[3.0], [0.1], [1.0]])
        steps = int(np.clip(len(trainers) // 16, 4, _MOST_STEPS))
        logs, speed, energy = np.zeros((3, *start.shape))
        carry, guesses = 0.0 if self.classes else 0.5, np.empty(_QUERIES_A_STEP, np.float32)
        for step in range(1, steps + 1):
            metric, at = (
                (start * np.exp(logs)).astype(np.float32),
                rng.choice(trainers, len(guesses)),
            )
            rest = outcome - np.float32(carry) * linear
            asked = queries[at], skips[at], points, metric
            slope = metric * kernels.gradient(*asked, rest[at], rest, self.classes > 0, guesses)
            speed, energy = 0.8 * speed + 0.2 * slope, 0.95 * energy + 0.05 * slope**2
            noise = np.sqrt(energy / (1 - 0.95**step))
            rate = _RATE * min(1, 2 * (1 - (step - 1) / steps))
            logs -= rate * speed / (1 - 0.8**step) / (noise + 0.1 * noise.mean() + 1e-12)
            if not self.classes and step % 16 == 0:
                at = rng.choice(trainers, 4 * _QUERIES_A_STEP)
                terms = np.stack([outcome, linear])
                near = kernels.averages(queries[at], skips[at], points, metric, terms)
                wanted, offered = (terms[:, at] - near[:, :2].T).astype(float)
                best = np.clip(wanted @ offered / (offered @ offered + 1e-9), 0, 1)
                carry = float(carry + best) / 2
        return replace(self, metric=(start * np.exp(logs)).astype(np.float32), carry=carry)

    def predict(
        self, queries: np.ndarray, linear: np.ndarray, skips: np.ndarray | None = None
    ) -> np.ndarray:
        """For classes, their weights. For a number: the guess, the donors' plain average, their
        spread about the guess, and one over their effective number."""
        skips = np.zeros((len(queries), 2), np.int64) if skips is None else skips
        asked = np.ascontiguousarray(queries), skips, self.points, self.metric
        if self.classes:
            return kernels.votes(*asked, self.outcome.astype(np.uint32), self.classes)
        rest = self.outcome - np.float32(self.carry) * self.linear
        mean, plain, square, few = kernels.averages(
            *asked, np.stack([rest, self.outcome, rest**2])
        ).T
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        return np.column_stack([mean + self.carry * linear, plain, spread, few])
