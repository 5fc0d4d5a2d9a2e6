"""The `Engine` interface, its task graphs (a map, or a tree reduction) and its memory budget."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import psutil

from impute_dask import threads
from impute_dask.engine.serialization import Serialized, Shared, deserialize, serialize
from impute_dask.errors import InputError
from impute_dask.retry import retried

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called with the label of the work, the number of finished tasks, and the total."""

TASKS_PER_WORKER, FEW_TASKS = 64, 1_024
"""Above both limits, items share a task, as a scheduler spends milliseconds on each in turn."""
FAN_IN = 8
_LAST_KEY = 999_999
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def parse_size(size: str | int) -> int:
    """Bytes, from text such as 2GB or 1.5 GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if match is None or float(match[1]) < (1e-3 if match[2] else 1e6):  # a forgotten unit
        raise InputError(f"--memory-limit {size}: write a size such as 2GB or 512MiB.")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


@cache
def machine_memory() -> int:
    """The bytes of memory that this machine has, or that its container allows."""
    allowed = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    total = psutil.virtual_memory().total
    return min(total, int(allowed)) if allowed.isdigit() else total


@dataclass(frozen=True)
class TaskSpec:
    """What all the tasks of one graph share. A cluster gets it once for each worker."""

    function: Callable[[Any], Any]
    combine: Callable[[list[Any]], Any] | None
    threads: int
    check_cancelled: Callable[[], None] | None = None
    """Called before each item. It raises if the task has been cancelled."""


def tree(items: Sequence[T], leaf: Callable[[T], R], join: Callable[[list[R]], R]) -> R:
    """A tree reduction. Its shape depends only on `len(items)`, so sums always round alike."""
    if len(items) == 1:
        return leaf(items[0])
    return join([tree(branch, leaf, join) for branch in branches(items, FAN_IN)])


def branches(items: Sequence[T], limit: int) -> list[Sequence[T]]:
    """At most `limit` consecutive chunks of the items, each a whole subtree of their `tree`."""
    size = 1
    while size * limit < len(items):
        size *= FAN_IN
    return [items[part] for part in threads.blocks(len(items), size)]


def perform(work: TaskSpec, items: Sequence[Any]) -> list[Any]:
    """One task: a result for each item, or the one result of combining them."""

    def result(item: Any) -> Any:
        if work.check_cancelled:
            work.check_cancelled()
        return retried(partial(work.function, item))

    token = threads.allowed.set(work.threads)
    try:
        return [tree(items, result, work.combine)] if work.combine else list(map(result, items))
    finally:
        threads.allowed.reset(token)


def merge(work: TaskSpec, *parts: list[Any]) -> list[Any]:
    assert work.combine is not None
    return [work.combine([result for (result,) in parts])]


def perform_serialized(work: Shared[TaskSpec], items: Sequence[Any]) -> Serialized:
    return serialize(perform(work.get(), items))


def merge_serialized(work: Shared[TaskSpec], *parts: Serialized) -> Serialized:
    return serialize(merge(work.get(), *map(deserialize, parts)))


@dataclass(frozen=True)
class Graph:
    tasks: dict[Any, Any]
    work: str
    """The key under which the engine must add the `TaskSpec`."""
    leaves: list[Any]
    results: list[Any]

    @classmethod
    def build(
        cls, label: str, chunks: Sequence[Sequence[Any]], reduces: bool, serialized: bool
    ) -> "Graph":
        """A `serialized` graph may span processes: work is `Shared`, and results `Serialized`."""
        from dask.task_spec import Task, TaskRef

        leaf, node = (perform_serialized, merge_serialized) if serialized else (perform, merge)
        name = f"{label.replace(' ', '_')}-{uuid4().hex}"
        work = TaskRef(f"work-{name}")
        # Of equal tasks, Dask starts the one whose key is last in alphabetical order.
        leaves: list[Any] = [(name, _LAST_KEY - i) for i in range(len(chunks))]
        tasks = {k: Task(k, leaf, work, chunk) for k, chunk in zip(leaves, chunks, strict=True)}

        def join(below: list[Any]) -> Any:
            key = f"combine-{name}", len(tasks)
            tasks[key] = Task(key, node, work, *map(TaskRef, below))
            return key

        results = [tree(leaves, lambda key: key, join)] if reduces else leaves
        return cls(tasks, str(work.key), leaves, results)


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
        chunks = self.runs(items)
        work = TaskSpec(function, combine, self._threads_for(len(chunks)))
        return [result for results in self._run(work, chunks, label) for result in results]

    @abstractmethod
    def _run(
        self, work: TaskSpec, chunks: Sequence[Sequence[Any]], label: str
    ) -> Sequence[list[Any]]:
        """`perform` each chunk, and `merge` the results as a `tree` if the work combines."""

    def runs(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        """The items, cut into a chunk for each task."""
        return branches(items, max(TASKS_PER_WORKER * self.workers, FEW_TASKS))

    def _threads_for(self, tasks: int) -> int:
        """How many threads each of so many tasks may run."""
        return max(self.workers // tasks, 1)

    @abstractmethod
    def need(self, shared: int, each: int) -> int:
        """A worker's memory for work of `shared` bytes in a process and `each` for a task."""

    def expect(self, files: int, size: int) -> None:
        """A hint of how many files the work will read, and their total bytes."""
        return

    def admit(self, shared: int, each: int) -> None:
        """Refuse work that exceeds a worker's memory limit."""
        if (need := self.need(shared, each)) > self.memory_limit:
            raise InputError(
                f"This run needs about {format_size(need)} of memory for each worker, and the "
                f"budget is {format_size(self.memory_limit)}. Raise --memory-limit, use fewer "
                "workers or threads, or choose a lighter method; --dry-run shows the plan."
            )
