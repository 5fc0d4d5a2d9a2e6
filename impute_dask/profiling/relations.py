"""What goes with a gap, in the sample: other columns' values, and other columns' gaps."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtrc

from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.profiling.census import Census
from impute_dask.stats import significance
from impute_dask.stats.summary import FEW_LEVELS, Counts
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, is_present
from impute_dask.table.batch import Kind
from impute_dask.table.literals import as_text

_TOGETHER = 0.8
"""The least correlation between the gaps of two columns that go missing together."""
_MIN_STRENGTH = 0.005
_MAX_PREDICTORS = 3
_MAX_RANGES, _FEW_NUMBERS = 10, 12
_GAPS_PER_BIN = 5


class Rate(TypedDict):
    where: str
    share: float


class Predictor(TypedDict):
    column: str
    strength: float
    """The share of the uncertainty about a gap that this column removes (Theil's U)."""
    highest: Rate
    lowest: Rate


def together(census: Census) -> list[list[str]]:
    """Sets of columns that are mostly missing in the same rows."""
    names, rows = census.studied, len(census.sample)
    if len(names) < 2:
        return []
    masks = np.array([census.sampled_gaps[name] for name in names], np.float32)
    both = (masks @ masks.T).astype(float)
    own = np.diag(both)
    spread = np.sqrt(own * (rows - own))
    is_close = rows * both - np.outer(own, own) > _TOGETHER * np.outer(spread, spread)
    is_real = significance.is_uneven(both, own[:, None], own, rows, len(names) ** 2)
    count, labels = connected_components(is_close & is_real, directed=False)
    sets = ([names[j] for j in np.flatnonzero(labels == label)] for label in range(count))
    return [members for members in sets if len(members) > 1]


@dataclass(frozen=True)
class _Bins:
    """A column cut into levels or ranges. The last bin holds its gaps."""

    index: np.ndarray
    values: pa.Array
    """The levels, or else the values at which all ranges but the first begin."""
    are_levels: bool

    @classmethod
    def of(cls, array: pa.Array, is_numeric: bool) -> "_Bins":
        found = Counts.of(array)
        if is_numeric and len(found.counts) > _FEW_NUMBERS:
            shares = np.arange(1, _MAX_RANGES) / _MAX_RANGES * found.counts.sum()
            starts = np.searchsorted(np.cumsum(found.counts), shares) + 1
            values = found.values.take(np.unique(np.minimum(starts, len(found.counts) - 1)))
            index = np.searchsorted(numbers.floats(values), numbers.floats(array), "right")
            return cls(np.where(is_present(array), index, len(values) + 1), values, False)
        values = found.values.take(np.argsort(-found.counts, kind="stable")[:FEW_LEVELS])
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


def predictors(
    view: DatasetView, census: Census, sets: list[list[str]]
) -> dict[str, list[Predictor]]:
    """For each column, the others that tell most about where its gaps are, by a G-test."""
    kinds, targets = (Kind.NUMBER, Kind.CATEGORY, Kind.TIME), census.studied
    names = [name for name in view.bound_model.model.summaries if view.columns[name].kind in kinds]
    if not targets or not names:
        return {}
    bins = [_Bins.of(census.sample[name], view.columns[name].is_numeric) for name in names]
    starts, rows = np.cumsum([0, *map(len, bins)]), len(census.sample)
    members = np.stack([b.index + s for b, s in zip(bins, starts, strict=False)], 1).ravel()
    one_hot = sparse.csc_array(
        (np.ones(len(members), np.float32), members, np.arange(rows + 1) * len(names)),
        shape=(starts[-1], rows),
    )
    all_gaps = one_hot @ np.stack([census.sampled_gaps[n] for n in targets], 1).astype(np.float32)
    all_cells = one_hot @ np.ones(rows)
    partners, found = {name: members for members in sets for name in members}, {}
    for j, target in enumerate(targets):
        is_ruled = target in census.gaps.rules
        cells = one_hot @ census.sampled_cells[target].astype(float) if is_ruled else all_cells
        gaps = all_gaps[:, j].astype(float)
        strengths = _strengths(gaps, cells, starts, len(targets) * len(names))
        ranked = np.argsort(-strengths, kind="stable")[: np.sum(strengths >= _MIN_STRENGTH)]
        others = [i for i in ranked if names[i] not in partners.get(target, [target])]
        found[target] = [
            _described(names[i], bins[i], float(strengths[i]), gaps[at], cells[at])
            for i in others[:_MAX_PREDICTORS]
            for at in [slice(starts[i], starts[i + 1])]
        ]
    return found


def _strengths(gaps: np.ndarray, cells: np.ndarray, starts: np.ndarray, tests: int) -> np.ndarray:
    """Theil's U for each predictor, less what chance gives; 0 unless it is beyond chance."""

    def each(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts[:-1])

    missing, rows = gaps[: starts[1]].sum(), cells[: starts[1]].sum()
    if not 0 < missing < rows:
        return np.zeros(len(starts) - 1)
    whole = significance.entropy(missing, rows)
    g = np.maximum(2 * (whole - each(significance.entropy(gaps, cells))), 0)
    degrees = np.maximum(each(cells > 0) - 1, 1)
    # Where a bin expects few gaps, G runs above chi-square, by up to about a fifth on average.
    is_thin = (cells > 0) & (cells * min(missing, rows - missing) < _GAPS_PER_BIN * rows)
    p = chdtrc(degrees + 0.25 * each(is_thin), g)
    return np.where(p < significance.LEVEL / tests, (g - degrees) / (2 * whole), 0)


def _described(
    name: str, bins: _Bins, strength: float, gaps: np.ndarray, cells: np.ndarray
) -> Predictor:
    """Names the two bins that lie most surely above and below the usual share of gaps."""
    shares, usual = gaps / np.maximum(cells, 1), gaps.sum() / cells.sum()
    surprise = (shares - usual) * np.sqrt(cells)
    high, low = (
        Rate(where=bins.label(name, int(at)), share=float(shares[at]))
        for at in (surprise.argmax(), surprise.argmin())
    )
    return {"column": name, "strength": round(strength, 4), "highest": high, "lowest": low}
