"""An output folder: locked by a lease, written in a staging area, and changed by a journalled
commit.

Creating journal N + 1 is the commit point. Before it, the last output is untouched. After it, the
moves that it lists are finished by this run or by the next; the manifest moves last.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

import psutil

from impute_dask.errors import ImputeError, InputError, quoted_list
from impute_dask.io import manifest
from impute_dask.io.files import Move, digest_of, flush_all, move_all
from impute_dask.io.listing import CONTROL_FOLDER, Listing
from impute_dask.io.location import Local, Location, Stamp
from impute_dask.retry import retried
from impute_dask.threads import Mapper

LEASE_SECONDS = 90.0


class Lease:
    """A lock that its holder renews, and that others may take over once it expires.

    Leases are numbered files that can be created only once, so of two processes that take over, one
    wins. The holder is whoever has the highest number.
    """

    def __init__(self, folder: Location, guarded: Location) -> None:
        self._folder, self._guarded = folder, guarded
        self._identity = {"host": _host(), "pid": os.getpid(), "token": uuid4().hex}

        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)

    def acquire(self) -> None:
        number, holder = retried(self._holder)
        if holder and holder["until"] > time.time() and not _is_dead(holder):
            raise self._busy(holder)
        self._file, content = self._folder / str(number + 1), self._content()
        if not retried(lambda: self._file.create(content)):
            raise self._busy(retried(self._holder)[1])
        if not retried(self._is_held):
            self._file.remove()
            raise self._busy(retried(self._holder)[1])
        for name in self._folder.files():
            if name.isdigit() and int(name) <= number:
                (self._folder / name).remove()
        self._renewer.start()

    def confirm(self) -> None:
        if not retried(self._is_held):
            raise ImputeError(
                f"Another run took over {self._guarded} while this one was stalled. Nothing was "
                "published by this one."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        # If the store is down, the lease lapses by itself.
        with suppress(Exception):
            if self._is_held():
                self._file.remove()

    def _content(self) -> bytes:
        return json.dumps(self._identity | {"until": time.time() + LEASE_SECONDS}).encode()

    def _holder(self) -> tuple[int, dict[str, Any] | None]:
        number = max((int(name) for name in self._folder.files() if name.isdigit()), default=0)
        try:
            return number, json.loads((self._folder / str(number)).read()) if number else None
        except (FileNotFoundError, ValueError):
            return number, None

    def _is_held(self) -> bool:
        holder = self._holder()[1]
        return holder is not None and holder["token"] == self._identity["token"]

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            # A renewal that fails is tried again in time; `confirm` checks before any commit.
            with suppress(Exception):
                if self._is_held():
                    self._file.write(self._content())

    def _busy(self, holder: dict[str, Any] | None) -> InputError:
        who = f" (process {holder['pid']} on {holder['host'].split('/')[0]})" if holder else ""
        return InputError(
            f"Another run is writing to {self._guarded}{who}. Wait for it to end; if it has "
            f"died, its lease lapses within {LEASE_SECONDS:g} s."
        )


class Output:
    def __init__(self, folder: Location) -> None:
        self.folder, self.control = folder, folder / CONTROL_FOLDER
        self._journals = self.control / "journal"
        self._lease = Lease(self.control / "lease", folder)
        self.previous: Any = None
        """The manifest of the last commit."""
        self.is_recovered = False
        """Whether that came from the backup copy, because the one in the folder was damaged."""
        self.files: dict[str, Stamp] = {}
        self._inner: set[str] = set()

    def refuse_overlap(self, listing: Listing) -> None:
        source = listing.source
        examples = [f"data/{next(iter(listing.files), 'a.parquet')}", "audit/a.parquet"]
        if (
            any(listing.would_list(self.folder / path) for path in examples)
            or self.folder.contains(source)
            or self._contains_link_target(listing)
        ):
            raise InputError(
                f"The output {self.folder} overlaps the input {source}, which is never written "
                "to. Choose a folder outside it."
            )

    def _contains_link_target(self, listing: Listing) -> bool:
        if not isinstance(listing.root, Local) or not self.folder.exists():
            return False
        inside = f"{self.folder.resolved()}/"
        return any((listing.root / path).resolved().startswith(inside) for path in listing.files)

    def refuse_foreign(self) -> None:
        """Read the folder's state, and refuse it if it holds files that no run of ours wrote."""
        if retried(self.folder.stamp) is not None:
            raise InputError(f"The output {self.folder} is a file. Give a new or empty folder.")
        self.files = self.visible_files()
        journal = self.journal()
        self.previous = self._last_manifest(journal)
        # Each imputation is an output that guards its own files.
        inner = {path.partition("/")[0] for path in self.files if path.startswith("imputation-")}
        self._inner = {name for name in inner if Output(self.folder / name).is_ours()}
        if self.previous and self.previous.get("delta"):
            self._inner.add(manifest.DELTA)
        self.files = {p: s for p, s in self.files.items() if p.partition("/")[0] not in self._inner}
        expected = {manifest.NAME, *manifest.inventory(self.previous)} if self.previous else set()
        if journal and (self.previous is None or self.unfinished()):
            expected |= {*journal["moves"], *journal["keeps"]}
        expected |= set(journal["deletes"] if journal else ())
        if foreign := sorted(self.files.keys() - expected):
            raise InputError(
                f"{self.folder} holds files that impute-dask did not write: "
                f"{quoted_list(foreign)}. Move them away, or give a new or empty folder."
            )

    def _last_manifest(self, journal: dict[str, Any] | None) -> Any:
        """The manifest tells which rows exist nowhere else, so no run goes on without it."""
        location = self.folder / manifest.NAME
        content = manifest.read_bytes(location)
        document = manifest.parse(content, location)
        if journal is None or self.unfinished():
            return document
        if journal.get("manifest", written := digest_of(content)) != written:
            copy = manifest.read_bytes(self.control / manifest.NAME)
            if digest_of(copy) == journal["manifest"]:
                document, self.is_recovered = manifest.parse(copy, location), True
        if document is None and any(path.startswith("data/") for path in self.files):
            raise InputError(
                f"{location} is missing or damaged, and nothing else says which rows of "
                f"{self.folder / 'data'} exist only there. Nothing was changed. Put the manifest "
                "back from a backup, or keep this folder and give a new one."
            )
        return document

    @property
    def next_commit(self) -> int:
        return max(self._last_journal(), self.previous["commit"] if self.previous else 0) + 1

    def is_ours(self) -> bool:
        """Whether a run wrote here. If so, files that no run wrote are refused."""
        if not (retried(self.control.exists) or manifest.find_manifest(self.folder)):
            return False
        self.refuse_foreign()
        return True

    def visible_files(self) -> dict[str, Stamp]:
        """Without our own bookkeeping, and without hidden files such as .DS_Store."""
        return {
            path: stamp
            for path, stamp in retried(self.folder.files).items()
            if CONTROL_FOLDER not in path.split("/") and not path.rpartition("/")[2].startswith(".")
        }

    def lost_files(self) -> frozenset[str]:
        """The files of the last commit that are not there, or not at their size."""
        listed = manifest.inventory(self.previous) if self.previous else {}
        return frozenset(
            path
            for path, written in listed.items()
            if path not in self.files or self.files[path].size != written["size"]
        )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the lease, with any interrupted commit finished."""
        existed = retried(self.folder.exists)
        if not retried(self.control.exists):
            self.refuse_foreign()
        self._lease.acquire()
        try:
            if journal := self.unfinished():
                self._roll_forward(journal)
            self.refuse_foreign()
            yield
        except InputError:
            # The same input would be refused again, so its work is not worth keeping.
            with suppress(Exception):
                self._lease.confirm()
                if not self.unfinished():
                    (self.control / "staging").remove()
            raise
        finally:
            self._lease.release()
            (self.control / "lease").prune(self.folder if existed else self.folder.parent)

    def refuse_replacing(self, kept_folders: Collection[str] = ()) -> None:
        """Refuse to replace an incremental output, or imputations of which one is incremental."""
        inner = sorted(self._inner - {manifest.DELTA, *kept_folders})
        manifests = [self.previous, *(manifest.find_manifest(self.folder / name) for name in inner)]
        if any(document and document.get("incremental") for document in manifests):
            raise InputError(
                f"{self.folder} was built up with --incremental, and may hold the only copy of "
                "rows that have left the input. Choose another folder."
            )

    def staging(self, plan: str) -> Location:
        """The staging folder for this plan. Those of other plans are deleted."""
        area = self.control / "staging"
        self._lease.confirm()
        for other in {path.partition("/")[0] for path in retried(area.files)} - {plan}:
            retried((area / other).remove)
        return area / plan

    def commit(
        self,
        staged: Mapping[str, Location],
        document: manifest.ManifestHeader,
        area: Location,
        mapper: Mapper | None = None,
    ) -> None:
        """Make `document` the manifest. `staged` holds those of its files that are new."""
        number = document["commit"] = self.next_commit
        encoded = json.dumps(document, separators=(",", ":")).encode()
        staged_manifest, copy = (
            area / f"{name}-{uuid4().hex}.json" for name in ("manifest", "copy")
        )
        retried(lambda: staged_manifest.write(encoded))
        retried(lambda: copy.write(encoded))
        staged = {**staged, f"{CONTROL_FOLDER}/{manifest.NAME}": copy}
        wanted = manifest.inventory(document)
        journal = {
            "commit": number,
            "manifest": digest_of(encoded),
            "moves": {
                path: location.url.removeprefix(f"{self.control.url}/")
                for path, location in {**staged, manifest.NAME: staged_manifest}.items()
            },
            "deletes": sorted(self.files.keys() - wanted.keys() - {manifest.NAME}),
            "folders": sorted(self._inner - manifest.inner_folders(document)),
            "keeps": sorted(wanted.keys() - staged.keys()),
        }
        self._lease.confirm()
        present = {f"{area.url}/{path}" for path in retried(area.files)}
        if lost := [path for path, location in staged.items() if location.url not in present]:
            raise ImputeError(
                f"The staged files of {quoted_list(lost)} are not in {area}. Workers must see the "
                "output at the same place as this process. Nothing was published."
            )
        # Such an output outlives its input, so a power failure could take the only copy of a row.
        is_only_copy = document.get("incremental")
        flush_all([*staged.values(), staged_manifest] if is_only_copy else [])
        content, record = json.dumps(journal).encode(), self._journals / f"{number}.json"
        created = retried(lambda: record.create(content))
        if not created or self._last_journal() != number:
            raise ImputeError(f"Another run committed to {self.folder} first. Run again.")
        flush_all([record] if is_only_copy else [])
        # A worker may act late, so it gets only files whose names no later run can use again.
        unique = staged.keys() & wanted.keys() - document["other_files"].keys()
        leftovers = present - {location.url for location in (*staged.values(), staged_manifest)}
        self._roll_forward(journal, unique, [type(area)(url) for url in leftovers], mapper)

    def journal(self) -> dict[str, Any] | None:
        number = self._last_journal()
        return json.loads(retried((self._journals / f"{number}.json").read)) if number else None

    def unfinished(self) -> dict[str, Any] | None:
        """The journal of a commit whose files are not all in place."""
        journal = self.journal()
        if journal is None:
            return None
        return journal if retried((self.control / journal["moves"][manifest.NAME]).stamp) else None

    def _last_journal(self) -> int:
        return max(self._journal_numbers(), default=0)

    def _journal_numbers(self) -> list[int]:
        names = (name.removesuffix(".json") for name in retried(self._journals.files))
        return [int(name) for name in names if name.isdigit()]

    def _roll_forward(
        self,
        journal: dict[str, Any],
        for_workers: Collection[str] = (),
        leftovers: Iterable[Location] = (),
        mapper: Mapper | None = None,
    ) -> None:
        moves = {p: Move(self.control / s, self.folder / p) for p, s in journal["moves"].items()}
        deleted = [self.folder / path for path in journal["deletes"]]
        move_all([Move(location, None) for location in deleted])
        for folder in {location.parent for location in deleted}:
            folder.prune(self.folder)
        last, shared = moves.pop(manifest.NAME), [moves[path] for path in for_workers]
        move_all([*shared, *(Move(location, None) for location in leftovers)], mapper)
        # A worker assumes that a file which it cannot see was moved, so the driver checks.
        staging = self.control / "staging"
        remaining = {staging / path for path in retried(staging.files)}
        move_all([move for move in moves.values() if move.source in remaining])
        for name in journal["folders"]:
            retried((self.folder / name).remove)
        move_all([last])
        retried(staging.remove)
        for number in self._journal_numbers():
            if number < journal["commit"]:
                retried((self._journals / f"{number}.json").remove)


def _host() -> str:
    """Identifies the namespace of process ids, since containers can share a host name."""
    namespace = "/proc/self/ns/pid"
    inode = os.stat(namespace).st_ino if os.path.exists(namespace) else 0
    return f"{socket.gethostname()}/{inode}"


def _is_dead(holder: dict[str, Any]) -> bool:
    if holder["host"] != _host():
        return False
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
