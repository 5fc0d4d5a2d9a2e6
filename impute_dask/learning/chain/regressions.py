"""Linear and logistic regression, and draws of their parameters."""

import numpy as np

from impute_dask.learning.chain.lesson import Lesson, Predictor, design, widths
from impute_dask.learning.learners.logistic import Logistic
from impute_dask.table.stored import stored

_RIDGE = 1e-3
_LEVEL_RIDGE = 0.5
"""In rows. It keeps the draws for a level that no observed row has within a few residuals."""


@stored("line")
class Line(Predictor):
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
    ) -> "Line":
        """Least squares; with standard normal `shocks`, a draw from the posterior (Rubin, 1987)."""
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

    def pulls(self, terms: np.ndarray, luck: np.ndarray) -> np.ndarray:
        """The Gram matrix of each row's pull on the slopes and on the noise, and of its luck."""
        misses = terms[:, -1] - terms[:, :-1] @ self.slopes
        scores = np.column_stack([terms[:, :-1] * misses[:, None], misses**2 - self.noise**2, luck])
        return scores.T @ scores

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return design(inputs, self.levels) @ self.slopes[1:, None] + self.slopes[0]


def shocks(pulls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Independent standard normal numbers that lean the way the lucky rows pull.

    The sum of the pulls times their luck is normal, with the pulls' own Gram matrix as covariance.
    A little fresh noise covers the directions in which no row pulls.
    """
    covariance, total = pulls[:-1, :-1], pulls[:-1, -1]
    extra = 1e-6 * np.diag(covariance) + 1e-9
    root = np.linalg.cholesky(covariance + np.diag(extra))
    return np.linalg.solve(root, total + np.sqrt(extra) * rng.standard_normal(len(extra)))


@stored("odds")
class Odds(Predictor):
    levels: np.ndarray
    logistic: Logistic
    classes: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.logistic.probabilities(design(inputs, self.levels), self.classes)


def regress(lesson: Lesson) -> tuple[Predictor, np.ndarray]:
    levels = lesson.levels
    if lesson.classes:
        inputs, labels = lesson.resampled()
        most = 4 * Logistic.affordable_rows(max(inputs.shape[1], 1), lesson.classes)
        odds = Odds(levels, Logistic.fit(inputs[:most], labels[:most]), lesson.classes)
        return odds, np.full(len(lesson.outcome), np.nan)
    terms = Line.terms(lesson.inputs, levels, lesson.outcome)
    line = Line.solve(gram := terms.T @ terms, levels)
    if lesson.luck is not None:
        line = Line.solve(gram, levels, shocks(line.pulls(terms, lesson.luck), lesson.rng))
    return line, terms[:, :-1] @ line.slopes
