"""Chooses how much is added to each variance, for columns that are many or collinear."""

from dataclasses import replace

import numpy as np

from impute_dask.learning.gaussian.normal import Gaussian

_ROWS_A_DIMENSION = 200
"""With so many rows for each dimension, a ridge changes nothing."""
_RIDGES = (1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_HELD_OUT = 0.15
_MANY_DIMENSIONS = 128


def with_ridge(block: Gaussian, values: np.ndarray, seed: int) -> Gaussian:
    """Hide some cells, and lower the ridge for as long as they are predicted better."""
    rows = np.arange(values.shape[1])
    if len(rows) >= _ROWS_A_DIMENSION * block.dimensions:
        return block
    truth = block.complete(values, rows) + block.mean
    is_hidden = (np.random.default_rng(seed).random(values.shape) < _HELD_OUT) & ~np.isnan(values)
    holed = np.where(is_hidden, np.nan, values)
    is_scored = np.repeat(is_hidden[block.features], np.diff(block.starts), axis=0).T
    baseline = np.sum(((truth - block.mean) * is_scored) ** 2, axis=0)
    if not (baseline > 0).any():
        return replace(block, ridge=_RIDGES[-2])
    weights = (baseline > 0) / np.repeat(np.diff(block.starts), np.diff(block.starts))
    baseline += 0.01 * is_scored.sum(axis=0) + 1e-30

    trial = replace(block, covariance=np.diag(np.diag(block.covariance)))
    best, least = block, np.inf
    for ridge in _RIDGES:
        trial = replace(trial, ridge=ridge)
        for _ in range(3 if block.dimensions < _MANY_DIMENSIONS else 2):
            trial = trial.maximize(trial.expect(holed))
        errors = (trial.complete(holed, rows) + trial.mean - truth) * is_scored
        loss = weights @ np.sqrt(np.sum(errors**2, axis=0) / baseline)
        if loss > least:
            break
        best, least = trial, loss
    return best
