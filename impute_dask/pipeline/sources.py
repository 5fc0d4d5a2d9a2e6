"""Reads a plan's files wherever they are: in the input, in held/, or only in the output."""

import logging
from collections.abc import Collection, Mapping
from functools import partial
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.auditing.restore import file_problems, write_original
from impute_dask.drawing.text import counted
from impute_dask.errors import InputError
from impute_dask.incremental.changes import FileSource
from impute_dask.io.dataset import Dataset, inspect_files
from impute_dask.io.inspection import FileInfo
from impute_dask.io.listing import Listing
from impute_dask.io.location import Location, Stamp
from impute_dask.io.manifest import HELD, FileEntry
from impute_dask.pipeline.fit import steps
from impute_dask.pipeline.memory import memory_need
from impute_dask.pipeline.model import Model
from impute_dask.pipeline.session import Session
from impute_dask.recipe.validation import check
from impute_dask.table.edits import Action

Footers = dict[str, FileInfo | InputError]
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
        """`without` has the rows to leave out of published files. A dry run may write nothing, so
        it sets `restores` to False and reads published files as they are."""
        self._session, self._excluded_rows, self._restores = session, without or {}, restores
        self._restored: dict[str, Located] = {}
        self._footers: dict[Location, FileInfo | InputError] = {}

    def listing(
        self, sources: Mapping[str, FileSource], columns: Collection[str] | None = None
    ) -> Listing:
        """With `columns`, a published file in which those are untouched is read as it is."""
        session = self._session
        published = [p for p, s in sources.items() if s.place == "output" and self._restores]
        edited = {p for p in published if columns is None or self._is_edited(p, columns)}
        self._restore([path for path in published if path in edited and path not in self._restored])
        folders = {"held": HELD, "data": "data", "output": "data"}
        files, relocated = {}, {}
        for path, source in sources.items():
            files[path] = source.stamp
            if path in edited:
                relocated[path], files[path] = self._restored[path]
            elif source.place != "input":
                relocated[path] = session.output.folder / f"{folders[source.place]}/{path}"
            elif source.path != path:
                relocated[path] = session.listing.location(source.path)
        base, keys = session.listing, {path: source.partition for path, source in sources.items()}
        return Listing(base.source, base.root, files, {}, keys, base.declared, relocated=relocated)

    def footers(self, listing: Listing) -> Footers:
        engine, locations = self._session.engine, {p: listing.location(p) for p in listing.files}
        engine.expect(len(listing.files), sum(stamp.size for stamp in listing.files.values()))
        unread = listing.only(path for path in locations if locations[path] not in self._footers)
        for path, footer in inspect_files(unread, engine.map).items():
            self._footers[locations[path]] = footer
        return {path: self._footers[location] for path, location in locations.items()}

    def dataset(
        self,
        sources: Mapping[str, FileSource],
        model: Model | None,
        known: pa.Schema | None = None,
        known_keys: pa.Schema | None = None,
    ) -> Dataset:
        """The files as a dataset. Refuses a model, recipe or memory limit that does not suit
        them."""
        settings, listing = self._session.settings, self.listing(sources)
        hints = {name: column.type for name, column in model.columns.items()} if model else {}
        aliases = settings.recipe.aliases()
        footers, wanted = self.footers(listing), self._session.recipe.mentioned()
        moves_rows = any(step.changes_rows for step in self._session.recipe.steps)
        dataset = Dataset.of(
            listing, footers, known, hints, known_keys, aliases, wanted, moves_rows
        )
        if model and (self._restores or all(s.place != "output" for s in sources.values())):
            steps.check_model(model, dataset.layout)
        if model is None or aliases:
            types = hints | dataset.layout.types
            check(settings.recipe, types, dataset.layout.keys, settings.errors)
            settings.errors.raise_any()
        self._session.engine.admit(*memory_need(dataset, settings.recipe))
        if sources:
            rows, files = counted(dataset.rows, "row"), counted(len(sources), "file")
            logger.info("Found %s in %s", rows, files)
        return dataset

    def _is_edited(self, path: str, columns: Collection[str]) -> bool:
        entry = self._session.entries[path]
        return (
            path in self._excluded_rows
            or any(output.startswith("removed/") for output in entry["outputs"])
            or any(
                column is None or (column in columns and outcome == Action.FILLED)
                for column, outcome, *_ in entry["tally"]
            )
        )

    def _restore(self, paths: list[str]) -> None:
        session = self._session
        if not paths:
            return
        assert session.previous is not None
        items = [(session.entries[path], self._excluded_rows.get(path)) for path in paths]
        sizes = [entry["source"]["size"] for entry, _ in items]
        session.engine.expect(len(items), sum(sizes))
        schemas, folder = session.previous["source_schemas"], session.staging / "originals"
        work, damaged = partial(_restore_file, session.output.folder, schemas, folder), []
        results = session.map_bundled(work, items, sizes, "Restoring")
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, list):
                damaged += result
            else:
                self._restored[path] = result
        if damaged:
            raise DamagedError(damaged)


def _restore_file(
    output: Location,
    schemas: Mapping[str, str],
    folder: Location,
    item: tuple[FileEntry, np.ndarray | None],
) -> Located | list[str]:
    """Where the file's original is now, or else the paths of its damaged parts."""
    entry, without = item
    if damaged := [p for p, w in entry["outputs"].items() if any(file_problems(output, p, w))]:
        return damaged
    target = folder / f"{uuid4().hex}/{entry['path']}"
    write_original(output, entry, schemas.get(entry.get("source_schema", "")), target, without)
    stamp = target.stamp()
    assert stamp is not None
    return target, Stamp(stamp.size, "")
