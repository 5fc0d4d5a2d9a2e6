"""A multi-layer perceptron. scikit-learn trains it, and its weights are kept as plain arrays."""

import numpy as np

from impute_dask.learning.chain.lesson import Lesson, Predictor, design
from impute_dask.learning.chain.regressions import regress
from impute_dask.learning.learners.logistic import softmax
from impute_dask.learning.learners.mixing import loss
from impute_dask.table.stored import stored

_PATIENCE = 6
_LEAST_BATCH, _MOST_BATCH = 32, 256
_REACH = 8
"""In standard deviations. Beyond it an outlier would only derail the descent."""


@stored("network")
class Network(Predictor):
    levels: np.ndarray
    weights: list[np.ndarray]
    biases: list[np.ndarray]
    classes: int

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        signal = _encoded(inputs, self.levels).astype(float)
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            signal = (np.maximum(signal, 0, out=signal) if depth else signal) @ weights
            signal += biases
        if not self.classes:
            return signal
        return softmax(signal * [0, 1] if self.classes == 2 else signal)


def _encoded(inputs: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.clip(design(inputs, levels), -_REACH, _REACH).astype(np.float32)


def train_network(lesson: Lesson, layers: list[int], epochs: int) -> tuple[Predictor, np.ndarray]:
    """Train by Adam, and keep the epoch that did best on the rows set aside."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    train, check = lesson.split()
    train = np.repeat(train, lesson.counts[train])
    inputs = _encoded(lesson.inputs[train], lesson.levels)
    outcome = lesson.outcome[train].astype(np.int64 if lesson.classes else np.float32)
    model = (MLPClassifier if lesson.classes else MLPRegressor)(
        hidden_layer_sizes=layers,
        alpha=min(200 / len(train), 1.0),
        batch_size=min(int(np.clip(len(train) // 16, _LEAST_BATCH, _MOST_BATCH)), len(train)),
        learning_rate_init=0.004,
        random_state=np.random.RandomState(lesson.seed()),
    )
    classes = {"classes": np.arange(lesson.classes)} if lesson.classes else {}
    tried: list[tuple[float, int, Network]] = []
    for epoch in range(epochs):
        model.partial_fit(inputs, outcome, **classes)
        weights, biases = ([a.copy() for a in part] for part in (model.coefs_, model.intercepts_))
        network = Network(lesson.levels, weights, biases, lesson.classes)
        error = loss(network.predict(lesson.inputs[check]), lesson.outcome[check]).mean()
        tried = [min([*tried, (error, epoch, network)])]
        if epoch >= tried[0][1] + _PATIENCE:
            break
    best = tried[0][2]
    # Donors that are matched on a network's noisy guesses weaken straight relations.
    if lesson.luck is not None and not lesson.prefers(best, (line := regress(lesson))[0], check):
        return line
    guesses = (
        np.full(len(lesson.outcome), np.nan) if lesson.classes else lesson.guesses(best, check)
    )
    return best, guesses
