"""One column's model of its gaps, from the predictors of `Inputs`. The constants are empirical."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from impute_dask.models.context.history import GAP_KINDS
from impute_dask.models.context.inputs import CELLS_AT_ONCE, ERROR_INPUTS, Inputs, NumberInputs
from impute_dask.models.context.ridge import FOLDS, Design, fit_ridges, predict_ridges
from impute_dask.models.context.scale import Scale
from impute_dask.models.learners.base import is_better
from impute_dask.models.learners.boosting import BoostedTrees, Examples
from impute_dask.models.stacking.column import nnls
from impute_dask.table.stored import stored
from impute_dask.threads import blocks

_RATE = 0.12
_HUBER = 1.0
"""In root mean square errors. Beyond it an error counts by its size, not its square."""
_MIN_CELLS_FOR_TREES = 300
_FOLD_ROWS = 256


class Cases(NamedTuple):
    """Hidden cells of one column, in one masked copy of a panel."""

    inputs: Inputs
    rows: np.ndarray
    truth: np.ndarray
    """In standard deviations, or level codes."""

    def folds(self) -> np.ndarray:
        start = self.inputs.panel.start[self.rows]
        block = start + (self.rows - start) // _FOLD_ROWS * _FOLD_ROWS
        return (block * 2654435761 >> 16) % FOLDS


class _Numbers(NamedTuple):
    """Gaps of a number, after the regression. The last axis of each array runs over them."""

    guesses: np.ndarray
    slopes: np.ndarray
    """The trees and the errors are in units of these, which grow with a skewed number."""
    kinds: np.ndarray
    inputs: np.ndarray


@stored("context-number", "coefficients trees unit error_slopes")
class NumberModel:
    """A ridge regression for each kind of gap, and boosted trees of its residuals."""

    coefficients: np.ndarray
    trees: BoostedTrees | None = None
    unit: float = 1.0
    error_slopes: np.ndarray | None = None

    @classmethod
    def fit(
        cls, j: int, train: Sequence[Cases], test: Cases, rounds: int, seed: int
    ) -> "NumberModel":
        scale, truth = test.inputs.encoder.scales[j], np.concatenate([c.truth for c in train])
        inputs = NumberInputs.join(part for c in train for part in c.inputs.of_number(j, c.rows))
        model = cls(fit_ridges(regression_design(j, train, inputs.terms)))
        seen = model._regress(scale, inputs)
        del inputs
        unseen = model._regress(scale, NumberInputs.join(test.inputs.of_number(j, test.rows)))
        if rounds and len(truth) >= _MIN_CELLS_FOR_TREES and len(test.rows) > FOLDS:
            model = model._with_trees(seen, truth, unseen, test.truth, rounds, seed)
        if len(test.rows) >= _MIN_CELLS_FOR_TREES:
            seen, truth = unseen, test.truth
        change = model._change(seen)
        errors = np.abs((truth - seen.guesses) / seen.slopes - change)
        error_slopes = nnls(_error_terms(seen, change), errors)
        error_slopes[0] += 0.1 * errors.mean() + 1e-9
        return replace(model, error_slopes=error_slopes)

    def predict(self, inputs: Inputs, j: int, rows: np.ndarray) -> np.ndarray:
        """A row of guesses and a row of their errors, in standard deviations."""
        answers = []
        for part in inputs.of_number(j, rows):
            change = self._change(gaps := self._regress(inputs.encoder.scales[j], part))
            errors = _error_terms(gaps, change) @ self.error_slopes
            answers.append([gaps.guesses + gaps.slopes * change, gaps.slopes * errors])
        return np.hstack(answers)

    def _regress(self, scale: Scale, gaps: NumberInputs) -> _Numbers:
        change = predict_ridges(self.coefficients, gaps.terms, gaps.kinds)
        inputs = np.vstack([gaps.inputs, gaps.guesses - change, change, gaps.line + change])
        return _Numbers(*scale.back(gaps.line + change), gaps.kinds, inputs)

    def _change(self, gaps: _Numbers) -> np.ndarray:
        start = np.zeros((len(gaps.kinds), 1))
        if self.trees is None or not len(start):
            return start[:, 0]
        return self.unit * self.trees.scores(np.ascontiguousarray(gaps.inputs.T), start)[:, 0]

    def _with_trees(
        self, seen: _Numbers, truth: np.ndarray, unseen: _Numbers, unseen_truth: np.ndarray, rounds: int, seed: int
    ) -> "NumberModel":
        unit = float(np.sqrt(np.average(((truth - seen.guesses) / seen.slopes) ** 2, weights=seen.slopes))) + 1e-12

        def examples(gaps: _Numbers, truth: np.ndarray) -> Examples:
            outcome = (truth - gaps.guesses) / gaps.slopes / unit
            weights = influence(gaps.slopes)
            return Examples(gaps.inputs.T, outcome, np.zeros((len(truth), 1)), weights)

        train, test = examples(seen, truth), examples(unseen, unseen_truth)
        trees = BoostedTrees.fit(
            train, test, [], rounds, _RATE, seed, objective="huber", alpha=_HUBER, **_settings(train)
        )
        model = replace(self, trees=trees, unit=unit)
        before, after = np.zeros(len(test.outcome)), model._change(unseen) / unit
        return model if is_better(after[:, None], before[:, None], test.outcome, 1) else self


@stored("context-class", "trees")
class ClassModel:
    """Scores a few candidate classes for each gap, so its cost does not grow with the levels."""

    trees: BoostedTrees

    @classmethod
    def fit(cls, j: int, train: Sequence[Cases], test: Cases, rounds: int, seed: int) -> "ClassModel":
        def examples(cases: Sequence[Cases]) -> Examples:
            inputs, labels = [], []
            for case in cases:
                asked, candidates = case.inputs.of_class(j, case.rows)
                inputs.append(candidates.T)
                labels.append((asked == case.truth)[asked >= 0])
            outcome = np.concatenate(labels).astype(np.float32)
            return Examples(np.vstack(inputs), outcome, np.zeros((len(outcome), 2)))

        seen = examples(train)
        settings = _settings(seen) | {"lambda_l2": 1.0}
        return cls(BoostedTrees.fit(seen, examples([test]), [], rounds, 2 * _RATE, seed, **settings))

    def predict(self, inputs: Inputs, j: int, rows: np.ndarray) -> np.ndarray:
        """A row of the likeliest classes and a row of their probabilities."""
        answers = np.empty((2, len(rows)))
        for part in blocks(len(rows), 4 * CELLS_AT_ONCE):
            asked, candidates = inputs.of_class(j, rows[part])
            scores = self.trees.scores(np.ascontiguousarray(candidates.T), np.zeros((candidates.shape[1], 2)))
            shares = np.zeros(asked.shape)
            shares[asked >= 0] = 1 / (1 + np.exp(-scores[:, 1]))
            best = np.take_along_axis(asked, shares.argmax(axis=0)[None], axis=0)[0]
            answers[:, part] = best, shares.max(axis=0) / np.maximum(shares.sum(axis=0), 1)
        return answers


def regression_design(j: int, cases: Sequence[Cases], terms: np.ndarray) -> Design:
    """The regression of the cases' distance from their line."""
    scale = cases[0].inputs.encoder.scales[j]
    line = np.concatenate([c.inputs.histories[j].line[c.rows] for c in cases])
    kinds = np.concatenate([c.inputs.histories[j].anchors.kind[c.rows] for c in cases])
    outcome = scale.forward(np.concatenate([c.truth for c in cases])) - line
    folds = np.concatenate([c.folds() for c in cases])
    weights = influence(scale.back(line)[1])
    return Design(terms, outcome, weights, kinds.astype(np.int64), folds)


def influence(slopes: np.ndarray) -> np.ndarray:
    """On a logarithmic scale, an error at a large value matters more."""
    return np.minimum(slopes / slopes.mean(), 20).astype(np.float32)


def _settings(train: Examples) -> dict[str, float]:
    leaves = int(np.clip(len(train.outcome) // 400, 4, 40))
    return {"num_leaves": leaves, "max_bin": 63, "feature_fraction": 0.4, "min_data_in_leaf": 20}


def _error_terms(gaps: _Numbers, change: np.ndarray) -> np.ndarray:
    kinds = gaps.kinds == np.arange(GAP_KINDS)[:, None]
    return np.vstack([np.ones(len(change)), kinds, gaps.inputs[:ERROR_INPUTS], np.abs(change)]).T
