"""`run` and `fit`, from the input to the commit."""

import logging

from impute_dask.errors import InputError
from impute_dask.pipeline import accounts
from impute_dask.pipeline.filling import Filled, Filler, fill
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.model import SavedModel
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.watcher import Watcher
from impute_dask.retrying import retried
from impute_dask.storage import audit
from impute_dask.storage.checksums import Sink, Written
from impute_dask.storage.location import Location
from impute_dask.storage.manifest import Manifest
from impute_dask.storage.schemas import stored_form

logger = logging.getLogger(__name__)


def run(job: Job, watcher: Watcher) -> Result:
    session = Session(job, watcher)
    output, found = session.output, session.listing
    with output.claim():
        session.refuse_other_recipe("run")
        if _is_up_to_date(session):
            logger.info("The output is up to date")
            return Result(output.folder.url, output.previous, changed=False)
        with session.working():
            dataset = watcher.stage("Discover", lambda: session.discover(found))
            staging = output.staging(session.plan_id(found))
            saved, program = session.obtain_model(dataset, staging)
            filler = Filler(dataset.layout, program, staging, session.run)
            filled = watcher.stage("Fill", lambda: fill(dataset, filler, session.engine, saved.id))
        manifest = watcher.stage("Publish", lambda: _publish(session, saved, filler, filled))
    return Result(output.folder.url, manifest, changed=True)


def fit(job: Job, watcher: Watcher) -> FitResult:
    if job.choice.model is not None:
        raise InputError("`fit` takes a method or a recipe, not a saved model.")
    session = Session(job, watcher)
    output, found = session.output, session.listing
    with output.claim():
        session.refuse_other_recipe("model")
        with session.working():
            dataset = watcher.stage("Discover", lambda: session.discover(found))
            staging = output.staging(session.plan_id(found))
            saved, _ = session.obtain_model(dataset, staging)
        head = session.head(
            "model", saved.id, saved.model.diagnostics(), accounts.notes(saved.model, found, True)
        )
        head["other_files"] = saved.files
        staged = {path: saved.folder / path for path in saved.files}
        watcher.stage("Publish", lambda: output.commit(staged, head, staging))
    return FitResult(output.folder.url, head)


def _is_up_to_date(session: Session) -> bool:
    previous: Manifest | None = session.output.previous
    if previous is None or session.job.overwrite or session.mistakes.found:
        return False
    before = {f["path"]: (f["source"]["size"], f["source"]["version"]) for f in previous["files"]}
    return (
        before == session.listing.files
        and previous["input"] == session.listing.source.url
        and previous["refitted"] == (session.given is None)
        and session.output.is_intact()
    )


def _publish(session: Session, saved: SavedModel, filler: Filler, filled: Filled) -> Manifest:
    staging, layout, model = filler.staging, filler.layout, saved.model
    if session.given:
        saved.copy_to(staging / "model")
    staged = filled.staged | {f"model/{path}": staging / f"model/{path}" for path in saved.files}
    staged[audit.EMPTY] = staging / "empty-audit"
    other_files = {f"model/{path}": written for path, written in saved.files.items()}
    other_files[audit.EMPTY] = retried(lambda: _write_empty_audit(staged[audit.EMPTY], filler))

    tally = accounts.total(filled.entries)
    columns = accounts.column_entries(model, layout.types, layout.keys, tally)
    notes = accounts.notes(model, session.listing, session.given is None)
    forms = [
        {field.name: (stored_form(field.type), field.nullable) for field in s}
        for s in layout.schemas
    ]
    manifest: Manifest = {
        **session.head("run", saved.id, model.diagnostics(), notes),
        "refitted": session.given is None,
        "counts": accounts.counts(filled.entries, columns, tally),
        "columns": columns,
        "dropped_columns": model.dropped_columns,
        "added_columns": model.added_columns,
        "widened_columns": {
            field.name: str(field.type)
            for field in layout.schema
            if any(
                form.get(field.name) != (stored_form(field.type), field.nullable) for form in forms
            )
        },
        "source_schemas": filled.source_schemas,
        "other_files": other_files,
        "files": filled.entries,
    }
    session.refuse_changed_input(session.listing)
    session.output.commit(staged, manifest, staging)
    return manifest


def _write_empty_audit(location: Location, filler: Filler) -> Written:
    with Sink(location) as sink:
        audit.AuditWriter(sink, filler.audit, filler.run).finish(even_if_empty=True)
    return sink.written
