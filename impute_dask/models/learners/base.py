"""What all learners share: their interface, training set, design matrix and loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import e, factorial
from statistics import NormalDist

import numpy as np

from impute_dask.models.features import indicator_widths, one_hot

_MIN_ROWS_TO_VALIDATE = 25
_POISSON_THRESHOLDS = [
    NormalDist().inv_cdf(p) for p in np.cumsum([1 / e / factorial(k) for k in range(9)])
]
"""They turn a standard normal number into a Poisson(1) count."""


def loss(predictions: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Each row's squared error for a number (one column), or Brier score for classes."""
    if predictions.shape[1] == 1:
        return (predictions[:, 0] - outcome) ** 2
    correct = predictions[np.arange(len(outcome)), outcome.astype(np.int64)]
    return np.einsum("ij,ij->i", predictions, predictions) - 2 * correct + 1


class FittedLearner(ABC):
    @abstractmethod
    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """For each row, a number (one column) or the probability of each class."""

    def real_rows(self) -> int:
        """How many rows of the data it holds."""
        return 0


@dataclass(frozen=True)
class TrainingSet:
    """The rows that observe one column, with their other gaps filled."""

    inputs: np.ndarray
    """Numbers in standard deviations, and level codes."""
    levels: np.ndarray
    """For each input, its number of levels, or 0."""
    outcome: np.ndarray
    classes: int
    """0 for a number, and otherwise at least 2."""
    bootstrap_noise: np.ndarray | None
    """For draws, a standard normal number for each row, which sets its bootstrap weight. All of a
    sweep's equations share it, since they describe the same relations and must err together."""
    rng: np.random.Generator

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each row counts. For draws this is a Poisson bootstrap, which stands in for a
        draw of the parameters where no posterior is known."""
        noise = np.empty(0) if self.bootstrap_noise is None else self.bootstrap_noise
        counts = np.searchsorted(_POISSON_THRESHOLDS, noise)
        return counts if counts.any() else np.ones(len(self.outcome), np.int64)

    def resampled(self) -> tuple[np.ndarray, np.ndarray]:
        """The design matrix and the labels of the bootstrap sample, in random order."""
        rows = self.rng.permutation(np.repeat(np.arange(len(self.counts)), self.counts))
        return design_matrix(self.inputs[rows], self.levels), self.outcome[rows].astype(np.int64)

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Training rows, and a fifth for validation. Of very few rows, all do both."""
        rows = self.rng.permutation(np.flatnonzero(self.counts))
        cut = len(rows) // 5
        return (rows[cut:], rows[:cut]) if len(rows) >= _MIN_ROWS_TO_VALIDATE else (rows, rows)

    def predictions(self, model: FittedLearner, rows: np.ndarray) -> np.ndarray:
        """The model's number for these rows. NaN for the others, and for classes."""
        predictions = np.full(len(self.outcome), np.nan)
        if not self.classes:
            predictions[rows] = model.predict(self.inputs[rows])[:, 0]
        return predictions

    def prefers(self, model: FittedLearner, baseline: FittedLearner, rows: np.ndarray) -> bool:
        """The model leaves only these validation rows as donors, so it must gain clearly."""
        inputs, outcome = self.inputs[rows], self.outcome[rows]
        return is_better(model.predict(inputs), baseline.predict(inputs), outcome, 2)

    def seed(self) -> int:
        return int(self.rng.integers(2**31))


Learner = Callable[[TrainingSet], tuple[FittedLearner, np.ndarray]]
"""Also returns a prediction for each training row, or NaN where it has none that is free of
overfitting. Predictive mean matching and the out-of-bag error use these."""


def is_better(new: np.ndarray, baseline: np.ndarray, outcome: np.ndarray, z: float) -> bool:
    """A paired z-test: whether the new predictions lower the loss by `z` standard errors."""
    gains = loss(baseline, outcome) - loss(new, outcome)
    return bool(gains.mean() > z * gains.std() / np.sqrt(len(gains)))


def as_float32(inputs: np.ndarray) -> np.ndarray:
    """The inputs as trees take them. Rounding also hides how the sums behind them were ordered."""
    return np.ascontiguousarray(np.clip(inputs, -1e30, 1e30), np.float32)


def design_matrix(inputs: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The inputs with their categories dummy-coded."""
    return one_hot(inputs.T, levels > 0, indicator_widths(levels), drop_first=True).T
