"""The registry of classes that may be saved in a model.

Fields may be None, booleans, numbers, fractions, strings, NumPy and Arrow arrays, Arrow types,
lists, tuples, dictionaries, a `LazyArtifact`, or other stored classes. Loading builds only classes
that were declared here, from their fields: it never runs code from the file.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Generic, NamedTuple, TypeVar, dataclass_transform

T = TypeVar("T")


class RecordType(NamedTuple):
    """How one class is written in a model file."""

    name: str
    cls: type
    attributes: dict[str, str]
    """For each key in the file, the attribute that holds its value."""


BY_NAME: dict[str, RecordType] = {}
BY_CLASS: dict[type, RecordType] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def stored(name: str, keys: str | None = None) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass that is saved as a record called `name`.

    `keys` has the stored key of each field, in the fields' order. Only these two arguments are
    file format, so the class and its attributes can be renamed. Default: the fields' own names.
    """

    def declare(cls: type[T]) -> type[T]:
        names = [item.name for item in fields(dataclass(frozen=True, eq=False)(cls))]  # type: ignore[arg-type]
        attributes = dict(zip(keys.split() if keys else names, names, strict=True))
        BY_NAME[name] = BY_CLASS[cls] = RecordType(name, cls, attributes)
        return cls

    return declare


class LazyArtifact(ABC, Generic[T]):
    """A part of a model that is too large to keep with the rest, and is loaded when needed."""

    @abstractmethod
    def load(self) -> T: ...

    def release(self, cached_bytes: int = 0) -> None:
        """Let this process evict the value, once those released since exceed `cached_bytes`."""
        return
