"""The state that is fixed throughout a run: its job, settings, listing, output and engine."""

import datetime
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.engine import Engine, open_engine
from impute_dask.errors import ImputeError, InputError, quoted_list
from impute_dask.incremental.changes import needs_checksum
from impute_dask.incremental.plan import RunPlan, plan
from impute_dask.incremental.request import Command, Request, ScanResults
from impute_dask.io import manifest
from impute_dask.io.artifacts import clear_artifact_cache
from impute_dask.io.dataset import TASK_BYTES, TASK_FILES, bundle_tasks
from impute_dask.io.files import checksum, fingerprint, restrict_permissions
from impute_dask.io.listing import Listing, list_input
from impute_dask.io.location import Location, locate
from impute_dask.io.output import Output
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.settings import Settings, fill_settings, resolve
from impute_dask.progress import ProgressCallback
from impute_dask.recipe import Recipe
from impute_dask.retry import retried
from impute_dask.version import __version__

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Session:
    job: Job
    callback: ProgressCallback
    output: Output
    settings: Settings
    listing: Listing
    run: str
    _resources: ExitStack

    @property
    def command(self) -> Command:
        return self.settings.request.command

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe

    @cached_property
    def previous(self) -> manifest.Manifest | None:
        """The output's manifest, if it is that of a run."""
        previous = self.output.previous
        return previous if previous and previous["kind"] == "run" else None

    @cached_property
    def entries(self) -> dict[str, manifest.FileEntry]:
        return {entry["path"]: entry for entry in self.previous["files"]} if self.previous else {}

    @property
    def holds(self) -> dict[str, manifest.Hold]:
        """The holds that earlier runs left."""
        return self.previous["held"] if self.previous else {}

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns of the published files' sources. Empty on a first run."""
        return manifest.decode_schema(self.previous["schema"]) if self.previous else pa.schema([])

    @cached_property
    def partition_keys(self) -> pa.Schema:
        return manifest.decode_schema(self.previous["keys"]) if self.previous else pa.schema([])

    @property
    def base(self) -> manifest.Manifest | None:
        """The manifest that this command builds on. A plain run inherits nothing."""
        return self.previous if self.command != "run" else None

    @property
    def base_entries(self) -> dict[str, manifest.FileEntry]:
        return self.entries if self.base else {}

    @cached_property
    def engine(self) -> Engine:
        """Started on first use, so a run with nothing to do never starts it."""
        engine = self._resources.enter_context(open_engine(self.job.engine, self.callback.progress))
        self._resources.callback(clear_artifact_cache)
        if engine.dashboard:
            self.callback.dashboard(engine.dashboard)
        return engine

    def start(self) -> None:
        """Starts the engine, so that an unusable cluster is not reported as a stage's failure."""
        _ = self.engine

    @cached_property
    def staging(self) -> Location:
        """The folder for unfinished work. Two runs share it exactly if one may resume the other."""
        settings, listing = self.settings, self.listing
        model, recipe = settings.model and settings.model.id, self.recipe
        config = [model, fill_settings(recipe.document()), recipe.aliases(), settings.seed]
        read = [listing.root.url, list(listing.files.items()), self.output.next_commit]
        # Work from before rows were forgotten contains them, so `forget` resumes none.
        command = settings.request.command
        purpose = self.run if command == "forget" else [command, settings.request.fits]
        return self.output.staging(fingerprint(__version__, purpose, config, read))

    def discard_staging(self) -> None:
        """Removes the staging folder, unless an unfinished commit still needs it."""
        if "staging" in vars(self) and not self.output.unfinished():
            self.staging.remove()

    @property
    def writes_delta(self) -> bool:
        default = self.listing.declared is not None or (self.previous and self.previous["delta"])
        return bool(default if self.job.delta is None else self.job.delta)

    def plan(self, request: Request, scan: ScanResults) -> RunPlan:
        return plan(request, self._listing_with_checksums, self.previous, scan, self.run)

    def map_bundled(
        self, work: Callable[[T], R], items: Sequence[T], sizes: Iterable[int], label: str
    ) -> list[R]:
        """`work` for each item, on the workers. Small items share a task."""
        return list(chain(*self.engine.map(partial(_each, work), as_tasks(items, sizes), label)))

    def map_files(self, work: Callable[[Listing], R], files: Listing, label: str) -> dict[str, R]:
        """`work` for each file, by path."""
        sizes = (stamp.size for stamp in files.files.values())
        results = self.map_bundled(work, files.per_file(), sizes, label)
        return dict(zip(files.files, results, strict=True))

    @cached_property
    def _listing_with_checksums(self) -> Listing:
        """With the checksums that tell a changed file from a touched one."""
        listing = self.listing
        if not (paths := needs_checksum(self.settings.request, listing, self.previous)):
            return listing
        files, sizes = list(map(listing.location, paths)), [listing.files[p].size for p in paths]
        if sum(sizes) <= TASK_BYTES and len(paths) <= TASK_FILES:  # too little to start workers for
            checksums = retried(lambda: _each(_checksum, files))
        else:
            checksums = self.map_bundled(_checksum, files, sizes, "Comparing files")
        return replace(listing, checksums=dict(zip(paths, checksums, strict=True)))

    def refuse_changed_input(self, read: Iterable[str]) -> None:
        """The files that were read must be unchanged. New ones are left to the next run."""
        if self.listing.declared is not None or not (read := list(read)):
            return  # a Delta snapshot's files never change
        try:
            now = list_input(self.listing.source).files
        except InputError:
            now = {}
        if changed := [path for path in read if now.get(path) != self.listing.files.get(path)]:
            raise ImputeError(
                f"The input changed during the run: {quoted_list(changed)}. Nothing was published. "
                "Run again when its writer has finished."
            )

    def header(
        self, kind: str, model: str, steps: list[dict[str, Any]], notes: list[str]
    ) -> manifest.ManifestHeader:
        versions = {"impute-dask": __version__, "python": platform.python_version()}
        return {
            "format": manifest.FORMAT,
            "format_version": manifest.FORMAT_VERSION,
            "kind": kind,
            "commit": self.output.next_commit,
            "run": self.run,
            "finished": _now().isoformat(timespec="seconds"),
            "input": self.listing.source.url,
            "recipe": self.recipe.document(),
            "seed": self.settings.seed,
            "versions": versions | {"pyarrow": pa.__version__, "numpy": np.__version__},
            "model": model,
            "steps": steps,
            "notes": notes,
            "other_files": {},
            "files": [],
        }


