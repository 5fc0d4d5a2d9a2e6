"""Compares the input's listing with the manifest, to find unchanged, new and departed files."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Literal, NamedTuple

from impute_dask.incremental.request import Request, folder_of, make_finding, partition_of
from impute_dask.io.listing import Listing, may_hold_rows
from impute_dask.io.location import Stamp
from impute_dask.io.manifest import (
    HELD,
    CheckResult,
    FileEntry,
    HeldFile,
    Manifest,
    Tombstone,
    held_files,
    source_path,
)

Removal = Literal["replaced", "deleted", "renamed", "forgotten", "lost"]


class Policy(NamedTuple):
    """What to do with a published file that has left the input: keep, drop or fail."""

    replaced: str
    """Applies if its folder still has other files; otherwise `deleted` does."""
    deleted: str

    @classmethod
    def of(cls, request: Request, listing: Listing, manifest: Manifest | None) -> "Policy":
        checks, is_incremental = request.recipe.checks, manifest and manifest["incremental"]
        is_declared = checks.replaced != "fail" or checks.deleted is not None
        is_mirror = request.command == "run" and not is_incremental and not is_declared
        if listing.declared is not None or is_mirror:
            return cls("drop", "drop")
        return cls(checks.replaced, checks.deleted or ("keep" if is_declared else "fail"))

    @property
    def is_landing(self) -> bool:
        return self.replaced == "keep"


@dataclass(frozen=True)
class FileSource:
    """Where the rows of one file are read."""

    place: Literal["input", "held", "output", "data"]
    """`output` is a published file with its fills undone, and `data` is one as it is."""
    path: str
    stamp: Stamp
    partition: dict[str, str | None]

    @classmethod
    def published(cls, entry: FileEntry) -> "FileSource":
        written = entry["outputs"][f"data/{entry['path']}"]
        stamp = Stamp(written["size"], written["checksum"])
        return cls("output", entry["path"], stamp, entry["partition"])

    def is_file(self, file: HeldFile) -> bool:
        return self.place == "held" or (self.path, self.stamp) == _held_stamp(file)


@dataclass(frozen=True)
class FileChanges:
    """How the input differs from the output. Files are named by their path in the output."""

    unchanged: dict[str, FileSource] = field(default_factory=dict)
    """The published files whose content is still in the input."""
    arrivals: dict[str, FileSource] = field(default_factory=dict)
    """The files that are new or changed, or still held."""
    departures: dict[str, Removal] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    """For an arrival, the departure that has the same content."""
    undeclared: list[str] = field(default_factory=list)
    """The published files that have left, where the recipe does not say what that means."""
    expired: list[str] = field(default_factory=list)
    """The published files that are kept, of the partitions that have left since the last run."""
    erased: set[str] = field(default_factory=set)
    """The arrivals from which rows were forgotten."""
    not_parquet: set[str] = field(default_factory=set)
    """The arrivals that are empty or in another format."""
    ignored: dict[str, Stamp] = field(default_factory=dict)
    findings: list[CheckResult] = field(default_factory=list)


def needs_checksum(request: Request, listing: Listing, manifest: Manifest | None) -> list[str]:
    """The input files that need a checksum: those with a new stamp but a known size."""
    stamps, sizes = set[tuple[str, tuple[int, str]]](), Counter[int]()
    is_landing = Policy.of(request, listing, manifest).is_landing
    if manifest:
        held = held_files(manifest).values()
        stamps = set(map(_published_stamp, manifest["files"]))
        if is_landing:
            stamps |= {_held_stamp(file) for file in held if "copy" in file}
            ignored = {} if request.accept else manifest["ignored"]
            stamps |= {(path, Stamp(*stamp)) for path, stamp in ignored.items()}
        sizes.update(entry["source"]["size"] for entry in manifest["files"])
        sizes.update(file["size"] for file in (*held, *manifest["forgotten"]))
    new = {path: s.size for path, s in listing.files.items() if (path, s) not in stamps}
    if is_landing and request.command != "run":
        sizes.update(size for size, files in Counter(new.values()).items() if files > 1)
    return [path for path, size in new.items() if size in sizes]


def compare(
    request: Request, listing: Listing, manifest: Manifest | None, lost: frozenset[str]
) -> FileChanges:
    return _Comparison(request, listing, manifest, lost).changes


def _published_stamp(entry: FileEntry) -> tuple[str, Stamp]:
    return source_path(entry), Stamp(entry["source"]["size"], entry["source"]["version"])


def _held_stamp(file: HeldFile) -> tuple[str, Stamp]:
    return file["source"], Stamp(file["size"], file["version"])


class _Comparison:
    def __init__(
        self, request: Request, listing: Listing, manifest: Manifest | None, lost: frozenset[str]
    ) -> None:
        self._listing, self._manifest, self._accept = listing, manifest, request.accept
        self._policy = Policy.of(request, listing, manifest)
        self._entries = {entry["path"]: entry for entry in manifest["files"]} if manifest else {}
        self._ignored = {p: Stamp(*s) for p, s in manifest["ignored"].items()} if manifest else {}
        self._held = held_files(manifest) if manifest else {}
        self._copies = {
            path: file
            for path, file in self._held.items()
            if "copy" in file and f"{HELD}/{path}" not in lost
        }
        self.changes = FileChanges()
        if self._policy.is_landing:
            self._match_deliveries()
        else:
            self._match_paths()
        self._add_skipped()
        self._add_copies()
        self._add_departures()
        self._warn_of_withdrawals()

    def _source(self, path: str) -> FileSource:
        stamp = self._listing.files.get(path) or self._listing.skipped[path]
        return FileSource("input", path, stamp, self._listing.partition(path))

    def _match_paths(self) -> None:
        """In a table, a file is identified by its path."""
        for path, stamp in self._listing.files.items():
            entry = self._entries.get(path)
            is_same = entry and (
                _published_stamp(entry) == (path, stamp)
                or self._listing.checksums.get(path) == entry["source"]["checksum"]
            )
            files = self.changes.unchanged if is_same else self.changes.arrivals
            files[path] = self._source(path)
            if not is_same and any(t["partition"] is None for t in self._tombstones(path)):
                self.changes.erased.add(path)

    def _tombstones(self, path: str) -> list[Tombstone]:
        checksum = self._listing.checksums.get(path)
        forgotten = self._manifest["forgotten"] if self._manifest and checksum else []
        return [tombstone for tombstone in forgotten if tombstone["checksum"] == checksum]

    def _match_deliveries(self) -> None:
        """In a landing folder, a file is identified by its content."""
        changes, checksums = self.changes, self._listing.checksums
        published = {_published_stamp(entry): path for path, entry in self._entries.items()}
        held = {_held_stamp(file): path for path, file in self._copies.items()}
        unknown = []
        for path, stamp in self._listing.files.items():
            if (path, stamp) in published:
                changes.unchanged[published[path, stamp]] = self._source(path)
            elif (path, stamp) in held:
                changes.arrivals[held[path, stamp]] = self._source(path)
            elif self._ignored.get(path) == stamp and partition_of(path) not in self._accept:
                changes.ignored[path] = stamp
            else:
                unknown.append(path)

        by_content: dict[str, list[str]] = {}
        for path, entry in self._entries.items():
            if entry["source"]["rows"] or source_path(entry) in checksums:
                by_content.setdefault(entry["source"]["checksum"], []).append(path)
        for path, file in self._copies.items():
            by_content.setdefault(file["copy"]["checksum"], []).append(path)
        # Match files that were only touched first, so that no duplicate takes their place.
        touched = {p for p in unknown if p in by_content.get(checksums.get(p, ""), ())}
        for path in sorted(unknown, key=lambda path: path not in touched):
            same = by_content.setdefault(checksums[path], []) if path in checksums else []
            if not self._is_repeated(path, same):
                same.append(self._free_path(path))
                changes.arrivals[same[-1]] = self._source(path)

    def _is_repeated(self, path: str, same: list[str]) -> bool:
        """Whether the file repeats a known delivery. `same` are the files with its content."""
        changes, source = self.changes, self._source(path)
        is_accepted = partition_of(path) in self._accept
        for tombstone in self._tombstones(path):
            if tombstone["partition"] is None:
                return self._ignore(path, "It is a delivery from which rows were erased.")
            if tombstone["partition"] == source.partition and not is_accepted:
                return self._ignore(path, "It was forgotten. If it is wanted after all, accept it.")
        absent = [p for p in same if p not in changes.unchanged and p not in changes.arrivals]
        alike = [other for other in same if self._partition(other) == source.partition]
        if gone := [other for other in alike if other in absent and other in self._entries]:
            changes.unchanged[path if path in gone else gone[0]] = source
            return True
        if alike:
            return self._ignore(path, f"It has the content of {alike[0]!r}.")
        # Under other partition keys it has other rows, unless it has only moved.
        if absent and not is_accepted:
            why = f"It has the content of {absent[0]!r}. If it is a delivery of its own, accept it."
            return self._ignore(path, why)
        return False

    def _partition(self, path: str) -> Mapping[str, str | None]:
        if path in self.changes.arrivals:
            return self.changes.arrivals[path].partition
        return (self._entries.get(path) or self._copies[path])["partition"]

    def _ignore(self, path: str, why: str, check: str = "repeated") -> bool:
        self.changes.ignored[path] = self._source(path).stamp
        self._warn(check, path, f"{path!r} is not published. {why}")
        return True

    def _warn(self, check: str, path: str, message: str) -> None:
        self.changes.findings.append(make_finding(check, "warn", partition_of(path), None, message))

    def _free_path(self, path: str) -> str:
        """The path, or else NAME_2 and so on, since earlier deliveries keep their paths."""
        stem, dot, extensions = path.rpartition("/")[2].partition(".")
        folder = path[: path.rfind("/") + 1]
        numbered = (f"{folder}{stem}_{number}{dot}{extensions}" for number in count(2))
        names = chain([path], (name for name in numbered if name not in self._listing.files))
        taken = self._entries, self._copies, self.changes.arrivals
        return next(name for name in names if not any(name in paths for paths in taken))

    def _add_skipped(self) -> None:
        """An empty or non-Parquet file is a faulty arrival if it takes the place of Parquet
        files."""
        changes, listing = self.changes, self._listing
        if not (skipped := list(filter(may_hold_rows, listing.skipped))):
            return
        with_parquet = set(map(folder_of, listing.files))
        with_arrivals = set(map(folder_of, changes.arrivals))
        gone = self._entries.keys() - changes.unchanged.keys() - changes.arrivals.keys()
        with_departures = {folder_of(path) for path in gone if not self._entries[path].get("left")}
        held = {file["source"] for file in self._held.values()}
        is_flat = "" in with_parquet or "" in map(folder_of, self._entries)
        for path in skipped:
            folder, stamp = folder_of(path), listing.skipped[path]
            if stamp.size:
                is_successor = folder in with_departures and folder not in with_arrivals
            else:
                is_successor = folder in with_departures or path in held
            replaces_data = is_successor or folder not in with_parquet
            is_known = self._ignored.get(path) == stamp or partition_of(path) in self._accept
            is_side_file = not (folder or is_flat) or (path.endswith(".json") and not replaces_data)
            if is_known or is_side_file:
                changes.ignored[path] = stamp
            elif self._manifest and replaces_data:
                target = self._free_path(path) if self._policy.is_landing else path
                changes.arrivals[target] = self._source(path)
                changes.not_parquet.add(target)
            else:
                self._ignore(path, "It is empty, or not Parquet.", "skipped")

    def _add_copies(self) -> None:
        """A held file that has left the input stays held, if a published one would be kept."""
        present = self._input_folders()
        for path, file in self._copies.items():
            policy = self._policy.replaced if folder_of(path) in present else self._policy.deleted
            if path not in self.changes.arrivals and policy != "drop":
                stamp = Stamp(file["copy"]["size"], file["copy"]["checksum"])
                self.changes.arrivals[path] = FileSource("held", path, stamp, file["partition"])

    def _warn_of_withdrawals(self) -> None:
        """A delivery that could not be read has no copy, and its hold ends when it leaves."""
        with_arrivals = set(map(folder_of, self.changes.arrivals)) - {""}
        for path, file in self._held.items() if "keep" in self._policy else ():
            source = file["source"]
            is_listed = source in self._listing.files or source in self._listing.skipped
            if "unreadable" in file and not is_listed and folder_of(path) not in with_arrivals:
                message = f"{source!r} could not be read, and has left the input unpublished."
                self._warn("skipped", path, message)

    def _input_folders(self) -> set[str]:
        sources = self.changes.unchanged | self.changes.arrivals
        return {folder_of(source.path) for source in sources.values() if source.place == "input"}

    def _add_departures(self) -> None:
        changes, policy = self.changes, self._policy
        gone = {path: e for path, e in self._entries.items() if path not in changes.unchanged}
        present = self._input_folders()
        # A later partition with the content of an expired one is not a rename of it.
        expired = {p for p, e in gone.items() if e.get("left") and folder_of(p) not in present}
        by_content: dict[str, list[str]] = {}
        for path in (path for path in gone if path not in expired):
            by_content.setdefault(gone[path]["source"]["checksum"], []).append(path)
        for path, source in changes.arrivals.items() if not policy.is_landing else ():
            if same := by_content.get(self._listing.checksums.get(source.path, "-")):
                old = same.pop(0)
                changes.renamed[path], changes.departures[old] = old, "renamed"
        awaited = {
            path
            for hold in (self._manifest["held"].values() if self._manifest else ())
            if changes.arrivals.keys() & hold["files"].keys()
            for path in hold["keeps"]
        }
        for path in (path for path in gone if path not in changes.departures):
            is_replaced = folder_of(path) in present or path in awaited
            action = policy.replaced if is_replaced else policy.deleted
            if action == "drop" or path in changes.arrivals:
                changes.departures[path] = "replaced" if is_replaced else "deleted"
            elif action == "fail":
                changes.undeclared.append(path)
            elif not policy.is_landing and not gone[path].get("left"):
                changes.expired.append(path)
