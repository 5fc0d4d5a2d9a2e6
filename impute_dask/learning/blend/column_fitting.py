"""Fits one column's blend. A model joins it only by lowering the loss on rows it has not seen."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from impute_dask.learning.blend.column import ColumnBlend, Rows, stretched
from impute_dask.learning.blend.similar import MOST_FEATURES, Similar
from impute_dask.learning.learners.boosting import Boosted, Examples
from impute_dask.learning.learners.logistic import Logistic
from impute_dask.learning.learners.mixing import best_weights, loss, mixed, nonnegative_fit

FOLDS = 10
_LEAST_FOR_NEIGHBOURS = 40
_SCREENED_ROWS = 3_000
_LEAST_FOR_ERROR_MODEL = 100
_LEAST_EVIDENCE = 0.8
"""By so many standard errors a blend must beat the mean or mode, or that is used alone."""


class Effort(NamedTuple):
    """What a column's fit may try."""

    donors: int
    rounds: int
    least_gain: float
    """The share of the loss that neighbours or trees must remove to be worth their time."""
    rate: float = 0.1
    least_for_trees: int = 400
    is_thrifty: bool = True
    """Whether some columns of a wide table may go without neighbours and trees."""


class Fitted(NamedTuple):
    blend: ColumnBlend
    checked: np.ndarray
    """The rows that none of its models learnt from; then its answers for them."""
    guesses: np.ndarray
    uncertainty: np.ndarray


@dataclass
class ColumnFit:
    rows: Rows
    """In random order."""
    outcome: np.ndarray
    classes: int
    """0 for a number, and otherwise at least 2."""
    is_category: np.ndarray
    folds: np.ndarray
    effort: Effort
    seed: int

    @cached_property
    def is_checked(self) -> np.ndarray:
        return self.folds < (2 if len(self.folds) > 2000 else 3)

    def run(self) -> Fitted:
        outcome, effort, checked = self.outcome, self.effort, np.flatnonzero(self.is_checked)
        blend, linear = self._linear()
        can_learn = (
            2 < len(checked) < len(outcome) - 10 and len(self.is_category) and np.ptp(outcome)
        )
        near = None
        if effort.donors and can_learn and len(outcome) >= _LEAST_FOR_NEIGHBOURS:
            blend, near = self._with_neighbours(blend, linear)
        blend, near = self._weighed(blend, linear, near)
        if effort.rounds and can_learn and len(outcome) >= effort.least_for_trees:
            blend = self._with_trees(blend, linear, near)

        if blend.trees is None and near is None:
            checked = np.arange(len(outcome))
        seen = self.rows.take(checked), linear[checked], None if near is None else near[checked]
        guesses, uncertainty = blend.answer(*seen)
        if blend.is_number:
            signs, misses = blend.signs(*seen, guesses), np.abs(guesses - outcome[checked])
            slopes = nonnegative_fit(signs, misses) * (len(checked) >= _LEAST_FOR_ERROR_MODEL)
            slopes[0] += misses.mean() * (0.1 if slopes.any() else 1)
            blend, uncertainty = replace(blend, error_slopes=slopes), signs @ slopes
        return Fitted(blend, checked, guesses, uncertainty)

    def _linear(self) -> tuple[ColumnBlend, np.ndarray]:
        """A blend with a prior and a linear model, and that model's guess for each row."""
        outcome, limits = self.outcome, (float(self.outcome.min()), float(self.outcome.max()))
        if not self.classes:
            blend = ColumnBlend(np.array([outcome.mean(dtype=float)]), limits, np.eye(2)[0])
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
        return ColumnBlend(prior, limits, np.eye(2)[0], logistic), found

    def _with_neighbours(
        self, blend: ColumnBlend, linear: np.ndarray
    ) -> tuple[ColumnBlend, np.ndarray | None]:
        """Also gives what the neighbours say of each row, without the donors of its own fold."""
        points, folds = blend.points(self.rows), self.folds
        order = np.argsort(folds[: self.effort.donors], kind="stable")
        skips = np.searchsorted(folds[order], folds[:, None] + [0, 1])
        is_category = self.is_category[:MOST_FEATURES]
        is_category = np.pad(is_category, (points.shape[1] - len(is_category), 0))
        lent = np.ascontiguousarray(points[order].T), self.outcome[order]
        donors = Similar(*lent, linear[order, 0].astype(np.float32), np.empty(0), self.classes)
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
        self, blend: ColumnBlend, linear: np.ndarray, near: np.ndarray | None
    ) -> tuple[ColumnBlend, np.ndarray | None]:
        members = blend.members(linear, near)
        weights = best_weights(members, self.outcome)
        gains = loss(members[0], self.outcome) - loss(mixed(members, weights), self.outcome)
        if gains.mean() <= _LEAST_EVIDENCE * gains.std() / np.sqrt(len(gains)):
            return replace(blend, similar=None, weights=np.eye(2)[0]), None
        return replace(blend, weights=weights), near

    def _with_trees(
        self, blend: ColumnBlend, linear: np.ndarray, near: np.ndarray | None
    ) -> ColumnBlend:
        first, checked = mixed(blend.members(linear, near), blend.weights), self.is_checked
        inputs, start = blend.examples(self.rows, linear, near, first)
        wanted = np.minimum(self.outcome, start.shape[1] - 1) if self.classes else self.outcome
        examples, effort = Examples(inputs, wanted, start), self.effort
        # A round grows a tree for each class.
        rounds = effort.rounds if self.classes <= 2 else -(-effort.rounds // 3)
        categories = np.flatnonzero(self.is_category).tolist()
        trees = Boosted.fit(
            examples.take(~checked),
            examples.take(checked),
            categories,
            rounds,
            effort.rate,
            self.seed,
        )
        tried, outcome = replace(blend, trees=trees), self.outcome[checked]
        pair = [first[checked], tried.corrected(inputs[checked], start[checked], first[checked])]
        if not self._gains(loss(pair[0], outcome), _losses(pair, outcome)):
            return blend
        return replace(tried, tree_weight=float(best_weights(pair, outcome)[1]))

    def _gains(self, before: np.ndarray, after: np.ndarray, share: float = 1.0) -> bool:
        """On few rows, a gain of a row's worth or two is luck."""
        least = share * max(self.effort.least_gain, 2 / len(after))
        return bool(after.sum() < before.sum() * (1 - least))


def _losses(members: list[np.ndarray], outcome: np.ndarray) -> np.ndarray:
    return loss(mixed(members, best_weights(members, outcome)), outcome)
