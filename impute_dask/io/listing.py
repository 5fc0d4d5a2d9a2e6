"""Finds the data files of an INPUT: a file, a folder, a glob, a URL or a Delta table."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.deltalake import Partitions, read_snapshot
from impute_dask.io.location import Local, Location, Stamp
from impute_dask.retry import retried
from impute_dask.table.paths import HIVE_NULL, sorted_paths

CONTROL_FOLDER = ".impute-dask"
"""The folder that marks an output as ours."""

_GLOB = re.compile(r"[*?\[]")
_SURROGATE = re.compile("[\udc80-\udcff]")
"""How Python reads the bytes of a file's name that are not UTF-8."""
_TEXT_TABLES = {"csv", "tsv", "psv", "json", "jsonl", "ndjson", "txt"}
_OTHER_TABLES = _TEXT_TABLES - {"txt"} | {"avro", "gz", "orc", "xls", "xlsx", "zip"}
_SIDE_FILES = _OTHER_TABLES | {
    "avsc", "bak", "crc", "db", "html", "inprogress", "ipynb", "lock", "log", "md", "pdf", "png",
    "py", "sql", "tmp", "toml", "txt", "xml", "yaml", "yml",
    "_copying_", "crdownload", "filepart", "part", "partial",  # uploads that are under way
}  # fmt: skip
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_ICEBERG = re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$")
_HIDDEN = re.compile(r"/(\.|_[^/=]*/|_[^/]*$)")


@dataclass(frozen=True)
class Listing:
    source: Location
    """INPUT as it was given."""
    root: Location
    files: dict[str, Stamp]
    """By path relative to the root, in the order of `sorted_paths`."""
    skipped: dict[str, Stamp] = field(default_factory=dict)
    """The files that are empty, or not Parquet by their names."""
    partitions: Partitions | None = None
    declared: Any = None
    """A Delta table's log gives each file's partition values, and the table's Arrow schema."""
    links: list[str] = field(default_factory=list)
    """Symbolic links to files that are listed under another path."""
    checksums: dict[str, str] = field(default_factory=dict)
    """The checksums of the files whose content had to be compared with that of others."""
    relocated: dict[str, Location] = field(default_factory=dict)
    """The locations of the files that are not at their path below the root."""

    def location(self, path: str) -> Location:
        return self.relocated.get(path) or self.root / path

    def would_list(self, location: Location) -> bool:
        """Whether a file there would be part of INPUT."""
        relative = self.source.url.removeprefix(self.root.url).lstrip("/")
        if not _GLOB.search(relative):
            return self.source.contains(location)
        from fsspec.utils import glob_translate

        pattern = re.compile(glob_translate(relative))
        path = location.resolved().removeprefix(self.root.resolved()).lstrip("/")
        return self.root.contains(location) and any(map(pattern.match, [*_folders(path)[1:], path]))

    def only(self, paths: Iterable[str]) -> "Listing":
        wanted = set(paths)
        return replace(self, files={p: stamp for p, stamp in self.files.items() if p in wanted})

    def per_file(self) -> list["Listing"]:
        """A listing for each file, which can be sent to a worker by itself."""
        return [
            Listing(
                self.source,
                self.root,
                {path: stamp},
                partitions={path: self.partition(path)},
                declared=self.declared,
                relocated={path: self.location(path)},
            )
            for path, stamp in self.files.items()
        ]

    def partition(self, path: str) -> dict[str, str | None]:
        """The Hive partition keys in a file's path, including those that INPUT itself ends in."""
        if self.partitions is not None:
            return self.partitions[path]
        return _keys_of(self.root.url, path.rpartition("/")[0])


def list_input(source: Location, may_be_empty: bool = False) -> Listing:
    listing = retried(lambda: _list(source))
    if not may_be_empty:
        refuse_empty(listing)
    return listing


def refuse_empty(listing: Listing) -> None:
    source, skipped = listing.source, listing.skipped
    if listing.files:
        return
    if listing.declared is not None:
        raise InputError(f"The Delta table {source} is empty.")
    if tables := [path for path in skipped if _extension(path) in _TEXT_TABLES | {"gz"}]:
        raise not_parquet(listing.root / tables[0])
    if not skipped and not retried(source.exists):
        raise InputError(f"{source} does not exist, or matches no file. Check the path.")
    others = f", only {quoted_list(skipped)}" if skipped else ""
    raise InputError(f"{source} holds no Parquet files{others}. Check the path.")


def may_hold_rows(path: str) -> bool:
    """Whether a skipped file is named like a table, in Parquet or in another format."""
    return _extension(path) in _OTHER_TABLES or _extension(path) not in _SIDE_FILES


def not_parquet(location: Location) -> InputError:
    kind = _extension(location.name.removesuffix(".gz"))
    what = f"a {kind.upper()} file, not Parquet" if kind in _TEXT_TABLES else "not a Parquet file"
    # The line is pasted into a shell, so only a name that needs no quoting goes into it.
    is_plain = kind in _TEXT_TABLES and re.fullmatch(r"[\w.-]+", location.name)
    text = location.name if is_plain else "table.csv"
    name = text.partition(".")[0]
    return InputError(
        f"{location} is {what}. Convert it first; for a CSV, with DuckDB:\n"
        f"  duckdb -c \"COPY (FROM '{text}') TO '{name}.parquet'\""
    )


