"""manifest.json: what a run read, what it wrote, and what it did to each column."""

import base64
import json
from functools import cache
from typing import Any, Literal, NotRequired

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic validates no other before Python 3.12

from impute_dask.errors import InputError
from impute_dask.io.files import FileDigest
from impute_dask.io.location import Location
from impute_dask.io.migration import upgraded
from impute_dask.io.schemas import deserialize
from impute_dask.retry import retried

NAME = "manifest.json"
REPORT = "report.html"
DELTA = "delta"
"""The folder of the Delta table, which keeps its own list of files."""
HELD = "held"
"""The folder with copies of held files that the input will not keep."""
FORMAT = "impute-dask"
FORMAT_VERSION = 2
SHORT_MODEL_ID = 8
"""The digits of a model's id that `history` prints, and that `--model` takes."""

Tally = tuple[str | None, str, str | None, str | None, int]
"""Column, outcome, method, reason, and how many cells or rows had them."""


class SourceEntry(TypedDict):
    size: int
    version: str
    checksum: str
    rows: int
    path: NotRequired[str]
    """Its path in the input, if that is not its path in the output."""


class SeriesEntry(TypedDict):
    digest: str
    times: list[float] | None
    """The lowest and highest value of `order_by`, if that is one column of times or numbers."""
    waiting: NotRequired[list[str] | None]
    """The series with a pending gap, which needs later values. If not listed, any may have one."""


class FileEntry(TypedDict):
    path: str
    partition: dict[str, str | None]
    source: SourceEntry
    rows: int
    run: str
    model: str
    outputs: dict[str, FileDigest]
    tally: list[Tally]
    added: str
    """The run that first published this content."""
    since: int
    """No row of the file was in the output before this commit, under any name."""
    left: NotRequired[bool]
    """Its source has left the input, so that the output holds the only copy."""
    fitted: NotRequired[bool]
    """It was written by a run that fitted, so the steps that skip new data apply to it."""
    accepted: NotRequired[list[str]]
    """The checks that it fails and that were accepted, each as CHECK:COLUMN."""
    outdated: NotRequired[bool]
    """A run had to write it again, but it was lost."""
    key_id: NotRequired[int]
    """Its number in the key index."""
    source_schema: NotRequired[str]
    """Where the output's columns differ from the input's: a key of `source_schemas`."""
    series: NotRequired[list[SeriesEntry]]
    """For each split, a digest of its series fills, which other files can change."""


class CheckResult(TypedDict):
    check: str
    status: str
    """failed, warning or accepted."""
    partition: str | None
    column: str | None
    message: str


Release = Literal["accept", "refit", "repair", "wait"]
"""What releases a hold besides repaired data: accepting it ("accept"), accepting it in a refit
("refit"), nothing ("repair"), or the release of another hold ("wait")."""


class HeldFile(TypedDict):
    source: str
    size: int
    version: str
    partition: dict[str, str | None]
    copy: NotRequired[FileDigest]
    """The size and checksum of its copy in held/."""
    unreadable: NotRequired[bool]


class RowSample(TypedDict):
    """Hashes of some faulty rows, by which they are recognised in other files."""

    columns: list[str]
    hashes: list[str]
    rows: int
    """The rows of all the held files."""


class Hold(TypedDict):
    run: str
    state: str
    """A digest of the settings that its checks failed under."""
    checks: list[CheckResult]
    release: Release
    files: dict[str, HeldFile]
    """By the path that each would have in the output."""
    keeps: list[str]
    """The published files that would be removed if it were released."""
    waits_for: NotRequired[str]
    """The partition whose hold this one follows, because rows may have moved between them."""
    accepted: NotRequired[bool]
    """It was accepted, and only waits."""
    recheck: NotRequired[bool]
    """It depends on other files, so every run that changes something checks it again."""
    samples: NotRequired[list[RowSample]]


class Tombstone(FileDigest):
    """An input file from which rows were forgotten."""

    partition: dict[str, str | None] | None
    """Its keys if it was forgotten as a whole. None if its rows were named by their values."""


class ModelEntry(TypedDict):
    commit: int
    """It was fitted on no row that was first published after this commit."""
    own: bool
    """Whether it was fitted on this output's rows, rather than given."""
    fit_from: NotRequired[str]
    """The first partition that it was fitted on. A refit that nobody asked for starts there too."""
    outages: NotRequired[dict[str, int]]
    """For each column, the gaps of accepted outages among those rows."""


class KeyIndex(TypedDict):
    columns: list[str]
    """The key's columns, with the types of those that stand in paths."""
    next_id: int


class CellCounts(TypedDict):
    missing: int
    filled: int


class RunRecord(TypedDict):
    """What one run did, apart from what earlier runs left in the output."""

    run: str
    finished: str
    command: Literal["run", "incremental", "reprocess", "forget"]
    model: str
    fitted: bool
    """Whether this run fitted its model."""
    files: int
    rows: int
    missing: int
    filled: int
    columns: dict[str, CellCounts]
    """Counts over the files that it read and published. `columns` has those with gaps."""
    written: list[str]
    removed: list[str]
    held: list[str]
    accepted: list[str]
    """The partitions that it wrote, removed files from, newly held back, and released."""
    rows_removed: int
    """The rows of the files that it removed or replaced with other content, or that it forgot."""


