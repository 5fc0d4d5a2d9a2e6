import numpy as np
import pyarrow as pa
import pytest
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import impute_dask as imp
from tests.synthetic import as_table, as_values, factor_data, rmse


@pytest.mark.filterwarnings("ignore:.*Early stopping")
def test_as_accurate_as_scikit_learn(run):
    truth, holed = factor_data(5000)
    ran = run(as_table(holed), method="mice")
    wanted = rmse(IterativeImputer().fit_transform(holed), truth, holed)
    assert rmse(as_values(ran.table), truth, holed) < 1.005 * wanted
    report = ran.result.manifest["steps"][0]["convergence"]
    assert {name: column["converged"] for name, column in report.items()} == dict.fromkeys(
        ran.table.column_names, True
    )


def test_a_saved_model_reaches_the_best_possible_error_at_60_percent_missing(run):
    rng, covariance = np.random.default_rng(0), 0.3 * np.eye(8) + 0.7
    truth = rng.multivariate_normal(np.zeros(8), covariance, 6000)
    holed = np.where(rng.random(truth.shape) < 0.6, np.nan, truth)
    model = run(as_table(holed[:3000]), method="mice").result.model
    filled = as_values(run(as_table(holed[3000:]), model=model).table)
    # Given m others, a column's variance is 1 - m r^2 / (1 + (m - 1) r).
    seen = (~np.isnan(holed[3000:])).sum(axis=1)
    best = np.sqrt(np.average(1 - seen * 0.49 / (0.3 + 0.7 * seen), weights=8 - seen))
    assert rmse(filled, truth[3000:], holed[3000:]) == pytest.approx(best, rel=0.03)


def test_parameters_come_from_all_rows_and_survive_saving(run):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200_000)
    y = 2 * x + rng.normal(size=len(x))
    gaps = rng.random(len(x)) < 0.05
    ran = run({"x": x, "y": pa.array(y, mask=gaps)}, method="mice", tolerance=1e-6)
    line = np.polyfit(x[~gaps], y[~gaps], 1)
    wanted = np.clip(np.polyval(line, x[gaps]), y[~gaps].min(), y[~gaps].max())
    np.testing.assert_allclose(ran.table["y"].to_numpy()[gaps], wanted, atol=1e-4)
    assert run(ran.source, model=ran.result.model).table == ran.table


def test_too_few_sweeps_are_reported(run):
    ran = run(as_table(factor_data(500, missing=0.5)[1]), method="mice", sweeps=1)
    assert "did not converge" in ran.result.manifest["notes"][0]


def test_an_exact_dependency_holds_in_the_fills(run):
    rng = np.random.default_rng(0)
    before = rng.normal(70, 10, 500)
    truth = np.column_stack([before, after := before + rng.normal(2, 5, 500), after - before])
    holed = np.where(rng.random(truth.shape) < 0.2, np.nan, truth)
    holed[np.isnan(holed).all(axis=1), 0] = 70
    ran = run(as_table(holed), method="mice")
    np.testing.assert_allclose(as_values(ran.table) @ [-1, 1, -1], 0, atol=1e-6)


def test_replays_on_the_sample_reach_in_one_pass_what_many_passes_do(run):
    table = as_table(holed := factor_data(30_000, missing=0.4)[1])
    sampled = run(table, method="mice", max_rows=3000)
    whole = run(table, method="mice", tolerance=1e-4)
    assert sampled.result.manifest["steps"][0]["passes"] == 1
    assert rmse(as_values(sampled.table), as_values(whole.table), holed) < 0.01 * np.nanstd(holed)


def test_a_very_wide_table_is_modelled_in_blocks_of_related_columns():
    rng = np.random.default_rng(0)
    truth = np.tile(rng.normal(size=(600, 100)), 5) + rng.normal(0, 0.2, (600, 500))
    holed = np.where(rng.random(truth.shape) < 0.03, np.nan, truth)
    assert rmse(as_values(imp.impute(as_table(holed), "mice")), truth, holed) < 0.35
