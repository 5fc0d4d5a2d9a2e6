"""What it means when files leave the input, change, or are not what they seem."""

import json
import os
import shutil

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import impute_dask as imp
from impute_dask.testing import tables
from tests.support import command, snapshot, write

MAINTAINED = {"replaced": "drop", "deleted": "drop"}


@pytest.mark.parametrize(
    ("checks", "days", "rows"),
    [
        (MAINTAINED, [2, 4], 350),
        ({"replaced": "drop"}, [1, 2, 4], 550),
        ({"replaced": "keep"}, [1, 2, 4], 750),
    ],
)
def test_an_undeclared_input_stops_until_one_of_three_lines_is_given(house, checks, days, rows):
    house.first_night("median")
    before = snapshot(house.output)
    house.remove(1, 2)
    house.land(2, 150, name="other", first=500)
    for run in (house.night, house.reprocess, lambda: house.night(overwrite=True)):
        with pytest.raises(imp.CheckError, match="Published files have left") as failure:
            run()
        assert f"checks: {json.dumps(checks)}".replace('"', "") in str(failure.value)
    assert snapshot(house.output) == before
    assert "which no check allows" in imp.verify(house.output).problems[-1]

    result = house.night(recipe={"checks": {name: word.upper() for name, word in checks.items()}})
    assert (house.days(), len(house.ids())) == (days, rows)
    assert result.manifest["recipe"]["steps"] == [{"method": "median"}]
    assert not house.night(recipe={"steps": ["median"]}).changed, "the declaration is remembered"
    assert imp.verify(house.output).problems == []


@pytest.mark.parametrize("checks", [{}, MAINTAINED, {"replaced": "drop"}, {"replaced": "keep"}])
@pytest.mark.parametrize("new", ["day=2/other.parquet", "day=02/part.parquet"])
def test_a_rename_is_recognised_by_content(house, checks, new):
    house.first_night(key=["id"], **checks)
    (house.source / new).parent.mkdir(exist_ok=True)
    (house.source / "day=2/part.parquet").rename(house.source / new)
    house.night()
    house.assert_has_the_rows_of_the_input()
    assert not house.night().changed


def test_a_landing_folder_knows_each_delivery_by_its_content(house):
    house.first_night(replaced="keep")
    first = (house.source / "day=1/part.parquet").read_bytes()
    shutil.rmtree(house.source)
    assert not house.night().changed
    house.land(1, first=500)
    house.night()
    (house.source / "day=1/again.parquet").write_bytes(first)
    (house.source / "day=1/copy.parquet").write_bytes(first)
    result = house.night()
    assert [finding["check"] for finding in result.manifest["checks"]] == ["repeated"]
    assert sorted(os.listdir(house.output / "data/day=1")) == ["part.parquet", "part_2.parquet"]
    assert len(set(house.ids())) == len(house.ids()) == 800
    assert not house.night().changed
    assert imp.verify(house.output).problems == []


def test_the_same_content_for_another_day_is_published_only_if_accepted(house):
    house.first_night(replaced="keep")
    (house.source / "day=4").rename(house.source / "day=5")
    assert "accept it" in house.night().manifest["checks"][0]["message"]
    assert house.days() == [1, 2, 4]
    house.night(accept="day=5")
    assert house.days() == [1, 2, 4, 5]


def test_an_emptied_folder_empties_no_output_but_an_emptied_delta_table_does(house, tmp_path):
    house.first_night(**MAINTAINED)
    house.remove(1, 2, 4)
    with pytest.raises(imp.InputError, match="holds no Parquet files"):
        house.night()
    assert house.days() == [1, 2, 4]

    write_deltalake(table := tmp_path / "table", pa.table({"x": [1.0, None, 3.0]}))
    imp.run(table, tmp_path / "mirror", method="mean", incremental=True)
    DeltaTable(table).delete()
    assert imp.run(table, tmp_path / "mirror", incremental=True).counts["rows_out"] == 0
    assert DeltaTable(tmp_path / "mirror/delta").file_uris() == []


