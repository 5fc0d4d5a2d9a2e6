"""The best guesses of missforest, neural, vote and regression."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression

import impute_dask as imp
from benchmarks import accuracy


def curved(rows):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, rows))
    ring = np.array(["in", "mid", "out"])[np.digitize(np.hypot(a, b), [0.9, 1.5])]
    return pa.table({"a": a, "b": b, "y": np.sin(2 * a) + b**2 + 0.2 * noise, "ring": ring})


def test_missforest_matches_the_published_algorithm_and_stops_by_its_rule(run):
    truth, holed = accuracy.hide(curved(800))
    ran = run(holed.to_pydict(), method="missforest", trees=25, sweeps=30)
    published = accuracy.relative_error(truth, holed, accuracy.reference(holed, trees=25))
    assert accuracy.relative_error(truth, holed, ran.table) < 1.05 * published
    step = ran.result.manifest["steps"][0]
    assert 1 < step["sweeps"] < 15
    assert 0 < step["out_of_bag"]["ring"] < 0.3
    assert 0.2 < step["out_of_bag"]["y"] < np.std(truth["y"].to_numpy())


@pytest.mark.parametrize(
    "step",
    [{"method": "neural"}, {"method": "vote"}, {"method": "vote", "voting": "hard"}],
    ids=str,
)
def test_classes_that_no_line_separates_are_learnt(step):
    truth, holed = accuracy.hide(curved(1000).drop_columns("y"))
    holed = truth.set_column(2, "ring", holed["ring"])
    filled = imp.impute(holed, columns=["ring"], **step)
    assert accuracy.relative_error(truth.select(["ring"]), holed, filled) < 0.25


def test_regression_is_least_squares_with_missing_predictors_at_their_mean():
    frame = accuracy.hide(curved(500).drop_columns("ring"))[1].to_pandas()
    frame = frame.dropna(subset=["a", "b"], how="all")
    inputs, is_gap = frame[["a", "b"]].fillna(frame.mean()), frame.y.isna()
    expected = LinearRegression().fit(inputs[~is_gap], frame.y[~is_gap]).predict(inputs[is_gap])
    np.testing.assert_allclose(
        imp.impute(frame, method="regression").y[is_gap], expected, atol=1e-4
    )
