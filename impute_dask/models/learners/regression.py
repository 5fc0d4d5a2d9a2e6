"""Linear and logistic regression, and draws of their parameters. The constants are empirical."""

import numpy as np

from impute_dask.models.features import indicator_widths
from impute_dask.models.learners.base import FittedLearner, TrainingSet, design_matrix
from impute_dask.models.linalg import whitening
from impute_dask.table.stored import stored

_MAX_CLASSES = 128
_MAX_FIT_CELLS = 10_000_000
"""Rows x inputs x classes of one fit."""
_MAX_STEPS = 60
_RIDGE = 1e-3
_LEVEL_RIDGE = 0.5
"""In rows. It keeps the draws for a level that no observed row has within a few residuals."""


def softmax(scores: np.ndarray) -> np.ndarray:
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


@stored("logistic", "classes slopes intercepts")
class Logistic:
    """Multinomial logistic regression with an L2 penalty, fitted by preconditioned L-BFGS."""

    classes: np.ndarray
    slopes: np.ndarray
    intercepts: np.ndarray

    @staticmethod
    def affordable_rows(inputs: int, classes: int) -> int:
        return max(_MAX_FIT_CELLS // (inputs * min(classes, _MAX_CLASSES)), 2_000)

    @classmethod
    def fit(cls, inputs: np.ndarray, labels: np.ndarray) -> "Logistic":
        """Labels are level codes, commonest first. Inputs should have about unit variance."""
        # SciPy takes a third of a second to import, which tables of numbers need not pay.
        from scipy.optimize import minimize

        is_common = labels <= max(_MAX_CLASSES - 1, labels.min())
        inputs, labels = inputs[is_common], labels[is_common]
        classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        # Single precision halves the time, and hides how the sums behind the inputs were rounded.
        design = np.vstack([inputs.T, np.ones(len(inputs))]).astype(np.float32).astype(float)
        rows, shape = np.arange(len(index)), (len(classes), len(design))
        penalty = np.append(np.full(inputs.shape[1], max(1.0, inputs.shape[1] / 20)), 1e-3)

        # In coordinates that whiten a bound on the Hessian, a few dozen steps are enough.
        bound = design @ design.T / (2 * len(classes)) + np.diag(penalty)
        whiten = whitening(bound)
        start, design = np.zeros(shape), design.astype(np.float32)
        start[:, -1] = np.log(counts / counts.max())

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = start + flat.reshape(shape) @ whiten
            scores = weights.astype(np.float32) @ design
            scores -= scores.max(axis=0)
            correct = scores[index, rows].sum(dtype=float)
            totals = np.exp(scores, out=scores).sum(axis=0)
            scores /= totals
            scores[index, rows] -= 1
            gradient = (scores @ design.T + weights * penalty) @ whiten.T
            log_loss = np.log(totals).sum(dtype=float) - correct
            return log_loss + np.sum(weights**2 * penalty) / 2, gradient.ravel()

        options = {"maxiter": _MAX_STEPS, "ftol": 1e-5}
        result = minimize(loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options)
        weights = start + result.x.reshape(shape) @ whiten
        return cls(classes, weights[:, :-1].T.copy(), weights[:, -1].copy())

    def probabilities(self, inputs: np.ndarray, classes: int) -> np.ndarray:
        """For each row, the probability of each of the codes below `classes`."""
        shares = np.zeros((len(inputs), classes))
        shares[:, self.classes] = softmax(inputs @ self.slopes + self.intercepts)
        return shares

    def likeliest(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class, and its probability."""
        shares = softmax(inputs @ self.slopes + self.intercepts)
        return self.classes[shares.argmax(axis=1)], shares.max(axis=1)


@stored("line", "levels slopes noise")
class LinearRegression(FittedLearner):
    levels: np.ndarray
    slopes: np.ndarray
    """The intercept comes first."""
    noise: float
    """The residual standard deviation."""

    @staticmethod
    def terms(inputs: np.ndarray, levels: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        """The rows whose Gram matrix `solve` takes."""
        return np.column_stack([np.ones(len(outcome)), design_matrix(inputs, levels), outcome])

    @classmethod
    def solve(
        cls, gram: np.ndarray, levels: np.ndarray, draws: np.ndarray | None = None
    ) -> "LinearRegression":
        """Ridge regression. With standard normal `draws`, a draw from the posterior of the Bayesian
        linear regression (Rubin, 1987)."""
        products, cross = gram[:-1, :-1], gram[:-1, -1]
        ridges = np.repeat(np.where(levels > 0, _LEVEL_RIDGE, _RIDGE), indicator_widths(levels))
        ridges = np.append(0, ridges + 1e-10 * np.diag(products)[1:])
        root = whitening(products + np.diag(ridges))
        slopes = root.T @ (root @ cross)
        squares = max(gram[-1, -1] - 2 * slopes @ cross + slopes @ products @ slopes, 0.0)
        freedom = max(gram[0, 0] - len(slopes), 1)
        if draws is None:
            return cls(levels, slopes, float(np.sqrt(squares / freedom)))

        from scipy.special import chdtri, ndtr

        # With two more degrees of freedom the drawn variance is unbiased, and so are small tables'
        # slopes: too much noise in the fills would flatten them.
        noise = float(np.sqrt(squares / chdtri(freedom + 2, ndtr(draws[-1]))))
        return cls(levels, slopes + noise * root.T @ draws[:-1], noise)

    def score_gram(self, terms: np.ndarray, bootstrap_noise: np.ndarray) -> np.ndarray:
        """The Gram matrix of the rows' scores (gradients of the likelihood) and bootstrap noise."""
        residuals = terms[:, -1] - terms[:, :-1] @ self.slopes
        of_slopes, of_variance = terms[:, :-1] * residuals[:, None], residuals**2 - self.noise**2
        scores = np.column_stack([of_slopes, of_variance, bootstrap_noise])
        return scores.T @ scores

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return design_matrix(inputs, self.levels) @ self.slopes[1:, None] + self.slopes[0]


def normal_draws(score_gram: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Independent standard normal numbers, from a wild bootstrap of the scores.

    The sum of the scores times their rows' bootstrap noise is normal, with the scores' Gram matrix
    as covariance. A little fresh noise covers the directions in which all scores are zero.
    """
    covariance, total = score_gram[:-1, :-1], score_gram[:-1, -1]
    jitter = 1e-6 * np.diag(covariance) + 1e-9
    root = np.linalg.cholesky(covariance + np.diag(jitter))
    return np.linalg.solve(root, total + np.sqrt(jitter) * rng.standard_normal(len(jitter)))


@stored("odds", "levels logistic classes")
class LogisticRegression(FittedLearner):
    levels: np.ndarray
    logistic: Logistic
    classes: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.logistic.probabilities(design_matrix(inputs, self.levels), self.classes)


def fit_regression(training: TrainingSet) -> tuple[FittedLearner, np.ndarray]:
    levels, classes = training.levels, training.classes
    if classes:
        inputs, labels = training.resampled()
        rows = 4 * Logistic.affordable_rows(max(inputs.shape[1], 1), classes)
        logistic = Logistic.fit(inputs[:rows], labels[:rows])
        return LogisticRegression(levels, logistic, classes), np.full(len(training.outcome), np.nan)
    terms = LinearRegression.terms(training.inputs, levels, training.outcome)
    model = LinearRegression.solve(gram := terms.T @ terms, levels)
    if training.bootstrap_noise is not None:
        draws = normal_draws(model.score_gram(terms, training.bootstrap_noise), training.rng)
        model = LinearRegression.solve(gram, levels, draws)
    return model, terms[:, :-1] @ model.slopes
