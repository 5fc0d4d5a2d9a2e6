"""Reads and writes a Delta transaction log, as the protocol in delta-io/delta describes it.

The deltalake library cannot change a schema and files in one commit while keeping the table's id,
does not show a commit's actions, and cannot leave tombstones out of a checkpoint.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from impute_dask.errors import InputError
from impute_dask.io.files import flush_all
from impute_dask.io.location import Location
from impute_dask.parquet.reader import open_reader
from impute_dask.retry import retried

FOLDER = "_delta_log"
LAST_CHECKPOINT = "_last_checkpoint"

Json = dict[str, Any]
Action = dict[str, Json]
"""One line of a commit, such as {"add": {...}}."""

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.([^.]+))?\.(?:parquet|json)")


def _struct(**fields: pa.DataType) -> pa.DataType:
    return pa.struct(fields.items())


_TEXT, _INT, _LONG, _FLAG = pa.string(), pa.int32(), pa.int64(), pa.bool_()
_MAP, _TEXTS = pa.map_(_TEXT, _TEXT), pa.list_(_TEXT)
_VECTOR = _struct(
    storageType=_TEXT, pathOrInlineDv=_TEXT, offset=_INT, sizeInBytes=_INT, cardinality=_LONG
)
_FILE = {
    "path": _TEXT, "partitionValues": _MAP, "size": _LONG, "dataChange": _FLAG,
    "deletionVector": _VECTOR,
}  # fmt: skip
_CHECKPOINT_COLUMNS = {
    "protocol": _struct(
        minReaderVersion=_INT, minWriterVersion=_INT, readerFeatures=_TEXTS, writerFeatures=_TEXTS
    ),
    "metaData": _struct(
        id=_TEXT,
        name=_TEXT,
        description=_TEXT,
        format=_struct(provider=_TEXT, options=_MAP),
        schemaString=_TEXT,
        partitionColumns=_TEXTS,
        createdTime=_LONG,
        configuration=_MAP,
    ),
    "txn": _struct(appId=_TEXT, version=_LONG, lastUpdated=_LONG),
    "domainMetadata": _struct(domain=_TEXT, configuration=_TEXT, removed=_FLAG),
    "add": _struct(**_FILE, modificationTime=_LONG, stats=_TEXT, tags=_MAP),
    "remove": _struct(**_FILE, deletionTimestamp=_LONG, extendedFileMetadata=_FLAG),
}


class DamagedLog(InputError):
    """The log is unreadable or has commits missing."""


class CommitConflict(Exception):
    """Another writer has committed the same version first."""


@dataclass
class Snapshot:
    """A table at one version. Version -1 is a table that does not exist yet."""

    version: int = -1
    protocol: Json = field(default_factory=dict)
    metadata: Json = field(default_factory=dict)
    files: dict[str, Json] = field(default_factory=dict)
    tombstones: dict[str, Json] = field(default_factory=dict)
    """The `add` and `remove` actions in force, by the file's decoded path."""
    transactions: dict[str, Json] = field(default_factory=dict)
    domains: dict[str, Json] = field(default_factory=dict)

    @property
    def schema(self) -> Json:
        return json.loads(self.metadata.get("schemaString", '{"type":"struct","fields":[]}'))

    @property
    def partition_columns(self) -> list[str]:
        return self.metadata.get("partitionColumns") or []

    @property
    def properties(self) -> dict[str, str]:
        return self.metadata.get("configuration") or {}

    def apply(self, version: int, actions: Iterable[Action]) -> None:
        self.version = version
        # A new deletion vector removes and adds one path, in any order.
        for action in sorted(actions, key=lambda action: "remove" not in action):
            match action:
                case {"add": add}:
                    self.files[path := unquote(add["path"])] = add
                    self.tombstones.pop(path, None)
                case {"remove": remove}:
                    self.tombstones[path := unquote(remove["path"])] = remove
                    self.files.pop(path, None)
                case {"metaData": metadata}:
                    self.metadata = _without_nulls(metadata)
                case {"protocol": protocol}:
                    self.protocol = _without_nulls(protocol)
                case {"txn": transaction}:
                    self.transactions[transaction["appId"]] = transaction
                case {"domainMetadata": domain}:
                    self.domains[domain["domain"]] = domain


