"""A column chunk's statistics (null count, minimum, maximum), as parquet.thrift defines them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.parquet import physical
from impute_dask.parquet.footer import Leaf
from impute_dask.parquet.format import ColumnMetaData, Statistics, Type
from impute_dask.table import numbers
from impute_dask.table.arrays import is_present

_NUMBERS = {pa.int32(), pa.int64(), pa.uint32(), pa.uint64(), pa.float32(), pa.float64()}


def sorts_natively(leaf: Leaf) -> bool:
    """Whether pyarrow's order of the leaf's physical values is that of its logical type."""
    element = leaf.element
    if element.type not in (Type.BYTE_ARRAY, Type.FIXED):
        return element.type != Type.INT96
    if physical.is_decimal(element) and not types.is_decimal(physical.physical_type(element)):
        return False
    return physical.sort_key(element) is not None


def of_values(array: pa.Array, leaf: Leaf) -> Statistics:
    stats = Statistics().replace(null_count=array.null_count)
    if key := physical.sort_key(leaf.element):
        values = array.drop_null().unique().to_pylist()
        stats.min, stats.max = (f(values, key=key, default=None) for f in (min, max))
    return stats


def of_numbers(array: pa.Array) -> Statistics | None:
    """Statistics computed with NumPy, or None unless every cell is a number."""
    if array.null_count or array.type not in _NUMBERS:
        return None
    values = numbers.raw(array)
    low, high = values.min(), values.max()
    stats = Statistics().replace(null_count=0, is_min_exact=True, is_max_exact=True)
    if types.is_floating(array.type):
        if np.isnan(low):
            return None
        low, high, stats.nan_count = low or -abs(low), high or abs(high), 0
    stats.min, stats.max = low.tobytes(), high.tobytes()
    if not types.is_unsigned_integer(array.type):
        stats.old_min, stats.old_max = stats.min, stats.max
    return stats


def of_nans(array: pa.Array) -> Statistics | None:
    """Statistics without bounds, or None if no cell is NaN. Spark takes NaN for the largest
    number, and would skip its rows by a maximum that leaves it out."""
    if types.is_floating(array.type) and (is_nan := np.isnan(numbers.raw(array))).any():
        nans = int(np.count_nonzero(is_nan & is_present(array)))
        return Statistics().replace(null_count=array.null_count, nan_count=nans) if nans else None
    return None


def complete_for_floats(stats: Statistics) -> None:
    stats.nan_count = stats.nan_count or 0
    # A bound of zero has the outer sign, which in IEEE 754's total order no cell need have.
    if stats.min and stats.min.lstrip(b"\0") == b"\x80":
        stats.is_min_exact = False
    if stats.max and not any(stats.max):
        stats.is_max_exact = False


def merge(pieces: Sequence[ColumnMetaData], leaf: Leaf) -> Statistics | None:
    parts = [(piece.statistics, piece.num_values) for piece in pieces if piece.statistics]
    if len(parts) < len(pieces) or any(stats.null_count is None for stats, _ in parts):
        return None
    merged = Statistics().replace(null_count=sum(stats.null_count or 0 for stats, _ in parts))
    if all(stats.nan_count is not None for stats, _ in parts):
        merged.nan_count = sum(stats.nan_count or 0 for stats, _ in parts)
    valued = [stats for stats, values in parts if (stats.null_count or 0) < values]
    lows = [stats.min for stats in valued if stats.min is not None]
    highs = [stats.max for stats in valued if stats.max is not None]
    if (key := physical.sort_key(leaf.element)) and len(lows) == len(highs) == len(valued) > 0:
        merged.min, merged.max = min(lows, key=key), max(highs, key=key)
    return merged
