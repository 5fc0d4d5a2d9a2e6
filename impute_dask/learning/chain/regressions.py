"""Linear and logistic regression, and draws of their parameters."""

import numpy as np

from impute_dask.learning.chain.lesson import Lesson, Predictor, design, widths
from impute_dask.learning.logistic import Logistic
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
    def gram(inputs: np.ndarray, levels: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        terms = np.column_stack([np.ones(len(outcome)), design(inputs, levels), outcome])
        return terms.T @ terms

    @classmethod
    def solve(cls, gram: np.ndarray, levels: np.ndarray, rng: np.random.Generator | None) -> "Line":
        """Least squares; with `rng`, a draw from the posterior under a flat prior (Rubin, 1987)."""
        products, cross = gram[:-1, :-1], gram[:-1, -1]
        ridges = np.repeat(np.where(levels > 0, _LEVEL_RIDGE, _RIDGE), widths(levels))
        ridges = np.append(0, ridges + 1e-10 * np.diag(products)[1:])
        root = np.linalg.inv(np.linalg.cholesky(products + np.diag(ridges)))
        slopes = root.T @ (root @ cross)
        squares = max(gram[-1, -1] - 2 * slopes @ cross + slopes @ products @ slopes, 0.0)
        freedom = max(gram[0, 0] - len(slopes), 1)
        noise = float(np.sqrt(squares / (freedom if rng is None else rng.chisquare(freedom))))
        if rng is not None:
            slopes = slopes + noise * root.T @ rng.standard_normal(len(slopes))
        return cls(levels, slopes, noise)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return design(inputs, self.levels) @ self.slopes[1:, None] + self.slopes[0]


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
    gram = Line.gram(lesson.inputs, levels, lesson.outcome)
    line = Line.solve(gram, levels, lesson.rng if lesson.is_draw else None)
    return line, line.predict(lesson.inputs)[:, 0]
