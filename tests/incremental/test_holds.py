"""What holds a partition back, and what releases it."""

import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.incremental.remedies import remedies_for
from impute_dask.testing import tables
from tests.support import command, snapshot, write

MAINTAINED = {"replaced": "drop", "deleted": "drop"}


def read(path):
    return pq.ParquetFile(path).read()


def gaps(house, day, column="x"):
    return sum(read(path)[column].null_count for path in house.output.glob(f"data/day={day}/*"))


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


def test_accepted_outages_do_not_become_the_baseline(house):
    house.first_night()
    house.land_outage(5, rows=2000)
    house.night(accept="day=5")
    house.reprocess(refit=True)
    house.land_outage(6)
    assert list(house.failed_night().result.held) == ["day=6"]


def test_a_structural_gap_at_fit_is_filled_once_its_partition_is_repaired(house):
    house.land_outage(5)
    house.first_night()
    assert gaps(house, 5) == 200
    house.land(5)
    house.night()
    assert gaps(house, 5) == 0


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
def test_the_printed_remedy_works(house, fault):
    house.first_night("mice", replaced="keep")
    if fault == "csv":
        (house.source / "day=5").mkdir()
        (house.source / "day=5/a.csv").write_text("id\n1\n")
    else:
        path = house.land(5, **{"outage": {"x": None}, "wider": {"n": [0.5] * 200}}.get(fault, {}))
    if fault == "folder":
        path.parent.rename(house.source / "day=it's A7")
    ((name, hold),) = house.failed_night().result.held.items()
    remedy = remedies_for(name, hold, str(house.source), str(house.output))[1]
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
    (finding,) = (
        finding for finding in house.failed_night().checks if finding["status"] == "failed"
    )
    assert (finding["check"], finding["column"]) == ("sentinel", column)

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


def test_an_unreadable_delivery_that_leaves_gives_a_warning(house):
    house.first_night(replaced="keep")
    house.land(5).write_bytes(b"PAR1")
    house.failed_night()
    house.remove(5)
    assert "has left the input unpublished" in house.night().manifest["checks"][0]["message"]
