import gc
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.errors import InputError
from impute_dask.io import artifacts
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.series import passes
from impute_dask.series.segments import Segment
from impute_dask.testing import tables

_ = None
START = datetime(2026, 1, 1)


def hours(*offsets):
    return [_ if h is None else START + timedelta(hours=h) for h in offsets]


def sensors(rows=1500, groups=4, seed=0):
    """Irregular readings in time order, with single gaps and long stretches of them."""
    rng = np.random.default_rng(seed)

    def holes():
        return (rng.random(rows) < 0.25) | np.repeat(rng.random(rows // 30) < 0.2, 30)

    times = np.datetime64(START, "ns") + np.cumsum(rng.integers(1, 600, rows)) * 10**9
    return pa.table(
        {
            "n": np.arange(rows),
            "at": times,
            "g": pa.array(
                rng.integers(0, groups, rows), mask=rng.random(rows) < 0.02 * (groups > 1)
            ),
            "v": pa.array(rng.normal(size=rows).cumsum(), mask=holes()),
            "w": pa.array(rng.normal(size=rows), mask=holes()),
        }
    )


def without_long_gaps(filled, series, longest):
    stretch = series.isna().groupby(series.notna().cumsum()).transform("sum")
    return filled.where(series.notna() | (stretch <= longest))


def rolled(statistic, window, center):
    return lambda s: s.fillna(s.rolling(window, 1, center).agg(statistic))


IN_PANDAS = [
    ("locf", {}, lambda s: s.ffill()),
    ("locf", {"limit": 2}, lambda s: s.ffill(limit=2)),
    ("nocb", {"max_gap": 3}, lambda s: without_long_gaps(s.bfill(), s, 3)),
    ("interpolate", {}, lambda s: s.interpolate("time", limit_area="inside")),
    ("moving_window", {"window": 8}, rolled("mean", 8, True)),
    (
        "moving_window",
        {"window": 6, "statistic": "median", "center": False, "max_gap": 4},
        lambda s: without_long_gaps(rolled("median", 6, False)(s), s, 4),
    ),
]


def assert_as_in_pandas(table, filled, answer):
    assert filled["n"].equals(table["n"])
    frame = table.to_pandas().sort_values("at", kind="stable").set_index("at")
    for column in "vw":
        expected = frame.groupby("g", dropna=False)[column].transform(answer)
        found = filled.to_pandas().set_index("n")[column][frame["n"]]
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.fixture
def shuffles(monkeypatch):
    """Small data is cut into many partitions and parcels. Gives a list of the shuffles made."""
    monkeypatch.setattr(passes, "PARTITION_CELLS", 600)
    monkeypatch.setattr("impute_dask.series.blocks.BLOCK_GAPS", 400)
    made, shuffle = [], DatasetView.shuffle
    monkeypatch.setattr(DatasetView, "shuffle", lambda *given: made.append(1) or shuffle(*given))
    return made


@pytest.mark.parametrize("layout", ["in order", "files reversed", "shuffled", "one shuffled"])
@pytest.mark.parametrize(("method", "options", "answer"), IN_PANDAS)
def test_agrees_with_pandas(method, options, answer, layout, run, tiny_splits, shuffles):
    table = sensors(groups=1 if layout == "one shuffled" else 4)
    if "shuffled" in layout:
        table = table.take(np.random.default_rng(1).permutation(len(table)))
    parts = [table[:700], table[700:703], table[:0], table[703:720], table[720:]]
    parts = parts[::-1] if layout == "files reversed" else parts
    ran = run(*parts, method=method, by="g", order_by="at", **options)
    assert_as_in_pandas(pa.concat_tables(parts), ran.table, answer)
    assert bool(shuffles) == ("shuffled" in layout)


def test_more_series_than_the_driver_should_hold_are_shuffled(run, monkeypatch, shuffles):
    monkeypatch.setattr(passes, "MAX_POINTS", 100)
    table = sensors(groups=300)
    ran = run(table[:500], table[500:], method="locf", by="g")
    assert_as_in_pandas(table, ran.table, lambda s: s.ffill())
    assert shuffles


def test_one_unordered_series_is_sorted_in_bounded_parts(run, monkeypatch, shuffles):
    sizes, partition = [], passes.SortedRange
    monkeypatch.setattr(passes, "SortedRange", lambda *a: sizes.append(len(a[0])) or partition(*a))
    # With only two distinct times, ties must be cut too, and they keep their stored order.
    table = sensors().set_column(1, "at", pa.array(np.arange(1500) % 2))
    ran = run(table[:700], table[700:], method="locf", order_by="at")
    assert sum(sizes) == 1500
    assert max(sizes) < 250
    expected = table.to_pandas().sort_values("at", kind="stable")["v"].ffill().sort_index()
    np.testing.assert_array_equal(ran.table["v"].to_numpy(), expected)


def test_shuffled_rows_do_not_pile_up_in_a_workers_cache(run, monkeypatch, tiny_splits, shuffles):
    monkeypatch.setattr("impute_dask.series.blocks._CACHED_BLOCK_BYTES", 20_000)
    held, unpack = [], passes._read_blocks

    def watched(*given):
        held.append(sum(size for _, size in artifacts._loaded.values()))
        return unpack(*given)

    monkeypatch.setattr(passes, "_read_blocks", watched)
    artifacts.clear_artifact_cache()
    table = sensors(6000).take(np.random.default_rng(1).permutation(6000))
    run(table, method="locf", order_by="at", workers=1)
    assert 0 < max(held) <= 20_000


def test_the_shuffle_runs_on_a_cluster_and_leaves_nothing_behind(run, scheduler):
    table = sensors().take(np.random.default_rng(1).permutation(1500))
    options = {"by": "g", "order_by": "at", "scheduler": scheduler}
    ran = run(table[:700], table[700:], method="interpolate", **options)
    assert_as_in_pandas(table, ran.table, IN_PANDAS[3][2])
    assert not list(ran.output.rglob("parts/*"))
    assert imp.verify(ran.output).ok


@pytest.mark.parametrize("method", ["locf", "nocb", "interpolate", "moving_window"])
def test_a_mixed_table_is_filled_alike_in_any_stored_order(method, run, shuffles):
    table = tables.mixed_table(300)
    mixed = table.take(np.random.default_rng(0).permutation(300))
    options = {"method": method, "by": "region", "order_by": "id"}
    shuffled = run(mixed[:100], mixed[100:], **options)
    tables.assert_close(shuffled.table.sort_by("id"), run(table, **options).table)
    tables.assert_audit_is_the_difference(shuffled.source, shuffled.output)


def test_a_value_crosses_files_and_names_its_donor(run):
    files = [{"v": pa.array(v, pa.int64())} for v in ([1], [_, _], [_, 4])]
    ran = run(*files, method="locf")
    assert ran["v"] == [1, 1, 1, 1, 4]
    assert [r["donors"] for r in ran.audit()] == [[{"file": "part-0.parquet", "row": 0}]] * 3
    assert run(*files, method="nocb")["v"] == [1, 4, 4, 4, 4]


def test_each_gap_that_is_left_says_why(run):
    table = {"at": hours(0, 1, 2, 3, 4, 5, _, 6, 7), "v": [_, 1.0, _, _, 4.0, _, _, 6.0, _]}
    ran = run(table, method="interpolate", order_by="at", max_gap=1)
    assert ran["v"] == [_, 1, _, _, 4, 5, _, 6, _]
    assert {r["row"]: r["reason"] for r in ran.audit(action="unfilled")} == {
        0: "no earlier value",
        2: "the gap is longer than `max_gap`",
        3: "the gap is longer than `max_gap`",
        6: "its `order_by` value is missing",
        8: "no later value",
    }


def test_spans_of_time(run):
    files = (
        {"at": hours(0, 1, 2, 3), "v": [1.0, _, 2.0, _]},
        {"at": hours(5, 6, 7, 8), "v": [_, 3.0, _, _]},
    )
    options = {"method": "locf", "order_by": "at"}
    assert run(*files, max_gap="2h", **options)["v"] == [1, 1, 2, _, _, 3, 3, 3]
    assert run(*files, max_gap="119min", **options)["v"] == [1, _, 2, _, _, 3, _, _]
    assert run(*files, limit="2h", **options)["v"] == [1, 1, 2, 2, _, 3, 3, 3]
    with pytest.raises(InputError, match="one column of dates or times"):
        run(*files, method="locf", max_gap="2h")
    with pytest.raises(InputError, match="like 90min"):
        run(*files, method="locf", max_gap="soon")


def test_several_columns_order_by_rank(run):
    table = {"month": ["b", "a", "b", "a"], "day": [9, 30, 1, 2], "v": [6.0, _, _, 0.0]}
    assert run(table, method="interpolate", order_by=["month", "day"])["v"] == [6, 2, 4, 0]


def test_fills_are_exact_in_their_type(run):
    table = {
        "even": [1, _, 2],
        "big": [2**63 - 5, _, 2**63 - 1],
        "wide": [-(2**63), _, 2**63 - 2],
        "price": [Decimal("1.00"), _, Decimal("1.05")],
        "huge": [1e308, _, 1.7e308],
        "kind": ["b", _, "a"],
    }
    for method, kind in (("interpolate", "b"), ("moving_window", "a")):
        row = run(table, method=method).table.to_pylist()[1]
        assert abs(row.pop("wide") + 1) <= 1
        assert list(row.values()) == [2, 2**63 - 3, Decimal("1.02"), 1.35e308, kind]


def test_a_window_gives_a_category_its_mode(run):
    ran = run({"c": ["z", "b", "z", _, "a", "b", "b", _]}, method="moving_window", window=7)
    assert ran["c"][3] == "b"
    assert run({"c": ["z", "z", _, "a"]}, method="moving_window")["c"][2] == "z"


def test_infinity_is_not_carried(run):
    assert run({"v": [1.0, np.inf, _]}, method="locf")["v"] == [1, np.inf, 1]


def test_a_saved_model_follows_new_data_beyond_the_fitted_range(run):
    first = run({"v": [1.0, _, 3.0]}, method="interpolate")
    assert run({"v": [10.0, _, 30.0]}, model=first.result.model)["v"] == [10, 20, 30]


def test_a_series_skips_the_rows_that_an_earlier_step_dropped(run):
    steps = [{"method": "drop_rows", "columns": "k"}, {"method": "locf", "order_by": "t"}]
    files = (
        {"t": [3, 1], "k": [1, 1], "v": [_, 1.0]},
        {"t": [2], "k": pa.array([_], pa.int64()), "v": [2.0]},
        {"t": [2, 4], "k": [_, 1], "v": [5.0, _]},
    )
    assert run(*files, recipe={"steps": steps})["v"] == [1, 1, 1]


def test_no_batch_waits_for_the_garbage_collector(run):
    gc.collect()
    gc.disable()
    try:
        run(sensors(), method="interpolate", by="g", order_by="at", max_gap=3)
        assert not any(type(found) is Segment for found in gc.get_objects())
    finally:
        gc.enable()
