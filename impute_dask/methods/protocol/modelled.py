"""Methods that predict a cell from the rest of its row."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from impute_dask.errors import InputError
from impute_dask.methods.protocol.method import Grouped
from impute_dask.methods.protocol.statistical import ColumnStatistic, column_statistics
from impute_dask.models.constraints.domain import Domain
from impute_dask.models.estimator import Estimator, target_features
from impute_dask.models.features import Feature
from impute_dask.models.validation import Calibration, HeldOut
from impute_dask.stats.aggregates import Mean
from impute_dask.stats.data import Data
from impute_dask.stats.transforms import LogScale
from impute_dask.table import numbers
from impute_dask.table.arrays import factorize
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Edits, Fill, fallback
from impute_dask.table.literals import Names
from impute_dask.table.stored import stored
from impute_dask.threads import blocks

MAX_GROUPS = 200
MIN_GROUP_ROWS = 20
_ROWS_AT_ONCE = 85_000
_GAPS_AT_ONCE = 300_000

MaxRows = Annotated[
    int | None,
    Field(
        ge=10,
        le=1_000_000,
        description="Learn from a sample of so many rows. Default: some thousands, and fewer the "
        "wider the table is.",
    ),
]
Draw = Annotated[
    bool,
    Field(
        description="Fill with random draws, which keep variances and intervals right, and not "
        "with best guesses. The saved model then holds real values."
    ),
]
Donors = Annotated[
    int,
    Field(
        ge=1,
        le=100,
        description="A drawn number is that of one of so many rows with the nearest predictions.",
    ),
]


@stored("tried-model", "model calibrations")
class CalibratedModel:
    model: Any
    calibrations: dict[str, Calibration]
    """By column, what scales the model's own uncertainties to those measured on held-out cells."""

    def fills(self, estimator: Estimator, batch: Batch) -> list[Fill]:
        # A model's working memory follows the rows and the gaps, not the batch's bytes.
        gaps, fills = sum(map(len, batch.gaps.values())), list[Fill]()
        parts = max(-(-len(batch) // _ROWS_AT_ONCE), -(-gaps // _GAPS_AT_ONCE), 1)
        for rows in blocks(len(batch), len(batch) // parts + 1):
            part = batch.part(rows)
            for fill in estimator.predict(self.model, part) if part.gaps else ():
                calibration = self.calibrations.get(fill.column)
                fill = calibration.of(fill) if calibration else fill
                fills.append(replace(fill, rows=fill.rows + rows.start))
        return fills


@stored("modelled", "overall by_group statistics numeric held_out")
class GroupModels:
    overall: CalibratedModel
    by_group: dict[int, CalibratedModel]
    statistics: dict[str, ColumnStatistic]
    numeric: list[str]
    held_out: dict[str, dict[str, Any]]


class Composed(Grouped):
    """Wraps an estimator with what every model needs: groups, fallbacks and calibrated errors."""

    averages = True

    predictors: Names | None = Field(
        None, description="The columns to predict from. Default: all that are safe to."
    )

    @abstractmethod
    def estimator(self) -> Estimator:
        """The estimator that the options ask for."""

    def fit(self, data: Data) -> Any:
        return self.fit_with(self.estimator(), data)

    def fit_with(self, estimator: Estimator, data: Data) -> GroupModels:
        statistics = column_statistics(data, Mean())
        columns = list(dict.fromkeys([*data.targets, *self.inputs(data)]))
        groups = data.split(self.by, self._group_sizes(data), columns) if self.by else {}
        by_group = {
            group: self._calibrated(estimator, part, columns) for group, part in groups.items()
        }
        overall, held_out = self._calibrated(estimator, data, columns)
        scores = {}
        for feature in target_features(data).members:
            name = feature.name
            parts = [cells[name] for _, cells in by_group.values() if name in cells]
            if parts or name in held_out:
                cells = HeldOut.join(parts or [held_out[name]])
                scores[name] = stated_error(data, feature, cells)
        numeric = [name for name in data.targets if data.columns[name].is_numeric]
        models = {group: model for group, (model, _) in by_group.items()}
        return GroupModels(overall, models, statistics, numeric, scores)

    def apply(self, model: GroupModels, batch: Batch, context: None) -> Edits:
        edits, estimator, reason = Edits(), self.estimator(), None
        if self.by:
            groups = batch.groups(self.by)
            for group in set(factorize(groups)[0].tolist()) & set(model.by_group):
                gaps = {name: rows[groups[rows] == group] for name, rows in batch.gaps.items()}
                edits.fills += model.by_group[group].fills(estimator, replace(batch, gaps=gaps))
            batch = replace(batch, gaps=_remaining_gaps(batch, edits.fills))
            reason = fallback("too little in its group")
        fills = model.overall.fills(estimator, batch)
        edits.fills += [replace(fill, reason=fill.reason or reason) for fill in fills]

        simple = Edits()
        for name, rows in _remaining_gaps(batch, fills).items():
            model.statistics[name].fill(simple, name, rows, fallback("nothing to predict from"))
        for fill in simple.fills:
            # As an estimate, the mean of codes or clock times becomes an observed value too.
            if fill.column in model.numeric:
                fill = replace(fill, values=numbers.floats(fill.values))
            edits.fills.append(fill)
        edits.unfilled = simple.unfilled
        return edits

    def references(self) -> dict[str, list[str]]:
        return super().references() | {"predictors": self.predictors or []}

    def uses_log_scale(self) -> bool:
        return self.estimator().is_parametric()

    def related_columns(self) -> list[str] | None:
        return self.predictors

    def choose_predictors(self, default: list[str], label: str | None) -> list[str]:
        if self.predictors is not None:
            return self.predictors
        # Draws that ignored the label would weaken its relation to the columns that they fill.
        return [*default, label] if label and self.is_random() else default

    def inputs(self, data: Data) -> list[str]:
        return [*super().inputs(data), *data.predictors]

    def diagnostics(self, model: GroupModels) -> dict[str, Any]:
        describe = self.estimator().describe
        groups = [describe(group.model) for group in model.by_group.values()]
        facts = describe(model.overall.model) | {"held_out": model.held_out}
        return facts | ({"groups": groups} if groups else {})

    def passes(self, data_rows: int) -> tuple[int, int]:
        grouping = 2 if self.by else 0  # one to count the groups, and one to shuffle them
        return min(grouping, 1), grouping + self.estimator().max_passes()

    def memory(self, data_rows: int, columns: int) -> int:
        return self.estimator().working_memory(data_rows, columns)

    def _calibrated(
        self, estimator: Estimator, data: Data, columns: list[str]
    ) -> tuple[CalibratedModel, dict[str, HeldOut]]:
        model, held_out = estimator.learn_and_validate(data, columns)
        summaries, calibrations = data.summaries(held_out), {}
        for feature in (f for f in target_features(data).members if f.name in held_out):
            name = feature.name
            if feature.levels is None:
                domain = Domain.of(summaries[name], data.columns[name].type)
                held_out[name] = held_out[name].in_domain(domain)
            calibrations[name] = held_out[name].calibration(feature)
        return CalibratedModel(model, calibrations), held_out

    def _group_sizes(self, data: Data) -> dict[int, int]:
        """The rows of each group that has enough for a model of their own."""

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
        pairs = sorted(zip(groups.tolist(), sizes.tolist(), strict=True))
        return {group: int(rows) for group, rows in pairs if rows >= MIN_GROUP_ROWS}


class Modelled(Composed, Estimator):
    """A method that is its own estimator: a subclass only writes `learn` and `predict`."""

    def estimator(self) -> Estimator:
        return self

    def describe(self, model: Any) -> dict[str, Any]:
        return {}


def stated_error(data: Data, feature: Feature, cells: HeldOut) -> dict[str, Any]:
    mapping = data.transforms.get(feature.name)
    if isinstance(mapping, LogScale):  # users read the error in the column's units
        guesses, errors = mapping.natural(cells.guesses, cells.uncertainty)
        cells = HeldOut(np.exp(cells.truth), guesses, errors)
        feature = replace(feature, center=mapping.mean, scale=mapping.mean)
    return cells.score(feature)


def _remaining_gaps(batch: Batch, fills: list[Fill]) -> dict[str, np.ndarray]:
    filled = {name: [rows[:0]] for name, rows in batch.gaps.items()}
    for fill in fills:
        filled[fill.column].append(fill.rows)
    return {
        name: rows[~np.isin(rows, np.concatenate(filled[name]), kind="table")]
        for name, rows in batch.gaps.items()
        if sum(map(len, filled[name])) < len(rows)
    }
