"""Helpers that many test modules share."""

import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.testing import tables

ROOT = Path(__file__).parent.parent
OUTSIDE_DATA = Path(os.environ.get("IMPUTE_DASK_TEST_DATA", ROOT / "no-test-data"))
"""A folder with real tables in tables/, and files of the parquet-testing project in parquet/."""
COMMAND = [sys.executable, "-m", "impute_dask"]

needs_outside_data = pytest.mark.skipif(
    not OUTSIDE_DATA.is_dir(), reason="IMPUTE_DASK_TEST_DATA names no folder"
)


def real_table(name):
    return OUTSIDE_DATA / "tables" / f"{name}.parquet"


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def command(*arguments, **options):
    """Run the command line in a process of its own."""
    arguments = [*COMMAND, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)


def snapshot(folder):
    """The bytes of every file that a reader can see."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in files
        if ".impute-dask" not in path.parts
    }


class Ran:
    """A finished run: `ran["x"]` is a column of the output as a list."""

    def __init__(self, source, result):
        self.source, self.result, self.output = source, result, Path(result.output)

    @cached_property
    def table(self):
        return tables.read(self.result.data)

    def __getitem__(self, column):
        return self.table[column].to_pylist()

    def audit(self, **filters):
        return imp.audit(self.output, **filters).to_pylist()


class Runner:
    """`run({"x": [1, None]}, {"x": [3]}, method="mean")` writes a file for each table, and runs."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def __call__(self, *files, **options):
        self.count += 1
        source = self.folder / f"in{self.count}"
        if isinstance(files[0], Path):
            source = files[0]
        else:
            for i, columns in enumerate(files):
                write(source / f"part-{i}.parquet", columns)
        return Ran(source, imp.run(source, self.folder / f"out{self.count}", **options))


class Warehouse:
    """An input with a folder for each day, and its nightly output."""

    def __init__(self, folder):
        self.source, self.output = folder / "in", folder / "out"

    def land(self, day, rows=200, name="part", first=None, **replaced):
        """A day's rows are the same each time. A column that is given as None is left out."""
        rng = np.random.default_rng(day)
        x = rng.normal(size=rows)
        columns = {
            "id": np.arange(rows) + (day * 10_000 if first is None else first),
            "x": pa.array(x, mask=rng.random(rows) < 0.1),
            "n": pa.array(np.rint(10 * x).astype(np.int32), mask=rng.random(rows) < 0.1),
            "c": pa.array(rng.choice(["a", "b"], rows)),
        }
        columns = {name: v for name, v in (columns | replaced).items() if v is not None}
        return write(self.source / f"day={day}" / f"{name}.parquet", columns)

    def land_outage(self, day, rows=200, **options):
        return self.land(day, rows, x=pa.nulls(rows, pa.float64()), **options)

    def remove(self, *days):
        for day in days:
            shutil.rmtree(self.source / f"day={day}")

    def night(self, **options):
        return imp.run(self.source, self.output, incremental=True, **options)

    def first_night(self, method="mean", key=(), **checks):
        return self.night(recipe={"key": list(key), "steps": [method], "checks": checks})

    def failed_night(self, **options):
        with pytest.raises(imp.CheckError) as failure:
            self.night(**options)
        return failure.value

    def reprocess(self, *bounds, **options):
        return imp.reprocess(self.source, self.output, *bounds, **options)

    def days(self):
        return sorted(int(path.name[4:]) for path in (self.output / "data").iterdir())

    def ids(self, folder=None):
        files = (folder or self.output / "data").rglob("*.parquet")
        return sorted(i for path in files for i in pq.ParquetFile(path).read()["id"].to_pylist())

    def written(self, result):
        files = result.manifest["files"]
        return [int(f["partition"]["day"]) for f in files if f["run"] == result.manifest["run"]]

    def assert_has_the_rows_of_the_input(self):
        assert self.ids() == self.ids(self.source)
        assert imp.verify(self.output).problems == []

    def assert_equals_the_model_on_everything(self, verifies=True):
        whole = imp.run(
            self.source, self.output.with_name("whole"), model=self.output, overwrite=True
        )
        assert tables.files(self.output / "data") == tables.files(whole.data)
        assert not verifies or imp.verify(self.output).problems == []
