import cvxpy
import numpy as np
import pyarrow as pa
import pytest

from impute_dask.models import features
from impute_dask.models.low_rank import Biscale, fold_in
from tests.methods.matrices import as_table, matrix_of, relative_error, with_holes

METHODS = ["soft_impute", "iterative_svd", "matrix_factorization", "nuclear_norm"]
CONVERGED = {"sweeps": 5000, "tolerance": 1e-9}


def planted(rows, columns, rank, noise=0.0):
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))
    return matrix + noise * rng.normal(size=matrix.shape)


def assert_fills_are(ran, holed, expected):
    """As best guesses, fills are kept within the observed range."""
    expected = np.clip(expected, np.nanmin(holed, axis=0), np.nanmax(holed, axis=0))
    gaps = np.isnan(holed)
    np.testing.assert_allclose(matrix_of(ran)[gaps], expected[gaps], atol=2e-3)


def solved(problem):
    problem.solve(solver="SCS", eps=1e-8)


@pytest.mark.parametrize("standardize", [False, True])
def test_soft_impute_is_the_convex_optimum(run, standardize):
    holed = with_holes(planted(30, 6, 2, noise=0.3) + 2, 0.2)
    scales = np.nanstd(holed, axis=0) if standardize else 1
    low, level = cvxpy.Variable(holed.shape), cvxpy.Variable((1, 6))
    fitted = low + np.full((30, 1), float(standardize)) @ level
    misfit = cvxpy.multiply(~np.isnan(holed), fitted - np.nan_to_num(holed / scales))
    penalty = 0.25 * np.sqrt(30) * cvxpy.normNuc(low)
    solved(cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(misfit) / 2 + penalty)))
    options = {"shrinkage": 0.25, "standardize": standardize} | CONVERGED
    for method, more in (("soft_impute", {}), ("matrix_factorization", {"rank": 5})):
        ran = run(as_table(holed), method=method, **options, **more)
        assert_fills_are(ran, holed, fitted.value * scales)


@pytest.mark.parametrize("noise", [0, 0.3])
def test_nuclear_norm_is_the_convex_optimum(run, noise):
    holed = with_holes(planted(30, 8, 2, noise), 0.2)
    known, whole = ~np.isnan(holed), cvxpy.Variable(holed.shape)
    solved(cvxpy.Problem(cvxpy.Minimize(cvxpy.normNuc(whole)), [whole[known] == holed[known]]))
    step = {"method": "nuclear_norm", "standardize": False, **CONVERGED}
    ran = run(as_table(holed), recipe={"steps": [step], "infer": False})
    assert_fills_are(ran, holed, whole.value)


def test_plain_iterative_svd_is_the_textbook_loop(run):
    holed = with_holes(planted(80, 10, 2, noise=0.1), 0.15)
    filled = np.nan_to_num(holed)
    for _ in range(500):
        u, s, vt = np.linalg.svd(filled, full_matrices=False)
        filled = np.where(np.isnan(holed), u[:, :2] * s[:2] @ vt[:2], holed)
    options = {"rank": 2, "regularize": False, "standardize": False} | CONVERGED
    assert_fills_are(run(as_table(holed), method="iterative_svd", **options), holed, filled)


@pytest.mark.parametrize("method", METHODS)
def test_a_planted_matrix_is_recovered_with_no_options(run, method):
    truth = planted(600, 30, 3) * np.geomspace(0.01, 100, 30) + 7
    holed = with_holes(truth, 0.2)
    ran = run(as_table(holed), method=method)
    inside = (truth >= np.nanmin(holed, axis=0)) & (truth <= np.nanmax(holed, axis=0))
    errors = (matrix_of(ran) - truth) / truth.std(axis=0)
    assert np.sqrt(np.mean(errors[inside & np.isnan(holed)] ** 2)) < 0.005
    assert ran.result.manifest["steps"][0]["converged"]


@pytest.mark.parametrize("method", ["iterative_svd", "matrix_factorization"])
def test_the_held_out_choice_finds_the_rank_under_noise(run, method):
    ran = run(as_table(with_holes(planted(1000, 24, 4, noise=0.5), 0.2)), method=method)
    assert ran.result.manifest["steps"][0]["rank"] == 4


