"""One column's blend, in two stages.

First the mean or the class shares, the linear model and the neighbours are mixed, on guesses that
were made without the row's own fold. Then trees learn from the row and from those guesses, and are
mixed in by how they do on rows that they did not see.
"""

from typing import NamedTuple

import numpy as np

from impute_dask.learning.blend.similar import MOST_FEATURES, Similar
from impute_dask.learning.learners.boosting import Boosted
from impute_dask.learning.learners.logistic import Logistic, softmax
from impute_dask.learning.learners.mixing import mixed
from impute_dask.table.stored import stored

_MOST_TREE_CLASSES = 8
_FLOOR = 1e-3


class Rows(NamedTuple):
    """What is known of some rows when one column is hidden."""

    values: np.ndarray
    ranks: np.ndarray
    """Both have a column for each predictor, the most telling first."""
    linear: np.ndarray
    error: np.ndarray
    """The linear model's expectation of the column's dimensions, and the first one's error."""

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows._make(part[rows] for part in self)


@stored("column-blend")
class ColumnBlend:
    prior: np.ndarray
    """The mean, or each class's share."""
    limits: tuple[float, float]
    weights: np.ndarray
    """Of the prior, the linear model and the neighbours, if there are any."""
    logistic: Logistic | None = None
    similar: Similar | None = None
    trees: Boosted | None = None
    tree_weight: float = 0.0
    error_slopes: np.ndarray | None = None

    @property
    def is_number(self) -> bool:
        return len(self.prior) == 1

    def __str__(self) -> str:
        names = ["mean" if self.is_number else "mode", "linear", "neighbours"]
        shares = sorted(zip(self.weights.tolist(), names, strict=False), reverse=True)
        text = " + ".join(f"{share:.0%} {name}" for share, name in shares if share >= 0.005)
        return text.removeprefix("100% ") + (", then trees" if self.trees else "")

    def predict(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The guess and its standard error, or the likeliest class and its probability."""
        linear = self.linear(rows)
        near = self.similar.predict(self.points(rows), linear[:, 0]) if self.similar else None
        return self.answer(rows, linear, near)

    def answer(
        self, rows: Rows, linear: np.ndarray, near: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        found = first = mixed(self.members(linear, near), self.weights)
        if self.trees is not None:
            second = self.corrected(*self.examples(rows, linear, near, first), first)
            found = first + self.tree_weight * (second - first)
        if not self.is_number:
            return found.argmax(axis=1), found.max(axis=1)
        signs = self.signs(rows, linear, near, found[:, 0])
        slopes = np.eye(signs.shape[1])[0] if self.error_slopes is None else self.error_slopes
        return np.clip(found[:, 0], *self.limits), signs @ slopes

    def linear(self, rows: Rows) -> np.ndarray:
        if self.logistic is not None:
            return self.logistic.probabilities(stretched(rows.linear), len(self.prior))
        return np.clip(rows.linear[:, :1], *self.limits).astype(float)

    def points(self, rows: Rows) -> np.ndarray:
        """Where the rows lie for the neighbours. Rows with like linear guesses are alike too."""
        guess = np.tanh(rows.linear[:, :1] / 2) / 1.5
        return np.hstack([guess[:, : rows.linear.shape[1] == 1], rows.ranks[:, :MOST_FEATURES]])

    def members(self, linear: np.ndarray, near: np.ndarray | None) -> list[np.ndarray]:
        prior = np.broadcast_to(self.prior, linear.shape)
        return [prior, linear] + ([] if near is None else [near[:, : len(self.prior)]])

    def signs(
        self, rows: Rows, linear: np.ndarray, near: np.ndarray | None, guess: np.ndarray
    ) -> np.ndarray:
        """What may tell how far off the guess of a number is."""
        signs = [np.ones(len(guess)), rows.error, np.abs(guess - linear[:, 0])]
        signs.append(np.sqrt(np.abs(guess - self.limits[0])))
        return np.column_stack(
            signs + ([] if near is None else [near[:, 2], abs(guess - near[:, 0])])
        )

    def examples(
        self, rows: Rows, linear: np.ndarray, near: np.ndarray | None, first: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The trees' inputs, and the scores that they start from."""
        inputs = [rows.values, rows.linear[:, :_MOST_TREE_CLASSES], rows.error[:, None]]
        if near is not None:
            inputs.append(near[:, :_MOST_TREE_CLASSES])
        if self.is_number:
            start = first
            inputs += [first] + ([] if near is None else [near[:, :1] - linear])
        else:
            start = np.log(np.add.reduceat(first, self._heads(), axis=1) + _FLOOR)
        return np.hstack(inputs, dtype=np.float32), start.astype(np.float32)

    def corrected(self, inputs: np.ndarray, start: np.ndarray, first: np.ndarray) -> np.ndarray:
        assert self.trees is not None
        scores = self.trees.scores(inputs, start)
        if self.is_number:
            return scores
        # The trees see the rare classes as one, whose probability is shared out as before.
        last = self._heads()[-1]
        shares, rare = softmax(scores), first[:, last:] + 1e-9
        return np.hstack([shares[:, :-1], shares[:, -1:] * rare / rare.sum(axis=1, keepdims=True)])

    def _heads(self) -> np.ndarray:
        return np.arange(min(len(self.prior), _MOST_TREE_CLASSES))


def stretched(expectations: np.ndarray) -> np.ndarray:
    """The expectations of levels vary little, which a penalty would hold against them."""
    return 3 * expectations.astype(float)
