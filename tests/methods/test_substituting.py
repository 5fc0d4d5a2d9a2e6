from collections import Counter
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from impute_dask.errors import InputError
from impute_dask.testing import tables

_ = None


def copy(run, table, column, *sources):
    return run(table, recipe={"steps": [{"method": "copy", "columns": column, "from": sources}]})


def test_copy_takes_the_first_column_that_has_a_value(run):
    table = {"review": ["a", _, _, _], "summary": ["x", "b", _, _], "title": ["y", "z", "c", _]}
    ran = copy(run, table, "review", "summary", "title")
    assert ran["review"] == ["a", "b", "c", _]
    assert ran["summary"] == table["summary"]
    assert {r["row"]: r["reason"] for r in ran.audit()} == {
        1: None,
        2: "fallback: copied from title",
        3: "no column of `from` has a value that fits",
    }


@pytest.mark.parametrize(
    ("type_", "source", "expected"),
    [
        (pa.int8(), [2.5, 3.5, 300.0, np.inf, np.nan], [2, 4, _, _, _]),
        (pa.uint8(), [255, 256, -1], [255, _, _]),
        (pa.int64(), pa.array([2**53 + 1, 2**63], pa.uint64()), [2**53 + 1, _]),
        (pa.float32(), [0.5, 1e300], [0.5, _]),
        (pa.float64(), [2**53 + 1], [2.0**53]),
        (pa.decimal128(3, 1), [Decimal("1.25"), Decimal("100.00")], [Decimal("1.2"), _]),
        (pa.date32(), [datetime(2026, 1, 1, 23)], [date(2026, 1, 1)]),
        (pa.large_string(), pa.array(["a"]).dictionary_encode(), ["a"]),
    ],
)
def test_copy_converts_a_value_only_if_the_column_can_hold_it(run, type_, source, expected):
    assert copy(run, {"a": pa.nulls(len(source), type_), "b": source}, "a", "b")["a"] == expected


def test_copy_refuses_columns_of_another_family(run):
    with pytest.raises(InputError, match="cannot fill 'a', which holds int64, from 'b'"):
        copy(run, {"a": [1, _], "b": ["1", "2"]}, "a", "b")
    with pytest.raises(InputError, match="no column 'c'"):
        copy(run, {"a": [1, _]}, "a", "c")


def test_random_draws_follow_the_observed_distribution_of_the_group(run):
    group, value = ["a"] * 4000 + ["b"] * 3, [1, 2, 2, 2, _, _, _, _] * 500 + [7, _, _]
    ran = run({"g": group, "v": value}, method="random", by="g")
    drawn = Counter(r["value_int"] for r in ran.audit())
    assert (set(drawn), drawn[7]) == ({1, 2, 7}, 2)
    assert stats.binomtest(drawn[1], 2000, 0.25).pvalue > 0.001
    assert ran["v"] != run(ran.source, method="random", by="g", seed=1)["v"]


def test_a_small_sample_of_donors_is_uniform_and_misses_no_rare_group(run, tiny_splits):
    rows = np.arange(6000)
    group = np.where(rows % 1000 < 2, rows // 1000, -1)
    table = pa.table({"id": rows, "g": group, "v": pa.array(rows * 1.0, mask=rows % 2 == 1)})
    recipe = {"key": "id", "steps": [{"method": "random", "by": "g", "max_donors": 600}]}
    ran = run(table, recipe=recipe)
    assert ran["v"][1::1000] == ran["v"][0::1000]
    assert ran.result.manifest["steps"][0]["holds_real_rows"] < 1000
    assert stats.kstest(np.unique(ran["v"][1::2]) / 6000, "uniform").pvalue > 0.001
    assert run(table[:1234], table[1234:5000], table[5000:], recipe=recipe)["v"] == ran["v"]


def test_a_hot_deck_donor_matches_and_gives_all_that_the_row_lacks(run, tiny_splits):
    table = tables.mixed_table(900).select(["id", "region", "label", "y", "price", "colour"])
    ran = run(table[:400], table[400:], method="hot_deck", by=["region", "label"])
    frame, donors = table.to_pandas(), {}
    for record in ran.audit(action="filled"):
        (donor,) = record["donors"]
        row, given = (r["row"] + 400 * (r["file"] == "part-1.parquet") for r in (record, donor))
        assert frame.loc[row, ["region", "label"]].equals(frame.loc[given, ["region", "label"]])
        assert ran.table[record["column"]][row] == table[record["column"]][given]
        donors.setdefault(row, set()).add(given)
    assert len(donors) == frame.isna().any(axis=1).sum()
    assert {len(own) for own in donors.values()} == {1}


def test_a_hot_deck_uses_several_donors_if_no_row_has_everything(run):
    ran = run({"a": [1, _, _], "b": [_, 2, _]}, method="hot_deck")
    assert (ran["a"], ran["b"]) == ([1, 1, 1], [2, 2, 2])


def test_a_hot_deck_gives_up_the_last_column_to_match_first(run):
    table = {"state": ["a", "a", "b", "b", "c"], "town": ["p", "q", "r", "r", "s"]}
    ran = run(table | {"v": [1, _, 2, _, _]}, method="hot_deck", by=["state", "town"])
    assert ran["v"][:4] == [1, 1, 2, 2]
    assert {r["row"]: r["reason"] for r in ran.audit()} == {
        1: "fallback: matched on state only",
        3: None,
        4: "fallback: no donor in its group",
    }
