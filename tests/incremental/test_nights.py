import json

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.io.splits import DatasetLayout
from impute_dask.pipeline.fill import observers
from impute_dask.testing import tables
from tests.support import Warehouse, command, snapshot, write


def test_nights_fill_new_late_and_changed_partitions_under_the_saved_model(house):
    model = house.night(method="mice").manifest["model"]
    assert not house.night(method="mice").changed
    house.land(5)
    assert house.written(house.night()) == [5]
    house.land(3)
    house.land(1, rows=150)
    result = house.night(method="mice")
    assert house.written(result) == [1, 3]
    assert (result.manifest["model"], result.manifest["checks"]) == (model, [])
    assert result.counts["rows_out"] == 950
    house.assert_equals_the_model_on_everything()


def test_a_series_carries_across_nights_and_a_late_file_refills_its_neighbour(tmp_path):
    house = Warehouse(tmp_path)
    for day, values in ((1, [1.0, 2.0]), (3, [None, 5.0]), (4, [None, 6.0])):
        write(house.source / f"day={day}/part.parquet", {"v": values})
        house.night(method="locf")
    assert tables.read(house.output / "data")["v"].to_pylist() == [1, 2, 2, 5, 5, 6]
    write(house.source / "day=2/part.parquet", {"v": [3.0]})
    assert house.written(house.night()) == [2, 3]
    assert tables.read(house.output / "data")["v"].to_pylist() == [1, 2, 3, 3, 5, 5, 6]
    house.assert_equals_the_model_on_everything()


@pytest.mark.parametrize("gaps", [pa.nulls(200, pa.float64()), [np.nan] * 200, None])
def test_an_outage_is_held_back_blocks_no_later_night_and_can_be_accepted(house, gaps):
    house.night(method="mean")
    house.land(5, x=gaps)
    house.land(6)
    for _ in range(2):
        with pytest.raises(imp.CheckError, match=r"day=5: 'x' is 100% missing"):
            house.night()
    assert house.days() == [1, 2, 4, 6]

    house.land(7)
    later = house.night()
    assert (house.written(later), list(later.manifest["held"])) == ([7], ["day=5"])
    assert imp.verify(house.output).ok

    released = house.night(accept="day=5")
    (record,) = released.manifest["accepted"]
    assert record["partition"] == "day=5"
    assert ("outage", "accepted") in [(c["check"], c["status"]) for c in record["checks"]]
    assert (house.days(), released.manifest["held"]) == ([1, 2, 4, 5, 6, 7], {})


def test_a_fixed_partition_is_published_and_a_broken_change_keeps_the_old_one(house):
    house.night(method="mean")
    before = snapshot(house.output / "data")
    house.land(2, x=None)
    with pytest.raises(imp.CheckError):
        house.night()
    assert snapshot(house.output / "data") == before
    house.land(2, rows=90)
    assert house.night().manifest["held"] == {}
    house.assert_equals_the_model_on_everything()


@pytest.mark.parametrize("fault", ["text", "truncated", "page", "folder"])
def test_what_does_not_fit_the_schema_is_held_back(house, fault):
    house.night(method="mean")
    path = house.land(5, **({"n": ["many"] * 200} if fault == "text" else {}))
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-50])
    if fault == "folder":
        path.parent.rename(house.source / "week=5")
    if fault == "page":
        path.write_bytes(b"PAR1" + b"\xff" * 30 + path.read_bytes()[34:])
    house.land(6)
    with pytest.raises(imp.CheckError) as failure:
        house.night()
    assert [finding["check"] for finding in failure.value.checks] == ["schema"]
    assert house.days() == [1, 2, 4, 6]
    with pytest.raises(imp.InputError, match="cannot be accepted"):
        house.night(accept=failure.value.checks[0]["partition"])


def test_a_wider_type_is_held_until_accepted_and_a_new_column_only_warns(house):
    house.night(method="mean")
    house.land(5, extra=[1] * 200)
    assert [(c["check"], c["status"]) for c in house.night().manifest["checks"]] == [
        ("schema", "warning")
    ]
    house.assert_equals_the_model_on_everything()
    house.land(6, n=np.random.default_rng(0).normal(0, 10, 200))
    with pytest.raises(imp.CheckError, match="'n' is double"):
        house.night()
    house.night(accept="day=6")
    assert tables.read(house.output / "data").schema.field("n").type == pa.float64()
    house.assert_equals_the_model_on_everything()


