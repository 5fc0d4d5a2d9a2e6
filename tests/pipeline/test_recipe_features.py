import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.testing import tables
from tests.support import write


def test_sentinels_are_filled_audited_and_restored(run, tmp_path):
    columns = {"n": [1, -999, None, 3], "s": ["a", "?", "", "a"], "id": [-1, 2, 3, 4]}
    sentinels = {"n": [-999], "s": ["?", ""], "id": -1}
    ran = run(columns, recipe={"missing_values": sentinels, "steps": "mean"})
    assert ran.table.to_pydict() == columns | {"n": [1, 2, 2, 3], "s": ["a"] * 4}
    assert sorted(r["was"] for r in ran.audit()) == [
        "null",
        "sentinel:",
        "sentinel:-999",
        "sentinel:?",
    ]
    assert ran.result.columns["id"]["unfilled"] == 1
    imp.restore(ran.output, tmp_path / "back")
    assert tables.read(tmp_path / "back").to_pydict() == columns


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ({"n": 2}, [1]),
        ({"s": ["a", "<5"]}, [0, 2]),
        ({"s": "<5"}, [2]),
        ({"n": {">=": 2, "lt": 3}}, [1]),
        ({"n": {"ne": 2}}, [0, 2]),
        ({"s": {"not_in": ["a"]}}, [1, 2]),
        ({"n": "missing"}, [3]),
        ({"n": "present", "flag": "yes"}, [0]),
        ({"day": {"gt": datetime.date(2026, 1, 2)}}, [2, 3]),
    ],
)
def test_where_limits_a_step(run, where, rows):
    columns = {
        "n": [1, 2, 3, None],
        "s": ["a", "b", "<5", None],
        "flag": [True, False, None, True],
        "day": [datetime.date(2026, 1, day) for day in (1, 2, 3, 4)],
        "x": pa.nulls(4, pa.int8()),
    }
    ran = run(columns, method="constant", columns="x", value=7, where=where)
    assert ran["x"] == [7 if row in rows else None for row in range(4)]
    assert {r["reason"] for r in ran.audit(action="unfilled")} == {"outside every step's `where`"}


def test_a_value_that_does_not_exist_is_neither_filled_nor_counted(run):
    columns = {"married": [True, True, False], "spouse": [5.0, None, None]}
    rule = {"spouse": {"where": {"married": True}}}
    ran = run(columns, recipe={"columns": rule, "steps": "mean"})
    assert (ran["spouse"], ran.result.counts["missing"], len(ran.audit())) == ([5, 5, None], 1, 1)
    assert run(columns, recipe={"columns": rule, "steps": "drop_rows"})["married"] == [True, False]


def test_each_step_sees_what_the_earlier_ones_did(run, tmp_path):
    columns = {
        "a": [1.0, None, None, 9.0, 2.0],
        "b": [1, 0, 1, None, 1],
        "gone": [None] * 4 + ["x"],
    }
    steps = [
        {"method": "drop_columns", "max_missing": 0.5},
        {"method": "drop_rows", "columns": ["b"]},
        {"method": "constant", "columns": ["a"], "value": 6, "where": {"b": 0}},
        {"method": "mean", "indicator": True},
    ]
    ran = run(columns, recipe={"steps": steps})
    assert ran.table.to_pydict() == {
        "a": [1, 6, 3, 2],
        "b": [1, 0, 1, 1],
        "a_missing": [False, False, True, False],
    }
    assert [(r["row"], r["step"]) for r in ran.audit()] == [(1, 3), (2, 4), (3, 2)]
    assert ran.result.manifest["steps"][1]["shifts"]["a"]["after"] == 1.5
    assert imp.verify(ran.output).problems == []
    imp.restore(ran.output, tmp_path / "back")
    assert tables.read(tmp_path / "back").equals(tables.read(ran.source))

    # On other data the same columns go and come, and no row is dropped.
    again = run({"a": [4.0], "b": pa.nulls(1, pa.int64()), "gone": ["y"]}, model=ran.result.model)
    assert again.table.to_pydict() == {"a": [4], "b": [1], "a_missing": [False]}


def test_a_saved_model_drops_rows_when_asked(run):
    model = run({"x": [1, None]}, method="drop_rows", on_new_data=True).result.model
    assert run({"x": [None, 2]}, model=model)["x"] == [2]


def test_bounds_hold_both_ways_and_through_other_columns(run):
    columns = {
        "a": [0, 90, None, 80, None],
        "b": [10, 99, 20, None, None],
        "c": [99, 99, 99, 99, 5],
    }
    rules = {"a": {"max": "b"}, "b": {"max": "c"}}
    ran = run(columns, recipe={"columns": rules, "steps": "mean"})
    assert (ran["a"][2:], ran["b"][2:]) == ([20, 80, 5], [20, 80, 5])


def test_a_bound_of_another_type_is_rounded_inwards_and_a_contradiction_is_left(run):
    columns = {"n": [50, None, None], "most": [Decimal("60.0"), Decimal("7.9"), Decimal("1.0")]}
    ran = run(columns, recipe={"columns": {"n": {"min": 2, "max": "most"}}, "steps": "mean"})
    assert ran["n"] == [50, 7, None]
    assert ran.audit(action="unfilled")[0]["reason"] == "no value fits its bounds"


