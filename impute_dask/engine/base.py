"""The two shapes of graph that the pipeline needs: a map, and a map with a tree of combines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import uuid4

from impute_dask import threads
from impute_dask.engine.memory import refuse
from impute_dask.retrying import retried

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Told the label of the work, how many of its tasks are done, and how many there are."""

FAN_IN = 8


@dataclass(frozen=True)
class Work:
    """What all the tasks of one graph share. A cluster gets it once for each worker."""

    function: Callable[[Any], Any]
    combine: Callable[[list[Any]], Any] | None
    threads: int


def perform(work: Work, item: Any) -> Any:
    token = threads.allowed.set(work.threads)
    try:
        return retried(lambda: work.function(item))
    finally:
        threads.allowed.reset(token)


def merge(work: Work, *parts: Any) -> Any:
    assert work.combine is not None
    return work.combine(list(parts))


@dataclass(frozen=True)
class Graph:
    tasks: dict[Any, Any]
    work: str
    """The key under which the engine must add the `Work`."""
    leaves: list[Any]
    results: list[Any]

    @classmethod
    def build(cls, label: str, items: Sequence[Any], reduces: bool) -> "Graph":
        from dask.task_spec import Task, TaskRef

        name = f"{label.replace(' ', '_')}-{uuid4().hex}"
        work = TaskRef(f"work-{name}")
        leaves: list[Any] = [(name, i) for i in range(len(items))]
        tasks = {k: Task(k, perform, work, item) for k, item in zip(leaves, items, strict=True)}
        level, depth = leaves, 0
        # The tree depends on the items alone, so sums round alike on any number of workers.
        while reduces and len(level) > 1:
            children = [level[part] for part in threads.blocks(len(level), FAN_IN)]
            level, depth = [(f"combine-{name}", depth, i) for i in range(len(children))], depth + 1
            for key, below in zip(level, children, strict=True):
                tasks[key] = Task(key, merge, work, *map(TaskRef, below))
        return cls(tasks, str(work.key), leaves, level)


class Engine(ABC):
    progress: Progress
    memory_limit: int
    """The bytes that one worker may use."""
    workers: int
    dashboard: str | None = None

    def map(self, function: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
        return self._run(function, None, items, label) if items else []

    def reduce(
        self,
        function: Callable[[T], R],
        combine: Callable[[list[R]], R],
        items: Sequence[T],
        label: str,
    ) -> R:
        return self._run(function, combine, items, label)[0]

    @abstractmethod
    def _run(
        self,
        function: Callable[[Any], Any],
        combine: Callable[[list[Any]], Any] | None,
        items: Sequence[Any],
        label: str,
    ) -> list[Any]: ...

    @abstractmethod
    def need(self, shared: int, each: int) -> int:
        """A worker's memory for work of `shared` bytes in a process and `each` for a task."""

    def expect(self, files: int, size: int) -> None:
        """Told how many files the work is about, and their bytes."""
        return

    def admit(self, shared: int, each: int) -> None:
        refuse(self.need(shared, each), self.memory_limit)
