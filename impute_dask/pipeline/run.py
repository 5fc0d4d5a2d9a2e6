"""`run` and `fit`, from the input to the commit."""

import logging
from dataclasses import replace

from impute_dask.errors import CheckError, InputError
from impute_dask.pipeline.checking import checks
from impute_dask.pipeline.filling import accounts
from impute_dask.pipeline.filling.driver import fill
from impute_dask.pipeline.filling.worker import Filler
from impute_dask.pipeline.fitted.model import SavedModel
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.publishing.publish import Work, publish, refuse_other_columns
from impute_dask.pipeline.result import FitResult, Result
from impute_dask.pipeline.scoping import extending, following, scope
from impute_dask.pipeline.scoping.scope import Scope
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.watcher import Watcher
from impute_dask.storage.output.manifest import Finding
from impute_dask.storage.reading.dataset import Dataset

_FAILURES_SHOWN = 20

logger = logging.getLogger(__name__)


def run(job: Job, watcher: Watcher) -> Result:
    """Raises `CheckError` if a check fails; an incremental run has then published the rest."""
    session = Session(job, watcher)
    output = session.output
    with output.claim():
        session.take_up_output()
        due = scope.choose(session)
        if _has_nothing_to_do(session, due):
            logger.info("The output is up to date")
            result = Result(output.folder.url, output.previous, changed=False)
            findings = _check_again(session)
        else:
            with session.working():
                work = _stage(session, due)
                while job.incremental and (findings := _failed_lenders(work)):
                    logger.info("Filling the series again, without what is held back")
                    work = _stage(session, replace(scope.choose(session), findings=findings))
                findings = work.findings
                if work.failed and not job.incremental:
                    raise _failure(findings, None)
                manifest = watcher.stage("Publish", lambda: publish(session, work))
            result = Result(output.folder.url, manifest, changed=True)
        if session.writes_delta:
            from impute_dask.storage.output import delta

            watcher.stage("Commit to Delta", lambda: delta.mirror(output.folder, result.manifest))
    if any(found["status"] == "failed" for found in findings):
        raise _failure(findings, result)
    return result


def fit(job: Job, watcher: Watcher) -> FitResult:
    if job.choice.model is not None:
        raise InputError("`fit` takes a method or a recipe, not a saved model.")
    session = Session(job, watcher)
    output, found = session.output, session.listing
    with output.claim():
        session.refuse_other_recipe("model")
        with session.working():
            dataset = watcher.stage("Discover", lambda: session.discover(found))
            staging = output.staging(session.plan_id())
            saved, _ = session.obtain_model(dataset, staging)
        notes = accounts.notes(saved.model, found, is_fitted_data=True)
        head = session.head("model", saved.id, saved.model.diagnostics(), notes)
        head["other_files"] = saved.files
        staged = {path: saved.folder / path for path in saved.files}
        watcher.stage("Publish", lambda: output.commit(staged, head, staging))
    return FitResult(output.folder.url, head)


def discover(session: Session, due: Scope) -> tuple[Dataset, list[Finding]]:
    if session.extends:
        return extending.discover(session, due)
    return session.discover(session.listing), []


def _stage(session: Session, due: Scope) -> Work:
    watcher, attempted = session.watcher, list(due.todo)
    dataset, findings = watcher.stage("Discover", lambda: discover(session, due))
    staging = session.output.staging(
        session.plan_id(sorted(due.todo), dataset.layout.schema.to_string())
    )
    saved, program = session.obtain_model(dataset, staging)
    refuse_other_columns(session, due, saved)
    dataset, program = following.follow(session, due, dataset, program, staging)

    filler = Filler(dataset.layout, program, staging, session.run)
    if session.writes_delta:
        from impute_dask.storage.output import delta

        delta.table_schema(filler.schema, dataset.layout.keys)
    filled = watcher.stage(
        "Fill", lambda: fill(dataset.only(due.todo), filler, session.engine, saved.id)
    )

    def check() -> list[Finding]:
        # Files that are rewritten only for their neighbours' sake have passed before.
        new = set(attempted)
        entries = [entry for entry in filled.entries if entry["path"] in new]
        seen = None if program.is_fitted_data else filled.seen
        found = checks.check_files(
            session.checks, saved.model, entries, seen, session.job.incremental
        )
        distinct = {str(each): each for each in due.findings + findings + found}
        found = _with_acceptances(session, list(distinct.values()))
        watcher.checked(found)
        return found

    return Work(due, saved, filler, filled, watcher.stage("Check", check), attempted)


def _failed_lenders(work: Work) -> list[Finding]:
    """What was found of the failed partitions, if one may have lent its values to a series."""
    failed = {found["partition"] for found in work.failed}
    filled = {checks.partition_of(entry["path"]) for entry in work.filled.entries}
    has_lent = work.scope.neighbours and filled & failed and filled - failed
    return [found for found in work.findings if found["partition"] in failed] if has_lent else []


def _with_acceptances(session: Session, findings: list[Finding]) -> list[Finding]:
    for found in findings:
        if found["status"] == "failed" and found["partition"] in session.accepted:
            found["status"] = "accepted"
    return findings


def _has_nothing_to_do(session: Session, due: Scope) -> bool:
    previous = session.output.previous
    if previous is None or session.job.reprocess or previous.get("delta") != session.writes_delta:
        return False
    if not session.extends:
        return scope.is_up_to_date(session)
    # Once a file has left the input, its series may have changed, and its output must be guarded.
    has_left = previous["counts"]["files"] - len(due.kept.keys() & session.listing.files.keys())
    return (
        not due.todo
        and due.holds == previous["held"]
        and has_left == previous["counts"]["files_gone"]
    )


def _check_again(session: Session) -> list[Finding]:
    """A repeated incremental run ends as it did; a full one is held to the checks it has now."""
    previous = session.output.previous
    if session.extends or previous["recipe"].get("checks") == session.document().get("checks"):
        return list(previous["checks"])
    model = SavedModel.load(session.output.folder / "model").model
    found = checks.check_files(session.checks, model, previous["files"], None, False)
    return _with_acceptances(session, found)


def _failure(findings: list[Finding], result: Result | None) -> CheckError:
    failed = [found for found in findings if found["status"] == "failed"]
    lines = [f"  {checks.spell(found)}" for found in failed[:_FAILURES_SHOWN]]
    lines += [f"  and {len(failed) - _FAILURES_SHOWN:,} more"] * (len(failed) > _FAILURES_SHOWN)
    if result and result.manifest["held"]:
        outcome = (
            "These partitions are held back, and all others are published. Mend their files, or "
            f"release one as it is with --accept {failed[0]['partition']}"
        )
    else:
        outcome = "Nothing was published. Mend the input, or change `checks` in the recipe."
    count = "A check" if len(failed) == 1 else f"{len(failed):,} checks"
    return CheckError("\n".join([f"{count} failed:", *lines, outcome]), findings, result)
