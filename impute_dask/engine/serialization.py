"""What Dask holds and moves for us: pickles, never live objects.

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
"""A cache is filled once, so an object that interrupts this many picklings will never rest."""


Serialized = tuple[bytes, *tuple[Any, ...]]
"""A pickle, and the memory of its large arrays as NumPy arrays of bytes (PEP 574).

Dask measures these types and sends them without a copy. It would copy a class of ours, since what
passes through its scheduler is pickled with protocol 4.
"""


def serialize(value: Any) -> Serialized:
    """The value as it is now.

    Its large arrays are not copied, here or by `deserialize`, so no task may write into an array that
    it was given. They are not marked read-only, because Numba would compile each kernel again.
    """
    for _ in range(1, _ATTEMPTS):
        try:
            return _dump(value)
        except RuntimeError as error:
            # A result can refer to a shared object, whose caches other threads are filling.
            if "during iteration" not in str(error):
                raise
    return _dump(value)


def deserialize(sealed: Serialized) -> Any:
    return pickle.loads(sealed[0], buffers=sealed[1:])


class Shared(Generic[T]):
    """A value for all the tasks of a process. It is sealed once, and unsealed once a process.

    It reports no size, so that Dask does not keep tasks on the workers that have it already.
    """

    def __init__(self, value: T | None, sealed: Serialized | None = None) -> None:
        self._value, self._sealed = value, sealed
        # Two locks, so that a worker can pass the value on while a task is still unsealing it.
        self._sealing, self._unsealing = threading.Lock(), threading.Lock()

    def get(self) -> T:
        with self._unsealing:
            if self._value is None:
                assert self._sealed is not None
                self._value = deserialize(self._sealed)
            return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        with self._sealing:
            self._sealed = self._sealed or serialize(self._value)
            return Shared, (None, self._sealed)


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
