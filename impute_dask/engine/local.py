"""Dask's local scheduler. It opens no socket, so nobody else can hand it work.

Threads suffice where decoding, encoding and the kernels take the time, since those release the
GIL. With thousands of small files it is Python that does, and then the workers are processes.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event
from typing import Any

from impute_dask.engine.base import Engine, Graph, Progress, TaskSpec, machine_memory, perform
from impute_dask.engine.serialization import Shared, deserialize
from impute_dask.errors import ImputeError

# A rule of thumb: with this many files, of less than this mean size, processes are faster.
_MANY_FILES = 1_500
_SMALL_FILE = 256 * 2**10
_IDLE_SECONDS = 5


class LocalEngine(Engine):
    _uses_processes = False

    def __init__(self, cores: int, workers: int | None, limit: int | None, progress: Progress):
        self.workers, self.progress = workers or cores, progress
        self._may_shrink, self._limit = workers is None, limit
        self.memory_limit = limit or machine_memory() // self.workers

    def expect(self, files: int, size: int) -> None:
        is_small = files >= _MANY_FILES and size < files * _SMALL_FILE
        self._uses_processes = is_small and self.workers > 1

    def admit(self, shared: int, each: int) -> None:
        if self._limit is None and self._may_shrink:
            while self.workers > 1 and self.need(shared, each) > self.memory_limit:
                self.workers -= 1
                self.memory_limit = machine_memory() // self.workers
        super().admit(shared, each)

    def need(self, shared: int, each: int) -> int:
        return shared // (1 if self._uses_processes else self.workers) + each

    def _run(
        self, work: TaskSpec, chunks: Sequence[Sequence[Any]], label: str
    ) -> Sequence[list[Any]]:
        self.progress(label, 0, len(chunks))
        if len(chunks) == 1:
            results = [perform(work, chunks[0])]
            self.progress(label, 1, 1)
            return results

        from dask.local import get_async
        from dask.task_spec import DataNode

        serialized = self._uses_processes
        graph = Graph.build(label, chunks, reduces=work.combine is not None, serialized=serialized)
        waiting = set(graph.leaves)

        def finished(key: Any, *_: Any) -> None:
            if key in waiting:
                waiting.remove(key)
                self.progress(label, len(chunks) - len(waiting), len(chunks))

        with self._pool(work) as (pool, shared):
            outputs = get_async(
                pool.submit,
                self.workers,
                graph.tasks | {graph.work: DataNode(graph.work, shared)},
                graph.results,
                callbacks=[(None, None, None, finished, None)],
                chunksize=1,
            )
        return [deserialize(result) if serialized else result for result in outputs]

    @contextmanager
    def _pool(self, work: TaskSpec) -> Iterator[tuple[Executor, TaskSpec | Shared[TaskSpec]]]:
        """No task is left running when it ends, so none writes after a failed run."""
        if not self._uses_processes:
            ended = Event()

            def check_cancelled() -> None:
                if ended.is_set():
                    raise CancelledError

            with ThreadPoolExecutor(self.workers, "impute-dask") as threads:
                try:
                    yield threads, replace(work, check_cancelled=check_cancelled)
                finally:
                    ended.set()
            return
        # Unlike multiprocessing, loky does not run the caller's script again in each process.
        from loky import BrokenProcessPool, get_reusable_executor

        settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        processes = get_reusable_executor(self.workers, timeout=_IDLE_SECONDS, env=settings)
        try:
            yield processes, Shared(work)
        except BrokenProcessPool as error:
            raise ImputeError("A worker process was killed. Run again to resume.") from error
        except BaseException:
            processes.shutdown(kill_workers=True)
            raise
