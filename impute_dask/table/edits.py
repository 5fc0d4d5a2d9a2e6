"""What a method asks to change in a batch. The data and the audit are both written from this."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa


def per_row(holder: object, at: np.ndarray | slice) -> dict[str, Any]:
    """The fields of a fill, or of its records, that have an entry for each row, at some rows."""
    return {
        name: array[at]
        if isinstance(at, slice) or isinstance(array, np.ndarray)
        else array.take(at)
        for name in ("rows", "values", "donors", "uncertainty")
        if (array := getattr(holder, name)) is not None
    }


@dataclass(frozen=True)
class Fill:
    """Values for some of a column's gaps."""

    column: str
    rows: np.ndarray
    values: pa.Array | np.ndarray
    """An Arrow array holds values to use as they are. A NumPy array holds a model's estimates in
    natural units, which are then kept within the observed range and rounded to the type."""
    method: str | None = None
    """The method that really made the values, if it is not the step's own."""
    reason: str | None = None
    donors: np.ndarray | None = None
    """For each row, the ordinals of the rows that gave the value, padded with -1."""
    uncertainty: np.ndarray | None = None
    """For each row, the standard error of a number or the probability of a class."""
    is_draw: bool = False
    """Draws are not kept within the observed range, which would bias them."""

    def subset(self, mask: np.ndarray) -> "Fill":
        return self if mask.all() else replace(self, **per_row(self, np.flatnonzero(mask)))


@dataclass(frozen=True)
class Unfilled:
    """Gaps that a method cannot fill, and why. A later step may still fill them."""

    column: str
    rows: np.ndarray
    reason: str


@dataclass(frozen=True)
class AddedRows:
    """New rows, each a copy of a row of the batch with some cells replaced."""

    parents: np.ndarray
    """In ascending order; a row may be copied many times."""
    values: dict[str, pa.Array | np.ndarray] = field(default_factory=dict)
    """The replaced cells, by column, as in `Fill.values`."""
    partners: np.ndarray | None = None
    """For each new row, the ordinal of its second parent."""


@dataclass(frozen=True)
class LooseEnds:
    """Where a series method would have looked further, had there been more rows."""

    lacks_past: bool
    waiting: np.ndarray
    """The hashes of the series in which a gap lacks later observations."""


@dataclass
class Edits:
    fills: list[Fill] = field(default_factory=list)
    unfilled: list[Unfilled] = field(default_factory=list)
    dropped_rows: np.ndarray | None = None
    added_rows: AddedRows | None = None
    loose_ends: LooseEnds | None = None
