"""64-bit row hashes, which identify groups and make random numbers reproducible on any machine.

Equal values hash alike whatever their width, and 3.0 like 3. Saved models hold these hashes, so
changing a function here changes the model format.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types

from impute_dask.table import numbers
from impute_dask.table.arrays import is_present, is_true
from impute_dask.threads import blocks

_NULL = np.uint64(0x6A09E667F3BCC909)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_STRINGS_AT_ONCE = 16_384


def mix(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer (Steele, Lea and Flood, 2014): a bijection that spreads each bit."""
    bits = bits.astype(np.uint64, copy=False) + _GOLDEN
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def seed_of(*parts: object) -> int:
    """One seed from several, such as the run's seed, a step and a column's name."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode())


def uniform(keys: np.ndarray, seed: int) -> np.ndarray:
    """A counter-based random number in (0, 1) for each key: it depends only on key and seed."""
    bits = mix(keys.astype(np.uint64, copy=False) * _GOLDEN + np.uint64(seed))
    return (bits >> np.uint64(11) | np.uint64(1)).view(np.int64) * 2.0**-53


def hash_rows(columns: Sequence[pa.Array], rows: int) -> np.ndarray:
    """A hash of each row's values. Null is a value; no columns at all make one group."""
    hashes = np.zeros(rows, np.uint64)
    for column in columns:
        hashes = mix(hashes ^ _hash_cells(column))
    return hashes


def _hash_cells(array: pa.Array) -> np.ndarray:
    if array.null_count == len(array):
        return np.full(len(array), _NULL)
    if types.is_dictionary(array.type):
        hashes = _hash_cells(array.dictionary).take(numbers.raw(array.indices), mode="clip")
    elif types.is_boolean(array.type):
        hashes = is_true(array).astype(np.uint64)
    elif numbers.is_quantity(array.type):
        hashes = _hash_numbers(array)
    else:
        array = array.cast(pa.binary())
        parts = blocks(len(array), _STRINGS_AT_ONCE)
        hashes = np.concatenate([_hash_bytes(array[part]) for part in parts])
    return np.where(is_present(array), hashes, _NULL) if array.null_count else hashes


def _hash_numbers(array: pa.Array) -> np.ndarray:
    values = numbers.raw(array)
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
        is_whole = (values == np.rint(values)) & (np.abs(values) < 2.0**63)
        integers = np.where(is_whole, values, 0).astype(np.int64).view(np.uint64)
        return np.where(is_whole, integers, mix(values.view(np.uint64)))
    # A whole part and a fraction in 10^-18ths do not depend on the scale or the time unit.
    unit = numbers.raw_unit(array.type)
    if unit == 1 and values.dtype != object:
        return values.astype(np.uint64)
    if values.dtype == object or unit.denominator > 10**18:
        values = values.astype(object) * unit.numerator
        whole = values // unit.denominator % 2**64
        fraction = values % unit.denominator * max(10**18 // unit.denominator, 1) % (2**64 - 59)
    else:
        whole, rest = np.divmod(values.astype(np.int64) * unit.numerator, unit.denominator)
        fraction = rest * (10**18 // unit.denominator)
    return whole.astype(np.uint64) + fraction.astype(np.uint64) * _GOLDEN


def _hash_bytes(array: pa.Array) -> np.ndarray:
    """Sum a hash of each (position, byte), which NumPy can do for all the strings at once."""
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(array) + 1, 4 * array.offset)
    cells = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return sum_segments(offsets, lambda positions: mix(positions << 8 | cells))


def sum_segments(offsets: np.ndarray, hashes: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For each segment, the sum of its items' `hashes`, which get each one's position in it."""
    offsets = offsets - offsets[0]
    positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    sums = np.zeros(len(positions) + 1, np.uint64)
    np.cumsum(hashes(positions), out=sums[1:])
    return np.diff(sums[offsets])
