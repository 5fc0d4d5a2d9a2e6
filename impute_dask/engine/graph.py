"""The two shapes of graph that the pipeline needs: a map, and a map with a tree of combines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

from impute_dask import threads
from impute_dask.engine.sealing import Sealed, Shared, seal, unseal
from impute_dask.retrying import retried

T = TypeVar("T")
R = TypeVar("R")

FAN_IN = 8
_LAST_KEY = 999_999


@dataclass(frozen=True)
class Work:
    """What all the tasks of one graph share. A cluster gets it once for each worker."""

    function: Callable[[Any], Any]
    combine: Callable[[list[Any]], Any] | None
    threads: int
    give_up: Callable[[], None] | None = None
    """Called before each item. It raises if nobody waits for the task any more."""


def tree(items: Sequence[T], leaf: Callable[[T], R], join: Callable[[list[R]], R]) -> R:
    """The shape depends on the number of items alone, so sums round alike on any workers."""
    if len(items) == 1:
        return leaf(items[0])
    return join([tree(branch, leaf, join) for branch in branches(items, FAN_IN)])


def branches(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """At most so many runs of the items, each of which is a whole subtree of their `tree`."""
    size = 1
    while size * most < len(items):
        size *= FAN_IN
    return [items[part] for part in threads.blocks(len(items), size)]


def perform(work: Work, items: Sequence[Any]) -> list[Any]:
    """One task: a result for each item, or the one result of combining them."""

    def result(item: Any) -> Any:
        if work.give_up:
            work.give_up()
        return retried(partial(work.function, item))

    token = threads.allowed.set(work.threads)
    try:
        return [tree(items, result, work.combine)] if work.combine else list(map(result, items))
    finally:
        threads.allowed.reset(token)


def merge(work: Work, *parts: list[Any]) -> list[Any]:
    assert work.combine is not None
    return [work.combine([result for (result,) in parts])]


def perform_sealed(work: Shared[Work], items: Sequence[Any]) -> Sealed:
    return seal(perform(work.get(), items))


def merge_sealed(work: Shared[Work], *parts: Sealed) -> Sealed:
    return seal(merge(work.get(), *map(unseal, parts)))


@dataclass(frozen=True)
class Graph:
    tasks: dict[Any, Any]
    work: str
    """The key under which the engine must add the `Work`."""
    leaves: list[Any]
    results: list[Any]

    @classmethod
    def build(
        cls, label: str, runs: Sequence[Sequence[Any]], reduces: bool, sealed: bool
    ) -> "Graph":
        """In a `sealed` graph, which may span processes, work is `Shared` and results `Sealed`."""
        from dask.task_spec import Task, TaskRef

        leaf, node = (perform_sealed, merge_sealed) if sealed else (perform, merge)
        name = f"{label.replace(' ', '_')}-{uuid4().hex}"
        work = TaskRef(f"work-{name}")
        # Of equal tasks, Dask starts the one whose key is last in alphabetical order.
        leaves: list[Any] = [(name, _LAST_KEY - i) for i in range(len(runs))]
        tasks = {k: Task(k, leaf, work, run) for k, run in zip(leaves, runs, strict=True)}

        def join(below: list[Any]) -> Any:
            key = f"combine-{name}", len(tasks)
            tasks[key] = Task(key, node, work, *map(TaskRef, below))
            return key

        results = [tree(leaves, lambda key: key, join)] if reduces else leaves
        return cls(tasks, str(work.key), leaves, results)
