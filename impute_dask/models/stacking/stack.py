"""What a blend's models may read of some rows. Each column is worked out when it is first read.

The blends of all of a table's columns, and how they fill rows.

Fits a table's blends on a bounded sample, one task for each column.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from impute_dask.models.constraints.identities import (
    Identity,
    binds,
    derive,
    find_identities,
    named,
    reconcile,
)
from impute_dask.models.features import Features, rows_with
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.models.stacking.column import (
    FOLDS,
    Budget,
    ColumnFit,
    ColumnInputs,
    ColumnStack,
    FittedColumn,
)
from impute_dask.models.stacking.neighbours import MAX_FEATURES
from impute_dask.models.validation import HeldOut, companion_gaps
from impute_dask.stats.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.hashing import seed_of
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

_KNOTS = 65


def knots_of(features: Features, values: np.ndarray) -> np.ndarray:
    """Each feature's quantiles, by which neighbours rank its values."""
    knots = np.zeros((len(features), _KNOTS))
    for feature, cells, out in zip(features.members, values, knots, strict=True):
        if len(seen := np.sort(feature.standard(cells[cells == cells]).astype(np.float32))):
            out[:] = seen[np.linspace(0, len(seen) - 1, _KNOTS).round().astype(int)]
    return knots


class Predictors:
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
        self, j: int, at: np.ndarray, for_trees: np.ndarray, for_neighbours: np.ndarray
    ) -> ColumnInputs:
        """Some rows with feature j hidden, and the predictors that each kind of model is to see."""
        span = self._linear.spans[j]
        return ColumnInputs(
            _gathered(self._standard, for_trees, at),
            _gathered(self._ranked, for_neighbours[:MAX_FEATURES], at),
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


def _gathered(
    column: Callable[[int], np.ndarray], features: np.ndarray, at: np.ndarray
) -> np.ndarray:
    cells = np.empty((len(features), len(at)), np.float32)
    for j, out in zip(features.tolist(), cells, strict=True):
        out[:] = column(j).take(at)
    return cells.T


_ROWS_AT_ONCE = 32_768
_GAPS_AT_ONCE = 2048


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
        # Each column's own mean would break an identity in a row with nothing to go on.
        values, gaps = features.evidence(batch, keep_blank=binds(self.identities, features))
        gaps = {j: wanted for j, wanted in gaps.items() if j in self.columns}
        rows, position = rows_with(gaps, len(batch))
        places = {j: position[wanted] for j, wanted in gaps.items()}
        found = {j: np.empty((2, len(wanted))) for j, wanted in gaps.items()}
        for part in blocks(len(rows), _ROWS_AT_ONCE):
            inside = {
                j: slice(*at.searchsorted((part.start, part.stop))) for j, at in places.items()
            }
            own = {j: at[inside[j]] - part.start for j, at in places.items()}
            answers, uncertainty = self._answers(values.take(rows[part], axis=1), own)
            for j, at in own.items():
                found[j][:, inside[j]] = answers[j, at], uncertainty[j, at]
        return [features[j].fill(gaps[j], a, uncertainty=u) for j, (a, u) in found.items()]

    def describe(self) -> dict[str, Any]:
        names = self.linear.features.names
        chosen = {names[j]: str(column) for j, column in sorted(self.columns.items())}
        donors = [len(c.similar.outcome) for c in self.columns.values() if c.similar]
        return {
            "chosen": chosen,
            "identities": named(self.identities, self.linear.features),
        } | ({"holds_real_rows": max(donors)} if donors else {})

    def _answers(
        self, values: np.ndarray, gaps: dict[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Matrices like `values`, with the guesses for the gaps and their uncertainties."""
        linear, features = self.linear, self.linear.features
        evidence = Predictors(linear, self.knots, values)
        answers, uncertainty = values.copy(), np.zeros(values.shape)
        derive(self.identities, answers)
        is_open = np.isnan(answers)
        bound = {int(j) for identity in self.identities for j in identity.features}
        # An identity ties gaps together, whether or not the step fills them all.
        gaps = gaps | {j: np.flatnonzero(is_open[j]) for j in bound}

        def predict(job: tuple[int, np.ndarray]) -> None:
            j, at = job
            if j in self.columns:
                guess, spread = self.columns[j].predict(self._rows(j, evidence, at))
            else:
                span = linear.spans[j]
                guess, spread = (
                    evidence.expectations[at, span.start],
                    evidence.errors[at, span.start],
                )
            answers[j, at], uncertainty[j, at] = (
                features[j].natural(guess),
                spread * features[j].scale,
            )

        thread_map(
            predict, [(j, at[p]) for j, at in gaps.items() for p in blocks(len(at), _GAPS_AT_ONCE)]
        )
        reconcile(self.identities, answers, uncertainty)
        return answers, uncertainty

    def _rows(self, j: int, evidence: Predictors, at: np.ndarray) -> ColumnInputs:
        """With only what the column's models read: most of a linear fill would go on the rest."""
        column, predictors = self.columns[j], self.predictors[j]
        for_trees = predictors if column.trees else predictors[:0]
        return evidence.rows(j, at, for_trees, predictors if column.similar else predictors[:0])


_MAX_PREDICTORS = 40
_MAX_CELLS = 500_000
"""Rows x columns that get neighbours and trees. The columns with the most gaps come first."""
_MIN_COST = 5_000
"""In cells: what a column costs however few rows it has."""
_SPARE_CELLS = 100_000
"""Columns without gaps get them only within so many cells, or if no column has a gap."""
_MAX_PROBABILITIES = 4_000_000
_MAX_RECOMPLETED = 200
_MIN_VALUES = 5


def fit_stack(data: Data, rows: int, budget: Budget) -> tuple[Stack | None, dict[str, HeldOut]]:
    """The model, and how it did on cells that it had not seen."""
    features, sample = Features.sampled(data, rows)
    values = features.matrix(sample)
    values = values.take(np.random.default_rng(data.seed).permutation(len(sample)), axis=1)
    counts = np.sum(values == values, axis=1)
    targets = [j for j in features.positions(data.targets) if counts[j] >= _MIN_VALUES]
    if not targets:
        return None, {}
    linear = JointModel.on_sample(features, values, data.seed, sweeps=20, tolerance=0.005)
    knots = knots_of(features, values)
    predictors = {j: linear.related[j][:_MAX_PREDICTORS] for j in targets}
    model = Stack(linear, find_identities(linear, values, data), knots, predictors, {})

    shown = np.where(features.predicts[:, None], values, np.nan)
    folds = np.arange(len(sample)) % FOLDS
    crossed = data.spread(
        lambda b: b.cross_guesses(values, shown, folds).astype(np.float32), linear.blocks
    )
    guesses = np.concatenate(crossed, axis=2)
    budgets = _budgets(data, {j: features[j].name for j in targets}, counts, budget)
    evidence = Predictors(linear, knots, shown, guesses)
    fit = partial(_fit_column, model, values, shown, evidence, folds, data.seed)
    trials = {}
    for j, fitted in zip(budgets, data.spread(fit, list(budgets.items())), strict=True):
        model.columns[j] = fitted.blend
        trials[features[j].name] = _trial(model, j, values, shown, fitted, data.seed)
    return model, trials


def _fit_column(
    model: Stack,
    values: np.ndarray,
    shown: np.ndarray,
    evidence: Predictors,
    folds: np.ndarray,
    seed: int,
    job: tuple[int, Budget],
) -> FittedColumn:
    (j, budget), features = job, model.linear.features
    is_affordable = budget.donors or budget.rounds or len(features) <= _MAX_RECOMPLETED
    if is_affordable and (holed := _as_at_gaps(j, values, shown, seed)) is not shown:
        evidence = Predictors(model.linear, model.knots, holed)
    at = np.flatnonzero(values[j] == values[j])
    classes = 0 if features[j].levels is None else max(int(values[j, at].max()) + 1, 2)
    at = at[: _MAX_PROBABILITIES // max(classes, 1)]
    outcome = features[j].standard(values[j, at]).astype(np.float32)
    predictors, seed = model.predictors[j], seed_of(seed, features[j].name)
    shown_to = (
        predictors if wanted else predictors[:0] for wanted in (budget.rounds, budget.donors)
    )
    rows, is_category = evidence.rows(j, at, *shown_to), features.is_category[predictors]
    fitted = ColumnFit(rows, outcome, classes, is_category, folds[at], budget, seed).run()
    return fitted._replace(checked=at[fitted.checked])


def _trial(
    model: Stack, j: int, values: np.ndarray, shown: np.ndarray, fitted: FittedColumn, seed: int
) -> HeldOut:
    feature, truth = model.linear.features[j], values[j, fitted.checked]
    guesses, uncertainty = feature.natural(fitted.guesses), fitted.uncertainty * feature.scale
    for identity in (i for i in model.identities if j in i.features):
        others = identity.features[identity.features != j]
        holed = _as_at_gaps(j, values, shown, seed)
        is_exact = ~np.isnan(holed[np.ix_(others, fitted.checked)]).any(axis=0)
        guesses[is_exact], uncertainty[is_exact] = truth[is_exact], 0
    return HeldOut(truth, guesses, uncertainty)


def _as_at_gaps(j: int, values: np.ndarray, shown: np.ndarray, seed: int) -> np.ndarray:
    """The sample as it looks where the feature is missing; `shown` itself if no different."""
    if not (companions := companion_gaps(np.isnan(values), j, values.shape[1], seed)):
        return shown
    holed = shown.copy()
    holed[j] = np.nan
    for k, mask in companions.items():
        holed[k, mask] = np.nan
    return holed


def _budgets(
    data: Data, names: dict[int, str], counts: np.ndarray, budget: Budget
) -> dict[int, Budget]:
    """The full effort for as many columns as the budget allows; for the rest, the linear model."""
    summaries = data.summaries(names.values())
    gaps = {j: summaries[name].missing for j, name in names.items()}
    budgets, spent = dict[int, Budget](), 0
    for j in sorted(gaps, key=lambda j: -gaps[j]):
        spent += max(int(counts[j]), _MIN_COST)
        allowed = _MAX_CELLS if gaps[j] or not any(gaps.values()) else _SPARE_CELLS
        is_affordable = spent <= allowed or not budgets or not budget.is_thrifty
        budgets[j] = budget if is_affordable else budget._replace(donors=0, rounds=0)
    return budgets
