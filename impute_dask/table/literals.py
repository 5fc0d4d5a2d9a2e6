"""Parsing and formatting of values. A recipe stores text, which is parsed by the column's type."""

import datetime
import math
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types
from pydantic import BeforeValidator

from impute_dask.table import numbers
from impute_dask.table.arrays import decoded, value_type, working, working_type

_BOOLEANS = dict.fromkeys(["true", "yes", "y", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "no", "n", "off", "0"], False)
_MAX_DIGITS = 400  # beyond every type's range; a larger exponent would be slow to expand


def as_literal(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | float | Decimal | np.number | datetime.date | datetime.time):
        return str(value)
    return value


def as_list(value: Any) -> Any:
    """Wrap a single item in a list. An array or a pandas Index counts as a list."""
    value = value.tolist() if getattr(value, "ndim", 0) else value
    return value if value is None or isinstance(value, list | tuple | set) else [value]


LiteralText = Annotated[str, BeforeValidator(as_literal, json_schema_input_type=str | float | bool)]
LiteralTexts = Annotated[
    list[LiteralText],
    BeforeValidator(as_list, json_schema_input_type=list[LiteralText] | LiteralText),
]
Names = Annotated[
    list[Annotated[str, BeforeValidator(as_literal)]],
    BeforeValidator(as_list, json_schema_input_type=list[str] | str),
]


@lru_cache(maxsize=4096)
def parse(text: str, type_: pa.DataType) -> pa.Array:
    """Parse one value into its working type. Raises ValueError if the type cannot hold it."""
    try:
        return working(_parse(text, value_type(type_)))
    except (ValueError, ArithmeticError, KeyError, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"{text!r} is not a value of type {value_type(type_)}") from error


def as_text(array: pa.Array) -> pa.Array:
    """Format each value exactly, and bytes in hexadecimal."""
    type_ = value_type(array.type)
    if types.is_string(type_):
        return array
    if types.is_binary(type_) or types.is_fixed_size_binary(type_):
        cells = decoded(array).to_pylist()
        return pa.array([None if v is None else f"0x{v.hex()}" for v in cells], pa.string())
    return array.cast(pa.string())


def _parse(text: str, type_: pa.DataType) -> pa.Array:
    if types.is_boolean(type_):
        return pa.array([_BOOLEANS[text.strip().lower()]])
    if numbers.is_number(type_) or types.is_duration(type_):
        return numbers.from_raw(np.array([_parse_raw(text, type_)], object), type_)
    if types.is_time(type_):
        return pa.array([datetime.time.fromisoformat(text.strip())]).cast(type_)
    if types.is_timestamp(type_) and type_.tz:
        moment = pa.array([text.strip()])
        if datetime.datetime.fromisoformat(text.strip()).tzinfo is None:
            moment = pc.assume_timezone(moment.cast(pa.timestamp(type_.unit)), type_.tz)
        return moment.cast(type_)
    if types.is_temporal(type_):
        return pa.array([text.strip()]).cast(type_)
    if types.is_string(working_type(type_)):
        return pa.array([text])
    raw = bytes.fromhex(text[2:]) if text.startswith("0x") else text.encode()
    return pa.array([raw]).cast(type_)


def _parse_raw(text: str, type_: pa.DataType) -> float:
    low, high = numbers.raw_range(type_)
    number = Decimal(text.lower().replace(".inf", "inf"))
    if types.is_floating(type_):
        if number.is_nan() or (number.is_finite() and not low <= float(number) <= high):
            raise ValueError(text)
        return float(number)
    if not math.isfinite(number) or abs(number.adjusted()) > _MAX_DIGITS:
        raise ValueError(text)
    exact = Fraction(number) / numbers.raw_unit(type_)
    if exact.denominator != 1 or not low <= exact <= high:
        raise ValueError(text)
    return int(exact)
