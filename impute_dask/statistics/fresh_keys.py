"""Values of the declared key for added rows, which no other row has."""

from math import ceil, floor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.errors import InputError, listing
from impute_dask.statistics.data import Data
from impute_dask.table import numbers
from impute_dask.table.arrays import from_slots, working_type
from impute_dask.table.column import Column, Kind
from impute_dask.table.stored import stored


@stored("fresh-keys")
class FreshKeys:
    """Renews one column of the key, which is enough to make the whole unique."""

    column: str
    type: pa.DataType
    first: int
    """The ticks of the first value; for text and bytes, a mark that depends on all present keys."""
    step: int

    @classmethod
    def of(cls, data: Data, count: int) -> "FreshKeys":
        columns = [data.columns[name] for name in reversed(data.key) if name != data.target]
        columns.sort(key=lambda column: column.kind != Kind.IDENTIFIER)
        # An added row lies in its parent's file, so it cannot differ in a partition key.
        for column in (column for column in columns if not column.is_partition):
            if (found := cls._for(data, column, count)) is not None:
                return found
        raise InputError(
            f"Added rows need {count:,} new values of the key, and {listing(data.key)} has no room "
            "for them. Give a key column a wider type, or leave `key` out."
        )

    @classmethod
    def _for(cls, data: Data, column: Column, count: int) -> "FreshKeys | None":
        name, type_ = column.name, working_type(column.type)
        if not numbers.has_ticks(type_):
            is_bytes = types.is_binary(type_) or type_ == pa.binary(16)
            if not (types.is_string(type_) or is_bytes):
                return None
            mark = sum(data.map(lambda batch: int(batch.groups([name]).sum()), [name]).values())
            return cls(name, type_, mark % 2**64, 1)
        summary, (least, most) = data.summaries([name])[name], numbers.tick_range(type_)
        if types.is_floating(type_):
            least, most = -(2 ** (digits := {4: 24, 8: 53}[type_.byte_width])), 2**digits
        low, high = floor(summary.low or 0), ceil(summary.high or 0)
        # Away from where real keys grow, and from those of rows that an earlier step dropped.
        if numbers.is_number(type_) and least <= min(low, 0) - count:
            return cls(name, type_, min(low, 0) - 1, -1)
        if high + count > most:
            return None
        is_number = numbers.is_number(type_)
        return cls(name, type_, int(most), -1) if is_number else cls(name, type_, high + 1, 1)

    def values(self, serials: np.ndarray) -> pa.Array:
        if numbers.has_ticks(self.type):
            wide = serials if abs(self.first) < 2**62 else serials.astype(object)
            return numbers.from_ticks(self.first + self.step * wide, self.type)
        if types.is_string(self.type):
            texts = pa.array(serials).cast(pa.string())
            return pc.binary_join_element_wise(f"added-{self.first:016x}", texts, "-")
        words = np.column_stack([np.full(len(serials), self.first, ">u8"), serials.astype(">u8")])
        return from_slots(words, pa.binary(16)).cast(self.type)
