import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.imputation.bayes_mi import MI

import impute_dask as imp
from impute_dask import InputError
from impute_dask.stats.pooling import pool


def test_matches_the_closed_form():
    pooled = pool([1.0, 2.0, 3.0], [0.5, 1.0, 1.5], df=10)
    # Within is 1 and between is 1, so the total is 7/3, of which 4/7 is due to the gaps.
    old, observed = 2 / (4 / 7) ** 2, 11 / 13 * 10 * 3 / 7
    df = old * observed / (old + observed)
    assert (pooled.estimate, pooled.std_error**2, pooled.riv) == pytest.approx((2, 7 / 3, 4 / 3))
    assert pooled.df == pytest.approx(df)
    assert pooled.fmi == pytest.approx((4 / 3 + 2 / (df + 3)) / (7 / 3))
    assert (pooled.low, pooled.high) == pytest.approx(stats.t.interval(0.95, df, 2, np.sqrt(7 / 3)))
    assert pooled.p_value == pytest.approx(2 * stats.t.sf(2 / np.sqrt(7 / 3), df))
    assert pool([1, 2, 3], [0.5, 1, 1.5]).df == pytest.approx(old)


def test_takes_statsmodels_results_and_agrees_with_its_rules():
    rng = np.random.default_rng(0)
    frames = [pd.DataFrame(rng.normal(size=(40, 2)), columns=["x", "y"]) for _ in range(4)]
    fits = [smf.ols("y ~ x", frame).fit() for frame in frames]
    params, covariance, _ = MI._combine(
        None, [f.params.values for f in fits], [f.cov_params().values for f in fits]
    )
    pooled = pool(fits)
    table = pooled.to_pandas()
    assert list(table.index) == ["Intercept", "x"]
    np.testing.assert_allclose(table.estimate, params)
    np.testing.assert_allclose(table.std_error**2, np.diag(covariance))
    assert (table.df < 38).all()
    assert f"{params[1]:.4g}" in str(pooled).splitlines()[2]


def test_terms_are_matched_by_name():
    estimates = [pd.Series({"a": 1, "b": 10}), pd.Series({"b": 12, "a": 3})]
    assert pool(estimates, [{"b": 1, "a": 4}] * 2).within.tolist() == [4, 1]
    assert pool(pd.DataFrame(estimates), np.ones((2, 2))).estimate.tolist() == [2, 11]


def test_equal_estimates_give_the_complete_data_interval():
    pooled = pool([3, 3], [4, 4], confidence=0.9)
    assert (pooled.fmi, pooled.high) == pytest.approx((0, 3 + 2 * stats.norm.ppf(0.95)))
    exact = pool([3, 3], [0, 0])
    assert (exact.low, exact.high) == (3, 3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1], [1]), {}, "2 or more"),
        (([1, 2],), {}, "statsmodels results with"),
        (([1, 2], [1]), {}, "one variance for each"),
        (([[1, 2]] * 2, [np.eye(2)] * 2), {}, "diagonal"),
        (([1, 2], [1, -1]), {}, "not negative"),
        (([1, np.nan], [1, 1]), {}, "finite"),
        (([{"a": 1}, {"b": 1}], [[1], [1]]), {}, "same model"),
        (([1, 2], [1, 1]), {"confidence": 95}, "between 0 and 1"),
        (([1, 2], [1, 1]), {"df": 0}, "above 0"),
    ],
)
def test_refuses_bad_input(arguments, options, message):
    with pytest.raises(InputError, match=message):
        pool(*arguments, **options)


@pytest.fixture(scope="module")
def frames():
    rng, rows = np.random.default_rng(0), 300
    x, site, kind = rng.normal(size=rows), np.arange(rows) % 6, rng.integers(0, 3, rows)
    frame = pd.DataFrame({"site": site, "kind": kind, "died": rng.random(rows) < 0.2})
    frame = frame.assign(y=x + rng.normal(size=rows), days=rng.exponential(np.exp(-x)))
    return [frame.assign(x=x + rng.normal(0, 0.2, rows)) for _ in range(5)]


def test_clusters_and_events_bound_the_degrees_of_freedom(frames):
    options = {"cov_type": "cluster", "cov_kwds": {"groups": frames[0].site}}
    assert 3 < imp.pool([smf.ols("y ~ x", f).fit(**options) for f in frames]).df.max() < 5
    fits = [smf.phreg("days ~ x + y", f, status=f.died.to_numpy()).fit() for f in frames]
    pooled = imp.pool(fits)
    assert pooled.terms == ["x", "y"]
    assert pooled.estimate == pytest.approx(np.mean([fit.params for fit in fits], axis=0))
    assert pooled.df.max() < frames[0].died.sum()


def test_a_multinomial_fit_has_terms_for_each_outcome(frames):
    fit = smf.mnlogit("kind ~ x + y", frames[0]).fit(disp=0)
    row = imp.pool([fit, fit]).to_pandas().loc["2: x"]
    assert (row.estimate, row.std_error) == pytest.approx((fit.params[1].x, fit.bse[1].x))
    expected = fit.wald_test(np.eye(6)[[1, 4]], use_f=True, scalar=True).statistic
    assert imp.pool_test([fit, fit], "x").statistic == pytest.approx(expected)


def test_without_missing_information_tests_and_r_squared_are_the_fits_own(frames):
    fit = smf.ols("y ~ x + C(kind) + x:C(kind)", frames[0]).fit()
    found, expected = imp.pool_test([fit] * 3, "kind"), fit.f_test(np.eye(6)[[1, 2]])
    assert (found.statistic, found.df_terms) == (pytest.approx(expected.fvalue), 2)
    assert found.p_value == pytest.approx(expected.pvalue, abs=1e-4)
    assert imp.pool_r_squared([fit] * 3).estimate == pytest.approx(fit.rsquared)
    with pytest.raises(imp.InputError, match="no term 'z'"):
        imp.pool_test([fit] * 3, ["x", "z"])


def test_the_test_of_one_term_is_the_square_of_its_pooled_t(frames):
    fits = [smf.ols("y ~ x", f).fit() for f in frames]
    row, found = imp.pool(fits).to_pandas().loc["x"], imp.pool_test(fits, "x")
    expected = (row.estimate / row.std_error) ** 2, row.df, row.riv
    assert (found.statistic, found.df, found.riv) == pytest.approx(expected)
    low, high = sorted(fit.rsquared for fit in fits)[::4]
    pooled = imp.pool_r_squared(fits)
    assert pooled.low < low < pooled.estimate < high < pooled.high
