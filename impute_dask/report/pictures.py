"""The charts of a run and of the trend over runs. A function yields none if it has no data."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from impute_dask.drawing import charts
from impute_dask.drawing.charts import BLUE, GREY, GRID, MUTED, ORANGE, PURPLE, RED
from impute_dask.drawing.page import Picture
from impute_dask.drawing.text import Grid, counted, minute, number, percent
from impute_dask.incremental.request import partition_of
from impute_dask.io.manifest import ColumnEntry, DistributionComparison, Manifest, RunRecord
from impute_dask.report import summary
from impute_dask.table.edits import Action, ReasonPrefix

TREND_RUNS = 30  # a month of nightly runs
NO_GAIN = 0.98
"""A relative error from which a model is no better than the mean or mode (a rule of thumb)."""
_MAX_BARS, _MAX_STRIPS, _MAX_LINES = 30, 10, 15
_MAX_TRACES, _MAX_STEPS = 30, 4
_MIN_CHANGE = 1e-5
_MAIN_DISTRIBUTIONS = 6


def incomplete_columns(manifest: Manifest) -> dict[str, ColumnEntry]:
    """The columns that had gaps, most first."""
    ranked = sorted(manifest["columns"].items(), key=lambda item: -item[1]["missing"])
    return {name: column for name, column in ranked if column["missing"]}


def count_fills(column: ColumnEntry, prefix: ReasonPrefix) -> int:
    return sum(part["cells"] for part in column["fills"] if prefix.is_in(part["reason"]))


def by_column(manifest: Manifest) -> Iterator[Picture]:
    rows = []
    for name, column in list(incomplete_columns(manifest).items())[:_MAX_BARS]:
        extrapolated = count_fills(column, ReasonPrefix.EXTRAPOLATED)
        rest = column["filled"] - extrapolated
        fallback = min(count_fills(column, ReasonPrefix.FALLBACK), rest)
        lengths = [rest - fallback, fallback, extrapolated, column["unfilled"], column["dropped"]]
        share = percent(column["missing"] / manifest["counts"]["rows_in"])
        rows.append((name, lengths, f"{column['missing']:,} ({share})"))
    colours = {"filled": ORANGE, "fallback": PURPLE, "extrapolated": RED}
    if rows:
        colours |= {"left missing": GREY, "dropped": MUTED}
        yield charts.bars("Missing cells by column", rows, colours)


def by_partition(manifest: Manifest) -> Iterator[Picture]:
    rows, fills = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for file in manifest["files"]:
        rows[partition := partition_of(file["path"])] += file["source"]["rows"]
        for column, outcome, _, _, cells in file["tally"]:
            if column is not None and outcome == Action.FILLED:
                fills[column][partition] += cells
    if len(rows) > 1 and fills:
        most = sorted(fills, key=lambda name: -fills[name].total())[:_MAX_STRIPS]
        shares = {name: [fills[name][p] / (n or 1) for p, n in rows.items()] for name in most}
        yield charts.by_partition("Share of rows filled, by partition", list(rows), shares)


def distributions(manifest: Manifest) -> Iterator[Picture]:
    for name, comparison in manifest["effects"]["columns"].items():
        note = counted(manifest["columns"][name]["filled"], "fill")
        shares = comparison["observed"], comparison["filled"]
        if "levels" in comparison:
            svg = charts.levels(name, note, comparison["levels"], *shares)
        else:
            svg = charts.histograms(name, note, _ticks(comparison), *shares)
        yield Picture(f"Observed and filled values of {name}", svg)


def variances(manifest: Manifest) -> dict[str, float]:
    """The share of its variance that each filled numeric column kept, lowest first."""
    columns = manifest["effects"]["columns"].items()
    kept = {name: column["variance_kept"] for name, column in columns if "variance_kept" in column}
    return dict(sorted(kept.items(), key=lambda item: item[1]))


def spread(manifest: Manifest) -> Iterator[Picture]:
    if kept := list(variances(manifest).items())[:12]:
        rows = [(n, [min(k, 1), max(1 - k, 0), min(max(k - 1, 0), 1)], f"{k:.0%}") for n, k in kept]
        colours = {"kept": BLUE, "lost": GRID, "added": ORANGE}
        yield charts.bars(
            "Variance after filling, as a share of before", rows, colours, charts.HALF
        )
    if pairs := manifest["effects"]["correlations"]:
        moved = [pair for pair in pairs if abs(pair[3] - pair[2]) >= 0.005] or pairs[:1]
        yield charts.before_and_after("Correlations that moved most", moved)


def step_title(step: dict[str, Any]) -> str:
    return f"Step {step['step']} ({step['method']})"


def convergence(manifest: Manifest) -> Iterator[Picture]:
    drawn = (p for step in manifest["steps"] for p in (*_sweep_changes(step), *_chains(step)))
    return islice(drawn, _MAX_STEPS)


def scores(manifest: Manifest, step: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The step's held-out errors, worst first."""
    errors = summary.scores(manifest, step)
    return dict(sorted(errors.items(), key=lambda item: -item[1]["relative"]))


