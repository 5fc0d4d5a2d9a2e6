"""The deltalake library, which is an extra, and how we open a table with it."""

import os
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.io.location import Location


def library() -> Any:
    try:
        import deltalake
    except ImportError as error:
        raise InputError("Delta Lake needs an extra: pip install 'impute-dask[delta]'.") from error
    return deltalake


def open_table(root: Location) -> Any:
    deltalake = library()
    try:
        return deltalake.DeltaTable(root.url, storage_options=storage_options())
    except deltalake.exceptions.DeltaError as error:
        raise InputError(f"The Delta table {root} cannot be read: {error}") from error


def paths_of(actions: pa.Table) -> list[str]:
    return [unquote(path) for path in actions["path"].to_pylist()] if len(actions) else []


def storage_options() -> dict[str, str]:
    """Honour a plain-HTTP endpoint that the user has set, as s3fs does."""
    is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    return {"allow_http": "true"} if is_plain else {}
