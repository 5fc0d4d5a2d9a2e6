"""Random forests (Breiman, 2001). scikit-learn grows the trees, which are kept as plain arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

from impute_dask.models.learners.base import FittedLearner, TrainingSet, as_float32
from impute_dask.models.learners.regression import fit_regression
from impute_dask.models.linalg import kernel, shrinkage_slope
from impute_dask.table.stored import stored

_ROWS_AT_ONCE, _LEVELS_AT_ONCE = 256, 4
_MIN_TO_SPLIT = 4
"""Of distinct rows, for a number: about the five of a bootstrap sample in Breiman's forests."""


@stored("forest", "roots tests values lefts outputs")
class Forest(FittedLearner):
    roots: np.ndarray
    split_inputs: np.ndarray
    """A node's input, counting from 1. A leaf tests input 0, which is NaN and sends no row on."""
    values: np.ndarray
    """A node's threshold, or a leaf's answer."""
    left_offsets: np.ndarray
    """How far after a node its left child stands, or 0. The right child follows it."""
    outputs: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(inputs), self.outputs))
        cells = np.full((len(inputs), 1 + inputs.shape[1]), np.nan, np.float32)
        cells[:, 1:] = as_float32(inputs)
        _add_leaves(cells, self.roots, self.split_inputs, self.values, self.left_offsets, totals)
        return totals / len(self.roots)


@stored("line-and-forest", "line forest weight")
class ResidualForest(FittedLearner):
    regression: FittedLearner
    forest: FittedLearner
    weight: float

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.regression.predict(inputs) + self.weight * self.forest.predict(inputs)


def fit_residual_forest(training: TrainingSet, trees: int) -> tuple[FittedLearner, np.ndarray]:
    """For a number, a linear regression plus a forest of its residuals, weighted out of bag.

    A forest alone cannot extrapolate and is noisy, so matching donors on its predictions weakens
    linear relations by a tenth or more.
    """
    if training.classes:
        return fit_forest(training, trees)
    regression, guesses = fit_regression(training)
    residuals = training.outcome - guesses
    forest, corrections = fit_forest(replace(training, outcome=residuals), trees)
    weight = shrinkage_slope(np.nan_to_num(corrections), residuals, 1e-12)
    return ResidualForest(regression, forest, weight), guesses + weight * corrections


def fit_forest(training: TrainingSet, trees: int) -> tuple[FittedLearner, np.ndarray]:
    """The forest, and its out-of-bag predictions."""
    inputs, outputs = as_float32(training.inputs), max(training.classes, 1)
    rows = len(training.outcome)
    grown, totals, times = [], np.zeros((rows, outputs)), np.zeros(rows)
    for _ in range(trees):
        counts = training.rng.multinomial(rows, training.counts / training.counts.sum())
        grown.append(_grow_tree(training, inputs, counts))
        totals[counts == 0] += grown[-1].predict(inputs[counts == 0])
        times += counts == 0
    roots = np.cumsum([0] + [len(tree.split_inputs) for tree in grown[:-1]])
    arrays = [(tree.split_inputs, tree.values, tree.left_offsets) for tree in grown]
    split_inputs, values, left_offsets = map(np.concatenate, zip(*arrays, strict=True))
    forest = Forest(roots, split_inputs, values, left_offsets, outputs)
    guesses = totals.argmax(axis=1) if training.classes else totals[:, 0] / np.maximum(times, 1)
    return forest, np.where(times > 0, guesses, np.nan)


@kernel
def _add_leaves(
    inputs: np.ndarray,
    roots: np.ndarray,
    split_inputs: np.ndarray,
    values: np.ndarray,
    left_offsets: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add each tree's number, or its vote.

    Which way a row goes cannot be predicted, so many rows go down together without any branch.
    """
    nodes, active = np.empty(_ROWS_AT_ONCE, np.uint32), np.empty(_ROWS_AT_ONCE, np.uint32)
    leaves = np.empty(_ROWS_AT_ONCE, np.uint32)
    for root in roots:
        for first in range(0, len(inputs), _ROWS_AT_ONCE):
            rows = inputs[first : first + _ROWS_AT_ONCE]
            count = len(rows)
            for i in range(count):
                nodes[i], active[i] = root, i
            while count:
                for _ in range(_LEVELS_AT_ONCE):
                    for w in range(count):
                        node = nodes[w]
                        goes_right = np.uint32(rows[active[w], split_inputs[node]] > values[node])
                        nodes[w] = node + left_offsets[node] + goes_right
                left = np.uint64(0)
                for w in range(count):
                    node, row = nodes[w], active[w]
                    leaves[row], nodes[left], active[left] = node, node, row
                    left += np.uint64(left_offsets[node] != 0)
                count = int(np.int64(left))
            for i in range(len(rows)):
                if totals.shape[1] == 1:
                    totals[first + i, 0] += values[leaves[i]]
                else:
                    totals[first + i, np.int64(values[leaves[i]])] += 1


def _grow_tree(training: TrainingSet, inputs: np.ndarray, counts: np.ndarray) -> Forest:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    settings: dict[str, Any] = {"max_features": "sqrt", "random_state": training.seed()}
    if training.bootstrap_noise is not None:
        # Matching donors on noisy predictions weakens every relation, so these trees are smoother.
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
        # A draw samples each leaf's class (the Gumbel-max trick), so that minorities survive.
        shares = tree.value[:, 0]
        if training.bootstrap_noise is not None:
            shares = shares / training.rng.exponential(size=shares.shape)
        answers = model.classes_[shares.argmax(axis=1)]
    is_leaf = tree.children_left < 0
    parents = np.flatnonzero(~is_leaf)
    order = np.append(0, np.column_stack([tree.children_left, tree.children_right])[parents])
    positions, nodes = np.argsort(order), np.arange(tree.node_count)
    left_offsets = positions[np.where(is_leaf, nodes, tree.children_left)] - positions
    return Forest(
        np.zeros(1, np.int64),
        np.where(is_leaf, 0, tree.feature + 1)[order].astype(np.uint16),
        np.where(is_leaf, answers, tree.threshold)[order].astype(np.float32),
        left_offsets[order].astype(np.uint32),
        max(training.classes, 1),
    )
