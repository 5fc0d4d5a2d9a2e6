"""What Dask holds and moves for us: pickles, never live objects.

A worker pickles what it holds whenever another asks for it, while its own threads run tasks. Tasks
fill caches, such as cached properties, and pickling an object fails if one is filled meanwhile.
"""

import pickle
import threading
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import cloudpickle

T = TypeVar("T")

_COPIED_BYTES = 64 * 2**10
"""Up to this size, copying an array costs less than sending it as a frame of its own."""
_ATTEMPTS = 100
"""A cache is filled once, so an object that interrupts this many picklings will never rest."""


class Sealed(Generic[T]):
    """A value as it was when it was sealed.

    Large arrays are not copied (PEP 574): the value and all that are opened from it use the same
    memory, so no task may write into an array that it was given. They are not marked read-only,
    because Numba would compile each kernel again for them.
    """

    __slots__ = ("_buffers", "_pickled")

    def __init__(self, pickled: bytes, buffers: Sequence[Any]) -> None:
        self._pickled, self._buffers = pickled, [memoryview(buffer) for buffer in buffers]

    @classmethod
    def of(cls, value: T) -> "Sealed[T]":
        for _ in range(1, _ATTEMPTS):
            try:
                return cls(*_dump(value))
            except RuntimeError as error:
                # A result can refer to a shared object, whose caches other threads are filling.
                if "during iteration" not in str(error):
                    raise
        return cls(*_dump(value))

    def open(self) -> T:
        """A new copy of the value."""
        value: T = pickle.loads(self._pickled, buffers=self._buffers)
        return value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        wrap = pickle.PickleBuffer if protocol >= 5 else bytearray
        return Sealed, (self._pickled, [wrap(buffer) for buffer in self._buffers])

    def __sizeof__(self) -> int:
        """Dask places tasks, and spills results, by this."""
        return len(self._pickled) + sum(buffer.nbytes for buffer in self._buffers)


class Shared(Generic[T]):
    """A value for all the tasks of a process. It is sealed once, and opened once in each process.

    It reports no size, so that Dask does not keep tasks on the workers that have it already.
    """

    def __init__(self, value: T | Sealed[T]) -> None:
        self._sealed = value if isinstance(value, Sealed) else None
        self._value = value
        # Two locks, so that a worker can pass the value on while a task is still opening it.
        self._sealing, self._opening = threading.Lock(), threading.Lock()

    def get(self) -> T:
        with self._opening:
            if isinstance(self._value, Sealed):
                self._value = self._value.open()
            return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        with self._sealing:
            self._sealed = self._sealed or Sealed.of(self.get())
            return Shared, (self._sealed,)


def _dump(value: Any) -> tuple[bytes, list[memoryview]]:
    large: list[memoryview] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes <= _COPIED_BYTES:
            return True
        large.append(buffer.raw())
        return False

    return cloudpickle.dumps(value, protocol=5, buffer_callback=is_copied), large
