"""What the first pass infers from values and metadata, and what follows for the fills."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.io.location import locate
from impute_dask.pipeline.model import SavedModel
from tests.support import write

ROWS = 600
GAPS = np.arange(ROWS) % 10 == 3


def columns_of_every_kind(seed):
    rng = np.random.default_rng(seed)

    def whole(low, high):
        return rng.integers(low, high, ROWS)

    year, month, day = whole(1940, 2005), whole(1, 13), whole(1, 29)
    hour, minute, x = whole(5, 23), whole(0, 60), rng.normal(size=ROWS)
    left = [
        whole(10**8, 9 * 10**8),
        rng.choice([212, 415, 617], ROWS) * 10**7 + whole(0, 10**7),
        rng.permutation(ROWS),
        np.arange(ROWS) + 10**7,
        year * 10_000 + month * 100 + day,
        day * 10**6 + month * 10_000 + year,
        year * 100 + month,
        hour * 100 + minute,
        hour * 10_000 + minute * 100 + whole(0, 60),
        whole(1_600_000_000, 1_700_000_000),
        whole(1_600_000_000, 1_700_000_000) * 1000,
        np.array([f"{h}:{m:02}" for h, m in zip(hour, minute, strict=True)]),
        np.array([f"{d} Mar {y % 3 + 2000}" for d, y in zip(day, year, strict=True)]),
        np.array([f"person{i}@example.com" for i in whole(0, 40)]),
        np.array([f"R{i}" for i in whole(0, 500)]),
    ]
    filled = [
        x,
        np.rint(rng.lognormal(10.5, 0.7, ROWS)),
        np.rint(rng.lognormal(16, 2, ROWS)),
        np.rint(rng.normal(5e8, 5e7, ROWS)),
        whole(100_000, 900_000),
        whole(2, 40) * 50,
        whole(0, 2400),
        rng.poisson(20, ROWS),
        year,
        rng.permutation(ROWS) // 2 + 1850,
        np.cumsum(whole(1, 4)),
        np.argsort(np.argsort(x)),
    ]
    named = {"userid": whole(1, 30), "id_customer": whole(1, 30), "phone": whole(10**6, 10**7)}
    quantities = {"population": whole(10**8, 10**9), "phone_calls": whole(0, 9), "paid": day}
    left = {f"left{i}": values for i, values in enumerate(left)} | named
    return left, {f"filled{i}": values for i, values in enumerate(filled)} | quantities


@pytest.mark.parametrize("seed", range(4))
def test_identifiers_and_times_are_left_and_quantities_are_filled(seed):
    left, filled = columns_of_every_kind(seed)
    table = pa.table({n: pa.array(v, mask=GAPS) for n, v in (left | filled).items()})
    frame = table.to_pandas() if seed % 2 else table  # pandas makes floats of the integers
    result = pa.table(imp.impute(frame, method="median"))
    assert [name for name in result.column_names if result[name].null_count] == list(left)


def test_naming_a_clock_time_or_turning_inference_off_fills_it():
    times = columns_of_every_kind(0)[0]["left7"]
    table = pa.table({"t": pa.array(times, mask=GAPS)})
    for recipe in (
        {"steps": [{"method": "mean", "columns": "t"}]},
        {"infer": False, "steps": "mean"},
    ):
        assert imp.impute(table, recipe=recipe)["t"][3].as_py() == round(times[~GAPS].mean())


def test_an_integer_categorical_stays_a_category_in_a_file(run, tmp_path):
    codes = pd.Categorical([1, 1, 1, 9, 9, None])
    pd.DataFrame({"c": codes}).to_parquet(tmp_path / "t.parquet")
    assert run(tmp_path / "t.parquet", method="mean")["c"][-1] == 1


@pytest.mark.parametrize("levels", [["low", "mid", "high"], [3, 2, 1]])
def test_where_follows_the_order_of_a_categorical(run, tmp_path, levels):
    cells = pd.Categorical([levels[i] for i in (2, 0, 1, 0)], levels, ordered=True)
    frame = pd.DataFrame({"c": cells, "x": [None, None, None, 1.0]})
    recipe = {"steps": [{"method": "constant", "value": 7, "where": {"c": {"ge": levels[1]}}}]}
    assert imp.impute(frame, recipe=recipe)["x"].fillna(0).tolist() == [7, 0, 7, 1]
    if isinstance(levels[0], str):
        frame.to_parquet(tmp_path / "t.parquet")
        assert run(tmp_path / "t.parquet", recipe=recipe)["x"] == [7, None, 7, 1]
        recipe["steps"][0]["where"]["c"]["ge"] = "midd"
        with pytest.raises(imp.InputError, match="Did you mean 'mid'"):
            imp.impute(frame, recipe=recipe)


def test_a_value_outside_the_declared_levels_is_refused():
    recipe = {"columns": {"c": {"kind": "ordinal", "levels": ["I", "II"]}}, "steps": "mode"}
    with pytest.raises(imp.InputError, match="'III', which its `levels` lack"):
        imp.impute(pa.table({"c": ["I", "III", None]}), recipe=recipe)


def flights(is_cancelled):
    rng = np.random.default_rng(0)
    times = np.datetime64("2024-01-01T00:00:00") + rng.integers(0, 10**6, ROWS)
    return {
        "departed": pa.array(times, mask=is_cancelled),
        "delay": pa.array(rng.normal(size=ROWS), mask=is_cancelled | (np.arange(ROWS) == 0)),
        "distance": rng.normal(size=ROWS),
    }


def test_an_event_without_a_time_gets_no_values(run):
    ran = run(flights(GAPS), method="mean")
    assert [value is None for value in ran["delay"]] == GAPS.tolist()
    [left] = ran.result.columns["delay"]["left"]
    assert left["reason"] == "an event that did not happen: departed is missing"
    named = imp.impute(
        pa.table(flights(GAPS)), recipe={"steps": [{"method": "mean", "columns": "delay"}]}
    )
    assert named["delay"].null_count == 0


def test_blank_rows_and_coincidences_are_no_events():
    blank = flights(GAPS) | {"distance": pa.array(np.ones(ROWS), mask=GAPS)}
    for columns in (blank, flights(np.arange(ROWS) == 5)):
        assert imp.impute(pa.table(columns), method="mean")["delay"].null_count == 0


@pytest.mark.parametrize("code", [-200, -999.9, -32768, 555])
def test_a_sentinel_stays_and_teaches_nothing(code):
    values = np.random.default_rng(0).normal(20, 4, ROWS).round(1)
    values[1:3] = values[100:130] = code
    table, is_real = pa.table({"x": pa.array(values, mask=GAPS)}), ~GAPS & (values != code)
    result = imp.impute(table, method="mean")["x"].to_numpy()
    assert (result[~GAPS] == values[~GAPS]).all()
    assert result[3] == pytest.approx(values[is_real].mean())
    assert imp.impute(table, method="locf")["x"][3].as_py() == values[0]
    for setting in ({"missing_values": {"x": []}}, {"infer": False}):
        result = imp.impute(table, recipe={"steps": "mean"} | setting)
        assert result["x"][3].as_py() == pytest.approx(values[~GAPS].mean())


def test_a_saved_model_does_not_predict_from_a_sentinel(run):
    x = np.random.default_rng(0).normal(20, 4, ROWS)
    columns = {"x": np.where(np.arange(ROWS) < 40, -200, x), "y": pa.array(2 * x, mask=GAPS)}
    ran = run(columns, method="regression")
    assert (ran.result.columns["x"]["missing"], ran["x"][0]) == (0, -200)
    assert imp.verify(ran.output).ok
    new = pa.table({"x": [-200.0, 25], "y": pa.nulls(2, pa.float64())})
    assert imp.impute(new, model=ran.output)["y"].to_pylist() == pytest.approx([40, 50], abs=2)


def test_a_synthetic_row_keeps_the_sentinel_of_its_parent():
    x, z = np.random.default_rng(0).normal(20, 4, (2, ROWS))
    table = pa.table({"x": np.where(np.arange(ROWS) < 90, -200, x), "z": z, "y": GAPS})
    added = imp.impute(table, method="smote", target="y")["x"].to_numpy()[ROWS:]
    assert set(added[~(added > 0)]) == {-200}


def test_zeros_top_codes_and_modes_are_values():
    rng = np.random.default_rng(0)
    is_spike = rng.random(ROWS) < 0.2
    columns = {
        "zero_inflated": np.where(is_spike, 0, rng.normal(500, 10, ROWS)),
        "top_coded": np.minimum(rng.lognormal(10.5, 1, ROWS), 99_999),
        "far_top_code": np.where(is_spike, 99_999, rng.uniform(0, 41_000, ROWS)),
        "mode": np.where(is_spike, rng.normal(20, 1, ROWS), 500),
        "tiers": rng.choice([5.0, 10, 15, 500], ROWS),
    }
    table = pa.table({name: pa.array(values, mask=GAPS) for name, values in columns.items()})
    means = imp.impute(table, recipe={"steps": "mean", "infer": False}).drop_columns("tiers")
    assert imp.impute(table, method="mean").drop_columns("tiers") == means
    assert not [f for f in imp.profile(table).findings if "nothing learns" in f["message"]]


def test_profile_starter_recipe_and_run_give_the_same_advice(run, tmp_path):
    values = np.random.default_rng(1).normal(20, 4, ROWS)
    rare = pa.array(values, mask=np.arange(ROWS) % 7 > 0)
    columns = flights(GAPS) | {"temp": np.where(values > 25, -200, values), "rare": rare}
    path = write(tmp_path / "t.parquet", columns)
    found, profile = run(path, method="mean").result.manifest["findings"], imp.profile(path)
    assert [(f["columns"][0], f["kind"]) for f in found] == [
        ("departed", "left_alone"),
        ("delay", "no_event"),
        ("temp", "sentinel"),
        ("rare", "mostly_absent"),
    ]
    assert profile.findings[:4] == found
    comments = " ".join(profile.recipe.replace("#", " ").split())
    for finding in found:
        [name], advice = finding["columns"], finding["advice"]
        assert {f["advice"] for f in profile.findings if name in f["columns"]} <= {advice, ""}
        assert advice == profile.columns[name]["advice"]
        assert advice in comments
    assert "`missing_values: {temp: [-200]}`" in found[2]["advice"]
    assert "`missing_values: {temp: []}`" in found[2]["advice"]


def test_rare_values_of_unused_columns_are_not_saved(run):
    columns = {"x": [1.0, None] * 20, "job": ["cook"] * 39 + ["astronaut"], "n": [*range(40)]}
    ran = run(columns, recipe={"steps": [{"method": "mean", "columns": "x"}]})
    model = SavedModel.load(locate(ran.output)).model
    assert model.summaries["job"].levels.values.to_pylist() == ["cook"]
    assert model.summaries["n"].levels is None
    reference = model.references["job"]
    assert reference.levels.to_pylist() == ["cook"]
    assert reference.count(pa.array(["cook", "astronaut", "pilot", None]))["codes"] == {"pilot": 1}


def test_numbers_that_match_nothing_are_reported_with_the_nearest(run):
    columns = {"x": [*np.linspace(0, 9, 99), -99.9, None], "n": [10, 20] * 50 + [10]}
    where = {"n": {"in": [10, 19]}, "x": {"gt": 50}}
    recipe = {"missing_values": {"x": [-99]}, "steps": [{"method": "mean", "where": where}]}
    messages = [check["message"] for check in run(columns, recipe=recipe).result.manifest["checks"]]
    assert {message for message in messages if "nearest" in message} == {
        "`where` names '19', which no cell of 'n' has. The nearest value seen is 20.",
        "`where` asks for x > 50, which no row has. The nearest value seen is 9.",
        "`missing_values` names '-99', which no cell of 'x' has. The nearest value seen is -99.9.",
    }


@pytest.mark.parametrize("rows", [2_000, 300_000], ids=["whole", "sampled"])
def test_gaps_that_a_flag_or_a_zero_marks_are_left_despite_a_few_exceptions(run, rows):
    rng = np.random.default_rng(4)
    died, area = rng.random(rows) < 0.3, rng.integers(1, 5_000, rows) * (rng.random(rows) < 0.4)
    is_exception, is_gap = np.arange(rows) % 400 == 0, np.arange(rows) % 25 == 1
    columns = {
        "died": died,
        "month": pa.array(rng.integers(1, 13, rows), mask=~(died | is_exception) | is_gap),
        "area": area,
        "veneer": pa.array(rng.choice(["a", "b"], rows), mask=(area == 0) & ~is_exception | is_gap),
    }
    ran = run(columns, method="mode")
    for name, exists in (("month", died), ("veneer", area > 0)):
        assert [cell is not None for cell in ran[name]] == (exists | is_exception).tolist()
    assert (
        ran.result.columns["month"]["left"][0]["reason"] == "almost never observed where died=false"
    )
