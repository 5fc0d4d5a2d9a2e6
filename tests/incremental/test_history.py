import duckdb
import pyarrow.parquet as pq

from impute_dask.incremental import history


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
