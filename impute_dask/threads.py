"""Lets a task use the cores that no other task needs, as when a dataset is one small file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Mapper = Callable[[Callable[[Any], Any], Sequence[Any], str], list[Any]]
"""An engine's `map`, for the layers below it: runs a function on each item, under a label."""

allowed: ContextVar[int] = ContextVar("threads", default=1)
"""How many threads the current task may run. The engine sets it."""

_CHUNKS_PER_THREAD = 8


def thread_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, on as many threads as the current task is allowed."""
    work = list(items)
    if allowed.get() == 1 or len(work) < 2:
        return [function(item) for item in work]
    chunks = blocks(len(work), max(len(work) // (_CHUNKS_PER_THREAD * allowed.get()), 1))
    with ThreadPoolExecutor(allowed.get()) as pool:
        futures: list[Future[list[R]]] = [
            pool.submit(list, map(function, work[chunk])) for chunk in chunks
        ]
        return [result for future in futures for result in future.result()]


def blocks(length: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `length`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def bundles(
    items: Iterable[T], size: Callable[[T], int], most_size: int, most_items: int | None = None
) -> list[list[T]]:
    return list(bundled(items, size, most_size, most_items))


def bundled(
    items: Iterable[T], size: Callable[[T], int], most_size: int, most_items: int | None = None
) -> Iterator[list[T]]:
    """Consecutive items, in bundles within both limits. An item over the size stands alone."""
    bundle: list[T] = []
    total = 0
    for item in items:
        item_size = size(item)
        if bundle and (total + item_size > most_size or len(bundle) == most_items):
            yield bundle
            bundle, total = [], 0
        bundle.append(item)
        total += item_size
    if bundle:
        yield bundle
