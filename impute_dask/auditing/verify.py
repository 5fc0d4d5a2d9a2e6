"""`verify`: data, audit, manifest and Delta table agree with each other and with the input."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.auditing.records import value_column
from impute_dask.auditing.replay import ColumnReader, InputBlock, Replay, split_by, with_action
from impute_dask.auditing.restore import bundle_entries, file_problems
from impute_dask.engine import EngineOptions, open_engine
from impute_dask.errors import InputError
from impute_dask.incremental.changes import compare
from impute_dask.incremental.request import Request, partition_of
from impute_dask.io import manifest as manifests
from impute_dask.io.files import checksum
from impute_dask.io.listing import CONTROL_FOLDER, Listing, list_input
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import FileEntry, Manifest, source_path
from impute_dask.io.output import Output
from impute_dask.progress import ProgressCallback
from impute_dask.recipe import Recipe
from impute_dask.retry import is_transient, retried
from impute_dask.table.arrays import contiguous, decoded
from impute_dask.table.edits import Action
from impute_dask.table.missing import NullifiedColumn

Problem = str


@dataclass(frozen=True)
class Verification:
    output: str
    problems: list[Problem]
    files: int = 0
    compared: int = 0
    """How many of the files were compared with their input, cell by cell."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def document(self) -> dict[str, Any]:
        return {"ok": self.ok, **vars(self)}


def verify(
    place: Place,
    source: Place | None,
    with_input: bool,
    options: EngineOptions,
    callback: ProgressCallback,
) -> Verification:
    output = Output(locate(place))
    url = output.folder.url
    if output.unfinished():
        return Verification(url, ["A commit was interrupted. Run the job again to finish it."])
    header = manifests.find_manifest(output.folder)
    if header is None and output.journal():
        return Verification(url, [f"{manifests.NAME} is missing or damaged. Run the job again."])
    if header and (folders := header.get("imputations")):
        each = [verify(f"{url}/{name}", source, with_input, options, callback) for name in folders]
        problems = [f"{n}: {p}" for n, v in zip(folders, each, strict=True) for p in v.problems]
        files, compared = sum(v.files for v in each), sum(v.compared for v in each)
        return Verification(url, problems, files, compared)
    manifest = manifests.read_manifest(output.folder)
    problems = list(_inventory_problems(output, manifest))
    root, skipped = None, set[str]()
    if with_input:
        try:
            listing = list_input(locate(source or manifest["input"]), manifest["incremental"])
            root = listing.root
            skipped, differences = _compare_listing(manifest, listing)
            problems += differences
        except InputError as error:
            problems.append(
                f"{error} Give its new place with --input, or leave it out with --no-input."
            )
    schemas, sentinels = manifest["source_schemas"], manifest["recipe"].get("missing_values", {})
    check = partial(_check_files, output.folder, root, skipped, schemas, sentinels)
    with open_engine(options, callback.progress) as engine:
        engine.expect(len(manifest["files"]), sum(e["source"]["size"] for e in manifest["files"]))
        results = engine.map(check, bundle_entries(manifest["files"]), "Verifying")
        problems += [problem for task_problems, _ in results for problem in task_problems]
        if manifest.get("delta"):
            from impute_dask.io import delta

            problems += delta.problems(output.folder, manifest, engine.map)
    return Verification(url, problems, len(manifest["files"]), sum(n for _, n in results))


def _compare_listing(manifest: Manifest, listing: Listing) -> tuple[set[str], list[Problem]]:
    """The published files that need no source file, and the rows that input or output lacks."""
    entries, held = {e["path"]: e for e in manifest["files"]}, manifests.held_files(manifest)
    waiting = {path for hold in manifest["held"].values() for path in hold["keeps"]}
    # A hold of format 1 names its partition and no files.
    unlisted = {name for name, hold in manifest["held"].items() if not hold["files"]}
    known = {*map(source_path, entries.values()), *manifest["ignored"]}
    known |= {file["source"] for file in held.values()}
    new = [
        path for path in listing.files if path not in known and partition_of(path) not in unlisted
    ]
    problems = [f"{listing.root / path} is new since the run." for path in new]
    if not manifest["incremental"] and listing.declared is None:
        return set(), problems
    waiting |= {path for path in entries if partition_of(path) in unlisted}
    gone = {p for p, e in entries.items() if e.get("left") or source_path(e) not in listing.files}
    request = Request("incremental", Recipe.model_validate(manifest["recipe"]))
    changes = compare(request, listing, manifest, frozenset())
    for path in sorted(gone - waiting):
        prefix = f"data/{path} holds {entries[path]['rows']:,}"
        if path in changes.departures:
            problems.append(f"{prefix} surplus rows: its file has left the input.")
        elif path in changes.undeclared:
            problems.append(f"{prefix} rows whose file has left the input, which no check allows.")
    return gone | waiting, problems


