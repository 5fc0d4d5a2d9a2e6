"""Shapes other than the usual one, each beside a plain copy and beside Polars."""

from benchmarks.bench import COPY, Data, seconds
from benchmarks.fronts import run

METHODS = ["mean", "median", "mice", "knn", "auto"]
HEADER = " | ".join(["Shape", "Rows:", "Copy:", "Polars mean:", *(f"`{m}`:" for m in METHODS)])

NAMED = {"columns": [f"x{j}" for j in range(12)]}
"""Strings of so many values are filled only when a step names them."""
SHAPES = [
    ("300 columns", Data("wide", 100_000), {}),
    ("mostly strings", Data("strings", 1_000_000), {}),
    ("60% missing", Data("sparse", 1_000_000), {}),
    ("thousands of categories", Data("categories", 1_000_000), NAMED),
    ("5,000 files", Data("numeric", 500_000, 100), {}),
    ("one file", Data("numeric", 5_000_000, 5_000_000), {}),
]


def rows(bench):
    for name, data, settings in (shape for shape in SHAPES if bench.wants(shape[0])):
        peers = [bench.peer(peer, data)[0] for peer in (COPY, "streaming:polars_mean")]
        ours = [bench.ours(run(method, settings), data) for method in METHODS]
        yield [name, f"{data.rows:,}", *(seconds(measured.seconds) for measured in peers + ours)]
