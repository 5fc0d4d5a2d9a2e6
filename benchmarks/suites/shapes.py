"""Other fronts, the default method, and shapes that nothing was tuned to."""

from functools import partial

from benchmarks.case import Case
from benchmarks.workloads import GENERATORS

FLOOR = "floors:read_and_write"


def case(method: str, label: str, rows: int, note: str = "", **options) -> Case:
    name, options = f"{method}, {note or label}", {"peer": FLOOR} | options
    return Case(name, GENERATORS[label], rows, f"--method {method}", label=label, **options)


fronts = partial(case, "mice", "numeric")
CASES = [
    *(fronts(rows, "command", peer="fronts:python_run") for rows in (1_000, 1_000_000)),
    fronts(1_000_000, "command", peer="fronts:python_impute"),
    case("mice --prefect", "numeric", 1_000_000, peer=None),
    *(case("auto", "numeric", rows) for rows in (1_000, 100_000, 1_000_000)),
    *(
        case(method, label, rows)
        for label, rows in (("wide", 100_000), ("strings", 1_000_000), ("sparse", 1_000_000))
        for method in ("median", "mice", "knn")
    ),
    case("mean", "numeric", 500_000, "5,000 files", file_rows=100),
    case("mean", "numeric", 5_000_000, "one file", file_rows=5_000_000),
]
