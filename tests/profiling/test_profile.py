import datetime
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.profiling import mechanism
from tests.support import OUTSIDE_DATA, command, needs_outside_data, real_table, write


def with_gaps(values, mask):
    return pa.array(values, mask=np.asarray(mask))


def kinds(profile):
    return {finding["kind"]: finding for finding in profile.findings}


def alarms(profile):
    return [finding["message"] for finding in profile.findings if finding["alarm"]]


@pytest.fixture
def profile(tmp_path):
    return lambda columns, **options: imp.profile(write(tmp_path / "t.parquet", columns), **options)


@needs_outside_data
def test_the_delays_and_times_of_flights_go_missing_together():
    result = imp.profile(real_table("flights"))
    times = {"dep_time", "dep_delay", "arr_time", "arr_delay", "air_time"}
    assert [set(names) for names in result.missing_together] == [times]
    frame = pq.read_table(real_table("flights")).to_pandas().isna()
    assert {n: c["missing"] for n, c in result.columns.items()} == frame.sum().to_dict()
    expected = {frozenset(frame.columns[list(k)]): n for k, n in frame.value_counts().items()}
    assert {frozenset(p["missing"]): p["rows"] for p in result.patterns} == expected
    assert "sentinel" not in kinds(result)


@needs_outside_data
def test_wind_gust_is_mostly_absent_and_not_filled(tmp_path):
    result = imp.profile(real_table("weather"))
    assert kinds(result)["mostly_absent"]["columns"] == ["wind_gust"]
    assert result.columns["wind_gust"]["predictors"][0]["column"] == "wind_speed"
    assert result.little["rejects"]
    assert "wind_gust: {fill: false}" in result.recipe


@needs_outside_data
@pytest.mark.parametrize("partitioned", [False, True])
def test_a_planted_state_gap_and_sentinel_are_found(tmp_path, partitioned):
    frame, rng = pq.read_table(real_table("credit_data")).to_pandas(), np.random.default_rng(0)
    frame["state"] = rng.choice(["CA", "TX", "NY", "FL", "WA", "OH"], len(frame))
    frame["Age"] = frame["Age"].mask(frame["state"] == "TX")
    frame.loc[frame.index[::50], "Expenses"] = -999
    frame.to_parquet(tmp_path / "in", partition_cols=["state"] if partitioned else None)

    result = imp.profile(tmp_path / "in", write_recipe=tmp_path / "r.yaml", target="Status")
    systematic, texans = result.columns["Age"]["never_observed"], (frame["state"] == "TX").sum()
    assert (systematic["where"], systematic["rows"]) == ("state=TX", texans)
    assert kinds(result)["systematic"]["columns"] == ["Age"]
    assert result.document()["worth_collecting"][0]["where"] == "state=TX"
    [sentinel] = result.columns["Expenses"]["sentinels"]
    assert (sentinel["value"], sentinel["cells"], sentinel["likely"]) == ("-999", 90, True)
    assert {c["value"]: c["rows"] for c in result.target["classes"]} == Counter(frame["Status"])

    ran = imp.run(tmp_path / "in", tmp_path / "out", recipe=tmp_path / "r.yaml")
    assert (ran.columns["Expenses"]["filled"], ran.columns["Age"]["filled"]) == (90, 0)
    again = imp.profile(tmp_path / "in", recipe=tmp_path / "r.yaml")
    assert (again.columns["Expenses"]["missing"], again.target) == (90, result.target)
    assert "sentinel" not in kinds(again)


@needs_outside_data
@pytest.mark.parametrize("name", ["airquality", "diamonds", "nhefs", "weather"])
@pytest.mark.parametrize("share", [0.01, 0.3])
def test_random_gaps_in_real_tables_raise_no_alarm(profile, name, share):
    table, rng = pq.read_table(real_table(name)), np.random.default_rng(1)
    whole = [n for n in table.column_names if not table[n].null_count]
    rows = np.arange(len(table))
    result = profile(
        {n: table[n].take(with_gaps(rows, rng.random(len(rows)) < share)) for n in whole}
    )
    assert result.missing > 0
    assert alarms(result) == []


