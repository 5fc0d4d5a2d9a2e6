import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from impute_dask.errors import InputError
from impute_dask.methods import em
from impute_dask.models import features
from tests.methods.matrices import as_table, matrix_of, with_holes


def estimates(ran):
    found = ran.result.manifest["steps"][0]["estimates"]
    return np.array(found["mean"]), np.array(found["covariance"])


@pytest.mark.parametrize("sampled", [False, True])
def test_a_monotone_pattern_has_a_closed_form(run, monkeypatch, sampled):
    """Anderson (1957): x on all rows, and the regression of y on x on the complete ones."""
    if sampled:
        monkeypatch.setattr(em, "sample_rows", lambda data: 300)
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, 3000)
    y = 1 + 3 * x + rng.normal(0, 4, 3000)
    is_gap = rng.random(3000) < np.where(x > 5, 0.4, 0.05)
    table = pa.table({"x": x, "y": pa.array(y, mask=is_gap)})
    ran = run(table[:1000], table[1000:], method="em", tolerance=1e-4)

    slope, intercept = np.polyfit(x[~is_gap], y[~is_gap], 1)
    residual = np.var((y - slope * x)[~is_gap])
    shared, close = slope * x.var(), 2e-3 if sampled else 2e-5
    mean, covariance = estimates(ran)
    np.testing.assert_allclose(mean, [x.mean(), intercept + slope * x.mean()], close)
    expected = [[x.var(), shared], [shared, residual + slope * shared]]
    np.testing.assert_allclose(covariance, expected, close)
    np.testing.assert_allclose(
        np.array(ran["y"])[is_gap], intercept + slope * x[is_gap], 0, 20 * close
    )
    assert bool(ran.result.manifest["steps"][0]["passes"]) == sampled


def test_the_likelihood_rises_with_each_sweep(run):
    rng = np.random.default_rng(1)
    holed = with_holes(rng.normal(size=(200, 4)) @ rng.normal(size=(4, 4)), 0.35)

    def likelihood(mean, covariance):
        total = 0
        for known in np.unique(~np.isnan(holed), axis=0):
            rows = holed[(np.isnan(holed) != known).all(axis=1)][:, known]
            if known.any():
                normal = stats.multivariate_normal(mean[known], covariance[known][:, known])
                total += np.sum(normal.logpdf(rows))
        return total

    runs = [run(as_table(holed), method="em", sweeps=sweeps) for sweeps in (1, 2, 3, 6, 200)]
    trace = [likelihood(*estimates(ran)) for ran in runs]
    assert (np.diff(trace) > 0).all()
    mean, covariance = estimates(runs[-1])
    assert all(likelihood(mean, covariance * f) < trace[-1] for f in (0.99, 1.01))
    assert not np.isnan(matrix_of(runs[-1])).any()


def test_few_rows_for_each_column_get_a_ridge(run):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 40)) + rng.normal(size=(80, 40))
    holed = with_holes(truth, 0.2)
    misses = (matrix_of(run(as_table(holed), method="em")) - truth)[np.isnan(holed)]
    assert misses.std() < 1.15  # the noise alone is 1


def test_many_rare_levels_do_not_outvote_the_commonest(run):
    rng = np.random.default_rng(0)
    town = np.where(rng.random(3000) < 0.2, 0, rng.integers(1, 200, 3000)).astype(str)
    table = {"town": pa.array(town, mask=np.arange(3000) < 100), "x": rng.normal(size=3000)}
    assert set(run(table, method="em")["town"][:100]) == {"0"}


def test_a_table_that_is_too_wide_is_refused(run, monkeypatch):
    monkeypatch.setattr(features, "_MAX_DIMENSIONS", 3)
    with pytest.raises(InputError, match="up to 3 numbers"):
        run(as_table(with_holes(np.eye(4), 0.2)), method="em")
