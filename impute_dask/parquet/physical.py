"""Columns in Parquet's physical types, without their logical type annotations.

pyarrow cannot write back every logical type that it reads (INT96, variant, geometry, old lists).
It can write any column's *physical* values with the same levels, though, and the file's own schema
then gives them their meaning again. Only annotations that decide the sort order are kept, so that
the statistics come out right.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.parquet.footer import ColumnSchema, Footer
from impute_dask.parquet.format import Converted, FileMetaData, LogicalType, SchemaElement, Type
from impute_dask.table import numbers
from impute_dask.table.arrays import buffer_view, from_buffer, is_present

INT96 = np.dtype([("nanos", "<i8"), ("day", "<i4")])
_JULIAN_EPOCH = 2_440_588
_MICROS_PER_DAY = 86_400_000_000
_PLAIN_TYPES = {
    Type.BOOLEAN: pa.bool_(),
    Type.INT32: pa.int32(),
    Type.INT64: pa.int64(),
    Type.INT96: pa.binary(12),
    Type.FLOAT: pa.float32(),
    Type.DOUBLE: pa.float64(),
    Type.BYTE_ARRAY: pa.binary(),
}


def is_decimal(element: SchemaElement) -> bool:
    return element.converted_type == Converted.DECIMAL or _logical(element).decimal is not None


def physical_type(element: SchemaElement) -> pa.DataType:
    if _is_unsigned(element):
        return pa.uint32() if element.type == Type.INT32 else pa.uint64()
    if element.type != Type.FIXED:
        return _PLAIN_TYPES[Type(element.type or 0)]
    if is_decimal(element) and element.type_length <= 32:
        # pyarrow takes the fewest bytes that hold a precision, so this one gives the same length.
        digits = int((8 * element.type_length - 1) * math.log10(2))
        return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, 0)
    return pa.float16() if _logical(element).float16 else pa.binary(element.type_length)


def round_trips(element: SchemaElement) -> bool:
    """Whether `to_physical` gives back the very bytes that a working value was read from."""
    is_padded = element.type == Type.BYTE_ARRAY and is_decimal(element)
    return element.type != Type.INT96 and not is_padded


def physical_footer(footer: Footer) -> Footer:
    """A footer under which pyarrow reads the file's physical values."""
    groups = []
    for group in footer.meta.row_groups:
        chunks = [
            chunk.replace(meta=chunk.meta.replace(type=Type.FIXED, statistics=None))
            if chunk.meta.type == Type.INT96
            else chunk
            for chunk in group.columns
        ]
        groups.append(group.replace(columns=chunks))
    schema = [_without_annotations(element) for element in footer.meta.schema]
    return Footer(footer.meta.replace(schema=schema, row_groups=groups, key_value_metadata=None))


def physical_nulls(column: ColumnSchema, rows: int) -> pa.Array:
    root = SchemaElement().replace(name="schema", num_children=1)
    meta = FileMetaData().replace(
        version=2, schema=[root, *column.elements], num_rows=0, row_groups=[]
    )
    return pa.nulls(rows, physical_footer(Footer(meta)).arrow_schema().types[0])


def to_physical(array: pa.Array, element: SchemaElement) -> pa.Array:
    """A flat column's working values, as `element` stores them."""
    type_ = physical_type(element)
    if array.type == type_:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), type_)
    if types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(
            array.indices, array.dictionary.cast(type_), safe=False
        )
    if not numbers.is_quantity(array.type) or types.is_floating(array.type):
        return array.cast(type_)
    raw = numbers.raw(array.cast(pa.date32()) if types.is_date64(array.type) else array)
    present = is_present(array) if array.null_count else None
    if element.type == Type.INT96:
        cells = np.empty(len(array), INT96)
        days, micros = np.divmod(raw, _MICROS_PER_DAY)
        cells["day"], cells["nanos"] = days + _JULIAN_EPOCH, micros * 1000
        return from_buffer(cells, type_, present)
    if not numbers.is_number(type_):
        width = element.type_length if element.type == Type.FIXED else None
        encoded = [
            n.to_bytes(width or n.bit_length() // 8 + 1, "big", signed=True) for n in map(int, raw)
        ]
        return pa.array(encoded, type_, mask=None if present is None else ~present)
    values = numbers.from_raw(raw, type_)
    return from_buffer(buffer_view(values, f"V{type_.byte_width}"), type_, present)


def sort_key(element: SchemaElement) -> Callable[[bytes], Any] | None:
    """How the minima and maxima of this leaf compare, or None if the format gives no order."""
    if element.type == Type.INT96 or element.converted_type == Converted.INTERVAL:
        return None
    if element.type in (Type.BYTE_ARRAY, Type.FIXED) and is_decimal(element):
        return lambda raw: int.from_bytes(raw, "big", signed=True)
    type_ = physical_type(element)
    if types.is_floating(type_):
        return lambda raw: np.frombuffer(raw, f"<f{len(raw)}")[0]
    if types.is_integer(type_):
        return lambda raw: int.from_bytes(raw, "little", signed=types.is_signed_integer(type_))
    logical = _logical(element)
    is_bytewise = logical.string or logical.enum or logical.json or logical.bson or logical.uuid
    return bytes if is_bytewise or element.logical_type is None else None


def _logical(element: SchemaElement) -> LogicalType:
    return element.logical_type or LogicalType()


def _is_unsigned(element: SchemaElement) -> bool:
    integer = _logical(element).integer
    is_wide = element.converted_type in (Converted.UINT_32, Converted.UINT_64)
    return is_wide or (integer is not None and not integer.is_signed)


def _without_annotations(element: SchemaElement) -> SchemaElement:
    bare = element.replace(converted_type=None, logical_type=None, scale=None, precision=None)
    if element.type is None or element.num_children:
        return bare
    type_ = physical_type(element)
    if element.type == Type.INT96:
        return bare.replace(type=Type.FIXED, type_length=12)
    if types.is_decimal(type_):
        return bare.replace(converted_type=Converted.DECIMAL, scale=0, precision=type_.precision)
    if types.is_unsigned_integer(type_):
        unsigned = Converted.UINT_32 if type_.bit_width == 32 else Converted.UINT_64
        return bare.replace(converted_type=unsigned)
    return element if types.is_float16(type_) else bare
