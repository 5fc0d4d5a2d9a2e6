import json
import shlex
import shutil
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import impute_dask as imp
from impute_dask.incremental.remedies import way_out
from impute_dask.io.splits import Layout
from impute_dask.testing import tables
from tests.support import command, snapshot, write

MAINTAINED = {"replaced": "drop", "deleted": "drop"}


def read(path):
    return pq.ParquetFile(path).read()


def gaps(house, day, column="x"):
    return sum(read(path)[column].null_count for path in house.output.glob(f"data/day={day}/*"))


def compact(house, target, *days):
    files = [path for day in days for path in sorted(house.source.glob(f"day={day}/*"))]
    rows = pa.concat_tables(map(read, files))
    house.remove(*days)
    write(house.source / f"day={target}/compacted.parquet", rows)


def test_no_refit_releases_a_hold_or_learns_from_it(house):
    house.first_night()
    house.land_outage(2, n=pa.array([99_000] * 200, pa.int32()))
    good = snapshot(house.output / "data/day=2")
    house.failed_night()
    assert snapshot(house.output / "data/day=2") == good
    for result in (house.reprocess(refit=True), house.night(method="median", overwrite=True)):
        assert list(result.held) == ["day=2"]
        assert max(tables.read(result.data)["n"].to_pylist()) < 100
    with pytest.raises(imp.InputError, match="would end the holds"):
        imp.run(house.source, house.output, method="mean", overwrite=True)


def test_a_refit_holds_an_outage_that_no_night_has_seen(house):
    house.first_night()
    house.land_outage(5)
    with pytest.raises(imp.CheckError, match="day=5: 'x' is 100% missing"):
        house.reprocess(refit=True)
    assert house.days() == [1, 2, 4]


def test_an_accepted_outage_stays_filled_through_refits_and_compaction(house):
    house.first_night(**MAINTAINED)
    house.land_outage(5)
    house.failed_night()
    house.night(accept="day=5")
    house.reprocess(refit=True)
    assert gaps(house, 5) == 0
    house.remove(5)
    write(house.source / "day=6/moved.parquet", read(house.land_outage(5))[::-1])
    house.remove(5)
    assert (house.night().held, gaps(house, 6)) == ({}, 0)
    house.land_outage(6, name="late")
    assert list(house.failed_night().result.held) == ["day=6"]


def test_accepted_outages_do_not_become_the_usual(house):
    house.first_night()
    house.land_outage(5, rows=2000)
    house.night(accept="day=5")
    house.reprocess(refit=True)
    house.land_outage(6)
    assert list(house.failed_night().result.held) == ["day=6"]


def test_a_partition_that_was_blank_at_fit_is_filled_once_it_is_repaired(house):
    house.land_outage(5)
    house.first_night()
    assert gaps(house, 5) == 200
    house.land(5)
    house.night()
    assert gaps(house, 5) == 0


@pytest.mark.parametrize("key", [[], ["id"]])
def test_a_hold_follows_its_rows_into_a_compacted_file_until_they_are_repaired(house, key):
    house.first_night(key=key, **MAINTAINED)
    ids = house.ids()
    house.land_outage(5, rows=30)
    since = house.failed_night().result.manifest["run"]
    compact(house, 1, 1, 2, 5)
    held = house.failed_night().result.held
    assert held["day=1"]["run"] == since
    assert {name: hold["release"] for name, hold in held.items()} == {
        "day=1": "accept",
        "day=2": "wait",
    }
    assert house.ids() == ids

    for day, rows in ((1, 200), (2, 200), (5, 30)):
        shutil.rmtree(house.source / f"day={day}", ignore_errors=True)
        house.land(day, rows)
    compact(house, 1, 1, 2, 5)
    assert house.night().held == {}
    house.assert_has_the_rows_of_the_input()


def test_an_outage_is_found_although_it_was_compacted_before_the_night(house):
    house.land(1, 2000)
    house.first_night(**MAINTAINED)
    house.land_outage(5, rows=400)
    compact(house, 1, 1, 5)
    assert "100% missing in its 400 new rows" in str(house.failed_night())
    house.land(6, 400)
    compact(house, 2, 2, 6)
    house.land_outage(7, rows=400)
    compact(house, 2, 2, 7)
    house.land(4, 3000)
    assert ("missing_rate", "day=2") in [
        (f["check"], f["partition"]) for f in house.night().manifest["checks"]
    ]


