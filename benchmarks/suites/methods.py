"""Every method at three sizes, through each interface, beside its usual Python peer."""

from benchmarks.bench import COPY, Data, seconds, times
from benchmarks.fronts import FRONTS, run

SIZES = [1_000, 100_000, 10_000_000]
HEADER = (
    "Method | Data | 1,000 rows: | 100,000: | 10,000,000: | MB: | Over a copy: | Peer | "
    "Peer's time / ours:"
)

SERIES = {"by": "sensor", "order_by": "at"}
ALL = SIZES[-1]
_SHOWS_THE_FRONT = 20
"""In seconds. A longer run varies by more than its interface costs."""

# Our call, the workload, the peer, and the largest size at which the peer is run.
JOBS = [
    (run("mean"), "warehouse", "streaming:polars_mean", ALL),
    (run("median"), "warehouse", "streaming:polars_median", ALL),
    (run("mode"), "warehouse", "streaming:polars_mode", ALL),
    (run("min"), "warehouse", "streaming:polars_min", ALL),
    (run("constant", {"value": 0}), "warehouse", "streaming:polars_zero", ALL),
    (run("copy", {"columns": "amount0", "from": "amount3"}), "warehouse", "frames:fillna", ALL),
    (run("random"), "warehouse", "frames:sample", ALL),
    (run("drop_rows"), "warehouse", "frames:dropna", ALL),
    (run("drop_columns"), "warehouse", "frames:dropna_columns", ALL),
    (run("hot_deck", {"by": "sensor"}), "sensors", "frames:sample_by_group", ALL),
    (run("locf", SERIES), "sensors", "frames:ffill", ALL),
    (run("nocb", SERIES), "sensors", "frames:bfill", ALL),
    (run("interpolate", SERIES), "sensors", "frames:interpolate", ALL),
    (run("moving_window", SERIES), "sensors", "frames:rolling", ALL),
    (run("oversample", target="label"), "labelled", "imbalanced:random_over_sampler", ALL),
    (run("undersample", target="label"), "labelled", "imbalanced:random_under_sampler", ALL),
    (run("smote", target="label"), "labelled", "imbalanced:smote", 100_000),
    (run("regression"), "numeric", "scikit:iterative_imputer_once", 100_000),
    (run("mice"), "numeric", "scikit:iterative_imputer", 100_000),
    (run("em"), "numeric", "matrices:impyute_em", 1_000),
    (run("knn"), "numeric", "scikit:knn_imputer", 1_000),
    (run("fuzzy_kmeans"), "numeric", "matrices:skfuzzy_cmeans", 100_000),
    (run("soft_impute"), "numeric", "matrices:fancyimpute_soft_impute", 100_000),
    (run("iterative_svd"), "numeric", "matrices:fancyimpute_iterative_svd", 100_000),
    (run("matrix_factorization"), "numeric", "matrices:fancyimpute_matrix_factorization", 1_000),
    (run("nuclear_norm"), "numeric", "matrices:fancyimpute_soft_impute", 100_000),
    (run("auto"), "numeric", "scikit:iterative_imputer", 100_000),
    (run("boost"), "numeric", "scikit:iterative_boosting", 100_000),
    (run("missforest"), "numeric", "scikit:iterative_forest", 1_000),
    (run("neural"), "numeric", "scikit:iterative_network", 1_000),
    (run("vote"), "numeric", "", 0),
]


def rows(bench):
    for call, workload, peer, most in (j for j in JOBS if bench.wants(j[0].options["method"])):
        cells, ratios = [f"`{call.options['method']}`", workload], []
        for data in (Data(workload, size) for size in SIZES):
            ours = [bench.ours(call, data)]
            if ours[0].seconds < _SHOWS_THE_FRONT:
                ours += [bench.ours(call, data, front) for front in FRONTS[1:]]
            cells.append(" / ".join(seconds(measured.seconds) for measured in ours))
            if data.rows <= most:
                ratios.append(times(bench.peer(peer, data)[0].seconds / ours[0].seconds))
        over_copy = times(ours[0].seconds / bench.peer(COPY, data)[0].seconds)
        name = peer.replace("frames:", "pandas_").rpartition(":")[2]
        yield [*cells, f"{ours[0].megabytes:,.0f}", over_copy, name, " / ".join(ratios)]