def test_drift_warns_or_fails_as_the_recipe_says(house):
    recipe = {"steps": "mean"}
    house.night(recipe=recipe)
    drifted = {"x": np.linspace(2, 5, 200), "c": ["a", "b", "z", "a"] * 50}
    house.land(5, n=pa.array([None, 1, -9, 9] * 25 + [None] * 100, pa.int32()), **drifted)
    findings = {(c["check"], c["column"]) for c in house.night().manifest["checks"]}
    assert findings >= {("distribution", "x"), ("new_categories", "c"), ("missing_rate", "n")}
    house.land(6, **drifted)
    with pytest.raises(imp.CheckError, match="new categories: 'z'"):
        house.night(recipe=recipe | {"checks": {"drift": "fail"}})


@pytest.mark.parametrize(
    ("checks", "method", "message"),
    [
        ({"max_filled": 0.05}, "mean", "of 'x' .* was filled"),
        ({"max_filled": {"n": 0.05}}, "mean", "of 'n' .* was filled"),
        ({"max_unfilled": 0}, {"method": "mean", "columns": ["x"]}, "of 'n' .* left missing"),
    ],
)
def test_a_failed_check_publishes_nothing_of_a_full_run(house, checks, method, message):
    with pytest.raises(imp.CheckError, match=message):
        imp.run(house.source, house.output, recipe={"steps": [method], "checks": checks})
    assert snapshot(house.output) == {}


def test_one_partition_over_the_limit_gives_exit_3_and_one_json_document(house):
    house.land(5, rows=20, x=[None] * 10 + [1.0] * 10)
    recipe = house.source.with_name("recipe.yaml")
    recipe.write_text("steps: [mean]\nchecks: {max_filled: 0.3}\n")
    done = command("run", house.source, house.output, "--recipe", recipe, "--json")
    assert done.returncode == 3
    assert [c["partition"] for c in json.loads(done.stdout)["checks"]] == ["day=5"]
    done = command("run", house.source, house.output, "--recipe", recipe, "--accept", "day=5")
    assert (done.returncode, house.days()) == (0, [1, 2, 4, 5])


def test_reprocessing_a_range_keeps_the_model_that_other_files_depend_on(house):
    old = house.night(method="mean").manifest["model"]
    house.land(10)
    house.night()
    again = imp.reprocess(house.source, house.output, "day=2", "4")
    assert (house.written(again), again.manifest["model"]) == ([2, 4], old)

    refitted = imp.reprocess(house.source, house.output, "day=4", refit=True)
    new = refitted.manifest["model"]
    assert [file["model"] for file in refitted.manifest["files"]] == [old, old, new, new]
    assert (
        imp.run(
            house.source, house.output.with_name("o"), model=house.output / "models" / old
        ).manifest["model"]
        == old
    )
    house.land(11)
    assert house.night().manifest["files"][-1]["model"] == new
    assert imp.verify(house.output).ok

    imp.reprocess(house.source, house.output)
    assert [path.name for path in (house.output / "models").iterdir()] == [old]
    house.assert_equals_the_model_on_everything()
    with pytest.raises(imp.InputError, match="They run from day=1 to day=11"):
        imp.reprocess(house.source, house.output, "day=12")


def test_rows_are_dropped_every_night_or_not_at_all(house):
    with pytest.raises(imp.RecipeError, match=r"first night only\. Add `on_new_data: true`"):
        house.night(method="drop_rows")
    house.night(method="drop_rows", on_new_data=True)
    house.land(5)
    assert tables.read(house.night().data)["x"].null_count == 0


@pytest.mark.parametrize("order_by", [[], ["at"]])
@pytest.mark.parametrize("seed", range(2))
def test_any_nights_of_a_series_end_as_one_run_would(tmp_path, order_by, seed):
    """Days come late and change, sensors fall silent, and some readings are old."""
    house, rng = Warehouse(tmp_path), np.random.default_rng(seed)

    def land(day):
        is_old = rng.random(4) < 0.05
        columns = {"sensor": rng.integers(0, 5, 4), "at": day + rng.random(4) - 9 * is_old}
        readings = pa.array(rng.normal(size=4), mask=rng.random(4) < 0.4)
        write(house.source / f"day={day}/part.parquet", columns | {"v": readings})

    for day in range(0, 40, 2):
        land(day)
    step = {"method": "locf", "by": "sensor", "order_by": order_by}
    house.night(recipe={"steps": [step], "checks": {"outage": "ignore"}})
    for night in range(40, 48):
        land(night)
        if rng.random() < 0.4:
            land(int(rng.integers(0, night)))
        house.night()
        house.assert_equals_the_model_on_everything(verifies=night == 47)