def test_old_partitions_that_never_had_a_column_keep_their_gaps_and_are_no_outage(house):
    house.first_night(**MAINTAINED)
    for day in (5, 6):
        house.land(day, speed=[None, *np.linspace(0, 1, 199)])
    house.night()
    house.reprocess("5", refit=True, fit_from="5")
    house.land(1, 199, speed=pa.nulls(199, pa.float64()))
    assert house.night().held == {}
    house.land(1, 198, speed=pa.nulls(198, pa.float64()))
    house.reprocess(refit=True, fit_from="5")
    assert [gaps(house, day, "speed") for day in (2, 4, 5)] == [200, 200, 0]


@pytest.mark.parametrize("key", [[], ["id"]])
def test_a_change_waits_only_if_its_rows_have_moved(house, key):
    house.first_night(key=key, **MAINTAINED)
    one, four = read(house.source / "day=1/part.parquet"), read(house.source / "day=4/part.parquet")
    outage = pa.concat_tables([read(house.land_outage(5)), one[:5]])
    write(house.source / "day=5/part.parquet", outage)
    write(house.source / "day=1/part.parquet", one[5:])
    write(house.source / "day=4/part.parquet", four[1:])
    house.remove(2)
    result = house.failed_night().result
    assert (result.held["day=1"]["waits_for"], len(result.held)) == ("day=5", 2)
    assert house.ids() == [*range(10_000, 10_200), *range(40_001, 40_200)]
    assert house.night(accept="day=5").held == {}
    house.assert_has_the_rows_of_the_input()


def test_a_delete_in_a_flat_delta_table_goes_past_a_hold_and_optimize_does_not_end_it(house):
    table, rows = house.source.with_name("table"), tables.read(house.source / "day=1")
    write_deltalake(table, rows)
    outage = read(house.land_outage(5, rows=30))
    house.source = table
    house.first_night()
    write_deltalake(table, outage, mode="append")
    house.failed_night()
    DeltaTable(table).delete("id = 10005")
    house.night()
    expected = [i for i in range(10_000, 10_200) if i != 10_005]
    assert house.ids() == expected
    DeltaTable(table).optimize.compact()
    house.failed_night()
    assert house.ids() == expected


def test_a_held_partition_changes_neither_the_schema_nor_the_first_model(house):
    house.land(5, x=pa.array([None, 1e6] * 100), extra=[1] * 200)
    with pytest.raises(imp.CheckError, match="day=5"):
        house.first_night(max_filled=0.3)
    house.land_outage(6, other=[1] * 200)
    house.land(7)
    assert house.written(house.failed_night().result) == [7]
    filled = tables.files(house.output / "data")
    assert {tuple(table.column_names) for table in filled.values()} == {("id", "x", "n", "c")}
    assert max(tables.read(house.output / "data")["x"].to_pylist()) < 10


@pytest.mark.parametrize("fault", ["outage", "wider", "folder", "csv"])
def test_the_printed_way_out_works(house, fault):
    house.first_night("mice", replaced="keep")
    if fault == "csv":
        (house.source / "day=5").mkdir()
        (house.source / "day=5/a.csv").write_text("id\n1\n")
    else:
        path = house.land(5, **{"outage": {"x": None}, "wider": {"n": [0.5] * 200}}.get(fault, {}))
    if fault == "folder":
        path.parent.rename(house.source / "day=it's A7")
    ((name, hold),) = house.failed_night().result.held.items()
    remedy = way_out(name, hold, str(house.source), str(house.output))[1]
    assert command(*shlex.split(remedy.command.line())[1:]).returncode == 0
    assert house.night().held == {}
    house.assert_has_the_rows_of_the_input()


def test_a_held_delivery_outlasts_the_landing_folder(house):
    house.first_night(replaced="keep")
    for day in (5, 6, 7):
        house.land_outage(day)
    house.failed_night()
    shutil.rmtree(house.source)
    house.reprocess(refit=True)
    house.land(6, name="repaired")
    house.land(7, name="late", first=500)
    assert list(house.night().held) == ["day=5", "day=7"]
    house.night(accept="day=5")
    imp.forget(house.output, partition="held/day=7")
    assert house.night().held == {}
    assert (len(house.ids()), len(set(house.ids())), house.days()) == (
        1200,
        1200,
        [1, 2, 4, 5, 6, 7],
    )
    assert not (house.output / "held").exists()
    assert imp.verify(house.output).problems == []


def test_a_table_whose_columns_all_changed_type_can_be_accepted(house):
    house.first_night(**MAINTAINED)
    for day in (1, 2, 4):
        house.land(day, n=["low", "high", None, "low"] * 50)
    house.failed_night()
    assert house.night(accept="day=1").held == {}
    assert set(tables.read(house.output / "data")["n"].to_pylist()) == {"low", "high"}


