"""The stages that `run`, `fit` and a dry run share: discover the input, and get a model for it."""

import datetime
import logging
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.drawing.figures import counted
from impute_dask.engine import Engine, open_engine
from impute_dask.errors import ImputeError, InputError, listing
from impute_dask.pipeline.budget import memory_need
from impute_dask.pipeline.fitted.model import DOCUMENT, SavedModel, fingerprint
from impute_dask.pipeline.fitted.program import Program
from impute_dask.pipeline.fitting import steps
from impute_dask.pipeline.fitting.keys import check_key
from impute_dask.pipeline.fitting.survey import survey
from impute_dask.pipeline.fitting.view import View
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.watcher import Watcher
from impute_dask.recipe import Recipe
from impute_dask.recipe.checking import check
from impute_dask.recipe.mistakes import Mistakes
from impute_dask.retrying import retried
from impute_dask.storage.location import Location, locate
from impute_dask.storage.output import manifest
from impute_dask.storage.output.objects import forget_stashes
from impute_dask.storage.output.publishing import Output
from impute_dask.storage.reading.dataset import Dataset, inspect_files
from impute_dask.storage.reading.inspection import Inspected
from impute_dask.storage.reading.listing import Listing, list_input
from impute_dask.version import __version__

_KINDS = {"run": "the output of a run", "model": "a saved model", "imputations": "imputations"}

logger = logging.getLogger(__name__)


