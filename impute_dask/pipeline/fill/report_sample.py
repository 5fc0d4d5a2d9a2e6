"""The report sample: some cells before and after filling, taken in the fill pass.

`measure` aggregates it into histograms, variances and correlations, in which no single row shows.
The limits below are rules of thumb that keep the sample cheap and the report readable.
"""

import base64
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pyarrow as pa

from impute_dask.io.dataset import Dataset
from impute_dask.io.manifest import DistributionComparison, FillEffects
from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, concat, from_buffer, is_present
from impute_dask.table.batch import Kind
from impute_dask.table.edits import AuditRecords, Changes
from impute_dask.table.hashing import seed_of, uniform
from impute_dask.table.literals import as_text

_POINTS, _ROWS_PER_POINT = 64, 64
_MAX_SAMPLED_COLUMNS, _MAX_PARTNERS, _MAX_EXTRA_COLUMNS = 24, 8, 4
_MAX_LEVELS, _MIN_ROWS_PER_LEVEL = 7, 5
_CHEAP_ROWS = 100_000
"""Up to here, columns are decoded for their correlations although no step reads them."""

_MAX_COLUMNS = 24
_MAX_BINS = 30
_MAX_PAIRS = 12
_MIN_PAIRED_ROWS = 10
_TAIL = 0.005
_LARGEST = 1e150
"""Beyond this a square overflows. Such values are left out, like infinite ones."""
Weighted = tuple[np.ndarray, np.ndarray]


class ReportSample(TypedDict):
    """Some rows of one batch."""

    columns: list[str]
    cells: str
    """For each column: the rows before, the rows after, and as many of the batch's fills."""
    weight: float
    fill_weights: list[float]
    """How many of the dataset's rows one row here stands for, and how many fills one fill."""


@dataclass(frozen=True)
class ReportSampler:
    quotas: dict[int, tuple[int, float]]
    """By a batch's first ordinal: the rows to take, and how many rows they stand for."""
    columns: list[str]
    levels: dict[str, pa.Array | None]
    """The levels of each column that can be plotted. None for a number."""
    seed: int

    @classmethod
    def of(cls, dataset: Dataset, bound_model: BoundModel) -> "ReportSampler":
        model, dropped = bound_model.model, set(bound_model.model.dropped_columns)
        levels = {
            name: _shown_levels(model, name)
            for name, summary in model.summaries.items()
            if name in bound_model.types
            and name not in dropped
            and (
                model.columns[name].kind == Kind.NUMBER
                or (model.columns[name].kind == Kind.CATEGORY and summary.levels is not None)
            )
        }
        filled = [n for n in levels if n in model.filled_columns and not bound_model.is_gapless(n)]
        filled.sort(key=lambda name: -model.summaries[name].missing)
        del filled[_MAX_SAMPLED_COLUMNS:]
        read = {name for step in model.steps for name in step.inputs}
        is_cheap = dataset.rows <= _CHEAP_ROWS or not bound_model.is_surveyed
        partners = [
            name
            for name, shown in levels.items()
            if shown is None and name not in filled and (is_cheap or name in read)
        ]
        seed = seed_of(model.seed, "glimpse")
        return cls(_quotas(dataset, seed), filled + partners[:_MAX_PARTNERS], levels, seed)

    def take(self, imputer: BatchImputer, changes: Changes) -> list[ReportSample]:
        if imputer.raw.first not in self.quotas or not imputer.raw.rows:
            return []
        (count, represented), fills = self.quotas[imputer.raw.first], changes.fills()
        jitter = uniform(np.arange(count) + imputer.raw.first, self.seed)
        rows = _stratified(imputer.raw.rows, jitter)
        sizes = Counter({name: sum(len(p.rows) for p in parts) for name, parts in fills.items()})
        # New data can have its gaps in other columns than the model saw.
        others = [n for n, _ in sizes.most_common() if n in self.levels and n not in self.columns]
        names = self.columns + others[:_MAX_EXTRA_COLUMNS]
        if not names:
            return []
        cells, indices = np.full((len(names), 3, len(rows)), np.nan), from_buffer(rows, pa.int64())
        for name, (before, after, fill_values) in zip(names, cells, strict=True):
            before[:] = after[:] = self._encode(name, imputer.as_read(name).take(indices))
            if sizes[name]:
                self._add_fills(name, fills[name], rows, jitter[: len(rows)], after, fill_values)
        if changes.keep is not None:
            cells[:, 1, ~changes.keep[rows]] = np.nan
        scale = represented / imputer.raw.rows
        return [
            {
                "columns": names,
                "cells": base64.b64encode(cells.tobytes()).decode(),
                "weight": represented / len(rows),
                "fill_weights": [scale * max(sizes[name] / len(rows), 1) for name in names],
            }
        ]

    def _add_fills(
        self,
        name: str,
        parts: list[AuditRecords],
        rows: np.ndarray,
        jitter: np.ndarray,
        after: np.ndarray,
        fill_values: np.ndarray,
    ) -> None:
        """Fills are sampled apart from the rows, among which a rare gap would hardly show."""
        filled = np.concatenate([part.rows for part in parts]) if parts[1:] else parts[0].rows
        order = np.argsort(filled, kind="stable") if parts[1:] else None
        at = np.minimum(np.searchsorted(filled, rows, sorter=order), len(filled) - 1)
        at = at if order is None else order[at]
        is_hit, sampled = filled[at] == rows, _stratified(len(filled), jitter)
        wanted = from_buffer(np.concatenate([sampled, at[is_hit]]), pa.int64())
        values = self._encode(name, concat([part.values for part in parts]).take(wanted))
        fill_values[: len(sampled)], after[is_hit] = values[: len(sampled)], values[len(sampled) :]

    def _encode(self, name: str, array: pa.Array) -> np.ndarray:
        """Numbers, or positions among the shown levels with -1 for the others. NaN is a gap."""
        if (levels := self.levels[name]) is None:
            return numbers.floats(array)
        return np.where(is_present(array), codes(array, levels), np.nan)


