"""The dataset as a method's `fit` and `prepare` see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from impute_dask.stats.summary import Summary
from impute_dask.stats.transforms import Transform
from impute_dask.table.batch import Batch, Column
from impute_dask.table.source import RowIndex
from impute_dask.table.stored import LazyArtifact

T = TypeVar("T")
R = TypeVar("R")

ArtifactStore = Callable[[Any], LazyArtifact[Any]]
"""Saves a stored object, from any worker, and returns a lazy artifact that loads it."""


def default_sample_rows(columns: int) -> int:
    """The size of the first pass's sample (a rule of thumb). Up to it, a sample costs no pass."""
    return min(max(2_000_000 // max(columns, 1), 4_000), 50_000)


class Data(ABC):
    """The rows as the earlier steps left them, wherever they are stored.

    Functions passed to these methods run on the workers: they must be pure, and must not hold a
    reference to the `Data` itself. Each method reads only the `columns` it is given.
    """

    columns: Mapping[str, Column]
    targets: Sequence[str]
    """The columns that this step fills, in the table's order."""
    predictors: Sequence[str]
    """The columns that a model may learn from."""
    identifiers: Sequence[str]
    """Columns that are no predictors, but may tell which rows belong together."""
    transforms: Mapping[str, Transform]
    """By the column that each one stands for."""
    seed: int
    key: Sequence[str]
    target: str | None
    """The recipe's key and label."""

    @property
    @abstractmethod
    def rows(self) -> int: ...

    @property
    @abstractmethod
    def row_index(self) -> RowIndex:
        """The files that the rows come from."""

    @abstractmethod
    def summaries(self, columns: Iterable[str]) -> dict[str, Summary]:
        """Counts, total, range and levels of each column. Asking twice costs one pass."""

    @abstractmethod
    def missing_shares(self, columns: Sequence[str]) -> dict[str, float]:
        """The share of each column's cells that is missing, among those that exist."""

    @abstractmethod
    def sample(self, rows: int, columns: Sequence[str]) -> Batch:
        """About `rows` rows in their stored order, or all. The seed alone decides which."""

    @abstractmethod
    def map(self, function: Callable[[Batch], T], columns: Sequence[str]) -> dict[int, T]:
        """A result for each batch, in stored order, under the key that `prepare` must use."""

    @abstractmethod
    def reduce(
        self, chunk: Callable[[Batch], T], combine: Callable[[list[T]], T], columns: Sequence[str]
    ) -> T:
        """Tree-reduce a result for each batch. A dataset without rows gives one empty batch."""

    @abstractmethod
    def shuffle(
        self,
        chunk: Callable[[Batch], dict[str, pa.Table]],
        finish: Callable[[str, pa.Table], T],
        columns: Sequence[str],
    ) -> dict[str, list[T]]:
        """Group records by their `hash` column, in bounded memory.

        `chunk` turns a batch into named tables of records. `finish` gets a name and one partition
        of its records. Records of equal hash are in the same partition, in their stored order.
        """

    @abstractmethod
    def spread(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Run independent tasks, such as one fit for each column."""

    @abstractmethod
    def only(self, test: Callable[[Batch], np.ndarray], columns: Sequence[str]) -> "Data":
        """The rows for which `test`, which reads `columns`, gives true."""

    @abstractmethod
    def split(
        self, by: Sequence[str], sizes: Mapping[int, int], columns: Sequence[str]
    ) -> dict[int, "Data"]:
        """The rows of each of some groups, from one shuffle. `sizes` has the groups' rows."""

    @abstractmethod
    def of(self, batch: Batch, columns: Sequence[str]) -> "Data":
        """The same step over a batch in memory, such as a sample in which cells were hidden.

        Its ordinals count the batch's rows from 0. It runs in this process.
        """

    @abstractmethod
    def parts(self) -> Iterator["Data"]:
        """All rows, in parts of growing size, for a search that may end early."""

    @property
    @abstractmethod
    def keep(self) -> ArtifactStore: ...
