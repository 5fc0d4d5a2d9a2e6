"""Methods that fill a column with one value, or with one for each group."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from impute_dask.methods.protocol.method import Grouped
from impute_dask.stats.aggregates import ByGroup, Mode, Statistic
from impute_dask.stats.data import Data
from impute_dask.table.arrays import repeat
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, Unfilled, fallback
from impute_dask.table.stored import stored

NO_VALUE = "the column has no observed value"


@stored("column-statistic", "statistic overall grouped")
class ColumnStatistic:
    statistic: str
    overall: ByGroup
    grouped: ByGroup | None

    def fill(self, edits: Edits, column: str, rows: np.ndarray, reason: str | None = None) -> None:
        """Give the rows the whole column's value."""
        if len(self.overall.values):
            values = repeat(self.overall.values, len(rows))
            edits.fills.append(Fill(column, rows, values, self.statistic, reason))
        else:
            edits.unfilled.append(Unfilled(column, rows, NO_VALUE))


def column_statistics(
    data: Data, for_numbers: Statistic, by: Sequence[str] = ()
) -> dict[str, ColumnStatistic]:
    """The statistic of each numeric column that the step fills, and the mode of each other one."""
    data.summaries(data.targets)
    fitted: dict[str, ColumnStatistic] = {}
    for statistic, numeric in ((for_numbers, True), (Mode(), False)):
        names = [name for name in data.targets if data.columns[name].is_numeric == numeric]
        overall = statistic.per_group(data, names, ())
        grouped = statistic.per_group(data, names, by) if by else {}
        fitted |= {n: ColumnStatistic(statistic.name, overall[n], grouped.get(n)) for n in names}
    return fitted


class Statistical(Grouped):
    statistic: ClassVar[Statistic]

    def fit(self, data: Data) -> dict[str, ColumnStatistic]:
        return column_statistics(data, self.statistic, self.by)

    def apply(self, model: dict[str, ColumnStatistic], batch: Batch, context: None) -> Edits:
        edits = Edits()
        for column, rows in batch.gaps.items():
            fitted, reason = model[column], None
            if fitted.grouped is not None:
                at = fitted.grouped.find(batch.groups(self.by, rows))
                values = fitted.grouped.values.take(at[at >= 0])
                edits.fills.append(Fill(column, rows[at >= 0], values, fitted.statistic))
                rows, reason = rows[at < 0], fallback("no observed value in its group")
            fitted.fill(edits, column, rows, reason)
        return edits

    def passes(self, data_rows: int) -> tuple[int, int]:
        return (1, 4) if self.by else (0, 2)

    def memory(self, data_rows: int, columns: int) -> int:
        return self.statistic.memory(data_rows)
