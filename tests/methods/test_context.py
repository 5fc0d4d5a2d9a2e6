"""`auto` on entities over time: what it finds, how well it fills, and what it promises."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.errors import InputError
from impute_dask.models.context import tiles
from impute_dask.models.masking import LikeGaps, Runs
from impute_dask.recipe import Recipe
from impute_dask.testing.scaling import opened_splits, small_tasks

QUICK = {"method": "auto", "models": []}


def patients(count=150, visits=6, seed=0):
    """The truth, and the same with a fifth of the weights and sexes missing."""
    rng = np.random.default_rng(seed)
    who, visit = np.repeat(np.arange(count), visits), np.tile(np.arange(visits), count)
    truth = pd.DataFrame(
        {
            "patient_id": [f"secret-{i}" for i in who],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(visit, "D"),
            "weight": rng.normal(80, 15, count)[who] + rng.normal(0, 1, len(who)),
            "sex": rng.choice(["f", "m"], count)[who],
            "pulse": rng.normal(70, 5, len(who)),
        }
    )
    gaps = {name: truth[name].mask(rng.random(len(who)) < 0.2) for name in ("weight", "sex")}
    return truth, truth.assign(**gaps)


def sensors(hours=600, seed=0):
    rng = np.random.default_rng(seed)
    common = np.cumsum(rng.normal(size=hours))
    values = np.concatenate([common + 10 * i + rng.normal(0, 0.1, hours) for i in range(4)])
    times = np.tile(pd.date_range("2024", periods=hours, freq="h"), 4)
    truth = pd.DataFrame({"sensor": np.repeat(list("abcd"), hours), "at": times, "level": values})
    return truth, truth.assign(level=truth.level.mask(np.repeat(rng.random(hours // 3) < 0.15, 12)))


def rmse(truth, holed, filled, name):
    return float(np.sqrt(((filled[name] - truth[name])[holed[name].isna()] ** 2).mean()))


def run(frame, folder, cuts=1, **options):
    (folder / "in").mkdir(parents=True)
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for i, rows in enumerate(np.array_split(np.arange(len(frame)), cuts)):
        pq.write_table(table.take(rows), folder / "in" / f"part-{i}.parquet")
    result = imp.run(folder / "in", folder / "out", **QUICK | options)
    parts = (pd.read_parquet(f"{result.data}/part-{i}.parquet") for i in range(cuts))
    return result, pd.concat(parts, ignore_index=True)


def test_it_finds_the_patient_and_keeps_no_identifier(tmp_path):
    truth, holed = patients()
    order = np.random.default_rng(0).permutation(len(truth))
    truth, holed = (frame.iloc[order].reset_index(drop=True) for frame in (truth, holed))
    result, filled = run(holed, tmp_path)
    assert result.manifest["steps"][0]["context"]["entity"] == ["patient_id"]
    assert rmse(truth, holed, filled, "weight") < 1.5
    assert filled.sex.equals(truth.sex)
    reasons = pd.read_parquet(result.audit).groupby("column").reason.agg(lambda r: r.mode()[0])
    assert reasons.to_dict() == {
        "sex": "context: constant in related rows",
        "weight": "context: modelled from related rows",
    }
    with np.load(tmp_path / "out/model/arrays.npz") as arrays:
        assert not any(b"secret-" in array.tobytes() for array in arrays.values())
    assert "secret-" not in (tmp_path / "out/model/model.json").read_text()


def test_it_finds_a_composite_key_and_dates_in_text(tmp_path):
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=20).strftime("%d %b %Y")
    keys = [list("abcdef"), list("uvwxyz"), days]
    truth = pd.MultiIndex.from_product(keys, names=["store", "item", "sold"]).to_frame(index=False)
    truth["units"] = (rng.normal(0, 20, (36, 1)) + rng.normal(size=(36, 20)).cumsum(1)).ravel()
    holed = truth.assign(units=truth.units.mask(rng.random(len(truth)) < 0.2))
    result, filled = run(holed, tmp_path)
    context = result.manifest["steps"][0]["context"]
    assert (sorted(context["entity"]), context["time"]) == (["item", "store"], "sold")
    assert rmse(truth, holed, filled, "units") < 1.2


def test_a_stretch_follows_the_other_sensors():
    truth, holed = sensors()
    line = imp.impute(holed, "interpolate", by="sensor", order_by="at")
    assert rmse(truth, holed, imp.impute(holed, **QUICK), "level") < 0.4
    assert rmse(truth, holed, line, "level") > 1


def test_one_series_follows_its_daily_cycle_and_evaluate_knows():
    rng, hours = np.random.default_rng(0), np.arange(1200)
    values = 8 * np.sin(2 * np.pi * hours / 24) + rng.normal(size=len(hours))
    truth = pd.DataFrame({"at": pd.date_range("2024", periods=len(hours), freq="h"), "y": values})
    holed = truth.assign(y=truth.y.mask(hours // 36 % 7 == 3))
    assert rmse(truth, holed, imp.impute(holed, **QUICK), "y") < 1.3
    errors = {
        hide: imp.evaluate(holed, "interpolate", **options).ranking[0]["relative_error"]
        for hide, options in (("gaps", {}), ("random", {"hide": "random"}))
    }
    assert errors["random"] < 0.4 < 0.9 < errors["gaps"]


def test_independent_rows_are_filled_as_without_context_and_in_as_many_passes(tmp_path):
    _, holed = patients()
    rng = np.random.default_rng(1)
    holed = holed.assign(**{n: rng.permutation(holed[n]) for n in ("patient_id", "day", "sex")})
    holed["weight"] = rng.permutation(holed.weight)
    found = []
    for name, options in (("open", {}), ("off", {"entity": []})):
        with opened_splits() as opened:
            found.append((*run(holed, tmp_path / name, **options), max(opened.values())))
    (result, filled, passes), (_, plain, plain_passes) = found
    assert "context" not in result.manifest["steps"][0]
    assert filled.equals(plain)
    assert passes == plain_passes


@pytest.mark.parametrize("table", [patients, sensors])
def test_tiles_give_the_same_fills_however_the_files_are_cut(table, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "tile_rows", lambda _: 600)
    truth, holed = table(400) if table is patients else table()
    _, whole = run(holed, tmp_path / "one")
    with small_tasks(2**13) as activity:
        _, cut = run(holed, tmp_path / "many", cuts=5)
    assert activity.has_spilled
    pd.testing.assert_frame_equal(cut, whole, rtol=1e-6)
    assert rmse(truth, holed, cut, "weight" if table is patients else "level") < 1.5


def test_past_only_ignores_later_rows(tmp_path):
    truth, holed = sensors(300)
    result, filled = run(holed, tmp_path, past_only=True)
    is_late = holed["at"] > "2024-01-08"
    changed = imp.impute(holed.assign(level=holed.level + 50 * is_late), model=result.model)
    assert np.allclose(changed.level[~is_late], filled.level[~is_late], atol=1e-4)
    assert rmse(truth, holed, filled, "level") < 1.5


@pytest.mark.parametrize("gaps", ["cells", "stretches", "entities"])
def test_the_stated_error_is_the_real_one(gaps, tmp_path):
    rng, shape = np.random.default_rng(0), (400, 12)
    values = rng.normal(0, 5, (shape[0], 1)) + rng.normal(size=shape).cumsum(axis=1)
    who, visit = (part.ravel() for part in np.indices(shape))
    length = {"cells": 1, "stretches": 6, "entities": 12}[gaps]
    is_gap = np.repeat(rng.random(values.size // length) < 0.25, length)
    if gaps == "stretches":
        is_gap = (visit >= 3) & (visit < 9) & (who % 2 == 0)
    truth = pd.DataFrame({"unit_id": who, "visit": visit, "y": values.ravel()})
    holed = truth.assign(y=truth.y.mask(is_gap))
    result, filled = run(holed, tmp_path)
    stated = result.manifest["steps"][0]["held_out"]["y"]["error"]
    assert stated == pytest.approx(rmse(truth, holed, filled, "y"), rel=0.25)
    spread = pd.read_parquet(result.audit).sort_values("row").uncertainty.to_numpy()
    assert 0.85 <= np.mean((filled.y - truth.y)[is_gap].abs() <= 1.645 * spread) <= 0.95


def test_a_night_looks_back_and_forget_reaches_its_fills(tmp_path):
    truth, holed = patients(60, visits=24)
    source, output = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    days = [rows for _, rows in holed.groupby("day")]

    def land(*numbers):
        for i in numbers:
            days[i].to_parquet(source / f"part-{i}.parquet", index=False)

    land(*range(23))
    imp.run(source, output, **QUICK, incremental=True)
    published = {path: path.read_bytes() for path in (output / "data").iterdir()}
    land(23)
    with opened_splits() as opened:
        imp.run(source, output, incremental=True)
    assert {path for path, _ in opened} == {f"part-{i}.parquet" for i in range(7, 24)}
    assert all(path.read_bytes() == content for path, content in published.items())
    night = pd.read_parquet(output / "data/part-23.parquet").set_index(days[23].index)
    assert rmse(truth.loc[night.index], days[23], night, "weight") < 2
    assert night.sex.equals(truth.sex[night.index])

    run_id = json.loads((output / "manifest.json").read_text())["files"][-1]["run"]
    (source / "part-23.parquet").unlink()
    assert "part-22.parquet" in imp.forget(output, run=run_id, dry_run=True).refilled


def test_rows_without_an_entity_get_the_row_model(tmp_path):
    _, holed = patients()
    holed.loc[:11, "patient_id"] = None
    result, filled = run(holed, tmp_path, entity="patient_id", time="day")
    audit = pd.read_parquet(result.audit).query("action == 'filled' and row < 12")
    assert set(audit.reason.fillna("").str.contains("context")) == {False}
    assert filled.weight.notna().all()


def test_the_imputer_fills_row_by_row_unless_it_is_given_an_entity():
    truth, holed = patients()
    plain = imp.Imputer(**QUICK).fit(holed)
    assert plain.transform(holed[:9]).equals(plain.transform(holed)[:9])
    told = imp.Imputer(**QUICK, entity="patient_id").fit_transform(holed)
    assert rmse(truth, holed, told, "weight") < 1.5


def test_the_recipe_names_entity_and_time_for_all_steps():
    steps = ["locf", {"method": "locf", "by": []}, "auto", "mean"]
    recipe = Recipe.model_validate({"entity": "who", "time": "at", "steps": steps})
    for carried, apart, auto, mean in (recipe.steps, Recipe(**recipe.document()).steps):
        assert (carried.by, carried.order_by) == (["who"], ["at"])
        assert (apart.by, mean.by, auto.entity, auto.time) == ([], [], ["who"], "at")
    with pytest.raises(InputError, match="no column 'patient'"):
        imp.impute(patients()[1], recipe={"entity": "patient"})
    with pytest.raises(InputError, match="without `entity`"):
        imp.impute(patients()[1], "auto", by="sex", entity="patient_id")


def test_hidden_cells_lie_as_the_real_gaps_do():
    position = np.arange(20_000) % 50
    entity, is_first = np.arange(20_000) // 50, position == 0
    middle = (position // 7 == 3) & (entity % 4 == 0)
    observed = ~np.array([middle, middle, entity % 9 == 0, (position >= 45) & (entity % 5 == 1)])
    own, hidden = LikeGaps(0.1, is_first).draw(observed, np.random.default_rng(0))
    assert np.median(Runs.of(own[0], is_first).length) == 7
    assert hidden[1][own[0]].all()
    assert set(Runs.of(own[2], is_first).length) == {50}
    assert set(position[own[3]]) == set(range(45, 50))
    assert own[2].mean() == pytest.approx(0.1 * observed[2].mean(), rel=0.2)
