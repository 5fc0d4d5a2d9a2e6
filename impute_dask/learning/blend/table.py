"""The blends of all of a table's columns, fitted on a bounded sample, one task for each column."""

from functools import partial
from typing import Any

import numpy as np

from impute_dask.learning.blend.column import ColumnBlend, Rows
from impute_dask.learning.blend.fitting import FOLDS, ColumnFit, Effort, Fitted
from impute_dask.learning.features import Features, rows_with
from impute_dask.learning.gaussian.linear import Linear
from impute_dask.learning.held_out import HeldOut, companion_gaps
from impute_dask.learning.identities.finding import find_identities
from impute_dask.learning.identities.identity import Identity, derive, named, reconcile
from impute_dask.statistics.data import Data
from impute_dask.table.batch import Batch
from impute_dask.table.edits import Fill
from impute_dask.table.hashing import seed_of
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, fan_out

_MOST_PREDICTORS = 40
_MOST_CELLS = 500_000
"""Rows x columns that get neighbours and trees. The columns with the most gaps come first."""
_LEAST_COST = 5_000
"""In cells: what a column costs however few rows it has."""
_SPARE_CELLS = 100_000
"""Columns without gaps get them only within so many cells, or if no column has a gap."""
_MOST_PROBABILITIES = 4_000_000
_MOST_RECOMPLETED = 200
_LEAST_VALUES = 5
_KNOTS = 65
_ROWS_AT_ONCE = 32_768
_GAPS_AT_ONCE = 2048


