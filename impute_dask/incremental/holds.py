"""Which other changes must wait for the files that are held back.

Removing a file whose rows went to a held one would lose them. Publishing a file whose rows came
from one that is kept would double them. So the blocked files are closed under both rules.

Decides which partitions are held back, and keeps a hold until its files change.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from impute_dask.errors import InputError, quoted_list
from impute_dask.incremental.changes import FileChanges
from impute_dask.incremental.request import (
    Evidence,
    Fault,
    Overlap,
    Request,
    finding,
    folder_of,
    partition_of,
)
from impute_dask.io.files import fingerprint
from impute_dask.io.listing import natural
from impute_dask.io.manifest import Finding, HeldFile, Hold, Release
from impute_dask.recipe import Recipe


@dataclass(frozen=True)
class Blocked:
    """For each file, the partition that it is blocked by."""

    new: dict[str, str]
    old: dict[str, str]


def predecessors(
    changes: FileChanges,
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
    changes: FileChanges,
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


def _untraced(changes: FileChanges, overlaps: Mapping[Overlap, int]) -> Overlap:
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


_SETTINGS = {"outage": "outage", "sentinel": "outage", "volume": "volume"}
_SETTINGS |= {"max_filled": "max_filled", "max_unfilled": "max_unfilled"}
"""The setting behind each check. All others are checks of drift."""
_RELEASES: list[Release] = ["accept", "refit", "repair"]


@dataclass(frozen=True)
class Holding:
    holds: dict[str, Hold] = field(default_factory=dict)
    blocked: Blocked = field(default_factory=lambda: Blocked({}, {}))
    accepted: frozenset[str] = frozenset()
    lapsed: dict[str, Hold] = field(default_factory=dict)
    """Earlier holds that are checked again, and whose faulty rows may now be in others."""


def state_of(recipe: Recipe, findings: list[Finding]) -> str:
    """Changing one of these settings makes the next run check the files again."""
    names = sorted({_SETTINGS.get(found["check"], "drift") for found in findings})
    sentinels = [recipe.missing_values.get(found["column"] or "") for found in findings]
    return fingerprint([getattr(recipe.checks, n) for n in names], sentinels, recipe.aliases())


def is_unchanged(hold: Hold, changes: FileChanges) -> bool:
    arrivals = changes.arrivals
    return all(p in arrivals and arrivals[p].is_file(file) for p, file in hold["files"].items())


def decide(
    request: Request,
    run: str,
    changes: FileChanges,
    earlier: Mapping[str, Hold],
    deferred: Collection[str],
    evidence: Evidence,
) -> Holding:
    """`deferred` are the partitions outside the range, whose changes are left to another run."""
    unchanged = {name for name, hold in earlier.items() if is_unchanged(hold, changes)}
    accepted = request.accept | {name for name in unchanged if earlier[name].get("accepted")}
    accepted |= _same_rewrite(request.accept, earlier, changes)
    valid = {
        name: hold
        for name, hold in earlier.items()
        if hold["state"] == state_of(request.recipe, hold["checks"]) and name not in accepted
    }
    standing = {
        name: hold
        for name, hold in valid.items()
        if name in unchanged and not _is_due(name, hold, changes)
    }
    faults = _unaccepted([*_evident_faults(changes), *evidence.faults], accepted, deferred)

    apart = {path: name for name, hold in standing.items() for path in hold["files"]}
    faulty = {
        path: partition_of(path)
        for path in changes.arrivals
        if partition_of(path) in faults and path not in apart
    }
    unreadable = faulty.keys() & {p for own in faults.values() for f in own for p in f.unreadable}
    has_key = bool(request.recipe.key)
    replaced = predecessors(changes, faulty, unreadable, evidence.overlaps, has_key)
    for name, hold in standing.items():
        replaced |= dict.fromkeys(changes.departures.keys() & hold["keeps"], name)
    later_new, later_old = (
        {path: partition_of(path) for path in files if partition_of(path) in deferred}
        for files in (changes.arrivals, changes.departures)
    )
    seeds = Blocked(later_new | apart | faulty, later_old | replaced)
    blocked = close(changes, seeds, apart, evidence.overlaps, has_key)

    holds: dict[str, Hold] = {n: hold | {"files": {}, "keeps": []} for n, hold in standing.items()}
    for name in set(faulty.values()):
        holds[name] = _hold(request.recipe, run, faults[name], holds.get(name))
    causes = holds.keys() | (earlier.keys() & deferred)

    def hold_of(path: str, cause: str) -> Hold:
        if cause not in causes:
            raise InputError(
                f"Rows may have moved between {partition_of(path)} and {cause}, which lies outside "
                "the range. Widen the range, or run with --incremental first."
            )
        name = partition_of(path)
        return holds.setdefault(name, _wait(run, name, cause, name in accepted))

    for path in (
        path for path in changes.arrivals if path in blocked.new and path not in later_new
    ):
        file = _held_file(path, changes, earlier)
        file |= {"unreadable": True} if path in unreadable else {}
        hold_of(path, blocked.new[path])["files"][path] = file
    for path in sorted(blocked.old.keys() - later_old.keys()):
        cause = blocked.old[path]
        # A file that has left from directly in the input is no partition that anyone would know.
        is_nameless = partition_of(path) == path and path not in holds and cause in holds
        keepers = [holds[cause]] if is_nameless else [hold_of(path, cause)]
        keepers += [holds[cause]] if path in replaced and cause in holds else []
        for hold in keepers:
            hold["keeps"] += [path] * (hold["keeps"][-1:] != [path])
    holds |= {name: earlier[name] for name in earlier.keys() & deferred}
    lapsed = {name: hold for name, hold in valid.items() if name not in standing}
    ordered = {name: holds[name] for name in sorted(holds, key=natural)}
    return Holding(ordered, blocked, frozenset(accepted), lapsed)


def _same_rewrite(
    names: Collection[str], earlier: Mapping[str, Hold], changes: FileChanges
) -> set[str]:
    """A table without folders is overwritten as a whole, and so its fault is accepted as one."""
    if not any("/" not in path and path not in changes.arrivals for path in changes.departures):
        return set()
    faults = {
        name: (hold["run"], {(found["check"], found["column"]) for found in hold["checks"]})
        for name, hold in earlier.items()
        if name in hold["files"] and hold["release"] != "wait"
    }
    accepted = [faults[name] for name in names if name in faults]
    return {name for name, own in faults.items() if own in accepted}


def _unaccepted(
    faults: list[Fault], accepted: Collection[str], deferred: Collection[str]
) -> dict[str, list[Fault]]:
    """By partition. A change of the whole table is accepted in any one of its partitions."""
    is_new_table = any(fault.is_table_wide and fault.partition in accepted for fault in faults)
    found: dict[str, list[Fault]] = {}
    for fault in faults:
        if fault.partition in accepted and fault.release == "repair":
            raise InputError(f"{fault.partition} cannot be accepted. {fault.finding['message']}")
        is_covered = is_new_table and fault.is_table_wide and fault.release == "refit"
        if not (is_covered or fault.partition in accepted or fault.partition in deferred):
            found.setdefault(fault.partition, []).append(fault)
    return found


def _is_due(name: str, hold: Hold, changes: FileChanges) -> bool:
    """Whether a hold whose files are unchanged is checked again."""
    if not hold.get("recheck") and any(found["check"] != "volume" for found in hold["checks"]):
        return False
    has_more = any(
        folder_of(path) == name for path in changes.arrivals.keys() - hold["files"].keys()
    )
    if not hold.get("recheck"):
        return has_more  # a partition that was too small may be complete now
    # New files are checked without copies that nobody can repair any more.
    return not has_more or any(changes.arrivals[path].place == "input" for path in hold["files"])


def _evident_faults(changes: FileChanges) -> Iterator[Fault]:
    """Those that the listing shows."""
    for path in sorted(changes.erased):
        said = f"{path!r} is back as it was before rows were erased from it. Delete those again."
        yield Fault(finding("forgotten", "fail", partition_of(path), None, said))
    by_partition: dict[str, list[str]] = {}
    for path in sorted(changes.not_parquet):
        by_partition.setdefault(partition_of(path), []).append(path)
    for name, paths in by_partition.items():
        said = (
            f"Empty, or not Parquet: {quoted_list(paths)}. Write it again as Parquet, or accept the "
            "partition to go on without it."
        )
        yield Fault(finding("skipped", "fail", name, None, said), unreadable=tuple(paths))


def _hold(recipe: Recipe, run: str, faults: list[Fault], standing: Hold | None) -> Hold:
    """With the findings of the partition's files that were held before, if those still are."""
    checks = [*(standing["checks"] if standing else []), *(fault.finding for fault in faults)]
    checks = list({(f["check"], f["column"], f["message"]): f for f in checks}.values())
    releases = [standing["release"] if standing else "accept", *(f.release for f in faults)]
    hold: Hold = {
        "run": min((fault.since for fault in faults if fault.since), default=run),
        "state": state_of(recipe, checks),
        "checks": checks,
        "release": max(releases, key=_RELEASES.index),
        "files": {},
        "keeps": [],
    }
    if not (standing or all(fault.is_lasting for fault in faults)):
        hold["recheck"] = True
    samples = list(standing.get("samples", [])) if standing else []
    for fault in faults:
        samples += [fault.sample] if fault.sample and fault.sample not in samples else []
    if samples:
        hold["samples"] = samples
    return hold


def _wait(run: str, name: str, cause: str, is_accepted: bool) -> Hold:
    said = f"Rows may have moved between it and {cause}, which is held back."
    return {
        "run": run,
        "state": "",
        "checks": [finding("waiting", "fail", name, None, said)],
        "release": "wait",
        "waits_for": cause,
        "accepted": is_accepted,
        "files": {},
        "keeps": [],
    }


def _held_file(path: str, changes: FileChanges, earlier: Mapping[str, Hold]) -> HeldFile:
    source, hold = changes.arrivals[path], earlier.get(partition_of(path))
    if hold and path in hold["files"] and source.is_file(hold["files"][path]):
        return hold["files"][path].copy()
    size, version = source.stamp
    return {"source": source.path, "size": size, "version": version, "partition": source.partition}
