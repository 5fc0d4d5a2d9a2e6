"""Regularised multinomial logistic regression."""

import numpy as np

from impute_dask.table.stored import stored

MOST_CLASSES = 128
_BUDGET = 10_000_000
"""Rows x inputs x classes of one fit."""
_STEPS = 60


def softmax(scores: np.ndarray) -> np.ndarray:
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


@stored("logistic")
class Logistic:
    classes: np.ndarray
    slopes: np.ndarray
    intercepts: np.ndarray

    @staticmethod
    def affordable_rows(inputs: int, classes: int) -> int:
        return max(_BUDGET // (inputs * min(classes, MOST_CLASSES)), 2_000)

    @classmethod
    def fit(cls, inputs: np.ndarray, labels: np.ndarray) -> "Logistic":
        """Labels are level codes, commonest first. Inputs should have about unit variance."""
        # SciPy takes a third of a second to import, which tables of numbers need not pay.
        from scipy.optimize import minimize

        is_common = labels <= max(MOST_CLASSES - 1, labels.min())
        inputs, labels = inputs[is_common], labels[is_common]
        classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        # Single precision halves the time, and hides how the sums behind the inputs were rounded.
        design = np.vstack([inputs.T, np.ones(len(inputs))]).astype(np.float32).astype(float)
        rows, shape = np.arange(len(index)), (len(classes), len(design))
        penalty = np.append(np.full(inputs.shape[1], max(1.0, inputs.shape[1] / 20)), 1e-3)

        # In coordinates that whiten a bound on the Hessian, a few dozen steps are enough.
        bound = design @ design.T / (2 * len(classes)) + np.diag(penalty)
        whiten = np.linalg.inv(np.linalg.cholesky(bound))
        start, design = np.zeros(shape), design.astype(np.float32)
        start[:, -1] = np.log(counts / counts.max())

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = start + flat.reshape(shape) @ whiten
            scores = weights.astype(np.float32) @ design
            scores -= scores.max(axis=0)
            own = scores[index, rows].sum(dtype=float)
            totals = np.exp(scores, out=scores).sum(axis=0)
            scores /= totals
            scores[index, rows] -= 1
            gradient = (scores @ design.T + weights * penalty) @ whiten.T
            return np.log(totals).sum(dtype=float) - own + np.sum(
                weights**2 * penalty
            ) / 2, gradient.ravel()

        options = {"maxiter": _STEPS, "ftol": 1e-5}
        found = minimize(loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options)
        weights = start + found.x.reshape(shape) @ whiten
        return cls(classes, weights[:, :-1].T.copy(), weights[:, -1].copy())

    def probabilities(self, inputs: np.ndarray, classes: int) -> np.ndarray:
        """For each row, the probability of each of the codes below `classes`."""
        found = np.zeros((len(inputs), classes))
        found[:, self.classes] = softmax(inputs @ self.slopes + self.intercepts)
        return found

    def likeliest(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class, and its probability."""
        shares = softmax(inputs @ self.slopes + self.intercepts)
        return self.classes[shares.argmax(axis=1)], shares.max(axis=1)
