"""Inputs that change between nights, each of which knows its rows as a plain list."""

import itertools
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

ROWS = 40
TYPES = {"id": pa.int64(), "x": pa.float64(), "version": pa.int64(), "n": pa.int32()}


def x_of(number):
    return None if number % 10 == 0 else number * 37 % 101 + 0.5


def table_of(rows):
    """`n` is wide, and `extra` is there, only in files with rows that need it."""
    types = TYPES | ({"n": pa.int64()} if any(row["n"] >= 2**31 for row in rows) else {})
    types |= {"extra": pa.string()} if any("extra" in row for row in rows) else {}
    return pa.Table.from_pylist(rows, pa.schema(types))


class Folder:
    """Parquet files, in folders by day or all in one."""

    def __init__(self, root, is_flat):
        self.root, self.is_flat = root, is_flat
        self.files, self.broken, self._names = {}, set(), itertools.count()

    def rows(self):
        return [row for rows in self.files.values() for row in rows]

    def folder_of(self, path):
        return path.rpartition("/")[0]

    def new_path(self, folder):
        return f"{folder}/part-{next(self._names)}.parquet".lstrip("/")

    def put(self, path, rows):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table_of(rows), self.root / path)
        self.files[path] = rows
        self.broken.discard(path)

    def append(self, day, rows):
        self.put(path := self.new_path("" if self.is_flat else f"day={day}"), rows)
        return path

    def remove(self, path):
        (self.root / path).unlink()
        self.broken.discard(path)
        return self.files.pop(path)

    def rename(self, path, folder):
        new = self.new_path(folder)
        (self.root / new).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self.root / path, self.root / new)
        self.files[new] = self.files.pop(path)
        self.broken = {new if broken_path == path else broken_path for broken_path in self.broken}

    def rewrite(self, path, rows, in_place):
        if not in_place:
            self.remove(path)
        self.put(path if in_place else self.new_path(self.folder_of(path)), rows)

    def compact(self, paths):
        rows = [row for path in paths for row in self.remove(path)]
        self.put(self.new_path(self.folder_of(paths[0])), rows)

    def damage(self, path, how):
        content = (self.root / path).read_bytes()
        damaged = {
            "empty": b"",
            "cut": content[:-30],
            "page": b"PAR1" + b"\xff" * 40 + content[44:],
        }
        (self.root / path).write_bytes(damaged[how])
        self.broken.add(path)


class Delta:
    """A Delta table, changed by the deltalake library."""

    broken = frozenset()

    def __init__(self, root, is_flat):
        self.root, self.is_flat = root, is_flat

    def rows(self):
        return pa.table(DeltaTable(self.root).scan().read_all()).to_pylist()

    def append(self, day, rows, mode="append"):
        table = table_of(rows).append_column("day", pa.array([day] * len(rows)))
        partitions = None if self.is_flat else ["day"]
        schema_mode = "merge" if self.root.exists() else None
        write_deltalake(
            self.root, table, mode=mode, partition_by=partitions, schema_mode=schema_mode
        )

    def delete(self, ids):
        DeltaTable(self.root).delete(_among(ids))

    def update(self, ids, **values):
        DeltaTable(self.root).update(values, predicate=_among(ids))

    def optimize(self):
        DeltaTable(self.root).optimize.compact()


def _among(ids):
    return f"id in ({', '.join(map(str, ids))})"
