"""One incremental night, after a short and after a long history."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import impute_dask as imp
from benchmarks import workloads
from benchmarks.stopwatch import timed

HEADER = "Job | After 10 partitions, s: | After 1,000, s:"

ROWS_PER_DAY = 10_000
NIGHTS = 3
KEYED = {"key": ["id"], "steps": ["mean"]}
JOBS = {f"`{name}`": {"steps": [name]} for name in ("mean", "mice", "locf", "interpolate")} | {
    "`mean` with a key": KEYED,
    "the same, from a landing folder": KEYED | {"checks": {"replaced": "keep"}},
    "the same, with yesterday compacted": KEYED | {"checks": {"replaced": "drop"}},
    "the same, with `--delta`": KEYED,
}


def night(job: str, history: int, folder: Path) -> float:
    """The median wall time of a few nights, each of which brings one partition."""
    rows = (history + NIGHTS) * ROWS_PER_DAY
    workloads.make(workloads.correlated(8, 0.1), rows, folder, 0, ROWS_PER_DAY)
    source, output, seconds = folder / "landed", folder / "output", []
    for day, path in enumerate(sorted((folder / "input").iterdir())):
        if day == history:
            imp.run(source, output, recipe=JOBS[job], incremental=True, delta="delta" in job)
        if day >= history and "landing" in job:
            shutil.rmtree(source)
        if day >= history and "compacted" in job:
            old = source / f"day={day - 1}/part.parquet"
            pq.write_table(pq.ParquetFile(old).read(), old.with_name("compacted.parquet"))
            old.unlink()
        table = pq.read_table(path)
        if "key" in JOBS[job]:
            table = table.append_column("id", [np.arange(ROWS_PER_DAY) + day * ROWS_PER_DAY])
        (source / f"day={day}").mkdir(parents=True)
        pq.write_table(table, source / f"day={day}/part.parquet", compression="zstd")
        if day >= history:
            command = [sys.executable, "-m", "impute_dask", "run", source, output, "--incremental"]
            seconds.append(timed(command)[0])
    return float(np.median(seconds))


def rows(bench):
    for job in filter(bench.wants, JOBS):
        cells = [job]
        for history in (10, 1_000):
            with tempfile.TemporaryDirectory() as folder:
                cells.append(f"{night(job, history, Path(folder)):.2f}")
        yield cells
