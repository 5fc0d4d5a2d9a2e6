"""Delta's types, and its schemas in their JSON form."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError, listing
from impute_dask.storage.deltalake import library
from impute_dask.storage.output.delta.log import Json
from impute_dask.table.arrays import value_type, working_type

Path = tuple[str, ...]
"""The names that lead to a field. A list's or map's parts are named as in Delta's JSON."""

_PARTS = ("elementType", "keyType", "valueType")

_SAME_IN_DELTA = (
    types.is_boolean, types.is_signed_integer, types.is_float32, types.is_float64,
    types.is_string, types.is_binary, types.is_date32, types.is_decimal128,
)  # fmt: skip


def table_schema(
    columns: pa.Schema, keys: Mapping[str, pa.DataType], instants: Container[str] = ()
) -> pa.Schema:
    """The schema as Delta has it, without metadata. `instants` names the INT96 columns.

    A type that Delta would change or cannot name is refused.
    """

    def in_delta(type_: pa.DataType, name: str) -> pa.DataType:
        type_ = value_type(type_) if types.is_float16(type_) else working_type(type_)
        if types.is_timestamp(type_) and type_.unit != "ns":
            return pa.timestamp("us", "UTC" if type_.tz or name in instants else None)
        if types.is_struct(type_):
            _refuse_alike([f"{name}.{field.name}" for field in type_])
            return pa.struct([pa.field(f.name, in_delta(f.type, name), f.nullable) for f in type_])
        if types.is_map(type_):
            return pa.map_(in_delta(type_.key_type, name), in_delta(type_.item_type, name))
        if types.is_list(type_) or types.is_large_list(type_):
            return pa.list_(in_delta(type_.value_type, name))
        if any(test(type_) for test in _SAME_IN_DELTA):
            return type_
        raise InputError(
            f"Delta Lake has no type for column {name!r} ({type_}). Cast it, or add --no-delta."
        )

    library()
    if binary := [name for name, type_ in keys.items() if types.is_binary(working_type(type_))]:
        raise InputError(
            f"Delta Lake's readers disagree on binary partition values, as in {listing(binary)}. "
            "Cast the column to a string, or add --no-delta."
        )
    fields = [*columns, *(pa.field(name, type_) for name, type_ in keys.items())]
    _refuse_alike([field.name for field in fields])
    return pa.schema(pa.field(f.name, in_delta(f.type, f.name), f.nullable) for f in fields)


def _refuse_alike(names: list[str]) -> None:
    spellings = Counter(map(str.lower, names))
    if alike := [name for name in names if spellings[name.lower()] > 1]:
        raise InputError(
            f"Delta Lake cannot tell {listing(alike)} apart. Rename one, or add --no-delta."
        )


def walk(type_: Any, path: Path = ()) -> Iterator[tuple[Path, Json]]:
    """Every field of a schema, nested ones too."""
    if isinstance(type_, str):
        return
    for field in type_.get("fields", []):
        yield (*path, field["name"]), field
        yield from walk(field["type"], (*path, field["name"]))
    for part in _PARTS:
        yield from walk(type_.get(part, ""), (*path, part))


def bare(type_: Any) -> Any:
    """Names, order and types alone: what decides how a file is read."""
    if isinstance(type_, str):
        return type_
    if "fields" in type_:
        return [(field["name"], bare(field["type"])) for field in type_["fields"]]
    return {part: bare(type_[part]) for part in _PARTS if part in type_}


def has_type(type_: Any, name: str) -> bool:
    """Whether a type is, or holds, the primitive type of that name."""
    if isinstance(type_, str):
        return type_ == name
    inner = [field["type"] for field in type_.get("fields", [])]
    return any(has_type(t, name) for t in [*inner, *(type_.get(part, "") for part in _PARTS)])


def arrow_comments(schema: pa.Schema) -> dict[Path, str]:
    """The comments in the metadata of Arrow's fields."""

    def within(type_: pa.DataType, path: Path) -> Iterator[tuple[Path, str]]:
        type_ = value_type(type_)
        if types.is_struct(type_):
            for field in type_:
                if comment := (field.metadata or {}).get(b"comment"):
                    yield (*path, field.name), comment.decode(errors="replace")
                yield from within(field.type, (*path, field.name))
        elif types.is_map(type_):
            yield from within(type_.key_type, (*path, "keyType"))
            yield from within(type_.item_type, (*path, "valueType"))
        elif types.is_nested(type_):
            yield from within(type_.value_type, (*path, "elementType"))

    return dict(within(pa.struct(schema), ()))
