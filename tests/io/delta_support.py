"""An output with a Delta table, whose data/ and manifest the tests write by hand."""

import io
import json
from copy import deepcopy
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

from impute_dask.io import delta
from impute_dask.io.deltalake import storage_options
from impute_dask.io.files import digest_of
from impute_dask.io.location import locate
from impute_dask.io.manifest import encode_schema

ALL = [1, 2, 3, 4, 5]
"""The ids in `two_nights`."""


class Lake:
    def __init__(self, place, **keys):
        self.output = locate(place)
        self.root = self.output / "delta"
        self.manifest = {
            "format": "impute-dask", "format_version": 1, "kind": "run", "run": "run",
            "delta": True, "keys": encode_schema(pa.schema(keys)), "dropped_columns": [],
            "added_columns": [], "other_files": {}, "files": [],
        }  # fmt: skip
        self.committed = None

    def put(self, path, content, **options):
        """Publish a file. `content` is a table, or the ids of its rows."""
        if isinstance(content, list):
            content = pa.table({"id": content, "x": [i / 2 for i in content]})
        pq.write_table(content, buffer := io.BytesIO(), **options)
        self.drop(path)
        (self.output / f"data/{path}").write(buffer.getvalue())
        folders = (folder.split("=") for folder in path.split("/")[:-1])
        entry = {
            "path": path,
            "partition": {k: None if v == "NULL" else unquote(v) for k, v in folders},
            "rows": len(content),
            "outputs": {f"data/{path}": digest_of(buffer.getvalue())},
        }
        self.manifest["files"].append(entry)
        self.manifest["schema"] = encode_schema(pq.read_schema(buffer).remove_metadata())
        return self

    def drop(self, path):
        self.manifest["files"] = [e for e in self.manifest["files"] if e["path"] != path]
        (self.output / f"data/{path}").unlink()
        return self

    def mirror(self, source=None, force=False):
        """Commit the manifest, mirror it, and check that this is all there was to do."""
        self.committed = deepcopy(self.manifest)
        source = source and locate(source)
        changed = delta.mirror(self.output, self.manifest, source, force)
        assert not delta.mirror(self.output, self.manifest, source)
        assert (self.problems(), self.foreign_change()) == ([], None)
        return changed

    def problems(self):
        return delta.problems(self.output, self.manifest)

    def foreign_change(self):
        return delta.foreign_change(self.output, self.committed)

    def table(self, version=None):
        return DeltaTable(self.root.url, version, storage_options())

    def read(self, version=None):
        rows = pa.table(self.table(version).scan().read_all()).to_pylist()
        return pa.Table.from_pylist(sorted(rows, key=lambda row: row["id"]))

    def ids(self, version=None):
        rows = pa.table(self.table(version).scan(["id"]).read_all())
        return sorted(rows["id"].to_pylist())

    def append(self, columns):
        rows = pa.table(columns)
        write_deltalake(self.root.url, rows, mode="append", storage_options=storage_options())

    def commit(self, *actions):
        """Commit what the deltalake library cannot write."""
        name = f"_delta_log/{self.table().version() + 1:020}.json"
        (self.root / name).write("\n".join(map(json.dumps, actions)).encode())

    def actions(self, kind, version=None):
        version = self.table().version() if version is None else version
        lines = (self.root / f"_delta_log/{version:020}.json").read().splitlines()
        return [action[kind] for action in map(json.loads, lines) if kind in action]

    def vacuum(self):
        self.table().vacuum(0, dry_run=False, enforce_retention_duration=False)

    def expire_log(self):
        """Leave only the latest version in the log, as its retention does in time."""
        self.table().create_checkpoint()
        latest, log = f"{self.table().version():020}", self.root / "_delta_log"
        for name in log.files():
            if name < latest:
                (log / name).unlink()


def two_nights(place):
    lake = Lake(place, k=pa.string())
    lake.put("k=a/1", [1, 2]).mirror()
    lake.put("k=a/2", [3]).put("k=b/1", [4]).put("k=b/2", [5]).mirror()
    return lake


def with_features(*names, readers=()):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    features = {"readerFeatures": list(readers), "writerFeatures": [*names, *readers]}
    return {"protocol": versions | features}
