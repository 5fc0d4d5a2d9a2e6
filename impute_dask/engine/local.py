"""Dask's threaded scheduler. It opens no socket, so nobody else can hand it work.

Threads suffice because decoding, encoding and the kernels all release the GIL.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from impute_dask.engine.base import Engine, Graph, Progress, Work, perform
from impute_dask.engine.memory import machine_memory


class LocalEngine(Engine):
    def __init__(self, cores: int, workers: int | None, limit: int | None, progress: Progress):
        self.workers, self.progress = workers or cores, progress
        self._may_shrink, self._limit = workers is None, limit
        self.memory_limit = limit or machine_memory() // self.workers

    def admit(self, shared: int, each: int) -> None:
        if self._limit is None and self._may_shrink:
            self.workers = max(min(self.workers, (machine_memory() - shared) // each), 1)
            self.memory_limit = machine_memory() // self.workers
        super().admit(shared, each)

    def need(self, shared: int, each: int) -> int:
        return shared // self.workers + each

    def _run(
        self,
        function: Callable[[Any], Any],
        combine: Callable[[list[Any]], Any] | None,
        items: Sequence[Any],
        label: str,
    ) -> list[Any]:
        work = Work(function, combine, max(self.workers // len(items), 1))
        self.progress(label, 0, len(items))
        if len(items) == 1:
            results = [perform(work, items[0])]
            self.progress(label, 1, 1)
            return results

        from dask.local import get_async
        from dask.task_spec import DataNode

        graph = Graph.build(label, items, reduces=combine is not None)
        waiting = set(graph.leaves)

        def finished(key: Any, *_: Any) -> None:
            if key in waiting:
                waiting.remove(key)
                self.progress(label, len(items) - len(waiting), len(items))

        # Leaving the pool waits for running tasks, so none writes after a failed run has ended.
        with ThreadPoolExecutor(self.workers, "impute-dask") as pool:
            return list(
                get_async(
                    pool.submit,
                    self.workers,
                    graph.tasks | {graph.work: DataNode(graph.work, work)},
                    graph.results,
                    callbacks=[(None, None, None, finished, None)],
                    chunksize=1,
                )
            )
