"""What the pipeline needs of rows that are stored somewhere: in files, or in a frame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from impute_dask.table.stored import stored


class RawBatch(ABC):
    """Rows in their working types, with NaN and sentinels still in place. Columns load lazily."""

    first: int
    """The ordinal of the first row."""
    rows: int
    types: Mapping[str, pa.DataType]
    path = ""
    """The rows' file, if they have one."""

    @abstractmethod
    def __getitem__(self, name: str) -> pa.Array: ...

    def load(self, names: Iterable[str]) -> None:
        """Read several columns at once, which is faster than one by one."""
        return

    def passing(self, names: Iterable[str]) -> Callable[[str], "RawBatch"]:
        """For columns that are each read once: where to read one. It need not be kept."""
        self.load(names)
        return lambda _: self

    def head(self, rows: int) -> "RawBatch":
        """At least its first rows, for a look that should not pay for decoding the rest."""
        return self

    def identities(self) -> np.ndarray:
        """A number for each row that other rows, wherever they lie, do not have."""
        return np.arange(self.first, self.first + self.rows, dtype=np.uint64)

    def is_absent(self, name: str) -> bool:
        """Whether the rows' file lacks the column altogether."""
        return False

    def is_one_group(self, columns: Iterable[str]) -> bool:
        """Whether these columns are known to be constant, as a file's partition keys are."""
        return False

    def null_count(self, name: str) -> int | None:
        """None if only reading the column would tell."""
        return self[name].null_count


class Reader(Protocol):
    """The part of a source that is sent to the workers."""

    @property
    def types(self) -> Mapping[str, pa.DataType]: ...

    @property
    def keys(self) -> Mapping[str, pa.DataType]:
        """The columns that stand in the files' paths only."""

    def batches(self, task: Any) -> Iterator[RawBatch]: ...


class Source(Protocol):
    @property
    def layout(self) -> Reader: ...

    @property
    def tasks(self) -> Sequence[Any]: ...

    @property
    def rows(self) -> int: ...

    @property
    def origins(self) -> "Origins": ...

    def partitions(self) -> list[tuple[dict[str, pa.Array], int]]: ...


@stored("origins")
class Origins:
    """Turns ordinals back into files and positions."""

    files: pa.Array
    firsts: np.ndarray

    @classmethod
    def of(cls, firsts: Mapping[str, int]) -> "Origins":
        return cls(pa.array(list(firsts), pa.string()), np.array(list(firsts.values()), np.int64))

    def locate(self, ordinals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = ordinals.min(initial=2**62), ordinals.max(initial=0)
        low, high = np.searchsorted(self.firsts, ends, side="right") - 1
        # Donors are mostly of one file or two, among which a search is quicker than among all.
        index = low + np.searchsorted(self.firsts[low + 1 : high + 1], ordinals, side="right")
        return index.astype(np.int32), ordinals - self.firsts.take(index)
