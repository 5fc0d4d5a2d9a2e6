"""Runs suites of cases, and prints times, peak memory, errors and ratios as a Markdown table."""

import argparse
import compileall
import os
import pkgutil
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import impute_dask
from benchmarks import suites, workloads
from benchmarks.case import Case

ROOT = Path(__file__).parent.parent
# These slow down Python's start and NumPy, for both sides but not equally.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
}
LONG_SECONDS = 15
SCORED_ROWS = 1_000_000


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    error: float | None


def measure(command: list[object], output: Path, repeats: int) -> tuple[float, float]:
    """The best wall time of a few runs, or of one long run, and that run's peak memory."""
    runs = []
    while len(runs) < repeats and not (runs and min(runs)[0] > LONG_SECONDS):
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(parents=True)
        # Through a small launcher: a child of this process would start at this one's peak memory.
        launcher = [sys.executable, "-S", "-m", "benchmarks.stopwatch", *map(str, command)]
        done = subprocess.run(launcher, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{shlex.join(map(str, command))} failed:\n{done.stderr}")
        seconds, megabytes = map(float, done.stdout.split())
        runs.append((seconds, megabytes))
    return min(runs)


def relative_error(data: Path, filled: Path) -> float:
    """Each column's error over that of its mean or mode, averaged. A gap left counts as those."""

    def head(folder: Path, columns: list[str] | None = None) -> pa.Table:
        parts: list[pa.Table] = []
        for path in sorted(folder.rglob("*.parquet")):
            if sum(map(len, parts)) < SCORED_ROWS:
                file = pq.ParquetFile(path)
                parts.append(pa.table(next(file.iter_batches(SCORED_ROWS, columns=columns))))
        return pa.concat_tables(parts)[:SCORED_ROWS]

    truth = head(data / "truth")
    holed, result = (head(folder, truth.column_names) for folder in (data / "input", filled))
    ratios = []
    for name in truth.column_names:
        gaps = holed[name].is_null()
        wanted, found = (t[name].filter(gaps).to_numpy() for t in (truth, result))
        if wanted.dtype == object:
            levels, counts = np.unique(wanted, return_counts=True)
            ratios.append(np.mean(found != wanted) / np.mean(wanted != levels[counts.argmax()]))
        else:
            mean = pc.mean(holed[name]).as_py()
            errors = np.where(np.isnan(found), mean, found) - wanted
            ratios.append(np.sqrt(np.mean(errors**2) / np.mean((mean - wanted) ** 2)))
    return float(np.mean(ratios))


class Bench:
    def __init__(self, folder: Path, seed: int, repeats: int) -> None:
        self.folder, self.seed, self.repeats = folder, seed, repeats
        self.peer = cache(self._peer)

    def data(self, case: Case, rows: int) -> Path:
        folder = self.folder / f"{case.label}-{rows}-{case.file_rows}-{self.seed}"
        if not (folder / "done").exists():
            workloads.make(case.workload, rows, folder, self.seed, case.file_rows)
            (folder / "done").touch()
        return folder

    def ours(self, case: Case) -> Measured:
        data, output = self.data(case, case.rows), self.folder / "output"
        command = [sys.executable, "-m", "impute_dask", "run", data / "input", output]
        timing = measure([*command, *shlex.split(case.arguments)], output, self.repeats)
        return Measured(*timing, relative_error(data, output / "data") if case.scored else None)

    def _peer(self, name: str, data: Path, scored: bool) -> Measured:
        output = self.folder / "output"
        command = [sys.executable, "-m", "benchmarks.peers", name, data / "input"]
        timing = measure([*command, output / "filled.parquet"], output, self.repeats)
        is_scored = scored and not name.startswith("floors:")
        return Measured(*timing, relative_error(data, output) if is_scored else None)

    def row(self, case: Case) -> list[str]:
        ours = self.ours(case)
        cells = [case.name, f"{case.rows:,}", *_cells(ours)]
        if case.peer is None:
            return [*cells, *[""] * 5]
        peer = self.peer(case.peer, self.data(case, case.peer_rows or case.rows), case.scored)
        name = case.peer.partition(":")[2] + (f" on {case.peer_rows:,}" if case.peer_rows else "")
        return [*cells, name, *_cells(peer), f"{peer.seconds / ours.seconds:.2f}x"]


def _cells(measured: Measured) -> list[str]:
    error = "" if measured.error is None else f"{measured.error:.4f}"
    return [f"{measured.seconds:.2f}", f"{measured.megabytes:,.0f}", error]


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="headline", choices=names)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=ROOT / "benchmarks" / "data")
    options = parser.parse_args()

    compileall.compile_dir(Path(impute_dask.__file__).parent, quiet=1)
    bench = Bench(options.folder.resolve(), options.seed, options.repeats)
    print("| Job | Rows | s | MB | Error | Peer | s | MB | Error | Peer's time / ours |")
    print("|---|--:|--:|--:|--:|---|--:|--:|--:|--:|")
    for case in import_module(f"benchmarks.suites.{options.suite}").CASES:
        if options.only in case.name:
            print(f"| {' | '.join(bench.row(case))} |", flush=True)
    shutil.rmtree(bench.folder / "output", ignore_errors=True)


if __name__ == "__main__":
    main()
