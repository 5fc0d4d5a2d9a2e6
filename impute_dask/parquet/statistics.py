"""A column chunk's counts and bounds, by the rules of parquet.thrift."""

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
    """Whether pyarrow orders the leaf's physical values as the format orders their meanings."""
    element = leaf.element
    if element.type not in (Type.BYTE_ARRAY, Type.FIXED):
        return element.type != Type.INT96
    if physical.is_decimal(element) and not types.is_decimal(physical.physical_type(element)):
        return False
    return physical.sort_key(element) is not None


def of_values(array: pa.Array, leaf: Leaf) -> Statistics:
    found = Statistics().but(null_count=array.null_count)
    if key := physical.sort_key(leaf.element):
        values = array.drop_null().unique().to_pylist()
        found.min, found.max = (f(values, key=key, default=None) for f in (min, max))
    return found


def of_numbers(array: pa.Array) -> Statistics | None:
    """None unless every cell is a number."""
    if array.null_count or array.type not in _NUMBERS:
        return None
    values = numbers.raw(array)
    low, high = values.min(), values.max()
    found = Statistics().but(null_count=0, is_min_exact=True, is_max_exact=True)
    if types.is_floating(array.type):
        if np.isnan(low):
            return None
        low, high, found.nan_count = low or -abs(low), high or abs(high), 0
    found.min, found.max = low.tobytes(), high.tobytes()
    if not types.is_unsigned_integer(array.type):
        found.old_min, found.old_max = found.min, found.max
    return found


def complete_for_floats(found: Statistics, array: pa.Array) -> None:
    if found.nan_count is None:
        is_nan = np.isnan(numbers.raw(array))
        found.nan_count = int(np.count_nonzero(is_nan & is_present(array))) if is_nan.any() else 0
    # A bound of zero has the outer sign, which in IEEE 754's total order no cell need have.
    if found.min == bytes(array.type.byte_width - 1) + b"\x80":
        found.is_min_exact = False
    if found.max == bytes(array.type.byte_width):
        found.is_max_exact = False


def merge(pieces: Sequence[ColumnMetaData], leaf: Leaf) -> Statistics | None:
    parts = [(piece.statistics, piece.num_values) for piece in pieces if piece.statistics]
    if len(parts) < len(pieces) or any(own.null_count is None for own, _ in parts):
        return None
    merged = Statistics().but(null_count=sum(own.null_count or 0 for own, _ in parts))
    if all(own.nan_count is not None for own, _ in parts):
        merged.nan_count = sum(own.nan_count or 0 for own, _ in parts)
    valued = [own for own, values in parts if (own.null_count or 0) + (own.nan_count or 0) < values]
    lows = [own.min for own in valued if own.min is not None]
    highs = [own.max for own in valued if own.max is not None]
    if (key := physical.sort_key(leaf.element)) and len(lows) == len(highs) == len(valued) > 0:
        merged.min, merged.max = min(lows, key=key), max(highs, key=key)
    return merged
