"""An acceptance stays with its rows when they are rewritten or compacted, and covers no others."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from impute_dask.incremental.partitions import folder_of, partition_of
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, Overlap
from impute_dask.pipeline.checking.checks import BLANK
from impute_dask.storage.output.manifest import FileEntry

Tagged = tuple[str, str]
"""A partition, and the tag of a check."""
Trace = Callable[[Sequence[str], Sequence[str]], Mapping[Overlap, int]]
"""Gives the rows that some published files have in common with some new ones."""


def inherited(
    plan: RunPlan,
    before: Mapping[str, FileEntry],
    filled: Sequence[FileEntry],
    faults: Iterable[Fault],
    trace: Trace,
) -> set[Tagged]:
    """The failures that were accepted when the same rows were in other files."""
    accepted = [
        (path, tag)
        for path in before.keys() & {*plan.remove, *plan.write}
        for tag in before[path].get("accepted", [])
    ]
    tags = {tag for _, tag in accepted}
    failures = {(f.partition, f.tag) for f in faults if f.is_failure and f.tag in tags}
    rows, covered = Counter[str](), Counter[Tagged]()
    for entry in filled:
        rows[partition_of(entry["path"])] += entry["source"]["rows"]
    for path, tag in accepted:
        # A file directly in the input shares its partition with no successor but by chance.
        if folder_of(path) or path in plan.keep:
            covered[partition_of(path), tag] += before[path]["source"]["rows"]

    def uncovered() -> set[Tagged]:
        return {own for own in failures if covered[own] < BLANK * rows[own[0]]}

    partitions = {partition for partition, _ in uncovered()}
    old = sorted({path for path, _ in accepted if path in plan.remove})
    new = [path for path in plan.arrivals if partition_of(path) in partitions]
    for tie, count in trace(old, new).items() if old and new else ():
        for tag in {tag for path in tie.old for tag in before[path]["accepted"]}:
            moved = {partition_of(p) for p in tie.new} - set(map(folder_of, tie.old))
            covered.update({(partition, tag): count for partition in moved})
    return failures - uncovered()
