"""How a class declares that it may be saved in a model, and what such a class may hold.

Fields may be None, booleans, numbers, fractions, strings, NumPy and Arrow arrays, Arrow types,
lists, tuples, dictionaries, a `Stash`, or other stored classes. Loading builds only classes that
were declared here, from their fields: it never runs code from the file.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar, dataclass_transform

T = TypeVar("T")

CLASSES: dict[str, type] = {}
NAMES: dict[type, str] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def stored(name: str) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass that is saved under `name`. Name and fields are file format."""

    def declare(cls: type[T]) -> type[T]:
        CLASSES[name], NAMES[cls] = cls, name
        return dataclass(frozen=True, eq=False)(cls)

    return declare


class Stash(ABC, Generic[T]):
    """A part of a model that is too large to keep with the rest, and is loaded when needed."""

    @abstractmethod
    def load(self) -> T: ...

    def release(self, lingering: int = 0) -> None:
        """Let this process forget the value, once those released since exceed so many bytes."""
        return
