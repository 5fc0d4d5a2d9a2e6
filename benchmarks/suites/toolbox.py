"""The classic remedies at two sizes, each beside its usual Python peer."""

import numpy as np
import pyarrow as pa

from benchmarks.case import Case
from benchmarks.workloads import GENERATORS

SENSORS = 1_000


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
    columns, _ = GENERATORS["numeric"](shared, own, first, rows)
    chance = own.standard_normal(rows) + columns["x1"] / columns["x1"].std()
    return columns | {"label": (chance > np.quantile(chance, 0.95)).astype(np.int8)}, {}


WORKLOADS = GENERATORS | {"sensors": sensors, "unordered": unordered_sensors, "labelled": labelled}
SERIES = "--set by=sensor --set order_by=at"
TARGET = "--target label"
UNSCORED = {"drop_rows", "drop_columns", "oversample", "undersample", "smote"}

# Method, workload, options, peer, and the most rows that the peer gets.
JOBS = [
    ("drop_rows", "warehouse", "", "frames:pandas_dropna", None),
    ("drop_columns", "warehouse", "", "frames:pandas_dropna_columns", None),
    ("copy", "warehouse", "--set columns=amount0 --set from=amount3", "frames:pandas_fillna", None),
    ("random", "warehouse", "", "frames:pandas_sample", None),
    ("hot_deck", "sensors", "--set by=sensor", "frames:pandas_sample_by_group", None),
    ("locf", "sensors", SERIES, "frames:pandas_ffill", None),
    ("nocb", "sensors", SERIES, "frames:pandas_bfill", None),
    ("interpolate", "sensors", SERIES, "frames:pandas_interpolate", None),
    ("interpolate", "unordered", SERIES, "frames:pandas_interpolate", None),
    ("moving_window", "sensors", SERIES, "frames:pandas_rolling", None),
    ("em", "numeric", "", "matrices:impyute_em", 3_000),
    ("fuzzy_kmeans", "numeric", "", "matrices:skfuzzy_cmeans", 100_000),
    ("soft_impute", "numeric", "", "matrices:fancyimpute_soft_impute", 100_000),
    ("iterative_svd", "numeric", "", "matrices:fancyimpute_iterative_svd", 100_000),
    ("matrix_factorization", "numeric", "", "matrices:fancyimpute_matrix_factorization", 500),
    ("nuclear_norm", "numeric", "", "matrices:fancyimpute_nuclear_norm", 27),
    ("oversample", "labelled", TARGET, "imbalanced:random_over_sampler", None),
    ("undersample", "labelled", TARGET, "imbalanced:random_under_sampler", None),
    ("smote", "labelled", TARGET, "imbalanced:smote", None),
]

CASES = [
    Case(
        f"{method}, {label}",
        WORKLOADS[label],
        rows,
        f"--method {method} {options}",
        peer,
        peer_rows=most if most and most < rows else None,
        scored=method not in UNSCORED,
        label=label,
    )
    for method, label, options, peer, most in JOBS
    for rows in (100_000, 1_000_000)
]