@contextmanager
def open_session(
    job: Job,
    callback: ProgressCallback,
    command: Command | None = None,
    kind: str = "run",
    writes: bool = True,
) -> Iterator[Session]:
    """Takes the output's lease. An error that a changed input explains is reported as that."""
    if command is None:
        command = "reprocess" if job.reprocess else "incremental" if job.incremental else "run"
    output = Output(locate(job.output))
    try:
        listing = list_input(locate(job.input), may_be_empty=command != "run")
    except InputError:
        if job.method_spec.model is None:
            job.method_spec.parse_recipe()[1].raise_any()
        raise
    output.refuse_overlap(listing)
    with output.claim() if writes else nullcontext(), ExitStack() as resources:
        if not writes:
            output.refuse_foreign()
        elif output.previous is None:
            restrict_permissions(output.folder, map(listing.location, listing.files))
        settings = resolve(job, output, command, kind)
        run = f"{_now():%Y%m%dT%H%M%SZ}-{uuid4().hex[:6]}"
        session = Session(job, callback, output, settings, listing, run, resources)
        try:
            yield session
        except (InputError, FileNotFoundError):
            session.refuse_changed_input(listing.files)
            raise


def as_tasks(items: Iterable[T], sizes: Iterable[int]) -> list[list[T]]:
    """Groups consecutive files into tasks, by their sizes in bytes."""
    tasks = bundle_tasks(zip(items, sizes, strict=True), lambda pair: pair[1])
    return [[item for item, _ in task] for task in tasks]


def _each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return list(map(work, items))


def _checksum(location: Location) -> str:
    with location.open() as file:
        return checksum(file)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
