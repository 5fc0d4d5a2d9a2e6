"""Serialization of tasks and results: Dask holds and moves pickles, never live objects.

A worker pickles what it holds whenever another asks for it, while its own threads run tasks. Tasks
fill caches, such as cached properties, and pickling an object fails if one is filled meanwhile.
"""

import pickle
import threading
from typing import Any, Generic, TypeVar

import cloudpickle

T = TypeVar("T")

_COPIED_BYTES = 64 * 2**10
"""Up to this size, copying an array costs less than sending it as a frame of its own."""
_ATTEMPTS = 100
"""A cache is filled once, so an object that interrupts this many picklings keeps changing."""


Serialized = tuple[bytes, *tuple[Any, ...]]
"""A pickle, and the memory of its large arrays as NumPy arrays of bytes (PEP 574).

Dask measures these types and sends them without a copy. It would copy a class of ours, since what
passes through its scheduler is pickled with protocol 4.
"""


def serialize(value: Any) -> Serialized:
    """Pickle a snapshot of the value.

    Its large arrays are not copied, here or by `deserialize`, so no task may write into an array
    that it was given. They are not marked read-only, because Numba would compile each kernel again.
    """
    for _ in range(1, _ATTEMPTS):
        try:
            return _dump(value)
        except RuntimeError as error:
            # A result can refer to a shared object, whose caches other threads are filling.
            if "during iteration" not in str(error):
                raise
    return _dump(value)


def deserialize(serialized: Serialized) -> Any:
    return pickle.loads(serialized[0], buffers=serialized[1:])


class Shared(Generic[T]):
    """A value for all the tasks of a process. It is pickled once, and loaded once per process.

    It reports no size, so that Dask does not keep tasks on the workers that have it already.
    """

    def __init__(self, value: T | None, serialized: Serialized | None = None) -> None:
        self._value, self._serialized = value, serialized
        # Two locks, so that a worker can pass the value on while a task is still loading it.
        self._dump_lock, self._load_lock = threading.Lock(), threading.Lock()

    def get(self) -> T:
        with self._load_lock:
            if self._value is None:
                assert self._serialized is not None
                self._value = deserialize(self._serialized)
            return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        with self._dump_lock:
            self._serialized = self._serialized or serialize(self._value)
            return Shared, (None, self._serialized)


def _dump(value: Any) -> Serialized:
    import numpy as np  # not before the command line has set its number of threads

    large: list[np.ndarray] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes <= _COPIED_BYTES:
            return True
        large.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=is_copied)
    return pickled, *large
