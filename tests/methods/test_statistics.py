import datetime
import math
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import impute_dask as imp
from impute_dask.stats import median
from impute_dask.testing import tables


@pytest.mark.parametrize(
    ("method", "files", "fill"),
    [
        ("median", [[1.0, 1.0, None], [None, 2.0, 2.0]], 1.5),
        ("mode", [[1.0, 1.0, None], [None, 2.0, 2.0]], 1.0),
        ("mode", [[7, 7, 7, None]], 7),
        ("mode", [["b", "a", None], ["b", "a"]], "a"),
        ("mean", [[10, 21, None]], 16),
        ("mean", [[10, 19, None]], 14),
        ("mean", [[2**63 - 1, 2**63 - 3, None]], 2**63 - 2),
        ("median", [[-(2**63), -(2**63) + 2, None]], -(2**63) + 1),
        ("mean", [[1.5e308, 1.7e308, None]], 1.6e308),
        ("mean", [[Decimal("1.00"), Decimal("1.05"), None]], Decimal("1.02")),
        ("median", [[Decimal(10**30), Decimal(10**30 + 2), None]], Decimal(10**30 + 1)),
        ("min", [[3.0, -math.inf, None], [2.0]], 2.0),
        ("mean", [[True, True, False, None]], True),
    ],
)
@pytest.mark.parametrize("by", [[], ["g"]])
def test_the_fill(run, method, files, fill, by):
    type_ = pa.array([value for file in files for value in file]).type
    ran = run(
        *({"x": pa.array(f, type_), "g": ["a"] * len(f)} for f in files), method=method, by=by
    )
    assert ran["x"] == [fill if value is None else value for file in files for value in file]
    assert ran.table["x"].type == type_


def test_the_audit_tells_nan_from_null(run):
    ran = run({"x": [1.0, math.nan, None, 3.0]}, method="mean")
    assert ran["x"] == [1, 2, 2, 3]
    assert [(r["row"], r["was"], r["value_float"]) for r in ran.audit()] == [
        (1, "NaN", 2),
        (2, "null", 2),
    ]


def test_infinity_stays_and_is_named(run):
    ran = run({"x": [1.0, math.inf, None, 3.0]}, method="mean")
    assert ran["x"] == [1, math.inf, 2, 3]
    assert "'x' has 1 infinite" in ran.result.manifest["notes"][0]


def test_a_group_without_values_falls_back_to_the_column(run):
    ran = run({"g": list("aabbc"), "v": [1.0, None, 100.0, None, None]}, method="median", by="g")
    assert ran["v"] == [1, 1, 100, 100, 50.5]
    assert [r["reason"] for r in ran.audit()] == [
        None,
        None,
        "fallback: no observed value in its group",
    ]


def test_a_missing_key_is_a_group(run):
    ran = run(
        {"g": [1, 1, None, None], "v": [10, None, 40, None]}, method="mean", by="g", columns="v"
    )
    assert ran["v"] == [10, 10, 40, 40]


def test_a_constant_must_fit_the_column(run):
    with pytest.raises(imp.InputError, match=r"column 'n': '3\.2' is not a value of type int64"):
        run({"n": [1, None]}, method="constant", value=3.2)
    assert run({"n": [1, 2], "s": ["a", None]}, method="constant", value="?")["s"] == ["a", "?"]


def test_a_column_with_no_value_stays_and_is_reported(run):
    columns = {"x": pa.nulls(3, pa.float64()), "y": [1.0, None, 3.0]}
    ran = run(columns, method="mean")
    assert (ran["x"], ran["y"]) == ([None] * 3, [1, 2, 3])
    assert ran.result.columns["x"]["left_alone"] == "the column has no observed value"
    named = run(columns, method="mean", columns=["x"])
    assert [record["action"] for record in named.audit()] == ["unfilled"] * 3


def test_a_named_time_column_gets_its_median(run):
    days = [datetime.date(2026, 1, 1), None, datetime.date(2026, 1, 5)]
    assert run({"d": days}, method="median")["d"] == days
    assert run({"d": days}, method="median", columns=["d"])["d"][1] == datetime.date(2026, 1, 3)


SQL = {"mean": "avg(x)", "median": "median(x)", "min": "min(x)"}


def expected(table, method, by):
    keys = ", ".join(by) or "1"
    if method == "mode":
        counted = f"SELECT {keys}, x, count(*) AS n FROM t WHERE x IS NOT NULL GROUP BY ALL"
        fills = f"SELECT {keys}, first(x ORDER BY n DESC, x) AS fill FROM ({counted}) GROUP BY ALL"
    else:
        fills = f"SELECT {keys}, {SQL[method]} AS fill FROM t GROUP BY ALL"
    joined = " AND ".join(f"t.{key} IS NOT DISTINCT FROM f.{key}" for key in by) or "true"
    connection = duckdb.connect()
    connection.register("t", table)
    query = f"SELECT coalesce(x, fill) FROM t LEFT JOIN ({fills}) f ON {joined} ORDER BY t.row"
    return [value for (value,) in connection.sql(query).fetchall()]


@given(
    method=st.sampled_from([*SQL, "mode"]),
    by=st.sampled_from([[], ["g"], ["g", "h"]]),
    distinct=st.sampled_from([3, 500, 10**9]),
    groups=st.sampled_from([2, 300]),
    seed=st.integers(0, 1000),
)
def test_against_duckdb_however_the_rows_are_cut(
    tmp_path_factory, tiny_splits, method, by, distinct, groups, seed
):
    rng, rows, folder = np.random.default_rng(seed), 1500, tmp_path_factory.mktemp("cut")
    columns = {
        "row": np.arange(rows),
        "x": pa.array(
            rng.integers(-distinct, distinct, rows) / 4 + 0.1, mask=rng.random(rows) < 0.3
        ),
        "g": pa.array(rng.zipf(1.5, rows) % groups, mask=rng.random(rows) < 0.1),
        "h": rng.choice(["a", "ab", ""], rows),
    }
    table = pa.table(columns)
    result = imp.run(
        tables.write(table, folder / "in", seed), folder / "out", method=method, by=by, columns="x"
    )
    grouped, overall = expected(table, method, by), expected(table, method, [])
    wanted = [whole if own is None else own for own, whole in zip(grouped, overall, strict=True)]
    found = tables.read(result.data)["x"].to_pylist()
    assert found == (pytest.approx(wanted, rel=1e-9, abs=1e-6) if method == "mean" else wanted)


@pytest.mark.parametrize("sigmas", [5, 0])
def test_the_median_is_exact_beyond_its_sample_even_if_the_bracket_misses(run, monkeypatch, sigmas):
    monkeypatch.setattr(median, "_SIGMAS", sigmas)
    rng = np.random.default_rng(0)
    x, g = rng.lognormal(size=120_001), rng.integers(0, 3, 120_001)
    columns = {"x": pa.array(x, mask=np.arange(len(x)) == 0), "g": g}
    assert run(columns, method="median").table["x"][0].as_py() == np.median(x[1:])
    assert run(columns, method="median", by="g").table["x"][0].as_py() == np.median(
        x[1:][g[1:] == g[0]]
    )
