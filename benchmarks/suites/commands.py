"""The commands other than `run`, on the warehouse and on its `mice` output."""

import shutil
from functools import partial

from benchmarks.bench import Data, seconds
from benchmarks.fronts import FLOWS, FRONTS, Call, run
from benchmarks.suites.methods import SIZES

HEADER = "Command | 1,000 rows: | 100,000: | 10,000,000: | MB:"

CELL = {"column": "amount0", "file": "day=2026-01-01/part-0.parquet", "row": 500}


def _calls(source, output, new):
    return {
        "profile": (Call("profile"), source),
        "evaluate": (Call("evaluate", {"method": ["mean", "mice", "knn"]}), source),
        "fit": (Call("fit", {"method": "mice"}), source, new),
        "run --model": (Call("run", {"model": output / "model"}), source, new),
        "run, nothing changed": (run("mice"), source, output),
        "audit, one cell": (Call("audit", CELL), output),
        "verify": (Call("verify"), output),
        "restore": (Call("restore"), output, new),
        "reprocess": (Call("reprocess"), source, output),
    }


def rows(bench):
    new, found = bench.folder / "new", {}
    remove = partial(shutil.rmtree, new, ignore_errors=True)
    for data in (Data("warehouse", size) for size in SIZES):
        bench.ours(run("mice"), data)
        for name, (call, *places) in _calls(bench.input(data), bench.output, new).items():
            if bench.wants(name):
                fronts = FRONTS if call.command in FLOWS else FRONTS[:2]
                measured = [bench.call(call, front, *places, before=remove) for front in fronts]
                found.setdefault(name, []).append(measured)
    remove()
    for name, sizes in found.items():
        cells = [" / ".join(seconds(each.seconds) for each in fronts) for fronts in sizes]
        yield [name, *cells, f"{sizes[-1][0].megabytes:,.0f}"]
