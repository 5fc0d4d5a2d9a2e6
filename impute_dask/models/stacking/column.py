"""One column's model, by stacking (Wolpert, 1992; Breiman, 1996) in two stages.

First the prior, the linear model and the neighbours are averaged, with weights fitted to their
out-of-fold predictions. Then trees learn from the row and from those predictions, and are weighted
by their loss on validation rows. The thresholds are empirical.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from impute_dask.models.learners.base import is_better, loss
from impute_dask.models.learners.boosting import BoostedTrees, Examples
from impute_dask.models.learners.regression import Logistic, softmax
from impute_dask.models.stacking.neighbours import MAX_FEATURES, MetricNeighbours
from impute_dask.table.stored import stored

_MAX_TREE_CLASSES = 8
_PROBABILITY_FLOOR = 1e-3
_MIN_FOR_NEIGHBOURS = 40
_SCREENED_ROWS = 3_000
_MIN_FOR_ERROR_MODEL = 100
_MIN_Z_SCORE = 0.8
"""By so many standard errors a stack must beat the mean or mode, or that is used alone."""


class ColumnInputs(NamedTuple):
    """What is known of some rows when one column is hidden."""

    values: np.ndarray
    ranks: np.ndarray
    """Both have a column for each predictor, the most relevant first."""
    linear: np.ndarray
    error: np.ndarray
    """The linear model's expectation of the column's dimensions, and the first one's error."""

    def take(self, rows: np.ndarray | slice) -> "ColumnInputs":
        return ColumnInputs._make(part[rows] for part in self)

    def points(self) -> np.ndarray:
        """The coordinates for the neighbours. Rows with similar linear predictions are near too."""
        guess = np.tanh(self.linear[:, :1] / 2) / 1.5
        return np.hstack([guess[:, : self.linear.shape[1] == 1], self.ranks[:, :MAX_FEATURES]])

    def logistic_inputs(self) -> np.ndarray:
        """Scaled up: the expectations of levels vary little, so the penalty would mute them."""
        return 3 * self.linear.astype(float)


class BasePredictions(NamedTuple):
    """Some rows, with what the linear model and the neighbours predict for them."""

    rows: ColumnInputs
    linear: np.ndarray
    neighbours: np.ndarray | None = None

    def take(self, at: np.ndarray) -> "BasePredictions":
        neighbours = None if self.neighbours is None else self.neighbours[at]
        return BasePredictions(self.rows.take(at), self.linear[at], neighbours)


