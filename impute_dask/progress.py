"""The progress callback of a run: the command line draws bars, and flows make Prefect tasks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from impute_dask.io.manifest import CheckResult

T = TypeVar("T")


class ProgressCallback:
    """Does nothing. Subclasses override what they display."""

    def stage(self, name: str, work: Callable[[], T]) -> T:
        return work()

    def progress(self, label: str, done: int, total: int) -> None:
        pass

    def checked(self, findings: "Sequence[CheckResult]") -> None:
        """Called with the findings of the checks, before anything is published."""

    def dashboard(self, url: str) -> None:
        pass
