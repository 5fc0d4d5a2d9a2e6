"""Synthetic datasets. Each generator gives one file's table, with and without its gaps."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

SENSORS = 1_000
SCORED_ROWS = 1_000_000
"""The truth is kept for the first so many rows."""

Columns = dict[str, np.ndarray | pa.Array]
Generator = Callable[
    [np.random.Generator, np.random.Generator, int, int], tuple[Columns, dict[str, float]]
]
"""Takes a generator that all files share, the file's own, its first row and its rows. Gives the
complete columns, and the share of each that is to go missing."""


def _factors(
    shared: np.random.Generator, own: np.random.Generator, rows: int, width: int
) -> Columns:
    hidden = own.standard_normal((rows, 6))
    values = hidden @ shared.standard_normal((6, width)) + own.normal(0, 0.5, (rows, width))
    values[:, ::3] += (np.sin(2 * hidden[:, 0]) * hidden[:, 1])[:, None]
    return {f"x{j}": np.ascontiguousarray(values[:, j]) for j in range(width)}


def correlated(width: int, share: float) -> Generator:
    """Floats driven by six factors, a third of them with a curved term."""

    def generate(shared, own, first, rows):
        columns = _factors(shared, own, rows, width)
        return columns, dict.fromkeys(columns, share)

    return generate


def _words(own: np.random.Generator, rows: int, vocabulary: int) -> pa.Array:
    return pa.array([f"term{i:05}" for i in range(vocabulary)]).take(
        own.integers(vocabulary, size=rows)
    )


def warehouse(shared, own, first, rows):
    """Thirty mixed columns, of which six have gaps."""
    micros = first * 172_800 + np.sort(own.integers(86_400 * 10**6, size=rows))
    columns = {
        "id": np.arange(first, first + rows),
        "at": np.datetime64("2026-01-01", "us") + micros,
        "comment": pc.binary_join_element_wise(*(_words(own, rows, 5000) for _ in range(4)), " "),
        **{
            f"category{j}": _words(own, rows, size)
            for j, size in enumerate([5, 20, 45, 80, 125, 180])
        },
        **{
            f"count{j}": own.poisson(mean, rows)
            for j, mean in enumerate([10, 100, 1000, 10_000] * 2)
        },
        **{f"amount{j}": np.round(own.lognormal(3, 1, rows), 2) for j in range(13)},
    }
    holed = ["category0", "category1", "count0", "amount0", "amount1", "amount2"]
    return columns, dict.fromkeys(holed, 0.08)


def _levels(values: np.ndarray, levels: int) -> pa.Array:
    ranks = np.clip((values / 12 + 0.5) * levels, 0, levels - 1).astype(int)
    return pa.array([f"level {i}" for i in range(levels)]).take(ranks)


def strings(shared, own, first, rows):
    """Related categories of 4 to 900 levels, beside two numbers."""
    columns = _factors(shared, own, rows, 12)
    for j, levels in enumerate([4, 4, 8, 8, 20, 20, 50, 50, 200, 900]):
        columns[f"x{j}"] = _levels(columns[f"x{j}"], levels)
    return columns, dict.fromkeys(columns, 0.1)


def categories(shared, own, first, rows):
    """Four related categories of 2,000 to 20,000 levels, beside eight numbers."""
    columns = _factors(shared, own, rows, 12)
    for j, levels in enumerate([2_000, 5_000, 10_000, 20_000]):
        columns[f"x{j}"] = _levels(columns[f"x{j}"], levels)
    return columns, dict.fromkeys(columns, 0.1)


def sensors(shared, own, first, rows):
    """Eight noisy waves for each sensor, read at irregular times and stored in time order."""
    seconds = first + np.arange(rows) + own.random(rows)
    sensor = own.integers(SENSORS, size=rows)
    columns = {
        "at": np.datetime64("2026-01-01", "us") + (seconds * 1e6).astype(np.int64),
        "sensor": pa.array([f"sensor {i}" for i in range(SENSORS)]).take(sensor),
    }
    for j in range(8):
        level, phase = shared.normal(0, 1, (2, SENSORS))[:, sensor]
        wave = level + np.sin(seconds / (5 * SENSORS) + 3 * phase) + own.normal(0, 0.1, rows)
        columns[f"x{j}"] = np.round(wave, 3)
    return columns, {f"x{j}": 0.1 for j in range(8)}


def unordered_sensors(shared, own, first, rows):
    """The same, but each file covers the whole time, in no order."""
    columns, shares = sensors(shared, own, 0, rows)
    order = own.permutation(rows)
    return {name: values.take(order) for name, values in columns.items()}, shares


def labelled(shared, own, first, rows):
    """Twenty complete numbers, and a label that one row in twenty has."""
    columns = _factors(shared, own, rows, 20)
    chance = own.standard_normal(rows) + columns["x1"] / columns["x1"].std()
    return columns | {"label": (chance > np.quantile(chance, 0.95)).astype(np.int8)}, {}


GENERATORS: dict[str, Generator] = {
    "numeric": correlated(20, 0.1),
    "wide": correlated(300, 0.1),
    "sparse": correlated(20, 0.6),
    "warehouse": warehouse,
    "strings": strings,
    "categories": categories,
    "sensors": sensors,
    "unordered": unordered_sensors,
    "labelled": labelled,
}


def make(generate: Generator, rows: int, folder: Path, seed: int, file_rows: int) -> None:
    """Write folder/input, and in folder/truth the complete columns that have gaps there."""
    for part, first in enumerate(range(0, rows, file_rows)):
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, part + 1])
        length = min(file_rows, rows - first)
        columns, shares = generate(shared, own, first, length)
        complete = pa.table(columns)
        holed = {
            n: pc.if_else(own.random(length) < s, None, complete[n]) for n, s in shares.items()
        }
        path = f"part-{part:05}.parquet"
        if generate is warehouse:
            path = f"day={np.datetime64('2026-01-01') + part}/part-0.parquet"
        tables = {"input": pa.table(columns | holed)}
        if first < SCORED_ROWS:
            tables["truth"] = complete.select(list(shares))
        for name, table in tables.items():
            (folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table, folder / name / path, row_group_size=250_000, compression="zstd")