@pytest.mark.parametrize(("rows", "share"), [(40, 0.3), (1_000, 0.95), (400_000, 0.1)])
def test_random_gaps_raise_no_alarm(tmp_path, rows, share):
    rng = np.random.default_rng(rows)
    for part in range(4):
        base = rng.normal(size=rows // 4)
        columns = {
            "a": base,
            "skewed": np.exp(3 * base + rng.normal(size=len(base))),
            "count": rng.poisson(3, len(base)),
            "level": rng.choice(list("abcdefgh"), len(base)),
            "day": (part * 100 + rng.integers(100, size=len(base)) + 19_000).astype("M8[D]"),
        }
        incomplete = {name: with_gaps(v, rng.random(len(v)) < share) for name, v in columns.items()}
        write(tmp_path / f"part={part}" / "0.parquet", incomplete)
    result = imp.profile(tmp_path)
    assert alarms(result) == []
    assert "completely at random" in result.verdict
    assert "not at random" in result.document()["caveat"]


@needs_outside_data
def test_littles_statistic_is_that_of_a_plain_em():
    values = pq.read_table(real_table("airquality")).to_pandas().to_numpy(float)
    values = (values - np.nanmean(values, 0)) / np.nanstd(values, 0)
    mean, covariance, seen = np.zeros(6), np.eye(6), ~np.isnan(values)
    for _ in range(30):
        completed, hidden = values.copy(), np.zeros((6, 6))
        for row, o in zip(completed, seen, strict=True):
            slopes = covariance[np.ix_(~o, o)] @ np.linalg.inv(covariance[np.ix_(o, o)])
            row[~o] = mean[~o] + slopes @ (row[o] - mean[o])
            hidden[np.ix_(~o, ~o)] += covariance[np.ix_(~o, ~o)] - slopes @ covariance[o][:, ~o]
        mean, covariance = completed.mean(0), np.cov(completed.T, ddof=0) + hidden / len(values)
    expected = 0
    for o in np.unique(seen, axis=0):
        rows = values[(seen == o).all(1)][:, o]
        distance = rows.mean(0) - mean[o]
        expected += len(rows) * distance @ np.linalg.solve(covariance[np.ix_(o, o)], distance)

    columns = np.ascontiguousarray(values.T)
    result = mechanism.little_test(columns, mechanism.fit_normal(columns), list("abcdef"))
    assert (result["statistic"], result["degrees"]) == (pytest.approx(expected, rel=0.005), 14)


def test_the_cause_of_gaps_is_named(profile):
    rng = np.random.default_rng(2)
    age, noise, x = rng.normal(size=(3, 5_000))
    is_gap = rng.random(5_000) < np.where(age > 0, 0.3, 0.05)
    result = profile({"noise": noise, "age": age, "x": with_gaps(x, is_gap)})
    [predictor] = result.columns["x"]["predictors"]
    assert predictor["column"] == "age"
    assert predictor["highest"]["share"] == pytest.approx(0.3, abs=0.06)
    assert result.little["rejects"]


def test_a_column_that_starts_on_a_date_is_not_filled_before_it(profile, tmp_path):
    rng, days = np.random.default_rng(3), np.arange(80_000) // 100
    dates = np.datetime64("2020-01-01") + days
    is_gap = (dates < np.datetime64("2020-06-01")) | (rng.random(len(days)) < 0.05)
    columns = {
        "n": np.arange(len(days)),
        "day": dates,
        "x": with_gaps(rng.random(len(days)), is_gap),
    }
    result = profile(columns, write_recipe=tmp_path / "r.yaml")
    systematic = result.columns["x"]["never_observed"]
    assert (systematic["where"], systematic["rows"]) == ("day is before 2020-06-01", 15_200)
    again = imp.profile(tmp_path / "t.parquet", recipe=tmp_path / "r.yaml")
    assert again.missing == is_gap.sum() - 15_200
    assert alarms(again) == []


def test_a_rating_that_was_never_given_does_not_exist(profile):
    rng = np.random.default_rng(4)
    watched = rng.random(2_000) < 0.3
    result = profile({"watched": watched, "rating": with_gaps(rng.integers(1, 6, 2_000), ~watched)})
    assert kinds(result)["does_not_exist"]["columns"] == ["rating"]
    assert result.document()["worth_collecting"] == []
    assert "rating: {where: {watched: {not_in: [false]}}}" in result.recipe


def test_partitions_are_counted_and_a_bad_one_is_named(tmp_path, tiny_splits):
    rng, expected = np.random.default_rng(5), {}
    for day in range(12):
        masks = rng.random((2, 1_500)) < (0.5 if day == 7 else 0.05)
        expected[f"day={day}"] = {"x": masks.sum()}
        for i, mask in enumerate(masks):
            columns = {"x": with_gaps(rng.random(1_500), mask)}
            write(tmp_path / f"day={day}" / f"{i}.parquet", columns, row_group_size=400)
    result = imp.profile(tmp_path)
    assert {p["name"]: p["columns"] for p in result.partitions} == expected
    assert "day=7" in kinds(result)["partition"]["message"]


DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(i) for i in range(300)]


