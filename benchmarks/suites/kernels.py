"""The two kernels that replace a library call, each beside the calls that it replaces."""

import timeit
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from impute_dask.parquet.encoding import encode_runs
from impute_dask.parquet.footer import Footer
from impute_dask.stats.sorting import stable_order

HEADER = "Kernel | Rows: | Ours, ms: | Fastest library, ms: | Which"

AUDIT_COLUMNS = ["file", "run", "column", "action", "method", "was", "reason", "step"]
RUNS = 20


def rows(bench):
    rng = np.random.default_rng(bench.seed)
    for size in (1_000, 1_000_000):
        for name, contenders in (("sort by series and time", sorts), ("audit runs", encoders)):
            if bench.wants(name):
                times = {
                    who: 1000 * min(timeit.repeat(call, number=1, repeat=2 * bench.repeats))
                    for who, call in contenders(size, rng).items()
                }
                ours, peer = times.pop("ours"), min(times, key=times.get)
                yield [name, f"{size:,}", f"{ours:.2f}", f"{times[peer]:.2f}", peer]


def sorts(size, rng):
    series, time = rng.integers(0, 1000, size, np.uint16), rng.integers(0, 10**9, size)
    table, keys = pa.table({"s": series, "t": time}), [("s", "ascending"), ("t", "ascending")]
    return {
        "ours": partial(stable_order, series, time),
        "numpy.lexsort": partial(np.lexsort, (time, series)),
        "pyarrow.compute.sort_indices": partial(pc.sort_indices, table, keys),
    }


def encoders(size, rng):
    """The audit's columns that hold one value for each filled column of a batch."""
    words = [f"value {i}" for i in range(RUNS)]
    runs = [(word.encode(), size // RUNS) for word in words]
    columns = Footer.of(pa.schema(dict.fromkeys(AUDIT_COLUMNS, pa.string()))).columns

    def with_pyarrow():
        codes = np.repeat(np.arange(RUNS, dtype=np.int32), size // RUNS)
        cells = pa.DictionaryArray.from_arrays(codes, words, safe=False)
        table = pa.table(dict.fromkeys(AUDIT_COLUMNS, cells))
        pq.write_table(table, pa.BufferOutputStream(), compression="none")

    return {
        "ours": lambda: [encode_runs(runs, column.leaves[0]) for column in columns.values()],
        "pyarrow.parquet.write_table": with_pyarrow,
    }
