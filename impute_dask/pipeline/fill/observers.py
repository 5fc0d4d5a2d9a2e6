"""The model that new files are compared with, which need not be the one that fills them.

Tells whether other files have changed what a series method fills in a split, or could.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from impute_dask.io.manifest import SeriesEntry
from impute_dask.io.schemas import is_compatible
from impute_dask.io.splits import StoredBatch
from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.drift import BinCounts, Reference, empty_counts
from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.stats.structural import StructuralGaps
from impute_dask.table import numbers
from impute_dask.table.arrays import buffer_view, factorize, is_present, run_starts
from impute_dask.table.hashing import hash_rows


@dataclass(frozen=True)
class Baseline:
    files: frozenset[str]
    references: Mapping[str, Reference]
    blanks: Mapping[str, list[StructuralGaps]]

    @classmethod
    def of(
        cls, model: Model, types: Mapping[str, pa.DataType], files: frozenset[str]
    ) -> "Baseline":
        usable = {
            name
            for name, column in model.columns.items()
            if name in types and is_compatible(types[name], column.type)
        }
        blanks = {
            name: [blank for blank in own if usable.issuperset(blank.by)]
            for name, own in model.structural_by_column.items()
            if name in usable
        }
        return cls(files, {n: r for n, r in model.references.items() if n in usable}, blanks)

    def observe(self, imputer: BatchImputer) -> dict[str, BinCounts]:
        if imputer.raw.path not in self.files:
            return {}
        seen = {name: own.count(imputer.as_read(name)) for name, own in self.references.items()}
        for name, blanks in self.blanks.items():
            gaps = np.flatnonzero(~is_present(imputer.as_read(name)))
            in_blanks = [blank.holds(imputer.cells.all_rows(), gaps) for blank in blanks]
            seen.setdefault(name, empty_counts())["expected"] = int(np.any(in_blanks, 0).sum())
        return seen


MAX_WAITING = 64
"""The manifest names so many of a split's series that wait for later values, or else none."""


def series_name(group: int) -> str:
    return f"{group:016x}"


class SeriesDigest:
    """Sums up a split's series fills, with their donors by file and position."""

    def __init__(self, bound_model: BoundModel) -> None:
        methods = {
            step.number + 1: method for step, method in bound_model.steps if method.is_series
        }
        self._steps, self._row_index, self._digest = (
            set(methods),
            bound_model.row_index,
            xxhash.xxh3_64(),
        )
        order = [name for m in methods.values() for name in m.references().get("order_by", [])]
        self._clock = order[0] if len(order) == 1 else None
        self._times: list[float] = []
        self._waiting: set[int] = set()
        self.lacks_past = False
        """Whether some gap found fewer earlier values than it looks at."""

    def add(self, batch: StoredBatch, imputer: BatchImputer) -> None:
        if not self._steps:
            return
        for part in (part for part in imputer.audit_log.entries() if part.step in self._steps):
            self._digest.update(f"{part.column} {part.reason}".encode())
            self._digest.update(batch.positions(part.rows).data)
            if part.values is not None:
                self._digest.update(_bits(part.values).data)
            if part.donors is not None:
                self._add_donors(part.donors[part.donors >= 0])
        for ends in imputer.pending_gaps:
            self.lacks_past |= ends.lacks_past
            self._waiting.update(ends.waiting[: MAX_WAITING + 1].tolist())
        if self._clock and numbers.is_quantity((clock := imputer.cells.column(self._clock)).type):
            times = numbers.floats(clock)
            self._times += [np.fmin.reduce(times), np.fmax.reduce(times)]

    @property
    def entry(self) -> SeriesEntry | None:
        if not self._steps:
            return None
        is_known = self._times and np.isfinite(self._times).all()
        times = [float(min(self._times)), float(max(self._times))] if is_known else None
        is_few = len(self._waiting) <= MAX_WAITING
        waiting = list(map(series_name, sorted(self._waiting))) if is_few else None
        return {"digest": self._digest.hexdigest(), "times": times, "waiting": waiting}

    def _add_donors(self, ordinals: np.ndarray) -> None:
        files, rows = self._row_index.locate(ordinals)
        self._digest.update(rows.data)
        # A file's number changes when another arrives before it; its name does not.
        heads = run_starts(files)
        used, which = factorize(files[heads])
        names = json.dumps(self._row_index.files.take(used).to_pylist())
        self._digest.update(heads.tobytes() + which.tobytes() + names.encode())


def _bits(values: pa.Array) -> np.ndarray:
    if numbers.is_quantity(values.type):
        return buffer_view(values, f"V{values.type.byte_width}").view(np.uint8)
    return hash_rows([values], len(values))