@pytest.mark.parametrize(
    ("values", "likely"),
    [
        ([*np.linspace(0, 50, 300), -999.0, -999.0], {"-999": 2}),
        (pa.array([*np.linspace(0, 50, 300), -999.9], pa.float32()), {"-999.9": 1}),
        ([*range(1, 8)] * 40 + [98, 99, 99], {"99": 2, "98": 1}),
        ([*range(-5_000, 5_000, 7)] + [-999] * 60, {"-999": 60}),
        ([*range(0, 90_000, 50)] + [99_999] * 40, {"99999": 40}),
        (["a", "b"] * 50 + ["?", "N/A", "N/A", "", " "], {"N/A": 2, "?": 1, "": 1, " ": 1}),
        ([f"text {i}" for i in range(3_000)] + ["null"], {"null": 1}),
        ([*DAYS, datetime.date(1900, 1, 1)], {"1900-01-01": 1}),
        ([*range(100)] * 5, {}),
        ([*range(-999, 1_000)], {}),
        ([-1, 0, 1] * 100, {}),
        ([*range(500, 1_500, 7)] + [999] * 100, {}),
        (["DE", "FR", "NA", "US"] * 20, {}),
        (["None", "Attached", "Detached"] * 20, {}),
    ],
)
def test_sentinels(profile, tmp_path, values, likely):
    result = profile({"x": values}, write_recipe=tmp_path / "r.yaml").columns["x"]["sentinels"]
    assert {s["value"]: s["cells"] for s in result if s["likely"]} == likely
    assert imp.profile(tmp_path / "t.parquet", recipe=tmp_path / "r.yaml").missing == sum(
        likely.values()
    )


def test_the_starter_recipe_takes_any_column_name(profile, tmp_path):
    names = [
        "no",
        "null",
        "~",
        "a: b",
        "# c",
        'q"\\',
        "x\ny",
        "\x1b[31m",
        "\u2028\x85",
        "日本😀",
        "",
    ]
    names += ["<<", "- [x]", " pad ", "00123", "*a", "-", "long " * 300]
    rng = np.random.default_rng(6)
    flag = rng.random(400) < 0.5
    columns = {n: with_gaps(np.r_[-999, rng.random(399)], np.r_[False, flag[1:]]) for n in names}
    flags = np.where(np.r_[False, flag[1:]], "it's: #no", "y")
    profile(columns | {"{flag}": flags}, write_recipe=tmp_path / "r.yaml")
    ran = imp.run(tmp_path / "t.parquet", tmp_path / "out", recipe=tmp_path / "r.yaml")
    assert ran.manifest["recipe"]["missing_values"] == {name: ["-999"] for name in names}
    assert set(ran.manifest["recipe"]["columns"]) == set(names)


def test_files_are_not_replaced_unasked(profile, tmp_path):
    mine, page = tmp_path / "mine.txt", tmp_path / "page.html"
    mine.write_text("mine")
    for option in ("html", "write_recipe"):
        with pytest.raises(imp.InputError, match="--overwrite"):
            profile({"x": [1, None]}, **{option: mine})
        with pytest.raises(imp.InputError, match="Parquet"):
            profile({"x": [1, None]}, overwrite=True, **{option: tmp_path / "t.parquet"})
    assert mine.read_text() == "mine"
    profile({"x": [1, None]}, html=page)
    result = profile({"y": [1, None]}, html=page, write_recipe=mine, overwrite=True)
    assert mine.read_text() == result.recipe
    assert profile({"z": [1, None]}, html=page).html() == page.read_text()


@pytest.mark.parametrize(
    ("values", "missing"),
    [
        (pa.array([], pa.int64()), 0),
        ([None], 1),
        ([1.0], 0),
        ([np.nan, np.inf, None, 1e308, -1e308] * 20, 40),
        ([[1], None], 1),
    ],
)
def test_tiny_and_odd_tables(profile, values, missing):
    result = profile({"x": values, "y": values}, target="y")
    assert result.columns["x"]["missing"] == result.target["missing"] == missing
    assert "</body>" in result.html()
    json.dumps(result.document(), allow_nan=False)


@needs_outside_data
def test_every_kind_of_parquet_file():
    for path in sorted((OUTSIDE_DATA / "parquet").glob("*.parquet")):
        result, table = imp.profile(path), pq.ParquetFile(path).read()
        for name, cells in zip(table.column_names, table.columns, strict=True):
            nans = sum(v != v for v in cells.to_pylist()) if pa.types.is_floating(cells.type) else 0
            assert result.columns[name]["missing"] == cells.null_count + nans, (path.name, name)
        assert result.verdict in result.html()


def test_too_little_memory_is_refused(profile):
    with pytest.raises(imp.InputError, match="memory"):
        profile({"x": [1, None]}, memory_limit="50MB")


def test_the_command_prints_markup_as_text(tmp_path):
    name = "[bold red]x[/] \x1b[2J"
    path = write(tmp_path / "t.parquet", {name: ["[link=a]b", "?", None] * 5})
    shown = command("profile", path, "--target", name).stdout
    assert "[bold red]x[/] \\x1b[2J" in shown
    assert "[link=a]b" in shown
    assert "\x1b" not in shown
    printed = command("profile", path, "--json", "--html", tmp_path / "p.html").stdout
    assert json.loads(printed)["columns"][name]["missing"] == 5
