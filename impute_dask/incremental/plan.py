"""`plan`: the pure function that decides what any kind of run does to an output."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from impute_dask.errors import InputError, quoted_list
from impute_dask.incremental import holds, refusals
from impute_dask.incremental.changes import FileChanges, FileSource, Policy, Removal, compare
from impute_dask.incremental.holds import Blocked, HoldPlan, make_hold
from impute_dask.incremental.request import (
    Request,
    ScanResults,
    folder_of,
    in_range,
    make_finding,
    partition_of,
)
from impute_dask.io.listing import Listing
from impute_dask.io.manifest import CheckResult, FileEntry, Hold, Manifest, held_files
from impute_dask.table.paths import sorted_paths


@dataclass(frozen=True)
class RunPlan:
    """Files are named by their path in the output. Each published one is kept or removed."""

    changes: FileChanges
    sources: dict[str, FileSource]
    """Where to read each file of the table as it will be after the run, in file order."""
    keep: dict[str, FileEntry]
    """The published files whose rows stay."""
    remove: dict[str, Removal]
    write: frozenset[str]
    """New files, and kept ones that are filled again."""
    fit: tuple[str, ...] | None
    """The files that a new model is fitted on."""
    hold_plan: HoldPlan = field(default_factory=HoldPlan)
    findings: list[CheckResult] = field(default_factory=list)
    erases_from: int | None = None
    """The models of this commit and of later ones may hold erased rows, and are deleted."""
    is_incremental: bool = False
    """Whether a fault holds back its partition, rather than the whole run."""
    keeps_copies: bool = False
    """Whether held files are copied to the output, because the input will not keep them."""

    @property
    def holds(self) -> dict[str, Hold]:
        return self.hold_plan.holds

    @property
    def arrivals(self) -> list[str]:
        """The files that are published for the first time."""
        return [path for path in self.sources if path in self.write and path not in self.keep]

    @property
    def writes_all(self) -> bool:
        return self.write >= self.keep.keys() & self.sources.keys()

    def with_refills(self, paths: Iterable[str]) -> Self:
        """The plan with these kept files filled again. A lost one is marked for later."""
        paths = self.keep.keys() & set(paths)
        lost = paths - self.sources.keys()
        keep = self.keep | {path: self.keep[path] | {"outdated": True} for path in lost}
        return replace(self, write=self.write | (paths & self.sources.keys()), keep=keep)


def plan(
    request: Request,
    listing: Listing,
    manifest: Manifest | None,
    scan: ScanResults | None = None,
    run: str = "",
) -> RunPlan:
    """Raises `InputError` or `CheckError` where no plan would keep every row exactly once."""
    scan = scan or ScanResults()
    changes = _with_successors(compare(request, listing, manifest, scan.lost), scan)
    entries = {entry["path"]: entry for entry in manifest["files"]} if manifest else {}
    if request.command == "forget":
        assert manifest is not None
        return _plan_erasure(request, manifest, changes, entries, scan)
    policy = Policy.of(request, listing, manifest)
    refusals.refuse_unsafe(request, listing, manifest, changes, policy)
    is_incremental = request.command == "incremental" or (
        request.command == "reprocess" and bool(manifest and manifest["incremental"])
    )

    # Which changes go ahead.
    paths = entries.keys() | changes.arrivals.keys()
    wanted = in_range(paths, request.start, request.end)
    deferred = set(map(partition_of, paths - wanted)) - set(map(partition_of, wanted))
    hold_plan = _plan_holds(request, run, manifest, changes, deferred, scan)
    remove = {p: why for p, why in changes.departures.items() if p not in hold_plan.blocked.old}
    keep = {path: _refreshed(e, changes) for path, e in entries.items() if path not in remove}
    if hold_plan.unreadable:
        keep |= {p: entries[p] for p in keep.keys() & changes.expired}  # it may have their rows
    new = {p: source for p, source in changes.arrivals.items() if p not in hold_plan.blocked.new}

    # Which of the kept files are damaged or lost.
    damaged, findings = _damaged_files(keep, scan.lost), list(changes.findings)
    sources = _kept_sources(keep, changes, damaged)
    lost = sorted(damaged - sources.keys())
    for path in (path for path in lost if partition_of(path) in request.accept):
        remove[path], entry = "lost", keep.pop(path)
        if f"data/{path}" not in scan.lost:  # only the record of its fills is lost
            new[path] = replace(FileSource.published(entry), place="data")
    earlier, undecided = manifest["held"] if manifest else {}, keep.keys() & lost
    all_holds = _with_losses(hold_plan.holds, sorted(undecided), earlier, run)
    hold_plan = replace(hold_plan, holds=all_holds)
    if rewritten := sorted(damaged & sources.keys()):
        names = quoted_list(rewritten)
        message = f"Files were missing from the output, and are written again: {names}."
        findings.append(make_finding("lost", "warn", None, None, message))

    # Which files are written.
    published = set(map(partition_of, new))
    needs_refit = any(f.release == "refit" and f.partition in published for f in scan.faults)
    is_done = request.command == "run" and _is_done(request, listing, manifest, changes, scan)
    if (request.command == "run" and not is_done) or request.overwrite or needs_refit:
        write = set(sources)
    else:
        write = {path for path in sources if path in damaged or keep[path].get("outdated")}
        write |= wanted & sources.keys() if request.command == "reprocess" else set()
    sources |= new
    if not is_incremental and not hold_plan.blocked.old:
        sources = changes.arrivals | sources  # a model learns from outside the range too
    sources = {path: sources[path] for path in sorted_paths(sources)}

    # Which model fills them.
    erases_from = fit = None
    if is_incremental and manifest and not request.has_model:
        erases_from = _deleted_from_model(manifest, entries, remove, new, scan)
    if (request.fits and not is_done) or needs_refit or erases_from is not None:
        fit = _training_files(request, manifest, sources)
    return RunPlan(
        changes=changes,
        sources=sources,
        keep=keep,
        remove=remove,
        write=frozenset(write | new.keys()),
        fit=fit,
        hold_plan=hold_plan,
        findings=findings,
        erases_from=erases_from,
        is_incremental=is_incremental,
        keeps_copies=is_incremental and "keep" in policy,
    )


def fit_from(request: Request, manifest: Manifest | None) -> str | None:
    """The first partition that a new model learns from: as requested, or as for the last model."""
    if request.fits or manifest is None:
        return request.fit_from
    return manifest["models"][manifest["model"]].get("fit_from")


def _training_files(
    request: Request, manifest: Manifest | None, paths: Collection[str]
) -> tuple[str, ...]:
    try:
        recent = in_range(paths, fit_from(request, manifest), None)
    except InputError:
        if request.fits:
            raise
        return tuple(paths)  # the partitions that an earlier run named have gone
    return tuple(path for path in paths if path in recent)


def _with_successors(changes: FileChanges, scan: ScanResults) -> FileChanges:
    """Applies the redeliveries and moves that tracing rows has found."""
    arrivals = {p: s for p, s in changes.arrivals.items() if p not in scan.superseded}
    message = "Its held files were delivered again, and their copies are discarded."
    names = sorted(set(map(partition_of, scan.superseded)))
    notices = [make_finding("repeated", "warn", name, None, message) for name in names]
    findings = changes.findings + notices
    departures: dict[str, Removal] = dict.fromkeys(sorted(scan.moved), "replaced")
    departures |= changes.departures
    return replace(changes, arrivals=arrivals, departures=departures, findings=findings)


def _plan_holds(
    request: Request,
    run: str,
    manifest: Manifest | None,
    changes: FileChanges,
    deferred: set[str],
    scan: ScanResults,
) -> HoldPlan:
    earlier = _without_losses(manifest["held"]) if manifest else {}
    if manifest and _only_held_changes(request, manifest, changes, earlier):
        new = {path: name for name, hold in earlier.items() for path in hold["files"]}
        return HoldPlan(earlier, Blocked(new, dict.fromkeys(changes.departures, "")))
    return holds.decide(request, run, changes, earlier, deferred, scan)


def _only_held_changes(
    request: Request, manifest: Manifest, changes: FileChanges, earlier: Mapping[str, Hold]
) -> bool:
    """Whether all changes are those that the last run held back, under the same recipe."""
    return (
        request.command == "incremental"
        and not request.accept
        and manifest["last_run"]["command"] != "forget"
        and request.recipe.document() == manifest["recipe"]
        and all(holds.is_unchanged(hold, changes) for hold in earlier.values())
        and all(hold["files"] or hold["keeps"] for hold in earlier.values())
        and changes.arrivals.keys() == held_files(manifest).keys()
        and changes.departures.keys() == {p for hold in earlier.values() for p in hold["keeps"]}
    )


def _is_done(
    request: Request,
    listing: Listing,
    manifest: Manifest | None,
    changes: FileChanges,
    scan: ScanResults,
) -> bool:
    """Whether a full run would only write what is there already."""
    return bool(
        manifest
        and not (changes.arrivals or changes.departures or request.overwrite or scan.lost)
        and all(entry["model"] == manifest["model"] for entry in manifest["files"])
        and manifest["input"] == listing.source.url
        and manifest["refitted"] == request.fits
    )


def _refreshed(entry: FileEntry, changes: FileChanges) -> FileEntry:
    """The entry with its source's current path and stamp, or marked as having left the input."""
    path, entry = entry["path"], entry.copy()
    if (source := changes.unchanged.get(path)) is not None:
        entry["source"] = entry["source"] | {"version": source.stamp.version, "path": source.path}
        entry.pop("left", None)
        if source.path == path:
            del entry["source"]["path"]
    elif path not in changes.departures:
        entry["left"] = True
    return entry