class Session:
    engine: Engine

    def __init__(self, job: Job, watcher: Watcher) -> None:
        self.job, self.watcher = job, watcher
        self.run = f"{_now():%Y%m%dT%H%M%SZ}-{uuid4().hex[:6]}"
        self.given: SavedModel | None = None
        self.extends = False
        """Whether the run adds to an existing output, rather than replacing it."""
        self.accepted = {partition.strip("/") for partition in job.accept}
        if job.choice.model is None:
            self.recipe, self.mistakes = job.choice.draft()
            self.seed = job.choice.seed or 0
        else:
            self.use(SavedModel.load(locate(job.choice.model)))
        self.checks = self.recipe.checks
        self.output = Output(locate(job.output))
        try:
            self.listing = list_input(locate(job.input))
        except InputError:
            self.mistakes.raise_any()
            raise
        self._read = self.listing.only([])
        self.output.refuse_overlap(self.listing)

    def use(self, saved: SavedModel) -> None:
        self.given, self.recipe, self.seed = saved, saved.model.recipe, saved.model.seed
        self.mistakes = Mistakes()

    def take_up_output(self) -> None:
        """Decide what the existing output means for this run. It must have been read."""
        job, previous = self.job, self.output.previous
        is_partial = job.reprocess or (job.incremental and not job.overwrite)
        self.extends = bool(is_partial and previous and previous["kind"] == "run")
        if self.extends and job.choice.is_open:
            self.recipe, self.seed = Recipe.model_validate(previous["recipe"]), previous["seed"]
            self.checks = self.recipe.checks
        if job.incremental and not self.extends and not self.given:
            self._refuse_steps_that_later_nights_skip()
        is_renewed = job.reprocess and (job.reprocess.refit or self.given)
        if not (self.extends and is_renewed):
            self.refuse_other_recipe("run", may_overwrite=not self.extends)
        if self.extends and not is_renewed:
            self.mistakes.raise_any()
            self.use(SavedModel.load(self.output.folder / "model"))

    def _refuse_steps_that_later_nights_skip(self) -> None:
        for number, step in enumerate(self.recipe.steps):
            if not step.applies_to_new_data():
                remedy = "Remove the step" if step.rebalances else "Add `on_new_data: true`"
                said = f"{step.name} would change the rows of the first night only. {remedy}."
                self.mistakes.add(("steps", number), said)

    @property
    def writes_delta(self) -> bool:
        usual = self.listing.declared is not None or (self.output.previous or {}).get(
            "delta", False
        )
        return bool(usual if self.job.delta is None else self.job.delta)

    def document(self) -> dict[str, Any]:
        """The recipe in force. Its checks may be newer than the model."""
        return self.recipe.model_copy(update={"checks": self.checks}).document()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Start the engine. A failure that a change of the input explains is reported as that."""
        with open_engine(self.job.engine, self.watcher.progress) as self.engine:
            if self.engine.dashboard:
                self.watcher.dashboard(self.engine.dashboard)
            try:
                yield
            except (InputError, FileNotFoundError):
                self.refuse_changed_input()
                raise
            finally:
                forget_stashes()

    def discover(
        self,
        found: Listing,
        footers: Mapping[str, Inspected | InputError] | None = None,
        known: pa.Schema | None = None,
        known_keys: pa.Schema | None = None,
    ) -> Dataset:
        """Read the footers, and refuse a recipe, a model or a budget that does not fit them."""
        model, self._read = self.given and self.given.model, found
        hints = {name: column.type for name, column in model.columns.items()} if model else {}
        self.engine.expect(len(found.files), sum(stamp.size for stamp in found.files.values()))
        footers = inspect_files(found, self.engine.map) if footers is None else footers
        dataset = Dataset.of(found, footers, known, hints, known_keys)
        if model:
            steps.check_model(model, dataset.layout)
        else:
            check(self.recipe, dataset.layout.types, dataset.layout.keys, self.mistakes)
            self.mistakes.raise_any()
        self.engine.admit(*memory_need(dataset, self.recipe))
        rows, files = counted(dataset.rows, "row"), counted(len(dataset.files), "file")
        logger.info("Found %s in %s", rows, files)
        return dataset

    def plan_id(self, *more: Any) -> str:
        """Equal for two runs exactly if one may use the other's staged work."""
        how = self.given.id if self.given else [_how(self.recipe.document()), self.seed]
        return fingerprint(
            __version__, how, self._read.root.url, list(self.listing.files.items()), *more
        )

    def obtain_model(self, dataset: Dataset, staging: Location) -> tuple[SavedModel, Program]:
        """Take the given model, or that of an interrupted run, or else fit one."""
        saved = self.given
        if saved is None and retried((staging / "model" / DOCUMENT).stamp):
            logger.info("Resuming an interrupted run with the model that it fitted")
            saved = SavedModel.load(staging / "model")
        if saved is not None:
            return saved, self.watcher.stage("Prepare", lambda: self._bind(saved, dataset, staging))
        view = self.watcher.stage("Profile", lambda: self.profile(dataset, staging))
        program = steps.fit(view, self.watcher, self.mistakes.origin)
        self.refuse_changed_input()
        return SavedModel.save(program.model, staging / "model"), program

    def profile(self, dataset: Dataset, staging: Location | None) -> View:
        view = survey(dataset, self.recipe, self.seed, self.engine, staging)
        if self.recipe.key and staging:
            check_key(replace(view, label="Checking the key"), self.recipe.key)
        return view

    def _bind(self, saved: SavedModel, dataset: Dataset, staging: Location) -> Program:
        model = saved.model
        view = steps.view_of(dataset, model, self.engine, staging, self.given is None)
        if self.given and model.recipe.key:
            check_key(replace(view, label="Checking the key"), model.recipe.key)
        return steps.bind(view, model)

    def refuse_changed_input(self) -> None:
        """Files that arrived meanwhile are left to the next run; those we read must stand."""
        if self.listing.declared is not None:
            return  # a Delta snapshot's files never change
        try:
            now = list_input(self.listing.source).files
        except InputError:
            now = {}
        if changed := [path for path, stamp in self._read.files.items() if now.get(path) != stamp]:
            raise ImputeError(
                f"The input changed during the run: {listing(changed)}. Nothing was published. "
                "Run again when its writer has finished."
            )

    def refuse_other_recipe(self, kind: str, may_overwrite: bool = True) -> None:
        previous = self.output.previous
        if previous is None or (self.job.overwrite and may_overwrite) or self.mistakes.found:
            return
        if previous["kind"] != kind:
            other = _KINDS[previous["kind"]]
        elif (_how(previous["recipe"]), previous["seed"]) != (_how(self.document()), self.seed):
            methods = ", ".join(step["method"] for step in previous["recipe"]["steps"])
            other = f"the result of another recipe or seed ({methods}; seed {previous['seed']})"
        elif self.given and previous["model"] != self.given.id:
            other = "the result of another model"
        else:
            return
        option = "--refit" if self.job.reprocess else "--overwrite"
        remedy = f"Add {option} to replace it, or choose another folder."
        if previous.get("incremental") and not self.extends and kind == "run":
            remedy = f"It was built with --incremental: add that to go on with it. {remedy}"
        raise InputError(f"{self.output.folder} holds {other}. {remedy}")

    def head(
        self, kind: str, model: str, steps: list[dict[str, Any]], notes: list[str]
    ) -> manifest.Head:
        versions = {"impute-dask": __version__, "python": platform.python_version()}
        return {
            "format": manifest.FORMAT,
            "format_version": manifest.FORMAT_VERSION,
            "kind": kind,
            "commit": 0,
            "run": self.run,
            "finished": _now().isoformat(timespec="seconds"),
            "input": self.listing.source.url,
            "recipe": self.document(),
            "seed": self.seed,
            "versions": versions | {"pyarrow": pa.__version__, "numpy": np.__version__},
            "model": model,
            "steps": steps,
            "notes": notes,
            "other_files": {},
            "files": [],
        }


def _how(recipe: dict[str, Any]) -> dict[str, Any]:
    """The part of a recipe that decides the fills."""
    return {name: value for name, value in recipe.items() if name != "checks"}


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
