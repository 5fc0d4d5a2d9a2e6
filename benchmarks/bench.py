"""Makes the datasets, and measures our calls and their peers on them."""

import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks import fronts, workloads
from benchmarks.fronts import Call
from benchmarks.scoring import relative_error
from benchmarks.stopwatch import timed

LONG_SECONDS = 5
_CACHED_BYTES = 4 * 2**30
COPY = "floors:read_and_write"


@dataclass(frozen=True)
class Data:
    workload: str
    rows: int
    file_rows: int = 500_000


class Measured(NamedTuple):
    seconds: float
    megabytes: float


class Bench(ExitStack):
    def __init__(self, folder: Path, seed: int, repeats: int, only: str) -> None:
        super().__init__()
        self.folder, self.seed, self.repeats, self.only = folder, seed, repeats, only
        self.output = folder / "output"
        self.callback(self.clear)
        self.peer, self._start_prefect = cache(self._peer), cache(self._start_prefect)

    def wants(self, name: str) -> bool:
        return any(word in name for word in self.only.split("|"))

    def input(self, data: Data | Path) -> Path:
        if isinstance(data, Path):
            return data
        folder = self.folder / f"{data.workload}-{data.rows}-{data.file_rows}-{self.seed}"
        if not (folder / "done").exists():
            generator = workloads.GENERATORS[data.workload]
            workloads.make(generator, data.rows, folder, self.seed, data.file_rows)
            (folder / "done").touch()
        _warm(folder / "input")
        return folder / "input"

    def clear(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)

    def best(self, command: list[object], before: Callable[[], object]) -> Measured:
        """The best wall time of a few runs, or of one long run, and that run's peak memory."""
        runs: list[tuple[float, float]] = []
        while len(runs) < self.repeats and not (runs and min(runs)[0] > LONG_SECONDS):
            before()
            runs.append(timed(command))
        return Measured(*min(runs))

    def call(
        self, call: Call, front: str, *places: Path, before: Callable[[], object] = object
    ) -> Measured:
        if front == "flow":
            self._start_prefect()
        return self.best(call.spelt(front, places), before)

    def ours(self, call: Call, data: Data | Path, front: str = "command") -> Measured:
        """A call that writes a new output."""
        return self.call(call, front, self.input(data), self.output, before=self.clear)

    def error(self, data: Data) -> float:
        """That of the last output, ours or a peer's."""
        return relative_error(self.input(data).parent, self.output / "data")

    def _peer(
        self, name: str, data: Data | Path, scored: bool = False
    ) -> tuple[Measured, float | None]:
        """`name` is MODULE:FUNCTION in `benchmarks.peers`. It takes an input and an output."""
        target = self.output / "data/filled.parquet"
        command = [sys.executable, "-m", "benchmarks.peers", name, self.input(data), target]
        measured = self.best(command, lambda: self.clear() or target.parent.mkdir(parents=True))
        return measured, self.error(data) if scored else None

    def _start_prefect(self) -> None:
        self.enter_context(fronts.prefect_server(self.folder / "prefect"))


def _warm(folder: Path) -> None:
    """Bring the files into the system's cache, if they fit well."""
    files = list(folder.rglob("*.parquet"))
    for file in files if sum(file.stat().st_size for file in files) < _CACHED_BYTES else ():
        file.read_bytes()


def seconds(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def times(ratio: float) -> str:
    return f"{seconds(ratio)}x"


def print_table(header: str, rows: Iterable[Iterable[object]]) -> None:
    """As Markdown, row by row. A heading that ends in a colon is aligned to the right."""
    names = [name.strip() for name in header.split("|")]
    print(f"| {' | '.join(name.rstrip(':') for name in names)} |")
    print(f"|{'|'.join('--:' if name.endswith(':') else '---' for name in names)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
