"""Reads a plan's files wherever they are: in the input, in held/, or only in the output."""

import logging
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import chain
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.auditing.restore import file_problems, write_original
from impute_dask.drawing.text import counted
from impute_dask.errors import InputError
from impute_dask.incremental.changes import FileSource
from impute_dask.io.dataset import TASK_BYTES, TASK_FILES, Dataset, Inspected, inspect_files
from impute_dask.io.listing import Listing
from impute_dask.io.location import Location, Stamp
from impute_dask.io.manifest import HELD, FileEntry
from impute_dask.pipeline.fit import steps
from impute_dask.pipeline.memory import memory_need
from impute_dask.pipeline.model import Model
from impute_dask.pipeline.session import Session
from impute_dask.recipe.validation import check
from impute_dask.table.edits import Action
from impute_dask.threads import bundles

Footers = dict[str, Inspected | InputError]
Located = tuple[Location, Stamp]

logger = logging.getLogger(__name__)


class DamagedError(Exception):
    """Files of the output are not what was written, so their rows cannot be restored."""

    def __init__(self, paths: Collection[str]) -> None:
        self.paths = frozenset(paths)


class Sources:
    """Restores each published file at most once, and reads each footer at most once."""

    def __init__(
        self,
        session: Session,
        without: Mapping[str, np.ndarray] | None = None,
        restores: bool = True,
    ) -> None:
        """`without` has the rows of published files that are to be left out. A run that may write
        nothing `restores` nothing, and takes published files as they are."""
        self._session, self._without, self._restores = session, without or {}, restores
        self._restored: dict[str, Located] = {}
        self._footers: dict[Location, Inspected | InputError] = {}

    def listing(
        self, sources: Mapping[str, FileSource], columns: Collection[str] | None = None
    ) -> Listing:
        """With `columns`, a published file in which those are untouched is read as it is."""
        session = self._session
        published = [path for path, source in sources.items() if source.place == "output"]
        undone = {path for path in published if columns is None or self._is_edited(path, columns)}
        undone = undone if self._restores else set()
        self._restore([path for path in published if path in undone and path not in self._restored])
        folders = {"held": HELD, "data": "data", "output": "data"}
        files, elsewhere = {}, {}
        for path, source in sources.items():
            files[path] = source.stamp
            if path in undone:
                elsewhere[path], files[path] = self._restored[path]
            elif source.place != "input":
                elsewhere[path] = session.output.folder / f"{folders[source.place]}/{path}"
            elif source.path != path:
                elsewhere[path] = session.listing.location(source.path)
        found, partitions = session.listing, {p: source.partition for p, source in sources.items()}
        return Listing(
            found.source, found.root, files, {}, partitions, found.declared, elsewhere=elsewhere
        )

    def footers(self, found: Listing) -> Footers:
        engine, locations = self._session.engine, {p: found.location(p) for p in found.files}
        engine.expect(len(found.files), sum(stamp.size for stamp in found.files.values()))
        unread = found.only(path for path in locations if locations[path] not in self._footers)
        self._footers |= {locations[p]: own for p, own in inspect_files(unread, engine.map).items()}
        return {path: self._footers[location] for path, location in locations.items()}

    def dataset(
        self,
        sources: Mapping[str, FileSource],
        model: Model | None,
        known: pa.Schema | None = None,
        known_keys: pa.Schema | None = None,
    ) -> Dataset:
        """Refuses a model, or else a recipe, or a memory limit that does not fit the files."""
        settings, found = self._session.settings, self.listing(sources)
        hints = {name: column.type for name, column in model.columns.items()} if model else {}
        aliases = settings.recipe.aliases()
        dataset = Dataset.of(found, self.footers(found), known, hints, known_keys, aliases)
        if model and (self._restores or all(s.place != "output" for s in sources.values())):
            steps.check_model(model, dataset.layout)
        if model is None or aliases:
            types = hints | dataset.layout.types
            check(settings.recipe, types, dataset.layout.keys, settings.errors)
            settings.errors.raise_any()
        self._session.engine.admit(*memory_need(dataset, settings.recipe))
        if sources:
            logger.info(
                "Found %s in %s", counted(dataset.rows, "row"), counted(len(sources), "file")
            )
        return dataset

    def _is_edited(self, path: str, columns: Collection[str]) -> bool:
        entry = self._session.entries[path]
        return (
            path in self._without
            or any(output.startswith("removed/") for output in entry["outputs"])
            or any(
                column is None or (column in columns and outcome == Action.FILLED)
                for column, outcome, *_ in entry["tally"]
            )
        )

    def _restore(self, paths: Iterable[str]) -> None:
        session = self._session
        if not (items := [(session.entries[p], self._without.get(p)) for p in paths]):
            return
        assert session.previous is not None
        session.engine.expect(len(items), sum(entry["source"]["size"] for entry, _ in items))
        schemas, folder = session.previous["source_schemas"], session.area / "originals"
        tasks = bundles(items, lambda item: item[0]["source"]["size"], TASK_BYTES, TASK_FILES)
        work = partial(_restore, session.output.folder, schemas, folder)
        damaged = []
        for path, result in chain(*session.engine.map(work, tasks, "Restoring")):
            if isinstance(result, list):
                damaged += result
            else:
                self._restored[path] = result
        if damaged:
            raise DamagedError(damaged)


def _restore(
    output: Location,
    schemas: Mapping[str, str],
    folder: Location,
    items: list[tuple[FileEntry, np.ndarray | None]],
) -> list[tuple[str, Located | list[str]]]:
    """For each file, where its original now is, or its parts that are damaged."""
    results: list[tuple[str, Located | list[str]]] = []
    for entry, without in items:
        if damaged := [p for p, w in entry["outputs"].items() if any(file_problems(output, p, w))]:
            results.append((entry["path"], damaged))
            continue
        target = folder / f"{uuid4().hex}/{entry['path']}"
        write_original(output, entry, schemas.get(entry.get("source_schema", "")), target, without)
        stamp = target.stamp()
        assert stamp is not None
        results.append((entry["path"], (target, Stamp(stamp.size, ""))))
    return results