@pytest.mark.parametrize(
    "step",
    [
        {"method": "nocb"},
        {"method": "locf", "max_gap": 2},
        {"method": "interpolate", "order_by": "at", "max_gap": 3},
        {"method": "moving_window", "order_by": "at", "window": 6},
        {"method": "moving_window", "center": False},
    ],
    ids=lambda step: " ".join(map(str, step.values())),
)
@pytest.mark.parametrize("most_waiting", [1, 64])
def test_nights_that_look_ahead_end_as_one_run_would(tmp_path, monkeypatch, step, most_waiting):
    """Some sensors report seldom, and one day comes late."""
    monkeypatch.setattr(observers, "MAX_WAITING", most_waiting)
    house, rng = Warehouse(tmp_path), np.random.default_rng(most_waiting)

    def land(day):
        columns = {"sensor": rng.geometric(0.5, 6), "at": day + np.sort(rng.random(6)) * 1.1}
        readings = pa.array(rng.normal(size=6), mask=rng.random(6) < 0.3)
        write(house.source / f"day={day}/part.parquet", columns | {"v": readings})

    for day in range(20):
        land(day)
    house.night(recipe={"steps": [step | {"by": "sensor"}], "checks": {"outage": "ignore"}})
    for day in (20, 21, 23, 24, 22, 25, 26, 27):
        land(day)
        house.night()
        house.assert_equals_the_model_on_everything(verifies=day == 27)
    imp.run(house.source, tmp_path / "whole", model=house.output / "model")
    asked = ["file", "row", "action", "reason", "donors"]
    nightly, whole = (imp.audit(out).select(asked) for out in (house.output, tmp_path / "whole"))
    assert nightly.to_pylist() == whole.to_pylist()


def test_a_night_of_interpolation_reads_back_to_the_gaps_that_wait_for_it(tmp_path, monkeypatch):
    house, opened, open_split = Warehouse(tmp_path), set(), DatasetLayout.open

    def land(day, *readings):
        sensors, values = zip(*readings, strict=True)
        columns = {"at": [day] * len(values), "g": sensors, "v": pa.array(values, pa.float64())}
        write(house.source / f"day={day}/p.parquet", columns)

    for day in range(40):
        rare = {19: [("rare", 19)], 20: [("rare", None)]}.get(day, [])
        land(day, ("usual", None if day == 39 else day), *rare)
    house.night(method="interpolate", by="g", order_by="at")
    monkeypatch.setattr(
        DatasetLayout, "open", lambda s, split: opened.add(split.file.path) or open_split(s, split)
    )
    for day, sensor, written, files in ((40, "usual", [39, 40], 4), (41, "rare", [20, 41], 25)):
        opened.clear()
        land(day, (sensor, day))
        assert (house.written(house.night()), len(opened)) == (written, files)
    table = tables.read(house.output / "data")
    assert table["v"].to_pylist() == pytest.approx(table["at"].to_pylist())


@pytest.mark.parametrize(("method", "held"), [("nocb", 8), ("locf", 3)])
def test_a_file_that_was_held_back_is_no_donor(tmp_path, method, held):
    house = Warehouse(tmp_path)
    for day in (0, 1, 2, 4, 5, 6, 7):
        values = {4: [None, 4.0], 7: [7.0, None]}.get(day, [day + 0.5] * 2)
        write(house.source / f"day={day}/p.parquet", {"v": values})
    house.night(recipe={"steps": [method], "checks": {"max_filled": 0.6}})
    write(house.source / f"day={held}/p.parquet", {"v": [-1.0, None, None, None, None, None, -1.0]})
    with pytest.raises(imp.CheckError, match=f"A check failed:\n  day={held}"):
        house.night()
    assert -1 not in tables.read(house.output / "data")["v"].to_pylist()
    write(house.source / "day=9/p.parquet", {"v": [9.0]})
    assert -1 not in tables.read(house.night().data)["v"].to_pylist()


def test_a_night_of_locf_reads_only_as_far_back_as_it_must(tmp_path, monkeypatch):
    house, opened, open_split = Warehouse(tmp_path), set(), DatasetLayout.open
    for day in range(40):
        write(
            house.source / f"day={day}/p.parquet",
            {"at": [day], "g": [day == 20], "v": [np.sin(day)]},
        )
    house.night(method="locf", by="g", order_by="at")
    monkeypatch.setattr(
        DatasetLayout, "open", lambda s, split: opened.add(split.file.path) or open_split(s, split)
    )
    for day, is_rare, fill, files in ((40, False, np.sin(39), 4), (41, True, np.sin(20), 25)):
        opened.clear()
        columns = {"at": [day], "g": [is_rare], "v": pa.nulls(1, pa.float64())}
        write(house.source / f"day={day}/p.parquet", columns)
        assert tables.read(house.night().data)["v"][-1].as_py() == fill
        assert len(opened) == files
