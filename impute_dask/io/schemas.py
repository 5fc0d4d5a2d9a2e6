"""Schema evolution: one schema for files whose schemas differ, and types for partition keys."""

import base64
import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError
from impute_dask.table.arrays import value_type, working_type
from impute_dask.table.numbers import is_number
from impute_dask.table.paths import NULL_WORD


def stored_form(type_: pa.DataType) -> pa.DataType:
    """A canonical type. Types with the same one differ only in Arrow's metadata, not in Parquet."""
    if isinstance(type_, pa.BaseExtensionType) or types.is_float16(type_):
        return type_
    return working_type(type_)


def stored_forms(schema: pa.Schema) -> dict[str, tuple[pa.DataType, bool]]:
    """What a Parquet file fixes of each column: its canonical type, and whether it is nullable."""
    return {field.name: (stored_form(field.type), field.nullable) for field in schema}


def has_grown(before: pa.Schema, after: pa.Schema) -> bool:
    """Whether files of the two schemas would not read as one table. A categorical's index is only
    Arrow's metadata, but readers cast all files to the first one's."""
    old, new = (
        {f.name: f.type.index_type for f in schema if types.is_dictionary(f.type)}
        for schema in (before, after)
    )
    is_wider = any(old[name] != new[name] for name in old.keys() & new.keys())
    return is_wider or stored_forms(before) != stored_forms(after)


def deserialize(schema: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(schema))


@lru_cache(maxsize=8)
def categoricals_in(pandas: bytes | None, arrow: bytes | None) -> dict[str, bool]:
    """The columns that a footer's metadata calls categorical, and whether each is ordered. The
    Parquet reader restores only those of text."""
    found: dict[str, bool] = {}
    with suppress(ValueError, KeyError, TypeError, OSError, pa.ArrowException):
        if pandas and b'"categorical"' in pandas:
            columns = (
                c for c in json.loads(pandas)["columns"] if c["pandas_type"] == "categorical"
            )
            found |= {str(c["name"]): bool(c["metadata"]["ordered"]) for c in columns}
        fields = deserialize(base64.b64decode(arrow)) if arrow else []
        found |= {f.name: f.type.ordered for f in fields if types.is_dictionary(f.type)}
    return found


def renamed(aliases: Mapping[str, str], schema: pa.Schema, file: object) -> pa.Schema:
    """The file's schema with each alias replaced by the name of its column."""
    for position, field in enumerate(schema if aliases else []):
        if (name := aliases.get(field.name)) is None:
            continue
        if name in schema.names:
            raise InputError(
                f"{file} has both {name!r} and its alias {field.name!r}. Remove one of them there, "
                "or the alias in the recipe."
            )
        if types.is_nested(value_type(field.type)):
            raise InputError(f"{field.name!r} is nested in {file}; only flat columns take aliases.")
        schema = schema.set(position, field.with_name(name))
    return schema


def as_declared(schema: pa.Schema, declared: pa.Schema | None) -> pa.Schema:
    """A file's columns as its Delta table has them. Writers keep columns of their own in the
    files, such as row ids, and leave the old type in them when a column is widened."""
    if declared is None:
        return schema
    wanted, fields = {f.name.casefold(): f.type for f in declared}, []
    for field in (field for field in schema if field.name.casefold() in wanted):
        old, new = stored_form(field.type), wanted[field.name.casefold()]
        is_widened = (
            (is_number(old) and is_number(new) and old != stored_form(new))
            or (types.is_date(old) and types.is_timestamp(new))
            or (types.is_struct(old) and types.is_struct(new) and len(old) < len(new))
        )
        fields.append(field.with_type(new) if is_widened else field)
    return pa.schema(fields)


def with_types(schema: pa.Schema, types_: Mapping[str, pa.DataType]) -> pa.Schema:
    return pa.schema(field.with_type(types_.get(field.name, field.type)) for field in schema)


