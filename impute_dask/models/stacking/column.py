"""One column's blend, in two stages.

First the mean or the class shares, the linear model and the neighbours are mixed, on guesses that
were made without the row's own fold. Then trees learn from the row and from those guesses, and are
mixed in by how they do on rows that they did not see.

Fits one column's blend. A model joins it only by lowering the loss on rows it has not seen.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from impute_dask.models.learners.base import best_weights, loss, mixed, nonnegative_fit
from impute_dask.models.learners.boosting import BoostedTrees, Examples
from impute_dask.models.learners.regression import Logistic, softmax
from impute_dask.models.stacking.neighbours import MAX_FEATURES, MetricNeighbours
from impute_dask.table.stored import stored

_MAX_TREE_CLASSES = 8
_FLOOR = 1e-3


class ColumnInputs(NamedTuple):
    """What is known of some rows when one column is hidden."""

    values: np.ndarray
    ranks: np.ndarray
    """Both have a column for each predictor, the most telling first."""
    linear: np.ndarray
    error: np.ndarray
    """The linear model's expectation of the column's dimensions, and the first one's error."""

    def take(self, rows: np.ndarray | slice) -> "ColumnInputs":
        return ColumnInputs._make(part[rows] for part in self)


@stored("column-blend", "prior limits weights logistic similar trees tree_weight error_slopes")
class ColumnStack:
    prior: np.ndarray
    """The mean, or each class's share."""
    limits: tuple[float, float]
    weights: np.ndarray
    """Of the prior, the linear model and the neighbours, if there are any."""
    logistic: Logistic | None = None
    similar: MetricNeighbours | None = None
    trees: BoostedTrees | None = None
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

    def predict(self, rows: ColumnInputs) -> tuple[np.ndarray, np.ndarray]:
        """The guess and its standard error, or the likeliest class and its probability."""
        linear = self.linear(rows)
        near = self.similar.predict(self.points(rows), linear[:, 0]) if self.similar else None
        return self.answer(rows, linear, near)

    def answer(
        self, rows: ColumnInputs, linear: np.ndarray, near: np.ndarray | None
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

    def linear(self, rows: ColumnInputs) -> np.ndarray:
        if self.logistic is not None:
            return self.logistic.probabilities(stretched(rows.linear), len(self.prior))
        return np.clip(rows.linear[:, :1], *self.limits).astype(float)

    def points(self, rows: ColumnInputs) -> np.ndarray:
        """Where the rows lie for the neighbours. Rows with like linear guesses are alike too."""
        guess = np.tanh(rows.linear[:, :1] / 2) / 1.5
        return np.hstack([guess[:, : rows.linear.shape[1] == 1], rows.ranks[:, :MAX_FEATURES]])

    def members(self, linear: np.ndarray, near: np.ndarray | None) -> list[np.ndarray]:
        prior = np.broadcast_to(self.prior, linear.shape)
        return [prior, linear] + ([] if near is None else [near[:, : len(self.prior)]])

    def signs(
        self, rows: ColumnInputs, linear: np.ndarray, near: np.ndarray | None, guess: np.ndarray
    ) -> np.ndarray:
        """What may tell how far off the guess of a number is."""
        signs = [np.ones(len(guess)), rows.error, np.abs(guess - linear[:, 0])]
        signs.append(np.sqrt(np.abs(guess - self.limits[0])))
        return np.column_stack(
            signs + ([] if near is None else [near[:, 2], abs(guess - near[:, 0])])
        )

    def examples(
        self, rows: ColumnInputs, linear: np.ndarray, near: np.ndarray | None, first: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The trees' inputs, and the scores that they start from."""
        inputs = [rows.values, rows.linear[:, :_MAX_TREE_CLASSES], rows.error[:, None]]
        if near is not None:
            inputs.append(near[:, :_MAX_TREE_CLASSES])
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
        return np.arange(min(len(self.prior), _MAX_TREE_CLASSES))


def stretched(expectations: np.ndarray) -> np.ndarray:
    """The expectations of levels vary little, which a penalty would hold against them."""
    return 3 * expectations.astype(float)


FOLDS = 10
_MIN_FOR_NEIGHBOURS = 40
_SCREENED_ROWS = 3_000
_MIN_FOR_ERROR_MODEL = 100
_MIN_EVIDENCE = 0.8
"""By so many standard errors a blend must beat the mean or mode, or that is used alone."""


class Budget(NamedTuple):
    """What a column's fit may try."""

    donors: int
    rounds: int
    least_gain: float
    """The share of the loss that neighbours or trees must remove to be worth their time."""
    rate: float = 0.1
    least_for_trees: int = 400
    is_thrifty: bool = True
    """Whether some columns of a wide table may go without neighbours and trees."""


class FittedColumn(NamedTuple):
    blend: ColumnStack
    checked: np.ndarray
    """The rows that none of its models learnt from; then its answers for them."""
    guesses: np.ndarray
    uncertainty: np.ndarray


@dataclass
class ColumnFit:
    rows: ColumnInputs
    """In random order."""
    outcome: np.ndarray
    classes: int
    """0 for a number, and otherwise at least 2."""
    is_category: np.ndarray
    folds: np.ndarray
    budget: Budget
    seed: int

    @cached_property
    def is_checked(self) -> np.ndarray:
        return self.folds < (2 if len(self.folds) > 2000 else 3)

    def run(self) -> FittedColumn:
        outcome, budget, checked = self.outcome, self.budget, np.flatnonzero(self.is_checked)
        blend, linear = self._linear()
        can_learn = (
            2 < len(checked) < len(outcome) - 10 and len(self.is_category) and np.ptp(outcome)
        )
        near = None
        if budget.donors and can_learn and len(outcome) >= _MIN_FOR_NEIGHBOURS:
            blend, near = self._with_neighbours(blend, linear)
        blend, near = self._weighed(blend, linear, near)
        if budget.rounds and can_learn and len(outcome) >= budget.least_for_trees:
            blend = self._with_trees(blend, linear, near)

        if blend.trees is None and near is None:
            checked = np.arange(len(outcome))
        seen = self.rows.take(checked), linear[checked], None if near is None else near[checked]
        guesses, uncertainty = blend.answer(*seen)
        if blend.is_number:
            signs, misses = blend.signs(*seen, guesses), np.abs(guesses - outcome[checked])
            slopes = nonnegative_fit(signs, misses) * (len(checked) >= _MIN_FOR_ERROR_MODEL)
            slopes[0] += misses.mean() * (0.1 if slopes.any() else 1)
            blend, uncertainty = replace(blend, error_slopes=slopes), signs @ slopes
        return FittedColumn(blend, checked, guesses, uncertainty)

    def _linear(self) -> tuple[ColumnStack, np.ndarray]:
        """A blend with a prior and a linear model, and that model's guess for each row."""
        outcome, limits = self.outcome, (float(self.outcome.min()), float(self.outcome.max()))
        if not self.classes:
            blend = ColumnStack(np.array([outcome.mean(dtype=float)]), limits, np.eye(2)[0])
            return blend, blend.linear(self.rows)

        inputs, labels = stretched(self.rows.linear), outcome.astype(np.int64)
        most = Logistic.affordable_rows(10 * inputs.shape[1], self.classes)
        found, halves = (
            np.empty((len(labels), self.classes)),
            (slice(0, None, 2), slice(1, None, 2)),
        )
        for own, other in (halves, halves[::-1]):
            half = Logistic.fit(inputs[other][:most], labels[other][:most])
            found[own] = half.probabilities(inputs[own], self.classes)
        prior = np.bincount(labels, minlength=self.classes) / len(labels)
        logistic = Logistic.fit(inputs[:most], labels[:most])
        return ColumnStack(prior, limits, np.eye(2)[0], logistic), found

    def _with_neighbours(
        self, blend: ColumnStack, linear: np.ndarray
    ) -> tuple[ColumnStack, np.ndarray | None]:
        """Also gives what the neighbours say of each row, without the donors of its own fold."""
        points, folds = blend.points(self.rows), self.folds
        order = np.argsort(folds[: self.budget.donors], kind="stable")
        skips = np.searchsorted(folds[order], folds[:, None] + [0, 1])
        is_category = self.is_category[:MAX_FEATURES]
        is_category = np.pad(is_category, (points.shape[1] - len(is_category), 0))
        lent = np.ascontiguousarray(points[order].T), self.outcome[order]
        donors = MetricNeighbours(
            *lent, linear[order, 0].astype(np.float32), np.empty(0), self.classes
        )
        similar = donors.trained(
            is_category, skips[order], np.flatnonzero(~self.is_checked[order]), self.seed
        )
        near = np.empty((0, self.classes or 4), np.float32)
        # Asking for every row is most of a fit, so the first rows must show half the gain.
        for end, share in ((_SCREENED_ROWS, 0.5), (len(points), 1.0)):
            more = slice(len(near), end)
            near = np.vstack([near, similar.predict(points[more], linear[more, 0], skips[more])])
            members, outcome = blend.members(linear[:end], near), self.outcome[:end]
            before, after = _losses(members[:-1], outcome), _losses(members, outcome)
            if not self._gains(before, after, share):
                return blend, None
        if (before - after)[self.is_checked].sum() > 0:
            return replace(blend, similar=similar), near
        return blend, None

    def _weighed(
        self, blend: ColumnStack, linear: np.ndarray, near: np.ndarray | None
    ) -> tuple[ColumnStack, np.ndarray | None]:
        members = blend.members(linear, near)
        weights = best_weights(members, self.outcome)
        gains = loss(members[0], self.outcome) - loss(mixed(members, weights), self.outcome)
        if gains.mean() <= _MIN_EVIDENCE * gains.std() / np.sqrt(len(gains)):
            return replace(blend, similar=None, weights=np.eye(2)[0]), None
        return replace(blend, weights=weights), near

    def _with_trees(
        self, blend: ColumnStack, linear: np.ndarray, near: np.ndarray | None
    ) -> ColumnStack:
        first, checked = mixed(blend.members(linear, near), blend.weights), self.is_checked
        inputs, start = blend.examples(self.rows, linear, near, first)
        wanted = np.minimum(self.outcome, start.shape[1] - 1) if self.classes else self.outcome
        examples, budget = Examples(inputs, wanted, start), self.budget
        # A round grows a tree for each class.
        rounds = budget.rounds if self.classes <= 2 else -(-budget.rounds // 3)
        categories = np.flatnonzero(self.is_category).tolist()
        trees = BoostedTrees.fit(
            examples.take(~checked),
            examples.take(checked),
            categories,
            rounds,
            budget.rate,
            self.seed,
        )
        tried, outcome = replace(blend, trees=trees), self.outcome[checked]
        pair = [first[checked], tried.corrected(inputs[checked], start[checked], first[checked])]
        if not self._gains(loss(pair[0], outcome), _losses(pair, outcome)):
            return blend
        return replace(tried, tree_weight=float(best_weights(pair, outcome)[1]))

    def _gains(self, before: np.ndarray, after: np.ndarray, share: float = 1.0) -> bool:
        """On few rows, a gain of a row's worth or two is luck."""
        least = share * max(self.budget.least_gain, 2 / len(after))
        return bool(after.sum() < before.sum() * (1 - least))


def _losses(members: list[np.ndarray], outcome: np.ndarray) -> np.ndarray:
    return loss(mixed(members, best_weights(members, outcome)), outcome)
