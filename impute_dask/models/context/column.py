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

_RATE, _CLASS_RATE = 0.2, 0.3
_HUBER = 0.7
"""In root mean square errors. Beyond it an error counts by its size, not its square."""
MIN_CASES = 10
_MIN_CELLS_FOR_TREES = 300
_MIN_UNSEEN_CELLS = 10
_FOLD_ROWS = 256
_SETTINGS: dict[str, Any] = {
    "max_bin": 63,
    "feature_fraction": 0.3,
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


class NumberCases(NamedTuple):
    """What a fit keeps of some `Cases`, so that the copy of the panel can go."""

    gaps: NumberInputs
    truth: np.ndarray
    folds: np.ndarray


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

    @staticmethod
    def examples(j: int, cases: Cases) -> NumberCases:
        gaps = NumberInputs.join(cases.inputs.of_number(j, cases.rows))
        return NumberCases(gaps, cases.truth, cases.folds())

    @classmethod
    def fit(
        cls, train: list[NumberCases], test: NumberCases, rounds: int, seed: int
    ) -> "NumberModel":
        """Empties `train`, to save memory."""
        gaps = NumberInputs.join(part.gaps for part in train)
        truth, folds = np.hstack([p.truth for p in train]), np.hstack([p.folds for p in train])
        train.clear()
        design = Design(gaps.terms, truth - gaps.line, 1 / gaps.scales, gaps.kinds, folds)
        model = cls(fit_ridges(design), float(truth.min()))
        seen, unseen = model._regress(gaps), model._regress(test.gaps)
        del gaps, design
        if rounds and len(truth) >= _MIN_CELLS_FOR_TREES and len(test.truth) >= _MIN_UNSEEN_CELLS:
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
        if len(test.truth) >= _MIN_CELLS_FOR_TREES:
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
                (gaps.terms[: gaps.guesses] - change) / gaps.scales,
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

    @staticmethod
    def examples(j: int, cases: Cases) -> Examples:
        asked, candidates = cases.inputs.of_class(j, cases.rows)
        is_right = (asked == cases.truth)[asked >= 0].astype(np.float32)
        return Examples(candidates, is_right, np.zeros((len(is_right), 2)))

    @classmethod
    def fit(cls, train: list[Examples], test: Examples, rounds: int, seed: int) -> "ClassModel":
        seen = Examples(*(np.concatenate([part[i] for part in train]) for i in range(3)))
        train.clear()
        unseen = test if len(test.outcome) >= 2 * _MIN_UNSEEN_CELLS else seen
        settings = _SETTINGS | {
            "num_leaves": _leaves(seen),
            "lambda_l2": 1.0,
            "feature_fraction": 0.5,
            "min_data_in_leaf": 5,
        }
        return cls(BoostedTrees.fit(seen, unseen, [], rounds, _CLASS_RATE, seed, **settings))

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


def fit_smoother(j: int, cases: Sequence[Cases]) -> np.ndarray:
    """The regressions of a number on its own column alone. Without cases, they give its line."""
    parts = []
    for one in cases:
        history, at = one.inputs.histories[j], one.rows
        outcome, kinds = one.truth - history.line[at], history.anchors.kind[at]
        parts.append((history.regressors(at), outcome, 1 / history.scale(at), kinds, one.folds()))
    design = Design._make(map(np.hstack, zip(*parts, strict=True)))
    if len(design.outcome) < MIN_CASES:
        return np.zeros((GAP_KINDS, len(design.terms)), np.float32)
    return fit_ridges(design)


def _leaves(train: Examples) -> int:
    return int(np.clip(len(train.outcome) // 400, 4, 31))
