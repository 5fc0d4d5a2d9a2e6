"""Reads Delta tables through the deltalake library, which is an optional dependency."""

import os
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.location import Location, Stamp
from impute_dask.table.literals import as_text

Partitions = dict[str, dict[str, str | None]]

# Those of the last line may be enabled without being used, so `read_snapshot` checks for their use.
_READER_FEATURES = {
    "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening",
    "columnMapping", "deletionVectors", "variantType", "variantShredding",
}  # fmt: skip


def import_deltalake() -> Any:
    try:
        import deltalake
    except ImportError as error:
        raise InputError("Delta Lake needs an extra: pip install 'impute-dask[delta]'.") from error
    return deltalake


def open_table(root: Location) -> Any:
    deltalake = import_deltalake()
    try:
        return deltalake.DeltaTable(root.url, storage_options=storage_options())
    except deltalake.exceptions.DeltaError as error:
        raise InputError(f"The Delta table {root} cannot be read: {error}") from error


def read_snapshot(root: Location) -> tuple[dict[str, Stamp], Partitions, pa.Schema]:
    """The files of the latest version, their partition values, and the table's schema."""
    table = open_table(root)
    enabled = {name.removesuffix("-preview") for name in table.protocol().reader_features or []}
    features = enabled - _READER_FEATURES
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if "deletionVectors" in enabled and _has_deleted_rows(table):
        features.add("deletionVectors")
    if '"type":"variant"' in table.schema().to_json():
        features.add("variantType")
    if features:
        raise _unsupported(root, quoted_list(sorted(features)))
    schema, keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    if not len(actions := pa.table(table.get_add_actions(flatten=True))):
        return {}, {}, schema
    paths = list(map(unquote, actions["path"].to_pylist()))
    if any("://" in path or path.startswith("/") or ".." in path.split("/") for path in paths):
        raise _unsupported(root, "files outside its folder (a shallow clone)")
    texts = {k: as_text(actions[f"partition.{k}"].combine_chunks()).to_pylist() for k in keys}
    partitions = {path: {k: texts[k][i] for k in keys} for i, path in enumerate(paths)}
    # A table's files never change, so their stamps need no version.
    stamps = [Stamp(size, "delta") for size in actions["size_bytes"].to_pylist()]
    return dict(zip(paths, stamps, strict=True)), partitions, schema


def storage_options() -> dict[str, str]:
    """Honour a plain-HTTP endpoint that the user has set, as s3fs does."""
    is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    return {"allow_http": "true"} if is_plain else {}


def _has_deleted_rows(table: Any) -> bool:
    try:
        return any(batch.num_rows for batch in table.deletion_vectors())
    except import_deltalake().exceptions.DeltaError:
        return True  # it has vectors, and cannot even read them


def _unsupported(root: Location, features: str) -> InputError:
    return InputError(
        f"The Delta table {root} uses {features}, which reading its files would get wrong. "
        "Export its snapshot to plain Parquet, or to a table without that."
    )
