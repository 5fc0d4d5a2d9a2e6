"""`restore`: rebuilds the input's values, order and schema from an output alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.auditing.replay import InputBlock, Replay
from impute_dask.engine import EngineOptions, open_engine
from impute_dask.errors import CheckError, ImputeError, InputError, quoted_list
from impute_dask.io.dataset import bundle_tasks
from impute_dask.io.files import (
    FileDigest,
    Move,
    Sink,
    checksum,
    copy_file,
    move_all,
    restrict_permissions,
)
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import NAME, FileEntry, read_manifest
from impute_dask.io.output import Output
from impute_dask.parquet.chunks import Assembler
from impute_dask.parquet.encoding import ColumnData, WriteOptions, encode
from impute_dask.progress import ProgressCallback
from impute_dask.retry import retried

_UNFINISHED = "_restoring"


def file_problems(folder: Location, path: str, written: FileDigest) -> Iterator[str]:
    if retried((folder / path).stamp) is None:
        yield f"{path} is missing."
        return
    with (folder / path).open() as file:
        if checksum(file) != written["checksum"]:
            yield f"{path} has changed since it was written: its checksum differs."


def write_original(
    output: Location,
    entry: FileEntry,
    source_schema: str | None,
    target: Location,
    without: np.ndarray | None = None,
) -> None:
    """Write the input file of a published one. `without` has the positions of rows to omit."""
    data = f"data/{entry['path']}"
    if without is None and entry["outputs"][data]["checksum"] == entry["source"]["checksum"]:
        copy_file(output / data, target)
        return
    with Replay(output, entry, source_schema) as replay, Sink(target) as sink:
        columns = replay.footer.columns
        options = dict.fromkeys(columns, WriteOptions(dictionary=True))
        for group in replay.data.footer.meta.row_groups[:1]:
            for name, column in replay.data.footer.columns.items():
                like = WriteOptions.of(group.columns[column.first_leaf])
                options[name] = WriteOptions(like.codec, like.dictionary)

        def restored(block: InputBlock, keep: np.ndarray, name: str) -> ColumnData:
            array = block.columns[name]
            array = array if keep.all() else _without_unused_levels(array, keep)
            return ColumnData(array, columns[name], options[name])

        assembler = Assembler(sink, replay.footer)
        for block in replay.blocks():
            positions = np.arange(block.rows.start, block.rows.stop)
            keep = ~np.isin(positions, [] if without is None else without)
            if rows := int(keep.sum()):
                encoded = encode(partial(restored, block, keep), list(columns), rows)
                assembler.add([chunk for chunks in encoded for chunk in chunks], rows)
        assembler.finish()


@dataclass(frozen=True)
class Restored:
    folder: str
    files: int
    rows: int


def bundle_entries(entries: Sequence[FileEntry]) -> list[list[FileEntry]]:
    return bundle_tasks(entries, lambda entry: entry["source"]["size"])


def restore(
    place: Place, destination: Place, options: EngineOptions, callback: ProgressCallback
) -> Restored:
    output, folder = Output(locate(place)), locate(destination)
    if output.unfinished():
        raise CheckError(f"A commit to {output.folder} was interrupted. Run the job again first.")
    manifest = read_manifest(output.folder)
    if output.folder.contains(folder):
        raise InputError(f"{folder} lies inside the output. Restore to a folder outside it.")
    others = (path for path in retried(folder.files) if not path.startswith(f"{_UNFINISHED}/"))
    if folder.stamp() is not None or any(others):
        raise InputError(f"{folder} is not empty. Restore to a new or empty folder.")

    # Readers skip this folder, so a failed restore leaves nothing that looks like the table.
    staging = folder / _UNFINISHED
    (staging / "started").write(b"")
    restrict_permissions(folder, [output.folder / NAME])
    work = partial(_restore_files, output.folder, staging, manifest["source_schemas"])
    try:
        with open_engine(options, callback.progress) as engine:
            done = engine.map(work, bundle_entries(manifest["files"]), "Restoring")
            move_all([Move(file, folder / path) for path, file in chain(*done)], engine.map)
        if lost := {entry["path"] for entry in manifest["files"]} - retried(folder.files).keys():
            raise ImputeError(
                f"{quoted_list(sorted(lost))} did not arrive in {folder}. Workers must see it at "
                "the same place as this process. Empty it, and restore again."
            )
    finally:
        staging.remove()
    return Restored(folder.url, len(manifest["files"]), manifest["counts"]["rows_in"])


def _without_unused_levels(array: pa.Array, keep: np.ndarray) -> pa.Array:
    """Filter rows, and remove their values from a categorical's dictionary too."""
    array = array.filter(keep)
    if not pa.types.is_dictionary(array.type):
        return array
    used = array.indices.drop_null().unique().sort()
    indices = pc.index_in(array.indices, used).cast(array.type.index_type)
    levels = array.dictionary.take(used)
    return pa.DictionaryArray.from_arrays(indices, levels, ordered=array.type.ordered)


def _restore_files(
    output: Location, staging: Location, schemas: dict[str, str], entries: list[FileEntry]
) -> list[tuple[str, Location]]:
    restored = []
    for entry in entries:
        for path, written in entry["outputs"].items():
            for problem in file_problems(output, path, written):
                raise CheckError(f"Cannot restore from {output}: {problem} Nothing was written.")
        target = staging / uuid4().hex
        write_original(output, entry, schemas.get(entry.get("source_schema", "")), target)
        restored.append((entry["path"], target))
    return restored
