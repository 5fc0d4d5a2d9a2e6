"""Little's test (1988) of whether gaps are completely at random, and the normal model behind it."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TypedDict

import numpy as np
from scipy.special import chdtrc, ndtri

from impute_dask.models.features import Feature, Features
from impute_dask.models.gaussian import Gaussian
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.profiling.census import Census
from impute_dask.profiling.relations import Predictor
from impute_dask.stats import significance
from impute_dask.table import numbers

_MAX_COLUMNS = 20
_MIN_OBSERVED = 30
_MIN_VARIED = 0.05
_MAX_SWEEPS, _TOLERANCE, _RIDGE = 100, 1e-4, 1e-4
_ROWS_FOR_PER_PATTERN_ROW = 1_000
SMALL_EFFECT = 0.1


class Little(TypedDict):
    statistic: float
    degrees: float
    p: float
    effect: float
    """Cohen's w, less what chance gives: 0.1 is small, 0.3 medium and 0.5 large."""
    rows: int
    columns: list[str]
    rejects: bool


def study(
    view: DatasetView,
    census: Census,
    predictors: Mapping[str, list[Predictor]],
    sets: Sequence[Sequence[str]],
) -> tuple[Little | None, dict[str, float]]:
    """The test, and for each number with gaps the share of its variance that others explain."""
    columns = _columns(view, census, predictors)
    names, values = list(columns), np.array(list(columns.values()))
    if len(names) < 2 or not np.isnan(values).any():
        return None, {}
    model = fit(values)
    partners = {name: members for members in sets for name in members}
    covariance, explained = model.covariance + _RIDGE * np.eye(len(names)), {}
    for j, name in enumerate(names):
        # Columns that go missing with it are of no help.
        at = [i for i, other in enumerate(names) if other not in partners.get(name, [name])]
        known = covariance[j, at] @ np.linalg.solve(covariance[np.ix_(at, at)], covariance[at, j])
        explained[name] = round(float(known / covariance[j, j]), 4)
    return test(values, model, names), explained


def fit(values: np.ndarray) -> Gaussian:
    """By EM. `values` has a row for each standardized column, with NaN for a gap."""
    features = Features([Feature(str(j), True) for j in range(len(values))])
    model = Gaussian.independent(features, np.arange(len(values)), np.ones(len(values), int))
    for _ in range(_MAX_SWEEPS):
        before, model = model, model.maximize(model.expect(values))
        if np.abs(model.covariance - before.covariance).max() < _TOLERANCE:
            break
    return model


def test(values: np.ndarray, model: Gaussian, names: list[str]) -> Little | None:
    """Adds up how far each pattern's means lie from the overall ones.

    Patterns of under a thousandth of the rows are left out, as one outlier would decide them.
    """
    is_seen, rows = ~np.isnan(values), values.shape[1]
    patterns = 2 ** np.arange(len(values)) @ is_seen
    _, example, index, sizes = np.unique(patterns, True, True, True)
    sums = np.array([np.bincount(index, np.nan_to_num(column)) for column in values])
    statistic, terms, covered = 0.0, 0, np.zeros(len(values))
    for k in np.flatnonzero(sizes >= rows // _ROWS_FOR_PER_PATTERN_ROW):
        at = np.flatnonzero(is_seen[:, example[k]])
        distance = sums[at, k] / sizes[k] - model.mean[at]
        covariance = model.covariance[np.ix_(at, at)] + _RIDGE * np.eye(len(at))
        statistic += float(sizes[k] * distance @ np.linalg.solve(covariance, distance))
        terms += len(at)
        covered[at] += sizes[k]
    # Each mean costs a degree, in so far as it was estimated from the patterns that count.
    degrees = float(terms - np.sum(covered / is_seen.sum(axis=1)))
    if degrees < 1:
        return None
    p, effect = float(chdtrc(degrees, statistic)), (max(statistic - degrees, 0) / rows) ** 0.5
    return {
        "statistic": round(statistic, 2),
        "degrees": round(degrees, 1),
        "p": p,
        "effect": round(effect, 4),
        "rows": rows,
        "columns": names,
        "rejects": p < significance.LEVEL and effect >= SMALL_EFFECT,
    }


def _columns(
    view: DatasetView, census: Census, predictors: Mapping[str, list[Predictor]]
) -> dict[str, np.ndarray]:
    """The numbers with most gaps, in turn with the best predictors of gaps and then the rest."""
    summaries = view.bound_model.model.summaries
    best = [found["column"] for own in predictors.values() for found in own]
    others = [name for name in [*best, *summaries] if not census.missing[name]]
    columns: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(n for pair in zip_longest(census.studied, others) for n in pair):
        if len(columns) == _MAX_COLUMNS:
            break
        is_usable = name in summaries and name not in census.gaps.rules
        if is_usable and view.columns[name].is_numeric:
            scores = _normal_scores(numbers.floats(census.sample[name]))
            columns |= {} if scores is None else {name: scores}
    return columns


def _normal_scores(values: np.ndarray) -> np.ndarray | None:
    """The test assumes normal columns, and ranks make them so. One that hardly varies cannot be."""
    is_seen = ~np.isnan(values)
    _, index, counts = np.unique(values[is_seen], return_inverse=True, return_counts=True)
    if len(index) < _MIN_OBSERVED or counts.max() > (1 - _MIN_VARIED) * len(index):
        return None
    scores = ndtri((np.cumsum(counts) - counts / 2) / len(index))[index]
    values[is_seen] = (scores - scores.mean()) / scores.std()
    return values