class Acceptance(TypedDict):
    run: str
    partition: str
    checks: list[CheckResult]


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
    """Gaps that were removed with a dropped row or column."""
    fills: list[Outcome]
    left: list[Outcome]
    left_alone: str | None
    """Why no step fills the column. The audit then has no record for its cells."""
    advice: str | None


class Finding(TypedDict):
    """Something to know about the input's columns, and what to do about it."""

    kind: str
    alarm: bool
    """Whether it shows hidden gaps, or gaps that are not completely at random."""
    columns: list[str]
    message: str
    advice: str


class DistributionComparison(TypedDict):
    """The shares of a column's observed and of its filled cells, by bin or by level."""

    observed: list[float]
    filled: list[float]
    levels: NotRequired[list[str]]
    start: NotRequired[float]
    step: NotRequired[float]
    """The first edge and the width of a number's bins. The outer bins take in the tails."""
    variance_kept: NotRequired[float]
    """The column's variance after the run, as a share of that of its observed cells."""


class FillEffects(TypedDict):
    """What a run did to the files that it wrote, measured on a sample of their rows."""

    rows: int
    columns: dict[str, DistributionComparison]
    correlations: list[tuple[str, str, float, float]]
    """The pairs of columns whose correlation moved most, with its value before and after."""


class ManifestHeader(TypedDict):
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
    other_files: dict[str, FileDigest]
    files: list[FileEntry]
    relations: NotRequired[list[str]]
    """What every observed row keeps, and so every fill."""
    imputations: NotRequired[list[str]]
    """The folders that hold one output each."""


class Manifest(ManifestHeader):
    refitted: bool
    """Whether the model was fitted on exactly these files."""
    incremental: bool
    delta: bool
    checks: list[CheckResult]
    held: dict[str, Hold]
    accepted: list[Acceptance]
    schema: str
    keys: str
    """The input's unified columns and the keys in its paths; see `encode_schema`."""
    counts: dict[str, int]
    columns: dict[str, ColumnEntry]
    findings: NotRequired[list[Finding]]
    effects: FillEffects
    dropped_columns: list[str]
    added_columns: list[str]
    widened_columns: dict[str, str]
    source_schemas: dict[str, str]
    last_run: RunRecord
    erased: str | None
    """The last run that erased rows. No version of the Delta table from before it may be left."""
    oldest_removed: int | None
    """The lowest `since` of the files that were removed after that, whose rows may have left
    traces in models and in the Delta table's history."""
    forgotten: list[Tombstone]
    ignored: dict[str, tuple[int, str]]
    """The size and version of each input file that was found to add no rows."""
    models: dict[str, ModelEntry]
    """The models in model/ and models/, from the oldest to the current one."""
    key_index: KeyIndex | None


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return deserialize(base64.b64decode(text))


def imputation_folder(number: int) -> str:
    return f"imputation-{number}"


def source_path(entry: FileEntry) -> str:
    return entry["source"].get("path", entry["path"])


def held_files(manifest: Manifest) -> dict[str, HeldFile]:
    return {p: file for hold in manifest["held"].values() for p, file in hold["files"].items()}


def inner_folders(manifest: ManifestHeader) -> set[str]:
    """The folders whose files the manifest does not list."""
    return {*manifest.get("imputations", []), *([DELTA] if manifest.get("delta") else [])}


def inventory(manifest: ManifestHeader) -> dict[str, FileDigest]:
    """Every file of the output but the manifest itself."""
    outputs = {path: w for file in manifest["files"] for path, w in file["outputs"].items()}
    return outputs | manifest["other_files"]


def refuse_newer(what: object, version: Any, supported: int) -> None:
    if not isinstance(version, int) or version > supported:
        raise InputError(
            f"{what} has format version {version}, and this impute-dask reads up to {supported}. "
            "Upgrade impute-dask."
        )


@cache
def _type_adapter(is_run: bool) -> TypeAdapter[Any]:
    return TypeAdapter(Manifest if is_run else ManifestHeader)


def parse(content: bytes, location: Location) -> Any:
    """The manifest in the current format, or None if it is damaged or not from impute-dask."""
    try:
        document = json.loads(content)
    except ValueError:
        return None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return None
    refuse_newer(location, document.get("format_version"), FORMAT_VERSION)
    try:
        document = upgraded(document)
        _type_adapter(document["kind"] == "run").validate_python(document)
    except (ValidationError, LookupError, TypeError):
        return None
    for path in inventory(document):  # type: ignore[arg-type]
        if path.startswith("/") or ".." in path.split("/"):
            raise InputError(f"{location} names {path!r}, outside its folder. It is damaged.")
    return document


def read_bytes(location: Location) -> bytes:
    """A missing file reads as an empty one: neither holds a manifest."""
    try:
        return retried(location.read)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def find_manifest(folder: Location) -> Any:
    """The folder's manifest, or None if it has none of ours."""
    return parse(read_bytes(folder / NAME), folder / NAME)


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
