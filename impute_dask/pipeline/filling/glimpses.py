"""A small sample of cells before and after, taken in the fill pass for the report."""

import base64
from collections import Counter
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pyarrow as pa

from impute_dask.pipeline.editing.sheet import Sheet
from impute_dask.pipeline.fitted.model import Model
from impute_dask.pipeline.fitted.program import Program
from impute_dask.storage.reading.dataset import Dataset
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, concat, from_slots, is_present
from impute_dask.table.changes import Changes, Records
from impute_dask.table.column import Kind
from impute_dask.table.hashing import seed_of, uniform

_POINTS, _ROWS_A_POINT = 64, 64
_MOST_COLUMNS, _MOST_PARTNERS, _MOST_SURPRISES = 24, 8, 4
_MOST_LEVELS, _LEAST_OF_A_LEVEL = 7, 5
_CHEAP_ROWS = 100_000
"""Up to here, columns are decoded for their correlations although no step reads them."""


class Glimpse(TypedDict):
    """Some rows of one batch."""

    columns: list[str]
    cells: str
    """For each column: the rows before, the rows after, and as many of the batch's fills."""
    weight: float
    fill_weights: list[float]
    """How many of the dataset's rows one row here stands for, and how many fills one fill."""


def cells_of(glimpse: Glimpse) -> np.ndarray:
    return np.frombuffer(base64.b64decode(glimpse["cells"])).reshape(len(glimpse["columns"]), 3, -1)


def shown_levels(model: Model, name: str) -> pa.Array | None:
    """A category's commonest levels. A rare one could single a person out, and is not named."""
    levels = model.summaries[name].levels
    if model.columns[name].is_numeric or levels is None:
        return None
    commonest = np.argsort(-levels.counts, kind="stable")[:_MOST_LEVELS]
    return levels.values.take(commonest[levels.counts[commonest] >= _LEAST_OF_A_LEVEL])


@dataclass(frozen=True)
class Glimpser:
    quotas: dict[int, tuple[int, float]]
    """By a batch's first ordinal: the rows to take, and how many rows they stand for."""
    columns: list[str]
    levels: dict[str, pa.Array | None]
    """For every column that can be pictured. None for a number."""
    seed: int

    @classmethod
    def of(cls, dataset: Dataset, program: Program) -> "Glimpser":
        model, dropped = program.model, set(program.model.dropped_columns)
        levels = {
            name: shown_levels(model, name)
            for name, summary in model.summaries.items()
            if name in program.types
            and name not in dropped
            and (
                model.columns[name].kind == Kind.NUMBER
                or (model.columns[name].kind == Kind.CATEGORY and summary.levels is not None)
            )
        }
        filled = [n for n in levels if n in model.filled_columns and not program.is_gapless(n)]
        filled = sorted(filled, key=lambda name: -model.summaries[name].missing)[:_MOST_COLUMNS]
        read = {name for step in model.steps for name in step.inputs}
        is_cheap = dataset.rows <= _CHEAP_ROWS or not program.is_surveyed
        partners = [
            name
            for name, own in levels.items()
            if own is None and name not in filled and (is_cheap or name in read)
        ]
        seed = seed_of(model.seed, "glimpse")
        return cls(_quotas(dataset, seed), filled + partners[:_MOST_PARTNERS], levels, seed)

    def take(self, sheet: Sheet, changes: Changes) -> list[Glimpse]:
        if sheet.raw.first not in self.quotas or not sheet.raw.rows:
            return []
        (count, stands_for), fills = self.quotas[sheet.raw.first], changes.fills()
        jitter = uniform(np.arange(count) + sheet.raw.first, self.seed)
        rows = _spread(sheet.raw.rows, jitter)
        sizes = Counter({name: sum(len(p.rows) for p in parts) for name, parts in fills.items()})
        # New data can have its gaps in other columns than the model saw.
        others = [n for n, _ in sizes.most_common() if n in self.levels and n not in self.columns]
        names = self.columns + others[:_MOST_SURPRISES]
        if not names:
            return []
        cells, indices = np.full((len(names), 3, len(rows)), np.nan), from_slots(rows, pa.int64())
        for name, (before, after, made) in zip(names, cells, strict=True):
            before[:] = after[:] = self._encode(name, sheet.as_read(name).take(indices))
            if sizes[name]:
                self._add_fills(name, fills[name], rows, jitter[: len(rows)], after, made)
        if changes.keep is not None:
            cells[:, 1, ~changes.keep[rows]] = np.nan
        scale = stands_for / sheet.raw.rows
        return [
            {
                "columns": names,
                "cells": base64.b64encode(cells.tobytes()).decode(),
                "weight": stands_for / len(rows),
                "fill_weights": [scale * max(sizes[name] / len(rows), 1) for name in names],
            }
        ]

    def _add_fills(
        self,
        name: str,
        parts: list[Records],
        rows: np.ndarray,
        jitter: np.ndarray,
        after: np.ndarray,
        made: np.ndarray,
    ) -> None:
        """Fills are sampled apart from the rows, among which a rare gap would hardly show."""
        filled = np.concatenate([part.rows for part in parts]) if parts[1:] else parts[0].rows
        order = np.argsort(filled, kind="stable") if parts[1:] else None
        at = np.minimum(np.searchsorted(filled, rows, sorter=order), len(filled) - 1)
        at = at if order is None else order[at]
        is_hit, some = filled[at] == rows, _spread(len(filled), jitter)
        wanted = from_slots(np.concatenate([some, at[is_hit]]), pa.int64())
        values = self._encode(name, concat([part.values for part in parts]).take(wanted))
        made[: len(some)], after[is_hit] = values[: len(some)], values[len(some) :]

    def _encode(self, name: str, array: pa.Array) -> np.ndarray:
        """Numbers, or positions among the shown levels with -1 for the others. NaN is a gap."""
        if (levels := self.levels[name]) is None:
            return numbers.floats(array)
        return np.where(is_present(array), codes(array, levels), np.nan)


def _spread(length: int, jitter: np.ndarray) -> np.ndarray:
    """One position from each of as many equal stretches as there is jitter, or else all."""
    if length <= len(jitter):
        return np.arange(length)
    edges = np.arange(len(jitter) + 1) * length // len(jitter)
    return edges[:-1] + (jitter * np.diff(edges)).astype(np.int64)


def _quotas(dataset: Dataset, seed: int) -> dict[int, tuple[int, float]]:
    """Few batches are all sampled. Of many, those are in which some spread-out points fall, so
    that the cost does not grow with the number of files."""
    spans = [(s.file.first + span.start, span.rows) for s in dataset.splits for span in s.spans]
    total = dataset.rows or 1
    if len(spans) <= _POINTS:
        share = min(_POINTS * _ROWS_A_POINT / total, 1)
        return {first: (max(round(n * share), min(n, _ROWS_A_POINT)), n) for first, n in spans if n}
    points = _spread(dataset.rows, uniform(np.arange(_POINTS), seed))
    hits = Counter(np.searchsorted(np.cumsum([n for _, n in spans]), points, "right").tolist())
    return {spans[i][0]: (n * _ROWS_A_POINT, n * total / len(points)) for i, n in hits.items()}
