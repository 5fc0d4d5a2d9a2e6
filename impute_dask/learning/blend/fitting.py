"""Fits a table's blends on a bounded sample, one task for each column."""

from functools import partial

import numpy as np

from impute_dask.learning.blend.column_fitting import FOLDS, ColumnFit, Effort, Fitted
from impute_dask.learning.blend.evidence import Evidence, knots_of
from impute_dask.learning.blend.model import Blend
from impute_dask.learning.features import Features
from impute_dask.learning.gaussian.linear import Linear
from impute_dask.learning.held_out import HeldOut, companion_gaps
from impute_dask.learning.identities.finding import find_identities
from impute_dask.statistics.data import Data
from impute_dask.table.hashing import seed_of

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


def fit_blend(data: Data, rows: int, effort: Effort) -> tuple[Blend | None, dict[str, HeldOut]]:
    """The model, and how it did on cells that it had not seen."""
    features, sample = Features.sampled(data, rows)
    values = features.matrix(sample)
    values = values.take(np.random.default_rng(data.seed).permutation(len(sample)), axis=1)
    counts = np.sum(values == values, axis=1)
    targets = [j for j in features.positions(data.targets) if counts[j] >= _LEAST_VALUES]
    if not targets:
        return None, {}
    linear = Linear.on_sample(features, values, data.seed, sweeps=20, tolerance=0.005)
    knots = knots_of(features, values)
    predictors = {j: linear.related[j][:_MOST_PREDICTORS] for j in targets}
    model = Blend(linear, find_identities(linear, values, data), knots, predictors, {})

    shown = np.where(features.predicts[:, None], values, np.nan)
    folds = np.arange(len(sample)) % FOLDS
    crossed = data.spread(
        lambda b: b.cross_guesses(values, shown, folds).astype(np.float32), linear.blocks
    )
    guesses = np.concatenate(crossed, axis=2)
    efforts = _efforts(data, {j: features[j].name for j in targets}, counts, effort)
    evidence = Evidence(linear, knots, shown, guesses)
    fit = partial(_fit_column, model, values, shown, evidence, folds, data.seed)
    trials = {}
    for j, fitted in zip(efforts, data.spread(fit, list(efforts.items())), strict=True):
        model.columns[j] = fitted.blend
        trials[features[j].name] = _trial(model, j, values, shown, fitted, data.seed)
    return model, trials


def _fit_column(
    model: Blend,
    values: np.ndarray,
    shown: np.ndarray,
    evidence: Evidence,
    folds: np.ndarray,
    seed: int,
    job: tuple[int, Effort],
) -> Fitted:
    (j, effort), features = job, model.linear.features
    is_affordable = effort.donors or effort.rounds or len(features) <= _MOST_RECOMPLETED
    if is_affordable and (holed := _as_at_gaps(j, values, shown, seed)) is not shown:
        evidence = Evidence(model.linear, model.knots, holed)
    at = np.flatnonzero(values[j] == values[j])
    classes = 0 if features[j].levels is None else max(int(values[j, at].max()) + 1, 2)
    at = at[: _MOST_PROBABILITIES // max(classes, 1)]
    outcome = features[j].standard(values[j, at]).astype(np.float32)
    predictors, seed = model.predictors[j], seed_of(seed, features[j].name)
    shown_to = (
        predictors if wanted else predictors[:0] for wanted in (effort.rounds, effort.donors)
    )
    rows, is_category = evidence.rows(j, at, *shown_to), features.is_category[predictors]
    fitted = ColumnFit(rows, outcome, classes, is_category, folds[at], effort, seed).run()
    return fitted._replace(checked=at[fitted.checked])


def _trial(
    model: Blend, j: int, values: np.ndarray, shown: np.ndarray, fitted: Fitted, seed: int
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
