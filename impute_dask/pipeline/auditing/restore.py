"""`restore`: the input's values, order and schema, from an output alone."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from uuid import uuid4

from impute_dask.engine import EngineOptions, open_engine
from impute_dask.errors import CheckError, ImputeError, InputError, listing
from impute_dask.pipeline.auditing.verify import bundles
from impute_dask.pipeline.job import Place
from impute_dask.pipeline.watcher import Watcher
from impute_dask.retrying import retried
from impute_dask.storage.location import Location, locate
from impute_dask.storage.moving import Move, move_all
from impute_dask.storage.output.manifest import NAME, FileEntry, read_manifest
from impute_dask.storage.output.original import file_problems, write_original
from impute_dask.storage.output.publishing import Output
from impute_dask.storage.permissions import restrict

_UNFINISHED = "_restoring"


@dataclass(frozen=True)
class Restored:
    folder: str
    files: int
    rows: int


def restore(place: Place, destination: Place, options: EngineOptions, watcher: Watcher) -> Restored:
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
    restrict(folder, [output.folder / NAME])
    work = partial(_restore_files, output.folder, staging, manifest["source_schemas"])
    try:
        with open_engine(options, watcher.progress) as engine:
            done = engine.map(work, bundles(manifest["files"]), "Restoring")
            move_all([Move(file, folder / path) for path, file in chain(*done)], engine.map)
        if lost := {entry["path"] for entry in manifest["files"]} - retried(folder.files).keys():
            raise ImputeError(
                f"{listing(sorted(lost))} did not arrive in {folder}. Workers must see it at the "
                "same place as this process. Empty it, and restore again."
            )
    finally:
        staging.remove()
    return Restored(folder.url, len(manifest["files"]), manifest["counts"]["rows_in"])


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
