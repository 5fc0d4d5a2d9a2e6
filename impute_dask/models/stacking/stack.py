"""Fits the stacks of a table's columns on a bounded sample, and fills rows with them.

The size limits are empirical.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from impute_dask.models.estimator import SampledEstimator, Validated
from impute_dask.models.features import ByFeature, Features, predict_in_blocks
from impute_dask.models.gaussian.identities import (
    Identity,
    binds,
    derive,
    enforce_identities,
    find_identities,
    named,
    reconcile,
)
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.masking import WithCompanions
from impute_dask.models.stacking.column import Budget, ColumnFit, ColumnInputs, ColumnStack
from impute_dask.models.stacking.neighbours import MAX_FEATURES
from impute_dask.models.validation import HeldOut
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.hashing import seed_of
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_FOLDS = 10
_KNOTS = 65
_ROWS_AT_ONCE = 32_768
_GAPS_AT_ONCE = 2048
_MAX_PREDICTORS = 40
_MAX_CELLS = 500_000
"""Rows x columns that get neighbours and trees. The columns with the most gaps come first."""
_MIN_COST = 5_000
"""In cells: what a column costs however few rows it has."""
_SPARE_CELLS = 100_000
"""Columns without gaps get them only within so many cells, or if no column has a gap."""
_MAX_PROBABILITIES = 4_000_000
_MAX_RECOMPLETED = 200
"""In a table of more features, columns with only a linear model are fitted without masking their
companions: completing the sample again for each would take too long."""
_MIN_VALUES = 5


class Predictors:
    """The inputs of the stacks for some rows. Each column is computed when it is first read."""

    def __init__(
        self,
        linear: JointModel,
        knots: np.ndarray,
        values: np.ndarray,
        guesses: np.ndarray | None = None,
    ) -> None:
        """`guesses` stands in for the linear model's expectations and errors."""
        self._linear, self._knots, self._values = linear, knots, values
        self._standards: dict[int, np.ndarray] = {}
        self._ranks: dict[int, np.ndarray] = {}
        if guesses is None:
            completed, self.errors = linear.complete_with_errors(values, np.arange(values.shape[1]))
            completed += linear.mean
            self.expectations = completed.astype(np.float32)
        else:
            self.expectations, self.errors = guesses

    def rows(
        self, j: int, at: np.ndarray, predictors: np.ndarray, trees: bool, neighbours: bool
    ) -> ColumnInputs:
        """Some rows with feature j hidden. The predictors are gathered only for the models in
        use, as that would be most of a linear fill's time."""
        span = self._linear.spans[j]
        return ColumnInputs(
            _gather(self._standard, predictors if trees else predictors[:0], at),
            _gather(self._ranked, predictors[: MAX_FEATURES if neighbours else 0], at),
            self.expectations[at, span],
            self.errors[at, span.start],
        )

    def _standard(self, j: int) -> np.ndarray:
        """In standard deviations. Codes stay as they are."""
        if j not in self._standards:
            cells = self._linear.features[j].standard(self._values[j])
            self._standards[j] = np.clip(cells, -1e30, 1e30).astype(np.float32)
        return self._standards[j]

    def _ranked(self, j: int) -> np.ndarray:
        """From 0 to 1. Codes stay as they are."""
        if self._linear.features[j].levels is not None:
            return self._standard(j)
        if j not in self._ranks:
            knots, first, ties = np.unique(self._knots[j], return_index=True, return_counts=True)
            ranks = np.interp(self._standard(j), knots, (first + ties / 2) / _KNOTS)
            self._ranks[j] = ranks.astype(np.float32)
        return self._ranks[j]


