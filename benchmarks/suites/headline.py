"""The main jobs, beside the tools that people use for them today."""

from dataclasses import replace
from functools import partial

from benchmarks.bench import COPY, Data, Measured, seconds, times
from benchmarks.fronts import run

HEADER = "Job | Rows: | s: | MB: | Error: | Peer | s: | MB: | Error: | Peer's time / ours:"

numeric, WAREHOUSE = partial(Data, "numeric"), Data("warehouse", 12_000_000)
EXACT = {"search": "exact", "k": 5, "scale": False}

# A name, our call, the data, the peer, and its rows if it could not finish as many.
JOBS = [
    ("mice", run("mice"), numeric(1_000_000), "scikit:iterative_imputer", None),
    ("knn, exact", run("knn", EXACT), numeric(50_000), "scikit:knn_imputer", None),
    ("knn", run("knn"), numeric(1_000_000), "scikit:knn_imputer", 50_000),
    ("mean, warehouse", run("mean"), WAREHOUSE, "streaming:polars_mean", None),
    ("median, warehouse", run("median"), WAREHOUSE, "streaming:polars_median", None),
    ("mean", run("mean"), numeric(10_000_000), "streaming:polars_mean", None),
    ("mice", run("mice"), numeric(10_000_000), COPY, None),
    ("mice, 2 workers", run("mice", workers=2), numeric(2_000_000), None, None),
    ("mice, 2 workers", run("mice", workers=2), numeric(20_000_000), None, None),
    ("mean", run("mean"), numeric(1_000), "floors:import_pandas_and_pyarrow", None),
]


def _cells(measured: Measured, error: float | None) -> list[str]:
    said = "" if error is None else f"{error:.4f}"
    return [seconds(measured.seconds), f"{measured.megabytes:,.0f}", said]


def rows(bench):
    for name, call, data, peer, fewer in (job for job in JOBS if bench.wants(job[0])):
        ours = bench.ours(call, data)
        cells = [name, f"{data.rows:,}", *_cells(ours, bench.error(data))]
        if peer is None:
            yield [*cells, *[""] * 5]
            continue
        module, _, function = peer.partition(":")
        theirs, error = bench.peer(peer, replace(data, rows=fewer or data.rows), module != "floors")
        function += f" on {fewer:,}" if fewer else ""
        yield [*cells, function, *_cells(theirs, error), times(theirs.seconds / ours.seconds)]
