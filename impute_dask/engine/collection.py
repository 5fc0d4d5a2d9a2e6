"""Runs tasks on the partitions of a Dask DataFrame, with whatever scheduler its owner has set."""

from collections.abc import Callable, Sequence
from typing import Any
from uuid import uuid4

import dask
from dask.delayed import delayed

from impute_dask.engine.base import FAN_IN, Engine, Work, merge, perform
from impute_dask.threads import blocks


class CollectionEngine(Engine):
    """An item may hold partitions as `Delayed`s; a task gets them computed."""

    def need(self, shared: int, each: int) -> int:
        return shared + each

    def _run(
        self,
        function: Callable[[Any], Any],
        combine: Callable[[list[Any]], Any] | None,
        items: Sequence[Any],
        label: str,
    ) -> list[Any]:
        work = _once(Work(function, combine, threads=1))
        level = [delayed(perform)(work, item) for item in items]
        while combine and len(level) > 1:
            level = [delayed(merge)(work, *level[part]) for part in blocks(len(level), FAN_IN)]
        return list(dask.compute(*level))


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
    return delayed([value], name=f"impute-dask-{uuid4().hex}", traverse=False)[0]


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
