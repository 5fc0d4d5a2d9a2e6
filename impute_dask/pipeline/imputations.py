"""Multiple imputation: one whole output for each chain, in OUTPUT/imputation-1 and so on."""

from dataclasses import replace

from impute_dask.errors import CheckError
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.result import Imputations, Result
from impute_dask.pipeline.run import run
from impute_dask.pipeline.session import open_session
from impute_dask.pipeline.watcher import Watcher
from impute_dask.storage.output.manifest import imputation_folder


def run_job(job: Job, watcher: Watcher) -> Result | Imputations:
    """What every front calls."""
    return run(job, watcher) if job.choice.imputations is None else _run_chains(job, watcher)


def _run_chains(job: Job, watcher: Watcher) -> Imputations:
    chains = job.choice.chains()
    with open_session(replace(job, choice=chains[0]), watcher, kind="imputations") as session:
        output, folders = session.output, list(map(imputation_folder, range(1, len(chains) + 1)))
        output.refuse_replacing(folders)
        results, failures = list[Result](), list[CheckError]()
        for chain, folder in zip(chains, folders, strict=True):
            try:
                results.append(
                    run(replace(job, choice=chain, output=(output.folder / folder).url), watcher)
                )
            except CheckError as error:
                if error.result is None:
                    raise
                # The others must take tonight's files too, which may be gone tomorrow.
                results.append(error.result)
                failures.append(error)
        if (output.previous or {}).get("imputations") != folders or any(r.changed for r in results):
            head = session.head("imputations", results[0].manifest["model"], [], [])
            head["imputations"] = folders
            output.commit({}, head, session.area)
    if failures:
        raise failures[0]
    return Imputations(output.folder.url, results)