@lru_cache(maxsize=1024)
def _keys_of(root: str, folder: str) -> dict[str, str | None]:
    """The files of a folder share the result, so it must not be changed."""
    above = re.search(r"(/[^/=]+=[^/]*)*$", root)
    names = f"{above[0] if above else ''}/{folder}".split("/")
    pairs = (name.partition("=") for name in names if "=" in name[1:])
    return {unquote(k): None if v == HIVE_NULL else unquote(v) for k, _, v in pairs}


def _list(source: Location) -> Listing:
    if (stamp := source.stamp()) is not None:
        return Listing(source, source.parent, {source.name: stamp})
    if (source / "_delta_log").exists():
        stamps, partitions, schema = read_snapshot(source)
        files = {path: stamps[path] for path in sorted_paths(stamps)}
        return Listing(source, source, files, partitions=partitions, declared=schema)
    root, stamps = source, source.files()
    if not stamps and _GLOB.search(source.url):
        while _GLOB.search(root.url) and not root.exists():
            root = root.parent
        stamps = _matching(root, source)
        for folder in {folder for path in stamps for folder in _folders(path)}:
            if "=" not in folder.rpartition("/")[2]:
                _refuse_inside_table(root / folder)
    elif any(path.startswith(f"{CONTROL_FOLDER}/") for path in stamps):
        raise InputError(f"{source} is an output of impute-dask. Its table is {source / 'data'}.")
    _refuse_table_formats(root, list(stamps))

    visible = sorted(path for path in stamps if not _is_hidden(path))
    files = {p: stamps[p] for p in visible if stamps[p].size and _extension(p) not in _SIDE_FILES}
    if undecodable := [path for path in files if not path.isascii() and _SURROGATE.search(path)]:
        shown = os.fsencode(undecodable[0]).decode(errors="backslashreplace")
        raise InputError(f"The name of {shown} in {root} is not UTF-8. Rename it.")
    skipped = {path: stamps[path] for path in visible if path not in files}
    links = _links(root, files) if isinstance(root, Local) else set()
    files = {path: files[path] for path in sorted_paths(files.keys() - links)}
    return Listing(source, root, files, skipped, links=sorted(links))


def _links(root: Location, files: dict[str, Stamp]) -> set[str]:
    """The paths that would read a file a second time, as `latest -> 2026-03-02` does."""
    repeated = {stamp for stamp, count in Counter(files.values()).items() if count > 1}
    targets = {p: (root / p).resolved() for p, stamp in files.items() if stamp in repeated}
    real_root, first = root.resolved(), dict[str, str]()
    for path in sorted(targets, key=lambda p: targets[p] != f"{real_root}/{p}"):
        first.setdefault(targets[path], path)
    return targets.keys() - first.values()


def _matching(root: Location, pattern: Location) -> dict[str, Stamp]:
    """The files that the pattern matches, or that lie in a folder that it matches."""
    stamps: dict[str, Stamp] = {}
    for url, stamp in pattern.matches().items():
        path = url.removeprefix(root.url).lstrip("/")
        inside = {"": stamp} if stamp else (root / path).files()
        stamps |= {f"{path}/{name}".strip("/"): file_stamp for name, file_stamp in inside.items()}
    return stamps


def _folders(path: str) -> list[str]:
    """The folders above a relative path, from the root's own empty one down."""
    return ["/".join(path.split("/")[:depth]) for depth in range(path.count("/") + 1)]


def _extension(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[2].lower() if "." in name else ""


def _is_hidden(path: str) -> bool:
    """A folder such as _k=1 is a partition; any other name that starts with _ or . is hidden."""
    return bool(_HIDDEN.search(f"/{path}")) or path.endswith("_$folder$")


def _refuse_table_formats(root: Location, paths: list[str]) -> None:
    """Refuse table formats that keep replaced files beside the live ones."""
    if any(_ICEBERG.search(path) for path in paths if path.endswith(".json")):
        raise _table_format(root, "Iceberg")
    for folder in {path.rpartition("/")[0] for path in paths}:
        for marker in _TABLE_FORMATS.keys() & folder.split("/"):
            raise _table_format(root, _TABLE_FORMATS[marker])
    while "=" in root.name or root.name == "data":
        root = root.parent
        if "=" not in root.name:
            _refuse_inside_table(root)


def _refuse_inside_table(folder: Location) -> None:
    """Skipped without permission, since credentials may reach no further than the input."""
    with suppress(PermissionError):
        for marker, kind in _TABLE_FORMATS.items():
            if (folder / marker).exists():
                raise _table_format(folder, kind)
        if (folder / "metadata/*.metadata.json").matches():
            raise _table_format(folder, "Iceberg")


def _table_format(root: Location, kind: str) -> InputError:
    remedy = "Export its current snapshot to plain Parquet first."
    if kind == "Delta Lake":
        remedy = "Give the folder that holds _delta_log, and no part or parent of it."
    return InputError(f"{root} holds a table in {kind} format, which keeps deleted files. {remedy}")