@stored("blend")
class Blend:
    linear: Linear
    identities: list[Identity]
    knots: np.ndarray
    """Each feature's quantiles, by which neighbours rank its values."""
    predictors: dict[int, np.ndarray]
    columns: dict[int, ColumnBlend]

    @classmethod
    def fit(
        cls, data: Data, rows: int, effort: Effort
    ) -> tuple["Blend | None", dict[str, HeldOut]]:
        """The model, and how it did on cells that it had not seen."""
        features, sample = Features.sampled(data, rows)
        values = features.matrix(sample)
        values = values.take(np.random.default_rng(data.seed).permutation(len(sample)), axis=1)
        counts = np.sum(values == values, axis=1)
        targets = [j for j in features.positions(data.targets) if counts[j] >= _LEAST_VALUES]
        if not targets:
            return None, {}
        linear = Linear.on_sample(features, values, data.seed, sweeps=20, tolerance=0.005)
        knots = np.array(
            [_knots(f.standard(v)) for f, v in zip(features.members, values, strict=True)]
        )
        predictors = {j: linear.related[j][:_MOST_PREDICTORS] for j in targets}
        model = cls(linear, find_identities(linear, values, data), knots, predictors, {})

        shown = np.where(features.predicts[:, None], values, np.nan)
        folds = np.arange(len(sample)) % FOLDS
        crossed = data.spread(
            lambda b: b.cross_guesses(values, shown, folds).astype(np.float32), linear.blocks
        )
        guesses = np.concatenate(crossed, axis=2)
        efforts = _efforts(data, {j: features[j].name for j in targets}, counts, effort)
        known = *model._standard(shown), *guesses
        fit = partial(model._fit_column, values, shown, known, folds, data.seed)
        trials = {}
        for j, fitted in zip(efforts, data.spread(fit, list(efforts.items())), strict=True):
            model.columns[j] = fitted.blend
            trials[features[j].name] = model._trial(j, values, shown, fitted, data.seed)
        return model, trials

    def fills(self, batch: Batch) -> list[Fill]:
        features = self.linear.features
        values, gaps = features.evidence(batch)
        gaps = {j: wanted for j, wanted in gaps.items() if j in self.columns}
        rows, position = rows_with(gaps, len(batch))
        places = {j: position[wanted] for j, wanted in gaps.items()}
        found = {j: np.empty((2, len(wanted))) for j, wanted in gaps.items()}
        for part in blocks(len(rows), _ROWS_AT_ONCE):
            inside = {j: (at >= part.start) & (at < part.stop) for j, at in places.items()}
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
        known = self._known(values)
        answers, uncertainty = values.copy(), np.zeros(values.shape)
        derive(self.identities, answers)
        is_open = np.isnan(answers)
        bound = {int(j) for identity in self.identities for j in identity.features}
        # An identity ties gaps together, whether or not the step fills them all.
        gaps = gaps | {j: np.flatnonzero(is_open[j]) for j in bound}

        def predict(job: tuple[int, np.ndarray]) -> None:
            j, at = job
            if j in self.columns:
                guess, spread = self.columns[j].predict(self._rows(j, known, at))
            else:
                guess, spread = (part[at, linear.spans[j].start] for part in known[2:])
            answers[j, at], uncertainty[j, at] = (
                features[j].natural(guess),
                spread * features[j].scale,
            )

        fan_out(
            predict, [(j, at[p]) for j, at in gaps.items() for p in blocks(len(at), _GAPS_AT_ONCE)]
        )
        reconcile(self.identities, answers, uncertainty)
        return answers, uncertainty

    def _known(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        completed, errors = self.linear.complete_with_errors(values, np.arange(values.shape[1]))
        return *self._standard(values), (completed + self.linear.mean).astype(np.float32), errors

    def _standard(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The matrix in standard deviations, and in ranks from 0 to 1. Codes stay as they are."""
        standard, ranks = np.empty((2, *values.shape), np.float32)
        for j, feature in enumerate(self.linear.features.members):
            standard[j] = ranks[j] = np.clip(feature.standard(values[j]), -1e30, 1e30)
            if feature.levels is None:
                knots, first, ties = np.unique(self.knots[j], return_index=True, return_counts=True)
                ranks[j] = np.interp(standard[j], knots, (first + ties / 2) / _KNOTS)
        return standard, ranks

    def _rows(self, j: int, known: tuple[np.ndarray, ...], at: np.ndarray) -> Rows:
        expectations, errors = known[2:]
        cells = (self.predictors[j] * known[0].shape[1])[:, None] + at
        standard, ranks = (part.take(cells).T for part in known[:2])
        span = self.linear.spans[j]
        return Rows(standard, ranks, expectations[at, span], errors[at, span.start])

    def _fit_column(
        self,
        values: np.ndarray,
        shown: np.ndarray,
        known: tuple[np.ndarray, ...],
        folds: np.ndarray,
        seed: int,
        job: tuple[int, Effort],
    ) -> Fitted:
        (j, effort), features = job, self.linear.features
        is_affordable = effort.donors or effort.rounds or len(features) <= _MOST_RECOMPLETED
        if is_affordable and (holed := _as_at_gaps(j, values, shown, seed)) is not shown:
            known = self._known(holed)
        at = np.flatnonzero(values[j] == values[j])
        classes = 0 if features[j].levels is None else max(int(values[j, at].max()) + 1, 2)
        at = at[: _MOST_PROBABILITIES // max(classes, 1)]
        outcome = features[j].standard(values[j, at]).astype(np.float32)
        is_category, seed = (
            features.is_category[self.predictors[j]],
            seed_of(seed, features[j].name),
        )
        fitted = ColumnFit(
            self._rows(j, known, at), outcome, classes, is_category, folds[at], effort, seed
        ).run()
        return fitted._replace(checked=at[fitted.checked])

    def _trial(
        self, j: int, values: np.ndarray, shown: np.ndarray, fitted: Fitted, seed: int
    ) -> HeldOut:
        feature, truth = self.linear.features[j], values[j, fitted.checked]
        guesses, uncertainty = feature.natural(fitted.guesses), fitted.uncertainty * feature.scale
        for identity in (i for i in self.identities if j in i.features):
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


def _knots(standard: np.ndarray) -> np.ndarray:
    seen = standard[standard == standard].astype(np.float32)
    return np.quantile(seen if len(seen) else [0], np.linspace(0, 1, _KNOTS), method="nearest")


def _efforts(
    data: Data, names: dict[int, str], counts: np.ndarray, effort: Effort
) -> dict[int, Effort]:
    """The full effort for as many columns as the budget allows; for the rest, the linear model."""
    summaries = data.summaries(names.values())
    gaps = {j: summaries[name].missing for j, name in names.items()}
    efforts, spent = dict[int, Effort](), 0
    for j in sorted(gaps, key=lambda j: -gaps[j]):
        spent += max(int(counts[j]), _LEAST_COST)
        budget = _MOST_CELLS if gaps[j] or not any(gaps.values()) else _SPARE_CELLS
        is_affordable = spent <= budget or not efforts or not effort.is_thrifty
        efforts[j] = effort if is_affordable else effort._replace(donors=0, rounds=0)
    return efforts
