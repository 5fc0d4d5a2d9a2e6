"""Which other changes must wait for the files that are held back.

Removing a file whose rows went to a held one would lose them. Publishing a file whose rows came
from one that is kept would double them. So the blocked files are closed under both rules.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from impute_dask.incremental.changes import Changes
from impute_dask.incremental.partitions import folder_of
from impute_dask.incremental.request import Overlap


@dataclass(frozen=True)
class Blocked:
    """For each file, the partition that it is blocked by."""

    new: dict[str, str]
    old: dict[str, str]


def predecessors(
    changes: Changes,
    faulty: Mapping[str, str],
    unreadable: Collection[str],
    overlaps: Mapping[Overlap, int],
    has_key: bool,
) -> dict[str, str]:
    """The departures that these newly faulty files may replace, whatever rows they have now."""
    by_folder = {folder_of(path): cause for path, cause in faulty.items()}
    # Files directly in the input are no unit, so there a file with a sound successor is free.
    succeeded = {p for tie in overlaps if tie.new - faulty.keys() for p in tie.old}
    succeeded = set() if "" in map(folder_of, unreadable) else succeeded
    succeeded |= changes.arrivals.keys() - faulty.keys()
    robbed = _robbed(overlaps, has_key) if unreadable else set()

    found = {}
    for path in changes.departures:
        folder = folder_of(path)
        if folder in by_folder and (folder or path not in succeeded):
            found[path] = faulty.get(path, by_folder[folder])
        elif path in robbed:
            found[path] = faulty[min(unreadable)]
    return found


def _robbed(overlaps: Mapping[Overlap, int], has_key: bool) -> set[str]:
    """The departures with rows that are in no readable file, and so may be in an unreadable one.

    Without a key an updated row vanishes too, and an unknown one appears in its folder.
    """
    vanished, unknown, traced = Counter[str](), Counter[str](), set[str]()
    for tie, rows in overlaps.items():
        if tie.old and tie.new:
            traced.update(map(folder_of, tie.old))
        else:
            counts = unknown if tie.new else vanished
            counts.update(dict.fromkeys(map(folder_of, tie.old | tie.new), rows))

    def is_update(folder: str) -> bool:
        is_rewritten = folder not in traced and unknown[folder] > vanished[folder]
        return not has_key and (is_rewritten or unknown[folder] == vanished[folder])

    return {p for tie in overlaps if not tie.new for p in tie.old if not is_update(folder_of(p))}


def close(
    changes: Changes,
    blocked: Blocked,
    apart: Collection[str],
    overlaps: Mapping[Overlap, int],
    has_key: bool,
) -> Blocked:
    """`apart` are files that earlier runs held, which do not block their folders by themselves."""
    new, old = dict(blocked.new), dict(blocked.old)
    successions = {path: path for path in changes.arrivals if path in changes.departures}
    successions |= changes.renamed
    ties = [tie for tie in overlaps if tie.old and tie.new]
    ties += [
        Overlap(frozenset([before]), frozenset([after])) for after, before in successions.items()
    ]
    if not has_key:
        untraced = _untraced(changes, overlaps)
        ties.append(
            Overlap(untraced.old - {*successions.values()}, untraced.new - {*successions, *apart})
        )
    size = -1
    while size < (size := len(new) + len(old)):
        for tie in ties:
            _spread(tie.new, new, tie.old, old)
            _spread(tie.old, old, tie.new, new)
        folders = {folder_of(p): cause for p, cause in new.items() if p not in apart}
        folders |= {folder_of(p): cause for p, cause in old.items()}
        for files, own in ((changes.arrivals, new), (changes.departures, old)):
            for path in files:
                if (folder := folder_of(path)) and folder in folders:
                    own.setdefault(path, folders[folder])
    return Blocked(new, old)


def _untraced(changes: Changes, overlaps: Mapping[Overlap, int]) -> Overlap:
    """Directly in the input: the files whose rows have mostly vanished, and those with unknown
    rows. They may be the same rows with other values, such as a new time of loading."""
    balance, unknown, known = Counter[str](), set[str](), set[str]()
    for tie, rows in overlaps.items():
        balance.update(dict.fromkeys(tie.old, rows if tie.new else -rows))
        (known if tie.old else unknown).update(tie.new)
    return Overlap(
        frozenset(path for path in changes.departures if "/" not in path and balance[path] <= 0),
        frozenset(p for p in changes.arrivals if "/" not in p and (p in unknown or p not in known)),
    )


def _spread(
    these: frozenset[str], blocked: dict[str, str], those: frozenset[str], others: dict[str, str]
) -> None:
    """Rows that are equal by chance tie no file whose own folder accounts for them."""
    if causes := sorted(blocked[path] for path in these if path in blocked):
        accounted = {folder_of(path) for path in these if path not in blocked} - {""}
        for path in those:
            if folder_of(path) not in accounted:
                others.setdefault(path, causes[0])
