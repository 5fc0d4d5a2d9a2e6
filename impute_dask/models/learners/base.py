"""How to weigh several predictions of the same cells.

What the loop asks of a learner.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import e, factorial
from statistics import NormalDist

import numpy as np

from impute_dask.models.features import MAX_INDICATORS


def loss(predictions: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Each row's squared error: of a number (one column), or of class probabilities (Brier's)."""
    if predictions.shape[1] == 1:
        return (predictions[:, 0] - outcome) ** 2
    own = predictions[np.arange(len(outcome)), outcome.astype(np.int64)]
    return np.einsum("ij,ij->i", predictions, predictions) - 2 * own + 1


def mixed(members: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    total = np.zeros(members[0].shape)
    for weight, member in zip(weights, members, strict=True):
        if weight:
            total += weight * member
    return total


def best_weights(members: list[np.ndarray], outcome: np.ndarray) -> np.ndarray:
    """The shares, adding up to one, whose mixture has the least loss."""
    is_class = members[0].shape[1] > 1
    truth = outcome[:, None] == np.arange(members[0].shape[1]) if is_class else outcome[:, None]
    errors = np.stack([(member - truth).ravel() for member in members])
    products = errors @ errors.T
    products += np.diag(np.diag(products)) / len(outcome) + 1e-12 * np.eye(len(members))
    weights, used = np.zeros(len(members)), list(range(len(members)))
    while (shares := np.linalg.solve(products[np.ix_(used, used)], np.ones(len(used)))).min() < 0:
        del used[shares.argmin()]
    weights[used] = shares / shares.sum()
    return weights.round(6)


def nonnegative_fit(inputs: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Least squares without negative slopes, by dropping the inputs that would get one."""
    slopes, used = np.zeros(inputs.shape[1]), list(range(inputs.shape[1]))
    while used and (found := np.linalg.lstsq(inputs[:, used], outcome, rcond=1e-5)[0]).min() < 0:
        del used[found.argmin()]
    slopes[used] = found if used else 0
    return slopes


_MIN_TO_CHECK = 25
_POISSON_STEPS = [
    NormalDist().inv_cdf(p) for p in np.cumsum([1 / e / factorial(k) for k in range(9)])
]


class FittedLearner(ABC):
    @abstractmethod
    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """For each row, a number (one column) or the probability of each class."""

    def real_rows(self) -> int:
        """How many rows of the data it holds."""
        return 0


@dataclass(frozen=True)
class TrainingSet:
    """The rows that have one column, with their other gaps filled."""

    inputs: np.ndarray
    """Numbers in standard deviations, and level codes."""
    levels: np.ndarray
    """For each input, its number of levels, or 0."""
    outcome: np.ndarray
    classes: int
    """0 for a number, and otherwise at least 2."""
    bootstrap_noise: np.ndarray | None
    """For draws, a standard normal number for each row: how much more than usual it weighs. All of
    a sweep's equations share it, since they describe the same relations and must err together."""
    rng: np.random.Generator

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each row counts. For draws this is a Poisson bootstrap, which stands in for a
        draw of the parameters where no posterior is known."""
        counts = np.searchsorted(
            _POISSON_STEPS, [] if self.bootstrap_noise is None else self.bootstrap_noise
        )
        return counts if counts.any() else np.ones(len(self.outcome), np.int64)

    def resampled(self) -> tuple[np.ndarray, np.ndarray]:
        """The design and the labels of the rows, each as often as it counts, in random order."""
        rows = self.rng.permutation(np.repeat(np.arange(len(self.counts)), self.counts))
        return design(self.inputs[rows], self.levels), self.outcome[rows].astype(np.int64)

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows to train on, and a fifth to check on. Of very few rows, all do both."""
        rows = self.rng.permutation(np.flatnonzero(self.counts))
        cut = len(rows) // 5
        return (rows[cut:], rows[:cut]) if len(rows) >= _MIN_TO_CHECK else (rows, rows)

    def guesses(self, predictor: FittedLearner, rows: np.ndarray) -> np.ndarray:
        guesses = np.full(len(self.outcome), np.nan)
        guesses[rows] = predictor.predict(self.inputs[rows])[:, 0]
        return guesses

    def prefers(self, rival: FittedLearner, regression: FittedLearner, check: np.ndarray) -> bool:
        """A rival leaves only the `check` rows as donors, so it must gain clearly on them."""
        inputs, outcome = self.inputs[check], self.outcome[check]
        gains = loss(regression.predict(inputs), outcome) - loss(rival.predict(inputs), outcome)
        return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)))

    def seed(self) -> int:
        return int(self.rng.integers(2**31))


Learner = Callable[[TrainingSet], tuple[FittedLearner, np.ndarray]]
"""Also gives its guess for each row of the lesson, or NaN where it has none that is as poor as a
new row's would be. Donors are matched on these, and out-of-bag error comes from them."""


def single(inputs: np.ndarray) -> np.ndarray:
    """The inputs as trees take them. Rounding also hides how the sums behind them were ordered."""
    return np.ascontiguousarray(np.clip(inputs, -1e30, 1e30), np.float32)


def widths(levels: np.ndarray) -> np.ndarray:
    return np.clip(levels - 1, 1, MAX_INDICATORS)


def design(inputs: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The inputs with an indicator for each level but the commonest."""
    if not levels.any():
        return inputs
    own = widths(levels)
    sources = np.repeat(np.arange(len(levels)), own)
    codes = np.arange(len(sources)) - np.repeat(np.cumsum(own) - own, own) + 1
    cells = inputs[:, sources]
    return np.where(levels[sources] > 0, np.minimum(cells, MAX_INDICATORS) == codes, cells)
