"""The main jobs, beside the tools that people use for them today."""

from functools import partial

from benchmarks.case import Case
from benchmarks.workloads import GENERATORS

numeric = partial(Case, workload=GENERATORS["numeric"], label="numeric")
warehouse = partial(Case, workload=GENERATORS["warehouse"], label="warehouse", rows=12_000_000)
EXACT = "--method knn --set search=exact --set k=5 --set scale=false"

CASES = [
    numeric("mice", rows=1_000_000, arguments="--method mice", peer="scikit:iterative_imputer"),
    numeric("knn, exact", rows=50_000, arguments=EXACT, peer="scikit:knn_imputer"),
    numeric(
        "knn", rows=1_000_000, arguments="--method knn", peer="scikit:knn_imputer", peer_rows=50_000
    ),
    warehouse("mean, warehouse", arguments="--method mean", peer="streaming:polars_mean"),
    warehouse("median, warehouse", arguments="--method median", peer="streaming:polars_median"),
    numeric("mean", rows=10_000_000, arguments="--method mean", peer="streaming:polars_mean"),
    numeric("mice", rows=10_000_000, arguments="--method mice", peer="floors:read_and_write"),
    numeric("mice, 2 workers", rows=2_000_000, arguments="--method mice --workers 2"),
    numeric("mice, 2 workers", rows=20_000_000, arguments="--method mice --workers 2"),
    numeric("mean", rows=1_000, arguments="--method mean", peer="floors:import_pandas_and_pyarrow"),
]
