import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from benchmarks import intervals
from impute_dask import methods
from tests.support import needs_outside_data, real_table

DRAWS = [
    {"method": "mice"},
    {"method": "mice", "draw_method": "normal"},
    {"method": "auto"},
    {"method": "boost"},
    {"method": "missforest", "trees": 10},
    {"method": "neural", "layers": [16], "sweeps": 2, "epochs": 8},
    {"method": "vote"},
]


def related(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y, side = x + rng.normal(size=rows), np.where(x + rng.logistic(size=rows) > 1, "hi", "lo")
    truth = {"x": x, "y": y, "side": side}
    holed = {name: pa.array(cells, mask=rng.random(rows) < 0.4) for name, cells in truth.items()}
    return pa.table(truth), pa.table(holed)


@pytest.mark.parametrize("step", DRAWS, ids=lambda s: "-".join(map(str, s.values())))
def test_draws_keep_variances_correlations_and_class_shares(step):
    truth, holed = related(2000)
    real, drawn = truth.to_pandas(), imp.impute(holed, draw=True, **step).to_pandas()
    assert drawn.y.var() == pytest.approx(real.y.var(), rel=0.15)
    assert drawn.x.corr(drawn.y) == pytest.approx(real.x.corr(real.y), abs=0.08)
    assert (drawn.side == "hi").mean() == pytest.approx((real.side == "hi").mean(), abs=0.05)


def test_regression_fills_steepen_the_slope_and_draws_do_not():
    plain = intervals.simulate(intervals.SCENARIOS["small-regression"], 60)
    drawn = intervals.simulate(intervals.SCENARIOS["small-normal"], 60, imputations=3)
    assert plain["estimate"][1] == pytest.approx(1.34, abs=0.08)
    assert plain["coverage"][1] < 0.55
    assert drawn["estimate"][1] == pytest.approx(1, abs=0.1)
    assert drawn["coverage"].min() >= 0.85


def spread_of_means(table, **options):
    tables = imp.impute(table, method="mice", imputations=30, **options)
    return np.std([np.mean(filled["x"].to_numpy()) for filled in tables], ddof=1)


@pytest.mark.parametrize("draw_method", ["pmm", "normal"])
def test_imputations_differ_by_the_posterior_and_not_by_noise_alone(draw_method):
    x = np.random.default_rng(0).normal(size=1000)
    table = pa.table({"x": pa.array(x, mask=np.arange(1000) >= 100)})
    posterior = x[:100].std() * np.sqrt(1 / 100 - 1 / 1000)  # noise alone gives a third of it
    assert spread_of_means(table, draw_method=draw_method) == pytest.approx(posterior, rel=0.35)


def test_beyond_the_sample_each_imputation_has_its_own_donors_and_lines_use_all_rows():
    x = np.random.default_rng(0).normal(size=10_000)
    table = pa.table({"x": pa.array(x, mask=np.arange(10_000) % 2 == 0)})
    one, other = (
        set(t["x"].to_numpy()[::2])
        for t in imp.impute(table, method="mice", imputations=2, max_rows=100)
    )
    assert len(one & other) < 5
    posterior = np.sqrt(1 / 5000 - 1 / 10_000)
    assert spread_of_means(table, draw_method="normal", max_rows=100) == pytest.approx(
        posterior, rel=0.35
    )


def test_matching_names_its_donor_and_the_chains_are_kept(run):
    table = related(300)[1].to_pydict()
    ran = run(table, method="mice", draw=True, sweeps=4)
    for record in ran.audit(column="y"):
        (donor,) = record["donors"]
        assert table["y"][donor["row"]] == record["value_float"]
    step = ran.result.manifest["steps"][0]
    assert step["holds_real_rows"]
    assert [len(trace) for trace in step["chains"]["y"].values()] == [4, 4]
    assert np.mean(step["chains"]["y"]["variance"]) == pytest.approx(2, rel=0.4)


def test_normal_draws_are_not_clipped():
    x = np.random.default_rng(0).normal(size=2000)
    table = pa.table({"x": pa.array(x, mask=np.arange(2000) >= 30)})
    drawn = imp.impute(table, method="mice", draw=True, draw_method="normal")["x"].to_numpy()
    assert np.ptp(drawn) > np.ptp(x[:30])


def test_draws_use_the_target_and_new_data_may_lack_it(run):
    truth, holed = related(1000)
    ran = run({"x": holed["x"], "y": truth["y"]}, method="mice", draw=True, target="y")
    assert np.corrcoef(ran["x"], ran["y"])[0, 1] == pytest.approx(0.707, abs=0.06)
    new = imp.impute(holed.select(["x"]), model=ran.result.model)["x"].to_numpy()
    assert new.var() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("method", ["mice", "boost", "missforest", "neural", "vote"])
def test_with_a_key_a_saved_model_draws_a_row_the_same_in_any_batch(run, method):
    table = related(200)[1].append_column("id", pa.array(range(200)))
    step = {"method": method, "draw": True, **methods.lookup(method).example}
    ran = run(table.to_pydict(), recipe={"key": ["id"], "steps": [step]})
    assert (
        imp.impute(table[150:], model=ran.result.model).to_pydict() == ran.table[150:].to_pydict()
    )


@needs_outside_data
@pytest.mark.parametrize("draw_method", ["pmm", "normal"])
def test_an_identity_holds_in_draws_that_still_vary(draw_method):
    names = ["wt71", "wt82", "wt82_71", "age", "sex", "ht", "qsmk"]
    table = pq.read_table(real_table("nhefs"), columns=names).to_pandas()
    frames = imp.impute(table, method="mice", imputations=4, draw_method=draw_method)
    for frame in frames:
        np.testing.assert_allclose(frame.wt82 - frame.wt71, frame.wt82_71, atol=1e-4)
    draws = np.array([frame.wt82_71[table.wt82_71.isna()] for frame in frames])
    assert 4 < draws.std(axis=0, ddof=1).mean() < 10


@pytest.mark.parametrize(
    "step", [{"method": "boost"}, {"method": "missforest", "trees": 10}], ids=str
)
def test_tree_draws_keep_a_curve(step):
    x, noise = np.random.default_rng(0).normal(size=(2, 1500))
    table = pa.table(
        {
            "x": x,
            "z": noise[::-1],
            "y": pa.array(np.cos(3 * x) + 0.2 * noise, mask=np.arange(1500) < 500),
        }
    )
    drawn = imp.impute(table, draw=True, **step)
    assert 0.15 < np.std((drawn["y"].to_numpy() - np.cos(3 * x))[:500]) < 0.45  # a line: 0.7