def test_another_input_is_refused_and_a_moved_one_goes_on(house, tmp_path):
    house.first_night(**MAINTAINED)
    before = snapshot(house.output)
    for day in (1, 2, 4):
        write(
            tmp_path / f"other/day={day}/part.parquet",
            pq.read_table(house.source).slice(day, 9).drop_columns("day"),
        )
    for other in (house.source / "day=1", f"{house.source}/day=[12]", tmp_path / "other"):
        for options in ({"incremental": True}, {"overwrite": True, "method": "mean"}):
            with pytest.raises(imp.InputError, match="does not have the same files"):
                imp.run(other, house.output, **options)
    assert snapshot(house.output) == before

    house.source = shutil.copytree(house.source, tmp_path / "moved")
    assert house.night().this_run["files"] == 0
    house.source = tmp_path / "other"
    house.night(accept="input")
    house.assert_has_the_rows_of_the_input()


@pytest.mark.parametrize("target", ["day=4", "day=4/part.parquet"])
def test_a_link_to_a_sibling_is_read_once(house, target):
    (house.source / "a-latest").symlink_to(target)
    result = imp.run(house.source, house.output, method="mean")
    assert (house.days(), len(house.ids())) == ([1, 2, 4], 600)
    assert "a-latest" in result.manifest["notes"][0]


@pytest.mark.parametrize("incremental", [False, True])
def test_content_decides_what_has_changed_not_size_and_time(tmp_path, incremental):
    def run(value):
        path = write(tmp_path / "in/a.parquet", {"x": [value, None, 5.0]}, compression="none")
        os.utime(path, (10**9, 10**9))
        return imp.run(tmp_path / "in", tmp_path / "out", method="locf", incremental=incremental)

    run(1.0)
    assert not run(1.0).changed
    assert tables.read(run(3.0).data)["x"].to_pylist() == [3, 3, 5]


@pytest.mark.parametrize("stand_in", ["part.parquet", "new.parquet", "part.csv"])
def test_an_empty_or_foreign_file_replaces_nothing(house, stand_in):
    imp.run(house.source, house.output, recipe={"steps": ["mean"], "checks": MAINTAINED})
    before = house.ids()
    (house.source / "day=2/part.parquet").unlink()
    (house.source / "day=2" / stand_in).write_text("id\n1\n" * stand_in.endswith("csv"))
    with pytest.raises(imp.InputError, match="Empty, or not Parquet"):
        imp.run(house.source, house.output, method="mean")
    assert list(house.failed_night().result.held) == ["day=2"]
    assert house.ids() == before
    house.night(accept="day=2")
    assert (house.days(), house.night().changed) == ([1, 4], False)


def test_a_partition_that_comes_as_csv_is_held_until_it_is_converted(house):
    (house.source / "README.txt").write_text("About")
    house.first_night()
    (house.source / "day=5").mkdir()
    (house.source / "day=5/part.csv").write_text("id\n1\n")
    assert "day=5/part.csv" in str(house.failed_night())
    house.land(5)
    assert house.night().held == {}
    house.assert_has_the_rows_of_the_input()


@pytest.mark.parametrize("damage", ["cut", "gone", "edited", "mistyped"])
def test_a_damaged_manifest_is_restored_from_its_copy_or_else_stops_the_run(house, damage):
    def spoil():
        path = house.output / "manifest.json"
        document = json.loads(path.read_text())
        texts = {
            "cut": path.read_text()[:500],
            "edited": json.dumps(document | {"files": []}),
            "mistyped": json.dumps(document | {"files": [{"path": 1}]}),
        }
        path.unlink() if damage == "gone" else path.write_text(texts[damage])

    house.first_night("median", replaced="keep")
    house.remove(1, 2)
    spoil()
    result = house.night()
    assert [finding["check"] for finding in result.manifest["checks"]] == ["manifest"]
    assert (house.days(), result.manifest["recipe"]["steps"]) == ([1, 2, 4], [{"method": "median"}])

    spoil()
    (house.output / ".impute-dask/manifest.json").unlink()
    with pytest.raises(imp.InputError, match=r"missing or damaged|did not write"):
        house.night(overwrite=True)
    assert house.days() == [1, 2, 4]


