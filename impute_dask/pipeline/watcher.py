"""How a front follows a run: the command line draws bars, and the flows make Prefect tasks."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Watcher:
    """Follows nothing. Fronts override what they show."""

    def stage(self, name: str, work: Callable[[], T]) -> T:
        return work()

    def progress(self, label: str, done: int, total: int) -> None:
        pass

    def dashboard(self, url: str) -> None:
        pass