@stored("blend", "linear identities knots predictors columns")
class Stack:
    linear: JointModel
    identities: list[Identity]
    knots: np.ndarray
    """Each feature's quantiles, by which neighbours rank its values."""
    predictors: dict[int, np.ndarray]
    columns: dict[int, ColumnStack]

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        # In a row without any predictor, the columns' means would break an identity.
        values, gaps = features.predictor_matrix(batch, keep_blank=binds(self.identities, features))
        gaps = {j: rows for j, rows in gaps.items() if j in self.columns}
        # One block at a time: `_predict` runs the threads.
        answers = predict_in_blocks(self._predict, values, gaps, _ROWS_AT_ONCE, map)
        return [features[j].fill(gaps[j], a, uncertainty=u) for j, (a, u) in answers.items()]

    def describe(self) -> dict[str, Any]:
        names = self.linear.features.names
        chosen = {names[j]: str(column) for j, column in sorted(self.columns.items())}
        donors = [len(c.neighbours.outcome) for c in self.columns.values() if c.neighbours]
        return {
            "chosen": chosen,
            "identities": named(self.identities, self.linear.features),
        } | ({"holds_real_rows": max(donors)} if donors else {})

    def _predict(self, values: np.ndarray, gaps: ByFeature) -> ByFeature:
        """For each feature's gaps, a row of predictions and a row of their uncertainties."""
        linear, features = self.linear, self.linear.features
        inputs = Predictors(linear, self.knots, values)
        answers, uncertainty = values.copy(), np.zeros(values.shape)
        derive(self.identities, answers)
        # An identity ties gaps together, whether or not the step fills them all.
        constrained = {int(j) for identity in self.identities for j in identity.features}
        needed = gaps | {j: np.flatnonzero(np.isnan(answers[j])) for j in constrained}

        def predict(job: tuple[int, np.ndarray]) -> None:
            j, at = job
            if column := self.columns.get(j):
                uses = bool(column.trees), bool(column.neighbours)
                guess, spread = column.predict(inputs.rows(j, at, self.predictors[j], *uses))
            else:
                dimension = linear.spans[j].start
                guess, spread = inputs.expectations[at, dimension], inputs.errors[at, dimension]
            answers[j, at] = features[j].natural(guess)
            uncertainty[j, at] = spread * features[j].scale

        jobs = [(j, at[p]) for j, at in needed.items() for p in blocks(len(at), _GAPS_AT_ONCE)]
        thread_map(predict, jobs)
        reconcile(self.identities, answers, uncertainty)
        return {j: np.stack([answers[j, at], uncertainty[j, at]]) for j, at in gaps.items()}