def test_a_lost_file_is_written_again_or_else_held_until_it_is_back_or_given_up(house):
    house.first_night(replaced="keep")
    house.remove(1, 2)
    backup = snapshot(house.output)
    for day in (1, 2, 4):
        (house.output / f"data/day={day}/part.parquet").unlink()
    house.land(5, extra=[1] * 200)
    assert list(house.failed_night().result.held) == ["day=1", "day=2"]
    assert not house.failed_night().result.changed

    (house.output / "data/day=1/part.parquet").write_bytes(backup["data/day=1/part.parquet"])
    assert house.night(accept="day=2").held == {}
    assert len(house.ids()) == 600
    assert all(
        "extra" in table.column_names for table in tables.files(house.output / "data").values()
    )
    assert imp.verify(house.output).problems == []


def test_an_only_copy_that_was_tampered_with_is_not_filled_again(house):
    house.first_night(replaced="keep")
    house.remove(1)
    path = house.output / "data/day=1/part.parquet"
    path.write_bytes(path.read_bytes()[:50] + b"?" + path.read_bytes()[51:])
    with pytest.raises(imp.CheckError, match="day=1"):
        house.reprocess(refit=True)


def test_nothing_overwrites_rows_that_only_the_output_holds(house):
    house.first_night(replaced="keep")
    house.reprocess(refit=True)
    house.remove(1)
    ids = house.ids()
    with pytest.raises(imp.InputError, match=r"--incremental and --overwrite.*keeps every one"):
        imp.run(house.source, house.output, method="median")
    with pytest.raises(imp.InputError, match=r"day=1/part\.parquet.*Add --incremental"):
        imp.run(house.source, house.output, method="median", overwrite=True)
    with pytest.raises(imp.InputError, match="only copy"):
        imp.run(house.source, house.output, imputations=2, overwrite=True)
    with pytest.raises(imp.InputError, match="only copy"):
        imp.fit(house.source, house.output, overwrite=True)

    result = house.night(method="median", overwrite=True)
    assert (house.ids(), house.written(result)) == (ids, [1, 2, 4])
    assert set(imp.audit(house.output, column="x")["method"].to_pylist()) == {"median"}
    assert imp.verify(house.output).problems == []


def test_files_whose_source_has_left_get_new_columns_and_wider_types(house, tmp_path):
    original = tables.files(house.source)["day=1/part.parquet"]
    house.first_night(replaced="keep")
    house.remove(1, 2, 4)
    house.land(5, n=np.arange(200) / 4, extra=["e"] * 200)
    house.night(accept="day=5")
    rows = duckdb.sql(
        f"select sum(n), count(extra) from '{house.output}/data/*/*.parquet' where day = 5"
    )
    assert rows.fetchall() == [(199 * 25, 200)]
    assert (
        len({str(table.schema.types) for table in tables.files(house.output / "data").values()})
        == 1
    )
    imp.restore(house.output, tmp_path / "restored")
    assert tables.files(tmp_path / "restored")["day=1/part.parquet"] == original


def test_an_alias_joins_a_renamed_column_without_a_refit(house, tmp_path):
    model = house.first_night("mice").manifest["model"]
    path = house.land(5)
    renamed = pq.ParquetFile(path).read().rename_columns({"x": "X value"})
    pq.write_table(renamed, path)
    assert "'x' is 100% missing" in str(house.failed_night())

    result = house.night(recipe={"columns": {"x": {"aliases": ["X value"]}}})
    assert (result.held, result.manifest["model"], house.written(result)) == ({}, model, [5])
    filled = tables.files(house.output / "data")["day=5/part.parquet"]
    assert (filled.column_names, filled["x"].null_count) == (["id", "x", "n", "c"], 0)
    assert filled["x"].filter(renamed["X value"].is_valid()) == renamed["X value"].drop_null()
    house.reprocess(refit=True)
    assert imp.verify(house.output).problems == []
    imp.restore(house.output, tmp_path / "restored")
    assert tables.files(tmp_path / "restored")["day=5/part.parquet"] == renamed

    house.land(6, **{"X value": [1.0] * 200})
    assert "has both 'x' and its alias" in str(house.failed_night())


