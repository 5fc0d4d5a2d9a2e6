"""Decides which partitions are held back, and which other changes must wait for them.

A hold lasts until its files change. Removing a file whose rows went to a held one would lose them,
and publishing a file whose rows came from one that is kept would duplicate them. So the blocked
files are the transitive closure under both rules.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from impute_dask.errors import InputError, quoted_list
from impute_dask.incremental.changes import FileChanges
from impute_dask.incremental.request import (
    Fault,
    Overlap,
    Request,
    ScanResults,
    folder_of,
    make_finding,
    partition_of,
)
from impute_dask.io.files import fingerprint
from impute_dask.io.manifest import CheckResult, HeldFile, Hold, Release
from impute_dask.recipe import Recipe
from impute_dask.table.paths import sorted_paths

_SETTINGS = {"outage": "outage", "sentinel": "outage", "volume": "volume"}
_SETTINGS |= {"max_filled": "max_filled", "max_unfilled": "max_unfilled"}
"""The setting that controls each check. `drift` controls all others."""
_RELEASES: list[Release] = ["accept", "refit", "repair"]
"""From the easiest to the hardest."""


@dataclass(frozen=True)
class Blocked:
    """For each blocked arrival (`new`) and departure (`old`), the partition that blocks it."""

    new: dict[str, str]
    old: dict[str, str]


@dataclass(frozen=True)
class HoldPlan:
    holds: dict[str, Hold] = field(default_factory=dict)
    blocked: Blocked = field(default_factory=lambda: Blocked({}, {}))
    accepted: frozenset[str] = frozenset()
    rechecked: dict[str, Hold] = field(default_factory=dict)
    """Earlier holds that are checked again, and whose faulty rows may now be in others."""

    @property
    def unreadable(self) -> set[str]:
        return {p for h in self.holds.values() for p, f in h["files"].items() if "unreadable" in f}


def make_hold(run: str, release: Release, checks: list[CheckResult], state: str = "") -> Hold:
    return Hold(run=run, state=state, checks=checks, release=release, files={}, keeps=[])


def is_unchanged(hold: Hold, changes: FileChanges) -> bool:
    arrivals = changes.arrivals
    return all(p in arrivals and arrivals[p].is_file(file) for p, file in hold["files"].items())


def decide(
    request: Request,
    run: str,
    changes: FileChanges,
    earlier: Mapping[str, Hold],
    deferred: Collection[str],
    scan: ScanResults,
) -> HoldPlan:
    """`deferred` are the partitions outside the range, whose changes are left to another run."""
    unchanged = {name for name, hold in earlier.items() if is_unchanged(hold, changes)}
    accepted = request.accept | {name for name in unchanged if earlier[name].get("accepted")}
    accepted |= _same_overwrite(request.accept, earlier, changes)
    valid = {
        name: hold
        for name, hold in earlier.items()
        if hold["state"] == _settings_fingerprint(request.recipe, hold["checks"])
        and name not in accepted
    }
    continued = {
        name: hold
        for name, hold in valid.items()
        if name in unchanged and not _needs_recheck(name, hold, changes)
    }
    faults = _unaccepted([*_listing_faults(changes), *scan.faults], accepted, deferred)

    held_before = {path: name for name, hold in continued.items() for path in hold["files"]}
    faulty = {
        path: partition_of(path)
        for path in changes.arrivals
        if partition_of(path) in faults and path not in held_before
    }
    unreadable = faulty.keys() & {p for fault in chain(*faults.values()) for p in fault.unreadable}
    has_key = bool(request.recipe.key)
    replaced = _predecessors(changes, faulty, unreadable, scan.overlaps, has_key)
    for name, hold in continued.items():
        replaced |= dict.fromkeys(changes.departures.keys() & hold["keeps"], name)
    deferred_new, deferred_old = (
        {path: partition_of(path) for path in files if partition_of(path) in deferred}
        for files in (changes.arrivals, changes.departures)
    )
    seeds = Blocked(deferred_new | held_before | faulty, deferred_old | replaced)
    blocked = _closure(changes, seeds, held_before, scan.overlaps, has_key)

    holds: dict[str, Hold] = {n: hold | {"files": {}, "keeps": []} for n, hold in continued.items()}
    for name in set(faulty.values()):
        holds[name] = _new_hold(request.recipe, run, faults[name], holds.get(name))
    causes = holds.keys() | (earlier.keys() & deferred)

    def hold_of(path: str, cause: str) -> Hold:
        if cause not in causes:
            raise InputError(
                f"Rows may have moved between {partition_of(path)} and {cause}, which lies outside "
                "the range. Widen the range, or run with --incremental first."
            )
        name = partition_of(path)
        return holds.setdefault(name, _waiting_hold(run, name, cause, name in accepted))

    for path in (p for p in changes.arrivals if p in blocked.new and p not in deferred_new):
        file = _held_file(path, changes, earlier)
        file |= {"unreadable": True} if path in unreadable else {}
        hold_of(path, blocked.new[path])["files"][path] = file
    for path in sorted(blocked.old.keys() - deferred_old.keys()):
        cause = blocked.old[path]
        # A file that has left the top of the input is no partition that a user would recognise.
        is_nameless = partition_of(path) == path and path not in holds and cause in holds
        keepers = [holds[cause]] if is_nameless else [hold_of(path, cause)]
        keepers += [holds[cause]] if path in replaced and cause in holds else []
        for hold in keepers:
            hold["keeps"] += [] if hold["keeps"][-1:] == [path] else [path]
    holds |= {name: earlier[name] for name in earlier.keys() & deferred}
    rechecked = {name: hold for name, hold in valid.items() if name not in continued}
    ordered = {name: holds[name] for name in sorted_paths(holds)}
    return HoldPlan(ordered, blocked, frozenset(accepted), rechecked)


def _same_overwrite(
    names: Collection[str], earlier: Mapping[str, Hold], changes: FileChanges
) -> set[str]:
    """A table without folders is overwritten as a whole, and so its fault is accepted as one."""
    if not any("/" not in path and path not in changes.arrivals for path in changes.departures):
        return set()
    faults = {
        name: (hold["run"], {(finding["check"], finding["column"]) for finding in hold["checks"]})
        for name, hold in earlier.items()
        if name in hold["files"] and hold["release"] != "wait"
    }
    accepted = [faults[name] for name in names if name in faults]
    return {name for name, fault in faults.items() if fault in accepted}


def _unaccepted(
    faults: list[Fault], accepted: Collection[str], deferred: Collection[str]
) -> dict[str, list[Fault]]:
    """The faults by partition. Accepting one partition accepts a change of the whole table."""
    is_new_table = any(fault.is_table_wide and fault.partition in accepted for fault in faults)
    by_partition: dict[str, list[Fault]] = {}
    for fault in faults:
        if fault.partition in accepted and fault.release == "repair":
            raise InputError(f"{fault.partition} cannot be accepted. {fault.finding['message']}")
        is_covered = is_new_table and fault.is_table_wide and fault.release == "refit"
        if not (is_covered or fault.partition in accepted or fault.partition in deferred):
            by_partition.setdefault(fault.partition, []).append(fault)
    return by_partition


def _needs_recheck(name: str, hold: Hold, changes: FileChanges) -> bool:
    """Whether a hold whose files are unchanged is checked again."""
    if not hold.get("recheck") and any(finding["check"] != "volume" for finding in hold["checks"]):
        return False
    has_more = name in map(folder_of, changes.arrivals.keys() - hold["files"].keys())
    if not hold.get("recheck"):
        return has_more  # a partition that was too small may be complete now
    # New files are checked without copies that nobody can repair any more.
    return not has_more or any(changes.arrivals[path].place == "input" for path in hold["files"])


def _listing_faults(changes: FileChanges) -> Iterator[Fault]:
    """The faults that the listing shows, without reading any file."""
    for path in sorted(changes.erased):
        message = f"{path!r} is back as it was before rows were erased from it. Delete those again."
        yield Fault.of("forgotten", "fail", partition_of(path), None, message)
    by_partition: dict[str, list[str]] = {}
    for path in sorted(changes.not_parquet):
        by_partition.setdefault(partition_of(path), []).append(path)
    for name, paths in by_partition.items():
        message = (
            f"Empty, or not Parquet: {quoted_list(paths)}. Write it again as Parquet, or accept "
            "the partition to go on without it."
        )
        yield Fault.of("skipped", "fail", name, None, message, unreadable=tuple(paths))


def _new_hold(recipe: Recipe, run: str, faults: list[Fault], continued: Hold | None) -> Hold:
    """A hold for the faults, merged with the partition's earlier hold if that continues."""
    checks = [*(continued["checks"] if continued else []), *(fault.finding for fault in faults)]
    checks = list({(f["check"], f["column"], f["message"]): f for f in checks}.values())
    releases = [continued["release"] if continued else "accept", *(f.release for f in faults)]
    since = min((fault.since for fault in faults if fault.since), default=run)
    release = max(releases, key=_RELEASES.index)
    hold = make_hold(since, release, checks, _settings_fingerprint(recipe, checks))
    if not (continued or all(fault.is_persistent for fault in faults)):
        hold["recheck"] = True
    samples = list(continued.get("samples", [])) if continued else []
    for fault in faults:
        samples += [fault.sample] if fault.sample and fault.sample not in samples else []
    if samples:
        hold["samples"] = samples
    return hold


