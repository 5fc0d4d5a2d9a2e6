import json
from contextlib import suppress

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.incremental import history
from impute_dask.io.location import locate
from impute_dask.io.manifest import read_manifest
from tests.support import command, write


def record(run):
    return {"run": run, "finished": "2026-03-01T02:30:00+00:00", "command": "run", "model": "m"}


def entry(rows, *tally):
    return {"source": {"rows": rows}, "tally": tally}


def test_the_files_of_all_runs_read_as_one_table(tmp_path):
    entries = {
        "day=1/a": entry(10, ("x", "filled", "mean", None, 2), (None, "dropped_row", "d", None, 1)),
        "day=1/b": entry(5, ("x", "unfilled", "mean", "why", 1)),
        "day=2/a": entry(7, ("y", "left_alone", None, None, 4)),
    }
    (tmp_path / history.FOLDER).mkdir()
    for run, written in (("held-only", {}), ("second", entries)):
        (tmp_path / history.path(run)).write_bytes(history.encode(record(run), written, ["x", "y"]))
    query = f"""select run, partition, "column", rows, missing, filled
        from '{tmp_path}/runs/*.parquet'"""
    assert duckdb.sql(query).fetchall() == [
        ("second", "day=1", "x", 15, 3, 2),
        ("second", "day=1", "y", 15, 0, 0),
        ("second", "day=2", "x", 7, 0, 0),
        ("second", "day=2", "y", 7, 4, 0),
    ]
    assert pq.read_table(tmp_path / "runs").schema == history.SCHEMA


@pytest.fixture
def nights(tmp_path):
    """An output of five nights, of which the third only held a partition back."""
    source, output = tmp_path / "in", tmp_path / "out"
    for day in range(1, 6):
        values = [None] * 20 if day == 3 else [None] * day + [1.5, 2.5] * 10
        write(source / f"day={day}" / "0.parquet", {"x": pa.array(values, pa.float64())})
        with suppress(imp.CheckError):
            imp.run(source, output, method="mean", incremental=True)
    return output


def test_each_run_is_listed_in_order_with_what_it_did(nights):
    records = history.history(nights)
    assert [(r["written"], r["filled"], r["fitted"]) for r in records] == [
        (["day=1"], 1, True),
        (["day=2"], 2, False),
        ([], 0, False),
        (["day=4"], 4, False),
        (["day=5"], 5, False),
    ]
    assert records[2]["held"] == ["day=3"]
    assert json.loads(command("history", nights, "--json").stdout) == {"runs": records}
    assert "held day=3" in command("history", nights).stdout.splitlines()[4]


def test_the_recent_runs_are_read_without_the_older(nights, caplog):
    every = history.history(nights)
    (nights / history.path(every[0]["run"])).write_bytes(b"damaged")
    (nights / history.path(every[1]["run"])).unlink()
    assert history.records(locate(nights), read_manifest(locate(nights)), 3) == every[2:]
    assert "cannot be read" not in caplog.text
    assert history.history(nights) == every[2:]
    assert caplog.text.count("cannot be read") == 2


def test_an_output_without_a_history_has_its_last_run(nights):
    manifest = read_manifest(locate(nights))
    manifest["other_files"] = {}
    assert history.records(locate(nights), manifest) == [manifest["last_run"]]
