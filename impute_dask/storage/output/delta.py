"""OUTPUT/delta, a Delta table that follows OUTPUT/data."""

import json
import time
from collections import Counter
from collections.abc import Container, Mapping
from functools import partial

import pyarrow as pa
import xxhash
from pyarrow import types

from impute_dask.errors import ImputeError, InputError, listing
from impute_dask.retrying import retried
from impute_dask.storage.deltalake import library, open_table, paths_of, storage_options
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import DELTA, Manifest, decode_schema
from impute_dask.storage.parquet.footer import Footer
from impute_dask.storage.schemas import output_schema
from impute_dask.table.arrays import value_type, working_type
from impute_dask.table.literals import as_text, parse

_SAME_IN_DELTA = (
    types.is_boolean, types.is_signed_integer, types.is_float32, types.is_float64,
    types.is_string, types.is_binary, types.is_date32, types.is_decimal128,
)  # fmt: skip


def table_schema(
    columns: pa.Schema, keys: Mapping[str, pa.DataType], instants: Container[str] = ()
) -> pa.Schema:
    """The schema as Delta has it. A type that Delta would change or cannot name is refused."""

    def in_delta(type_: pa.DataType, name: str) -> pa.DataType:
        type_ = value_type(type_) if types.is_float16(type_) else working_type(type_)
        if types.is_timestamp(type_) and type_.unit != "ns":
            return pa.timestamp("us", "UTC" if type_.tz or name in instants else None)
        if types.is_struct(type_):
            return pa.struct([f.with_type(in_delta(f.type, name)) for f in type_])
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
    fields = [*columns, *(pa.field(name, type_) for name, type_ in keys.items())]
    spellings = Counter(field.name.lower() for field in fields)
    if alike := [field.name for field in fields if spellings[field.name.lower()] > 1]:
        raise InputError(
            f"Delta Lake cannot tell {listing(alike)} apart. Rename one, or add --no-delta."
        )
    return pa.schema(pa.field(f.name, in_delta(f.type, f.name), f.nullable) for f in fields)


def mirror(output: Location, manifest: Manifest) -> None:
    """Bring the table up to the manifest in one commit, unless it is there already.

    Its files are links or copies under names of their own, since a reader of one version must
    not see a file of data/ replaced under it.
    """
    deltalake, root = library(), output / DELTA
    from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

    keys, now = decode_schema(manifest["keys"]), int(time.time() * 1000)
    columns = output_schema(
        decode_schema(manifest["schema"]), manifest["dropped_columns"], manifest["added_columns"]
    )
    instants = _int96_columns(output / f"data/{manifest['files'][0]['path']}")
    schema = table_schema(columns, dict(zip(keys.names, keys.types, strict=True)), instants)
    table = open_table(root) if retried((root / "_delta_log").files) else None

    # A commit may not both add and remove a path, so a name stands for all that an action says.
    declared, present, wanted = deltalake.Schema.from_arrow(schema), retried(root.files), {}
    shape = xxhash.xxh3_64_hexdigest(f"{declared.to_json()} {keys.names}".encode())
    for entry in manifest["files"]:
        source = f"data/{entry['path']}"
        written = entry["outputs"][source]
        identity = f"{source} {written['checksum']} {entry['partition']} {shape}"
        name = xxhash.xxh3_128_hexdigest(identity.encode()) + ".parquet"
        if name not in present or present[name].size != written["size"]:
            retried(partial((output / source).duplicate, root / name))
        values = {f.name: _partition_text(entry["partition"].get(f.name), f.type) for f in keys}
        stats = json.dumps({"numRecords": entry["rows"]})
        wanted[name] = AddAction(name, written["size"], values, now, True, stats)

    live = set(paths_of(pa.table(table.get_add_actions()))) if table else set()
    actions = [action for name, action in wanted.items() if name not in live]
    options = {
        "partition_by": keys.names,
        "commit_properties": deltalake.CommitProperties({"run": manifest["run"]}, 0),
    }
    try:
        if not table or (table.schema(), table.metadata().partition_columns) != (
            declared,
            keys.names,
        ):
            create_table_with_add_actions(
                root.url,
                declared,
                actions,
                "overwrite",
                storage_options=storage_options(),
                **options,
            )
        elif changes := actions + [RemoveAction(name, True, now) for name in live - wanted.keys()]:
            table.create_write_transaction(changes, "append", declared, **options)
    except deltalake.exceptions.DeltaError as error:
        raise ImputeError(
            f"{output / 'data'} is published, but the commit to {root} failed: {error}. Run again "
            "to finish it."
        ) from error


def _int96_columns(location: Location) -> set[str]:
    """Spark stores instants as INT96, which Arrow reads as if they had no time zone."""
    with location.open() as file:
        return {name for name, column in Footer.read(file).columns.items() if column.is_int96}


def _partition_text(text: str | None, type_: pa.DataType) -> str | None:
    return None if text is None else as_text(parse(text, type_))[0].as_py()