def measure(samples: Sequence[ReportSample], model: Model) -> FillEffects:
    names = dict.fromkeys(name for sample in samples for name in sample["columns"])
    position, parts = {name: j for j, name in enumerate(names)}, list(map(_decode_cells, samples))
    rows, start = sum(part.shape[2] for part in parts), 0
    cells, fill_weights = np.full((len(names), 3, rows), np.nan), np.zeros((len(names), rows))
    weights = np.zeros(rows)
    for sample, part in zip(samples, parts, strict=True):
        at, block = [position[n] for n in sample["columns"]], slice(start, start + part.shape[2])
        cells[at, :, block], weights[block], start = part, sample["weight"], block.stop
        fill_weights[at, block] = np.array(sample["fill_weights"])[:, None]
    cells[np.abs(cells) > _LARGEST] = np.nan

    fills = np.sum(fill_weights * ~np.isnan(cells[:, 2]), axis=1)
    columns: dict[str, DistributionComparison] = {}
    for name in sorted(names, key=lambda name: -fills[position[name]])[:_MAX_COLUMNS]:
        before, after, fill_values = cells[position[name]]
        observed = _present(before, weights)
        filled = _present(fill_values, fill_weights[position[name]])
        if not (len(observed[0]) and len(filled[0])):
            continue
        if (levels := _shown_levels(model, name)) is not None:
            columns[name] = _by_level(levels, observed, filled)
            continue
        columns[name] = _by_bin(observed, filled)
        if (variance := _variance(*observed)) and len((kept := _present(after, weights))[0]):
            columns[name]["variance_kept"] = round(_variance(*kept) / variance, 4)

    numeric = [name for name in names if model.columns[name].is_numeric]
    at = [position[name] for name in numeric]
    pairs = _changed_correlations(cells[at, 0], cells[at, 1], weights) if numeric else []
    moved = [(numeric[i], numeric[j], old, new) for i, j, old, new in pairs]
    return {"rows": rows, "columns": columns, "correlations": moved}


def _present(values: np.ndarray, weights: np.ndarray) -> Weighted:
    known = ~np.isnan(values)
    return values[known], weights[known] / (weights[known].sum() or 1)


def _variance(values: np.ndarray, shares: np.ndarray) -> float:
    values = values - values[0]
    return float(shares @ (values - shares @ values) ** 2)


def _shares(bins: np.ndarray, shares: np.ndarray, count: int) -> list[float]:
    return np.bincount(bins.astype(np.intp), shares, count).round(4).tolist()


def _by_level(levels: pa.Array, observed: Weighted, filled: Weighted) -> DistributionComparison:
    labels = as_text(levels).to_pylist()
    labels += ["(others)"] * int(min(observed[0].min(), filled[0].min()) < 0)
    old, new = (_shares(bins % len(labels), w, len(labels)) for bins, w in (observed, filled))
    return {"observed": old, "filled": new, "levels": labels}