def _kept_sources(
    keep: Mapping[str, FileEntry], changes: FileChanges, damaged: set[str]
) -> dict[str, FileSource]:
    """Where the kept files can be read, if anywhere."""
    return {
        path: changes.unchanged.get(path) or FileSource.published(entry)
        for path, entry in keep.items()
        if path in changes.unchanged or path not in damaged
    }


def _deleted_from_model(
    manifest: Manifest,
    entries: Mapping[str, FileEntry],
    remove: Mapping[str, Removal],
    new: Mapping[str, FileSource],
    scan: ScanResults,
) -> int | None:
    """If rows were deleted that the model may store as donors, the commit that first had them."""
    model = manifest["models"][manifest["model"]]
    if not (model["own"] and any("holds_real_rows" in step for step in manifest["steps"])):
        return None
    if not new.keys() <= scan.rows.keys():
        return None
    growth, rewritten = Counter[str](), set(map(folder_of, new))
    for path in new:
        growth[folder_of(path)] += scan.rows[path]
    for path in remove:
        growth[folder_of(path)] -= entries[path]["source"]["rows"]
    shrunk = (p for p in remove if folder_of(p) in rewritten and growth[folder_of(p)] < 0)
    since = min((entries[path]["since"] for path in shrunk), default=None)
    return since if since is not None and since <= model["commit"] else None