def test_a_small_partition_warns_or_is_held_until_the_rest_comes(house):
    house.first_night()
    house.land(5, rows=20)
    assert "20 rows, against a usual 200" in house.night().manifest["checks"][0]["message"]
    house.land(1, rows=20)
    house.land(6, rows=9)
    held = house.failed_night(recipe={"checks": {"volume": "fail"}}).result.held
    assert sorted(held) == ["day=1", "day=6"]
    house.land(6, name="rest", first=500)
    assert list(house.night().held) == ["day=1"]


def test_quiet_weekends_are_no_fault(house):
    for day in range(1, 15):
        house.land(day, rows=50 if day % 7 > 4 else 1000)
    house.first_night(volume="fail")
    house.land(19, rows=45)
    assert house.night().manifest["checks"] == []


def test_a_feed_that_only_trickles_is_an_outage(house):
    house.first_night()
    house.land(5, x=[0.5] * 10 + [None] * 190)
    assert "'x' is 95% missing" in str(house.failed_night())


@pytest.mark.parametrize(
    ("column", "sentinel"), [("x", -999.0), ("x", 0.0), ("n", 9999), ("c", "")]
)
def test_gaps_that_turn_into_a_sentinel_are_held_until_it_is_declared(house, column, sentinel):
    house.land(1, c=pa.array(["a", "b", "a", "b", None] * 40))
    house.first_night()
    rows = read(path := house.land(5, 400, c=pa.array(["a", "b", "a", "b", None] * 80)))
    at = rows.column_names.index(column)
    write(path, rows.set_column(at, column, rows[column].fill_null(sentinel)))
    (found,) = (found for found in house.failed_night().checks if found["status"] == "failed")
    assert (found["check"], found["column"]) == ("sentinel", column)

    recipe = {"steps": ["mean"], "missing_values": {column: [sentinel]}}
    assert house.reprocess(refit=True, recipe=recipe).held == {}
    assert sentinel not in read(house.output / "data/day=5/part.parquet")[column].to_pylist()


def test_a_column_that_has_merely_become_complete_is_no_fault(house):
    rng = np.random.default_rng(0)

    def spend(rows):
        return np.where(rng.random(rows) < 0.08, 0, rng.lognormal(size=rows))

    house.land(1, 3000, x=pa.array(spend(3000), mask=rng.random(3000) < 0.05))
    house.remove(2, 4)
    house.first_night()
    house.land(5, 3000, x=spend(3000))
    assert house.night().held == {}


@pytest.mark.parametrize("refit", [False, True])
def test_reprocessing_fills_the_old_version_of_a_partition_that_it_holds(house, refit):
    house.first_night()
    house.land_outage(2)
    with pytest.raises(imp.CheckError, match="day=2"):
        house.reprocess(refit=refit)
    assert len(imp.audit(house.output, file="day=2/part.parquet", column="x")) < 40
    assert imp.verify(house.output).problems == []


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [2**53 + 1] * 200},
        {"at": pa.array([1] * 200, pa.time32("s"))},
        {"x_missing": [1] * 200},
    ],
    ids=["inexact as a float", "not for Delta", "an indicator's name"],
)
def test_whatever_else_cannot_be_written_holds_only_its_partition(house, columns):
    house.night(method="mean", indicator=True, delta=True)
    house.land(5, **columns)
    house.land(6)
    assert list(house.failed_night().result.held) == ["day=5"]
    assert house.days() == [1, 2, 4, 6]


def test_every_imputation_takes_the_night_on_which_one_partition_is_held(house):
    house.night(imputations=2)
    house.land_outage(5)
    house.land(6)
    house.failed_night(imputations=2)
    assert len(list(house.output.glob("imputation-*/data/day=6"))) == 2


def test_the_holds_of_one_overwrite_are_traced_in_a_few_passes_and_accepted_as_one(
    house, monkeypatch
):
    def overwrite(version, outage):
        shutil.rmtree(house.source)
        for part in range(20):
            x = pa.array(np.arange(50.0), mask=np.arange(50) % 10 < (10 if outage else 1))
            ids = np.arange(50) * 20 + part if version % 2 else np.arange(50) + part * 50
            write(house.source / f"{version}-{part}.parquet", {"id": ids, "x": x})

    overwrite(0, outage=False)
    house.first_night(key=["id"], **MAINTAINED)
    overwrite(1, outage=True)
    house.failed_night()
    overwrite(2, outage=True)
    opened, open_split = [], Layout.open
    monkeypatch.setattr(Layout, "open", lambda *own: opened.append(1) or open_split(*own))
    held = house.failed_night().result.held
    assert (len(held), {len(hold["samples"]) for hold in held.values()}) == (20, {1})
    assert len(opened) <= 4 * 20
    assert house.night(accept="2-0.parquet").held == {}
    house.assert_has_the_rows_of_the_input()


