"""`--dry-run`: what a run would do and need. It profiles the input, and writes nothing."""

from dataclasses import dataclass, replace
from typing import Any

from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import partition_of
from impute_dask.io.location import locate
from impute_dask.io.manifest import imputation_folder
from impute_dask.pipeline.fill import summary
from impute_dask.pipeline.fit.steps import for_step, with_columns_of
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.memory import memory_need
from impute_dask.pipeline.model import FittedStep, Model
from impute_dask.pipeline.plan.binding import ModelBinder
from impute_dask.pipeline.plan.discovery import Discovery
from impute_dask.pipeline.session import Session, open_session
from impute_dask.pipeline.sources import Sources
from impute_dask.progress import ProgressCallback


@dataclass(frozen=True)
class DryRun:
    files: int
    rows: int
    splits: int
    tasks: int
    workers: int
    passes: tuple[int, int]
    """The fewest and the most times that the data is read."""
    memory_needed: int
    memory_limit: int
    """In bytes, for each worker."""
    columns: dict[str, dict[str, Any]]
    fits: bool
    write: list[str]
    remove: list[str]
    hold: list[str]
    """The partitions that it writes, removes files from and holds, as far as footers tell."""

    def document(self) -> dict[str, Any]:
        return {"dry_run": True, **vars(self)}


def plan(job: Job, callback: ProgressCallback) -> DryRun:
    if job.method_spec.imputations:
        first = (locate(job.output) / imputation_folder(1)).url
        job = replace(job, method_spec=job.method_spec.chains()[0], output=first)
    with open_session(job, callback, writes=False) as session:
        sources = Sources(session, restores=False)
        binder, saved = ModelBinder(session, sources), session.settings.model
        planned = Discovery(session, session.settings.request, sources).plan(reads_rows=False)
        if session.command == "run" and not planned.write:
            planned = planned.with_refills(planned.keep)  # estimate the work as if it were not done
        draft = binder.open_files(planned)
        saved = saved if draft.plan.fit is None else None
        model = saved.model if saved else _unfitted(session, binder.profile(draft.dataset, None))
        engine = session.engine

    methods, dataset = model.recipe.steps, draft.dataset.only(draft.plan.write)
    fixed = 1 + bool(model.recipe.key) + (saved is None)
    reading = model.recipe.series_steps().values() if saved else methods
    passes = [method.passes(dataset.rows) for method in reading]
    passes += [(1, 2)] if saved and model.context_columns else []
    # What a sample suggests is confirmed: structural gaps; with inference also marked gaps,
    # sentinels, events and relations; and that a value of the recipe is in no row.
    has_values = bool(model.recipe.missing_values or any(model.recipe.wheres()))
    passes += [] if saved else [(0, 1 + 4 * model.recipe.infer + has_values)]
    steps: dict[str, list[str]] = {name: [] for name in dataset.layout.types}
    for step in model.steps:
        for name in steps.keys() & step.targets:
            steps[name].append(methods[step.number].name)
    summaries = {} if saved else model.summaries
    columns = {
        name: {
            "kind": str(model.columns[name].kind) if name in model.columns else "unknown",
            "missing": summaries[name].missing if name in summaries else None,
            "steps": names,
            "left_alone": summary.left_alone(model, name),
        }
        for name, names in steps.items()
    }
    return DryRun(
        files=len(dataset.files),
        rows=dataset.rows,
        splits=len(dataset.splits),
        tasks=len(dataset.tasks),
        workers=engine.workers,
        passes=(fixed + sum(p[0] for p in passes), fixed + sum(p[1] for p in passes)),
        memory_needed=engine.need(*memory_need(dataset, model.recipe)),
        memory_limit=engine.memory_limit,
        columns=columns,
        fits=saved is None,
        **_partitions(draft.plan),
    )


def _partitions(planned: RunPlan) -> dict[str, list[str]]:
    written = (path for path in planned.sources if path in planned.write)
    removed = (path for path, why in planned.remove.items() if why != "renamed")
    return {
        "write": list(dict.fromkeys(map(partition_of, written))),
        "remove": list(dict.fromkeys(map(partition_of, removed))),
        "hold": list(planned.holds),
    }


def _unfitted(session: Session, view: DatasetView) -> Model:
    """The model with each step's columns chosen, and nothing learnt."""
    steps = []
    for number, method in enumerate(session.recipe.steps):
        targets = list(for_step(view, number, session.settings.errors.origin).targets)
        steps.append(FittedStep(number, targets, [], targets if method.indicator else [], [], None))
        view = replace(view, columns=with_columns_of(view.columns, steps[-1]))
    return replace(view.bound_model.model, steps=steps)