def _waiting_hold(run: str, name: str, cause: str, is_accepted: bool) -> Hold:
    message = f"Rows may have moved between it and {cause}, which is held back."
    hold = make_hold(run, "wait", [make_finding("waiting", "fail", name, None, message)])
    return hold | {"waits_for": cause, "accepted": is_accepted}


def _held_file(path: str, changes: FileChanges, earlier: Mapping[str, Hold]) -> HeldFile:
    source, hold = changes.arrivals[path], earlier.get(partition_of(path))
    if hold and path in hold["files"] and source.is_file(hold["files"][path]):
        return hold["files"][path].copy()
    size, version = source.stamp
    return {"source": source.path, "size": size, "version": version, "partition": source.partition}


def _predecessors(
    changes: FileChanges,
    faulty: Mapping[str, str],
    unreadable: Collection[str],
    overlaps: Mapping[Overlap, int],
    has_key: bool,
) -> dict[str, str]:
    """The departures that these newly faulty files may replace, whatever rows they have now."""
    by_folder = {folder_of(path): cause for path, cause in faulty.items()}
    # Files directly in the input are independent, so one with a valid successor is not blocked.
    succeeded = {p for overlap in overlaps if overlap.new - faulty.keys() for p in overlap.old}
    succeeded = set() if "" in map(folder_of, unreadable) else succeeded
    succeeded |= changes.arrivals.keys() - faulty.keys()
    vanished = _with_vanished_rows(overlaps, has_key) if unreadable else set()

    causes = {}
    for path in changes.departures:
        folder = folder_of(path)
        if folder in by_folder and (folder or path not in succeeded):
            causes[path] = faulty.get(path, by_folder[folder])
        elif path in vanished:
            causes[path] = faulty[min(unreadable)]
    return causes