def _plan_erasure(
    request: Request,
    manifest: Manifest,
    changes: FileChanges,
    entries: Mapping[str, FileEntry],
    scan: ScanResults,
) -> RunPlan:
    """The plan of `forget`. Changes of the input are left to the next incremental run."""
    erasure = request.erasure
    paths = sorted(erasure.whole.union(erasure.partly))
    remove: dict[str, Removal] = dict.fromkeys(paths, "forgotten")
    keep = {path: entry for path, entry in entries.items() if path not in remove}
    sources = _kept_sources(keep, changes, _damaged_files(keep, scan.lost))
    sources |= {path: FileSource.published(entries[path]) for path in erasure.partly}
    sources = {path: sources[path] for path in sorted_paths(sources)}

    since = [entries[path]["since"] for path in remove]
    if erasure.includes_removed and manifest["oldest_removed"] is not None:
        since.append(manifest["oldest_removed"])
    erases_from = min(since, default=None)
    fitted_at = manifest["models"][manifest["model"]]["commit"]
    is_in_model = erases_from is not None and erases_from <= fitted_at
    held: dict[str, Hold] = {}
    for name, hold in manifest["held"].items():
        files = {path: file for path, file in hold["files"].items() if path not in erasure.held}
        if files or not hold["files"]:
            keeps = [path for path in hold["keeps"] if path not in erasure.whole]
            held[name] = hold | {"files": files, "keeps": keeps}
    fit = _training_files(request, manifest, sources) if is_in_model else None
    write = erasure.refill.union(erasure.partly)
    return RunPlan(
        changes, sources, keep, remove, write, fit, HoldPlan(held), [], erases_from, True
    )


def _damaged_files(entries: Mapping[str, FileEntry], lost: Collection[str]) -> set[str]:
    """The entries whose data, audit log or removed cells are lost."""
    return {path for path, entry in entries.items() if any(p in lost for p in entry["outputs"])}


def _without_losses(holds: Mapping[str, Hold]) -> dict[str, Hold]:
    """The holds without their findings of lost files, which every run detects anew."""
    checks = {
        name: [finding for finding in hold["checks"] if finding["check"] != "lost"]
        for name, hold in holds.items()
    }
    return {name: hold | {"checks": checks[name]} for name, hold in holds.items() if checks[name]}


def _with_losses(
    holds: Mapping[str, Hold], paths: Iterable[str], earlier: Mapping[str, Hold], run: str
) -> dict[str, Hold]:
    """Adds a hold for each lost file that has no source to rewrite it from: the user decides."""
    holds = dict(holds)
    for path in paths:
        name = partition_of(path)
        message = (
            f"data/{path} or its audit is missing from the output, and the input no longer has "
            "its source. Put it back from a backup, or accept the loss."
        )
        since = earlier[name]["run"] if name in earlier else run
        hold = holds.get(name) or make_hold(since, "accept", [])
        finding = make_finding("lost", "fail", name, None, message)
        holds[name] = hold | {"checks": [*hold["checks"], finding]}
    return holds
