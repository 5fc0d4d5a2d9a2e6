"""Carries accepted failures over to later runs.

An acceptance stays with its rows when they are rewritten or compacted, and covers no others. A
refit must not mistake a filled outage for a structural gap.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import (
    Fault,
    Overlap,
    folder_of,
    partition_of,
    rows_by_partition,
)
from impute_dask.io.manifest import FileEntry, Manifest
from impute_dask.pipeline.check.checks import OUTAGE_SHARE
from impute_dask.pipeline.model import Model
from impute_dask.stats.structural import MIN_GROUP_ROWS, StructuralGaps
from impute_dask.table.edits import Action
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import parse

PartitionTag = tuple[str, str]
"""A partition, and the tag of a check."""
Trace = Callable[[Sequence[str], Sequence[str]], Mapping[Overlap, int]]
"""Gives the rows that some published files have in common with some new ones."""


def accepted_tags(entry: FileEntry) -> list[str]:
    return entry.get("accepted", [])


def outage_tags(entry: FileEntry) -> list[str]:
    """The outages that the file was published with, as from before a column existed."""
    gaps = Counter[str | None]()
    for column, _, _, _, cells in entry["tally"]:
        gaps[column] += cells
    threshold = OUTAGE_SHARE * entry["source"]["rows"]
    return [f"outage:{name}" for name in gaps if name is not None and gaps[name] >= threshold]


def inherited(
    plan: RunPlan,
    before: Mapping[str, FileEntry],
    filled: Sequence[FileEntry],
    faults: Iterable[Fault],
    trace: Trace,
    tags_of: Callable[[FileEntry], Collection[str]],
) -> set[PartitionTag]:
    """The failures that the same rows already had when published, according to `tags_of`."""
    if not (faults := [fault for fault in faults if fault.is_failure]):
        return set()
    known = {path: tags_of(before[path]) for path in before.keys() & {*plan.remove, *plan.write}}
    tags = {fault.tag for fault in faults}
    accepted = [(path, tag) for path, item in known.items() for tag in tags.intersection(item)]
    tags = {tag for _, tag in accepted}
    failures = {(fault.partition, fault.tag) for fault in faults if fault.tag in tags}
    rows, covered = rows_by_partition(filled), Counter[PartitionTag]()
    for path, tag in accepted:
        # A file directly in the input shares its partition with no successor but by chance.
        if folder_of(path) or path in plan.keep:
            covered[partition_of(path), tag] += before[path]["source"]["rows"]

    def uncovered() -> set[PartitionTag]:
        return {item for item in failures if covered[item] < OUTAGE_SHARE * rows[item[0]]}

    partitions = {partition for partition, _ in uncovered()}
    old = sorted({path for path, _ in accepted if path in plan.remove})
    new = [path for path in plan.arrivals if partition_of(path) in partitions]
    for overlap, count in trace(old, new).items() if old and new else ():
        for tag in {tag for path in overlap.old for tag in known[path]}:
            moved = {partition_of(p) for p in overlap.new} - set(map(folder_of, overlap.old))
            covered.update({(partition, tag): count for partition in moved})
    return failures - uncovered()


def rearranged(
    plan: RunPlan, filled: Sequence[FileEntry], faults: Iterable[Fault], trace: Trace
) -> set[PartitionTag]:
    """The failures of partitions whose rows are all published already, and were only sorted or
    partitioned anew. `trace` must tell rows apart by the columns at fault too."""
    failures = {(f.partition, f.tag) for f in faults if f.is_failure and f.finding["column"]}
    partitions = {partition for partition, _ in failures}
    new = [path for path in plan.arrivals if partition_of(path) in partitions]
    if not (new and plan.remove):
        return set()
    rows, known = Counter[str](), Counter[str]()
    for overlap, count in trace(list(plan.remove), new).items():
        rows.update(dict.fromkeys(map(partition_of, overlap.new), count))
        known.update(dict.fromkeys(map(partition_of, overlap.new), count * bool(overlap.old)))
    total_rows = rows_by_partition(filled)
    # Where rows are mostly duplicates, a row with a gap would match any published one with a gap.
    return {
        (partition, tag)
        for partition, tag in failures
        if 2 * rows[partition] >= total_rows[partition]
        and known[partition] >= rows[partition] * (OUTAGE_SHARE if tag.startswith("outage:") else 1)
    }


def structural_gaps_without_outages(
    manifest: Manifest, accepted: Collection[str], earlier: Callable[[], Model | None]
) -> dict[str, list[StructuralGaps]]:
    """For each column with an outage that was filled or is `accepted` now, the structural gaps that
    the earlier model knew and that are not such an outage."""
    files: dict[str, list[FileEntry]] = {name: [] for name in accepted}
    for finding in (finding for record in manifest["accepted"] for finding in record["checks"]):
        if finding["check"] == "outage":
            files.setdefault(str(finding["column"]), [])
    for entry in manifest["files"]:
        for column, outcome, _, _, cells in entry["tally"]:
            threshold = max(OUTAGE_SHARE * entry["source"]["rows"], MIN_GROUP_ROWS)
            is_filled = outcome == Action.FILLED and cells >= threshold
            if is_filled or f"outage:{column}" in entry.get("accepted", ()):
                files.setdefault(str(column), []).append(entry)
    if not files or (model := earlier()) is None:
        return {name: [] for name in files}
    known = model.structural_by_column
    return {
        name: [_without_partitions(gaps, entries, model) for gaps in known.get(name, [])]
        for name, entries in files.items()
    }


def _without_partitions(
    gaps: StructuralGaps, entries: Sequence[FileEntry], model: Model
) -> StructuralGaps:
    """Without the groups that are these files' partitions."""
    types, groups = [model.columns[key].type for key in gaps.by], []
    for texts in {tuple(entry["partition"].get(key) for key in gaps.by) for entry in entries}:
        if None not in texts:
            groups.append(hash_rows(list(map(parse, texts, types)), 1)[0])
    return replace(gaps, groups=np.setdiff1d(gaps.groups, np.array(groups, np.uint64)))
