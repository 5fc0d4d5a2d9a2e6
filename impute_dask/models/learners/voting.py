"""Four classifiers that vote: neighbours, a support vector machine, naive Bayes and logistic."""

import numpy as np

from impute_dask.models.features import indicator_widths
from impute_dask.models.learners.base import FittedLearner, TrainingSet, design_matrix
from impute_dask.models.learners.regression import Logistic, fit_regression, softmax
from impute_dask.table.stored import stored
from impute_dask.threads import blocks

_MAX_ROWS = 4_000
"""Of the neighbours and of the support vector machine."""
_LANDMARKS = 128
_QUERIES_AT_ONCE = 512
_MIN_VARIANCE = 0.01


@stored("neighbour-voter", "points labels classes")
class NeighboursClassifier(FittedLearner):
    points: np.ndarray
    labels: np.ndarray
    classes: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        k = int(np.clip(np.sqrt(len(self.points)) / 2, 1, 25))
        votes = np.zeros((len(inputs), self.classes))
        for part in blocks(len(inputs), _QUERIES_AT_ONCE):
            nearest = np.argpartition(_squared_distances(inputs[part], self.points), k - 1)[:, :k]
            np.add.at(votes[part], (np.arange(len(nearest))[:, None], self.labels[nearest]), 1 / k)
        return votes


@stored("support-vector-voter", "landmarks slopes platt classes")
class SupportVectors(FittedLearner):
    """A support vector machine: an RBF kernel by the Nystroem approximation, and Platt scaling."""

    landmarks: np.ndarray
    slopes: np.ndarray
    platt: Logistic
    classes: int

    @classmethod
    def fit(cls, inputs: np.ndarray, labels: np.ndarray, classes: int) -> "SupportVectors":
        from sklearn.svm import LinearSVC

        landmarks = inputs[:_LANDMARKS]
        sizes, axes = np.linalg.eigh(cls._kernel(landmarks, landmarks).astype(float))
        whiten = (axes / np.sqrt(np.maximum(sizes, 1e-3))) @ axes.T
        similarity = cls._kernel(inputs, landmarks)
        slopes = whiten @ LinearSVC(dual=False, tol=1e-2).fit(similarity @ whiten, labels).coef_.T
        return cls(landmarks, slopes, Logistic.fit(similarity @ slopes, labels), classes)

    @staticmethod
    def _kernel(inputs: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        bandwidth = np.float32(landmarks.var(axis=0).sum() + 0.1)
        return np.exp(-_squared_distances(inputs, landmarks) / bandwidth)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        margins = self._kernel(inputs, self.landmarks) @ self.slopes
        return self.platt.probabilities(margins, self.classes)


@stored("naive-bayes-voter", "constants slopes curvatures")
class NaiveBayes(FittedLearner):
    """Normal for numbers, and Bernoulli for the indicators of levels. Both are quadratic scores."""

    constants: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray

    @classmethod
    def fit(
        cls, inputs: np.ndarray, labels: np.ndarray, classes: int, is_level: np.ndarray
    ) -> "NaiveBayes":
        members = (labels == np.arange(classes)[:, None]).astype(float)
        sizes = members.sum(axis=1)
        # Smoothing: each class also gets one average row, so that no probability is 0 or 1.
        means, squares = (
            (members @ x + x.mean(axis=0)) / (sizes[:, None] + 1) for x in (inputs, inputs**2)
        )
        variances, shares = squares - means**2 + _MIN_VARIANCE, np.clip(means, 1e-4, 1 - 1e-4)
        normal = -(means**2 / variances + np.log(variances)) / 2
        return cls(
            np.log(sizes + 1e-30) + np.where(is_level, np.log(1 - shares), normal).sum(axis=1),
            np.where(is_level, np.log(shares / (1 - shares)), means / variances).T,
            np.where(is_level, 0, -0.5 / variances).T,
        )

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return softmax(self.constants + inputs @ self.slopes + inputs**2 @ self.curvatures)


@stored("ballot", "levels logistic others is_hard rows")
class VotingClassifier(FittedLearner):
    levels: np.ndarray
    logistic: FittedLearner
    others: list[FittedLearner]
    """These take the design matrix, and not the level codes."""
    is_hard: bool
    rows: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        expanded = design_matrix(inputs, self.levels)
        others = [voter.predict(expanded) for voter in self.others]
        votes = np.stack([self.logistic.predict(inputs), *others])
        if not self.is_hard:
            return votes.mean(axis=0)
        # The probabilities count for less than one vote, so they only break ties.
        counts = (votes.argmax(axis=2)[..., None] == np.arange(votes.shape[2])).sum(axis=0)
        return (counts + votes.mean(axis=0) / 2) / (len(votes) + 0.5)

    def real_rows(self) -> int:
        return self.rows


def fit_voting(training: TrainingSet, is_hard: bool) -> tuple[FittedLearner, np.ndarray]:
    """A voting classifier for a category, and a linear regression for a number."""
    regression, guesses = fit_regression(training)
    (inputs, labels), classes = training.resampled(), training.classes
    subsample = inputs[:_MAX_ROWS], labels[:_MAX_ROWS], classes
    if not classes or not np.ptp(subsample[1]):
        return regression, guesses
    is_level = np.repeat(training.levels > 0, indicator_widths(training.levels))
    others = [
        NeighboursClassifier(*subsample),
        SupportVectors.fit(*subsample),
        NaiveBayes.fit(inputs, labels, classes, is_level),
    ]
    rows = len(subsample[0])
    return VotingClassifier(training.levels, regression, others, is_hard, rows), guesses


def _squared_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Rounded, so that equal ones are equal in any batch."""
    query_norms, norms = (np.einsum("ij,ij->i", part, part) for part in (queries, points))
    return (query_norms[:, None] + norms - 2 * queries @ points.T + 1).astype(np.float32) - 1
