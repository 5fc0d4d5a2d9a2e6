import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from benchmarks import accuracy
from impute_dask.models.stacking import stack
from tests.support import needs_outside_data, real_table


def holed(columns, share=0.2, only=None, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: pa.array(cells, mask=(rng.random(len(cells)) < share) & (name in (only or columns)))
        for name, cells in columns.items()
    }


def error(truth, table, filled):
    return accuracy.relative_error(pa.table(truth), pa.table(table), filled)


def step(ran):
    return ran.result.manifest["steps"][0]


@pytest.mark.parametrize("method", ["auto", "boost"])
def test_follows_an_interaction_that_a_line_misses(run, method):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 2500))
    truth = {"y": a * b + 0.1 * noise, "side": np.where(a * b > 0, "same", "other")}
    table = holed(truth) | {"a": a, "b": b}
    ran = run(table, method=method, predictors=["a", "b"])
    for name, cells in truth.items():
        measured = error({name: cells}, table, ran.table)
        assert measured < 0.35
        assert step(ran)["held_out"][name]["relative"] == pytest.approx(measured, abs=0.15)
    assert (
        error(truth, table, imp.impute(pa.table(table), method="mice", predictors=["a", "b"])) > 0.7
    )


def test_trees_learn_what_a_missing_predictor_means():
    rng = np.random.default_rng(0)
    is_absent, x = rng.random(1500) < 0.4, rng.normal(size=1500)
    truth = {"y": 5.0 * is_absent + rng.normal(0, 0.3, 1500)}
    table = holed(truth) | {"x": pa.array(x, mask=is_absent), "z": rng.normal(size=1500)}
    assert error(truth, table, imp.impute(pa.table(table), method="boost")) < 0.2


def test_neighbours_find_the_other_rows_of_a_group_and_the_model_says_it_holds_them(run):
    rng = np.random.default_rng(0)
    day = rng.integers(300, size=2400)
    truth = {"pressure": rng.normal(size=300)[day] + rng.normal(0, 0.05, 2400)}
    table = holed(truth) | {"day": day} | {f"noise{i}": rng.normal(size=2400) for i in range(4)}
    ran = run(table, method="auto", columns=["pressure"], entity=[])
    assert error(truth, table, ran.table) < 0.25
    assert "neighbours" in step(ran)["chosen"]["pressure"]
    assert step(ran)["holds_real_rows"]
    assert "holds_real_rows" not in step(run(table, method="auto", models=[], entity=[]))


@pytest.mark.parametrize("rows", [30, 200, 1500])
def test_is_no_worse_than_the_mean_or_mode_on_noise(rows):
    rng = np.random.default_rng(rows)
    truth = {f"x{i}": rng.standard_t(3, size=rows) for i in range(6)}
    truth |= {f"c{i}": rng.choice(list("abc"), rows, p=[0.6, 0.3, 0.1]) for i in range(2)}
    table = holed(truth)
    assert error(truth, table, imp.impute(pa.table(table), method="auto")) < 1.02


def test_an_identity_is_used_and_kept():
    before, change = np.random.default_rng(0).normal([[70], [2]], [[15], [5]], (2, 300))
    truth = {"before": before, "change": change, "after": before + change}
    table = pa.table(holed(truth) | {"height": before + change**2})
    filled = imp.impute(table, method="auto").to_pandas()
    terms = filled[list(truth)]
    filled = filled[((terms > terms.min()) & (terms < terms.max())).all(axis=1)]  # not clipped
    np.testing.assert_allclose(filled.after - filled.before, filled.change, atol=1e-6)


def test_only_the_gappiest_columns_of_a_wide_table_get_slow_models(run, monkeypatch):
    monkeypatch.setattr(stack, "_MAX_CELLS", 2000)
    x = np.random.default_rng(0).normal(size=600)
    table = {"x": x} | holed({"few": x**2}, 0.05) | holed({"many": np.cos(x)}, 0.4, seed=1)
    chosen = step(run(table, method="auto"))["chosen"]
    assert "neighbours" in chosen["many"]
    assert not any(slow in chosen["few"] for slow in ("neighbours", "trees"))


def test_a_saved_model_fills_a_row_the_same_in_any_batch(run, monkeypatch):
    a, b = np.random.default_rng(0).normal(size=(2, 900))
    table = pa.table(holed({"a": a, "b": b, "y": a * b, "c": np.where(a > b, "p", "q")}))
    ran = run(table.to_pydict(), method="auto")
    assert "trees" in json.dumps(step(ran)["chosen"])
    monkeypatch.setattr(stack, "_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(stack, "_GAPS_AT_ONCE", 7)
    assert (
        imp.impute(table[333:], model=ran.result.model).to_pydict() == ran.table[333:].to_pydict()
    )


@needs_outside_data
def test_beats_missforest_on_a_real_table_with_intervals_that_hold():
    relative, covered, _ = accuracy.measure(real_table("credit_data"), "auto")
    assert relative < 0.8  # MissForest on scikit-learn's forests has 0.807
    assert covered == pytest.approx(0.9, abs=0.03)


@needs_outside_data
def test_invents_nothing_in_nhefs(run):
    before = pq.read_table(real_table("nhefs")).to_pandas()
    after = run(real_table("nhefs"), method="auto").table.to_pandas()
    assert after.pregnancies[before.sex == 0].isna().all()
    assert after.yrdth[before.death == 0].isna().all()
    assert after.income.notna().all()


@needs_outside_data
def test_leaves_cancelled_flights_and_tail_numbers():
    table = pq.read_table(real_table("flights"))
    table = table.take(np.arange(0, len(table), 10))
    filled = imp.impute(table, method="auto", max_rows=1500)
    for name in ("tailnum", "dep_time", "dep_delay"):
        assert filled[name].null_count == table[name].null_count > 0
    assert (
        filled["air_time"].null_count == table["arr_time"].null_count < table["air_time"].null_count
    )


@needs_outside_data
def test_the_target_changes_no_fill():
    table = pq.read_table(real_table("credit_data"))[:1000]
    shuffled = table.set_column(0, "Status", pc.take(table["Status"], np.arange(1000)[::-1]))
    one, other = (imp.impute(t, method="auto", target="Status") for t in (table, shuffled))
    assert one["Income"].null_count == 0
    assert one.drop_columns("Status").equals(other.drop_columns("Status"))
