"""The kernels against the textbook formulas for a normal distribution."""

import numpy as np
import pytest

from impute_dask.models.gaussian.kernels import LEVEL
from impute_dask.models.gaussian.normal import Gaussian


def model(d, rng):
    root, members = rng.normal(size=(d, 2 * d)), np.arange(d + 1, dtype=np.uint32)
    return Gaussian(
        members[:-1], members, np.zeros(d), np.ones(d), np.zeros(d), root @ root.T / d, 0.0
    )


def conditional(covariance, row, wanted, known):
    slopes = np.linalg.solve(covariance[np.ix_(known, known)], covariance[np.ix_(known, wanted)]).T
    return slopes @ row[known], covariance[np.ix_(wanted, wanted)] - slopes @ covariance[
        np.ix_(known, wanted)
    ]


@pytest.mark.parametrize("gaps", [1, 3, 4, 5, 8, 11, 14])
def test_means_errors_and_covariances_of_gaps(gaps):
    rng = np.random.default_rng(gaps)
    normal, row, order = model(14, rng), rng.normal(size=14), rng.permutation(14)
    missing, known = order[:gaps], order[gaps:]
    mean, covariance = conditional(normal.covariance, row, missing, known)
    row[missing] = np.nan
    errors = np.zeros((1, 14), np.float32)
    completed = normal.complete(row[:, None], np.arange(1), errors)
    np.testing.assert_allclose(completed[0, missing], mean, atol=1e-9)
    np.testing.assert_allclose(errors[0, missing] ** 2, np.diag(covariance), rtol=1e-5)
    correction = normal.expect(row[:, None]).products - completed.T @ completed
    np.testing.assert_allclose(correction[np.ix_(missing, missing)], covariance, atol=1e-9)

    # Unit noise in each dimension in turn gives the columns of a root of the covariance.
    roots = normal.complete(row[:, None], np.zeros(14, np.int64), noise=np.eye(14)) - completed
    np.testing.assert_allclose((roots.T @ roots)[np.ix_(missing, missing)], covariance, atol=1e-9)


def test_rows_that_share_part_of_a_factor_get_what_they_would_alone():
    rng, starts = np.random.default_rng(0), np.array([0, 6, 11, 14, 15, 16], np.uint32)
    weights, covariance = np.array([0.0, 0, 0, 1, 1]), model(16, rng).covariance
    members = np.arange(5, dtype=np.uint32)
    normal = Gaussian(members, starts, np.zeros(5), weights, rng.random(16), covariance, 0.0)
    values = np.where(rng.random((5, 200)) < 0.4, np.nan, rng.integers(7, size=(5, 200)))
    errors = np.zeros((2, 200, 16), np.float32)
    together = normal.complete(values, np.arange(200), errors[0])
    alone = [normal.complete(values, np.array([i]), errors[1, i : i + 1]) for i in range(200)]
    np.testing.assert_allclose(together, np.vstack(alone), atol=1e-9)
    np.testing.assert_allclose(errors[0], errors[1], rtol=1e-5)
    products = sum(normal.expect(values[:, [i]]).products for i in range(200))
    np.testing.assert_allclose(normal.expect(values).products, products, atol=1e-8)


def test_an_out_of_fold_prediction_sees_neither_its_cell_nor_its_fold():
    rng = np.random.default_rng(0)
    values = np.vstack([rng.normal(size=(5, 80)), rng.integers(4, size=80)])
    starts, weights = np.array([0, 1, 2, 3, 4, 5, 8], np.uint32), np.array([1.0] * 5 + [0])
    normal = Gaussian(
        np.arange(6, dtype=np.uint32), starts, np.zeros(6), weights, np.zeros(8), np.eye(8), 0.0
    )
    visible, folds = np.where(rng.random(values.shape) < 0.3, np.nan, values), np.arange(80) % 2
    guesses = normal.out_of_fold(values, visible, folds)[0]

    rows = np.hstack([values[:5].T, LEVEL * (values[5, :, None] == [1, 2, 3])])
    mean, covariance = rows[1::2].mean(axis=0), np.cov(rows[1::2].T, ddof=0)
    owner = np.repeat(np.arange(6), np.diff(starts))
    for i, j in np.ndindex(10, 6):
        known = np.flatnonzero(~np.isnan(visible[owner, 2 * i]) & (owner != j))
        expected = conditional(covariance, rows[2 * i] - mean, np.flatnonzero(owner == j), known)[0]
        np.testing.assert_allclose(
            guesses[2 * i, owner == j], expected + mean[owner == j], atol=1e-9
        )
