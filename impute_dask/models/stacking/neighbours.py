"""Weighted averages over all donors, under a metric with three weights for each feature.

Points are ranks or level codes, one row for each feature, with NaN for a gap. A feature adds to the
distance `metric[0]` times the difference and `metric[1]` if there is any, or `metric[2]` if the
donor lacks it. A feature that the query lacks adds nothing. Query q leaves out the donors from
`skips[q, 0]` to `skips[q, 1]`.

Neighbours under a metric that is learnt for one column, from how well they predict it.

This is neighbourhood components analysis (Goldberger et al., 2004) with a weight for each feature.
It finds what trees and lines miss: the other readings of that day, the other flights of that
number.
"""

from dataclasses import replace

import numpy as np

from impute_dask.models.linalg import kernel
from impute_dask.table.stored import stored


@kernel
def _attend(
    query: np.ndarray, skip: np.ndarray, points: np.ndarray, metric: np.ndarray, out: np.ndarray
) -> None:
    """The donors' weights, which add up to one and fall off about as exp(-distance)."""
    zero, one = np.float32(0), np.float32(1)
    out[:] = 0
    for f in range(len(points)):
        x, slope, step, absent = query[f], metric[0, f], metric[1, f], metric[2, f]
        if x == x:
            for i in range(len(out)):
                gap = abs(x - points[f, i])
                known = slope * gap + (step if gap > 0 else zero)
                out[i] += known if gap == gap else absent
    out[skip[0] : skip[1]] = 1e30
    # Floats that are not negative sort as their bits do, and a minimum of integers vectorizes.
    bits, least = out.view(np.int32), np.int32(2**31 - 1)
    for i in range(len(bits)):
        least = min(least, bits[i])
    nearest, total = np.int32(least).view(np.float32), zero
    for i in range(len(out)):
        weight = one - (out[i] - nearest) * np.float32(1 / 16)
        weight = weight if weight > np.float32(0.1) else zero
        for _ in range(4):
            weight *= weight
        out[i] = weight
        total += weight
    for i in range(len(out)):
        out[i] *= one / total


@kernel
def averages(
    queries: np.ndarray,
    skips: np.ndarray,
    points: np.ndarray,
    metric: np.ndarray,
    terms: np.ndarray,
) -> np.ndarray:
    """For each query, the average of each row of `terms`, and last the sum of squared weights."""
    found = np.empty((len(queries), len(terms) + 1), np.float32)
    weights = np.empty(points.shape[1], np.float32)
    for q in range(len(queries)):
        _attend(queries[q], skips[q], points, metric, weights)
        for t in range(len(terms) + 1):
            term, total = terms[t] if t < len(terms) else weights, np.float32(0)
            for i in range(len(weights)):
                total += weights[i] * term[i]
            found[q, t] = total
    return found


@kernel
def votes(
    queries: np.ndarray,
    skips: np.ndarray,
    points: np.ndarray,
    metric: np.ndarray,
    labels: np.ndarray,
    classes: int,
) -> np.ndarray:
    """For each query, the weight of each class."""
    found = np.zeros((len(queries), classes), np.float32)
    weights, lanes = np.empty(points.shape[1], np.float32), np.empty((4, classes), np.float32)
    for q in range(len(queries)):
        _attend(queries[q], skips[q], points, metric, weights)
        lanes[:] = 0
        for i in range(len(weights)):
            lanes[i & 3, labels[i]] += weights[i]
        for c in range(classes):
            found[q, c] = lanes[0, c] + lanes[1, c] + lanes[2, c] + lanes[3, c]
    return found


@kernel
def gradient(
    queries: np.ndarray,
    skips: np.ndarray,
    points: np.ndarray,
    metric: np.ndarray,
    truth: np.ndarray,
    outcome: np.ndarray,
    is_class: bool,
    guesses: np.ndarray,
) -> np.ndarray:
    """The gradient in the metric of the squared error, or of the log loss. Writes `guesses`."""
    zero, n = np.float32(0), points.shape[1]
    found, pulls, terms = np.zeros(metric.shape), np.empty(n, np.float32), outcome.copy()
    for q in range(len(queries)):
        _attend(queries[q], skips[q], points, metric, pulls)
        if is_class:
            for i in range(n):
                terms[i] = outcome[i] == truth[q]
        guess = zero
        for i in range(n):
            guess += pulls[i] * terms[i]
        guesses[q] = guess
        for i in range(n):
            pulls[i] *= guess - terms[i]
        slope = -1 / (guess + 0.05) if is_class else min(max(guess - truth[q], -3.0), 3.0)
        for f in range(len(points)):
            x, far, unequal, absent = queries[q, f], zero, zero, zero
            if x == x:
                for i in range(n):
                    gap, pull = abs(x - points[f, i]), pulls[i]
                    far += pull * (gap if gap == gap else zero)
                    unequal += pull if gap > 0 else zero
                    absent += zero if gap == gap else pull
            found[0, f] += slope * far
            found[1, f] += slope * unequal
            found[2, f] += slope * absent
    return found


MAX_FEATURES = 16
_MAX_STEPS = 80
_QUERIES_PER_STEP = 64
_RATE = 0.25


@stored("similar-rows", "points outcome linear metric classes carry")
class MetricNeighbours:
    points: np.ndarray
    """One row for each feature, one column for each donor. See `STRIP__`."""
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
    ) -> "MetricNeighbours":
        """Descend by Adam in the metric's logarithm, asking the `trainers` among the donors."""
        points, outcome, linear = self.points, self.outcome, self.linear
        rng, queries = np.random.default_rng(seed), np.ascontiguousarray(points.T)
        size = min(2.0, 8 / len(points))
        start = size * np.where(is_category, [[0.0], [0.7], [0.5]], [[3.0], [0.1], [1.0]])
        steps = int(np.clip(len(trainers) // 16, 4, _MAX_STEPS))
        logs, speed, energy = np.zeros((3, *start.shape))
        carry, guesses = 0.0 if self.classes else 0.5, np.empty(_QUERIES_PER_STEP, np.float32)
        for step in range(1, steps + 1):
            metric, at = (
                (start * np.exp(logs)).astype(np.float32),
                rng.choice(trainers, len(guesses)),
            )
            rest = outcome - np.float32(carry) * linear
            asked = queries[at], skips[at], points, metric
            slope = metric * gradient(*asked, rest[at], rest, self.classes > 0, guesses)
            speed, energy = 0.8 * speed + 0.2 * slope, 0.95 * energy + 0.05 * slope**2
            noise = np.sqrt(energy / (1 - 0.95**step))
            rate = _RATE * min(1, 2 * (1 - (step - 1) / steps))
            logs -= rate * speed / (1 - 0.8**step) / (noise + 0.1 * noise.mean() + 1e-12)
            if not self.classes and step % 16 == 0:
                at = rng.choice(trainers, 4 * _QUERIES_PER_STEP)
                terms = np.stack([outcome, linear])
                near = averages(queries[at], skips[at], points, metric, terms)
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
            return votes(*asked, self.outcome.astype(np.uint32), self.classes)
        rest = self.outcome - np.float32(self.carry) * self.linear
        mean, plain, square, few = averages(*asked, np.stack([rest, self.outcome, rest**2])).T
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        return np.column_stack([mean + self.carry * linear, plain, spread, few])
