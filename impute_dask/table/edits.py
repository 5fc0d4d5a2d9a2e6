"""The edits that a method requests for a batch, and the final changes that are made from them.

The output and the audit log are both written from the same `Changes`.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.table import numbers
from impute_dask.table.source import RowIndex


@dataclass(frozen=True)
class Fill:
    """Values for some of a column's gaps."""

    column: str
    rows: np.ndarray
    values: pa.Array | np.ndarray
    """An Arrow array holds values to use as they are. A NumPy array holds a model's estimates in
    natural units, which are then kept within the observed range and rounded to the type."""
    method: str | None = None
    """The method that produced the values, if it is not the step's own."""
    reason: str | None = None
    donors: np.ndarray | None = None
    """For each row, the ordinals of its donor rows, padded with -1."""
    uncertainty: np.ndarray | None = None
    """For each row, the standard error of a number or the probability of a class."""
    is_draw: bool = False
    """Draws are not kept within the observed range, which would bias them."""
    is_average: bool = False
    """Arrow values that were computed, and must yet become whole numbers, cents or codes."""

    def floats(self) -> np.ndarray:
        """A number's values in natural units, whether they are estimates or final."""
        return self.values if isinstance(self.values, np.ndarray) else numbers.floats(self.values)

    def subset(self, mask: np.ndarray) -> "Fill":
        return self if mask.all() else replace(self, **_per_row_fields(self, np.flatnonzero(mask)))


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
    """Gaps for which a series method needed rows before or after those that it was given."""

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


class MissingAs(StrEnum):
    """What a missing cell held. A sentinel is `SENTINEL` followed by its text in the recipe."""

    NULL = "null"
    NAN = "NaN"
    ABSENT = "absent"
    SENTINEL = "sentinel:"


class ReasonPrefix(StrEnum):
    """How the audit reasons that readers must recognise begin. The values are stored."""

    FALLBACK = "fallback"
    EXTRAPOLATED = "extrapolated"
    CLIPPED = "clipped"
    CONTEXT = "context"

    def is_in(self, reason: str | None) -> bool:
        """Whether the reason, or a remark that was appended to it, has this prefix."""
        return any(part.startswith(self) for part in (reason or "").split("; "))


def fallback(cause: str) -> str:
    """The audit reason of a fill that the method asked for could not make."""
    return f"{ReasonPrefix.FALLBACK}: {cause}"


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
    """Resolves the donors' ordinals to files and positions."""
    uncertainty: np.ndarray | None = None
    cells: dict[str, pa.Array] = field(default_factory=dict)
    """For added rows, whose `rows` are their parents: the cells in which they differ."""

    def subset(self, mask: np.ndarray) -> "AuditRecords":
        return self if mask.all() else replace(self, **_per_row_fields(self, np.flatnonzero(mask)))

    def part(self, at: slice) -> "AuditRecords":
        if at.stop - at.start == len(self.rows):
            return self
        cells = {name: values[at] for name, values in self.cells.items()}
        return replace(self, **_per_row_fields(self, at), cells=cells)

    def split_by_reason(
        self, mask: np.ndarray, remarks: dict[str, np.ndarray]
    ) -> list["AuditRecords"]:
        """Split the masked records by reason, appending each remark where it applies."""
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
    """A mask of the rows to keep, or None if no row is dropped."""
    added: dict[str, pa.Array] = field(default_factory=dict)

    def dropped(self, rows: int) -> "Changes":
        """The complement: changes that keep only the dropped rows, unedited."""
        return Changes(keep=np.zeros(rows, bool) if self.keep is None else ~self.keep)

    def fills(self) -> dict[str, list[AuditRecords]]:
        fills: dict[str, list[AuditRecords]] = {}
        for records in self.records:
            if records.action == Action.FILLED and records.column is not None:
                fills.setdefault(records.column, []).append(records)
        return fills


def _per_row_fields(source: object, at: np.ndarray | slice) -> dict[str, Any]:
    """The per-row fields of a `Fill` or of `AuditRecords`, at the given positions."""
    return {
        name: array[at]
        if isinstance(at, slice) or isinstance(array, np.ndarray)
        else array.take(at)
        for name in ("rows", "values", "donors", "uncertainty")
        if (array := getattr(source, name)) is not None
    }
