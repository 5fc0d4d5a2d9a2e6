"""Tests of the missingness mechanism, on the sample: are the gaps completely at random?

It finds columns that are missing together and columns that predict gaps, and runs Little's test.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtrc, ndtri

from impute_dask.models.features import Feature, Features
from impute_dask.models.gaussian import Gaussian
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.profiling.counts import GapCounts
from impute_dask.profiling.measurements import GapPredictor, LittleTest, MissingRate
from impute_dask.stats import significance
from impute_dask.stats.summary import FEW_LEVELS, Counts
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, is_present
from impute_dask.table.batch import Kind
from impute_dask.table.literals import as_text

# Rules of thumb, unless a source is given.
_TOGETHER = 0.8  # the least correlation between the gaps of columns that are missing together
_MIN_STRENGTH, _MAX_PREDICTORS = 0.005, 3
_MAX_RANGES, _FEW_NUMBERS = 10, 12
_GAPS_PER_BIN = 5  # Cochran's rule for the chi-square approximation
_MAX_COLUMNS, _MIN_OBSERVED, _MIN_VARIED = 20, 30, 0.05
_MAX_SWEEPS, _TOLERANCE, _RIDGE = 100, 1e-4, 1e-4
_RARE_PATTERN = 1_000  # one row in this many
_SMALL_EFFECT = 0.1  # Cohen's convention for w


def missing_together(counts: GapCounts) -> list[list[str]]:
    """Sets of columns whose gaps are linked by a high and significant correlation (phi)."""
    names, rows = counts.analysed, len(counts.sample)
    if len(names) < 2:
        return []
    masks = np.array([counts.sampled_gaps[name] for name in names], np.float32)
    both = (masks @ masks.T).astype(float)
    missing = np.diag(both)
    spread = np.sqrt(missing * (rows - missing))
    is_close = rows * both - np.outer(missing, missing) > _TOGETHER * np.outer(spread, spread)
    is_significant = significance.is_uneven(both, missing[:, None], missing, rows, len(names) ** 2)
    count, labels = connected_components(is_close & is_significant, directed=False)
    sets = ([names[j] for j in np.flatnonzero(labels == label)] for label in range(count))
    return [members for members in sets if len(members) > 1]


def gap_predictors(
    view: DatasetView, counts: GapCounts, sets: list[list[str]]
) -> dict[str, list[GapPredictor]]:
    """For each column, the others that best predict where its gaps are, by a G-test."""
    kinds, targets = (Kind.NUMBER, Kind.CATEGORY, Kind.TIME), counts.analysed
    names = [name for name in view.bound_model.model.summaries if view.columns[name].kind in kinds]
    if not targets or not names:
        return {}
    bins = [_Bins.of(counts.sample[name], view.columns[name].is_numeric) for name in names]
    starts, rows = np.cumsum([0, *map(len, bins)]), len(counts.sample)
    spans = list(map(slice, starts, starts[1:]))
    members = np.stack([b.index + s for b, s in zip(bins, starts, strict=False)], 1).ravel()
    one_hot = sparse.csc_array(
        (np.ones(len(members), np.float32), members, np.arange(rows + 1) * len(names)),
        shape=(starts[-1], rows),
    )
    all_gaps = one_hot @ np.stack([counts.sampled_gaps[n] for n in targets], 1).astype(np.float32)
    all_cells = one_hot @ np.ones(rows)
    partners, predictors = {name: members for members in sets for name in members}, {}
    for j, target in enumerate(targets):
        has_rule = target in counts.masks.rules
        cells = one_hot @ counts.sampled_cells[target].astype(float) if has_rule else all_cells
        gaps = all_gaps[:, j].astype(float)
        strengths = _strengths(gaps, cells, starts, len(targets) * len(names))
        ranked = np.argsort(-strengths, kind="stable")[: np.sum(strengths >= _MIN_STRENGTH)]
        others = [i for i in ranked if names[i] not in partners.get(target, [target])]
        predictors[target] = [
            _describe(names[i], bins[i], float(strengths[i]), gaps[spans[i]], cells[spans[i]])
            for i in others[:_MAX_PREDICTORS]
        ]
    return predictors


def normal_model_checks(
    view: DatasetView,
    counts: GapCounts,
    predictors: Mapping[str, list[GapPredictor]],
    sets: Sequence[Sequence[str]],
) -> tuple[LittleTest | None, dict[str, float]]:
    """Little's test and each numeric column's R², both from one multivariate normal model."""
    columns = _columns_to_test(view, counts, predictors)
    names, values = list(columns), np.array(list(columns.values()))
    if len(names) < 2 or not np.isnan(values).any():
        return None, {}
    model = fit_normal(values)
    partners = {name: members for members in sets for name in members}
    covariance, explained = model.covariance + _RIDGE * np.eye(len(names)), {}
    for j, name in enumerate(names):
        # Columns that are missing together with it cannot predict it.
        at = [i for i, other in enumerate(names) if other not in partners.get(name, [name])]
        slopes = np.linalg.solve(covariance[np.ix_(at, at)], covariance[at, j])
        explained[name] = round(float(covariance[j, at] @ slopes / covariance[j, j]), 4)
    return little_test(values, model, names), explained


def fit_normal(values: np.ndarray) -> Gaussian:
    """Fit by EM. `values` has a row for each standardized column, with NaN for a gap."""
    features = Features([Feature(str(j), True) for j in range(len(values))])
    model = Gaussian.independent(features, np.arange(len(values)), np.ones(len(values), int))
    for _ in range(_MAX_SWEEPS):
        before, model = model, model.maximize(model.expect(values))
        if np.abs(model.covariance - before.covariance).max() < _TOLERANCE:
            break
    return model


def little_test(values: np.ndarray, model: Gaussian, names: list[str]) -> LittleTest | None:
    """Little's (1988) MCAR test: the Mahalanobis distances of the pattern means from the mean.

    Patterns of under a thousandth of the rows are left out, as one outlier would decide them.
    """
    is_observed, rows = ~np.isnan(values), values.shape[1]
    patterns = 2 ** np.arange(len(values)) @ is_observed
    _, example, index, sizes = np.unique(patterns, True, True, True)
    sums = np.array([np.bincount(index, np.nan_to_num(column)) for column in values])
    statistic, terms, covered = 0.0, 0, np.zeros(len(values))
    for k in np.flatnonzero(sizes >= rows // _RARE_PATTERN):
        at = np.flatnonzero(is_observed[:, example[k]])
        distance = sums[at, k] / sizes[k] - model.mean[at]
        covariance = model.covariance[np.ix_(at, at)] + _RIDGE * np.eye(len(at))
        statistic += float(sizes[k] * distance @ np.linalg.solve(covariance, distance))
        terms += len(at)
        covered[at] += sizes[k]
    # Each mean costs a degree of freedom, to the extent that the included patterns estimated it.
    degrees = float(terms - np.sum(covered / is_observed.sum(axis=1)))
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
        "rejects": p < significance.LEVEL and effect >= _SMALL_EFFECT,
    }


@dataclass(frozen=True)
class _Bins:
    """A column cut into levels or deciles. The last bin holds its gaps."""

    index: np.ndarray
    values: pa.Array
    """The levels, or else the values at which all ranges but the first begin."""
    are_levels: bool

    @classmethod
    def of(cls, array: pa.Array, is_numeric: bool) -> "_Bins":
        levels = Counts.of(array)
        if is_numeric and len(levels.counts) > _FEW_NUMBERS:
            shares = np.arange(1, _MAX_RANGES) / _MAX_RANGES * levels.counts.sum()
            starts = np.searchsorted(np.cumsum(levels.counts), shares) + 1
            values = levels.values.take(np.unique(np.minimum(starts, len(levels.counts) - 1)))
            index = np.searchsorted(numbers.floats(values), numbers.floats(array), "right")
            return cls(np.where(is_present(array), index, len(values) + 1), values, False)
        values = levels.values.take(np.argsort(-levels.counts, kind="stable")[:FEW_LEVELS])
        index = codes(array, values) % (len(values) + 1)
        return cls(np.where(is_present(array), index, len(values) + 1), values, True)

    def __len__(self) -> int:
        return len(self.values) + 2

    def label(self, name: str, at: int) -> str:
        texts = as_text(self.values).to_pylist()
        if pa.types.is_floating(self.values.type):
            texts = [f"{float(text):.6g}" for text in texts]
        if at == len(texts) + 1:
            return f"{name} is missing"
        if self.are_levels:
            return f"{name}={texts[at]}" if at < len(texts) else f"{name} is a rare value"
        if at == len(texts):
            return f"{name} ≥ {texts[-1]}"
        return f"{texts[at - 1]} ≤ {name} < {texts[at]}" if at else f"{name} < {texts[0]}"


def _strengths(gaps: np.ndarray, cells: np.ndarray, starts: np.ndarray, tests: int) -> np.ndarray:
    """Bias-corrected Theil's U for each predictor; 0 unless its G-test is significant."""

    def by_predictor(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts[:-1])

    missing, rows = gaps[: starts[1]].sum(), cells[: starts[1]].sum()
    if not 0 < missing < rows:
        return np.zeros(len(starts) - 1)
    total_entropy = significance.entropy(missing, rows)
    g = np.maximum(2 * (total_entropy - by_predictor(significance.entropy(gaps, cells))), 0)
    degrees = np.maximum(by_predictor(cells > 0) - 1, 1)
    # Where a bin expects few gaps, G runs above chi-square, by up to about a fifth on average.
    is_sparse = (cells > 0) & (cells * min(missing, rows - missing) < _GAPS_PER_BIN * rows)
    p = chdtrc(degrees + 0.25 * by_predictor(is_sparse), g)
    return np.where(p < significance.LEVEL / tests, (g - degrees) / (2 * total_entropy), 0)