@stored("column-blend", "prior limits weights logistic similar trees tree_weight error_slopes")
class ColumnStack:
    prior: np.ndarray
    """The mean, or each class's share."""
    limits: tuple[float, float]
    weights: np.ndarray
    """Of the prior, the linear model and the neighbours, if there are any."""
    logistic: Logistic | None = None
    neighbours: MetricNeighbours | None = None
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
        """The prediction and its standard error, or the likeliest class and its probability."""
        linear = self.linear(rows)
        near = self.neighbours.predict(rows.points(), linear[:, 0]) if self.neighbours else None
        return self.combine(BasePredictions(rows, linear, near))

    def combine(self, base: BasePredictions) -> tuple[np.ndarray, np.ndarray]:
        result = average = _average(self.members(base), self.weights)
        if self.trees is not None:
            boosted = self.boosted(*self.tree_inputs(base, average), average)
            result = average + self.tree_weight * (boosted - average)
        if not self.is_number:
            return result.argmax(axis=1), result.max(axis=1)
        terms = self.error_terms(base, result[:, 0])
        slopes = np.eye(terms.shape[1])[0] if self.error_slopes is None else self.error_slopes
        return np.clip(result[:, 0], *self.limits), terms @ slopes

    def linear(self, rows: ColumnInputs) -> np.ndarray:
        if self.logistic is not None:
            return self.logistic.probabilities(rows.logistic_inputs(), len(self.prior))
        return np.clip(rows.linear[:, :1], *self.limits).astype(float)

    def members(self, base: BasePredictions) -> list[np.ndarray]:
        members = [np.broadcast_to(self.prior, base.linear.shape), base.linear]
        if base.neighbours is not None:
            members.append(base.neighbours[:, : len(self.prior)])
        return members

    def error_terms(self, base: BasePredictions, guess: np.ndarray) -> np.ndarray:
        """The predictors of a number's absolute error."""
        terms = [np.ones(len(guess)), base.rows.error, np.abs(guess - base.linear[:, 0])]
        terms.append(np.sqrt(np.abs(guess - self.limits[0])))
        if base.neighbours is not None:
            terms += [base.neighbours[:, 2], abs(guess - base.neighbours[:, 0])]
        return np.column_stack(terms)

    def tree_inputs(
        self, base: BasePredictions, average: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The trees' inputs, and the scores that they start from."""
        rows, linear, near = base
        inputs = [rows.values, rows.linear[:, :_MAX_TREE_CLASSES], rows.error[:, None]]
        if near is not None:
            inputs.append(near[:, :_MAX_TREE_CLASSES])
        if self.is_number:
            start = average
            inputs += [average] + ([] if near is None else [near[:, :1] - linear])
        else:
            classes = np.arange(min(len(self.prior), _MAX_TREE_CLASSES))
            start = np.log(np.add.reduceat(average, classes, axis=1) + _PROBABILITY_FLOOR)
        return np.hstack(inputs, dtype=np.float32), start.astype(np.float32)

    def boosted(self, inputs: np.ndarray, start: np.ndarray, average: np.ndarray) -> np.ndarray:
        assert self.trees is not None
        scores = self.trees.scores(inputs, start)
        if self.is_number:
            return scores
        # The trees see the rare classes as one, whose probability is shared out as before.
        shares, rare = softmax(scores), average[:, start.shape[1] - 1 :] + 1e-9
        return np.hstack([shares[:, :-1], shares[:, -1:] * rare / rare.sum(axis=1, keepdims=True)])


def best_weights(members: list[np.ndarray], outcome: np.ndarray) -> np.ndarray:
    """The weights, non-negative and adding up to one, whose average has the least loss."""
    is_class = members[0].shape[1] > 1
    truth = outcome[:, None] == np.arange(members[0].shape[1]) if is_class else outcome[:, None]
    errors = np.stack([(member - truth).ravel() for member in members])
    products = errors @ errors.T
    products += np.diag(np.diag(products)) / len(outcome) + 1e-12 * np.eye(len(members))
    # The w >= 0 that minimizes w'Pw - 2 sum(w) is a multiple of the constrained minimum of w'Pw.
    lower = np.linalg.cholesky(products)
    weights = nnls(lower.T, np.linalg.solve(lower, np.ones(len(members))))
    return (weights / weights.sum()).round(6)


class Budget(NamedTuple):
    """What a column's fit may try."""

    donors: int
    rounds: int
    min_gain: float
    """The share of the loss that neighbours or trees must remove to be worth their time."""
    rate: float = 0.1
    min_rows_for_trees: int = 400
    limits_columns: bool = True
    """Whether some columns of a wide table may go without neighbours and trees."""


class FittedColumn(NamedTuple):
    model: ColumnStack
    validation: np.ndarray
    """The rows that none of its models was trained on. The other fields are for these rows."""
    guesses: np.ndarray
    uncertainty: np.ndarray


@dataclass
class ColumnFit:
    """Fits one column's stack. A model joins it only by lowering the loss on rows it never saw."""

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
    def is_validation(self) -> np.ndarray:
        return self.folds < (2 if len(self.folds) > 2000 else 3)

    def run(self) -> FittedColumn:
        outcome, budget, at = self.outcome, self.budget, np.flatnonzero(self.is_validation)
        model, base = self._linear()
        can_learn = 2 < len(at) < len(outcome) - 10 and len(self.is_category) and np.ptp(outcome)
        if budget.donors and can_learn and len(outcome) >= _MIN_FOR_NEIGHBOURS:
            model, base = self._with_neighbours(model, base)
        members = model.members(base)
        weights = best_weights(members, outcome)
        if is_better(_average(members, weights), members[0], outcome, _MIN_Z_SCORE):
            model = replace(model, weights=weights)
        else:
            model, base = replace(model, neighbours=None), base._replace(neighbours=None)
        if budget.rounds and can_learn and len(outcome) >= budget.min_rows_for_trees:
            model = self._with_trees(model, base)

        if model.trees is None and model.neighbours is None:
            at = np.arange(len(outcome))
        guesses, uncertainty = model.combine(base := base.take(at))
        if model.is_number:
            terms, errors = model.error_terms(base, guesses), np.abs(guesses - outcome[at])
            slopes = nnls(terms, errors) * (len(at) >= _MIN_FOR_ERROR_MODEL)
            slopes[0] += errors.mean() * (0.1 if slopes.any() else 1)
            model, uncertainty = replace(model, error_slopes=slopes), terms @ slopes
        return FittedColumn(model, at, guesses, uncertainty)

    def _linear(self) -> tuple[ColumnStack, BasePredictions]:
        """A stack with all weight on the prior, and the linear model's out-of-fold predictions."""
        outcome, limits = self.outcome, (float(self.outcome.min()), float(self.outcome.max()))
        if not self.classes:
            model = ColumnStack(np.array([outcome.mean(dtype=float)]), limits, np.eye(2)[0])
            return model, BasePredictions(self.rows, model.linear(self.rows))

        inputs, labels = self.rows.logistic_inputs(), outcome.astype(np.int64)
        limit = Logistic.affordable_rows(10 * inputs.shape[1], self.classes)
        linear = np.empty((len(labels), self.classes))
        for test, train in ((0, 1), (1, 0)):  # two-fold cross-fitting
            half = Logistic.fit(inputs[train::2][:limit], labels[train::2][:limit])
            linear[test::2] = half.probabilities(inputs[test::2], self.classes)
        prior = np.bincount(labels, minlength=self.classes) / len(labels)
        logistic = Logistic.fit(inputs[:limit], labels[:limit])
        model = ColumnStack(prior, limits, np.eye(2)[0], logistic)
        return model, BasePredictions(self.rows, linear)

    def _with_neighbours(
        self, model: ColumnStack, base: BasePredictions
    ) -> tuple[ColumnStack, BasePredictions]:
        """Adds them if they gain enough. A row is predicted without the donors of its own fold."""
        points, folds, linear = self.rows.points(), self.folds, base.linear[:, 0]
        order = np.argsort(folds[: self.budget.donors], kind="stable")
        skips = np.searchsorted(folds[order], folds[:, None] + [0, 1])
        is_category = self.is_category[:MAX_FEATURES]
        is_category = np.pad(is_category, (points.shape[1] - len(is_category), 0))
        donors = points[order].T.copy(), self.outcome[order], linear[order].astype(np.float32)
        train = np.flatnonzero(~self.is_validation[order])
        untrained = MetricNeighbours(*donors, np.empty(0), self.classes)
        neighbours = untrained.trained(is_category, skips[order], train, self.seed)
        near = np.empty((0, self.classes or 4), np.float32)
        # Predicting every row is most of a fit, so the first rows must show half the gain.
        for end, share in ((_SCREENED_ROWS, 0.5), (len(points), 1.0)):
            more = slice(len(near), end)
            near = np.vstack([near, neighbours.predict(points[more], linear[more], skips[more])])
            members = [member[:end] for member in model.members(base._replace(neighbours=near))]
            before, after = (_losses(m, self.outcome[:end]) for m in (members[:-1], members))
            if not self._gains(before, after, share):
                return model, base
        if (before - after)[self.is_validation].sum() > 0:
            return replace(model, neighbours=neighbours), base._replace(neighbours=near)
        return model, base

    def _with_trees(self, model: ColumnStack, base: BasePredictions) -> ColumnStack:
        average, at = _average(model.members(base), model.weights), self.is_validation
        inputs, start = model.tree_inputs(base, average)
        labels = np.minimum(self.outcome, start.shape[1] - 1) if self.classes else self.outcome
        train, validation = (Examples(inputs, labels, start).take(rows) for rows in (~at, at))
        # A round grows a tree for each class.
        rounds = self.budget.rounds if self.classes <= 2 else -(-self.budget.rounds // 3)
        categories = np.flatnonzero(self.is_category).tolist()
        trees = BoostedTrees.fit(train, validation, categories, rounds, self.budget.rate, self.seed)
        candidate, outcome = replace(model, trees=trees), self.outcome[at]
        pair = [average[at], candidate.boosted(validation.inputs, validation.start, average[at])]
        if not self._gains(loss(pair[0], outcome), _losses(pair, outcome)):
            return model
        return replace(candidate, tree_weight=float(best_weights(pair, outcome)[1]))

    def _gains(self, before: np.ndarray, after: np.ndarray, share: float = 1.0) -> bool:
        """On few rows, a gain of one or two rows' loss is noise."""
        min_gain = share * max(self.budget.min_gain, 2 / len(after))
        return bool(after.sum() < before.sum() * (1 - min_gain))


def nnls(inputs: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Non-negative least squares (Lawson and Hanson, 1974)."""
    from scipy.optimize import nnls  # slow to import

    return nnls(inputs, outcome)[0]


def _average(members: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    total = np.zeros(members[0].shape)
    for weight, member in zip(weights, members, strict=True):
        if weight:
            total += weight * member
    return total


def _losses(members: list[np.ndarray], outcome: np.ndarray) -> np.ndarray:
    return loss(_average(members, best_weights(members, outcome)), outcome)
