"""Compares the input's listing with the manifest: which files stand, arrive and leave."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from impute_dask.incremental.request import Request, finding, folder_of, partition_of
from impute_dask.io.listing import Listing, may_hold_rows
from impute_dask.io.location import Stamp
from impute_dask.io.manifest import (
    HELD,
    FileEntry,
    Finding,
    HeldFile,
    Manifest,
    Tombstone,
    held_files,
    source_path,
)

Removal = Literal["replaced", "deleted", "renamed", "forgotten", "lost"]


class Policy(NamedTuple):
    """What becomes of a published file that has left the input: keep, drop or fail."""

    replaced: str
    """If its folder has other files."""
    deleted: str

    @classmethod
    def of(cls, request: Request, listing: Listing, manifest: Manifest | None) -> "Policy":
        checks, is_nightly = request.recipe.checks, manifest and manifest["incremental"]
        is_declared = checks.replaced != "fail" or checks.deleted is not None
        is_mirror = request.command == "run" and not is_nightly and not is_declared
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
        return self.place == "held" or (self.path, self.stamp) == _held_as(file)


@dataclass(frozen=True)
class FileChanges:
    """All files are named by their path in the output."""

    standing: dict[str, FileSource] = field(default_factory=dict)
    """The published files whose content is still in the input."""
    arrivals: dict[str, FileSource] = field(default_factory=dict)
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
    findings: list[Finding] = field(default_factory=list)


def unidentified(request: Request, listing: Listing, manifest: Manifest | None) -> list[str]:
    """The input's files whose checksums a plan needs: their stamps are new, their sizes not."""
    stamps, sizes = set[tuple[str, tuple[int, str]]](), Counter[int]()
    is_landing = Policy.of(request, listing, manifest).is_landing
    if manifest:
        held = held_files(manifest).values()
        stamps = set(map(_published_as, manifest["files"]))
        if is_landing:
            stamps |= {_held_as(file) for file in held if "copy" in file}
            ignored = {} if request.accept else manifest["ignored"]
            stamps |= {(path, Stamp(*stamp)) for path, stamp in ignored.items()}
        known = [entry["source"]["size"] for entry in manifest["files"]]
        sizes.update([*known, *(file["size"] for file in (*held, *manifest["forgotten"]))])
    new = {path: s.size for path, s in listing.files.items() if (path, s) not in stamps}
    if is_landing and request.command != "run":
        sizes.update(size for size, files in Counter(new.values()).items() if files > 1)
    return [path for path, size in new.items() if size in sizes]


def compare(
    request: Request, listing: Listing, manifest: Manifest | None, lost: frozenset[str]
) -> FileChanges:
    return _Comparison(request, listing, manifest, lost).changes


def _published_as(entry: FileEntry) -> tuple[str, Stamp]:
    return source_path(entry), Stamp(entry["source"]["size"], entry["source"]["version"])


def _held_as(file: HeldFile) -> tuple[str, Stamp]:
    return file["source"], Stamp(file["size"], file["version"])