def _describe(
    name: str, bins: _Bins, strength: float, gaps: np.ndarray, cells: np.ndarray
) -> GapPredictor:
    """Describe a predictor by its bins with the highest and lowest standardized residual."""
    shares, overall = gaps / np.maximum(cells, 1), gaps.sum() / cells.sum()
    residuals = (shares - overall) * np.sqrt(cells)
    high, low = (
        MissingRate(where=bins.label(name, int(at)), share=float(shares[at]))
        for at in (residuals.argmax(), residuals.argmin())
    )
    return {"column": name, "strength": round(strength, 4), "highest": high, "lowest": low}


def _columns_to_test(
    view: DatasetView, counts: GapCounts, predictors: Mapping[str, list[GapPredictor]]
) -> dict[str, np.ndarray]:
    """The numeric columns with most gaps, alternating with the best predictors, then the rest."""
    summaries = view.bound_model.model.summaries
    best = [predictor["column"] for ranked in predictors.values() for predictor in ranked]
    others = [name for name in [*best, *summaries] if not counts.missing[name]]
    columns: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(n for pair in zip_longest(counts.analysed, others) for n in pair):
        if len(columns) == _MAX_COLUMNS:
            break
        is_usable = name in summaries and name not in counts.masks.rules
        if is_usable and view.columns[name].is_numeric:
            scores = _normal_scores(numbers.floats(counts.sample[name]))
            columns |= {} if scores is None else {name: scores}
    return columns


def _normal_scores(values: np.ndarray) -> np.ndarray | None:
    """Rank-based normal scores, since the test assumes normality. None if nearly constant."""
    is_observed = ~np.isnan(values)
    _, index, counts = np.unique(values[is_observed], return_inverse=True, return_counts=True)
    if len(index) < _MIN_OBSERVED or counts.max() > (1 - _MIN_VARIED) * len(index):
        return None
    scores = ndtri((np.cumsum(counts) - counts / 2) / len(index))[index]
    values[is_observed] = (scores - scores.mean()) / scores.std()
    return values