def held_out(manifest: Manifest) -> Iterator[Picture]:
    scored = [(step, errors) for step in manifest["steps"] if (errors := scores(manifest, step))]
    for step, errors in scored[:_MAX_STEPS]:
        shown = [(name, score["relative"]) for name, score in errors.items()][:_MAX_BARS]
        rows = [(n, [r, 0] if r < NO_GAIN else [0, min(r, 2)], f"{r:.2f}") for n, r in shown]
        title = f"{step_title(step)}: error against the mean or mode"
        yield charts.bars(title, rows, {"better": BLUE, "no better": ORANGE}, charts.HALF, 1)


def main_pictures(manifest: Manifest) -> Iterator[Picture]:
    yield from by_column(manifest)
    yield from by_partition(manifest)
    yield from islice(distributions(manifest), _MAIN_DISTRIBUTIONS)
    for draw in (spread, held_out, convergence):
        yield from draw(manifest)


class Trend(NamedTuple):
    column: str
    shares: list[float]
    """In the rows that each run wrote, oldest first."""
    usual: float
    """The median before the latest run."""

    @property
    def change(self) -> float:
        return self.shares[-1] - self.usual


def ingesting_runs(records: Sequence[RunRecord]) -> list[RunRecord]:
    """The runs that brought new rows. The others rewrote rows that were already counted."""
    return [r for r in records if r["rows"] and r["command"] in ("run", "incremental")]


def trends(records: Sequence[RunRecord]) -> list[Trend]:
    """The columns that had gaps, by the distance of their latest missing share from the median."""
    if len(runs := ingesting_runs(records)) < 2:
        return []
    results = []
    for name in dict.fromkeys(name for run in runs for name in run["columns"]):
        shares = [
            run["columns"][name]["missing"] / run["rows"] if name in run["columns"] else 0
            for run in runs
        ]
        results.append(Trend(name, shares, median(shares[:-1])))
    return sorted(results, key=lambda trend: (-abs(trend.change), -max(trend.shares)))


def trend_grid(ranked: Sequence[Trend]) -> Grid:
    rows = [
        [t.column, *map(percent, (t.shares[-1], t.usual, max(t.shares))), _in_points(t.change)]
        for t in ranked
    ]
    figures = ["latest", "usual", "highest", "change"]
    return Grid(["column", *figures], rows, figures)


def trend_picture(records: Sequence[RunRecord], ranked: Sequence[Trend]) -> Iterator[Picture]:
    if ranked:
        times = [minute(run["finished"]) for run in ingesting_runs(records)]
        rows = [
            (t.column, t.shares, f"{percent(t.shares[-1])}, usually {percent(t.usual)}")
            for t in ranked[:_MAX_LINES]
        ]
        yield charts.sparklines("Missing share by run", times, rows)


def _ticks(comparison: DistributionComparison) -> dict[float, str]:
    count, step = len(comparison["observed"]), comparison["step"]
    first, every = round(comparison["start"] / step), 1 if count <= 8 else 5
    # A bin of width 1 mostly holds one whole number, whose label belongs under its middle.
    shift = 0.5 * (step == 1 and count <= 8)
    return {
        (i + shift) / count: number((first + i) * step)
        for i in range(count + (not shift))
        if (first + i) % every == 0
    }


def _sweep_changes(step: dict[str, Any]) -> Iterator[Picture]:
    columns = step.get("convergence", {}).values()
    slowest = sorted((c for c in columns if c["change"]), key=lambda c: -c["change"][-1])
    lines = [
        (
            [math.log10(max(change, _MIN_CHANGE)) for change in column["change"]],
            "converged" if column["converged"] else "not converged",
        )
        for column in slowest[:_MAX_TRACES]
    ]
    if logs := [log for values, _ in lines for log in values]:
        powers = range(math.floor(min(logs)), math.floor(max(logs)) + 2)
        ticks = {float(p): f"{10.0**p:g}" for p in _at_most_eight(powers)}
        done = f"{sum(c['converged'] for c in columns):,} of {counted(len(columns), 'column')}"
        title = f"{step_title(step)}: {done} converged"
        yield charts.traces(title, lines, ticks, {"converged": BLUE, "not converged": ORANGE})


def _chains(step: dict[str, Any]) -> Iterator[Picture]:
    """Trace plots of each column's mean fill, in standard deviations from its average."""
    lines = []
    for chain in islice(step.get("chains", {}).values(), _MAX_TRACES):
        means, spread = chain["mean"], max(chain["variance"], default=0) ** 0.5
        if len(means) > 1 and 0 < spread < math.inf:
            centre = sum(means) / len(means)
            lines.append(([(mean - centre) / spread for mean in means], "a column"))
    if lines:
        limit = math.ceil(4 * max(abs(v) for values, _ in lines for v in values)) / 4 or 0.25
        ticks = {at * limit: f"{at * limit:g}" for at in (-1, 0, 1)}
        title = f"{step_title(step)}: mean of the fills, relative to its average"
        yield charts.traces(title, lines, ticks, {"a column": BLUE})


def _at_most_eight(values: range) -> range:
    """Evenly spaced, from the first to the last or beyond."""
    step = math.ceil(len(values) / 7)
    return range(values[0], values[-1] + step, step)


def _in_points(change: float) -> str:
    return f"{round(100 * change, 1) + 0.0:+.1f} points"
