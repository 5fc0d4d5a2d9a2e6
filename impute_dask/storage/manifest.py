"""manifest.json: what a run read, what it wrote, and what it did to each column."""

import json
from typing import Any, NotRequired, TypedDict

from impute_dask.errors import InputError
from impute_dask.retrying import retried
from impute_dask.storage.checksums import Written
from impute_dask.storage.location import Location

NAME = "manifest.json"
FORMAT = "impute-dask"
FORMAT_VERSION = 1

Tally = tuple[str | None, str, str | None, str | None, int]
"""Column, outcome, method, reason, and how many cells or rows had them."""


class SourceEntry(TypedDict):
    size: int
    version: str
    checksum: str
    rows: int


class FileEntry(TypedDict):
    path: str
    source: SourceEntry
    rows: int
    run: str
    model: str
    outputs: dict[str, Written]
    tally: list[Tally]
    source_schema: NotRequired[str]
    """Where the output's columns differ from the input's: a key of `source_schemas`."""


class Outcome(TypedDict):
    method: str | None
    reason: str | None
    cells: int


class ColumnEntry(TypedDict):
    type: str
    kind: str
    why: str
    missing: int
    filled: int
    unfilled: int
    dropped: int
    """Gaps that went with a dropped row or column."""
    fills: list[Outcome]
    left: list[Outcome]
    left_alone: str | None
    """Why no step fills the column. The audit then has no record for its cells."""
    advice: str | None


class Head(TypedDict):
    """What the manifests of a run and of a fit share."""

    format: str
    format_version: int
    kind: str
    commit: int
    run: str
    finished: str
    input: str
    recipe: dict[str, Any]
    seed: int
    versions: dict[str, str]
    model: str
    steps: list[dict[str, Any]]
    notes: list[str]
    other_files: dict[str, Written]
    files: list[FileEntry]
    imputations: NotRequired[list[str]]
    """The folders that hold one output each."""


class Manifest(Head):
    refitted: bool
    counts: dict[str, int]
    columns: dict[str, ColumnEntry]
    dropped_columns: list[str]
    added_columns: list[str]
    widened_columns: dict[str, str]
    source_schemas: dict[str, str]


def imputation_folder(number: int) -> str:
    return f"imputation-{number}"


def inventory(manifest: Head) -> dict[str, Written]:
    """Every file of the output but the manifest itself."""
    outputs = {path: w for file in manifest["files"] for path, w in file["outputs"].items()}
    return outputs | manifest["other_files"]


def refuse_newer(what: object, found: Any, known: int) -> None:
    if not isinstance(found, int) or found > known:
        raise InputError(
            f"{what} has format version {found}, and this impute-dask reads up to {known}. "
            "Upgrade impute-dask."
        )


def find_manifest(folder: Location) -> Any:
    """The folder's manifest, or None if it has none of ours."""
    try:
        document = json.loads(retried((folder / NAME).read))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return None
    refuse_newer(folder / NAME, document.get("format_version"), FORMAT_VERSION)
    for path in inventory(document):  # type: ignore[arg-type]
        if path.startswith("/") or ".." in path.split("/"):
            raise InputError(f"{folder / NAME} names {path!r}, outside its folder. It is damaged.")
    return document


def read_manifest(folder: Location) -> Manifest:
    manifest: Manifest | None = find_manifest(folder)
    if manifest and (folders := manifest.get("imputations")):
        raise InputError(
            f"{folder} holds several imputations. Give one, such as {folder / folders[0]}."
        )
    if manifest is None or manifest["kind"] != "run":
        raise InputError(
            f"{folder} has no readable {NAME} of a run. Give the OUTPUT folder of `impute-dask "
            "run`, not its data/ folder."
        )
    return manifest
