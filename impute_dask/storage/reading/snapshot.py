"""A Delta table as input: the files of its latest version."""

from typing import Any

import pyarrow as pa

from impute_dask.errors import InputError, listing
from impute_dask.storage.deltalake import library, open_table, paths_of
from impute_dask.storage.location import Location, Stamp
from impute_dask.storage.reading.listing import Listing, natural
from impute_dask.table.literals import as_text

_HONOURED = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


def snapshot(root: Location) -> Listing:
    """The files of the table's latest version. They never change, so a path is a version."""
    table = open_table(root)
    features = set(table.protocol().reader_features or []) - _HONOURED
    # A table may allow these two features without using them.
    features -= {"columnMapping", "deletionVectors", "variantType"}
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if "deletionVectors" in (table.protocol().reader_features or []) and _has_deleted_rows(table):
        features.add("deletionVectors")
    if '"type":"variant"' in table.schema().to_json():
        features.add("variantType")
    if features:
        raise _unsupported(root, listing(sorted(features)))
    actions = pa.table(table.get_add_actions(flatten=True))
    paths = paths_of(actions)
    if any("://" in path or path.startswith("/") or ".." in path.split("/") for path in paths):
        raise _unsupported(root, "files outside its folder (a shallow clone)")

    schema, names = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    if not paths:
        return Listing(root, root, {}, partitions={}, declared=schema)
    texts = {n: as_text(actions[f"partition.{n}"].combine_chunks()).to_pylist() for n in names}
    sizes = dict(zip(paths, actions["size_bytes"].to_pylist(), strict=True))
    return Listing(
        root,
        root,
        {path: Stamp(sizes[path], "delta") for path in sorted(paths, key=natural)},
        partitions={path: {n: texts[n][i] for n in names} for i, path in enumerate(paths)},
        declared=schema,
    )


def _has_deleted_rows(table: Any) -> bool:
    try:
        return any(batch.num_rows for batch in table.deletion_vectors())
    except library().exceptions.DeltaError:
        return True  # it has vectors, and cannot even read them


def _unsupported(root: Location, features: str) -> InputError:
    return InputError(
        f"The Delta table {root} uses {features}, which reading its files would get wrong. "
        "Export its snapshot to plain Parquet, or to a table without that."
    )
