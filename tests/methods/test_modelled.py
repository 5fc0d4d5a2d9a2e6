"""What `knn` and `mice` must both get right."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from tests.support import needs_outside_data, real_table

pytestmark = pytest.mark.parametrize("method", ["knn", "mice"])


def test_an_old_runner_gets_a_low_score(run, method):
    age = np.random.default_rng(0).uniform(20, 80, 300).round()
    score = 100 - age + np.random.default_rng(1).normal(0, 3, 300)
    assert run({"age": [78, *age], "score": [None, *score]}, method=method)["score"][0] < 30


def test_a_tiny_mixed_table_keeps_its_types(run, method):
    ran = run(
        {"s": ["a", None, "b", "a"], "x": [1.0, 1.5, None, 1.0], "n": [2**53 + 1, None, 5, 7]},
        method=method,
    )
    assert [column.null_count for column in ran.table.columns] == [0, 0, 0]
    assert (ran.table.schema.types, ran["n"][0]) == (
        [pa.string(), pa.float64(), pa.int64()],
        2**53 + 1,
    )


def test_classes_are_not_rounded_codes(run, method):
    x = np.linspace(0, 3, 600, endpoint=False)
    zone = np.array([10, 30, 20])[x.astype(int)]
    gaps = np.arange(600) % 50 == 25
    recipe = {"columns": {"zone": {"kind": "category"}}, "steps": method}
    assert run({"x": x, "zone": pa.array(zone, mask=gaps)}, recipe=recipe)["zone"] == zone.tolist()


def test_a_guess_stays_in_the_observed_range_unless_bounds_say_otherwise(run, method):
    columns = {"x": [*range(50), 100], "y": [*(i + np.sin(i) for i in range(49)), 49, None]}
    free = run(columns, method=method)
    assert 45 <= free["y"][-1] <= 49
    bounded = run(columns, recipe={"columns": {"y": {"max": 30}}, "steps": method})
    assert (bounded["y"][-1], bounded.audit()[0]["reason"]) == (30, "clipped to its bounds")
    if method == "mice":
        assert free.audit()[0]["reason"] == "clipped to the observed range"
        assert run(columns, recipe={"columns": {"y": {"max": 80}}, "steps": method})["y"][-1] == 80


def test_by_fits_a_model_for_each_group_and_small_groups_fall_back(run, method):
    x, group = np.tile(np.linspace(-1, 1, 101), 2), np.repeat(["up", "down"], 101)
    y = np.where(group == "up", x, -x)
    columns = {
        "g": [*group, "new"],
        "x": [*x, 0.5],
        "y": pa.array([*y, 0], mask=np.isin(np.arange(203), [90, 191, 202])),
    }
    ran = run(columns, method=method, by="g")
    assert (ran["y"][90], ran["y"][191]) == pytest.approx((0.8, -0.8), abs=0.1)
    assert [r["reason"] for r in ran.audit()] == [None, None, "fallback: too little in its group"]


def test_only_the_predictors_decide(run, method):
    rng = np.random.default_rng(0)
    a = rng.normal(size=200)
    y = pa.array(a + 0.1 * rng.normal(size=200), mask=np.arange(200) < 20)
    options = {"method": method, "predictors": ["a"], "columns": ["y"]}
    assert (
        run({"a": a, "b": a**2, "y": y}, **options)["y"]
        == run({"a": a, "b": -a, "y": y}, **options)["y"]
    )


def test_a_state_that_never_gives_its_age_is_left_unless_named(run, method):
    rng = np.random.default_rng(0)
    age, state = rng.uniform(20, 80, 900), np.repeat(["CA", "NY", "TX"], 300)
    columns = {
        "state": state,
        "grey": age + rng.normal(0, 3, 900),
        "age": pa.array(age, mask=state == "NY"),
    }
    left = run(columns, method=method)
    assert left.table["age"].null_count == 300
    assert left.result.columns["age"]["left"][0]["reason"] == "never observed where state=NY"
    assert "columns: [age]" in left.result.columns["age"]["advice"]

    named = run(columns, method=method, columns=["age"])
    assert np.corrcoef(named["age"][300:600], age[300:600])[0, 1] > 0.95
    assert all(record["reason"].startswith("extrapolated") for record in named.audit())


@needs_outside_data
def test_no_man_is_pregnant_and_nobody_alive_has_died(run, method):
    table = run(real_table("nhefs"), method=method).table
    assert table.filter(pc.field("sex") == 0)["pregnancies"].drop_null().length() == 0
    assert table.filter(pc.field("death") == 0)["yrdth"].drop_null().length() == 0
    assert table.filter(pc.field("sex") == 1)["pregnancies"].null_count == 0


@needs_outside_data
def test_the_target_decides_no_fill(run, method):
    table = pq.read_table(real_table("credit_data"))
    order = np.random.default_rng(0).permutation(len(table))
    shuffled = table.set_column(0, "Status", table["Status"].take(order))
    a, b = (
        run(t, method=method, target="Status").table.drop_columns("Status")
        for t in (table, shuffled)
    )
    assert a == b


def test_too_many_groups_are_refused(run, method):
    with pytest.raises(imp.InputError, match="more than 200 groups"):
        run({"g": range(500), "x": [None, *range(499)]}, method=method, by="g")