def test_a_series_looks_back_into_files_that_have_left(tmp_path):
    for night, values in enumerate(([1.0, 2.0, None], [None, 5.0], [6.0, None])):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        write(tmp_path / "in/export.parquet", {"v": values, "night": [night] * len(values)})
        recipe = {"steps": ["interpolate"], "checks": {"replaced": "keep"}}
        result = imp.run(tmp_path / "in", tmp_path / "out", recipe=recipe, incremental=True)
    assert tables.read(result.data)["v"].to_pylist()[:6] == [1, 2, 3, 4, 5, 6]


def test_a_dry_run_names_what_a_night_would_write_remove_and_hold(house):
    house.first_night(**MAINTAINED)
    before = snapshot(house.output)
    house.remove(1)
    house.land(5)
    house.land(6, n=["many"] * 200)
    done = command("run", house.source, house.output, "--incremental", "--dry-run", "--json")
    plan = json.loads(done.stdout)
    assert (plan["write"], plan["remove"], plan["hold"]) == (["day=5"], ["day=1"], ["day=6"])
    assert snapshot(house.output) == before
    record = house.failed_night().result.this_run
    assert (record["written"], record["removed"], record["held"]) == (
        ["day=5"],
        ["day=1"],
        ["day=6"],
    )


def test_a_side_file_that_changes_with_its_partition_is_no_fault(house):
    (house.source / "day=2/meta.json").write_text("{}")
    house.first_night(**MAINTAINED)
    house.remove(2)
    house.land(2, 150, name="other")
    (house.source / "day=2/meta.json").write_text('{"rows": 150}')
    assert house.night().manifest["checks"] == []


@pytest.mark.parametrize("key", [[], ["id"]])
@pytest.mark.parametrize(
    "target", ["day=4/all.parquet", "day=9/all.parquet", "day=1/run2/all.parquet"]
)
def test_partitions_that_were_compacted_into_another_have_not_expired(house, key, target):
    house.first_night(key=key, replaced="drop")
    rows = pq.read_table(house.source).drop_columns("day")
    house.remove(1, 2, 4)
    path = write(house.source / target, rows)
    path.write_bytes((content := path.read_bytes())[:-9])
    house.failed_night()
    path.write_bytes(content)
    assert house.night().held == {}
    house.assert_has_the_rows_of_the_input()


def test_a_partition_with_most_rows_of_an_expired_one_is_held_and_a_snapshot_is_not(house):
    house.first_night(replaced="drop")
    one, two = (tables.read(house.source / f"day={day}") for day in (1, 2))
    house.remove(1, 2)
    write(house.source / "day=4/more.parquet", one[1:])
    write(
        house.source / "day=5/part.parquet",
        pa.concat_tables([two, tables.read(house.land(5).parent)]),
    )
    assert list(house.failed_night().result.held) == ["day=4"]
    imp.forget(house.output, partition="day=1")
    house.night(accept="day=4")
    assert (house.days(), len(house.ids())) == ([2, 4, 5], 999)


def test_an_upload_is_taken_once_it_has_its_name(house):
    house.first_night(replaced="keep")
    path = house.land(5)
    unfinished = path.rename(path.with_name("part.parquet._COPYING_"))
    assert not house.night().changed
    unfinished.rename(path)
    assert house.written(house.night()) == [5]


def test_a_categorical_that_outgrows_its_index_still_reads_as_one_table(house):
    def levels(count, index):
        return pa.array([f"c{i % count}" for i in range(200)], pa.dictionary(index, pa.string()))

    for day in (1, 2, 4):
        house.land(day, c=levels(5, pa.int8()))
    house.first_night()
    house.land(5, c=levels(200, pa.int16()))
    assert len(pq.read_table(house.night().data)) == 800


def test_folders_that_link_to_each_other_are_each_read_once(house):
    (house.source / "day=1/next").symlink_to("../day=2")
    (house.source / "day=2/back").symlink_to("../day=1")
    house.first_night()
    assert (len(house.ids()), len(set(house.ids()))) == (600, 600)


def test_a_name_that_is_not_utf_8_is_refused_by_name(house):
    house.land(5).rename(house.source / os.fsdecode(b"day=5/M\xfcnchen.parquet"))
    with pytest.raises(imp.InputError, match=r"day=5/M\\xfcnchen\.parquet .* is not UTF-8"):
        house.first_night()