def _inventory_problems(output: Output, manifest: Manifest) -> Iterator[Problem]:
    """What is wrong with the files that belong to no input file, or with the manifest's sums."""
    listed = manifests.inventory(manifest)
    for path in sorted(output.visible_files().keys() - listed.keys() - {manifests.NAME}):
        if path.partition("/")[0] not in manifests.inner_folders(manifest):
            yield f"{path} is not in the manifest."
    # A glob such as data/*.parquet also takes in the names that other readers skip as hidden.
    for path in sorted(retried((output.folder / "data").files)):
        is_hidden = path.rpartition("/")[2].startswith(".") or CONTROL_FOLDER in path.split("/")
        if is_hidden and path.endswith(".parquet") and f"data/{path}" not in listed:
            yield f"data/{path} is not in the manifest."
    for path, written in manifest["other_files"].items():
        yield from file_problems(output.folder, path, written)
    tallies = [tally for entry in manifest["files"] for tally in entry["tally"]]
    filled = sum(count for _, outcome, _, _, count in tallies if outcome == Action.FILLED)
    by_column = sum(column["filled"] for column in manifest["columns"].values())
    if not filled == by_column == manifest["counts"]["filled"]:
        yield "The manifest's counts of filled cells disagree with each other."


def _check_files(
    folder: Location,
    root: Location | None,
    skipped: set[str],
    schemas: dict[str, str],
    sentinels: dict[str, list[str]],
    entries: list[FileEntry],
) -> tuple[list[Problem], int]:
    problems, compared = [], 0
    for entry in entries:
        damage = [p for path, w in entry["outputs"].items() for p in file_problems(folder, path, w)]
        source = root / source_path(entry) if root and entry["path"] not in skipped else None
        if source and source.stamp() is None:
            problems.append(f"The input file {source} is gone.")
            source = None
        with Replay(folder, entry, schemas.get(entry.get("source_schema", ""))) as replay:
            file = replay.enter_context(source.open()) if source else None
            if file and checksum(file) != entry["source"]["checksum"]:
                problems.append(f"The input file {source} has changed since the run.")
                file = None
            try:
                mismatches = damage or _replay_problems(
                    replay, entry, file and ColumnReader(file), sentinels
                )
            except (pa.ArrowException, OSError, LookupError, ValueError) as error:
                if is_transient(error):
                    raise
                mismatches = [f"data/{entry['path']} does not fit its audit: {error}."]
        problems += mismatches
        compared += bool(file and not damage)
    return problems, compared


def _replay_problems(
    replay: Replay, entry: FileEntry, source: ColumnReader | None, sentinels: dict[str, list[str]]
) -> list[Problem]:
    problems: list[Problem] = []
    counted, kept = Counter[tuple[str | None, str]](), 0
    for block in replay.blocks():
        kept += int(block.keep.sum())
        counted[None, Action.DROPPED_ROW] += len(block.keep) - int(block.keep.sum())
        for name, restored in block.columns.items():
            if source and not _is_same(restored, source.physical(name, len(block.keep))):
                problems.append(
                    f"column {name!r} differs from the input in cells that the audit does not name"
                )
        for name, records in split_by(block.records, "column"):
            counted[name, Action.FILLED] += len(with_action(records, Action.FILLED))
            counted[name, Action.UNFILLED] += len(with_action(records, Action.UNFILLED))
            problems += _cell_problems(replay, block, name, records, sentinels.get(name, []))

    expected = Counter[tuple[str | None, str]]()
    for column, outcome, _, _, count in entry["tally"]:
        expected[column, outcome] += count if outcome in tuple(Action) else 0
    added = expected.pop((None, Action.ADDED_ROW), 0)
    if +counted != +expected:
        problems.append("the audit and the manifest count different edits")
    if not (rows := replay.data.rows) == entry["rows"] == kept + added:
        problems.append(f"it has {rows:,} rows, which the audit or the manifest contradicts")
    return [f"data/{entry['path']}: {problem}." for problem in dict.fromkeys(problems)]


def _cell_problems(
    replay: Replay, block: InputBlock, name: str, records: pa.Table, sentinels: list[str]
) -> Iterator[Problem]:
    written = replay.data.logical(name, block.written_from, int(block.keep.sum()))
    fills, gaps = with_action(records, Action.FILLED), with_action(records, Action.UNFILLED)
    if len(fills):
        column, values = value_column(written.take(block.written_at(fills)))
        if values.null_count or not decoded(values).equals(contiguous(fills[column])):
            yield f"the fills of {name!r} are not the values in the audit"
    if NullifiedColumn.of(written.take(block.written_at(gaps)), sentinels).array.null_count != len(
        gaps
    ):
        yield f"cells of {name!r} that the audit calls unfilled have a value"


def _is_same(a: pa.Array, b: pa.Array) -> bool:
    """Arrow's own comparison holds NaN unequal to itself."""
    a, b = decoded(a), decoded(b)
    if a.equals(b):
        return True
    if types.is_floating(a.type) and a.is_valid().equals(b.is_valid()):
        return np.array_equal(a.drop_null().to_numpy(), b.drop_null().to_numpy(), equal_nan=True)
    return types.is_nested(a.type) and repr(a.to_pylist()) == repr(b.to_pylist())