def test_rows_beyond_the_sample_count(run, monkeypatch):
    truth = planted(4000, 12, 3, noise=0.5)
    holed = with_holes(truth, 0.2)
    options = {"method": "soft_impute", "shrinkage": 0.2}
    whole = matrix_of(run(as_table(holed), **options))
    monkeypatch.setattr(features, "sample_rows", lambda *_, **__: 100)
    ran = run(as_table(holed[:1500]), as_table(holed[1500:]), **options)
    assert relative_error(matrix_of(ran), whole, holed) < 0.04
    assert ran.result.manifest["steps"][0]["passes"] > 0


@pytest.mark.parametrize("method", METHODS)
def test_biscale_takes_out_the_level_of_each_row(run, method):
    rng = np.random.default_rng(2)
    truth = planted(400, 25, 1, noise=0.1) + rng.normal(0, 30, (400, 1)) + rng.normal(0, 3, 25)
    holed = with_holes(truth, 0.15)
    options = {"rank": 2} if method in METHODS[1:3] else {}
    step = {"method": method, "biscale": True, "standardize": False, **options}
    ran = run(as_table(holed), recipe={"infer": False, "steps": [step]})
    inside = (truth >= np.nanmin(holed, axis=0)) & (truth <= np.nanmax(holed, axis=0))
    assert np.median(np.abs(matrix_of(ran) - truth)[inside & np.isnan(holed)]) < 0.2


def test_biscaled_rows_and_columns_are_standard():
    rng = np.random.default_rng(3)
    cells = rng.normal(size=(20, 900)) * rng.uniform(1, 3, 900) * rng.uniform(1, 3, (20, 1))
    points = with_holes(cells + rng.normal(0, 9, 900) + rng.normal(0, 9, (20, 1)), 0.2)
    Biscale.fit(points, np.ones(20, bool)).standardize(points)
    for axis in (0, 1):
        np.testing.assert_allclose(np.nanmean(points**2, axis), 1, atol=1e-3)
        assert np.abs(np.nanmean(points, axis)).mean() < 0.1


def test_folding_in_is_a_ridge_regression_at_any_share_of_gaps():
    rng = np.random.default_rng(4)
    factors, points = rng.normal(size=(30, 4)), rng.normal(size=(30, 50))
    points[rng.random(points.shape) < np.linspace(0, 1, 50)] = np.nan
    found = points.copy()
    fold_in(found, factors, 0.3, np.linalg.inv(factors @ factors.T + 0.3 * np.eye(30)))
    for row, completed in zip(points.T, found.T, strict=True):
        own = factors[known := ~np.isnan(row)]
        scores = np.linalg.solve(own.T @ own + 0.3 * np.eye(4), own.T @ row[known])
        np.testing.assert_allclose(completed, np.where(known, row, factors @ scores), atol=1e-9)


@pytest.mark.parametrize("method", [*METHODS, "em", "fuzzy_kmeans"])
def test_degenerate_tables_are_filled(run, method):
    assert run({"x": [1.0, None, 3.0]}, method=method)["x"] == [1, 2, 3]
    flat = run({"x": [5, None, 5], "y": [1.0, 1.0, None], "c": ["a", None, "a"]}, method=method)
    assert (flat["x"], flat["y"], flat["c"]) == ([5] * 3, [1] * 3, ["a"] * 3)
    apart = run({"x": [1e300, 3e300, None, None], "y": [None, None, 1.0, 3.0]}, method=method)
    assert 1e300 <= apart["x"][2] <= 3e300


@pytest.mark.parametrize("method", [*METHODS, "em", "fuzzy_kmeans"])
def test_a_column_that_is_no_predictor_is_filled_but_not_used(run, method):
    holed = with_holes(planted(200, 4, 1, noise=0.2), 0.15)
    table = as_table(holed)
    first = run(table, method=method, predictors=table.column_names[:3])
    other = table.set_column(3, "x003", pa.array(holed[::-1, 3].copy()))
    np.testing.assert_array_equal(
        matrix_of(run(other, model=first.result.model))[:, :3], matrix_of(first)[:, :3]
    )
    assert relative_error(matrix_of(first), planted(200, 4, 1, noise=0.2), holed) < 0.7
