"""Finds the files that have left the input and whose rows have come back in others.

Taking one file for another's successor deletes it, so every one of its rows must be found again.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from impute_dask.incremental.changes import Source
from impute_dask.incremental.partitions import folder_of, partition_of
from impute_dask.incremental.request import Fault, Overlap, finding
from impute_dask.storage.output.manifest import FileEntry, HeldFile

Overlaps = Mapping[Overlap, int]


def redelivered(
    overlaps: Overlaps,
    held: Mapping[str, HeldFile],
    rows: Mapping[str, int],
    arrivals: Mapping[str, Source],
    unpublishable: Collection[str],
    has_key: bool,
    has_identifier: bool,
) -> frozenset[str]:
    """The copies of held files that new deliveries replace. One that can never be published, as
    for its repeated keys, is also replaced by a part of itself."""

    def may_replace(new: str, old: str) -> bool:
        source, file = arrivals[new], held[old]
        # But for the faulty column, tomorrow's snapshot may look just like today's.
        is_same_place = source.path == file["source"] or folder_of(old) != ""
        return source.partition == file["partition"] and (
            has_key or has_identifier or is_same_place
        )

    again, missing, parts = Counter[str](), set[str](), dict[str, set[str]]()
    for tie, count in overlaps.items():
        for old in tie.old:
            if any(may_replace(new, old) for new in tie.new):
                again[old] += count
            else:
                missing.add(old)
        for new in tie.new:
            parts[new] = parts.get(new, {old for old in held if may_replace(new, old)}) & tie.old
    trimmed = set().union(*parts.values()) & set(unpublishable)
    return frozenset(
        old
        for old in again
        if (old not in missing or old in trimmed)
        and (has_key or _are_distinct(again[old], rows[old]))
    )


def moved(
    overlaps: Overlaps, entries: Mapping[str, FileEntry], left: Collection[str], has_key: bool
) -> tuple[frozenset[str], list[Fault]]:
    """The files that seem to have expired and were compacted into other partitions. Where most of
    a file's rows were and some were not, removing it and keeping it are both wrong: a fault."""
    donors: dict[str, set[str]] = {}
    for tie in overlaps:
        for folder in map(folder_of, tie.new):
            donors.setdefault(folder, set()).update(map(folder_of, tie.old))
    # A new partition with one old partition's rows and more may be the next daily snapshot.
    grown = {folder_of(path) for tie in overlaps if not tie.old for path in tie.new}
    new = grown - set(map(folder_of, entries))
    snapshots = set() if has_key else {folder for folder in new if len(donors[folder]) == 1}

    found, incomplete, receivers = Counter[str](), set[str](), dict[str, set[str]]()
    for tie, count in overlaps.items():
        is_repeated = len(set(map(folder_of, tie.old))) > 1
        if not tie.new or is_repeated or snapshots & set(map(folder_of, tie.new)):
            incomplete |= tie.old
            continue
        for path in tie.old:
            found[path] += count
            receivers.setdefault(path, set()).update(map(partition_of, tie.new))
    traced = [
        path
        for path in left
        if found[path] and (has_key or _are_distinct(found[path], entries[path]["source"]["rows"]))
    ]
    said = (
        "It has most of the rows of {!r}, which has left the input and counts as expired. If they "
        "have moved here, `forget` that partition first, and then accept this one."
    )
    faults = [
        Fault(finding("moved", "fail", name, None, said.format(partition_of(path))))
        for path in traced
        if path in incomplete and not has_key  # with a key, its own check finds them
        for name in sorted(receivers[path])
    ]
    return frozenset(traced) - incomplete, faults


def _are_distinct(distinct: int, rows: int) -> bool:
    """Columns with few values would make any file pass for any other."""
    return 2 * distinct >= rows
