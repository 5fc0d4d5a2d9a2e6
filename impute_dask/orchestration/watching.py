"""Shows a run in Prefect as it goes: a task for each stage, its logs and its progress."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from prefect.context import get_settings_context
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import Cancelled, Failed, State

from impute_dask.incremental.remedies import Wording
from impute_dask.io.manifest import Finding
from impute_dask.orchestration.artifacts import Artifact
from impute_dask.orchestration.naming import artifact_key, key_prefix
from impute_dask.pipeline.check.checks import format_finding
from impute_dask.progress import ProgressCallback

T = TypeVar("T")

_UPDATE_SECONDS = 1
_LOG_SECONDS = 30
_FINDINGS_LOGGED = 50

logger = logging.getLogger(__name__)


class RunCancelled(BaseException):
    """Like an interrupt, it passes every handler of errors on its way out."""


class _Relay(logging.Handler):
    """Holds the logger of the current task, because Dask's threads have no run context."""

    def __init__(self, wording: Wording) -> None:
        super().__init__()
        self.target, self._wording = get_run_logger(), wording

    def emit(self, record: logging.LogRecord) -> None:
        self.target.log(record.levelno, "%s", self._wording.text(record.getMessage()))


class FlowWatcher(ProgressCallback):
    def __init__(self, output: str, relay: _Relay) -> None:
        self._prefix, self._relay, self._run = key_prefix(output), relay, flow_run.id
        self._bar: Any = create_progress_artifact(0, self._key("progress"), "Starting")
        self._updated = self._logged = time.monotonic()
        self._share = 0.0
        self._failed_checks = 0
        self._before: list[Any] = []
        with temporary_settings({"client.max_retries": 0}):  # once, as it takes 25 ms
            self._impatient = get_settings_context()

    @contextmanager
    def _if_server_answers(self) -> Iterator[None]:
        """A server that restarts must neither end hours of work nor hold them up."""
        with suppress(httpx.HTTPError), self._impatient.model_copy():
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
            # Naming the stage before draws the line between the two in the run's graph.
            self._before = [allow_failure(stage(return_state=True, wait_for=self._before))]
        finally:
            self._relay.target = outer
        if errors:
            raise errors[0]
        return results[0]

    def progress(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self._updated < _UPDATE_SECONDS:
            return
        self.stop_if_cancelled()
        said = f"{label}: {done:,} of {total:,} tasks"
        self.show(said, done / total)
        if self._updated - self._logged > _LOG_SECONDS:
            logger.info("%s", said)
            self._logged = self._updated

    def checked(self, findings: Sequence[Finding]) -> None:
        self._failed_checks = sum(found["status"] == "failed" for found in findings)
        for found in findings[:_FINDINGS_LOGGED]:
            if found["status"] != "failed":  # the run's own error lists those
                logger.warning("%s", format_finding(found))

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

    def show(self, doing: str, share: float | None = None) -> None:
        self._share = self._share if share is None else share
        doing = re.sub(r"[^\w ,:]", " ", doing)  # the UI reads it as Markdown
        with self._if_server_answers():
            update_progress_artifact(self._bar, round(100 * self._share), doing)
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


@contextmanager
def watching(output: str, wording: Wording) -> Iterator[FlowWatcher]:
    ours, relay = logging.getLogger("impute_dask"), _Relay(wording)
    level, propagates = ours.level, ours.propagate
    ours.setLevel(logging.INFO)
    ours.propagate = False  # Prefect prints what it is handed
    ours.addHandler(relay)
    try:
        yield FlowWatcher(output, relay)
    finally:
        ours.removeHandler(relay)
        ours.setLevel(level)
        ours.propagate = propagates
