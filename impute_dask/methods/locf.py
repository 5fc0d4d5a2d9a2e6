from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.methods.protocol.method import Grouped
from impute_dask.statistics.data import Data
from impute_dask.table.arrays import factorize, find, is_present, plain
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, Unfilled
from impute_dask.table.numbers import is_finite


class Latest(NamedTuple):
    """The last observation of one column in each of some groups, sorted by group."""

    groups: np.ndarray
    values: pa.Array
    ordinals: np.ndarray

    def take(self, at: np.ndarray) -> "Latest":
        return Latest(self.groups[at], self.values.take(at), self.ordinals[at])

    def then(self, later: "Latest") -> "Latest":
        groups = np.concatenate([self.groups, later.groups])
        order = np.argsort(groups, kind="stable")
        is_last = np.append(groups[order][1:] != groups[order][:-1], True)[: len(order)]
        values = pa.concat_arrays([self.values, later.values])
        return Latest(groups, values, np.append(self.ordinals, later.ordinals)).take(order[is_last])


class Locf(Grouped):
    """Carry the last observed value forward, across files too.

    Rows are taken as stored, and files in the natural order of their paths (part-2 before
    part-10). It suits slowly changing series; across a long gap it hides any trend.
    """

    name = "locf"
    is_series = True

    def prepare(self, model: None, data: Data) -> dict[int, dict[str, Latest]]:
        columns = list(data.targets)
        ends = data.map(lambda batch: self._ends(batch, columns), [*columns, *self.by])
        contexts: dict[int, dict[str, Latest]] = {key: {} for key in ends}
        for column in columns:
            carried = None
            for key, found in ends.items():
                wanted, latest = found[column]
                if carried is not None:
                    at = find(carried.groups, wanted)
                    contexts[key][column] = carried.take(at[at >= 0])
                carried = latest if carried is None else carried.then(latest)
        return contexts

    def apply(self, model: None, batch: Batch, context: dict[str, Latest]) -> Edits:
        edits, groups = Edits(), batch.groups(self.by)
        order = _by_group(groups)
        for column, rows in batch.gaps.items():
            source = _previous(is_finite(batch[column]), groups, order)[rows]
            rows, source, leading = rows[source >= 0], source[source >= 0], rows[source < 0]
            donors = batch.ordinals[source, None]
            edits.fills.append(Fill(column, rows, batch[column].take(source), donors=donors))
            if column in context:
                at = find(context[column].groups, groups[leading])
                _, values, ordinals = context[column].take(at[at >= 0])
                edits.fills.append(Fill(column, leading[at >= 0], values, donors=ordinals[:, None]))
                leading = leading[at < 0]
            edits.unfilled.append(Unfilled(column, leading, "no earlier value"))
        return edits

    def passes(self, data_rows: int) -> tuple[int, int]:
        return 1, 1

    def _ends(self, batch: Batch, columns: list[str]) -> dict[str, tuple[np.ndarray, Latest]]:
        """For each column: the groups that have gaps, and what the batch hands on."""
        distinct, index = factorize(batch.groups(self.by))
        order = np.argsort(distinct)
        ends = {}
        for column in columns:
            observed = np.flatnonzero(is_finite(batch[column]))
            last = np.full(len(distinct), -1)
            np.maximum.at(last, index[observed], observed)
            seen = order[last[order] >= 0]
            values = plain(batch[column].take(last[seen]))
            gaps = np.bincount(index[~is_present(batch[column])], minlength=len(distinct))
            latest = Latest(distinct[seen], values, batch.ordinals[last[seen]])
            ends[column] = distinct[order[gaps[order] > 0]], latest
        return ends


def _by_group(groups: np.ndarray) -> np.ndarray:
    distinct, index = factorize(groups)
    return np.argsort(index.astype(np.min_scalar_type(len(distinct))), kind="stable")


def _previous(observed: np.ndarray, groups: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each row, the last observed row of its group up to it, or -1."""
    latest = order[np.maximum.accumulate(np.where(observed[order], np.arange(len(order)), 0))]
    previous = np.empty_like(order)
    previous[order] = np.where(observed[latest] & (groups[latest] == groups[order]), latest, -1)
    return previous