class _Comparison:
    def __init__(
        self, request: Request, listing: Listing, manifest: Manifest | None, lost: frozenset[str]
    ) -> None:
        self._listing, self._manifest, self._accept = listing, manifest, request.accept
        self._policy = Policy.of(request, listing, manifest)
        self._entries = {entry["path"]: entry for entry in manifest["files"]} if manifest else {}
        self._ignored = {p: Stamp(*s) for p, s in manifest["ignored"].items()} if manifest else {}
        self._copies = {
            path: file
            for path, file in (held_files(manifest) if manifest else {}).items()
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
        self._note_withdrawals()

    def _source(self, path: str) -> FileSource:
        stamp = self._listing.files.get(path) or self._listing.skipped[path]
        return FileSource("input", path, stamp, self._listing.partition(path))

    def _match_paths(self) -> None:
        """In a table, a file is known by its path."""
        for path, stamp in self._listing.files.items():
            entry = self._entries.get(path)
            stands = entry and (
                _published_as(entry) == (path, stamp)
                or self._listing.checksums.get(path) == entry["source"]["checksum"]
            )
            (self.changes.standing if stands else self.changes.arrivals)[path] = self._source(path)
            if not stands and any(own["partition"] is None for own in self._tombstones(path)):
                self.changes.erased.add(path)

    def _tombstones(self, path: str) -> list[Tombstone]:
        checksum = self._listing.checksums.get(path)
        forgotten = self._manifest["forgotten"] if self._manifest and checksum else []
        return [own for own in forgotten if own["checksum"] == checksum]

    def _match_deliveries(self) -> None:
        """In a landing folder, a file is known by its content."""
        changes, checksums = self.changes, self._listing.checksums
        published = {_published_as(entry): path for path, entry in self._entries.items()}
        held = {_held_as(file): path for path, file in self._copies.items()}
        unknown = []
        for path, stamp in self._listing.files.items():
            if (path, stamp) in published:
                changes.standing[published[path, stamp]] = self._source(path)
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
        # A file that was only touched takes its place first, so that no other is taken for it.
        touched = {p for p in unknown if p in by_content.get(checksums.get(p, ""), ())}
        for path in sorted(unknown, key=lambda path: path not in touched):
            same = by_content.setdefault(checksums[path], []) if path in checksums else []
            if not self._is_repeated(path, same):
                same.append(self._free_path(path))
                changes.arrivals[same[-1]] = self._source(path)

    def _is_repeated(self, path: str, same: list[str]) -> bool:
        """Whether the file is a delivery that is known, which `same` has under other paths."""
        changes, source, partition = self.changes, self._source(path), partition_of(path)
        for tombstone in self._tombstones(path):
            if tombstone["partition"] is None:
                return self._ignore(path, "It is a delivery from which rows were erased.")
            if tombstone["partition"] == source.partition and partition not in self._accept:
                return self._ignore(path, "It was forgotten. If it is wanted after all, accept it.")
        present = changes.standing | changes.arrivals if same else {}
        alike = [other for other in same if self._partition(other) == source.partition]
        if gone := [other for other in alike if other not in present and other in self._entries]:
            changes.standing[path if path in gone else gone[0]] = source
            return True
        if alike:
            return self._ignore(path, f"It has the content of {alike[0]!r}.")
        # Under other partition keys it has other rows, unless it has only moved.
        if (gone := [other for other in same if other not in present]) and (
            partition not in self._accept
        ):
            said = f"It has the content of {gone[0]!r}. If it is a delivery of its own, accept it."
            return self._ignore(path, said)
        return False

    def _partition(self, path: str) -> Mapping[str, str | None]:
        if path in self.changes.arrivals:
            return self.changes.arrivals[path].partition
        return (self._entries.get(path) or self._copies[path])["partition"]

    def _ignore(self, path: str, why: str, check: str = "repeated") -> bool:
        self.changes.ignored[path] = self._source(path).stamp
        said = f"{path!r} is not published. {why}"
        self.changes.findings.append(finding(check, "warn", partition_of(path), None, said))
        return True

    def _free_path(self, path: str) -> str:
        """Earlier deliveries keep their paths."""

        def names() -> Iterator[str]:
            stem, dot, extensions = path.rpartition("/")[2].partition(".")
            folder = path[: path.rfind("/") + 1]
            yield path
            for number in count(2):
                if (name := f"{folder}{stem}_{number}{dot}{extensions}") not in self._listing.files:
                    yield name

        taken = self._entries, self._copies, self.changes.arrivals
        return next(name for name in names() if not any(name in paths for paths in taken))

    def _add_skipped(self) -> None:
        """An empty or foreign file is a broken arrival where it stands in for Parquet files."""
        changes, listing = self.changes, self._listing
        if not (skipped := list(filter(may_hold_rows, listing.skipped))):
            return
        served, supplied = set(map(folder_of, listing.files)), set(map(folder_of, changes.arrivals))
        gone = self._entries.keys() - changes.standing.keys() - changes.arrivals.keys()
        bereft = {folder_of(path) for path in gone if not self._entries[path].get("left")}
        held = {f["source"] for f in held_files(self._manifest).values()} if self._manifest else ()
        is_flat = "" in served or "" in map(folder_of, self._entries)
        for path in skipped:
            folder, stamp = folder_of(path), listing.skipped[path]
            if stamp.size:
                stands_in = folder not in served or (folder in bereft and folder not in supplied)
            else:
                stands_in = folder not in served or folder in bereft or path in held
            is_known = self._ignored.get(path) == stamp or partition_of(path) in self._accept
            is_side_file = not (folder or is_flat) or (path.endswith(".json") and not stands_in)
            if is_known or is_side_file:
                changes.ignored[path] = stamp
            elif self._manifest and stands_in:
                own = self._free_path(path) if self._policy.is_landing else path
                changes.arrivals[own] = self._source(path)
                changes.not_parquet.add(own)
            else:
                self._ignore(path, "It is empty, or not Parquet.", "skipped")

    def _add_copies(self) -> None:
        """A held file that has left the input is held on, if a published one would be kept."""
        present = {folder_of(source.path) for source in self._present().values()}
        for path, file in self._copies.items():
            policy = self._policy.replaced if folder_of(path) in present else self._policy.deleted
            if path not in self.changes.arrivals and policy != "drop":
                stamp = Stamp(file["copy"]["size"], file["copy"]["checksum"])
                self.changes.arrivals[path] = FileSource("held", path, stamp, file["partition"])

    def _note_withdrawals(self) -> None:
        """A delivery that could not be read has no copy, and its hold ends when it leaves."""
        supplied = set(map(folder_of, self.changes.arrivals)) - {""}
        held = held_files(self._manifest) if self._manifest and "keep" in self._policy else {}
        for path, file in held.items():
            is_there = (
                file["source"] in self._listing.files or file["source"] in self._listing.skipped
            )
            if "unreadable" in file and not is_there and folder_of(path) not in supplied:
                said = f"{file['source']!r} could not be read, and has left the input unpublished."
                self.changes.findings.append(
                    finding("skipped", "warn", partition_of(path), None, said)
                )

    def _present(self) -> dict[str, FileSource]:
        sources = self.changes.standing | self.changes.arrivals
        return {path: source for path, source in sources.items() if source.place == "input"}

    def _add_departures(self) -> None:
        changes, policy = self.changes, self._policy
        gone = {path: e for path, e in self._entries.items() if path not in changes.standing}
        present = {folder_of(source.path) for source in self._present().values()}
        # An expired partition is history: a later one with the same content has not moved.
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
