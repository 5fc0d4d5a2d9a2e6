"""Verifies that the Delta table holds exactly the rows of data/."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.drawing.text import counted
from impute_dask.errors import quoted_list
from impute_dask.io.delta.history import erasure_id
from impute_dask.io.delta.log import DamagedLog, DeltaLog, Snapshot
from impute_dask.io.delta.metadata import has_column_mapping
from impute_dask.io.delta.target import DataFile, PartitionValues, TargetTable, without_metadata
from impute_dask.io.files import checksum
from impute_dask.io.location import Local, Location
from impute_dask.io.manifest import DELTA, Manifest
from impute_dask.parquet.reader import REQUEST_BYTES, is_remote, leaf_positions, open_reader
from impute_dask.retry import is_transient, retried
from impute_dask.table.arrays import decoded, from_buffer, is_present, working
from impute_dask.table.hashing import hash_rows, mix, sum_segments
from impute_dask.threads import Mapper

MODULUS = 2**64

_BATCH_BYTES = 8 * 2**20
_MAX_ROWS = 2**16


def digest(location: Location, columns: pa.Schema) -> tuple[int, int]:
    """The number of rows, and the sum of their hashes modulo `MODULUS`: a multiset hash.

    It depends neither on the rows' order nor on their encoding. The file is read as a Delta reader
    would: by name, with null for a column that it lacks.
    """
    rows = total = 0
    with location.open() as file:
        buffer = REQUEST_BYTES // max(len(columns), 1) + 2**16 if is_remote(file) else 2**16
        reader = open_reader(file, buffer_size=buffer)
        positions = leaf_positions(reader.schema_arrow)
        leaves = list(chain.from_iterable(positions.get(name, ()) for name in columns.names))
        for g in range(reader.num_row_groups):
            group = reader.metadata.row_group(g)
            size = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            for batch in reader.iter_batches(min(max(size, 1), _MAX_ROWS), [g], leaves, False):
                arrays = [
                    decoded(working(batch[f.name])).cast(f.type)
                    if f.name in positions
                    else pa.nulls(len(batch), f.type)
                    for f in columns
                ]
                rows += len(batch)
                total += int(hash_rows(list(map(_hashable, arrays)), len(batch)).sum())
    return rows, total % MODULUS


def _hashable(array: pa.Array) -> pa.Array:
    """A column that `hash_rows` takes: nested values become their hashes, and NaNs one NaN."""
    type_ = array.type
    if types.is_floating(type_):
        return pc.if_else(pc.is_nan(array), pa.scalar(np.nan, type_), array)
    if types.is_struct(type_):
        hashes = hash_rows(list(map(_hashable, array.flatten())), len(array))
    elif types.is_nested(type_):
        offsets = np.asarray(array.offsets, np.int64)
        items = array.values[offsets[0] : offsets[-1]]
        item_hashes = hash_rows([_hashable(items)], len(items))
        hashes = sum_segments(offsets, lambda positions: mix(item_hashes ^ mix(positions)))
    else:
        return array
    return from_buffer(hashes, pa.uint64(), is_present(array))


def _serially(function: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
    return list(map(function, items))


def problems(output: Location, manifest: Manifest, mapper: Mapper = _serially) -> list[str]:
    """Every way in which the table differs from the files of data/ that the manifest lists."""
    root = output / DELTA
    try:
        table = DeltaLog(root).latest()
    except DamagedLog as error:
        return [str(error)]
    if table.version < 0:
        return [f"{DELTA}/ holds no Delta table. Run the job again to write it."]
    target = TargetTable.of(output, manifest, table)
    messages = differences(root, table, target, mapper)

    names = sorted(target.mapped(table))
    copies = [(root / name, target.files[name]) for name in names]
    for name, is_good in zip(names, mapper(is_intact, copies, "Verifying Delta"), strict=True):
        if not is_good:
            messages.append(f"{DELTA}/{name} is missing, or differs from its file in data/.")
    if (erased := manifest.get("erased")) and erasure_id(erased) not in table.transactions:
        messages.append(f"The history of {DELTA}/ may still hold rows that run {erased} erased.")
    return messages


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
    root: Location, table: Snapshot, target: TargetTable, mapper: Mapper = _serially
) -> list[str]:
    """How schema and rows differ. Files that map one to one are not read. All others are read on
    both sides, and their digests compared partition by partition."""
    if messages := list(_layout_differences(table, target)):
        return messages
    mapped = target.mapped(table)
    files = [
        (root / path, target.partition(add["partitionValues"]), 1)
        for path, add in table.files.items()
        if path not in mapped
    ]
    files += [(f.location, f.partition, -1) for n, f in target.files.items() if n not in mapped]
    columns = pa.schema(field for field in target.arrow if field.name not in target.keys.names)
    digests = mapper(
        partial(_digest_if_readable, columns), [file[0] for file in files], "Comparing Delta"
    )

    surplus, sums = Counter[PartitionValues](), Counter[PartitionValues]()
    unread = set[PartitionValues]()
    for (location, partition, sign), result in zip(files, digests, strict=True):
        if result is None:
            messages.append(f"{location} is missing or cannot be read.")
            unread.add(partition)
        else:
            surplus[partition] += sign * result[0]
            sums[partition] += sign * result[1]
    for partition, rows in surplus.items():
        if partition in unread or not (rows or sums[partition] % MODULUS):
            continue
        where = "/".join(f"{key}={'NULL' if v is None else v}" for key, v in partition)
        count = counted(abs(rows), "row")
        what = "other values" if not rows else f"{count} {'more' if rows > 0 else 'fewer'}"
        messages.append(f"{DELTA}/ has {what} than data/{' in ' * bool(where)}{where}.")
    return messages


def _layout_differences(table: Snapshot, target: TargetTable) -> Iterator[str]:
    """What makes readers see other rows than those in the files, or in other columns."""
    ours, theirs = dict(without_metadata(target.schema)), dict(without_metadata(table.schema))
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        yield f"{DELTA}/ and data/ have different schemas, in {quoted_list(differing)}."
    elif not target.has_layout_of(table):
        yield f"{DELTA}/ has another order of columns, or other partition columns, than data/."
    if has_column_mapping(table):
        yield f"{DELTA}/ uses column mapping, so its columns need not be those of data/."
    if any(add.get("deletionVector") for add in table.files.values()):
        yield f"{DELTA}/ has deletion vectors, which hide rows of its files."


def _digest_if_readable(columns: pa.Schema, location: Location) -> tuple[int, int] | None:
    try:
        return retried(lambda: digest(location, columns))
    except (OSError, pa.ArrowException) as error:
        if is_transient(error):
            raise
        return None
