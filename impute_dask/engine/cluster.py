"""Engines on `distributed`: an existing cluster, or one in this process for its dashboard."""

import logging
import operator
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import dask
from dask.task_spec import GraphNode, Task, TaskRef
from distributed import Client, Future, KilledWorker, LocalCluster, Reschedule, Worker, get_worker
from distributed.comm import inproc
from distributed.protocol.pickle import dumps

from impute_dask.engine.base import Engine, Graph, Progress, TaskSpec
from impute_dask.engine.local import LocalEngine
from impute_dask.engine.serialization import Shared, deserialize
from impute_dask.errors import ImputeError, InputError
from impute_dask.version import __version__

_BUSY_CPU_PERCENT = 25
_CONNECT_SECONDS = 15
_POLL_SECONDS = 1

_LOOPBACK = "127.0.0.1"
# The pages that are left out show logs and stacks, or proxy requests, without authentication.
_CHARTS_ONLY = {
    "distributed.scheduler.http.routes": ["distributed.http.statics"],
    "distributed.worker.http.routes": [],
    # With no origins listed, Bokeh feeds only its own pages, which it knows as localhost.
    "distributed.scheduler.dashboard.bokeh-application.allow_websocket_origin": [],
    "distributed.dashboard.link": "{scheme}://localhost:{port}/status",
}


logger = logging.getLogger(__name__)


@contextmanager
def connect(
    address: str, limit: int | None, stall_timeout: float, progress: Progress
) -> Iterator["ClusterEngine"]:
    try:
        client = Client(address, timeout=min(_CONNECT_SECONDS, stall_timeout), set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot connect to a Dask scheduler at {address}: {error}. Check that it is running, "
            "the address (tcp://HOST:8786) and, for tls://, the certificates in Dask's settings."
        ) from error
    with client:
        engine = ClusterEngine(client, limit, stall_timeout, progress)
        engine.await_workers()
        engine.check_versions()
        yield engine


