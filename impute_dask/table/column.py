"""What a method is told about a column."""

from enum import StrEnum

import pyarrow as pa

from impute_dask.table.numbers import has_ticks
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


@stored("column")
class Column:
    name: str
    type: pa.DataType
    """The type as stored. Batches hold its working type."""
    kind: str
    why: str
    """How the kind was decided, in words for the summary."""
    is_partition: bool = False

    @property
    def is_numeric(self) -> bool:
        """Whether averaging its values makes sense. Any other column is a set of classes."""
        return self.kind != Kind.CATEGORY and has_ticks(self.type)