def test_a_held_copy_gives_way_only_to_a_delivery_with_all_its_rows(tmp_path):
    def night(name, sales, rows=300):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        columns = {"shelf": np.arange(300) // 20, "slot": np.arange(300) % 20, "sales": sales}
        write(tmp_path / f"in/{name}.parquet", pa.table(columns)[:rows])
        recipe = {"steps": ["mean"], "checks": {"replaced": "keep"}}
        with suppress(imp.CheckError):
            imp.run(tmp_path / "in", tmp_path / "out", recipe=recipe, incremental=True)
        return list(json.loads((tmp_path / "out/manifest.json").read_text())["held"])

    sales = np.random.default_rng(0).normal(size=(4, 300))
    night("monday", sales[0])
    assert night("tuesday", pa.nulls(300, pa.float64())) == ["tuesday.parquet"]
    assert night("wednesday", sales[1]) == ["tuesday.parquet"]
    assert night("tuesday", sales[2], rows=200) == ["tuesday.parquet"]
    assert night("tuesday", sales[3]) == []


@pytest.mark.parametrize("fault", ["text", "overlap", "tripled"])
def test_a_delivery_that_is_repaired_in_place_ends_its_hold(house, fault):
    house.first_night(key=["id"], replaced="keep")
    good, earlier = read(path := house.land(5, 50)), read(house.source / "day=1/part.parquet")
    bad = {
        "text": good.set_column(0, "id", good["id"].cast(pa.string())),
        "overlap": pa.concat_tables([earlier, good]),
        "tripled": pa.concat_tables([good] * 3),
    }
    write(path, bad[fault])
    house.failed_night()
    write(path, good)
    assert house.night().held == {}
    house.assert_has_the_rows_of_the_input()


def test_an_unreadable_delivery_does_not_leave_without_a_word(house):
    house.first_night(replaced="keep")
    house.land(5).write_bytes(b"PAR1")
    house.failed_night()
    house.remove(5)
    assert "has left the input unpublished" in house.night().manifest["checks"][0]["message"]


def test_published_rows_that_are_sorted_anew_are_no_outage(house):
    rows = read(house.land(1, 4000))
    shutil.rmtree(house.source)
    write(house.source / "all.parquet", rows)
    house.first_night(**MAINTAINED)
    shutil.rmtree(house.source)
    for part in range(20):
        write(house.source / f"{part}.parquet", rows.sort_by("x").slice(part * 200, 200))
    assert house.night().held == {}
    house.assert_has_the_rows_of_the_input()


def test_rows_that_cannot_be_traced_wait_for_every_file_that_may_have_them(house):
    def put(name, *parts, loaded):
        rows = pa.concat_tables(parts)
        write(house.source / f"{name}.parquet", rows.append_column("loaded", [loaded]))

    one, two, outage = read(house.land(1)), read(house.land(2)), read(house.land_outage(5))
    shutil.rmtree(house.source)
    put("a", one, loaded=[1] * 200)
    put("b", two, loaded=[1] * 200)
    house.first_night(**MAINTAINED)
    ids = house.ids()
    shutil.rmtree(house.source)
    put("ab", one, two, loaded=[1] * 200 + [2] * 200)
    put("c", outage, loaded=[2] * 200)
    house.failed_night()
    assert house.ids() == ids


@pytest.mark.parametrize("key", [[], ["id"]])
def test_rows_that_may_be_in_an_unreadable_file_stay_and_an_update_goes_ahead(house, key):
    house.first_night(key=key, **MAINTAINED)
    one, two = (read(house.source / f"day={day}/part.parquet") for day in (1, 2))
    write(house.source / "day=1/part.parquet", pa.concat_tables([one[5:], read(house.land(6))]))
    house.remove(6)
    write(house.source / "day=2/part.parquet", two.set_column(3, "c", [["a"] * 200]))
    house.land(5).write_bytes(b"PAR1")
    result = house.failed_night().result
    assert (list(result.held), house.written(result)) == (["day=1", "day=5"], [2])