def test_what_cannot_be_known_is_left_and_the_advice_fills_it(run, tmp_path):
    rows = range(29)
    columns = {
        "ID": [None, *rows],
        "shop_id": [None, *rows],
        "float_id": [None, *map(float, rows)],
        "e mail: #1": [None, *(f"{i}@example.org" for i in rows)],
        "blob": [None, *[b"x"] * 29],
        "at": [None, *[datetime.datetime(2026, 1, 1)] * 29],
    }
    ran = run(columns, method="mean")
    assert [name for name in columns if ran[name][0] is not None] == []
    advice = [f"  - {c['advice']}\n" for c in ran.result.columns.values() if c["advice"]]
    (recipe := tmp_path / "recipe.yaml").write_text(
        "steps:\n  - mean\n" + "".join(advice).replace("...", "0")
    )
    assert run(columns, recipe=recipe).result.counts["unfilled"] == 0


def test_kind_fill_and_predictor_override_what_is_inferred(run):
    columns = {"zip": [100, 100, 900, None], "user_id": [1, 3, None, 2], "x": [1.0, None, 1.0, 1.0]}
    rules = {"zip": {"kind": "category"}, "user_id": {"fill": True}, "x": {"fill": False}}
    ran = run(columns, recipe={"columns": rules, "steps": "mean"})
    assert (ran["zip"][3], ran["user_id"][2], ran["x"][1]) == (100, 2, None)

    x = np.arange(100.0)
    columns = {"twin": x, "y": [None, *x[1:]]}
    blind = run(columns, recipe={"columns": {"twin": {"predictor": False}}, "steps": "mice"})
    assert (blind["y"][0], run(columns, method="mice")["y"][0]) == pytest.approx((50, 0))


def test_structural_gaps_of_a_partition_or_small_group_are_found_beyond_the_sample(tmp_path):
    rng = np.random.default_rng(0)
    for day, rows in ((1, 300_000), (2, 100), (3, 99)):
        shop = (
            np.where(np.arange(rows) < 120, 7, rng.integers(0, 5, rows))
            if day == 1
            else np.zeros(rows, int)
        )
        x = pa.array(rng.normal(size=rows), mask=(rng.random(rows) < 0.1) | (shop == 7) | (day > 1))
        write(tmp_path / f"in/day={day}/a.parquet", {"shop": shop, "x": x})
    left = imp.run(tmp_path / "in", tmp_path / "out", method="mean").columns["x"]["left"]
    assert {(part["reason"], part["cells"]) for part in left} == {
        ("never observed where shop=7", 120),
        ("never observed where day=2", 100),
    }


def test_a_key_names_rows_in_the_audit_and_must_be_unique(run):
    columns = {"shop": ["a", "a", "b"], "n": [1, 2, 1], "x": [1.0, None, None]}
    ran = run(columns, recipe={"key": ["shop", "n"], "steps": "mean"})
    for key in (("b", 1), {"shop": "b"}, ["n=1", "shop=b"]):
        assert [r["key"] for r in ran.audit(key=key)] == [{"shop": "b", "n": 1}]
    with pytest.raises(imp.InputError, match=r"n=1 is in row 0 of part-0\.parquet and in row 2"):
        run(columns, recipe={"key": "n", "steps": "mean"})


def test_the_target_is_never_filled_and_not_needed_later(run):
    fitted = run({"x": [1.0, None, 3.0], "y": [0, 1, None]}, method="mice", target="y")
    assert fitted["y"] == [0, 1, None]
    assert run({"x": pa.nulls(1, pa.float64())}, model=fitted.result.model)["x"] == [2]


def test_a_model_takes_other_widths_and_refuses_other_kinds(run):
    model = run(
        {"g": [1, 1, 2], "x": [1.25, 2.25, 9.0]}, method="mean", by="g", columns="x"
    ).result.model
    other = run({"g": [1.0, 2.0], "x": pa.nulls(2, pa.int8()), "new": [1, None]}, model=model)
    assert other.table.to_pydict() == {"g": [1, 2], "x": [2, 9], "new": [1, None]}
    assert run({"g": [2], "x": [None]}, model=model)["x"] == [9]
    with pytest.raises(imp.InputError, match="'x' is string but was double"):
        run({"g": [1], "x": ["a"]}, model=model)
    with pytest.raises(imp.InputError, match="lacks 'g'"):
        run({"x": [1.0]}, model=model)


def test_pandas_reads_its_own_frame_back_when_columns_change(tmp_path):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "Int64"),
            "size": pd.Categorical(["L", None, "L"], ["S", "M", "L"], ordered=True),
            "gone": [None, None, 1.0],
        },
        index=pd.Index([1000, 1001, 1002], name="line"),
    )
    frame.to_parquet(tmp_path / "in.parquet", index=True)
    steps = [
        {"method": "drop_columns", "max_missing": 0.5},
        {"method": "mean", "columns": ["n"], "indicator": True},
        "mode",
    ]
    result = imp.run(tmp_path / "in.parquet", tmp_path / "out", recipe={"steps": steps})
    expected = (
        frame.drop(columns="gone")
        .fillna({"n": 2, "size": "L"})
        .assign(n_missing=[False, True, False])
    )
    pd.testing.assert_frame_equal(pd.read_parquet(result.data), expected)


def test_a_text_that_no_cell_has_is_reported_with_the_nearest(run):
    recipe = {
        "missing_values": {"note": ["n/A", "absent"]},
        "columns": {"tax": {"where": {"state": "ca"}}},
        "steps": ["mean"],
    }
    table = {"state": ["CA", "NY"] * 50, "note": ["N/a", "ok"] * 50, "tax": [None, 1.0] * 50}
    messages = [
        finding["message"] for finding in run(table, recipe=recipe).result.manifest["checks"]
    ]
    assert messages[:2] == [
        "`where` names 'ca', which no cell of 'state' has. Did you mean 'CA'?",
        "`missing_values` names 'n/A', which no cell of 'note' has. Did you mean 'N/a'?",
    ]
