"""Chooses and opens the engine: local threads, a cluster, or a local run with a dashboard."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
from threadpoolctl import threadpool_limits

from impute_dask import threads
from impute_dask.engine.base import Engine, Progress, parse_size
from impute_dask.engine.local import LocalEngine
from impute_dask.options import STALL_TIMEOUT, check_options


@dataclass(frozen=True)
class EngineOptions:
    workers: int | None = None
    memory_limit: str | int | None = None
    scheduler: str | None = None
    stall_timeout: float = STALL_TIMEOUT
    dashboard: bool = False
    """Give a local run a Dask dashboard, on loopback."""

    def __post_init__(self) -> None:
        check_options(vars(self))
        if self.memory_limit is not None:
            parse_size(self.memory_limit)


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


@contextmanager
def open_engine(options: EngineOptions, progress: Progress) -> Iterator[Engine]:
    limit = None if options.memory_limit is None else parse_size(options.memory_limit)
    local = LocalEngine(_cores(), options.workers, limit, progress)
    token = threads.allowed.set(local.workers)
    try:
        # Tasks are the parallelism: BLAS threads on top of them would only compete.
        with threadpool_limits(1, user_api="blas"):
            if not (options.scheduler or options.dashboard):
                yield local
                return
            from impute_dask.engine import cluster

            if options.scheduler:
                opened = cluster.connect(options.scheduler, limit, options.stall_timeout, progress)
            else:
                opened = cluster.in_process(local, options.stall_timeout)
            with opened as engine:
                yield engine
    finally:
        threads.allowed.reset(token)