@contextmanager
def in_process(local: LocalEngine, stall_timeout: float) -> Iterator["ClusterEngine"]:
    """Scheduler and worker talk through memory, so no socket accepts work."""
    # Dask would otherwise name this process by looking up a route to a public address.
    inproc.global_manager._ip = inproc.global_manager._ip or _LOOPBACK
    with (
        _silenced(),
        dask.config.set(_CHARTS_ONLY),
        LocalCluster(
            n_workers=1,
            threads_per_worker=local.workers,
            processes=False,
            protocol="inproc://",
            dashboard_address=f"{_LOOPBACK}:0",
            worker_dashboard_address=f"{_LOOPBACK}:0",
            memory_limit=0,
            silence_logs=False,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield _InProcess(client, cluster.workers[0], local, stall_timeout)


class ClusterEngine(Engine):
    def __init__(
        self, client: Client, limit: int | None, stall_timeout: float, progress: Progress
    ) -> None:
        self.client, self.progress, self.dashboard = client, progress, client.dashboard_link
        self._limit, self._stall_timeout = limit, stall_timeout
        self._checked: set[str] = set()

    def await_workers(self) -> None:
        deadline = time.monotonic() + self._stall_timeout
        if not self._workers():
            logger.info("Waiting for the cluster to get a worker")
        while not (workers := self._workers()):
            if time.monotonic() > deadline:
                raise self._stalled()
            time.sleep(0.2)
        self.workers = sum(worker["nthreads"] for worker in workers)
        limits = [worker["memory_limit"] for worker in workers if worker["memory_limit"]]
        self.memory_limit = min([*limits, self._limit or 2**62])
        self._threads = max(worker["nthreads"] for worker in workers)

    def check_versions(self) -> None:
        """Refuse any new worker that lacks this version of the package."""

        # Nested, so that it travels by value and runs on a worker that lacks this package.
        def installed() -> str | None:
            from importlib import import_module

            try:
                return str(import_module("impute_dask.version").__version__)
            except ImportError:
                return None

        if new := list(self.client.nthreads().keys() - self._checked):
            versions = self.client.run(installed, workers=new, on_error="ignore")
            for worker, version in versions.items():
                if version != __version__:
                    raise _version_mismatch(f"Worker {worker}", version, __version__)
            self._checked.update(versions)

    def need(self, shared: int, each: int) -> int:
        return shared + each * self._threads

    def _threads_for(self, tasks: int) -> int:
        """A worker's other threads may be running someone else's tasks."""
        return 1

    def _run(
        self, work: TaskSpec, chunks: Sequence[Sequence[Any]], label: str
    ) -> Sequence[list[Any]]:
        graph = Graph.build(label, chunks, reduces=work.combine is not None, serialized=True)
        guarded = partial(_call_if_version, __version__, work.function)
        tasks = _portable(graph, replace(work, function=guarded, check_cancelled=_check_cancelled))
        keys = list(dict.fromkeys([*graph.leaves, *graph.results]))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = dict(zip(keys, self.client.get(tasks, keys, sync=False), strict=True))
        try:
            self._watch(futures, graph, label)
            results = self.client.gather([futures[key] for key in graph.results])
            return [deserialize(result) for result in results]
        except KilledWorker as error:
            raise ImputeError(
                f"The same task of '{label}' was running on each of several workers that died, "
                "most likely for lack of memory. Give the workers more, or fewer threads."
            ) from error
        except CancelledError as error:
            raise ImputeError(
                "The connection to the Dask scheduler was lost. Run again to resume."
            ) from error
        except Exception:
            with suppress(OSError):
                self.check_versions()  # a worker that has joined since may be the cause
            raise
        finally:
            for future in futures.values():
                future.release()

    def _watch(self, futures: dict[Any, Future], graph: Graph, label: str) -> None:
        """Wait for all tasks; raise the first error, or give up on a cluster that does nothing."""
        ended: SimpleQueue[Future] = SimpleQueue()
        for future in futures.values():
            future.add_done_callback(ended.put)
        results, total, last_active = set(graph.results), len(graph.leaves), time.monotonic()
        self.progress(label, 0, total)
        for done in range(1, len(futures) + 1):
            while True:
                try:
                    future = ended.get(timeout=_POLL_SECONDS)
                    break
                except Empty:
                    # Reported again, so that the callback can cancel during a long task.
                    self.progress(label, (done - 1) * total // len(futures), total)
                    last_active = time.monotonic() if self._is_busy() else last_active
                    if time.monotonic() - last_active > self._stall_timeout:
                        raise self._stalled() from None
            if future.status not in ("finished", "lost", "pending"):
                future.result()
            if future.key not in results:
                future.release()
            last_active = time.monotonic()
            self.progress(label, done * total // len(futures), total)

    def _workers(self) -> list[dict[str, Any]]:
        return list(self.client.scheduler_info(n_workers=-1).get("workers", {}).values())

    def _is_busy(self) -> bool:
        return any(
            worker["metrics"].get("task_counts", {}).get("executing")
            and worker["metrics"]["cpu"] > _BUSY_CPU_PERCENT
            and time.time() - worker["last_seen"] < 30
            for worker in self._workers()
        )

    def _stalled(self) -> ImputeError:
        states = [worker["status"] for worker in self._workers()]
        return ImputeError(
            f"The cluster has done no work for {self._stall_timeout:g} s: it has {len(states)} "
            f"workers, of which {states.count('paused')} are paused for lack of memory. Nothing "
            "was published. Fix or add workers and run again to resume, or raise --stall-timeout."
        )


def _portable(graph: Graph, work: TaskSpec) -> dict[Any, Any]:
    """Our objects travel as bytes, which the tasks unpickle.

    So the scheduler needs no impute-dask, and a worker without it fails a task, which we can
    explain, where it would otherwise drop its connection.
    """
    tasks = {
        key: Task(key, operator.call, *map(_unpickling, (task.func, *task.args)))
        for key, task in graph.tasks.items()
    }
    # Made by a task, not scattered, so that it outlives the worker that held it.
    return tasks | {graph.work: _unpickling(Shared(work), graph.work)}


def _unpickling(value: Any, key: Any = None) -> Any:
    if isinstance(value, TaskRef | GraphNode):
        return value
    return Task(key, pickle.loads, dumps(value))


def _call_if_version(wanted: str, function: Callable[[Any], Any], item: Any) -> Any:
    """A worker can join, and be given a task, before the driver hears of it."""
    if __version__ != wanted:
        raise _version_mismatch("A worker", __version__, wanted)
    return function(item)


def _check_cancelled() -> None:
    """Dask lets a cancelled task run on. Should it be wanted after all, it starts again."""
    worker = get_worker()
    if worker.state.tasks[worker.get_current_task()].state == "cancelled":
        raise Reschedule


def _version_mismatch(worker: str, installed: str | None, wanted: str) -> InputError:
    has = f"impute-dask {installed}" if installed else "no impute-dask"
    return InputError(
        f"{worker} has {has}, and this driver has {wanted}. Install impute-dask {wanted} on "
        "every worker, or start them all from the driver's image."
    )


@contextmanager
def _silenced() -> Iterator[None]:
    """Mute Dask's logs of its start-up, and of errors that the run reports itself."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


class _InProcess(ClusterEngine):
    """Keeps to the memory budget of the local engine."""

    def __init__(
        self, client: Client, worker: Worker, local: LocalEngine, stall_timeout: float
    ) -> None:
        super().__init__(client, local.memory_limit, stall_timeout, local.progress)
        self._worker, self._local = worker, local
        self.workers, self.memory_limit = local.workers, local.memory_limit

    def admit(self, shared: int, each: int) -> None:
        self._local.admit(shared, each)
        self.workers, self.memory_limit = self._local.workers, self._local.memory_limit
        self._worker.state.nthreads = self.workers

    def need(self, shared: int, each: int) -> int:
        return self._local.need(shared, each)

    def _threads_for(self, tasks: int) -> int:
        return self._local._threads_for(tasks)
