"""Kernel regression over all donors, under a metric that is learnt to predict one column.

This is neighbourhood components analysis (NCA; Goldberger et al., 2004) with a diagonal metric. It
finds what trees and regressions miss: the other readings of that day, the other flights of that
number. The hyperparameters are empirical.

Points are ranks or level codes, one row for each feature, with NaN for a gap. A feature adds to the
distance `metric[0]` times the difference and `metric[1]` if there is any, or `metric[2]` if the
donor lacks it. A feature that the query lacks adds nothing. Query q leaves out the donors from
`skips[q, 0]` to `skips[q, 1]`.
"""

from dataclasses import replace

import numpy as np

from impute_dask.models.linalg import kernel, shrinkage_slope
from impute_dask.table.stored import stored

MAX_FEATURES = 16
_MAX_STEPS = 80
_QUERIES_PER_STEP = 64
_LEARNING_RATE = 0.25


@kernel
def averages(
    queries: np.ndarray,
    skips: np.ndarray,
    points: np.ndarray,
    metric: np.ndarray,
    terms: np.ndarray,
) -> np.ndarray:
    """For each query, the average of each row of `terms`, and last the sum of squared weights."""
    result = np.empty((len(queries), len(terms) + 1), np.float32)
    weights = np.empty(points.shape[1], np.float32)
    for q in range(len(queries)):
        _donor_weights(queries[q], skips[q], points, metric, weights)
        for t in range(len(terms) + 1):
            term, total = terms[t] if t < len(terms) else weights, np.float32(0)
            for i in range(len(weights)):
                total += weights[i] * term[i]
            result[q, t] = total
    return result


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
    result = np.zeros((len(queries), classes), np.float32)
    weights, lanes = np.empty(points.shape[1], np.float32), np.empty((4, classes), np.float32)
    for q in range(len(queries)):
        _donor_weights(queries[q], skips[q], points, metric, weights)
        lanes[:] = 0
        for i in range(len(weights)):
            lanes[i & 3, labels[i]] += weights[i]
        for c in range(classes):
            result[q, c] = lanes[0, c] + lanes[1, c] + lanes[2, c] + lanes[3, c]
    return result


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
    result, scores, terms = np.zeros(metric.shape), np.empty(n, np.float32), outcome.copy()
    for q in range(len(queries)):
        _donor_weights(queries[q], skips[q], points, metric, scores)
        if is_class:
            for i in range(n):
                terms[i] = outcome[i] == truth[q]
        guess = zero
        for i in range(n):
            guess += scores[i] * terms[i]
        guesses[q] = guess
        for i in range(n):
            scores[i] *= guess - terms[i]
        slope = -1 / (guess + 0.05) if is_class else min(max(guess - truth[q], -3.0), 3.0)
        for f in range(len(points)):
            x, by_distance, by_mismatch, by_absence = queries[q, f], zero, zero, zero
            if x == x:
                for i in range(n):
                    difference, score = abs(x - points[f, i]), scores[i]
                    by_distance += score * (difference if difference == difference else zero)
                    by_mismatch += score if difference > 0 else zero
                    by_absence += zero if difference == difference else score
            result[0, f] += slope * by_distance
            result[1, f] += slope * by_mismatch
            result[2, f] += slope * by_absence
    return result


