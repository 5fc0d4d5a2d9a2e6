"""One flow run from start to end: its attempts, and the state that it ends in."""

import logging
from collections.abc import Callable

from prefect.states import Cancelled, Completed, Failed, State

from impute_dask.errors import CheckError, ImputeError, InputError
from impute_dask.orchestration import artifacts, events
from impute_dask.orchestration.watching import FlowWatcher, RunCancelled, watching
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.pipeline.watcher import Watcher
from impute_dask.retrying import is_passing
from impute_dask.storage.location import locate

AnyResult = Result | Imputations | FitResult
Attempt = Callable[[Watcher], AnyResult]

logger = logging.getLogger(__name__)


def conduct(attempt: Attempt, output: str, retries: int, delay: float) -> State[AnyResult]:
    """What users can mend ends in a state that says so. Only a bug leaves a traceback."""
    with watching(output) as watcher:
        try:
            outcome = _persist(attempt, watcher, retries, delay)
        except RunCancelled:
            watcher.show("Cancelled")
            return Cancelled(message="Cancelled. Running it again goes on from here.")
        except Exception as error:
            watcher.show("Failed")
            if isinstance(error, CheckError):
                _report(output, error.result, error)
            if not _is_explained(error):
                raise
            logger.error("%s", error)
            return Failed(message=" ".join(str(error).split()), data=error)
        _report(output, outcome, None)
        watcher.show("Finished", 1)
        return Completed(message=artifacts.headline(outcome), data=outcome)


def may_pass(error: Exception) -> bool:
    """Whether the same run could succeed later, with nothing mended by hand."""
    if isinstance(error, InputError | CheckError):
        # A scheduler that does not answer is reported as a wrong address, but may come back.
        return error.__cause__ is not None and is_passing(error.__cause__)
    # Our other errors tell of a stalled or lost cluster, or of an input still being written.
    return isinstance(error, ImputeError) or is_passing(error)


def _is_explained(error: BaseException) -> bool:
    return isinstance(error, ImputeError | OSError) or is_passing(error)


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect follows a failed state with a traceback, or with an empty one."""
    error = record.exc_info[1] if record.exc_info else None
    is_echo = str(record.msg).startswith(("Engine execution exited", "Task run failed with state"))
    return not (is_echo and (error is None or _is_explained(error)))


logging.getLogger("prefect.flow_runs").addFilter(_is_news)
logging.getLogger("prefect.task_runs").addFilter(_is_news)


def _persist(attempt: Attempt, watcher: FlowWatcher, retries: int, delay: float) -> AnyResult:
    """Prefect's own retries cannot tell a terminal error from a passing one."""
    for retry in range(1, retries + 1):
        try:
            return attempt(watcher)
        except Exception as error:
            if not may_pass(error):
                raise
            logger.warning("Retry %d of %d in %g s, after: %s", retry, retries, delay, error)
            watcher.show(f"Waiting for retry {retry} of {retries}")
            watcher.wait(delay)
    return attempt(watcher)


def _report(output: str, outcome: AnyResult | None, failure: CheckError | None) -> None:
    shown = outcome[0] if isinstance(outcome, Imputations) else outcome
    findings = None
    if failure:
        findings = failure.checks
    elif isinstance(shown, Result) and shown.changed:
        findings = shown.manifest["checks"]
    artifacts.create(output, shown, findings)
    events.emit(locate(output), shown, findings)
