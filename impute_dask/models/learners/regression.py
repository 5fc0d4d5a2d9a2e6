"""Regularised multinomial logistic regression.

Linear and logistic regression, and draws of their parameters.
"""

import numpy as np

from impute_dask.models.learners.base import FittedLearner, TrainingSet, design, widths
from impute_dask.table.stored import stored

MAX_CLASSES = 128
_BUDGET = 10_000_000
"""Rows x inputs x classes of one fit."""
_STEPS = 60


def softmax(scores: np.ndarray) -> np.ndarray:
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


@stored("logistic", "classes slopes intercepts")
class Logistic:
    classes: np.ndarray
    slopes: np.ndarray
    intercepts: np.ndarray

    @staticmethod
    def affordable_rows(inputs: int, classes: int) -> int:
        return max(_BUDGET // (inputs * min(classes, MAX_CLASSES)), 2_000)

    @classmethod
    def fit(cls, inputs: np.ndarray, labels: np.ndarray) -> "Logistic":
        """Labels are level codes, commonest first. Inputs should have about unit variance."""
        # SciPy takes a third of a second to import, which tables of numbers need not pay.
        from scipy.optimize import minimize

        is_common = labels <= max(MAX_CLASSES - 1, labels.min())
        inputs, labels = inputs[is_common], labels[is_common]
        classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        # Single precision halves the time, and hides how the sums behind the inputs were rounded.
        design = np.vstack([inputs.T, np.ones(len(inputs))]).astype(np.float32).astype(float)
        rows, shape = np.arange(len(index)), (len(classes), len(design))
        penalty = np.append(np.full(inputs.shape[1], max(1.0, inputs.shape[1] / 20)), 1e-3)

        # In coordinates that whiten a bound on the Hessian, a few dozen steps are enough.
        bound = design @ design.T / (2 * len(classes)) + np.diag(penalty)
        whiten = np.linalg.inv(np.linalg.cholesky(bound))
        start, design = np.zeros(shape), design.astype(np.float32)
        start[:, -1] = np.log(counts / counts.max())

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = start + flat.reshape(shape) @ whiten
            scores = weights.astype(np.float32) @ design
            scores -= scores.max(axis=0)
            own = scores[index, rows].sum(dtype=float)
            totals = np.exp(scores, out=scores).sum(axis=0)
            scores /= totals
            scores[index, rows] -= 1
            gradient = (scores @ design.T + weights * penalty) @ whiten.T
            return np.log(totals).sum(dtype=float) - own + np.sum(
                weights**2 * penalty
            ) / 2, gradient.ravel()

        options = {"maxiter": _STEPS, "ftol": 1e-5}
        found = minimize(loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options)
        weights = start + found.x.reshape(shape) @ whiten
        return cls(classes, weights[:, :-1].T.copy(), weights[:, -1].copy())

    def probabilities(self, inputs: np.ndarray, classes: int) -> np.ndarray:
        """For each row, the probability of each of the codes below `classes`."""
        found = np.zeros((len(inputs), classes))
        found[:, self.classes] = softmax(inputs @ self.slopes + self.intercepts)
        return found

    def likeliest(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class, and its probability."""
        shares = softmax(inputs @ self.slopes + self.intercepts)
        return self.classes[shares.argmax(axis=1)], shares.max(axis=1)


_RIDGE = 1e-3
_LEVEL_RIDGE = 0.5
"""In rows. It keeps the draws for a level that no observed row has within a few residuals."""


@stored("line", "levels slopes noise")
class LinearRegression(FittedLearner):
    levels: np.ndarray
    slopes: np.ndarray
    """The intercept comes first."""
    noise: float

    @staticmethod
    def terms(inputs: np.ndarray, levels: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        """The rows whose Gram matrix `solve` takes."""
        return np.column_stack([np.ones(len(outcome)), design(inputs, levels), outcome])

    @classmethod
    def solve(
        cls, gram: np.ndarray, levels: np.ndarray, shocks: np.ndarray | None = None
    ) -> "LinearRegression":
        """Least squares; with standard normal `normal_draws`, a draw from the posterior (Rubin, 1987)."""
        products, cross = gram[:-1, :-1], gram[:-1, -1]
        ridges = np.repeat(np.where(levels > 0, _LEVEL_RIDGE, _RIDGE), widths(levels))
        ridges = np.append(0, ridges + 1e-10 * np.diag(products)[1:])
        root = np.linalg.inv(np.linalg.cholesky(products + np.diag(ridges)))
        slopes = root.T @ (root @ cross)
        squares = max(gram[-1, -1] - 2 * slopes @ cross + slopes @ products @ slopes, 0.0)
        freedom = max(gram[0, 0] - len(slopes), 1)
        if shocks is None:
            return cls(levels, slopes, float(np.sqrt(squares / freedom)))

        from scipy.special import chdtri, ndtr

        # With two more degrees of freedom the drawn variance is unbiased, and so are small tables'
        # slopes: too much noise in the fills would flatten them.
        noise = float(np.sqrt(squares / chdtri(freedom + 2, ndtr(shocks[-1]))))
        return cls(levels, slopes + noise * root.T @ shocks[:-1], noise)

    def pulls(self, terms: np.ndarray, bootstrap_noise: np.ndarray) -> np.ndarray:
        """The Gram matrix of each row's pull on the slopes and on the noise, and of its luck."""
        misses = terms[:, -1] - terms[:, :-1] @ self.slopes
        scores = np.column_stack(
            [terms[:, :-1] * misses[:, None], misses**2 - self.noise**2, bootstrap_noise]
        )
        return scores.T @ scores

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return design(inputs, self.levels) @ self.slopes[1:, None] + self.slopes[0]


def normal_draws(pulls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Independent standard normal numbers that lean the way the lucky rows pull.

    The sum of the pulls times their luck is normal, with the pulls' own Gram matrix as covariance.
    A little fresh noise covers the directions in which no row pulls.
    """
    covariance, total = pulls[:-1, :-1], pulls[:-1, -1]
    extra = 1e-6 * np.diag(covariance) + 1e-9
    root = np.linalg.cholesky(covariance + np.diag(extra))
    return np.linalg.solve(root, total + np.sqrt(extra) * rng.standard_normal(len(extra)))


@stored("odds", "levels logistic classes")
class LogisticRegression(FittedLearner):
    levels: np.ndarray
    logistic: Logistic
    classes: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.logistic.probabilities(design(inputs, self.levels), self.classes)


def fit_regression(training: TrainingSet) -> tuple[FittedLearner, np.ndarray]:
    levels = training.levels
    if training.classes:
        inputs, labels = training.resampled()
        most = 4 * Logistic.affordable_rows(max(inputs.shape[1], 1), training.classes)
        odds = LogisticRegression(
            levels, Logistic.fit(inputs[:most], labels[:most]), training.classes
        )
        return odds, np.full(len(training.outcome), np.nan)
    terms = LinearRegression.terms(training.inputs, levels, training.outcome)
    line = LinearRegression.solve(gram := terms.T @ terms, levels)
    if training.bootstrap_noise is not None:
        line = LinearRegression.solve(
            gram, levels, normal_draws(line.pulls(terms, training.bootstrap_noise), training.rng)
        )
    return line, terms[:, :-1] @ line.slopes
