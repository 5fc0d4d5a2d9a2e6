"""Methods that predict a cell from the rest of its row."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from impute_dask.errors import InputError
from impute_dask.methods.protocol.method import Grouped
from impute_dask.methods.protocol.statistical import ColumnStatistic, column_statistics
from impute_dask.statistics.aggregates import Mean
from impute_dask.statistics.data import Data
from impute_dask.table import numbers
from impute_dask.table.arrays import factorize
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill
from impute_dask.table.literals import Names
from impute_dask.table.stored import stored

MOST_GROUPS = 200
LEAST_GROUP_ROWS = 20


@stored("modelled")
class Models:
    overall: Any
    by_group: dict[int, Any]
    statistics: dict[str, ColumnStatistic]
    numeric: list[str]


class Modelled(Grouped):
    """Does the grouping and the fallbacks, so that a subclass only learns and predicts."""

    predictors: Names | None = Field(
        None, description="The columns to predict from. Default: all that are safe to."
    )

    @abstractmethod
    def learn(self, data: Data) -> Any:
        """Fit one model of `data.targets` on `data.predictors`."""

    @abstractmethod
    def predict(self, model: Any, batch: Batch) -> list[Fill]:
        """Fill the gaps that the model can. The others fall back to the column's statistic."""

    def describe(self, model: Any) -> dict[str, Any]:
        """The diagnostics of one learnt model."""
        return {}

    def fit(self, data: Data) -> Models:
        statistics = column_statistics(data, Mean())
        by_group = {
            group: self.learn(data.only(partial(self._is_in, group), self.by))
            for group in self._groups(data)
        }
        numeric = [name for name in data.targets if data.columns[name].is_numeric]
        return Models(self.learn(data), by_group, statistics, numeric)

    def apply(self, model: Models, batch: Batch, context: None) -> Edits:
        edits, gaps, reason = Edits(), dict(batch.gaps), None
        if self.by:
            groups = batch.groups(self.by)
            for group in set(factorize(groups)[0].tolist()) & set(model.by_group):
                own = {name: rows[groups[rows] == group] for name, rows in gaps.items()}
                edits.fills += self._predict(model.by_group[group], batch, own)
            gaps, reason = _left(gaps, edits.fills, len(batch)), "fallback: too little in its group"
        fills = self._predict(model.overall, batch, gaps)
        edits.fills += [replace(fill, reason=fill.reason or reason) for fill in fills]

        fallback = Edits()
        for name, rows in _left(gaps, fills, len(batch)).items():
            model.statistics[name].fill(fallback, name, rows, "fallback: nothing to predict from")
        for fill in fallback.fills:
            # As an estimate, the mean of codes or clock times becomes an observed value too.
            estimated = fill.column in model.numeric
            edits.fills.append(
                replace(fill, values=numbers.floats(fill.values)) if estimated else fill
            )
        edits.unfilled = fallback.unfilled
        return edits

    def references(self) -> dict[str, list[str]]:
        return super().references() | {"predictors": self.predictors or []}

    def inputs(self, data: Data) -> list[str]:
        return [*super().inputs(data), *data.predictors]

    def diagnostics(self, model: Models) -> dict[str, Any]:
        groups = [self.describe(learnt) for learnt in model.by_group.values()]
        return self.describe(model.overall) | ({"groups": groups} if groups else {})

    def _predict(self, model: Any, batch: Batch, gaps: dict[str, np.ndarray]) -> list[Fill]:
        gaps = {name: rows for name, rows in gaps.items() if len(rows)}
        return self.predict(model, replace(batch, gaps=gaps)) if gaps else []

    def _is_in(self, group: int, batch: Batch) -> np.ndarray:
        return batch.groups(self.by) == group

    def _groups(self, data: Data) -> list[int]:
        """The groups that are large enough for a model of their own."""
        if not self.by:
            return []

        def count(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
            groups, index = factorize(np.concatenate([groups for groups, _ in parts]))
            if len(groups) > MOST_GROUPS:
                raise InputError(
                    f"by: {self.by} makes more than {MOST_GROUPS} groups, and {self.name} fits a "
                    "model for each. Leave `by` out, or group by a column with fewer values."
                )
            return groups, np.bincount(index, np.concatenate([sizes for _, sizes in parts]))

        groups, sizes = data.reduce(
            lambda batch: count([(batch.groups(self.by), np.ones(len(batch)))]), count, self.by
        )
        return sorted(groups[sizes >= LEAST_GROUP_ROWS].tolist())


def _left(gaps: dict[str, np.ndarray], fills: list[Fill], length: int) -> dict[str, np.ndarray]:
    """The gaps that none of the fills covers."""
    covered: dict[str, list[np.ndarray]] = {name: [] for name in gaps}
    for fill in fills:
        covered[fill.column].append(fill.rows)
    left = {}
    for name, rows in gaps.items():
        if sum(map(len, covered[name])) < len(rows):
            is_open = np.ones(length, bool)
            for filled in covered[name]:
                is_open[filled] = False
            left[name] = rows[is_open[rows]]
    return left
