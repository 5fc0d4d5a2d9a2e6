"""A Dask cluster: someone else's, or one inside this process for the sake of its dashboard."""

import logging
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
from dask.task_spec import Task
from distributed import Client, Future, KilledWorker, LocalCluster

from impute_dask.engine.base import Engine, Graph, Progress, Work
from impute_dask.engine.local import LocalEngine
from impute_dask.errors import ImputeError, InputError
from impute_dask.version import __version__

_BUSY_CPU_PERCENT = 25
_CONNECT_SECONDS = 15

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
    """Scheduler and worker talk through memory, so only the dashboard has a socket."""
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=local.workers,
            processes=False,
            protocol="inproc://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            memory_limit=0,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        engine = ClusterEngine(client, local.memory_limit, stall_timeout, local.progress, local)
        engine.workers, engine.memory_limit = local.workers, local.memory_limit
        yield engine


class ClusterEngine(Engine):
    def __init__(
        self,
        client: Client,
        limit: int | None,
        stall_timeout: float,
        progress: Progress,
        local: LocalEngine | None = None,
    ) -> None:
        self.client, self.progress, self.dashboard = client, progress, client.dashboard_link
        self._limit, self._stall_timeout, self._local = limit, stall_timeout, local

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
        # Nested, so that it travels by value and runs on a worker that lacks this package.
        def installed() -> str:
            from importlib import import_module

            try:
                return str(import_module("impute_dask.version").__version__)
            except ImportError:
                return "none"

        found = self.client.run(installed, on_error="ignore")
        if wrong := {worker: v for worker, v in found.items() if v != __version__}:
            worker, version = next(iter(wrong.items()))
            has = "no impute-dask" if version == "none" else f"impute-dask {version}"
            raise InputError(
                f"Worker {worker} has {has}, and this driver has {__version__} ({len(wrong)} of "
                f"{len(found)} workers differ). Install impute-dask=={__version__} on the "
                "scheduler and on every worker."
            )

    def need(self, shared: int, each: int) -> int:
        return self._local.need(shared, each) if self._local else shared + each * self._threads

    def _run(
        self,
        function: Callable[[Any], Any],
        combine: Callable[[list[Any]], Any] | None,
        items: Sequence[Any],
        label: str,
    ) -> list[Any]:
        work = Work(function, combine, threads=1)
        if self._local:
            work = replace(work, threads=max(self.workers // len(items), 1))
        graph = Graph.build(label, items, reduces=combine is not None)
        # Made by a task, not scattered, so that it outlives the worker that held it.
        tasks = graph.tasks | {graph.work: Task(graph.work, pickle.loads, cloudpickle.dumps(work))}
        keys = list(dict.fromkeys([*graph.leaves, *graph.results]))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = dict(zip(keys, self.client.get(tasks, keys, sync=False), strict=True))
        try:
            self._watch(futures, graph, label)
            return self.client.gather([futures[key] for key in graph.results])
        except KilledWorker as error:
            raise ImputeError(
                f"The same task of '{label}' was running on each of several workers that died, "
                "most likely for lack of memory. Give the workers more, or fewer threads."
            ) from error
        except CancelledError as error:
            raise ImputeError(
                "The connection to the Dask scheduler was lost. Run again to resume."
            ) from error
        finally:
            for future in futures.values():
                future.release()

    def _watch(self, futures: dict[Any, Future], graph: Graph, label: str) -> None:
        """Wait for all tasks; raise the first error, or give up on a cluster that does nothing."""
        ended: SimpleQueue[Future] = SimpleQueue()
        for future in futures.values():
            future.add_done_callback(ended.put)
        results, total, alive = set(graph.results), len(graph.leaves), time.monotonic()
        self.progress(label, 0, total)
        for done in range(1, len(futures) + 1):
            while True:
                try:
                    future = ended.get(timeout=1)
                    break
                except Empty:
                    alive = time.monotonic() if self._is_busy() else alive
                    if time.monotonic() - alive > self._stall_timeout:
                        raise self._stalled() from None
            if future.status not in ("finished", "lost", "pending"):
                future.result()
            if future.key not in results:
                future.release()
            alive = time.monotonic()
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
            "was published. Mend or add workers and run again to resume, or raise --stall-timeout."
        )
