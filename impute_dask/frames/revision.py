"""The edits that a bound model makes to rows in memory: no files, no cluster and no audit."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.cells import LEFT_ALONE
from impute_dask.pipeline.model import BoundModel
from impute_dask.table.arrays import concat
from impute_dask.table.edits import Action
from impute_dask.table.source import RawBatch

RowValues = tuple[np.ndarray, pa.Array]
"""Row positions, and their values."""


@dataclass
class Revision:
    """How to turn a frame into its result: pick rows, then put values, then change columns."""

    rows: np.ndarray | None = None
    """The rows of the result, by their position in the frame; None for all of them as they are."""
    added_rows: int = 0
    """How many of them, at the end, are new."""
    values: dict[str, RowValues] = field(default_factory=dict)
    """For each column, positions in the result and what to put there."""
    dropped: list[str] = field(default_factory=list)
    added: dict[str, np.ndarray] = field(default_factory=dict)
    left: dict[str, str | None] = field(default_factory=dict)
    """The columns that keep gaps, with a reason if a step tried them."""


def revise(batches: Iterable[RawBatch], bound_model: BoundModel) -> Revision:
    """Fill consecutive batches, and collect their edits."""
    kept, parents, start, added_rows = list[np.ndarray](), list[np.ndarray](), 0, 0
    fills: dict[str, list[RowValues]] = {}
    cells: dict[str, list[RowValues]] = {}
    added = {name: [np.zeros(0, bool)] for name in bound_model.model.added_columns}
    left: dict[str, str | None] = {}
    for raw in batches:
        changes, tally = BatchImputer(raw, bound_model).finish()
        for (column, outcome, _, reason), count in tally.items():
            if count and column is not None and outcome in (Action.UNFILLED, LEFT_ALONE):
                left[column] = reason
        rows = np.arange(raw.rows) if changes.keep is None else np.flatnonzero(changes.keep)
        kept.append(start + rows)
        for name, parts in changes.fills().items():
            fills.setdefault(name, []).extend((start + part.rows, part.values) for part in parts)
        for part in (part for part in changes.records if part.action == Action.ADDED_ROW):
            parents.append(start + part.rows)
            for name, values in part.cells.items():
                cells.setdefault(name, []).append((added_rows + np.arange(len(values)), values))
            added_rows += len(part.rows)
        for name, flags in changes.added.items():
            added[name].append(flags.to_numpy(zero_copy_only=False))
        start += raw.rows

    dropped = bound_model.model.dropped_columns
    revision = Revision(None, added_rows, _joined(fills), dropped, left=left)
    revision.added = {name: np.concatenate(parts) for name, parts in added.items()}
    if not added_rows and sum(map(len, kept)) == start:
        return revision
    revision.rows = rows = np.concatenate([*kept, *parents])
    revision.added = {name: flags[rows] for name, flags in revision.added.items()}
    for name, (positions, values) in revision.values.items():
        index = np.full(start, -1)
        index[positions] = np.arange(len(positions))
        at = np.flatnonzero(index[rows] >= 0)
        fills[name] = [(at, values.take(index[rows[at]]))]
    # A later value wins, so an added row's own cells replace the fills of its parent.
    for name, (positions, values) in _joined(cells).items():
        fills.setdefault(name, []).append((len(rows) - added_rows + positions, values))
    revision.values = _joined(fills)
    return revision


def _joined(parts: dict[str, list[RowValues]]) -> dict[str, RowValues]:
    return {
        name: (np.concatenate([rows for rows, _ in cells]), concat([values for _, values in cells]))
        for name, cells in parts.items()
    }
