"""Stable sorting of rows by group and by keys of any type."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.table import numbers
from impute_dask.table.arrays import buffer_view, factorize
from impute_dask.table.hashing import hash_rows


class Groups(NamedTuple):
    hashes: np.ndarray
    """Ascending. Some may belong to no row."""
    codes: np.ndarray
    """Each row's position among them."""

    @classmethod
    def of(cls, hashes: np.ndarray) -> "Groups":
        return cls._ascending(*factorize(hashes))

    @classmethod
    def by(cls, columns: Sequence[pa.Array], rows: int) -> "Groups":
        """Like `of` on the row hashes, but a single column's distinct values are hashed once."""
        if not columns:
            return cls(hash_rows([], 1), np.zeros(rows, np.uint8))
        if len(columns) > 1 or columns[0].null_count == rows:
            return cls.of(hash_rows(columns, rows))
        encoded = pc.dictionary_encode(columns[0])
        levels = pa.concat_arrays([encoded.dictionary, pa.nulls(1, encoded.dictionary.type)])
        index = encoded.indices
        if encoded.null_count:
            index = index.fill_null(len(levels) - 1)
        return cls._ascending(hash_rows([levels], len(levels)), buffer_view(index, np.int32))

    @classmethod
    def _ascending(cls, hashes: np.ndarray, index: np.ndarray) -> "Groups":
        hashes, codes = np.unique(hashes, return_inverse=True)
        return cls(hashes, codes.astype(np.min_scalar_type(len(hashes))).take(index))


def ranks(array: pa.Array) -> np.ndarray:
    """Numbers that sort as the cells do, within this array. Arbitrary under nulls."""
    if types.is_null(array.type):
        return np.zeros(len(array), np.uint8)
    if types.is_dictionary(array.type):
        levels = ranks(array.dictionary)
        return levels.take(numbers.raw(array.indices), mode="clip") if len(levels) else levels
    if numbers.is_quantity(array.type) and not types.is_decimal(array.type):
        return numbers.raw(array)
    return pc.rank(array, tiebreaker="dense").to_numpy()


def sort_order(groups: np.ndarray, keys: Sequence[pa.Array]) -> np.ndarray:
    """By group hash and then by the keys. Tied rows stay as they are."""
    return stable_order(Groups.of(groups).codes, *map(ranks, keys))


def stable_order(*columns: np.ndarray) -> np.ndarray:
    """The stable order of rows by numeric columns, the most significant first.

    NumPy sorts plain integers with SIMD, many times faster than it argsorts. So each row's keys are
    packed above its position into words, which are sorted least significant first (an LSD radix
    sort). On a million rows this is ten times faster than `np.lexsort`; see
    benchmarks/suites/kernels.py.
    """
    rows, order = len(columns[0]), None
    while columns and (columns[-1][1:] >= columns[-1][:-1]).all():
        columns = columns[:-1]
    position_bits = max(rows - 1, 0).bit_length()
    for word, used in _words(columns, 64 - position_bits):
        dtype = np.uint32 if used + position_bits <= 32 else np.uint64
        keys: np.ndarray = (word if order is None else word.take(order)).astype(dtype, copy=False)
        packed = keys << position_bits
        packed |= np.arange(rows, dtype=dtype)
        packed.sort()
        packed &= (1 << position_bits) - 1
        step = packed.astype(np.int64)
        order = step if order is None else order.take(step)
    return np.arange(rows) if order is None else order


def has_sort_key(keys: Sequence[pa.Array], rows: int) -> np.ndarray:
    """A row whose key is missing or infinite has no place in its series."""
    return np.logical_and.reduce([np.ones(rows, bool), *map(numbers.is_finite, keys)])


def mode_index(codes: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The flat index of each column's most frequent code where `inside`; ties go to the least."""
    order, column = np.lexsort((codes, ~inside), axis=0), np.arange(codes.shape[1])
    codes, inside = codes[order, column], inside[order, column]
    row = np.arange(len(codes))[:, None]
    is_new = codes != np.roll(codes, 1, axis=0)
    run_length = row - np.maximum.accumulate(row * is_new, axis=0) + 1
    return order[(run_length * inside).argmax(axis=0), column] * len(column) + column


def _words(columns: Sequence[np.ndarray], room: int) -> Iterator[tuple[np.ndarray, int]]:
    """Pack the columns, last first, into words of at most `room` bits. Yields (word, bits)."""
    word: np.ndarray = np.zeros(0)
    used = 0
    for digits in map(_unsigned, reversed(columns)):
        width = int(digits.max()).bit_length()
        while width:
            taken = min(width, room - used)
            part = digits if taken == width else digits & ((1 << taken) - 1)
            word = word | part.astype(np.uint64, copy=False) << used if used else part
            used, width = used + taken, width - taken
            digits = digits >> taken if width else digits
            if used == room:
                yield word, used
                used = 0
    if used:
        yield word, used


def _unsigned(column: np.ndarray) -> np.ndarray:
    """An order-preserving map of the column to unsigned integers that start at 0."""
    if column.dtype.kind == "f":
        with np.errstate(invalid="ignore"):  # a signalling NaN under a null
            bits = (column + 0).view(f"i{column.itemsize}")  # adding turns -0 into 0
        column = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    return (column - column.min()).view(f"u{column.itemsize}")
