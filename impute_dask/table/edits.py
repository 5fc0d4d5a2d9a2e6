"""What a method asks to change in a batch. The data and the audit are both written from this.

A batch's edits once they are final. The writer and the audit both read this one object.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.table.source import RowIndex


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
class PendingGaps:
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
    pending_gaps: PendingGaps | None = None


class Action(StrEnum):
    FILLED = "filled"
    UNFILLED = "unfilled"
    DROPPED_ROW = "dropped_row"
    ADDED_ROW = "added_row"


class Was(StrEnum):
    """What stood in a missing cell. A sentinel is `SENTINEL` and then its text in the recipe."""

    NULL = "null"
    NAN = "NaN"
    ABSENT = "absent"
    SENTINEL = "sentinel:"


@dataclass(frozen=True)
class AuditRecords:
    """Audit records that differ only in their row, value and donors."""

    action: Action
    rows: np.ndarray
    """Positions in the raw batch, ascending."""
    column: str | None = None
    step: int | None = None
    method: str | None = None
    reason: str | None = None
    was: str | None = None
    values: pa.Array | None = None
    donors: np.ndarray | None = None
    row_index: RowIndex | None = None
    """The dataset that the donors' ordinals count through."""
    uncertainty: np.ndarray | None = None
    cells: dict[str, pa.Array] = field(default_factory=dict)
    """For added rows, whose `rows` are their parents: the cells in which they differ."""

    def subset(self, mask: np.ndarray) -> "AuditRecords":
        return self if mask.all() else replace(self, **per_row(self, np.flatnonzero(mask)))

    def part(self, at: slice) -> "AuditRecords":
        if at.stop - at.start == len(self.rows):
            return self
        cells = {name: values[at] for name, values in self.cells.items()}
        return replace(self, **per_row(self, at), cells=cells)

    def remarked(self, mask: np.ndarray, remarks: dict[str, np.ndarray]) -> list["AuditRecords"]:
        """The masked records in parts of one reason each, with the remarks that apply to them."""
        parts = [(self.reason, mask)]
        for remark, applies in remarks.items():
            if applies.any():
                marked = [(f"{why}; {remark}" if why else remark, m & applies) for why, m in parts]
                parts = [(why, m & ~applies) for why, m in parts] + marked
        return [replace(self.subset(m), reason=why) for why, m in parts if m.any()]


@dataclass
class Changes:
    records: list[AuditRecords] = field(default_factory=list)
    keep: np.ndarray | None = None
    """A mask of the rows that stay, if any go."""
    added: dict[str, pa.Array] = field(default_factory=dict)

    def dropped(self, rows: int) -> "Changes":
        """The changes that keep just the rows which these drop, as they were."""
        return Changes(keep=np.zeros(rows, bool) if self.keep is None else ~self.keep)

    def fills(self) -> dict[str, list[AuditRecords]]:
        fills: dict[str, list[AuditRecords]] = {}
        for records in self.records:
            if records.action == Action.FILLED and records.column is not None:
                fills.setdefault(records.column, []).append(records)
        return fills
