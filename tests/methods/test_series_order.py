import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.incremental.request import in_range
from impute_dask.series import passes
from tests.support import write

_ = None
RANDOM = "0f8fad5bd9cb469fa16570867728950e-0", "7c9e6679742540de944be07fc1f90ae7-0"


def filled(t, v, method="interpolate", **options):
    options = options if "model" in options else options | {"method": method, "order_by": "t"}
    return imp.impute(pa.table({"t": t, "v": pa.array(v, "float64")}), **options)["v"].to_pylist()


@pytest.mark.parametrize(
    "t",
    [
        ["12", "8", "9"],
        ["2/3/2024", "1/30/2024", "1/31/2024"],
        ["2/12/2024", "2/8/2024", "2/9/2024"],
        [20240203, 20240130, 20240131],
        ["May", "Jan", "Feb"],
    ],
)
def test_distances_are_those_of_the_values_spelled(t):
    assert filled(t, [4, 0, _]) == [4, 0, 1]


def test_a_time_limits_gaps_among_dates_as_text():
    t = ["30/1/2024", "31/1/2024", "1/2/2024", "2/2/2024", "9/2/2024"]
    assert filled(t, [0, _, 2, _, 9], max_gap="2d") == [0, 1, 2, _, 9]


@pytest.mark.parametrize(
    ("t", "options", "message"),
    [
        (["1/2/2024", "2/1/2024", "3/1/2024"], {}, "is ambiguous: '1/2/2024'|'2/1/2024' comes"),
        (["1/1/2024", "2/1/2024", "3/1/2024"], {"max_gap": "2d"}, "may be day/month/year or"),
        (["2024-01-01", "n/a", "2024-01-03"], {}, "'n/a' does not fit"),
    ],
)
def test_an_order_is_not_guessed(t, options, message):
    with pytest.raises(imp.InputError, match=message):
        filled(t, [1, _, 3], **options)


def test_the_model_keeps_the_reading(tmp_path):
    def model(name, t):
        source = write(tmp_path / f"{name}.parquet", {"t": t, "v": [1.0, 2.0]})
        return imp.fit(source, tmp_path / name, method="locf", order_by="t")

    later = ["1/2/2024", "2/1/2024", "3/1/2024"]
    assert filled(later, [1, 2, _], model=model("a", ["13/1/2024", "1/1/2024"])) == [1, 2, 2]
    undecided = model("b", ["1/1/2024", "1/2/2024"])
    assert filled(["2/1/2024", "1/13/2024"], [_, 5], model=undecided) == [5, 5]
    with pytest.raises(imp.InputError, match="ambiguous"):
        filled(later, [1, 2, _], model=undecided)


@pytest.mark.parametrize("levels", [["low", "mid", "high"], [11, 12, 1]])
def test_levels_order_a_series(levels):
    recipe = {
        "columns": {"t": {"kind": "ordinal", "levels": levels}},
        "steps": [{"method": "interpolate", "order_by": "t"}],
    }
    table = pa.table({"t": levels[::-1], "v": [3.0, _, 1.0]})
    assert imp.impute(table, recipe=recipe)["v"].to_pylist() == [3, 2, 1]


def test_text_keys_pass_through_the_shuffle(run, monkeypatch):
    monkeypatch.setattr(passes, "PARTITION_CELLS", 40)
    n = np.random.default_rng(0).permutation(41)
    table = pa.table({"t": [*map(str, n), ""], "v": [*(_ if i % 2 else i + 0.5 for i in n), _]})
    assert run(table[:20], table[20:], method="interpolate", order_by="t")["v"] == [*n + 0.5, _]


def test_random_file_names_order_no_series(run, tmp_path):
    for i, name in enumerate(RANDOM):
        write(tmp_path / "in" / f"{name}.parquet", {"t": [i, i], "v": [i + 1.0, _]})
    with pytest.raises(imp.InputError, match=r"random names.*order_by"):
        run(tmp_path / "in", method="locf")
    for options in ({"order_by": "t"}, {"by": "t"}):
        assert run(tmp_path / "in", method="locf", **options)["v"] == [1, 1, 2, 2]


def test_nights_follow_partitions_named_by_month(tmp_path):
    for month, value in (("Jan", 1.0), ("Feb", 2.0), ("Mar", 3.0), ("Apr", _)):
        write(tmp_path / f"in/m={month}/a.parquet", {"v": [value] + [value or 4.0] * 9})
        imp.run(tmp_path / "in", tmp_path / "out", method="locf", incremental=True)
    assert imp.audit(tmp_path / "out")["value_float"].to_pylist() == [3]


def test_an_ambiguous_range_is_refused():
    with pytest.raises(imp.InputError, match="ambiguous"):
        in_range(["d=01-02-2024/a", "d=02-01-2024/a"], "02-01-2024", None)


@pytest.mark.parametrize("keys", ["'NULL' null", "'07' '7'", "'007' '7'"])
def test_keys_that_differ_as_text_are_different_groups(run, tmp_path, keys):
    a, b = keys.split()
    rows = f"values ({a}, 1::double), ({a}, null), ({b}, 5), ({b}, null)"
    duckdb.sql(f"copy (from ({rows}) t(k, v)) to '{tmp_path}/in' (format parquet, partition_by k)")
    assert sorted(run(tmp_path / "in", method="mean", by="k")["v"]) == [1, 1, 5, 5]


def test_an_index_can_be_named_in_a_file_and_in_a_dask_frame(run, tmp_path):
    frame = pd.DataFrame({"v": [1, _, 3]}, pd.RangeIndex(2003, 2000, -1, name="year"))
    frame.to_parquet(tmp_path / "a.parquet")
    recipe = {"key": "year", "steps": [{"method": "locf", "order_by": "year"}]}
    ran = run(tmp_path / "a.parquet", recipe=recipe)
    assert pd.read_parquet(ran.result.data).v.to_dict() == {2003: 1, 2002: 3, 2001: 3}
    assert imp.verify(ran.output).ok
    lazy = imp.impute(dd.from_pandas(frame, 2, sort=False), "locf", order_by="year").compute()
    assert lazy.to_dict() == {"v": {2003: 1, 2002: 3, 2001: 3}}


def test_a_column_without_a_type_places_no_row():
    assert filled(pa.nulls(3), [1, _, 3]) == [1, _, 3]
