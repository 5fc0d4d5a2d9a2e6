"""One column's model of its gaps, from the predictors of `Inputs`. The constants are empirical."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from impute_dask.models.context.history import GAP_KINDS
from impute_dask.models.context.inputs import CELLS_AT_ONCE, ERROR_INPUTS, Inputs, NumberInputs
from impute_dask.models.context.ridge import FOLDS, Design, fit_ridges, predict_ridges
from impute_dask.models.learners.base import is_better
from impute_dask.models.learners.boosting import BoostedTrees, Examples
from impute_dask.models.stacking.column import nnls
from impute_dask.table.hashing import mix
from impute_dask.table.stored import stored
from impute_dask.threads import blocks

_RATE = 0.12
_HUBER = 0.7
"""In root mean square errors. Beyond it an error counts by its size, not its square."""
_MIN_CELLS_FOR_TREES = 300
_MIN_UNSEEN_CELLS = 10
_FOLD_ROWS = 256
_SETTINGS: dict[str, Any] = {
    "max_bin": 63,
    "feature_fraction": 0.4,
    "min_data_in_leaf": 20,
    "bin_construct_sample_cnt": 5_000,
    "enable_bundle": False,
}


class Cases(NamedTuple):
    """Hidden cells of one column, in one masked copy of a panel."""

    inputs: Inputs
    rows: np.ndarray
    truth: np.ndarray
    """On the modelled scale, or level codes."""

    def folds(self) -> np.ndarray:
        """By a hash of the entity, or of the stretch of a long one."""
        start = self.inputs.panel.start[self.rows]
        block = start + (self.rows - start) // _FOLD_ROWS * _FOLD_ROWS
        return (mix(block) % np.uint64(FOLDS)).astype(np.int64)


class _Regressed(NamedTuple):
    """Gaps of a number, after the regression."""

    guesses: np.ndarray
    kinds: np.ndarray
    scales: np.ndarray
    inputs: np.ndarray
    """Of the trees, with a row for each gap."""

    def examples(self, truth: np.ndarray, unit: float) -> Examples:
        outcome = (truth - self.guesses) / self.scales / unit
        return Examples(
            self.inputs, outcome, np.zeros((len(truth), 1)), self.scales / self.scales.mean()
        )


@stored("context-number", "coefficients floor trees unit error_slopes")
class NumberModel:
    """A ridge regression for each kind of gap, and boosted trees of its residuals."""

    coefficients: np.ndarray
    floor: float
    """The least value. Errors often grow with the distance from it."""
    trees: BoostedTrees | None = None
    unit: float = 1.0
    """Of the trees' scores."""
    error_slopes: np.ndarray | None = None

    @classmethod
    def fit(
        cls, j: int, train: Sequence[Cases], test: Cases, rounds: int, seed: int
    ) -> "NumberModel":
        truth = np.concatenate([cases.truth for cases in train])
        inputs = NumberInputs.join(part for c in train for part in c.inputs.of_number(j, c.rows))
        model = cls(fit_ridges(regression_design(j, train, inputs.terms)), float(truth.min()))
        seen = model._regress(inputs)
        del inputs
        unseen = model._regress(NumberInputs.join(test.inputs.of_number(j, test.rows)))
        if rounds and len(truth) >= _MIN_CELLS_FOR_TREES and len(test.rows) >= _MIN_UNSEEN_CELLS:
            unit = float(np.std((truth - seen.guesses) / seen.scales)) + 1e-12
            examples, validation = seen.examples(truth, unit), unseen.examples(test.truth, unit)
            settings = _SETTINGS | {
                "objective": "huber",
                "alpha": _HUBER,
                "num_leaves": _leaves(examples),
            }
            trees = BoostedTrees.fit(examples, validation, [], rounds, _RATE, seed, **settings)
            scores = trees.scores(validation.inputs, validation.start)
            if is_better(scores, validation.start, validation.outcome, 1):
                model = replace(model, trees=trees, unit=unit)
        if len(test.rows) >= _MIN_CELLS_FOR_TREES:
            seen, truth = unseen, test.truth
        guesses, terms = model._boost(seen)
        errors = np.abs(truth - guesses)
        slopes = nnls(terms, errors)
        slopes[0] += 0.1 * errors.mean() + 1e-9
        return replace(model, error_slopes=slopes)

    def predict(self, inputs: Inputs, j: int, rows: np.ndarray) -> np.ndarray:
        """A row of guesses and a row of their errors, on the modelled scale."""
        parts = (self._boost(self._regress(part)) for part in inputs.of_number(j, rows))
        return np.hstack([[guesses, terms @ self.error_slopes] for guesses, terms in parts])

    def _regress(self, gaps: NumberInputs) -> _Regressed:
        change = predict_ridges(self.coefficients, gaps.terms, gaps.kinds)
        inputs = np.vstack(
            [
                gaps.inputs,
                (gaps.guesses - change) / gaps.scales,
                change / gaps.scales,
                gaps.line + change,
            ]
        )
        return _Regressed(
            gaps.line + change, gaps.kinds, gaps.scales, np.ascontiguousarray(inputs.T)
        )

    def _boost(self, gaps: _Regressed) -> tuple[np.ndarray, np.ndarray]:
        """The guesses, and the predictors of their absolute errors."""
        change = np.zeros((len(gaps.kinds), 1))
        if self.trees and len(change):
            change = self.unit * gaps.scales[:, None] * self.trees.scores(gaps.inputs, change)
        guesses = gaps.guesses + change[:, 0]
        height, kinds = np.abs(guesses - self.floor), gaps.kinds[:, None] == np.arange(GAP_KINDS)
        terms = [np.ones(len(change)), kinds, gaps.inputs[:, :ERROR_INPUTS], np.abs(change)]
        return guesses, np.column_stack([*terms, height, np.sqrt(height)])