class DeltaLog:
    """The log of the table at `root`, as it was listed once, and what we have committed since."""

    def __init__(self, root: Location) -> None:
        self.root, self.folder = root, root / FOLDER
        self.commits: set[int] = set()
        self._actions: dict[int, list[Action]] = {}
        parts: dict[tuple[int, int, str | None], list[str]] = {}
        for name in sorted(retried(self.folder.files)):
            if match := _COMMIT.fullmatch(name):
                self.commits.add(int(match[1]))
            elif match := _CHECKPOINT.fullmatch(name):
                parts.setdefault((int(match[1]), int(match[2] or 1), match[3]), []).append(name)
        self.checkpoints = {
            version: names for (version, count, _), names in parts.items() if len(names) == count
        }

    def actions(self, version: int) -> list[Action]:
        if version not in self._actions:
            self._actions[version] = list(self._read(f"{version:020}.json"))
        return self._actions[version]

    def info(self, version: int) -> Json:
        """A commit's `commitInfo`, if the log still has it."""
        actions = self.actions(version) if version in self.commits else []
        return next((action["commitInfo"] for action in actions if "commitInfo" in action), {})

    def latest(self) -> Snapshot:
        version = max([*self.commits, *self.checkpoints], default=-1)
        snapshot = self.snapshot(version)
        if snapshot is None or (version >= 0 and not (snapshot.metadata and snapshot.protocol)):
            raise self._damaged("commits are missing")
        return snapshot

    def snapshot(self, version: int) -> Snapshot | None:
        """None if the log no longer reaches back to that version."""
        start = max((known for known in self.checkpoints if known <= version), default=-1)
        versions = range(start + 1, version + 1)
        if not self.commits.issuperset(versions):
            return None
        snapshot = Snapshot()
        parts = self.checkpoints.get(start, [])
        snapshot.apply(start, (action for name in parts for action in self._read(name)))
        for number in versions:
            snapshot.apply(number, self.actions(number))
        return snapshot

    def commit(self, snapshot: Snapshot, actions: list[Action]) -> None:
        """Write the version after `snapshot`, and advance `snapshot` to it."""
        version = snapshot.version + 1
        content = "".join(f"{json.dumps(action, separators=(',', ':'))}\n" for action in actions)
        file = self.folder / f"{version:020}.json"
        if not retried(lambda: file.create(content.encode())):
            raise CommitConflict
        flush_all([file])
        self.commits.add(version)
        self._actions[version] = actions
        snapshot.apply(version, actions)

    def checkpoint(self, snapshot: Snapshot, stored: Container[str]) -> None:
        """Write a classic checkpoint, with tombstones only for the `stored` files."""
        bodies: dict[str, Iterable[Json]] = {
            "protocol": [snapshot.protocol],
            "metaData": [snapshot.metadata],
            "txn": snapshot.transactions.values(),
            "domainMetadata": [d for d in snapshot.domains.values() if not d["removed"]],
            "add": [add | {"dataChange": False} for add in snapshot.files.values()],
            "remove": [
                remove | {"dataChange": False}
                for path, remove in snapshot.tombstones.items()
                if path in stored
            ],
        }
        rows = [{kind: body} for kind, each in bodies.items() for body in each]
        content = pa.BufferOutputStream()
        table = pa.Table.from_pylist(rows, pa.schema(_CHECKPOINT_COLUMNS))
        pq.write_table(table, content, store_schema=False)
        file = self.folder / f"{snapshot.version:020}.checkpoint.parquet"
        whole = content.getvalue().to_pybytes()
        retried(lambda: file.write(whole))
        flush_all([file])
        pointer = json.dumps({"version": snapshot.version, "size": len(rows)}).encode()
        retried(lambda: (self.folder / LAST_CHECKPOINT).write(pointer))
        self.checkpoints[snapshot.version] = [file.name]

    def _read(self, name: str) -> Iterator[Action]:
        try:
            content = retried((self.folder / name).read)
            if name.endswith(".json"):
                rows = list(map(json.loads, content.strip().split(b"\n")))
            else:
                rows = _checkpoint_rows(content)
        except (ValueError, FileNotFoundError, pa.ArrowException) as error:
            raise self._damaged(f"{name} cannot be read") from error
        for action in map(_without_nulls, rows):
            if "sidecar" in action:
                yield from self._read(f"_sidecars/{action['sidecar']['path'].rpartition('/')[2]}")
            else:
                yield action

    def _damaged(self, why: str) -> DamagedLog:
        return DamagedLog(
            f"The log of the Delta table {self.root} is damaged: {why}. Restore it from a backup, "
            "or delete that folder, and the next run builds a new table from data/."
        )


def _checkpoint_rows(content: bytes) -> list[Action]:
    reader = open_reader(pa.BufferReader(content))
    leaves = [
        i
        for i, path in enumerate(reader.column_paths)
        if path[0] in (*_CHECKPOINT_COLUMNS, "sidecar") and not path[1].endswith("_parsed")
    ]
    return reader.read_all(leaves, use_threads=False).to_pylist(maps_as_pydicts="lossy")


def _without_nulls(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}
