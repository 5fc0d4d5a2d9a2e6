"""One incremental night, after a short and after a long history."""

import shutil
import sys
import tempfile
from pathlib import Path

import impute_dask as imp
from benchmarks import workloads
from benchmarks.stopwatch import timed

HEADER = "Method | After 10 partitions, s: | After 1,000, s:"

ROWS_A_DAY = 10_000
NIGHTS = 3


def night(method: str, history: int, folder: Path) -> float:
    """The best wall time of a few nights, each of which brings one partition."""
    rows = (history + NIGHTS) * ROWS_A_DAY
    workloads.make(workloads.correlated(8, 0.1), rows, folder, 0, ROWS_A_DAY)
    source, output, seconds = folder / "landed", folder / "output", []
    for day, path in enumerate(sorted((folder / "input").iterdir())):
        if day == history:
            imp.run(source, output, method=method, incremental=True)
        (source / f"day={day}").mkdir(parents=True)
        shutil.move(path, source / f"day={day}")
        if day >= history:
            command = [sys.executable, "-m", "impute_dask", "run", source, output, "--incremental"]
            seconds.append(timed(command)[0])
    return min(seconds)


def rows(bench):
    for method in filter(bench.wants, ["mean", "mice", "locf", "interpolate"]):
        cells = [f"`{method}`"]
        for history in (10, 1_000):
            with tempfile.TemporaryDirectory() as folder:
                cells.append(f"{night(method, history, Path(folder)):.2f}")
        yield cells
