"""Real tables, from the folder tables/ in IMPUTE_DASK_TEST_DATA, with the gaps that they have."""

import os
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.bench import COPY, seconds
from benchmarks.fronts import run
from benchmarks.suites.shapes import METHODS

PEERS = {
    "Copy": COPY,
    "Polars mean": "streaming:polars_mean",
    "IterativeImputer": "scikit:iterative_imputer",
}
HEADER = ": | ".join(["Table | Rows x columns", *PEERS, *(f"`{m}`" for m in METHODS)]) + ":"


def rows(bench):
    paths = sorted(Path(os.environ["IMPUTE_DASK_TEST_DATA"], "tables").resolve().glob("*.parquet"))
    for path in (path for path in paths if bench.wants(path.stem)):
        size = pq.read_metadata(path)
        measured = [bench.peer(peer, path)[0] for peer in PEERS.values()]
        measured += [bench.ours(run(method), path) for method in METHODS]
        shape = f"{size.num_rows:,} x {size.num_columns}"
        yield [path.stem, shape, *(seconds(each.seconds) for each in measured)]