@stored("similar-rows", "points outcome linear metric classes carry")
class MetricNeighbours:
    points: np.ndarray
    """One row for each feature, one column for each donor."""
    outcome: np.ndarray
    linear: np.ndarray
    """For a number, the linear model's guess of each donor's outcome."""
    metric: np.ndarray
    classes: int
    linear_slope: float = 0.0
    """How much of the linear model's difference between a row and its donors is added."""

    def trained(
        self, is_category: np.ndarray, skips: np.ndarray, train: np.ndarray, seed: int
    ) -> "MetricNeighbours":
        """Fit the metric's logarithm by Adam, with the donors at `train` as queries."""
        points, outcome, linear = self.points, self.outcome, self.linear
        rng, queries = np.random.default_rng(seed), np.ascontiguousarray(points.T)
        size = min(2.0, 8 / len(points))
        start = size * np.where(is_category, [[0.0], [0.7], [0.5]], [[3.0], [0.1], [1.0]])
        steps = int(np.clip(len(train) // 16, 4, _MAX_STEPS))
        logs, momentum, second_moment = np.zeros((3, *start.shape))
        slope, guesses = 0.0 if self.classes else 0.5, np.empty(_QUERIES_PER_STEP, np.float32)
        for step in range(1, steps + 1):
            metric = (start * np.exp(logs)).astype(np.float32)
            at = rng.choice(train, len(guesses))
            residuals = outcome - np.float32(slope) * linear
            arguments = queries[at], skips[at], points, metric
            grad = gradient(*arguments, residuals[at], residuals, self.classes > 0, guesses)
            grad *= metric
            momentum = 0.8 * momentum + 0.2 * grad
            second_moment = 0.95 * second_moment + 0.05 * grad**2
            rms = np.sqrt(second_moment / (1 - 0.95**step))
            rate = _LEARNING_RATE * min(1, 2 * (1 - (step - 1) / steps))
            logs -= rate * momentum / (1 - 0.8**step) / (rms + 0.1 * rms.mean() + 1e-12)
            if not self.classes and step % 16 == 0:
                at = rng.choice(train, 4 * _QUERIES_PER_STEP)
                terms = np.stack([outcome, linear])
                near = averages(queries[at], skips[at], points, metric, terms)
                actual, predicted = (terms[:, at] - near[:, :2].T).astype(float)
                slope = (slope + shrinkage_slope(predicted, actual)) / 2
        return replace(self, metric=(start * np.exp(logs)).astype(np.float32), linear_slope=slope)

    def predict(
        self, queries: np.ndarray, linear: np.ndarray, skips: np.ndarray | None = None
    ) -> np.ndarray:
        """For classes, their weights. For a number: the prediction, the donors' unadjusted average,
        their spread about the prediction, and one over their effective number."""
        skips = np.zeros((len(queries), 2), np.int64) if skips is None else skips
        arguments = np.ascontiguousarray(queries), skips, self.points, self.metric
        if self.classes:
            return votes(*arguments, self.outcome.astype(np.uint32), self.classes)
        residuals = self.outcome - np.float32(self.linear_slope) * self.linear
        terms = np.stack([residuals, self.outcome, residuals**2])
        mean, unadjusted, square, concentration = averages(*arguments, terms).T
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        prediction = mean + self.linear_slope * linear
        return np.column_stack([prediction, unadjusted, spread, concentration])


@kernel
def _donor_weights(
    query: np.ndarray, skip: np.ndarray, points: np.ndarray, metric: np.ndarray, out: np.ndarray
) -> None:
    """The donors' weights, which add up to one and fall off about as exp(-distance)."""
    zero, one = np.float32(0), np.float32(1)
    out[:] = 0
    for f in range(len(points)):
        x, slope, step, absent = query[f], metric[0, f], metric[1, f], metric[2, f]
        if x == x:
            for i in range(len(out)):
                difference = abs(x - points[f, i])
                known = slope * difference + (step if difference > 0 else zero)
                out[i] += known if difference == difference else absent
    out[skip[0] : skip[1]] = 1e30
    # Floats that are not negative sort as their bits do, and a minimum of integers vectorizes.
    bits, min_bits = out.view(np.int32), np.int32(2**31 - 1)
    for i in range(len(bits)):
        min_bits = min(min_bits, bits[i])
    nearest, total = np.int32(min_bits).view(np.float32), zero
    for i in range(len(out)):
        weight = one - (out[i] - nearest) * np.float32(1 / 16)
        weight = weight if weight > np.float32(0.1) else zero
        for _ in range(4):
            weight *= weight
        out[i] = weight
        total += weight
    for i in range(len(out)):
        out[i] *= one / total
