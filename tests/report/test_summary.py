"""What the summary and the report say of an incremental run."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.report import pictures, summary
from tests.support import command, write


def land(source, partition, **gaps):
    columns = {
        name: pa.array(np.linspace(0, 1, 100), mask=np.arange(100) * 37 % 100 < gaps.get(name, 5))
        for name in ("steady", "rising", "falling")
    }
    write(source / partition / "0.parquet", columns)


@pytest.fixture
def paths(tmp_path):
    """An output whose last run wrote day=d3 and held back a partition with an odd name."""
    source, output = tmp_path / "in put", tmp_path / "out"
    land(source, "day=d1")
    imp.run(source, output, method="mean", incremental=True)
    land(source, "day=it's $2", steady=100)
    land(source, "day=d3", rising=10)
    with suppress(imp.CheckError):
        imp.run(source, output, incremental=True)
    return source, output


def test_an_incremental_run_gives_its_own_figures_before_the_whole_outputs(paths):
    land(paths[0], "day=d4", rising=12)
    lines = command("run", *paths, "--incremental").stdout.splitlines()
    assert lines[:2] == [
        "Filled 22 of 22 missing cells in 100 rows.",
        "Wrote 1 partition: 'day=d4'.",
    ]
    assert ["rising", "12", "12", "12.0%", "9.0%"] in [line.split() for line in lines]
    assert "Whole output: Filled 57 of 57 missing cells in 300 rows." in lines

    page = (paths[1] / "report.html").read_text()
    order = ["rows in this run", "day=d4", "Still held back", "over the runs", "The whole output"]
    assert sorted(order, key=page.index) == order


def test_an_idle_run_shows_the_open_hold_whose_remedy_works_as_printed(paths):
    land(paths[0], "day=d4")
    imp.run(*paths, incremental=True)
    printed = command("run", *paths, "--incremental").stdout
    assert printed.startswith(summary.IDLE)
    assert "Wrote" not in printed
    assert 'Still held back: "day=it\'s $2"' in printed

    (remedy,) = [line for line in printed.splitlines() if line.strip().startswith("impute-dask ")]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-c", remedy], check=True, env=os.environ | {"PATH": path})
    idle = imp.run(*paths, incremental=True)
    assert (idle.held, idle.this_run, idle.document()["this_run"]) == ({}, None, None)
    assert summary.IDLE in idle._repr_html_()


def test_many_partitions_are_named_by_the_first_and_the_last():
    names = [f"day={day}" for day in range(1, 1001)]
    assert (
        summary.format_partitions(names, 3)
        == "1,000 partitions: 'day=1', 'day=2', ..., 'day=1000'."
    )


def test_the_largest_changes_come_first_and_reprocessing_does_not_count():
    def record(command="incremental", rows=100, **gaps):
        columns = {name: {"missing": missing} for name, missing in gaps.items()}
        return {"command": command, "rows": rows, "columns": columns}

    records = [
        record(steady=50, rising=1, falling=20),
        record(steady=50, rising=3, falling=20),
        record("reprocess", steady=99),
        record(rows=0),
        record(steady=51, rising=32),
    ]
    assert pictures.trends(records[:1]) == []
    assert [(row[0], row[-1]) for row in pictures.trend_grid(pictures.trends(records)).rows] == [
        ("rising", "+30.0 points"),
        ("falling", "-20.0 points"),
        ("steady", "+1.0 points"),
    ]
