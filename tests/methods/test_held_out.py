"""What all methods with a model of their own share: held-out error, uncertainty, odd tables."""

import json

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask import methods

GUESSES = ["auto", "boost", "knn", "mice", "missforest", "neural", "regression", "vote"]
DRAWS = ["boost", "mice", "missforest", "neural", "vote"]
STEPS = [
    *({"method": name} for name in GUESSES),
    *({"method": name, "draw": True} for name in DRAWS),
    {"method": "mice", "draw": True, "draw_method": "normal"},
    {"method": "knn", "search": "exact"},
]
each_step = pytest.mark.parametrize("step", STEPS, ids=lambda s: "-".join(map(str, s.values())))


def quick(step):
    return methods.lookup(step["method"]).example | step


@each_step
def test_reported_error_and_uncertainty_are_those_of_the_fills(run, step):
    rng = np.random.default_rng(0)
    x, noise, other = rng.normal(size=(3, 3000))
    y, side = 100 + 10 * x + 5 * noise, np.where(x + other > 0, "high", "low")
    is_gap = rng.random(3000) < 0.3
    table = {"x": x, "y": pa.array(y, mask=is_gap), "side": pa.array(side, mask=is_gap)}
    step = step | ({"epochs": 12} if step["method"] == "neural" else {})
    ran = run(table, columns=["y", "side"], predictors=["x"], **quick(step))
    reported = ran.result.manifest["steps"][0]["held_out"]
    stated = {
        name: np.array(
            [r["uncertainty"] for r in sorted(ran.audit(column=name), key=lambda r: r["row"])]
        )
        for name in reported
    }

    misses = np.abs(np.array(ran["y"]) - y)[is_gap]
    assert reported["y"]["error"] == pytest.approx(np.sqrt(np.mean(misses**2)), rel=0.15)
    assert reported["y"]["relative"] == pytest.approx(reported["y"]["error"] / y.std(), rel=0.1)
    assert np.mean(misses < 1.645 * stated["y"]) == pytest.approx(0.9, abs=0.05)
    right = np.mean((np.array(ran["side"]) == side)[is_gap])
    assert reported["side"]["error"] == pytest.approx(1 - right, abs=0.07)
    assert stated["side"].mean() == pytest.approx(right, abs=0.07)


@pytest.mark.parametrize(
    "step",
    [
        {"method": "knn", "k": 1},
        {"method": "missforest"},
        {"method": "missforest", "max_rows": 200},
        {"method": "auto"},
        {"method": "mice"},
    ],
    ids=str,
)
def test_a_model_that_learns_noise_by_heart_gets_no_credit(run, step):
    columns = dict(zip("abcdefgh", np.random.default_rng(0).normal(size=(8, 500)), strict=True))
    columns["a"] = pa.array(columns["a"], mask=np.arange(500) < 50)
    reported = run(columns, **quick(step)).result.manifest["steps"][0]["held_out"]
    assert np.mean([score["relative"] for score in reported.values()]) > 0.97


def test_held_out_error_is_that_of_the_groups_own_models(run):
    x, group = np.random.default_rng(0).normal(size=400), np.arange(400) % 2
    table = {"x": x, "g": group, "y": pa.array(x * (2 * group - 1), mask=np.arange(400) < 40)}
    scores = [
        run(table, method="mice", by=by).result.manifest["steps"][0]["held_out"]["y"]
        for by in (["g"], [])
    ]
    assert scores[0]["relative"] < 0.05 < 0.9 < scores[1]["relative"]


def odd_tables():
    rng, gap = np.random.default_rng(0), np.arange(60) % 7 == 0
    x = rng.normal(size=60)
    yield {"a": [1.0, None, 3.0], "b": ["u", "u", None]}
    yield {"a": [1.0, None], "b": [None, 2.0]}
    yield {"alone": pa.array(x, mask=gap)}
    yield {
        "constant": pa.array(np.ones(60), mask=gap),
        "one_class": pa.array(["u"] * 60, mask=gap[::-1]),
        "once": [2.5] + [None] * 59,
        "singleton": pa.array(["rare"] + ["usual"] * 59, mask=np.roll(gap, 1)),
        "huge": pa.array(x * 1e307, mask=np.roll(gap, 2)),
        "tiny": pa.array(x * 1e-200, mask=np.roll(gap, 3)),
        "infinite": pa.array(np.where(x > 1.5, np.inf, x), mask=gap),
    }


@each_step
@pytest.mark.filterwarnings("error")
def test_fills_tiny_and_degenerate_tables(run, step):
    for columns in odd_tables():
        ran = run(columns, columns=list(columns), **quick(step))
        assert not any(column.null_count for column in ran.table.columns)
        assert set(ran["constant"] if "constant" in columns else [1]) == {1}
        json.dumps(ran.result.manifest["steps"], allow_nan=False)


@pytest.mark.parametrize("step", [{"method": "auto"}, {"method": "mice", "draw": True}], ids=str)
def test_fills_a_category_with_hundreds_of_levels(step):
    rng = np.random.default_rng(0)
    code, is_gap = rng.integers(200, size=1500), rng.random(1500) < 0.2
    names = np.char.add("town ", code.astype(str))
    table = pa.table({"town": pa.array(names, mask=is_gap), "zone": code * 1.0})
    fills = imp.impute(table, **step)["town"].to_numpy()[is_gap]
    assert len(set(fills)) > 120
    assert step.get("draw") or np.mean(fills == names[is_gap]) > 0.8


@pytest.mark.parametrize("method", ["auto", "mice", "knn"])
def test_gaps_that_come_together_are_scored_together(run, method):
    """A twin would tell the value, but it is always missing too."""
    rng = np.random.default_rng(0)
    x, gaps = rng.normal(size=4000), rng.random(4000) < 0.15
    y = x + rng.normal(size=4000)
    twins = {"y": y, "twin": y + 0.05 * rng.normal(size=4000)}
    ran = run({"x": x} | {name: pa.array(v, mask=gaps) for name, v in twins.items()}, method=method)
    misses = (ran.table["y"].to_numpy() - y)[gaps]
    stated = ran.result.manifest["steps"][0]["held_out"]["y"]["error"]
    assert stated == pytest.approx(misses.std(), rel=0.15)
    assert misses.std() < (1.2 if method == "knn" else 1.07)
    errors = np.array([record["uncertainty"] for record in ran.audit(column="y")])
    assert np.mean(np.abs(misses) < 1.645 * errors) == pytest.approx(0.9, abs=0.05)
