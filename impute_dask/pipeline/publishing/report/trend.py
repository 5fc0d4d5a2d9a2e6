"""Each column's missing share over the recent runs."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from impute_dask.drawing import charts
from impute_dask.drawing.figures import minute, percent
from impute_dask.drawing.grid import Grid
from impute_dask.drawing.page import Picture
from impute_dask.storage.output.manifest import RunRecord

RUNS = 30
"""How many runs are read: a month of nights."""
_MOST_LINES = 15


class Trend(NamedTuple):
    column: str
    shares: list[float]
    """In the rows that each run wrote, oldest first."""
    usual: float
    """The median before the latest run."""

    @property
    def change(self) -> float:
        return self.shares[-1] - self.usual


def nights(records: Sequence[RunRecord]) -> list[RunRecord]:
    """The runs that brought new rows. The others wrote again what had been counted before."""
    return [r for r in records if r["rows"] and r["command"] in ("run", "incremental")]


def trends(records: Sequence[RunRecord]) -> list[Trend]:
    """The columns that had gaps, by how far the latest share is from the usual, up or down."""
    if len(runs := nights(records)) < 2:
        return []
    found = []
    for name in dict.fromkeys(name for run in runs for name in run["columns"]):
        shares = [
            run["columns"][name]["missing"] / run["rows"] if name in run["columns"] else 0
            for run in runs
        ]
        found.append(Trend(name, shares, median(shares[:-1])))
    return sorted(found, key=lambda trend: (-abs(trend.change), -max(trend.shares)))


def grid(found: Sequence[Trend]) -> Grid:
    rows = [
        [t.column, *map(percent, (t.shares[-1], t.usual, max(t.shares))), _points(t.change)]
        for t in found
    ]
    figures = ["latest", "usual", "highest", "change"]
    return Grid(["column", *figures], rows, figures)


def picture(records: Sequence[RunRecord], found: Sequence[Trend]) -> Iterator[Picture]:
    if found:
        times = [minute(run["finished"]) for run in nights(records)]
        rows = [
            (t.column, t.shares, f"{percent(t.shares[-1])}, usually {percent(t.usual)}")
            for t in found[:_MOST_LINES]
        ]
        yield charts.sparklines("Missing share by run", times, rows)


def _points(change: float) -> str:
    return f"{round(100 * change, 1) + 0.0:+.1f} points"
