"""What stays the same throughout a run: its job, settings, listing, output and engine."""

import datetime
import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.engine import Engine, open_engine
from impute_dask.errors import ImputeError, InputError, quoted_list
from impute_dask.incremental.changes import unidentified
from impute_dask.incremental.plan import RunPlan, plan
from impute_dask.incremental.request import Command, Evidence, Request
from impute_dask.io import manifest
from impute_dask.io.artifacts import clear_artifact_cache
from impute_dask.io.dataset import TASK_BYTES, TASK_FILES
from impute_dask.io.files import checksum, fingerprint, restrict
from impute_dask.io.listing import Listing, list_input
from impute_dask.io.location import Location, locate
from impute_dask.io.output import Output
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.settings import Settings, fills, resolve
from impute_dask.progress import ProgressCallback
from impute_dask.retry import retried
from impute_dask.threads import bundles
from impute_dask.version import __version__


@dataclass(frozen=True)
class Session:
    job: Job
    callback: ProgressCallback
    output: Output
    settings: Settings
    listing: Listing
    run: str
    _resources: ExitStack

    @cached_property
    def previous(self) -> manifest.Manifest | None:
        """The output's manifest, if it is that of a run."""
        found = self.output.previous
        return found if found and found["kind"] == "run" else None

    @cached_property
    def entries(self) -> dict[str, manifest.FileEntry]:
        return {entry["path"]: entry for entry in self.previous["files"]} if self.previous else {}

    @property
    def extended(self) -> manifest.Manifest | None:
        """The manifest that this command builds on. A plain run inherits nothing."""
        return self.previous if self.settings.request.command != "run" else None

    @property
    def extended_entries(self) -> dict[str, manifest.FileEntry]:
        return self.entries if self.extended else {}

    @cached_property
    def engine(self) -> Engine:
        """Started when it is first needed, which on an idle night is never."""
        engine = self._resources.enter_context(open_engine(self.job.engine, self.callback.progress))
        self._resources.callback(clear_artifact_cache)
        if engine.dashboard:
            self.callback.dashboard(engine.dashboard)
        return engine

    def start(self) -> None:
        """Before the first stage, so that a cluster that will not do is no stage's failure."""
        _ = self.engine

    @cached_property
    def area(self) -> Location:
        """For unfinished work. It is the same for two runs exactly if one may resume the other."""
        settings, found = self.settings, self.listing
        model = settings.model and settings.model.id
        how = [model, fills(settings.recipe.document()), settings.recipe.aliases(), settings.seed]
        read = [found.root.url, list(found.files.items()), self.output.next_commit]
        # Work that was done before rows were forgotten holds them, so `forget` takes up none.
        command = settings.request.command
        purpose = self.run if command == "forget" else [command, settings.request.fits]
        return self.output.staging(fingerprint(__version__, purpose, how, read))

    def discard_work(self) -> None:
        """Unless a commit still needs it."""
        if "area" in vars(self) and not self.output.unfinished():
            self.area.remove()

    @property
    def writes_delta(self) -> bool:
        usual = self.listing.declared is not None or (self.previous and self.previous["delta"])
        return bool(usual if self.job.delta is None else self.job.delta)

    def plan(self, request: Request, evidence: Evidence) -> RunPlan:
        return plan(request, self._identified, self.previous, evidence, self.run)

    @cached_property
    def _identified(self) -> Listing:
        """The listing, with the checksums that tell a changed file from a touched one."""
        found = self.listing
        if not (paths := unidentified(self.settings.request, found, self.previous)):
            return found
        tasks = bundles(paths, lambda path: found.files[path].size, TASK_BYTES, TASK_FILES)
        located = [list(map(found.location, task)) for task in tasks]
        if sum(found.files[path].size for path in paths) <= TASK_BYTES and len(tasks) == 1:
            checksums = retried(lambda: _checksums(located[0]))  # too little to start workers for
        else:
            checksums = list(chain(*self.engine.map(_checksums, located, "Comparing files")))
        return replace(found, checksums=dict(zip(paths, checksums, strict=True)))

    def refuse_changed_input(self, read: Iterable[str]) -> None:
        """Files that arrived meanwhile are left to the next run; those we read must stand."""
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

    def head(
        self, kind: str, model: str, steps: list[dict[str, Any]], notes: list[str]
    ) -> manifest.Head:
        versions = {"impute-dask": __version__, "python": platform.python_version()}
        return {
            "format": manifest.FORMAT,
            "format_version": manifest.FORMAT_VERSION,
            "kind": kind,
            "commit": self.output.next_commit,
            "run": self.run,
            "finished": _now().isoformat(timespec="seconds"),
            "input": self.listing.source.url,
            "recipe": self.settings.recipe.document(),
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
    """Claims the output. A failure that a change of the input explains is reported as that."""
    command = command or (
        "reprocess" if job.reprocess else "incremental" if job.incremental else "run"
    )
    output = Output(locate(job.output))
    try:
        found = list_input(locate(job.input), may_be_empty=command != "run")
    except InputError:
        if job.choice.model is None:
            job.choice.draft()[1].raise_any()
        raise
    output.refuse_overlap(found)
    with output.claim() if writes else nullcontext(), ExitStack() as resources:
        if not writes:
            output.refuse_foreign()
        elif output.previous is None:
            restrict(output.folder, map(found.location, found.files))
        settings = resolve(job, output, command, kind)
        run = f"{_now():%Y%m%dT%H%M%SZ}-{uuid4().hex[:6]}"
        session = Session(job, callback, output, settings, found, run, resources)
        try:
            yield session
        except (InputError, FileNotFoundError):
            session.refuse_changed_input(found.files)
            raise


def _checksums(locations: list[Location]) -> list[str]:
    found = []
    for location in locations:
        with location.open() as file:
            found.append(checksum(file))
    return found


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
