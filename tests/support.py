"""Helpers that many test modules share."""

import os
import subprocess
import sys
from functools import cached_property
from pathlib import Path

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
