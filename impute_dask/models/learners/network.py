"""A multi-layer perceptron. scikit-learn trains it, and its weights are kept as plain arrays."""

import numpy as np

from impute_dask.models.learners.base import FittedLearner, TrainingSet, design_matrix, loss
from impute_dask.models.learners.regression import fit_regression, softmax
from impute_dask.table.stored import stored

_PATIENCE = 6
_MIN_BATCH, _MAX_BATCH = 32, 256
_MAX_INPUT = 8
"""In standard deviations; a rule of thumb. A larger outlier would derail the gradient descent."""


@stored("network", "levels weights biases classes")
class Network(FittedLearner):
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


def fit_network(
    training: TrainingSet, layers: list[int], epochs: int
) -> tuple[FittedLearner, np.ndarray]:
    """Train by Adam, with early stopping on the validation rows."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    train, validation = training.split()
    train = np.repeat(train, training.counts[train])
    inputs = _encoded(training.inputs[train], training.levels)
    outcome = training.outcome[train].astype(np.int64 if training.classes else np.float32)
    model = (MLPClassifier if training.classes else MLPRegressor)(
        hidden_layer_sizes=layers,
        alpha=min(200 / len(train), 1.0),
        batch_size=min(int(np.clip(len(train) // 16, _MIN_BATCH, _MAX_BATCH)), len(train)),
        learning_rate_init=0.004,
        random_state=np.random.RandomState(training.seed()),
    )
    classes = {"classes": np.arange(training.classes)} if training.classes else {}
    best_loss, best_epoch = np.inf, 0
    for epoch in range(epochs):
        model.partial_fit(inputs, outcome, **classes)
        weights, biases = ([a.copy() for a in part] for part in (model.coefs_, model.intercepts_))
        network = Network(training.levels, weights, biases, training.classes)
        predictions = network.predict(training.inputs[validation])
        error = loss(predictions, training.outcome[validation]).mean()
        if not epoch or error < best_loss:
            best, best_loss, best_epoch = network, error, epoch
        elif epoch >= best_epoch + _PATIENCE:
            break
    # Matching donors on a network's noisy predictions weakens linear relations.
    if training.bootstrap_noise is not None:
        regression, guesses = fit_regression(training)
        if not training.prefers(best, regression, validation):
            return regression, guesses
    return best, training.predictions(best, validation)


def _encoded(inputs: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.clip(design_matrix(inputs, levels), -_MAX_INPUT, _MAX_INPUT).astype(np.float32)