def fit_stack(
    data: Data, rows: int, budget: Callable[[str], Budget]
) -> tuple[Stack | None, dict[str, HeldOut]]:
    """The model, and its predictions of cells that it had not seen. One task fits each column."""
    features, sample = Features.sampled(data, rows)
    values = features.matrix(sample)
    values = values.take(np.random.default_rng(data.seed).permutation(len(sample)), axis=1)
    counts = np.sum(values == values, axis=1)
    targets = [j for j in features.positions(data.targets) if counts[j] >= _MIN_VALUES]
    if not targets:
        return None, {}
    linear = JointModel.on_sample(features, values, data.seed, sweeps=20, tolerance=0.005)
    knots = _quantiles(features, values)
    predictors = {j: linear.related[j][:_MAX_PREDICTORS] for j in targets}
    identities = find_identities(linear, values, data)

    visible = np.where(features.predicts[:, None], values, np.nan)
    folds, seed = np.arange(len(sample)) % _FOLDS, data.seed
    by_block = data.spread(
        lambda block: block.out_of_fold(values, visible, folds).astype(np.float32), linear.blocks
    )
    out_of_fold = Predictors(linear, knots, visible, np.concatenate(by_block, axis=2))

    def fit_column(job: tuple[int, Budget]) -> tuple[ColumnStack, HeldOut]:
        (j, budget), inputs, masked = job, out_of_fold, visible
        feature, uses = features[j], (budget.rounds > 0, budget.donors > 0)
        ties = [i.features[i.features != j] for i in identities if j in i.features]
        is_affordable = any(uses) or len(features) <= _MAX_RECOMPLETED
        if is_affordable or ties:
            masked = _as_at_gaps(j, values, visible, seed)
        if is_affordable and masked is not visible:
            inputs = Predictors(linear, knots, masked)
        at = np.flatnonzero(values[j] == values[j])
        classes = 0 if feature.levels is None else max(int(values[j, at].max()) + 1, 2)
        at = at[: _MAX_PROBABILITIES // max(classes, 1)]
        outcome = feature.standard(values[j, at]).astype(np.float32)
        rows = inputs.rows(j, at, predictors[j], *uses)
        is_category, column_seed = features.is_category[predictors[j]], seed_of(seed, feature.name)
        fit = ColumnFit(rows, outcome, classes, is_category, folds[at], budget, column_seed).run()

        at = at[fit.validation]
        guesses, uncertainty = feature.natural(fit.guesses), fit.uncertainty * feature.scale
        for others in ties:
            is_derived = ~np.isnan(masked[np.ix_(others, at)]).any(axis=0)
            guesses[is_derived], uncertainty[is_derived] = values[j, at[is_derived]], 0
        return fit.model, HeldOut(values[j, at], guesses, uncertainty)

    budgets = _budgets(data, {j: features[j].name for j in targets}, counts, budget)
    columns, held_out = {}, {}
    for j, fitted in zip(budgets, data.spread(fit_column, list(budgets.items())), strict=True):
        columns[j], held_out[features[j].name] = fitted
    return Stack(linear, identities, knots, predictors, columns), held_out


def _quantiles(features: Features, values: np.ndarray) -> np.ndarray:
    knots = np.zeros((len(features), _KNOTS))
    for feature, cells, out in zip(features.members, values, knots, strict=True):
        if len(observed := np.sort(feature.standard(cells[cells == cells]).astype(np.float32))):
            out[:] = observed[np.linspace(0, len(observed) - 1, _KNOTS).round().astype(int)]
    return knots


def _gather(
    column: Callable[[int], np.ndarray], features: np.ndarray, at: np.ndarray
) -> np.ndarray:
    cells = np.empty((len(features), len(at)), np.float32)
    for j, out in zip(features.tolist(), cells, strict=True):
        out[:] = column(j).take(at)
    return cells.T


def _as_at_gaps(j: int, values: np.ndarray, visible: np.ndarray, seed: int) -> np.ndarray:
    """The sample as it looks where the feature is missing; `visible` itself if no different."""
    masking = WithCompanions.of(np.isnan(values), j)
    if not len(masking.companions):
        return visible
    hidden = masking(np.ones(values.shape, bool), np.random.default_rng(seed))
    return np.where(hidden, np.nan, visible)


def _budgets(
    data: Data, names: dict[int, str], counts: np.ndarray, budget_of: Callable[[str], Budget]
) -> dict[int, Budget]:
    """The full budget for as many columns as the limits allow; the rest get the linear model."""
    summaries = data.summaries(names.values())
    gaps = {j: summaries[name].missing for j, name in names.items()}
    budgets, spent = dict[int, Budget](), 0
    for j in sorted(gaps, key=lambda j: -gaps[j]):
        budget = budget_of(names[j])
        spent += max(int(counts[j]), _MIN_COST)
        allowed = _MAX_CELLS if gaps[j] or not any(gaps.values()) else _SPARE_CELLS
        is_affordable = spent <= allowed or not budgets or not budget.limits_columns
        budgets[j] = budget if is_affordable else budget._replace(donors=0, rounds=0)
    return budgets


@dataclass(frozen=True, kw_only=True)
class Stacking(SampledEstimator):
    """It makes no draws: cells drawn one by one would lose their ties to each other."""

    budget: Callable[[str], Budget]
    """What to try for a column."""

    def learn(self, data: Data) -> Stack | None:
        return self.learn_and_validate(data, [])[0]

    def learn_and_validate(self, data: Data, columns: Sequence[str]) -> Validated:
        """The fit is cross-validated, so no second model is needed."""
        return fit_stack(data, self.sample.rows(data), self.budget)

    def predict(self, model: Stack | None, batch: Batch) -> list[Fill]:
        if model is None:
            return []
        return enforce_identities(
            model.identities, model.linear.features, batch, model.fills(batch)
        )
