"""Methods that predict a cell from the rest of its row."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from impute_dask.errors import InputError
from impute_dask.methods.protocol.method import Grouped
from impute_dask.methods.protocol.statistical import ColumnStatistic, column_statistics
from impute_dask.models import validation
from impute_dask.models.constraints.domain import Domain
from impute_dask.models.features import Features
from impute_dask.models.validation import Calibration, HeldOut
from impute_dask.stats.aggregates import Mean
from impute_dask.stats.data import Data
from impute_dask.table import numbers
from impute_dask.table.arrays import factorize
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill
from impute_dask.table.literals import Names
from impute_dask.table.stored import stored
from impute_dask.threads import blocks

MAX_GROUPS = 200
MIN_GROUP_ROWS = 20
TRIAL_ROWS = 4_000
_MIN_TRIAL_ROWS = 10
_PROBE_ROWS = 8_000
_ROWS_AT_ONCE = 85_000
_GAPS_AT_ONCE = 300_000


@stored("tried-model", "model calibrations")
class CalibratedModel:
    model: Any
    calibrations: dict[str, Calibration]
    """By column, what turns the uncertainties that the model states into measured ones."""


@stored("modelled", "overall by_group statistics numeric held_out")
class GroupModels:
    overall: CalibratedModel
    by_group: dict[int, CalibratedModel]
    statistics: dict[str, ColumnStatistic]
    numeric: list[str]
    held_out: dict[str, dict[str, Any]]


class Modelled(Grouped):
    """Does the grouping, fallbacks and held-out error: a subclass only learns and predicts."""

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

    def learn_and_try(self, data: Data) -> tuple[Any, dict[str, HeldOut]]:
        """The model, and by column how such a model does on cells that it has not seen.

        Unless a method knows a cheaper way, a second model learns from four fifths of a small
        sample, and is asked for the cells of the other rows.
        """
        model, columns = self.learn(data), self.read_columns(data)
        sample = data.sample(TRIAL_ROWS, columns)
        if len(sample) < _MIN_TRIAL_ROWS:
            return model, {}
        seen, unseen = validation.split(sample, len(sample) // 5, columns, data.seed)
        second = self.relearn(model, data.of(seen, columns))
        return model, self.probe(partial(self.predict, second), data, unseen)

    def relearn(self, model: Any, data: Data) -> Any:
        """The second model of `learn_and_try`. It may take settings from the first."""
        return self.learn(data)

    def probe(
        self,
        predict: Callable[[Batch], list[Fill]],
        data: Data,
        unseen: Batch,
        rows: int = _PROBE_ROWS,
    ) -> dict[str, HeldOut]:
        """Hide cells in at most so many copies of the `unseen` rows, and have them predicted."""
        columns = self.read_columns(data)
        return validation.probe(predict, unseen, _targets(data), columns, rows, data.seed)

    def read_columns(self, data: Data) -> list[str]:
        return list(dict.fromkeys([*data.targets, *self.inputs(data)]))

    def fit(self, data: Data) -> GroupModels:
        statistics = column_statistics(data, Mean())
        by_group = {
            group: self._tried(data.only(partial(self._is_in, group), self.by))
            for group in self._groups(data)
        }
        overall, trials = self._tried(data)
        scores = {}
        for feature in _targets(data).members:
            name = feature.name
            parts = [own[name] for _, own in by_group.values() if name in own]
            if parts := parts or ([trials[name]] if name in trials else []):
                scores[name] = HeldOut.join(parts).score(feature)
        numeric = [name for name in data.targets if data.columns[name].is_numeric]
        models = {group: tried for group, (tried, _) in by_group.items()}
        return GroupModels(overall, models, statistics, numeric, scores)

    def apply(self, model: GroupModels, batch: Batch, context: None) -> Edits:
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

    def diagnostics(self, model: GroupModels) -> dict[str, Any]:
        groups = [self.describe(tried.model) for tried in model.by_group.values()]
        facts = self.describe(model.overall.model) | {"held_out": model.held_out}
        return facts | ({"groups": groups} if groups else {})

    def _tried(self, data: Data) -> tuple[CalibratedModel, dict[str, HeldOut]]:
        model, trials = self.learn_and_try(data)
        summaries, calibrations = data.summaries(trials), {}
        for feature in (f for f in _targets(data).members if f.name in trials):
            name = feature.name
            if feature.levels is None:
                domain = Domain.of(summaries[name], data.columns[name].type)
                trials[name] = trials[name].as_written(domain)
            calibrations[name] = trials[name].calibration(feature)
        return CalibratedModel(model, calibrations), trials

    def _predict(
        self, tried: CalibratedModel, batch: Batch, gaps: dict[str, np.ndarray]
    ) -> list[Fill]:
        # A model's working memory follows the rows and the gaps, not the batch's bytes.
        count, fills = sum(map(len, gaps.values())), list[Fill]()
        parts = max(-(-len(batch) // _ROWS_AT_ONCE), -(-count // _GAPS_AT_ONCE), 1)
        for rows in blocks(len(batch), len(batch) // parts + 1):
            if (part := replace(batch, gaps=gaps).part(rows)).gaps:
                found = self.predict(tried.model, part)
                fills += [replace(fill, rows=fill.rows + rows.start) for fill in found]
        known = tried.calibrations
        return [known[fill.column].of(fill) if fill.column in known else fill for fill in fills]

    def _is_in(self, group: int, batch: Batch) -> np.ndarray:
        return batch.groups(self.by) == group

    def _groups(self, data: Data) -> list[int]:
        """The groups that are large enough for a model of their own."""
        if not self.by:
            return []

        def count(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
            groups, index = factorize(np.concatenate([groups for groups, _ in parts]))
            if len(groups) > MAX_GROUPS:
                raise InputError(
                    f"by: {self.by} makes more than {MAX_GROUPS} groups, and {self.name} fits a "
                    "model for each. Leave `by` out, or group by a column with fewer values."
                )
            return groups, np.bincount(index, np.concatenate([sizes for _, sizes in parts]))

        groups, sizes = data.reduce(
            lambda batch: count([(batch.groups(self.by), np.ones(len(batch)))]), count, self.by
        )
        return sorted(groups[sizes >= MIN_GROUP_ROWS].tolist())


def _targets(data: Data) -> Features:
    return Features.sampled(data, TRIAL_ROWS, data.targets)[0]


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