def _by_bin(observed: Weighted, filled: Weighted) -> DistributionComparison:
    """Bins of a round width, over all but the far tails."""
    ordered = [np.sort(values) for values, _ in (observed, filled)]
    low = min(float(values[int(_TAIL * len(values))]) for values in ordered)
    high = max(float(values[-1 - int(_TAIL * len(values))]) for values in ordered)
    wanted = min(max(2 * len(ordered[0]) ** 0.5, 8), _MAX_BINS)
    width = max((high - low) / wanted, abs(high) * 1e-12, 1e-300) if high > low else abs(high) or 1
    if all((values == np.rint(values)).all() for values in ordered):
        width = max(width, 1)
    unit = 10.0 ** math.floor(math.log10(width))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= width)
    start = math.floor(low / step) * step
    count = max(int((high - start) / step), 0) + 1
    old, new = (
        _shares(np.clip((values - start) / step + 1e-9, 0, count - 1), shares, count)
        for values, shares in (observed, filled)
    )
    return {"observed": old, "filled": new, "start": start, "step": step}


def _changed_correlations(
    before: np.ndarray, after: np.ndarray, weights: np.ndarray
) -> list[tuple[int, int, float, float]]:
    old, new = _correlations(before, weights), _correlations(after, weights)
    moves = np.triu(np.nan_to_num(np.abs(new - old)), 1)
    largest = (divmod(int(k), len(moves)) for k in np.argsort(-moves, None)[:_MAX_PAIRS])
    return [
        (i, j, round(float(old[i, j]), 4), round(float(new[i, j]), 4))
        for i, j in largest
        if moves[i, j] > 1e-6
    ]


def _correlations(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighted Pearson correlations, each over the rows that have both columns."""
    known = ~np.isnan(values)
    first = values[np.arange(len(values)), known.argmax(axis=1), None]
    x, has = np.where(known, values - first, 0), known.astype(float)
    with np.errstate(all="ignore"):
        weighted, total = x * weights, (has * weights) @ has.T
        means, squares = weighted @ has.T / total, (weighted * x) @ has.T / total
        variances = squares - means**2
        spreads = np.sqrt(np.where(variances > 1e-12 * squares, variances, np.nan))
        r = (weighted @ x.T / total - means * means.T) / (spreads * spreads.T)
    return np.where(has @ has.T >= _MIN_PAIRED_ROWS, np.clip(r, -1, 1), np.nan)


def _decode_cells(sample: ReportSample) -> np.ndarray:
    return np.frombuffer(base64.b64decode(sample["cells"])).reshape(len(sample["columns"]), 3, -1)


def _shown_levels(model: Model, name: str) -> pa.Array | None:
    """A category's commonest levels. A rare one could single a person out, and is not named."""
    levels = model.summaries[name].levels
    if model.columns[name].is_numeric or levels is None:
        return None
    commonest = np.argsort(-levels.counts, kind="stable")[:_MAX_LEVELS]
    return levels.values.take(commonest[levels.counts[commonest] >= _MIN_ROWS_PER_LEVEL])


def _stratified(length: int, jitter: np.ndarray) -> np.ndarray:
    """Stratified sampling: one position in each of `len(jitter)` equal strata, or else all."""
    if length <= len(jitter):
        return np.arange(length)
    edges = np.arange(len(jitter) + 1) * length // len(jitter)
    return edges[:-1] + (jitter * np.diff(edges)).astype(np.int64)


def _quotas(dataset: Dataset, seed: int) -> dict[int, tuple[int, float]]:
    """With few batches, all are sampled. With many, those are that a stratified sample of rows
    falls in, so that the cost does not grow with the number of files."""
    spans = [(s.file.first + span.start, span.rows) for s in dataset.splits for span in s.spans]
    total = dataset.rows or 1
    if len(spans) <= _POINTS:
        share = min(_POINTS * _ROWS_PER_POINT / total, 1)
        return {
            first: (max(round(n * share), min(n, _ROWS_PER_POINT)), n) for first, n in spans if n
        }
    points = _stratified(dataset.rows, uniform(np.arange(_POINTS), seed))
    hits = Counter(np.searchsorted(np.cumsum([n for _, n in spans]), points, "right").tolist())
    return {spans[i][0]: (n * _ROWS_PER_POINT, n * total / len(points)) for i, n in hits.items()}
