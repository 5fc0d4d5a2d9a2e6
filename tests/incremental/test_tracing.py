"""Holds follow their rows when files are compacted, overwritten or delivered again."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import impute_dask as imp
from impute_dask.io.splits import DatasetLayout
from impute_dask.testing import tables
from tests.support import write

MAINTAINED = {"replaced": "drop", "deleted": "drop"}


def read(path):
    return pq.ParquetFile(path).read()


def compact(house, target, *days):
    files = [path for day in days for path in sorted(house.source.glob(f"day={day}/*"))]
    rows = pa.concat_tables(map(read, files))
    house.remove(*days)
    write(house.source / f"day={target}/compacted.parquet", rows)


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
    opened, open_split = [], DatasetLayout.open
    monkeypatch.setattr(
        DatasetLayout, "open", lambda *arguments: opened.append(1) or open_split(*arguments)
    )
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
