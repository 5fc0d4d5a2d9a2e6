"""One flow run from start to end: its attempts, and the state that it ends in."""

import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed, Failed, State

from impute_dask.errors import CheckError, ImputeError, InputError
from impute_dask.incremental.remedies import Wording
from impute_dask.io.location import locate
from impute_dask.io.manifest import Finding
from impute_dask.orchestration import artifacts, events, outbox
from impute_dask.orchestration.watching import FlowWatcher, RunCancelled, watching
from impute_dask.orchestration.wording import FormWording
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.progress import ProgressCallback
from impute_dask.report import summary
from impute_dask.retry import is_transient

AnyResult = Result | Imputations | FitResult
Attempt = Callable[[ProgressCallback], AnyResult]

outcomes: ContextVar[list[AnyResult | CheckError]] = ContextVar("outcomes")
"""A caller that sets a list finds the run's outcome in it, also if Prefect cannot record it."""

logger = logging.getLogger(__name__)


def conduct(attempt: Attempt, output: str, retries: int, delay: float) -> State[AnyResult]:
    """What users can fix ends in a state that says so. Only a bug leaves a traceback."""
    context = FlowRunContext.get()
    assert context
    assert context.flow
    assert context.flow_run
    wording = FormWording(context.flow.parameters.properties)
    related = events.related_resources()  # now, since the server may be gone at the end
    with watching(output, wording) as callback:
        with suppress(ImputeError, OSError):  # of an output that is unusable, the attempt tells
            outbox.deliver_saved(locate(output))
        outcome: AnyResult | CheckError
        try:
            outcome = _persist(attempt, callback, retries, delay)
        except CheckError as error:
            outcome = error
        except RunCancelled:
            callback.show("Cancelled")
            return Cancelled(message="Cancelled. Running it again goes on from here.")
        except Exception as error:
            callback.show("Failed")
            if not _is_explained(error):
                raise
            return _failed(error, wording)
        outcomes.get([]).append(outcome)
        state: State[AnyResult]
        if isinstance(outcome, CheckError):
            callback.show("Failed")
            state = _failed(outcome, wording, outcome.result)
        else:
            callback.show("Finished", 1)
            state = Completed(message=_brief(outcome), data=outcome)

        result, findings = _shown(outcome)
        own = events.of_run(locate(output), related, result, findings, wording)
        ending = outbox.Ending(
            flow_run=context.flow_run.id, state=state.type, message=state.message, events=own
        )
        if outbox.deliver(locate(output), ending):
            callback.attach(artifacts.of_run(result, findings, wording))
        return state


def _failed(error: Exception, wording: Wording, published: Result | None = None) -> State[Any]:
    """The state's error keeps the words of the command line, which prints it."""
    said = f"{_brief(published)}\n{error}" if published else str(error)
    logger.error("%s", said)
    return Failed(message=" ".join(wording.text(said).split()), data=error)


def _brief(outcome: AnyResult) -> str:
    if isinstance(outcome, FitResult):
        return "Saved the model."
    if isinstance(outcome, Imputations):
        return f"{len(outcome)} imputations. In the first: {_brief(outcome[0])}"
    return summary.brief(outcome.manifest, outcome.this_run)


def _shown(
    outcome: AnyResult | CheckError,
) -> tuple[Result | FitResult | None, list[Finding] | None]:
    """The result that artifacts and events describe, and the findings if checks were made."""
    if isinstance(outcome, CheckError):
        return outcome.result, outcome.checks
    shown = outcome[0] if isinstance(outcome, Imputations) else outcome
    return shown, shown.manifest["checks"] if isinstance(shown, Result) and shown.changed else None


def may_pass(error: Exception) -> bool:
    """Whether the same run could succeed later, with nothing mended by hand."""
    if isinstance(error, InputError | CheckError):
        # A scheduler that does not answer is reported as a wrong address, but may come back.
        return error.__cause__ is not None and is_transient(error.__cause__)
    # Our other errors tell of a stalled or lost cluster, or of an input still being written.
    return isinstance(error, ImputeError) or is_transient(error)


def _is_explained(error: BaseException) -> bool:
    return isinstance(error, ImputeError | OSError) or is_transient(error)


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect follows a failed state with a traceback, or with an empty one."""
    error = record.exc_info[1] if record.exc_info else None
    is_echo = str(record.msg).startswith(("Engine execution exited", "Task run failed with state"))
    return not (is_echo and (error is None or _is_explained(error)))


logging.getLogger("prefect.flow_runs").addFilter(_is_news)
logging.getLogger("prefect.task_runs").addFilter(_is_news)


def _persist(attempt: Attempt, callback: FlowWatcher, retries: int, delay: float) -> AnyResult:
    """Prefect's own retries cannot tell a terminal error from a passing one."""
    for retry in range(1, retries + 1):
        try:
            return attempt(callback)
        except Exception as error:
            if not may_pass(error):
                raise
            logger.warning("Retry %d of %d in %g s, after: %s", retry, retries, delay, error)
            callback.show(f"Waiting for retry {retry} of {retries}")
            callback.wait(delay)
    return attempt(callback)
