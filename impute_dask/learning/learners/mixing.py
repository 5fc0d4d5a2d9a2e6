"""How to weigh several predictions of the same cells."""

import numpy as np


def loss(predictions: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Each row's squared error: of a number (one column), or of class probabilities (Brier's)."""
    if predictions.shape[1] == 1:
        return (predictions[:, 0] - outcome) ** 2
    own = predictions[np.arange(len(outcome)), outcome.astype(np.int64)]
    return np.einsum("ij,ij->i", predictions, predictions) - 2 * own + 1


def mixed(members: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    total = np.zeros(members[0].shape)
    for weight, member in zip(weights, members, strict=True):
        if weight:
            total += weight * member
    return total


def best_weights(members: list[np.ndarray], outcome: np.ndarray) -> np.ndarray:
    """The shares, adding up to one, whose mixture has the least loss."""
    is_class = members[0].shape[1] > 1
    truth = outcome[:, None] == np.arange(members[0].shape[1]) if is_class else outcome[:, None]
    errors = np.stack([(member - truth).ravel() for member in members])
    products = errors @ errors.T
    products += np.diag(np.diag(products)) / len(outcome) + 1e-12 * np.eye(len(members))
    weights, used = np.zeros(len(members)), list(range(len(members)))
    while (shares := np.linalg.solve(products[np.ix_(used, used)], np.ones(len(used)))).min() < 0:
        del used[shares.argmin()]
    weights[used] = shares / shares.sum()
    return weights.round(6)


def nonnegative_fit(inputs: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Least squares without negative slopes, by dropping the inputs that would get one."""
    slopes, used = np.zeros(inputs.shape[1]), list(range(inputs.shape[1]))
    while used and (found := np.linalg.lstsq(inputs[:, used], outcome, rcond=1e-5)[0]).min() < 0:
        del used[found.argmin()]
    slopes[used] = found if used else 0
    return slopes
