"""A digest of a file's rows that depends neither on their order nor on how they are stored."""

from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.storage.location import REQUEST_BYTES, Location, is_remote
from impute_dask.storage.parquet.footer import open_reader
from impute_dask.storage.parquet.reader import leaf_positions
from impute_dask.table.arrays import from_slots, is_present, plain, working
from impute_dask.table.hashing import hash_rows, mix

MODULUS = 2**64

_BATCH_BYTES = 8 * 2**20
_MOST_ROWS = 2**16


def digest(location: Location, columns: pa.Schema) -> tuple[int, int]:
    """The number of rows, and the sum of their hashes modulo `MODULUS`: a multiset hash.

    The file is read as a Delta reader would: by name, with null for a column that it lacks.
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
            for batch in reader.iter_batches(min(max(size, 1), _MOST_ROWS), [g], leaves, False):
                arrays = [
                    plain(working(batch[f.name])).cast(f.type)
                    if f.name in positions
                    else pa.nulls(len(batch), f.type)
                    for f in columns
                ]
                rows += len(batch)
                total += int(_hashes(arrays, len(batch)).sum())
    return rows, total % MODULUS


def _hashes(arrays: list[pa.Array], rows: int) -> np.ndarray:
    return hash_rows(list(map(_flat, arrays)), rows)


def _flat(array: pa.Array) -> pa.Array:
    """A column that `hash_rows` takes: nested values become their hashes, and NaNs one NaN."""
    type_ = array.type
    if types.is_floating(type_):
        return pc.if_else(pc.is_nan(array), pa.scalar(np.nan, type_), array)
    if types.is_struct(type_):
        hashes = _hashes(array.flatten(), len(array))
    elif types.is_nested(type_):
        offsets = np.asarray(array.offsets, np.int64)
        items = array.values[offsets[0] : offsets[-1]]
        offsets = offsets - offsets[0]
        positions = np.arange(len(items)) - np.repeat(offsets[:-1], np.diff(offsets))
        sums = np.zeros(len(items) + 1, np.uint64)
        np.cumsum(mix(_hashes([items], len(items)) ^ mix(positions)), out=sums[1:])
        hashes = np.diff(sums[offsets])
    else:
        return array
    return from_slots(hashes, pa.uint64(), is_present(array))
