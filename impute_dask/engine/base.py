"""What the pipeline asks of any place where tasks run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from impute_dask.engine.graph import Work, branches
from impute_dask.engine.memory import refuse

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Told the label of the work, how many of its tasks are done, and how many there are."""

TASKS_A_WORKER, FEW_TASKS = 64, 1_024
"""Past both, items share a task. A scheduler spends milliseconds on each, one after another."""


class Engine(ABC):
    progress: Progress
    memory_limit: int
    """The bytes that one worker may use."""
    workers: int
    dashboard: str | None = None

    def map(self, function: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
        return self._compute(function, None, items, label) if items else []

    def reduce(
        self,
        function: Callable[[T], R],
        combine: Callable[[list[R]], R],
        items: Sequence[T],
        label: str,
    ) -> R:
        return self._compute(function, combine, items, label)[0]

    def _compute(
        self,
        function: Callable[[Any], Any],
        combine: Callable[[list[Any]], Any] | None,
        items: Sequence[Any],
        label: str,
    ) -> list[Any]:
        runs = self.runs(items)
        work = Work(function, combine, self._threads_for(len(runs)))
        return [result for results in self._run(work, runs, label) for result in results]

    @abstractmethod
    def _run(self, work: Work, runs: Sequence[Sequence[Any]], label: str) -> Sequence[list[Any]]:
        """`perform` each run, and `merge` the results as a `tree` if the work combines."""

    def runs(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        """The items, cut into a run for each task."""
        return branches(items, max(TASKS_A_WORKER * self.workers, FEW_TASKS))

    def _threads_for(self, tasks: int) -> int:
        """How many threads each of so many tasks may run."""
        return max(self.workers // tasks, 1)

    @abstractmethod
    def need(self, shared: int, each: int) -> int:
        """A worker's memory for work of `shared` bytes in a process and `each` for a task."""

    def expect(self, files: int, size: int) -> None:
        """Told how many files the work is about, and their bytes."""
        return

    def admit(self, shared: int, each: int) -> None:
        refuse(self.need(shared, each), self.memory_limit)
