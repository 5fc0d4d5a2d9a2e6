from contextlib import suppress
from typing import ClassVar

import numpy as np
import pyarrow as pa
from pyarrow import types
from pydantic import Field

from impute_dask.errors import InputError
from impute_dask.methods.protocol import Method
from impute_dask.stats.data import Data
from impute_dask.table import numbers
from impute_dask.table.arrays import decoded, working_type
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, Unfilled, fallback
from impute_dask.table.literals import Names


class Copy(Method):
    """Take the value of a similar column in the same row: the first of `from` that has one.

    Substitution (Little and Rubin, 2019). If the columns differ in unit or in level, every fill
    is off by as much.
    """

    name = "copy"
    needs_observed = False
    example: ClassVar = {"columns": ["x"], "from": ["z", "twin"]}

    columns: Names = Field(min_length=1, description="The columns to fill.")
    sources: Names = Field(
        alias="from", min_length=1, description="The columns to copy, in order of preference."
    )

    def fit(self, data: Data) -> None:
        for name in data.targets:
            for source in self.sources:
                wanted, given = (working_type(data.columns[n].type) for n in (name, source))
                if _family(wanted) != _family(given) and not types.is_null(given):
                    raise InputError(
                        f"copy cannot fill {name!r}, which holds {wanted}, from {source!r}, which "
                        f"holds {given}. Cast one of them, or copy from another column."
                    )

    def apply(self, model: None, batch: Batch, context: None) -> Edits:
        edits = Edits()
        for name, rows in batch.gaps.items():
            for source in self.sources:
                if not (has_value := numbers.is_finite(batch[source])[rows]).any():
                    continue
                values = decoded(batch[source].take(rows[has_value]))
                values, fits = _converted(values, working_type(batch[name].type))
                reason = None if source == self.sources[0] else fallback(f"copied from {source}")
                edits.fills.append(Fill(name, rows[has_value], values, reason=reason).subset(fits))
                rows = np.delete(rows, np.flatnonzero(has_value)[fits])
            edits.unfilled.append(Unfilled(name, rows, "no column of `from` has a value that fits"))
        return edits

    def references(self) -> dict[str, list[str]]:
        return super().references() | {"from": self.sources}


def _family(type_: pa.DataType) -> object:
    """Values can be copied within a family."""
    if types.is_timestamp(type_) or types.is_date(type_):
        return "instant" if getattr(type_, "tz", None) else "local time"
    tests = numbers.is_number, types.is_time, types.is_duration
    return next((test for test in tests if test(type_)), type_)


def _converted(values: pa.Array, type_: pa.DataType) -> tuple[pa.Array, np.ndarray]:
    """The nearest values of the type, and which of them are within its range."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return (cast := values.cast(type_)), numbers.is_finite(cast)
    low, high = numbers.raw_range(type_)
    if types.is_floating(values.type) or types.is_floating(type_):
        floats = numbers.floats(values)
        raw = floats / float(numbers.raw_unit(type_))
        return numbers.from_floats(floats, type_), (raw >= low) & (raw <= high)
    ratio = numbers.raw_unit(values.type) / numbers.raw_unit(type_)
    scaled = numbers.raw(values).astype(object) * ratio.numerator
    raw = numbers.divide(scaled, ratio.denominator)
    fits = (raw >= low) & (raw <= high)
    return numbers.from_raw(np.where(fits, raw, 0), type_), fits
