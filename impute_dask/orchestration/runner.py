"""The flow runner: a run's attempts, its tasks, logs and progress in Prefect, and its end state."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import httpx
from prefect import allow_failure, get_client, get_run_logger, task
from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, get_settings_context
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import Cancelled, Completed, Failed, State

from impute_dask.errors import CheckError, ImputeError, InputError
from impute_dask.incremental.remedies import AdviceFormatter
from impute_dask.io.location import locate
from impute_dask.io.manifest import CheckResult
from impute_dask.orchestration import artifacts, events
from impute_dask.orchestration.artifacts import Artifact, artifact_key, key_prefix
from impute_dask.orchestration.wording import FormWording
from impute_dask.pipeline.check.checks import format_finding
from impute_dask.pipeline.result import FitResult, Imputations, Result
from impute_dask.progress import ProgressCallback
from impute_dask.report import summary
from impute_dask.retry import is_transient

T = TypeVar("T")

_UPDATE_SECONDS = 1
_LOG_SECONDS = 30
_FINDINGS_LOGGED = 50

AnyResult = Result | Imputations | FitResult
Attempt = Callable[[ProgressCallback], AnyResult]

outcomes: ContextVar[list[AnyResult | CheckError]] = ContextVar("outcomes")
"""A caller that sets a list finds the run's outcome in it, also if Prefect cannot record it."""

logger = logging.getLogger(__name__)


class RunCancelled(BaseException):
    """A `BaseException`, like an interrupt, so that no `except Exception` stops it."""


class _LogRelay(logging.Handler):
    """Forwards logs to the current task's logger, because Dask's threads have no run context."""

    def __init__(self, wording: AdviceFormatter) -> None:
        super().__init__()
        self.target, self._wording = get_run_logger(), wording

    def emit(self, record: logging.LogRecord) -> None:
        self.target.log(record.levelno, "%s", self._wording.text(record.getMessage()))


class FlowProgress(ProgressCallback):
    def __init__(self, output: str, relay: _LogRelay) -> None:
        self._prefix, self._relay, self._run = key_prefix(output), relay, flow_run.id
        self._bar: Any = create_progress_artifact(0, self._key("progress"), "Starting")
        self._updated = self._logged = time.monotonic()
        self._share = 0.0
        self._failed_checks = 0
        self._previous: list[Any] = []
        with temporary_settings({"client.max_retries": 0}):  # once, as it takes 25 ms
            self._no_retries = get_settings_context()

    @contextmanager
    def _if_server_answers(self) -> Iterator[None]:
        """A server that restarts must neither end hours of work nor hold them up."""
        with suppress(httpx.HTTPError), self._no_retries.model_copy():
            yield

    def stage(self, name: str, work: Callable[[], T]) -> T:
        # Results and errors stay in this process. Prefect would search a result, which may be a
        # whole model, and log a traceback for an error, which may be a misspelt column.
        results: list[T] = []
        errors: list[BaseException] = []

        @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        def stage() -> State[None] | None:
            self._relay.target, self._failed_checks = get_run_logger(), 0
            try:
                results.append(work())
            except RunCancelled as cancelled:
                errors.append(cancelled)
                return Cancelled()
            except Exception as error:
                errors.append(error)
                return Failed(message=type(error).__name__)
            if self._failed_checks:
                return Failed(message=f"Failed checks: {self._failed_checks:,}")
            return None

        self.stop_if_cancelled()
        self.show(name, 0)
        outer = self._relay.target
        try:
            # Naming the previous stage draws the line between the two in the run's graph.
            self._previous = [allow_failure(stage(return_state=True, wait_for=self._previous))]
        finally:
            self._relay.target = outer
        if errors:
            raise errors[0]
        return results[0]

    def progress(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self._updated < _UPDATE_SECONDS:
            return
        self.stop_if_cancelled()
        message = f"{label}: {done:,} of {total:,} tasks"
        self.show(message, done / total)
        if self._updated - self._logged > _LOG_SECONDS:
            logger.info("%s", message)
            self._logged = self._updated

    def checked(self, findings: Sequence[CheckResult]) -> None:
        self._failed_checks = sum(finding["status"] == "failed" for finding in findings)
        for finding in findings[:_FINDINGS_LOGGED]:
            if finding["status"] != "failed":  # the run's own error lists those
                logger.warning("%s", format_finding(finding))

    def dashboard(self, url: str) -> None:
        logger.info("Dask dashboard: %s", url)
        key = self._key("dask-dashboard")
        with self._if_server_answers():
            create_link_artifact(url, "Dask dashboard", key, "Live while the run is working")

    def attach(self, artifacts: Sequence[Artifact]) -> None:
        """The output has everything that they show, so one that is refused fails no run."""
        for kind, content, description in artifacts:
            try:
                if isinstance(content, str):
                    create_markdown_artifact(content, self._key(kind), description)
                else:
                    create_table_artifact(content, self._key(kind), description)
            except httpx.HTTPError as error:
                logger.warning("Prefect did not take the %s artifact: %r", kind, error)
                if isinstance(error, httpx.TransportError):
                    return  # each of the others would wait for the server as long

    def _key(self, kind: str) -> str:
        return artifact_key(self._prefix, kind)

    def show(self, activity: str, share: float | None = None) -> None:
        self._share = self._share if share is None else share
        activity = re.sub(r"[^\w ,:]", " ", activity)  # the UI reads it as Markdown
        with self._if_server_answers():
            update_progress_artifact(self._bar, round(100 * self._share), activity)
        self._updated = time.monotonic()

    def stop_if_cancelled(self) -> None:
        """Only a run that a runner or worker started gets a signal, and that can come late."""
        with self._if_server_answers(), get_client(sync_client=True) as client:
            state = client.read_flow_run(self._run).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                raise RunCancelled

    def wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _UPDATE_SECONDS))
            self.stop_if_cancelled()


