"""Random forests (Breiman, 2001). scikit-learn grows the trees, which are kept as plain arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

from impute_dask.models.learners.base import FittedLearner, TrainingSet, single
from impute_dask.models.learners.regression import fit_regression
from impute_dask.models.linalg import kernel
from impute_dask.table.stored import stored

_ROWS_AT_ONCE, _LEVELS_AT_ONCE = 256, 4
_MIN_TO_SPLIT = 4
"""Of distinct rows, for a number: about the five of a bootstrap sample in Breiman's forests."""


@kernel
def _add_leaves(
    inputs: np.ndarray,
    roots: np.ndarray,
    tests: np.ndarray,
    values: np.ndarray,
    lefts: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add each tree's number, or its vote.

    Which way a row goes cannot be predicted, so many rows go down together without any branch.
    """
    nodes, walking = np.empty(_ROWS_AT_ONCE, np.uint32), np.empty(_ROWS_AT_ONCE, np.uint32)
    leaves = np.empty(_ROWS_AT_ONCE, np.uint32)
    for root in roots:
        for first in range(0, len(inputs), _ROWS_AT_ONCE):
            rows = inputs[first : first + _ROWS_AT_ONCE]
            count = len(rows)
            for i in range(count):
                nodes[i], walking[i] = root, i
            while count:
                for _ in range(_LEVELS_AT_ONCE):
                    for w in range(count):
                        node = nodes[w]
                        goes_right = np.uint32(rows[walking[w], tests[node]] > values[node])
                        nodes[w] = node + lefts[node] + goes_right
                left = np.uint64(0)
                for w in range(count):
                    node, row = nodes[w], walking[w]
                    leaves[row], nodes[left], walking[left] = node, node, row
                    left += np.uint64(lefts[node] != 0)
                count = int(np.int64(left))
            for i in range(len(rows)):
                if totals.shape[1] == 1:
                    totals[first + i, 0] += values[leaves[i]]
                else:
                    totals[first + i, np.int64(values[leaves[i]])] += 1


@stored("forest", "roots tests values lefts outputs")
class Forest(FittedLearner):
    roots: np.ndarray
    tests: np.ndarray
    """A node's input, counting from 1. A leaf tests input 0, which is NaN and sends no row on."""
    values: np.ndarray
    """A node's threshold, or a leaf's answer."""
    lefts: np.ndarray
    """How far after a node its left child stands, or 0. The right child follows it."""
    outputs: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(inputs), self.outputs))
        cells = np.full((len(inputs), 1 + inputs.shape[1]), np.nan, np.float32)
        cells[:, 1:] = single(inputs)
        _add_leaves(cells, self.roots, self.tests, self.values, self.lefts, totals)
        return totals / len(self.roots)


@stored("line-and-forest", "line forest weight")
class ResidualForest(FittedLearner):
    line: FittedLearner
    forest: FittedLearner
    weight: float

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.line.predict(inputs) + self.weight * self.forest.predict(inputs)


def fit_residual_forest(training: TrainingSet, trees: int) -> tuple[FittedLearner, np.ndarray]:
    """For a number, a forest of what a line misses, weighed by its worth out of bag.

    A forest alone is flat beyond its rows and noisy within them, and donors that are matched on
    its guesses weaken straight relations by a tenth or more.
    """
    if training.classes:
        return fit_forest(training, trees)
    line, guesses = fit_regression(training)
    misses = training.outcome - guesses
    forest, corrections = fit_forest(replace(training, outcome=misses), trees)
    known = np.nan_to_num(corrections)
    weight = float(np.clip(known @ misses / (known @ known + 1e-12), 0, 1))
    return ResidualForest(line, forest, weight), guesses + weight * corrections


def fit_forest(training: TrainingSet, trees: int) -> tuple[FittedLearner, np.ndarray]:
    """The forest, and its out-of-bag guesses."""
    inputs, rows, outputs = single(training.inputs), len(training.outcome), max(training.classes, 1)
    grown, totals, times = [], np.zeros((rows, outputs)), np.zeros(rows)
    for _ in range(trees):
        counts = training.rng.multinomial(rows, training.counts / training.counts.sum())
        grown.append(_grow_tree(training, inputs, counts))
        totals[counts == 0] += grown[-1].predict(inputs[counts == 0])
        times += counts == 0
    roots = np.cumsum([0] + [len(tree.tests) for tree in grown[:-1]])
    parts = zip(*((tree.tests, tree.values, tree.lefts) for tree in grown), strict=True)
    tests, values, lefts = map(np.concatenate, parts)
    guesses = totals.argmax(axis=1) if training.classes else totals[:, 0] / np.maximum(times, 1)
    return Forest(roots, tests, values, lefts, outputs), np.where(times > 0, guesses, np.nan)


def _grow_tree(training: TrainingSet, inputs: np.ndarray, counts: np.ndarray) -> Forest:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    settings: dict[str, Any] = {"max_features": "sqrt", "random_state": training.seed()}
    if training.bootstrap_noise is not None:
        # Donors that are matched on noisy guesses weaken every relation, so these trees are calmer.
        settings["min_samples_leaf"] = int(np.ceil(np.sqrt(len(inputs)) / 3))
        settings["max_features"] = min(inputs.shape[1], 2 + inputs.shape[1] // 3)
    outcome, weights = training.outcome.astype(np.float32), counts.astype(float)
    if training.classes:
        model = DecisionTreeClassifier(**settings)
    else:
        model = DecisionTreeRegressor(min_samples_split=_MIN_TO_SPLIT, **settings)
    tree = model.fit(inputs, outcome, weights, check_input=False).tree_
    answers = tree.value[:, 0, 0]
    if training.classes:
        # Where a leaf's rows cannot be told apart, a draw must keep its minorities alive.
        shares = tree.value[:, 0]
        noise = (
            training.rng.exponential(size=shares.shape)
            if training.bootstrap_noise is not None
            else 1
        )
        answers = model.classes_[np.argmax(shares / noise, axis=1)]
    is_leaf = tree.children_left < 0
    parents = np.flatnonzero(~is_leaf)
    order = np.append(0, np.column_stack([tree.children_left, tree.children_right])[parents])
    places, nodes = np.argsort(order), np.arange(tree.node_count)
    return Forest(
        np.zeros(1, np.int64),
        np.where(is_leaf, 0, tree.feature + 1)[order].astype(np.uint16),
        np.where(is_leaf, answers, tree.threshold)[order].astype(np.float32),
        (places[np.where(is_leaf, nodes, tree.children_left)] - places)[order].astype(np.uint32),
        max(training.classes, 1),
    )
