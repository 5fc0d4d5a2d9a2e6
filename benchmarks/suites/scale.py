"""A hundred million rows within 2 GB a worker, and one worker against two. Needs 40 GB of disk."""

from benchmarks.bench import COPY, Data, seconds, times
from benchmarks.fronts import Call, run

HEADER = (
    "Method | 10M, 1 worker, s: | 2 workers, s: | 100M, 2 workers, s: | MB: | Error: | "
    "100M / 10M: | `verify`, s:"
)

TENTH, WHOLE = Data("numeric", 10_000_000), Data("numeric", 100_000_000)


def rows(bench):
    for method in filter(bench.wants, ["median", "mice", "knn", "auto"]):
        one, two, whole = (
            bench.ours(run(method, workers=workers, memory_limit="2GB"), data)
            for workers, data in ((1, TENTH), (2, TENTH), (2, WHOLE))
        )
        verified = bench.call(Call("verify"), "command", bench.output)  # a fault ends the suite
        yield [
            f"`{method}`",
            *(seconds(measured.seconds) for measured in (one, two, whole)),
            f"{whole.megabytes:,.0f}",
            f"{bench.error(WHOLE):.4f}",
            times(whole.seconds / two.seconds),
            seconds(verified.seconds),
        ]
    if bench.wants("copy"):
        tenth, whole = (bench.peer(COPY, data)[0] for data in (TENTH, WHOLE))
        cells = [seconds(tenth.seconds), seconds(whole.seconds), f"{whole.megabytes:,.0f}"]
        yield ["copy", "", *cells, "", times(whole.seconds / tenth.seconds), ""]