@stored("context-class", "trees")
class ClassModel:
    """Scores a few candidate classes for each gap, so its cost does not grow with the levels."""

    trees: BoostedTrees

    @classmethod
    def fit(
        cls, j: int, train: Sequence[Cases], test: Cases, rounds: int, seed: int
    ) -> "ClassModel":
        def examples(parts: Sequence[Cases]) -> Examples:
            inputs, labels = [], []
            for cases in parts:
                asked, candidates = cases.inputs.of_class(j, cases.rows)
                inputs.append(candidates)
                labels.append((asked == cases.truth)[asked >= 0])
            outcome = np.concatenate(labels).astype(np.float32)
            return Examples(np.vstack(inputs), outcome, np.zeros((len(outcome), 2)))

        seen = examples(train)
        unseen = examples([test]) if len(test.rows) >= _MIN_UNSEEN_CELLS else seen
        settings = _SETTINGS | {
            "num_leaves": _leaves(seen),
            "lambda_l2": 1.0,
            "feature_fraction": 0.5,
            "min_data_in_leaf": 5,
        }
        return cls(BoostedTrees.fit(seen, unseen, [], rounds, 2 * _RATE, seed, **settings))

    def predict(self, inputs: Inputs, j: int, rows: np.ndarray) -> np.ndarray:
        """A row of the likeliest classes and a row of their probabilities."""
        answers = np.empty((2, len(rows)))
        for part in blocks(len(rows), 4 * CELLS_AT_ONCE):
            asked, candidates = inputs.of_class(j, rows[part])
            scores = self.trees.scores(candidates, np.zeros((len(candidates), 2)))
            shares = np.zeros(asked.shape)
            shares[asked >= 0] = 1 / (1 + np.exp(-scores[:, 1]))
            best = np.take_along_axis(asked, shares.argmax(axis=0)[None], axis=0)[0]
            answers[:, part] = best, shares.max(axis=0) / np.maximum(shares.sum(axis=0), 1)
        return answers


def regression_design(j: int, cases: Sequence[Cases], terms: np.ndarray) -> Design:
    """The regression of the cases' distance from their line."""
    outcome = np.concatenate([c.truth - c.inputs.histories[j].line[c.rows] for c in cases])
    kinds = np.concatenate([c.inputs.histories[j].anchors.kind[c.rows] for c in cases])
    scales = np.concatenate([c.inputs.histories[j].scale(c.rows) for c in cases])
    return Design(
        terms,
        outcome,
        1 / scales,
        kinds.astype(np.int64),
        np.concatenate([c.folds() for c in cases]),
    )


def _leaves(train: Examples) -> int:
    return int(np.clip(len(train.outcome) // 400, 4, 40))
