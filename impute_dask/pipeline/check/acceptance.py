"""An acceptance stays with its rows when they are rewritten or compacted, and covers no others.

Keeps a refit from taking a filled outage for a group that never observes the column.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, Overlap, folder_of, partition_of
from impute_dask.io.manifest import FileEntry, Manifest
from impute_dask.pipeline.check.checks import BLANK
from impute_dask.pipeline.model import Model
from impute_dask.stats.structural import MIN_GROUP_ROWS, StructuralGaps
from impute_dask.table.edits import Action
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import parse

Tagged = tuple[str, str]
"""A partition, and the tag of a check."""
Trace = Callable[[Sequence[str], Sequence[str]], Mapping[Overlap, int]]
"""Gives the rows that some published files have in common with some new ones."""


def consents(entry: FileEntry) -> list[str]:
    return entry.get("accepted", [])


def blanks(entry: FileEntry) -> list[str]:
    """A column that was published blank, as from before it existed, has no outage now."""
    gaps = Counter[str | None]()
    for column, _, _, _, cells in entry["tally"]:
        gaps[column] += cells
    least = BLANK * entry["source"]["rows"]
    return [f"outage:{name}" for name in gaps if name is not None and gaps[name] >= least]


def inherited(
    plan: RunPlan,
    before: Mapping[str, FileEntry],
    filled: Sequence[FileEntry],
    faults: Iterable[Fault],
    trace: Trace,
    tags_of: Callable[[FileEntry], Collection[str]],
) -> set[Tagged]:
    """The failures that the same rows had when they were published, by `tags_of` their files."""
    if not (faults := [fault for fault in faults if fault.is_failure]):
        return set()
    known = {path: tags_of(before[path]) for path in before.keys() & {*plan.remove, *plan.write}}
    tags = {fault.tag for fault in faults}
    accepted = [(path, tag) for path, own in known.items() for tag in tags.intersection(own)]
    tags = {tag for _, tag in accepted}
    failures = {(fault.partition, fault.tag) for fault in faults if fault.tag in tags}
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
        for tag in {tag for path in tie.old for tag in known[path]}:
            moved = {partition_of(p) for p in tie.new} - set(map(folder_of, tie.old))
            covered.update({(partition, tag): count for partition in moved})
    return failures - uncovered()


def rearranged(
    plan: RunPlan, filled: Sequence[FileEntry], faults: Iterable[Fault], trace: Trace
) -> set[Tagged]:
    """The failures of partitions whose rows are all published already, and were only sorted or
    partitioned anew. `trace` must tell rows apart by the columns at fault too."""
    failures = {(f.partition, f.tag) for f in faults if f.is_failure and f.finding["column"]}
    partitions = {partition for partition, _ in failures}
    new = [path for path in plan.arrivals if partition_of(path) in partitions]
    if not (new and plan.remove):
        return set()
    rows, known = Counter[str](), Counter[str]()
    for tie, count in trace(list(plan.remove), new).items():
        rows.update(dict.fromkeys(map(partition_of, tie.new), count))
        known.update(dict.fromkeys(map(partition_of, tie.new), count * bool(tie.old)))
    cells = Counter[str]()
    for entry in filled:
        cells[partition_of(entry["path"])] += entry["source"]["rows"]
    # Where rows are mostly alike, a blank row would pass for any that was published with a gap.
    return {
        (partition, tag)
        for partition, tag in failures
        if 2 * rows[partition] >= cells[partition]
        and known[partition] >= rows[partition] * (BLANK if tag.startswith("outage:") else 1)
    }


def structural_gaps_without_outages(
    manifest: Manifest, accepted: Collection[str], earlier: Callable[[], Model | None]
) -> dict[str, list[StructuralGaps]]:
    """For each column with an outage that was filled or is `accepted` now, the blank groups that
    the earlier model knew and that are no such outage."""
    files: dict[str, list[FileEntry]] = {name: [] for name in accepted}
    for found in (found for record in manifest["accepted"] for found in record["checks"]):
        if found["check"] == "outage":
            files.setdefault(str(found["column"]), [])
    for entry in manifest["files"]:
        for column, outcome, _, _, cells in entry["tally"]:
            is_filled = outcome == Action.FILLED and cells >= max(
                BLANK * entry["source"]["rows"], MIN_GROUP_ROWS
            )
            if is_filled or f"outage:{column}" in entry.get("accepted", ()):
                files.setdefault(str(column), []).append(entry)
    if not files or (model := earlier()) is None:
        return {name: [] for name in files}
    return {
        name: [_without(blank, own, model) for blank in model.structural_by_column.get(name, [])]
        for name, own in files.items()
    }


def _without(blank: StructuralGaps, entries: Sequence[FileEntry], model: Model) -> StructuralGaps:
    """Without the groups that are these files' partitions."""
    types, groups = [model.columns[key].type for key in blank.by], []
    for texts in {tuple(entry["partition"].get(key) for key in blank.by) for entry in entries}:
        if None not in texts:
            groups.append(hash_rows(list(map(parse, texts, types)), 1)[0])
    return replace(blank, groups=np.setdiff1d(blank.groups, np.array(groups, np.uint64)))
