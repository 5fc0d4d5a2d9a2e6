"""Compares new rows with the rows that a model was fitted on, column by column."""

import operator
from collections import Counter
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import pyarrow as pa

from impute_dask.stats import sentinels
from impute_dask.stats.summary import MIN_COMMON, Counts, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, find, is_present
from impute_dask.table.batch import Column, Kind
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text
from impute_dask.table.stored import stored

_BINS = 10
_ROWS_PER_BATCH = 4_096
_MAX_CODES = 20
"""Deciles are the convention for the stability index. The other two limits bound the cost."""

BinCountsJson = str
"""The `BinCounts` of each column, as JSON, since the driver holds one for each split."""


class BinCounts(TypedDict):
    """Some rows of one column, counted in the bins of its reference."""

    bins: list[int]
    new: int
    """The cells whose category the model never saw."""
    codes: dict[str, int]
    """Counts of the commonest such categories. For numbers, counts of 0 and of extreme values that
    look like sentinels."""
    expected: int
    """The structural gaps: those in groups that never observed the column."""


def empty_counts() -> BinCounts:
    return {"bins": [], "new": 0, "codes": {}, "expected": 0}


@stored("reference", "counts edges levels rare")
class Reference:
    """A column's distribution at fit: its deciles, or its commonest levels and the rest."""

    counts: np.ndarray
    edges: np.ndarray | None = None
    levels: pa.Array | None = None
    rare: np.ndarray | None = None
    """The sorted hashes of the rare levels, which tell them from new ones without naming them."""

    @classmethod
    def of(cls, column: Column, summary: Summary, sample: pa.Array) -> "Reference | None":
        if column.kind == Kind.CATEGORY and summary.levels and summary.observed:
            common, levels = summary.levels.common(), summary.levels
            order = np.argsort(-common.counts, kind="stable")
            bins = np.minimum(np.arange(len(order)), _BINS)
            counts = np.bincount(bins, common.counts[order], _BINS + 1).astype(float)
            counts[_BINS] += levels.counts.sum() - common.counts.sum()
            rare = levels.values.filter(levels.counts < MIN_COMMON)
            return cls(
                counts, None, common.values.take(order), np.sort(hash_rows([rare], len(rare)))
            )
        if column.kind != Kind.NUMBER or not len(values := np.sort(_finite(sample))):
            return None
        edges = np.unique(values[np.arange(1, _BINS) * len(values) // _BINS])
        ends = np.searchsorted(values, edges, "right")
        return cls(np.diff(ends, prepend=0, append=len(values)), edges)

    def count(self, array: pa.Array) -> BinCounts:
        if self.levels is None:
            assert self.edges is not None
            subsample = array.take(np.arange(0, len(array), max(len(array) // _ROWS_PER_BATCH, 1)))
            values = _finite(subsample)
            bins = np.bincount(np.searchsorted(self.edges, values), minlength=len(self.counts))
            ends = {values.min(initial=0), values.max(initial=0)}
            suspects = {0, *(end for end in ends if sentinels.is_sentinel_code(end, is_time=False))}
            cells = {f"{v:.15g}": int(np.count_nonzero(values == v)) for v in suspects}
            return empty_counts() | {"bins": bins.tolist(), "codes": dict(+Counter(cells))}
        positions = codes(array, self.levels)
        if self.rare is not None and len(self.rare):
            others = np.flatnonzero(positions < 0)
            is_rare = find(self.rare, hash_rows([array.take(others)], len(others))) >= 0
            positions = positions.copy()
            positions[others[is_rare]] = _BINS
        bins = np.bincount(np.clip(positions, -1, _BINS) + 1, minlength=_BINS + 2)
        if not (new := int(bins[0]) - array.null_count):
            return empty_counts() | {"bins": bins[1:].tolist()}
        unknown = Counts.of(array.filter((positions < 0) & is_present(array)))
        top = np.argsort(-unknown.counts, kind="stable")[:_MAX_CODES]
        texts = as_text(unknown.values.take(top)).to_pylist()
        cells = dict(zip(texts, unknown.counts[top].tolist(), strict=True))
        return empty_counts() | {"bins": bins[1:].tolist(), "new": new, "codes": cells}

    def instability(self, observed: BinCounts) -> float:
        """The population stability index, or 0 where chance alone could give as much."""
        now = np.array(observed["bins"])
        if not now.sum():
            return 0.0
        rows = 1 / (1 / now.sum() + 1 / self.counts.sum())
        p, q = (c / c.sum() + 0.5 / rows for c in (self.counts, now))
        index = float(np.sum((q - p) * np.log(q / p)))
        # Rows times the index is about chi-square with a degree of freedom per bin; 50 is p < 1e-6.
        return index if index * rows > 50 else 0.0


def merge(total: dict[str, BinCounts], more: Mapping[str, BinCounts]) -> None:
    for name, counts in more.items():
        if before := total.get(name):
            cells = Counter(before["codes"]) + Counter(counts["codes"])
            counts = {
                "bins": list(map(operator.add, before["bins"], counts["bins"])),
                "new": before["new"] + counts["new"],
                "codes": dict(cells.most_common(_MAX_CODES)),
                "expected": before["expected"] + counts["expected"],
            }
        total[name] = counts


def _finite(array: pa.Array) -> np.ndarray:
    return numbers.floats(array)[numbers.is_finite(array)]
