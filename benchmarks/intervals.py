"""How often pooled 95% intervals cover the truth: python -m benchmarks.intervals [SCENARIO]..."""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import impute_dask as imp
from impute_dask.stats.pooling import pool

MEAN, SLOPE = 5.0, 1.0
"""The truth in every scenario: the mean of x, and the slope of y on x."""


def _holed(columns: dict[str, np.ndarray], gaps: dict[str, np.ndarray]) -> pa.Table:
    return pa.table({name: pa.array(cells, mask=gaps.get(name)) for name, cells in columns.items()})


def half_of_x(rng: np.random.Generator, rows: int) -> pa.Table:
    """van Buuren's demonstration (Flexible Imputation of Missing Data, chapter 3)."""
    x = rng.normal(MEAN, 1, rows)
    return _holed({"x": x, "y": SLOPE * x + rng.normal(size=rows)}, {"x": rng.random(rows) < 0.5})


def _three(rng: np.random.Generator, rows: int, pull: float) -> pa.Table:
    """A third of x and of y is missing, the more often the higher z is if `pull` is above 0."""
    x = rng.normal(MEAN, 1, rows)
    y = SLOPE * x + rng.normal(size=rows)
    z = (x + y - 2 * MEAN + 2 * rng.normal(size=rows)) / 3
    chance = 1 / (1 + 2 * np.exp(-pull * z))
    return _holed({"x": x, "y": y, "z": z}, {name: rng.random(rows) < chance for name in "xy"})


def at_random(rng: np.random.Generator, rows: int) -> pa.Table:
    return _three(rng, rows, 0)


def depending_on_z(rng: np.random.Generator, rows: int) -> pa.Table:
    return _three(rng, rows, 1)


class Scenario(NamedTuple):
    generate: Callable[[np.random.Generator, int], pa.Table]
    rows: int
    options: dict[str, Any]


_NORMAL = {"method": "mice", "draw_method": "normal"}
SCENARIOS = {
    "small-regression": Scenario(half_of_x, 50, {"method": "regression"}),
    "small-pmm": Scenario(half_of_x, 50, {}),
    "small-normal": Scenario(half_of_x, 50, _NORMAL),
    "random-pmm": Scenario(at_random, 1000, {}),
    "random-normal": Scenario(at_random, 1000, _NORMAL),
    "dependent-pmm": Scenario(depending_on_z, 1000, {}),
    "dependent-normal": Scenario(depending_on_z, 1000, _NORMAL),
    "capped-pmm": Scenario(depending_on_z, 50_000, {"method": "mice", "max_rows": 500}),
    "capped-normal": Scenario(depending_on_z, 50_000, _NORMAL | {"max_rows": 500}),
    "dependent-boost": Scenario(depending_on_z, 500, {"method": "boost"}),
    "dependent-missforest": Scenario(depending_on_z, 500, {"method": "missforest", "trees": 10}),
    "dependent-neural": Scenario(depending_on_z, 500, {"method": "neural"}),
}


def analyse(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The mean of x and the slope of y on x, and their variances."""
    x, y, rows = table["x"].to_numpy(), table["y"].to_numpy(), len(table)
    slope = np.cov(x, y)[0, 1] / x.var(ddof=1)
    variances = x.var(ddof=1) / rows, np.var(y - slope * x) / x.var() / (rows - 2)
    return np.array([x.mean(), slope]), np.array(variances)


def simulate(scenario: Scenario, replications: int, imputations: int = 5) -> dict[str, np.ndarray]:
    """For the mean and the slope: the average estimate, the coverage and the intervals' width."""
    truth, found = np.array([MEAN, SLOPE]), []
    for seed in range(replications):
        table = scenario.generate(np.random.default_rng(seed), scenario.rows)
        if scenario.options.get("method") == "regression":
            tables = [imp.impute(table, **scenario.options)] * 2
        else:
            tables = imp.impute(table, imputations=imputations, seed=seed, **scenario.options)
        pooled = pool(*zip(*map(analyse, tables), strict=True), df=scenario.rows - 2)
        covers = (pooled.low <= truth) & (truth <= pooled.high)
        found.append([pooled.estimate, covers, pooled.high - pooled.low])
    return dict(zip(("estimate", "coverage", "width"), np.mean(found, axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"default: all of {', '.join(SCENARIOS)}")
    parser.add_argument("--replications", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.scenarios or SCENARIOS:
        started, found = time.process_time(), simulate(SCENARIOS[name], arguments.replications)
        for term, (estimate, coverage, width) in zip(
            ("mean", "slope"), np.transpose(list(found.values())), strict=True
        ):
            print(f"{name:<22}{term:<6}{estimate:7.3f}  covered {coverage:6.1%}  width {width:.3f}")
        print(f"{'':<22}{time.process_time() - started:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
