"""Runs tasks on the partitions of a Dask DataFrame, with whatever scheduler its owner has set."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask
from dask.delayed import delayed

from impute_dask.engine.base import (
    Engine,
    TaskSpec,
    branches,
    merge_serialized,
    perform_serialized,
    tree,
)
from impute_dask.engine.serialization import Shared, deserialize


class CollectionEngine(Engine):
    """An item may hold partitions as `Delayed`s; a task gets them computed."""

    workers = 1

    def runs(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        """A task that took several partitions would hold them all in memory."""
        return branches(items, len(items))

    def need(self, shared: int, each: int) -> int:
        return shared + each

    def _run(
        self, work: TaskSpec, chunks: Sequence[Sequence[Any]], label: str
    ) -> Sequence[list[Any]]:
        shared = _once(work)
        leaf, node = (
            partial(delayed(task), shared) for task in (perform_serialized, merge_serialized)
        )
        tasks = (
            [tree(chunks, leaf, lambda parts: node(*parts))] if work.combine else map(leaf, chunks)
        )
        return [deserialize(result) for result in dask.compute(*tasks)]


def map_partitions(
    frame: Any, function: Callable[[Any, Any], Any], arguments: Sequence[Any]
) -> Any:
    """The frame, lazily, with `function(partition, its argument)` in place of each partition."""
    from dask.dataframe import from_delayed

    shared, pairs = _once(function), zip(frame.to_delayed(), arguments, strict=True)
    parts = [delayed(_call)(shared, *pair) for pair in pairs]
    # Without this, columns of Python strings would come back as Arrow strings.
    with dask.config.set({"dataframe.convert-string": False}):
        divisions = frame.divisions if frame.known_divisions else None
        return from_delayed(parts, function(frame._meta, 0), divisions, verify_meta=False)


def _once(value: Any) -> Any:
    """One node of the graph, neither searched for collections nor hashed."""
    return delayed(Shared(value), name=f"impute-dask-{uuid4().hex}", traverse=False)


def _call(function: Shared[Callable[..., Any]], *arguments: Any) -> Any:
    return function.get()(*arguments)
