"""A batch's edits once they are final. The writer and the audit both read this one object."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa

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
