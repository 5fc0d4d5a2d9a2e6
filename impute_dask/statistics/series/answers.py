"""What a series method makes of some gaps."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, IntFlag

import numpy as np
import pyarrow as pa

from impute_dask.table.arrays import concat
from impute_dask.table.stored import stored


class Refusal(IntEnum):
    NONE = 0
    NOTHING_EARLIER = 1
    NOTHING_LATER = 2
    EMPTY_WINDOW = 3
    TOO_FAR = 4
    TOO_LONG = 5


class Short(IntFlag):
    """On which sides of a gap its series ended before the method had seen all it looks at."""

    BEFORE = 1
    AFTER = 2


REASONS = {
    Refusal.NOTHING_EARLIER: "no earlier value",
    Refusal.NOTHING_LATER: "no later value",
    Refusal.EMPTY_WINDOW: "no value in its window",
    Refusal.TOO_FAR: "the nearest value is beyond `limit`",
    Refusal.TOO_LONG: "the gap is longer than `max_gap`",
}


@stored("series-answers")
class Answers:
    values: pa.Array
    donors: np.ndarray
    """A row of ordinals for each gap, which may be empty."""
    refusals: np.ndarray
    shorts: np.ndarray

    @classmethod
    def of(cls, values: pa.Array, *donors: np.ndarray) -> "Answers":
        stacked = np.column_stack(donors) if donors else np.empty((len(values), 0), np.int64)
        return cls(values, stacked, *np.zeros((2, len(values)), np.int8))

    @classmethod
    def join(cls, parts: Sequence["Answers"]) -> "Answers":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(*((part.donors, part.refusals, part.shorts) for part in parts), strict=True)
        return cls(concat([part.values for part in parts]), *map(np.concatenate, arrays))

    def only(self, holds: np.ndarray, otherwise: Refusal) -> "Answers":
        """Refuse the gaps where something does not hold. The first refusal stands."""
        refusals = np.where(holds | (self.refusals > 0), self.refusals, np.int8(otherwise))
        return replace(self, refusals=refusals)

    def take(self, at: np.ndarray | slice) -> "Answers":
        if isinstance(at, slice):
            return Answers(self.values[at], self.donors[at], self.refusals[at], self.shorts[at])
        arrays = (array.take(at, axis=0) for array in (self.donors, self.refusals, self.shorts))
        return Answers(self.values.take(at), *arrays)