def _with_vanished_rows(overlaps: Mapping[Overlap, int], has_key: bool) -> set[str]:
    """The departures with rows that are in no readable file, and so may be in an unreadable one.

    Without a key an updated row vanishes too, and an unknown one appears in its folder.
    """
    vanished, unknown, traced = Counter[str](), Counter[str](), set[str]()
    for overlap, rows in overlaps.items():
        if overlap.old and overlap.new:
            traced.update(map(folder_of, overlap.old))
        else:
            counts = unknown if overlap.new else vanished
            counts.update(dict.fromkeys(map(folder_of, overlap.old | overlap.new), rows))

    def is_update(folder: str) -> bool:
        is_rewritten = folder not in traced and unknown[folder] > vanished[folder]
        return not has_key and (is_rewritten or unknown[folder] == vanished[folder])

    unmatched = (path for overlap in overlaps if not overlap.new for path in overlap.old)
    return {path for path in unmatched if not is_update(folder_of(path))}


def _closure(
    changes: FileChanges,
    blocked: Blocked,
    held_before: Collection[str],
    overlaps: Mapping[Overlap, int],
    has_key: bool,
) -> Blocked:
    """Extends `blocked` to every file that shares rows or a folder with a blocked one.

    `held_before` are files that earlier runs held, which do not block their folders by themselves.
    """
    new, old = dict(blocked.new), dict(blocked.old)
    successions = {path: path for path in changes.arrivals if path in changes.departures}
    successions |= changes.renamed
    links = [overlap for overlap in overlaps if overlap.old and overlap.new]
    links += [Overlap(frozenset([a]), frozenset([b])) for b, a in successions.items()]
    if not has_key:
        untraced = _untraced(changes, overlaps)
        vanished = untraced.old - {*successions.values()}
        links.append(Overlap(vanished, untraced.new - {*successions, *held_before}))
    size = -1
    while size < (size := len(new) + len(old)):
        for overlap in links:
            _propagate(overlap.new, new, overlap.old, old)
            _propagate(overlap.old, old, overlap.new, new)
        folders = {folder_of(p): cause for p, cause in new.items() if p not in held_before}
        folders |= {folder_of(p): cause for p, cause in old.items()}
        for files, blocked_files in ((changes.arrivals, new), (changes.departures, old)):
            for path in files:
                if (folder := folder_of(path)) and folder in folders:
                    blocked_files.setdefault(path, folders[folder])
    return Blocked(new, old)


def _untraced(changes: FileChanges, overlaps: Mapping[Overlap, int]) -> Overlap:
    """Among the files directly in the input, those whose rows have mostly vanished and those with
    unknown rows. They may be the same rows with other values, such as a new load time."""
    balance, unknown, known = Counter[str](), set[str](), set[str]()
    for overlap, rows in overlaps.items():
        balance.update(dict.fromkeys(overlap.old, rows if overlap.new else -rows))
        (known if overlap.old else unknown).update(overlap.new)
    return Overlap(
        frozenset(path for path in changes.departures if "/" not in path and balance[path] <= 0),
        frozenset(p for p in changes.arrivals if "/" not in p and (p in unknown or p not in known)),
    )


def _propagate(
    sources: frozenset[str],
    source_causes: dict[str, str],
    targets: frozenset[str],
    target_causes: dict[str, str],
) -> None:
    """Blocks the targets if a source is blocked. Rows may be equal by chance, so a target is exempt
    if an unblocked source in its own folder explains them."""
    if causes := sorted(source_causes[path] for path in sources if path in source_causes):
        explained = {folder_of(path) for path in sources if path not in source_causes} - {""}
        for path in targets:
            if folder_of(path) not in explained:
                target_causes.setdefault(path, causes[0])


def _settings_fingerprint(recipe: Recipe, findings: list[CheckResult]) -> str:
    """A fingerprint of the settings behind the findings. If it changes, the hold is rechecked."""
    names = sorted({_SETTINGS.get(finding["check"], "drift") for finding in findings})
    sentinels = [recipe.missing_values.get(finding["column"] or "") for finding in findings]
    return fingerprint([getattr(recipe.checks, n) for n in names], sentinels, recipe.aliases())
