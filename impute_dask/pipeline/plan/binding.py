"""Turns a plan into the dataset that it reads and the bound model that fills it."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.incremental.changes import FileSource
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import folder_of
from impute_dask.io.dataset import Dataset
from impute_dask.io.files import fingerprint
from impute_dask.io.location import Location
from impute_dask.io.schemas import has_grown
from impute_dask.pipeline.check import acceptance
from impute_dask.pipeline.check.acceptance import structural_gaps_without_outages
from impute_dask.pipeline.fit import steps
from impute_dask.pipeline.fit.survey import check_key, survey
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.pipeline.model import DOCUMENT, BoundModel, Model, SavedModel
from impute_dask.pipeline.plan import lookback
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.settings import current_model
from impute_dask.pipeline.sources import Sources
from impute_dask.retry import retried

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedInput:
    """A plan with the files that it reads, under the schema that the output will have."""

    plan: RunPlan
    dataset: Dataset


@dataclass(frozen=True)
class BoundPlan(PlannedInput):
    saved: SavedModel
    bound_model: BoundModel


class ModelBinder:
    """Opens a plan's files, fits a model if the plan asks for one, and binds it to the files."""

    def __init__(self, session: Session, sources: Sources) -> None:
        self._session, self._sources = session, sources
        self._recipe, self._command = session.recipe, session.command
        self._has_series = bool(self._recipe.series_steps())

    def open_files(self, plan: RunPlan) -> PlannedInput:
        """Opens the plan's files. data/ has one schema, so if that grows all files are
        rewritten."""
        previous, model = self._session.previous, self._model(plan)
        if previous is None or self._command == "run" or (plan.fit and plan.writes_all):
            plan = plan.with_refills(plan.keep)
            return PlannedInput(plan, self._sources.dataset(self._files_to_read(plan), model))
        known, keys = self._session.schema, self._session.partition_keys
        dataset = self._sources.dataset(self._files_to_read(plan), model, known, keys)
        if has_grown(known, dataset.layout.schema):
            plan = plan.with_refills(plan.keep)
            dataset = self._sources.dataset(self._files_to_read(plan), model, known, keys)
        return PlannedInput(plan, dataset)

    def bind(self, planned: PlannedInput, outages: Collection[str]) -> BoundPlan:
        """`outages` are the columns whose outage this run accepts."""
        plan, dataset, saved = planned.plan, planned.dataset, self._session.settings.model
        bound_model = None
        if plan.fit is not None:
            if not plan.fit:
                remedy = " To erase all of an output, delete its folder."
                raise InputError(
                    "No row would be left to fit a model on. Nothing was changed."
                    + remedy * (self._command == "forget")
                )
            is_whole = len(plan.fit) == len(dataset.files)
            fitted = dataset if is_whole else self._dataset_of(planned, plan.fit)
            saved, bound_model = self.fit(fitted, outages, dataset)
            bound_model = bound_model if is_whole else None
        assert saved is not None
        if not plan.writes_all and self._has_other_columns(saved.model):
            plan = plan.with_refills(plan.keep)
        if plan.write - {file.path for file in dataset.files}:
            dataset, bound_model = self._dataset_of(planned, self._files_to_read(plan)), None
        new_files = self._new_files(plan)
        if bound_model is None:
            bound_model = self._session.callback.stage(
                "Prepare", lambda: self._prepare(saved, dataset, new_files, plan.fit is None)
            )
        bound_model = replace(bound_model, new_files=new_files)
        if self._follows_series(plan):

            def widen(paths: Iterable[str]) -> tuple[Dataset, BoundModel]:
                wider = self._dataset_of(planned, paths)
                return wider, self._prepare(saved, wider, new_files, False)

            changed, dataset, bound_model = lookback.follow(
                self._session, plan, dataset, bound_model, widen
            )
            plan = plan.with_refills(changed)
        return BoundPlan(plan, dataset, saved, bound_model)

    def fit(
        self, dataset: Dataset, outages: Collection[str] = (), whole: Dataset | None = None
    ) -> tuple[SavedModel, BoundModel]:
        """Fits a model, or loads the one that an interrupted run fitted on the same files.

        `whole` also has the other files that it will fill, which may have structural gaps.
        """
        session, whole = self._session, whole or dataset
        files = [[(file.path, file.stamp) for file in part.files] for part in (dataset, whole)]
        name = fingerprint(files, dataset.layout.schema.to_string(), sorted(outages))
        folder = session.staging / f"fit-{name}"
        if retried((folder / "model" / DOCUMENT).stamp):
            logger.info("Resuming an interrupted run with the model that it fitted")
            saved = SavedModel.load(folder / "model")
            view = steps.view_of(dataset, saved.model, session.engine, folder, True, frozenset())
            return saved, session.callback.stage("Prepare", lambda: steps.bind(view, saved.model))
        view = session.callback.stage("Profile", lambda: self.profile(dataset, folder, outages))
        if whole is not dataset:
            gaps = self.profile(whole, None, outages).bound_model.model.structural_gaps
            model = replace(view.bound_model.model, structural_gaps=gaps)
            view.bound_model = replace(view.bound_model, model=model)
        bound_model = steps.fit(view, session.callback, session.settings.errors.origin)
        session.refuse_changed_input(f.path for f in dataset.files if f.relocated is None)
        return SavedModel.save(bound_model.model, folder / "model"), bound_model

    def profile(
        self, dataset: Dataset, staging: Location | None, outages: Collection[str] = ()
    ) -> DatasetView:
        session = self._session
        gaps = {}
        if base := session.base:
            gaps = structural_gaps_without_outages(base, outages, lambda: self.earlier_model)
        view = survey(dataset, self._recipe, session.settings.seed, session.engine, staging, gaps)
        if staging:
            self._check_key(view)
        return view

    @cached_property
    def earlier_model(self) -> Model | None:
        """The model that new files are compared with, if there is one."""
        session = self._session
        if session.settings.model:
            return session.settings.model.model
        is_lost = any(path.startswith("model/") for path in session.output.lost_files())
        if session.base is None or is_lost:
            return None
        return current_model(session.output).model

    def _model(self, plan: RunPlan) -> Model | None:
        saved = self._session.settings.model
        return saved.model if saved and plan.fit is None else None

    def _follows_series(self, plan: RunPlan) -> bool:
        is_incremental = self._command in ("incremental", "forget")
        has_changes = bool(plan.write or plan.remove)
        return self._has_series and is_incremental and has_changes and not plan.writes_all

    def _files_to_read(self, plan: RunPlan) -> dict[str, FileSource]:
        """The files that are written or fitted on, and those that their fills depend on."""
        wanted = plan.write | set(plan.fit or ())
        if plan.fit:  # a model must know the structural gaps of files outside its training set too
            wanted |= {path for path, entry in plan.keep.items() if acceptance.outage_tags(entry)}
        if self._follows_series(plan) and not plan.fit:
            wanted |= set(lookback.first_window(self._session, plan))
        elif wanted and (self._has_series or self._rebalances(plan)):
            wanted |= plan.sources.keys()
        if (model := self._model(plan)) and model.context_columns:
            wanted |= lookback.context_files(plan)
        return {path: source for path, source in plan.sources.items() if path in wanted}

    def _dataset_of(self, planned: PlannedInput, paths: Iterable[str]) -> Dataset:
        """Other files of the plan, under the planned's schema."""
        layout, sources = (
            planned.dataset.layout,
            {path: planned.plan.sources[path] for path in paths},
        )
        model = self._model(planned.plan)
        return self._sources.dataset(sources, model, layout.schema, pa.schema(layout.keys))

    def _prepare(
        self, saved: SavedModel, dataset: Dataset, new_files: frozenset[str] | None, is_given: bool
    ) -> BoundModel:
        engine, staging = self._session.engine, self._session.staging
        view = steps.view_of(dataset, saved.model, engine, staging, False, new_files)
        if is_given:
            self._check_key(view)
        return steps.bind(view, saved.model)

    def _check_key(self, view: DatasetView) -> None:
        """Only for a full run. Any other checks its new rows against the key index."""
        if self._recipe.key and self._command == "run":
            check_key(replace(view, label="Checking the key"), self._recipe.key)

    def _new_files(self, plan: RunPlan) -> frozenset[str] | None:
        """Steps that skip new data go on applying to the rows that they were applied to."""
        if self._session.settings.request.fits:
            return frozenset()
        entries = self._session.base_entries
        fitted = {path for path in plan.keep if path in entries and entries[path].get("fitted")}
        folders = {folder_of(p) for p in plan.remove if p in entries and entries[p].get("fitted")}
        for path in plan.arrivals:
            old = plan.changes.renamed.get(path)
            fitted |= {path} if folder_of(old or path) in folders else set()
        return frozenset(plan.sources.keys() - fitted) if fitted else None

    def _rebalances(self, plan: RunPlan) -> bool:
        """Rebalancing sees all rows at once, so it is repeated on the same rows or refused."""
        new = self._new_files(plan)
        if not self._recipe.rebalancing_step() or new is None or plan.write <= new:
            return False
        if plan.fit is None and (new or plan.remove):
            raise InputError(
                f"The rows have changed since {self._recipe.steps[-1].name} balanced them. "
                "Reprocess all partitions with --refit."
            )
        return True

    def _has_other_columns(self, model: Model) -> bool:
        """Whether the model gives other columns than the kept files have. Refuses that if a range
        was given, since all files would have to be written."""
        before, request = self._session.previous, self._session.settings.request
        assert before is not None
        had = before["dropped_columns"], before["added_columns"], before["recipe"].get("key", [])
        if had == (model.dropped_columns, model.added_columns, model.recipe.key):
            return self._command == "forget" and bool(self._recipe.rebalancing_step())
        if request.start or request.end:
            raise InputError(
                "The new model adds or drops other columns than the old one, or has another key, "
                "so the files would disagree. Reprocess all partitions, or name the columns in the "
                "recipe."
            )
        return True
