"""Sorting rows by groups and by keys of any type, and what follows from it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.table import numbers
from impute_dask.table.arrays import factorize


def ranks(array: pa.Array) -> np.ndarray:
    """Numbers that sort as the cells do, within this array. Arbitrary under nulls."""
    if types.is_dictionary(array.type):
        known = ranks(array.dictionary)
        return known.take(numbers.ticks(array.indices), mode="clip") if len(known) else known
    if numbers.has_ticks(array.type) and not types.is_decimal(array.type):
        return numbers.ticks(array)
    return pc.rank(array, tiebreaker="dense").to_numpy()


def sort_order(groups: np.ndarray, keys: Sequence[pa.Array]) -> np.ndarray:
    """By group hash and then by the keys. Tied rows stay as they are."""
    distinct, index = factorize(groups)
    # NumPy sorts small integers by radix, in linear time.
    codes = np.argsort(np.argsort(distinct)).astype(np.min_scalar_type(len(distinct)))[index]
    order = np.argsort(codes, kind="stable")
    columns, is_tied = [codes, *map(ranks, keys)], np.True_
    for column in (column[order] for column in columns):
        if (is_tied & (column[1:] < column[:-1])).any():
            return np.lexsort(columns[::-1])
        is_tied = is_tied & (column[1:] == column[:-1])
    return order


def is_placed(keys: Sequence[pa.Array], rows: int) -> np.ndarray:
    """A row whose key is missing or infinite has no place in its series."""
    return np.logical_and.reduce([np.ones(rows, bool), *map(numbers.is_finite, keys)])


def commonest(codes: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The flat index of each column's commonest code among those inside; of tied ones the least."""
    order, gap = np.lexsort((codes, ~inside), axis=0), np.arange(codes.shape[1])
    codes, inside, place = codes[order, gap], inside[order, gap], np.arange(len(codes))[:, None]
    is_new = codes != np.roll(codes, 1, axis=0)
    streak = place - np.maximum.accumulate(place * is_new, axis=0) + 1
    return order[(streak * inside).argmax(axis=0), gap] * len(gap) + gap
