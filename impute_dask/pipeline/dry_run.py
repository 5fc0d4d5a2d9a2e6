"""`--dry-run`: what a run would do and need. It profiles the input, and writes nothing."""

from dataclasses import dataclass, replace
from typing import Any

from impute_dask.pipeline.budget import memory_need
from impute_dask.pipeline.filling import accounts
from impute_dask.pipeline.fitted.model import FittedStep, Model
from impute_dask.pipeline.fitting.steps import for_step, with_columns_of
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.run import discover
from impute_dask.pipeline.scoping import scope
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.watcher import Watcher
from impute_dask.storage.location import locate
from impute_dask.storage.output.manifest import imputation_folder
from impute_dask.storage.reading.dataset import Dataset


@dataclass(frozen=True)
class Plan:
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

    def document(self) -> dict[str, Any]:
        return {"dry_run": True, **vars(self)}


def plan(job: Job, watcher: Watcher) -> Plan:
    if job.choice.imputations:
        first = (locate(job.output) / imputation_folder(1)).url
        job = replace(job, choice=job.choice.chains()[0], output=first)
    session = Session(job, watcher)
    session.output.refuse_foreign()
    session.take_up_output()
    due = scope.choose(session)
    with session.working():
        dataset = discover(session, due)[0]
        model = session.given.model if session.given else _unfitted(session, dataset)
        engine = session.engine

    methods, dataset = model.recipe.steps, dataset.only(due.todo)
    fixed = 1 + bool(model.recipe.key) + (session.given is None)
    passes = [m.passes(dataset.rows) for m in methods if m.is_series or session.given is None]
    steps: dict[str, list[str]] = {name: [] for name in dataset.layout.types}
    for step in model.steps:
        for name in steps.keys() & step.targets:
            steps[name].append(methods[step.number].name)
    columns = {
        name: {
            "kind": str(model.columns[name].kind) if name in model.columns else "unknown",
            "missing": None
            if session.given or name not in model.summaries
            else model.summaries[name].missing,
            "steps": names,
            "left_alone": accounts.left_alone(model, name),
        }
        for name, names in steps.items()
    }
    return Plan(
        files=len(dataset.files),
        rows=dataset.rows,
        splits=len(dataset.splits),
        tasks=len(dataset.tasks),
        workers=engine.workers,
        passes=(fixed + sum(p[0] for p in passes), fixed + sum(p[1] for p in passes)),
        memory_needed=engine.need(*memory_need(dataset, model.recipe)),
        memory_limit=engine.memory_limit,
        columns=columns,
    )


def _unfitted(session: Session, dataset: Dataset) -> Model:
    """The model with each step's columns chosen, and nothing learnt."""
    view, steps = session.profile(dataset, None), []
    for number, method in enumerate(session.recipe.steps):
        targets = list(for_step(view, number, session.mistakes.origin).targets)
        steps.append(FittedStep(number, targets, [], targets if method.indicator else [], [], None))
        view = replace(view, columns=with_columns_of(view.columns, steps[-1]))
    return replace(view.program.model, steps=steps)
