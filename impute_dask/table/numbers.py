"""Uniform arithmetic on numbers, decimals, dates and times.

*Raw values* are exact: a float itself, or else the integer that Arrow stores (a decimal without
its point, a timestamp in its unit). *Floats* are in natural units, with time in seconds, so that
a model does not depend on how a column is stored.
"""

from fractions import Fraction

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.table.arrays import buffer_view, from_buffer, is_present

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def is_number(type_: pa.DataType) -> bool:
    return types.is_integer(type_) or types.is_floating(type_) or types.is_decimal(type_)


def is_quantity(type_: pa.DataType) -> bool:
    return is_number(type_) or (types.is_temporal(type_) and not types.is_interval(type_))


def raw_unit(type_: pa.DataType) -> Fraction:
    """The size of one raw unit, in natural units."""
    if types.is_decimal(type_):
        return Fraction(10) ** -type_.scale
    if types.is_date(type_):
        return Fraction(86_400) if types.is_date32(type_) else Fraction(1, 1000)
    return Fraction(1, _PER_SECOND[type_.unit]) if types.is_temporal(type_) else Fraction(1)


def raw_range(type_: pa.DataType) -> tuple[float, float]:
    """The lowest and highest raw values that the type can hold."""
    if types.is_floating(type_):
        return -float(np.finfo(_dtype(type_)).max), float(np.finfo(_dtype(type_)).max)
    if types.is_decimal(type_):
        return 1 - 10**type_.precision, 10**type_.precision - 1
    if types.is_time(type_):
        return 0, int(86_400 / raw_unit(type_)) - 1
    return np.iinfo(_dtype(type_)).min, np.iinfo(_dtype(type_)).max


def raw(array: pa.Array) -> np.ndarray:
    """The raw values, arbitrary for null cells. Decimals beyond 64 bits give Python integers."""
    if not types.is_decimal(array.type) or array.type.byte_width <= 8:
        return buffer_view(array, _dtype(array.type))
    cells = buffer_view(array, f"V{array.type.byte_width}")
    words = cells.view(np.int64).reshape(len(array), array.type.byte_width // 8)
    if (words[:, 1:] == words[:, :1] >> 63).all():
        return words[:, 0]
    return np.array([int.from_bytes(cell, "little", signed=True) for cell in cells], object)


def from_raw(values: np.ndarray, type_: pa.DataType) -> pa.Array:
    if not types.is_decimal(type_):
        return from_buffer(values.astype(_dtype(type_), copy=False), type_)
    if values.dtype.kind != "i":
        cells = b"".join(int(v).to_bytes(type_.byte_width, "little", signed=True) for v in values)
        return from_buffer(np.frombuffer(cells, f"V{type_.byte_width}"), type_)
    words = np.repeat(values.astype(np.int64)[:, None], type_.byte_width // 8, axis=1)
    words[:, 1:] >>= 63
    return from_buffer(words, type_)


def is_finite(array: pa.Array) -> np.ndarray:
    """A mask of the cells that statistics may use: neither null nor infinite."""
    present = is_present(array)
    return present & np.isfinite(raw(array)) if types.is_floating(array.type) else present


def floats(array: pa.Array, out: np.ndarray | None = None) -> np.ndarray:
    """The cells in natural units, with NaN for null."""
    out = np.empty(len(array)) if out is None else out
    with np.errstate(invalid="ignore"):  # a signalling NaN under a null
        out[:] = raw(array)
    if (unit := raw_unit(array.type)) != 1:
        out *= unit.numerator
        out /= unit.denominator
    if array.null_count:
        out[np.flatnonzero(~is_present(array))] = np.nan
    return out


def from_floats(values: np.ndarray, type_: pa.DataType) -> pa.Array:
    """The nearest values that the type can hold; ties go to even."""
    low, high = raw_range(type_)
    if not types.is_floating(type_):
        unit = raw_unit(type_)
        values = np.rint(values * unit.denominator / unit.numerator)
        # The float nearest to a limit such as 2^63 - 1 may lie beyond it.
        low, high = (np.nextafter(float(v), 0) if abs(v) > 2**53 else v for v in (low, high))
    return from_raw(np.clip(values, low, high), type_)


def divide(totals: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """The quotient as a raw value: exact for integers, with ties rounded to even."""
    if totals.dtype.kind == "f":
        return totals / counts
    quotient, twice_remainder = totals // counts, 2 * (totals % counts)
    return quotient + (
        (twice_remainder > counts) | ((twice_remainder == counts) & (quotient % 2 == 1))
    )


def summable(values: np.ndarray, terms: int) -> np.ndarray:
    """Cast raw values to a type in which `terms` of them can be added without overflow."""
    if values.dtype.kind == "f":
        return values.astype(np.float64, copy=False)
    largest = max(-int(values.min(initial=0)), int(values.max(initial=0)))
    return values.astype(np.int64 if largest * terms < 2**62 else object, copy=False)


def midpoint(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if low.dtype.kind == "f":
        return np.where(low == high, low, low.astype(np.float64) / 2 + high.astype(np.float64) / 2)
    return divide(summable(low, 2) + summable(high, 2), 2)


def interpolate(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Linear interpolation: the raw values a `share` of the way from `start` to `end`."""
    low, high = np.minimum(start, end), np.maximum(start, end)
    if start.dtype.kind == "f":
        return np.clip(start * (1 - share) + end * share, low, high)
    # Only the offset is a float. It is taken from an even integer, so ties still round to even.
    start, end = summable(np.stack([start, end]), 2)
    offset = np.rint((start % 2).astype(float) + (end - start).astype(float) * share)
    whole = np.frompyfunc(int, 1, 1)(offset) if start.dtype == object else offset.astype(np.int64)
    return np.clip(start - start % 2 + whole, low.astype(start.dtype), high.astype(start.dtype))


def _dtype(type_: pa.DataType) -> np.dtype:
    kind = "f" if types.is_floating(type_) else "u" if types.is_unsigned_integer(type_) else "i"
    return np.dtype(f"{kind}{type_.byte_width}")
