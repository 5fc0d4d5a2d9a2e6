"""`run` and `fit`, from the input to the commit.

Multiple imputation writes one whole output for each chain, in OUTPUT/imputation-1 and so on.
"""

import logging
from dataclasses import replace

from impute_dask.errors import CheckError, InputError
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.remedies import shell_quote
from impute_dask.incremental.request import DELTA_CHANGE, Request, ScanResults, make_finding
from impute_dask.io.manifest import CheckResult, Manifest, held_files, imputation_folder
from impute_dask.pipeline.check.checks import check_limits
from impute_dask.pipeline.fill import summary
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.plan.binding import ModelBinder
from impute_dask.pipeline.publish import publish, record_listing
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.pipeline.session import Session, open_session
from impute_dask.pipeline.sources import Sources
from impute_dask.pipeline.stage import check_error, nothing_published, stage
from impute_dask.progress import ProgressCallback

logger = logging.getLogger(__name__)


def run(job: Job, callback: ProgressCallback) -> Result:
    """Raises `CheckError` if a check fails; an incremental run has then published the rest."""
    with open_session(job, callback) as session:
        request = session.settings.request
        refuse_foreign_change(session)
        plan = session.plan(request, ScanResults(lost=session.output.lost_files()))
        if is_idle := _is_idle(session, plan):
            logger.info("The output is up to date")
            manifest = record_listing(session, plan)
            findings = _check_again(session, manifest)
        else:
            manifest = execute(session, request, Sources(session))
            findings = manifest["checks"]
        mirror(session, manifest)
    result = Result(session.output.folder.url, manifest, changed=not is_idle)
    if any(finding["status"] == "failed" for finding in findings):
        raise _hold_error(findings, result) if manifest["held"] else nothing_published(findings)
    return result


def fit(job: Job, callback: ProgressCallback) -> FitResult:
    if job.method_spec.model is not None:
        raise InputError("`fit` takes a method or a recipe, not a saved model.")
    with open_session(job, callback, kind="model") as session:
        session.start()
        sources = Sources(session)
        binder, request = ModelBinder(session, sources), session.settings.request
        planned = callback.stage(
            "Discover", lambda: binder.open_files(session.plan(request, ScanResults()))
        )
        saved, _ = binder.fit(planned.dataset)
        notes = summary.notes(saved.model, session.listing, was_fitted=True)
        header = session.header("model", saved.id, saved.model.diagnostics(), notes)
        header["other_files"] = saved.files
        header["relations"] = summary.relations(saved.model.found)
        staged = {path: saved.folder / path for path in saved.files}
        callback.stage("Publish", lambda: session.output.commit(staged, header, session.staging))
    return FitResult(session.output.folder.url, header)


def execute(session: Session, request: Request, sources: Sources) -> Manifest:
    session.start()
    staged = stage(session, request, sources)
    return session.callback.stage("Publish", lambda: publish(session, staged, sources))


def refuse_foreign_change(session: Session) -> None:
    """Refuses to go on if another writer has changed OUTPUT/delta."""
    if session.writes_delta and DELTA_CHANGE not in session.settings.request.accept:
        from impute_dask.io import delta

        if change := delta.foreign_change(session.output.folder, session.previous):
            raise CheckError(
                f"{change} Nothing was published. To make it equal to data/ again, which undoes "
                f"that, run with --accept {DELTA_CHANGE}",
                [make_finding("delta", "fail", None, None, change)],
            )


def mirror(session: Session, manifest: Manifest) -> None:
    """Brings OUTPUT/delta in line with the manifest."""
    if session.writes_delta:
        from impute_dask.io import delta

        folder, source = session.output.folder, session.listing.source
        force = DELTA_CHANGE in session.settings.request.accept
        session.callback.stage(
            "Commit to Delta", lambda: delta.mirror(folder, manifest, source, force)
        )


def run_job(job: Job, callback: ProgressCallback) -> Result | Imputations:
    """The entry point of every front end: one run, or one for each imputation."""
    return run(job, callback) if job.method_spec.imputations is None else _run_chains(job, callback)


def _is_idle(session: Session, plan: RunPlan) -> bool:
    previous, settings = session.previous, session.settings
    if previous is None or plan.write or plan.remove or plan.fit or plan.findings:
        return False
    is_copied = all("copy" in f or "unreadable" in f for f in held_files(previous).values())
    return (
        settings.request.command != "reprocess"
        and not (settings.errors.found or session.output.is_recovered)
        and DELTA_CHANGE not in settings.request.accept
        and plan.holds == previous["held"]
        and (is_copied or not plan.keeps_copies)
        and session.output.lost_files().isdisjoint(previous["other_files"])
        and (previous["delta"], previous["input"])
        == (session.writes_delta, session.listing.source.url)
        and (not plan.is_incremental or settings.recipe.document() == previous["recipe"])
    )


def _check_again(session: Session, manifest: Manifest) -> list[CheckResult]:
    """The findings of a run with nothing to do: as before, unless the recipe's checks changed."""
    request = session.settings.request
    if request.recipe.document().get("checks") == manifest["recipe"].get("checks"):
        return manifest["checks"]
    faults = check_limits(request.recipe, manifest["files"], is_incremental=False)
    return [fault.finding for fault in faults if fault.partition not in request.accept]


def _hold_error(findings: list[CheckResult], result: Result) -> CheckError:
    outcome = "These partitions are held back, and nothing else is. Repair their files"
    holds = result.manifest["held"]
    named = (finding["partition"] or "" for finding in findings)
    acceptable = [n for n in named if n in holds and holds[n]["release"] in ("accept", "refit")]
    if acceptable:
        outcome += f", or release one as it is with --accept {shell_quote(acceptable[0])}"
    return check_error(findings, outcome if acceptable else f"{outcome}.", result)


def _run_chains(job: Job, callback: ProgressCallback) -> Imputations:
    chains = job.method_spec.chains()
    with open_session(replace(job, method_spec=chains[0]), callback, kind="imputations") as session:
        output, folders = session.output, list(map(imputation_folder, range(1, len(chains) + 1)))
        output.refuse_replacing(folders)
        results, failures = list[Result](), list[CheckError]()
        for chain, folder in zip(chains, folders, strict=True):
            chain_job = replace(job, method_spec=chain, output=(output.folder / folder).url)
            try:
                results.append(run(chain_job, callback))
            except CheckError as error:
                if error.result is None:
                    raise
                # The other chains must take this run's files too, which may be gone by the next.
                results.append(error.result)
                failures.append(error)
        if (output.previous or {}).get("imputations") != folders or any(r.changed for r in results):
            header = session.header("imputations", results[0].manifest["model"], [], [])
            header["imputations"] = folders
            output.commit({}, header, session.staging)
    if failures:
        raise failures[0]
    return Imputations(output.folder.url, results)
