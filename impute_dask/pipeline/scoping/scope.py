"""Which files a run writes: all of them, those that are new or changed, or a range."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from impute_dask.errors import InputError, listing, suggest
from impute_dask.pipeline.checking.checks import finding, partition_of
from impute_dask.pipeline.fitted.model import fingerprint
from impute_dask.pipeline.job import Reprocess
from impute_dask.pipeline.session import Session
from impute_dask.storage.output.manifest import FileEntry, Finding, Hold, Manifest
from impute_dask.storage.reading.listing import natural


@dataclass
class Scope:
    todo: list[str]
    kept: dict[str, FileEntry] = field(default_factory=dict)
    """The entries of earlier runs. Each stands unless its file is published anew."""
    holds: dict[str, Hold] = field(default_factory=dict)
    """Partitions that were held back earlier, and that this run leaves so."""
    superseded: set[str] = field(default_factory=set)
    """Files that have left the input, and whose outputs go once their partition is published."""
    neighbours: list[str] = field(default_factory=list)
    """For a series under a saved model: all files that it runs through, in order."""
    findings: list[Finding] = field(default_factory=list)


def choose(session: Session) -> Scope:
    job, files = session.job, session.listing.files
    previous: Manifest | None = session.output.previous
    partitions = dict.fromkeys(map(partition_of, files))
    for partition in session.accepted - partitions.keys():
        raise InputError(
            f"--accept: there is no partition {partition!r}. {suggest(partition, partitions)}"
        )
    if previous is None and job.reprocess and job.choice.is_open and not job.reprocess.refit:
        raise InputError(
            f"{session.output.folder} holds no output to reprocess. Check the path, or give a "
            "method, a recipe or a model to start one there."
        )
    if previous is None or not session.extends:
        _refuse_losing_history(session, previous)
        return Scope(in_range(files, job.reprocess))

    kept = {entry["path"]: entry for entry in previous["files"]}
    holds = {
        partition: hold for partition, hold in previous["held"].items() if partition in partitions
    }
    if job.reprocess:
        todo = in_range(files, job.reprocess)
        retried = set(map(partition_of, todo))
        holds = {partition: hold for partition, hold in holds.items() if partition not in retried}
        return _with_departures(session, Scope(todo, kept, holds))

    stale: dict[str, list[str]] = {}
    for path in files:
        if path not in kept or not _is_current(session, kept[path]):
            stale.setdefault(partition_of(path), []).append(path)
    # A partition that failed would fail again, until its files or the checks change.
    holds = {
        partition: hold
        for partition, hold in holds.items()
        if partition not in session.accepted
        and hold["state"] == state_of(session, stale.get(partition, []))
    }
    todo = [path for partition, paths in stale.items() if partition not in holds for path in paths]
    return _with_departures(session, Scope(todo, kept, holds))


def _with_departures(session: Session, scope: Scope) -> Scope:
    """Outputs of deleted files stay, unless other files now hold the same rows.

    Spark overwrites a partition under new file names, which looks just like a landing folder
    that is emptied after each night. One needs the old rows dropped and the other needs them
    kept, so users must say which.
    """
    files, policy = session.listing.files, session.checks.replaced
    gone = scope.kept.keys() - files.keys()
    if session.listing.declared is not None:
        scope.superseded = gone  # Delta's log says that these rows are deleted or rewritten
        return scope
    standing = {partition_of(path) for path in scope.kept.keys() & files.keys()}
    due = set(map(partition_of, scope.todo))
    replaced = (set(map(partition_of, gone)) & due) - standing
    if policy == "drop" or (session.job.reprocess and policy == "fail"):
        scope.superseded = {path for path in gone if partition_of(path) in replaced}
    elif policy == "fail":
        said = (
            "All its files were replaced by others. If these hold the same rows, `reprocess` the "
            "partition; if they hold further rows, accept it. `checks: {replaced: drop}` or "
            "`keep` decides that for good."
        )
        scope.findings = [finding("replaced", "fail", p, None, said) for p in sorted(replaced)]
    return scope


def state_of(session: Session, paths: Iterable[str]) -> str:
    stamps = [(path, session.listing.files[path]) for path in sorted(paths)]
    return fingerprint(stamps, session.checks.model_dump())


def is_up_to_date(session: Session) -> bool:
    """For a full run: whether it would write what is there already."""
    previous: Manifest | None = session.output.previous
    if previous is None or session.job.overwrite or session.mistakes.found:
        return False
    return (
        [entry["path"] for entry in previous["files"]] == list(session.listing.files)
        and all(_is_current(session, entry) for entry in previous["files"])
        and all(entry["model"] == previous["model"] for entry in previous["files"])
        and previous["input"] == session.listing.source.url
        and previous["refitted"] == (session.given is None)
        and session.output.is_intact()
    )


def _is_current(session: Session, entry: FileEntry) -> bool:
    stamp = entry["source"]["size"], entry["source"]["version"]
    return session.listing.files[entry["path"]] == stamp and all(
        session.output.has(path, written["size"]) for path, written in entry["outputs"].items()
    )


def _refuse_losing_history(session: Session, previous: Manifest | None) -> None:
    """An incremental output may be the only copy of files that have left the input."""
    if previous is None or session.job.overwrite or not previous["incremental"]:
        return
    if gone := [e["path"] for e in previous["files"] if e["path"] not in session.listing.files]:
        raise InputError(
            f"{session.output.folder} was built up with --incremental, and a full run would delete "
            f"what has since left the input: {listing(gone)}. Add --incremental to keep it, or "
            "--overwrite to let it go."
        )


def in_range(paths: Iterable[str], wanted: Reprocess | None) -> list[str]:
    paths = list(paths)
    if wanted is None:
        return paths
    chosen = [
        path
        for path in paths
        if (wanted.start is None or _compare(path, wanted.start) >= 0)
        and (wanted.end is None or _compare(path, wanted.end) <= 0)
    ]
    if not chosen:
        raise InputError(
            f"No partition lies from {wanted.start or 'the first'} to {wanted.end or 'the last'}. "
            f"They run from {partition_of(paths[0])} to {partition_of(paths[-1])}."
        )
    return chosen


def _compare(path: str, bound: str) -> int:
    """A bound may name the upper folders only, and may leave out their keys: 2026/03."""
    limits = bound.strip("/").split("/")
    own = []
    for folder, limit in zip(path.split("/"), limits, strict=False):
        if "=" in limit and folder.partition("=")[0] != limit.partition("=")[0]:
            raise InputError(
                f"{bound!r} is not spelt like the partitions, such as {partition_of(path)!r}."
            )
        own.append(folder if "=" in limit else folder.rpartition("=")[2])
    a, b = natural("/".join(own))[0], natural("/".join(limits))[0]
    return (a > b) - (a < b)
