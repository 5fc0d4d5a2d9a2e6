"""A cluster inside this process, which gives a local run Dask's dashboard."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster, Worker
from distributed.comm import inproc

from impute_dask.engine.cluster import ClusterEngine
from impute_dask.engine.local import LocalEngine

_LOOPBACK = "127.0.0.1"
# The pages that are left out show logs and stacks, or proxy requests, and none asks who is there.
_CHARTS_ONLY = {
    "distributed.scheduler.http.routes": ["distributed.http.statics"],
    "distributed.worker.http.routes": [],
    # With no origins listed, Bokeh feeds only its own pages, which it knows as localhost.
    "distributed.scheduler.dashboard.bokeh-application.allow_websocket_origin": [],
    "distributed.dashboard.link": "{scheme}://localhost:{port}/status",
}


@contextmanager
def in_process(local: LocalEngine, stall_timeout: float) -> Iterator[ClusterEngine]:
    """Scheduler and worker talk through memory, so no socket takes work."""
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


@contextmanager
def _silenced() -> Iterator[None]:
    """Dask's logs tell of its own start, and of errors that the run reports itself."""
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
