"""Proves that the table holds exactly the rows of data/."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from impute_dask.errors import listing
from impute_dask.retrying import is_passing, retried
from impute_dask.storage.checksums import checksum
from impute_dask.storage.location import Local, Location
from impute_dask.storage.output.delta.digest import MODULUS, digest
from impute_dask.storage.output.delta.history import erasure_id
from impute_dask.storage.output.delta.log import DamagedLog, Log, Snapshot
from impute_dask.storage.output.delta.metadata import has_column_mapping
from impute_dask.storage.output.delta.schema import bare
from impute_dask.storage.output.delta.target import DataFile, Partition, Target
from impute_dask.storage.output.manifest import DELTA, Manifest
from impute_dask.threads import Mapper


def _serially(function: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
    return list(map(function, items))


def problems(output: Location, manifest: Manifest, mapper: Mapper = _serially) -> list[str]:
    """Every way in which the table differs from the files of data/ that the manifest lists."""
    root = output / DELTA
    try:
        table = Log(root).latest()
    except DamagedLog as error:
        return [str(error)]
    if table.version < 0:
        return [f"{DELTA}/ holds no Delta table. Run the job again to write it."]
    target = Target.of(output, manifest, table)
    found = differences(root, table, target, mapper)

    names = sorted(target.mapped(table))
    copies = [(root / name, target.files[name]) for name in names]
    for name, is_good in zip(names, mapper(is_intact, copies, "Verifying Delta"), strict=True):
        if not is_good:
            found.append(f"{DELTA}/{name} is missing, or differs from its file in data/.")
    if (erased := manifest.get("erased")) and erasure_id(erased) not in table.transactions:
        found.append(f"The history of {DELTA}/ may still hold rows that run {erased} erased.")
    return found


def is_intact(pair: tuple[Location, DataFile]) -> bool:
    """Whether a link or copy in the table has the bytes of its file in data/."""
    copy, file = pair

    def check() -> bool:
        may_be_link = isinstance(copy, Local) and file.location.exists()
        if may_be_link and os.path.samefile(copy.url, file.location.url):
            return True
        with copy.open() as opened:
            return checksum(opened) == file.written["checksum"]

    try:
        return retried(check)
    except FileNotFoundError:
        return False


def differences(
    root: Location, table: Snapshot, target: Target, mapper: Mapper = _serially
) -> list[str]:
    """How schema and rows differ. Files that map one to one are taken at their word; all others
    are read, on both sides, and compared partition by partition."""
    if found := list(_layout_differences(table, target)):
        return found
    mapped = target.mapped(table)
    files = [
        (root / path, target.partition(add["partitionValues"]), 1)
        for path, add in table.files.items()
        if path not in mapped
    ]
    files += [(f.location, f.partition, -1) for n, f in target.files.items() if n not in mapped]
    columns = pa.schema(field for field in target.arrow if field.name not in target.keys.names)
    digests = mapper(partial(_digest, columns), [file[0] for file in files], "Comparing Delta")

    surplus, sums, unread = Counter[Partition](), Counter[Partition](), set[Partition]()
    for (location, partition, sign), result in zip(files, digests, strict=True):
        if result is None:
            found.append(f"{location} is missing or cannot be read.")
            unread.add(partition)
        else:
            surplus[partition] += sign * result[0]
            sums[partition] += sign * result[1]
    for partition, rows in surplus.items():
        if partition in unread or not (rows or sums[partition] % MODULUS):
            continue
        where = "/".join(f"{key}={'NULL' if v is None else v}" for key, v in partition)
        count = f"{abs(rows):,} {'row' if abs(rows) == 1 else 'rows'}"
        what = "other values" if not rows else f"{count} {'more' if rows > 0 else 'fewer'}"
        found.append(f"{DELTA}/ has {what} than data/{' in ' * bool(where)}{where}.")
    return found


def _layout_differences(table: Snapshot, target: Target) -> Iterator[str]:
    """What makes readers see other rows than those in the files, or in other columns."""
    ours, theirs = dict(bare(target.schema)), dict(bare(table.schema))
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        yield f"{DELTA}/ and data/ have different schemas, in {listing(differing)}."
    elif not target.has_layout_of(table):
        yield f"{DELTA}/ has another order of columns, or other partition columns, than data/."
    if has_column_mapping(table):
        yield f"{DELTA}/ uses column mapping, so its columns need not be those of data/."
    if any(add.get("deletionVector") for add in table.files.values()):
        yield f"{DELTA}/ has deletion vectors, which hide rows of its files."


def _digest(columns: pa.Schema, location: Location) -> tuple[int, int] | None:
    try:
        return retried(lambda: digest(location, columns))
    except (OSError, pa.ArrowException) as error:
        if is_passing(error):
            raise
        return None