def unify(schemas: Sequence[pa.Schema], examples: Sequence[object]) -> pa.Schema:
    """Widen each column to hold all of its values. `examples` names a file of each schema."""
    if len(schemas) == 1:
        return schemas[0]
    fields: dict[str, pa.Field] = {}
    seen_in: dict[str, list[int]] = {}
    for i, schema in enumerate(schemas):
        for field in schema:
            if (known := fields.setdefault(field.name, field)) != field:
                if (wider := _widen(known, field)) is None:
                    raise InputError(
                        f"Column {field.name!r} is {field.type} in {examples[i]} but {known.type} "
                        f"in {examples[seen_in[field.name][-1]]}, and no type holds both. Cast it "
                        "in one of them, or run on them apart."
                    )
                fields[field.name] = wider
            seen_in.setdefault(field.name, []).append(i)
    _refuse_case_variants(seen_in, examples)
    return pa.schema(
        field if len(seen_in[name]) == len(schemas) else field.with_nullable(True)
        for name, field in fields.items()
    )


def output_schema(schema: pa.Schema, dropped: Sequence[str], added: Sequence[str]) -> pa.Schema:
    """The columns that a run keeps, and then the indicators that it adds."""
    excluded = set(dropped)
    kept = [field for field in schema if field.name not in excluded]
    return pa.schema([*kept, *(pa.field(name, pa.bool_(), False) for name in added)])


def is_compatible(a: pa.DataType, b: pa.DataType) -> bool:
    """Whether a model that was fitted on one type can read and fill the other."""
    a, b = working_type(a), working_type(b)
    families = (is_number, types.is_timestamp, types.is_date, types.is_time, types.is_duration)
    return a == b or any(family(a) and family(b) for family in families)


def widen(array: pa.Array, type_: pa.DataType, name: str, file: object) -> pa.Array:
    try:
        is_nested = types.is_nested(value_type(type_))
        return array.cast(type_ if is_nested else working_type(type_))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise InputError(
            f"Column {name!r} is {array.type} in {file} and {type_} in other files, and widening "
            f"it would lose data ({error}). Give it one type in all files."
        ) from error


def key_type(texts: Iterable[str | None]) -> pa.DataType:
    """Integers and dates are recognised; zip=00123 stays text, while month=01 is a number,
    unless month=1 is there too."""
    distinct = {text for text in texts if text is not None and text != NULL_WORD}
    if distinct and all(re.fullmatch(r"0?[0-9]|-?[1-9][0-9]{0,17}", text) for text in distinct):
        return pa.int64() if len(set(map(int, distinct))) == len(distinct) else pa.string()
    return pa.date32() if distinct and all(map(_is_date, distinct)) else pa.string()


def _widen(a: pa.Field, b: pa.Field) -> pa.Field | None:
    kinds = {(types.is_decimal(f.type), types.is_floating(f.type)) for f in (a, b)}
    if kinds == {(True, False), (False, True)}:
        return None  # Arrow would round the decimals to floats
    if {a.type, b.type} & {pa.uint64()} and any(types.is_signed_integer(f.type) for f in (a, b)):
        return a.with_type(pa.decimal128(20, 0)).with_nullable(a.nullable or b.nullable)
    if types.is_integer(a.type) and types.is_decimal(b.type):
        a = a.with_type(pa.decimal128(20, 0))
    if types.is_integer(b.type) and types.is_decimal(a.type):
        b = b.with_type(pa.decimal128(20, 0))
    for pair in ((a, b), [field.with_type(stored_form(field.type)) for field in (a, b)]):
        try:
            return pa.unify_schemas([pa.schema([f]) for f in pair], promote_options="permissive")[0]
        except (pa.ArrowTypeError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
            continue
    return None


def _refuse_case_variants(seen_in: Mapping[str, list[int]], examples: Sequence[object]) -> None:
    """Spark would take `Age` and `age` for one column, and Arrow for two."""
    first: dict[str, str] = {}
    for name, files in seen_in.items():
        other = first.setdefault(name.strip().casefold(), name)
        if other != name and not set(files) & set(seen_in[other]):
            raise InputError(
                f"{examples[seen_in[other][0]]} has a column {other!r} where {examples[files[0]]} "
                f"has {name!r}. Spell it one way, list one under `aliases` in the recipe, or "
                "rename one if they are different columns."
            )


def _is_date(text: str) -> bool:
    try:
        return datetime.date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
