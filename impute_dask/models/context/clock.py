"""Reads a column of any type as times."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.table import numbers, ordering
from impute_dask.table.arrays import codes, decoded
from impute_dask.table.batch import Column, Kind
from impute_dask.table.stored import stored

MAX_LABELS = 24
_UNSPACED = ordering.TEXT, "codes"


@stored("clock", "column reading levels is_calendar")
class Clock:
    column: str
    reading: str | None = None
    """How `ordering` reads dates that are stored as text or as integers."""
    levels: pa.Array | None = None
    """In order, the values of a time that has no distances, such as a school grade."""
    is_calendar: bool = False
    """Whether its unit is the second."""

    @classmethod
    def of(cls, column: Column, cells: pa.Array) -> "Clock":
        """Raises `ordering.ParseError` for text that is only partly dates or numbers."""
        if column.levels is not None and not numbers.is_quantity(cells.type):
            return cls(column.name, levels=column.levels)
        if numbers.is_quantity(cells.type) and not pa.types.is_integer(cells.type):
            return cls(column.name, is_calendar=not numbers.is_number(cells.type))
        values = pc.unique(decoded(cells)).drop_null()
        if pa.types.is_integer(cells.type):
            is_dates = column.kind == Kind.TIME and not ordering.unparsable(values, "dates").any()
            return cls(column.name, "dates" if is_dates else None, None, is_dates)
        try:
            reading = ordering.readings_of(values)[0]
        except ordering.ParseError:
            if len(values) > MAX_LABELS:
                raise
            reading = ordering.TEXT  # labels such as K, 1 and 2: the model learns what each one is
        if reading in _UNSPACED:
            return cls(
                column.name,
                levels=values.take(pc.array_sort_indices(ordering.read(values, reading))),
            )
        return cls(column.name, reading, is_calendar=ordering.is_time(reading))

    def times(self, cells: pa.Array) -> np.ndarray:
        """NaN for a value that is missing, or that cannot be placed."""
        if self.levels is not None:
            return np.where((at := codes(cells, self.levels)) < 0, np.nan, at)
        if self.reading is None:
            return numbers.floats(cells)
        try:
            return numbers.floats(ordering.read(cells, self.reading))
        except ordering.ParseError:
            values = pc.unique(decoded(cells)).drop_null()
            values = values.filter(~ordering.unparsable(values, self.reading))
            return np.append(self.times(values), np.nan)[codes(cells, values)]