def run_flow(attempt: Attempt, output: str, retries: int, delay: float) -> State[AnyResult]:
    """Errors that users can fix end in a failed state. Only a bug leaves a traceback."""
    context = FlowRunContext.get()
    assert context
    assert context.flow
    assert context.flow_run
    wording = FormWording(context.flow.parameters.properties)
    related = events.related_resources()  # now, since the server may be gone at the end
    with _flow_progress(output, wording) as callback:
        with suppress(ImputeError, OSError):  # the attempt reports an unusable output
            events.deliver_saved(locate(output))
        outcome: AnyResult | CheckError
        try:
            outcome = _with_retries(attempt, callback, retries, delay)
        except CheckError as error:
            outcome = error
        except RunCancelled:
            callback.show("Cancelled")
            return Cancelled(message="Cancelled. Running it again goes on from here.")
        except Exception as error:
            callback.show("Failed")
            if not _is_expected(error):
                raise
            return _failed(error, wording)
        outcomes.get([]).append(outcome)
        state: State[AnyResult]
        if isinstance(outcome, CheckError):
            callback.show("Failed")
            state = _failed(outcome, wording, outcome.result)
        else:
            callback.show("Finished", 1)
            state = Completed(message=_state_message(outcome), data=outcome)

        result, findings = _result_and_findings(outcome)
        run_events = events.of_run(locate(output), related, result, findings, wording)
        run_end = events.RunEnd(
            flow_run=context.flow_run.id, state=state.type, message=state.message, events=run_events
        )
        if events.deliver(locate(output), run_end):
            callback.attach(artifacts.of_run(result, findings, wording))
        return state


def is_retryable(error: Exception) -> bool:
    """Whether the same run could succeed later, with nothing fixed by hand."""
    if isinstance(error, InputError | CheckError):
        # A scheduler that does not answer is reported as a wrong address, but may come back.
        return error.__cause__ is not None and is_transient(error.__cause__)
    # Our other errors mean a stalled or lost cluster, or an input still being written.
    return isinstance(error, ImputeError) or is_transient(error)


def _failed(
    error: Exception, wording: AdviceFormatter, published: Result | None = None
) -> State[Any]:
    """The message is worded for the UI. The error itself is kept for the command line to print."""
    message = f"{_state_message(published)}\n{error}" if published else str(error)
    logger.error("%s", message)
    return Failed(message=" ".join(wording.text(message).split()), data=error)


def _state_message(outcome: AnyResult) -> str:
    if isinstance(outcome, FitResult):
        return "Saved the model."
    if isinstance(outcome, Imputations):
        return f"{len(outcome)} imputations. In the first: {_state_message(outcome[0])}"
    return summary.brief(outcome.manifest, outcome.this_run)


def _result_and_findings(
    outcome: AnyResult | CheckError,
) -> tuple[Result | FitResult | None, list[CheckResult] | None]:
    """The result that artifacts and events describe, and the findings if checks were made."""
    if isinstance(outcome, CheckError):
        return outcome.result, outcome.checks
    shown = outcome[0] if isinstance(outcome, Imputations) else outcome
    return shown, shown.manifest["checks"] if isinstance(shown, Result) and shown.changed else None


def _is_expected(error: BaseException) -> bool:
    return isinstance(error, ImputeError | OSError) or is_transient(error)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the traceback, even an empty one, that Prefect logs after an expected failure."""
    error = record.exc_info[1] if record.exc_info else None
    is_echo = str(record.msg).startswith(("Engine execution exited", "Task run failed with state"))
    return not (is_echo and (error is None or _is_expected(error)))


def _with_retries(
    attempt: Attempt, callback: FlowProgress, retries: int, delay: float
) -> AnyResult:
    """Prefect's own retries cannot tell a terminal error from a transient one."""
    for retry in range(1, retries + 1):
        try:
            return attempt(callback)
        except Exception as error:
            if not is_retryable(error):
                raise
            logger.warning("Retry %d of %d in %g s, after: %s", retry, retries, delay, error)
            callback.show(f"Waiting for retry {retry} of {retries}")
            callback.wait(delay)
    return attempt(callback)


@contextmanager
def _flow_progress(output: str, wording: AdviceFormatter) -> Iterator[FlowProgress]:
    package_logger, relay = logging.getLogger("impute_dask"), _LogRelay(wording)
    level, propagates = package_logger.level, package_logger.propagate
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False  # Prefect prints what it is handed
    package_logger.addHandler(relay)
    try:
        yield FlowProgress(output, relay)
    finally:
        package_logger.removeHandler(relay)
        package_logger.setLevel(level)
        package_logger.propagate = propagates


logging.getLogger("prefect.flow_runs").addFilter(_is_worth_logging)
logging.getLogger("prefect.task_runs").addFilter(_is_worth_logging)
