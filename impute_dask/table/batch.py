"""What a method receives: the description of a column, and a batch of rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa

from impute_dask.table.arrays import concat, within
from impute_dask.table.hashing import hash_rows, seed_of, uniform
from impute_dask.table.numbers import is_quantity
from impute_dask.table.stored import stored


class Kind(StrEnum):
    NUMBER = "number"
    CATEGORY = "category"
    TIME = "time"
    IDENTIFIER = "identifier"
    TEXT = "text"
    BINARY = "binary"
    NESTED = "nested"
    UNTYPED = "untyped"


class Basis(StrEnum):
    """How a column's kind was decided. The values are stored in models and manifests."""

    TYPE = "its type"
    NAME = "its name"
    DECLARED = "declared"
    PARTITION = "a partition key"
    KEY = "the key"
    DATES = "dates as text"
    DATE_NUMBERS = "dates as numbers"
    CLOCK = "times of day"
    FORMAT = "its format"
    SERIAL = "numbers that never repeat"
    METADATA = "a categorical"
    DISTINCT = "nearly all distinct"
    INDICATOR = "an indicator"


@stored("column", "name type kind why is_partition levels")
class Column:
    name: str
    type: pa.DataType
    """The type as stored. Batches hold its working type."""
    kind: str
    why: str
    """How the kind was decided: a `Basis`."""
    is_partition: bool = False
    levels: pa.Array | None = None
    """The values of an ordered category in their working type, from lowest to highest."""

    @property
    def is_numeric(self) -> bool:
        """Whether averaging its values makes sense. Any other column is categorical."""
        return self.kind != Kind.CATEGORY and is_quantity(self.type)


@dataclass(frozen=True)
class Batch:
    """Rows in their working types. Every missing cell is null: no NaN and no sentinel is left."""

    read: Callable[[str], pa.Array]
    ordinals: np.ndarray
    """Each row's position in the whole dataset, counting through its files in order."""
    gaps: Mapping[str, np.ndarray] = field(default_factory=dict)
    """In `apply`: for each column that has any, the rows that this step should fill."""
    row_hashes: Callable[[], np.ndarray] | None = None
    """A hash of each row's key, or else of its file and position. `take` drops it."""
    seed: int = 0
    """In `apply`: the step's seed."""

    def __len__(self) -> int:
        return len(self.ordinals)

    def __getitem__(self, column: str) -> pa.Array:
        return self.read(column)

    @classmethod
    def of(cls, columns: Mapping[str, pa.Array], ordinals: np.ndarray) -> "Batch":
        return cls(columns.__getitem__, ordinals)

    @classmethod
    def join(cls, batches: Sequence["Batch"], columns: Sequence[str]) -> "Batch":
        arrays = {name: concat([batch[name] for batch in batches]) for name in columns}
        return cls.of(arrays, np.concatenate([batch.ordinals for batch in batches]))

    def take(self, rows: np.ndarray, columns: Sequence[str]) -> "Batch":
        """Some rows of some columns, as a batch that can be sent between workers."""
        indices = pa.array(rows, pa.int64())
        return Batch.of({name: self[name].take(indices) for name in columns}, self.ordinals[rows])

    def part(self, rows: slice) -> "Batch":
        """A slice of consecutive rows, with their gaps."""
        row_hashes, gaps = self.row_hashes, {}
        for name, gap_rows in self.gaps.items():
            if len(inside := gap_rows[within(gap_rows, rows)]):
                gaps[name] = inside - rows.start
        return Batch(
            lambda name: self[name][rows],
            self.ordinals[rows],
            gaps,
            row_hashes and (lambda: row_hashes()[rows]),
            self.seed,
        )

    def uniform(self, rows: np.ndarray, *purpose: object) -> np.ndarray:
        """A random number in (0, 1) for each row, the same in any batch. Each purpose, such as
        a column and a sweep, gets an independent stream."""
        row_hashes = self.ordinals if self.row_hashes is None else self.row_hashes()
        return uniform(row_hashes[rows], seed_of(self.seed, *purpose))

    def groups(self, by: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        """The group hash of each row, or of the given rows."""
        batch = self if rows is None else self.take(rows, by)
        return hash_rows([batch[name] for name in by], len(batch))
