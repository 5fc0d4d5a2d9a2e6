"""Ridge regressions, one for each kind of gap, shrunken towards the regression of all kinds."""

from typing import NamedTuple

import numpy as np

from impute_dask.models.context.history import GAP_KINDS

FOLDS = 3
_PENALTIES = 0.3, 5.0, 60.0, 1e3, 1e5
_MAX_INFLUENCE = 1.5
"""Larger residuals, in root mean squares, are weighted down as by Huber (1964)."""


class Design(NamedTuple):
    terms: np.ndarray
    """A row for each regressor, and a column for each cell."""
    outcome: np.ndarray
    weights: np.ndarray
    kinds: np.ndarray
    folds: np.ndarray
    """Cells that are near each other must share a fold."""


def fit_ridges(design: Design) -> np.ndarray:
    """A row of coefficients for each kind. Cross-validation chooses each kind's penalty."""
    coefficients = _fit(design, design.weights)
    errors = np.abs(design.outcome - predict_ridges(coefficients, design.terms, design.kinds))
    errors *= np.sqrt(design.weights)
    squares = np.bincount(design.kinds, errors**2, GAP_KINDS)
    limits = _MAX_INFLUENCE * np.sqrt(squares / np.bincount(design.kinds, None, GAP_KINDS).clip(1))
    robust = np.minimum((limits[design.kinds] + 1e-9) / (errors + 1e-9), 1)
    return _fit(design, design.weights * robust.astype(np.float32))


def predict_ridges(coefficients: np.ndarray, terms: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    return np.take_along_axis(coefficients @ terms, kinds[None], axis=0)[0]


def _fit(design: Design, weights: np.ndarray) -> np.ndarray:
    cells, width = design.kinds.astype(int) * FOLDS + design.folds, len(design.terms)
    rows = np.vstack([design.terms, design.outcome]) * np.sqrt(weights / weights.mean())
    parts = (rows.compress(cells == cell, axis=1) for cell in range(GAP_KINDS * FOLDS))
    grams = np.array([part @ part.T for part in parts], float).reshape(
        -1, FOLDS, width + 1, width + 1
    )
    scales = np.sqrt(np.diag(grams.sum(axis=(0, 1))) / len(cells)) + 1e-4
    grams /= np.outer(scales, scales)
    pooled = _ridge(grams[:-1].sum(axis=0), np.zeros((FOLDS + 1, width)))
    # A cell that is alone has no line, so its regression has nothing in common with the others.
    fitted = [*(_ridge(gram, pooled) for gram in grams[:-1]), _ridge(grams[-1], 0 * pooled)]
    return (np.array(fitted)[:, -1] * scales[-1] / scales[:-1]).astype(np.float32)


def _ridge(grams: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """The coefficients without each fold, and last with all of them. The outcome is last."""
    trained = np.concatenate([grams.sum(axis=0) - grams, grams.sum(axis=0)[None]])
    if not trained.any():
        return priors
    best, least, identity = priors, np.inf, np.eye(priors.shape[1])
    for penalty in reversed(_PENALTIES):
        right = trained[:, :-1, -1] + penalty * priors
        fitted = np.linalg.solve(trained[:, :-1, :-1] + penalty * identity, right[..., None])[
            ..., 0
        ]
        signed = np.column_stack([fitted[:-1], -np.ones(FOLDS)])
        if (loss := np.einsum("fi,fij,fj", signed, grams, signed)) < least * (1 - 1e-4):
            best, least = fitted, loss
    return best
