"""A batch's edits once they are final. The writer and the audit both read this one object."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
import pyarrow as pa

from impute_dask.table.edits import per_row
from impute_dask.table.source import Origins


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
class Records:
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
    origins: Origins | None = None
    """The dataset that the donors' ordinals count through."""
    uncertainty: np.ndarray | None = None
    cells: dict[str, pa.Array] = field(default_factory=dict)
    """For added rows, whose `rows` are their parents: the cells in which they differ."""

    def subset(self, mask: np.ndarray) -> "Records":
        return self if mask.all() else replace(self, **per_row(self, np.flatnonzero(mask)))

    def part(self, at: slice) -> "Records":
        if at.stop - at.start == len(self.rows):
            return self
        cells = {name: values[at] for name, values in self.cells.items()}
        return replace(self, **per_row(self, at), cells=cells)

    def remarked(self, mask: np.ndarray, remarks: dict[str, np.ndarray]) -> list["Records"]:
        """The masked records in parts of one reason each, with the remarks that apply to them."""
        parts = [(self.reason, mask)]
        for remark, applies in remarks.items():
            if applies.any():
                marked = [(f"{why}; {remark}" if why else remark, m & applies) for why, m in parts]
                parts = [(why, m & ~applies) for why, m in parts] + marked
        return [replace(self.subset(m), reason=why) for why, m in parts if m.any()]


@dataclass
class Changes:
    records: list[Records] = field(default_factory=list)
    keep: np.ndarray | None = None
    """A mask of the rows that stay, if any go."""
    added: dict[str, pa.Array] = field(default_factory=dict)

    def dropped(self, rows: int) -> "Changes":
        """The changes that keep just the rows which these drop, as they were."""
        return Changes(keep=np.zeros(rows, bool) if self.keep is None else ~self.keep)

    def fills(self) -> dict[str, list[Records]]:
        fills: dict[str, list[Records]] = {}
        for records in self.records:
            if records.action == Action.FILLED and records.column is not None:
                fills.setdefault(records.column, []).append(records)
        return fills
