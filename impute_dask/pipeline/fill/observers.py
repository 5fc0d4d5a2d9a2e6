"""What the fill pass measures on the side: drift of new files, and a digest of series fills."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import xxhash

from impute_dask.io.manifest import SeriesEntry
from impute_dask.io.schemas import is_compatible
from impute_dask.io.splits import ParquetBatch
from impute_dask.methods.protocol.series import Series
from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.drift import BinCounts, Reference, empty_counts
from impute_dask.pipeline.model import BoundModel, Model
from impute_dask.stats.structural import StructuralGaps
from impute_dask.table import numbers
from impute_dask.table.arrays import buffer_view, factorize, is_present, run_starts
from impute_dask.table.hashing import hash_rows

MAX_WAITING = 64
"""The manifest names a split's series with pending gaps only if there are at most this many."""


@dataclass(frozen=True)
class DriftObserver:
    """Counts new files in the bins of a baseline model, which need not be the one filling them."""

    files: frozenset[str]
    references: Mapping[str, Reference]
    structural_gaps: Mapping[str, list[StructuralGaps]]

    @classmethod
    def of(
        cls, model: Model, types: Mapping[str, pa.DataType], files: frozenset[str]
    ) -> "DriftObserver":
        usable = {
            name
            for name, column in model.columns.items()
            if name in types and is_compatible(types[name], column.type)
        }
        gaps = {
            name: [group for group in groups if usable.issuperset(group.by)]
            for name, groups in model.structural_by_column.items()
            if name in usable
        }
        return cls(files, {n: r for n, r in model.references.items() if n in usable}, gaps)

    def observe(self, imputer: BatchImputer) -> dict[str, BinCounts]:
        if imputer.raw.path not in self.files:
            return {}
        counts = {name: ref.count(imputer.as_read(name)) for name, ref in self.references.items()}
        for name, groups in self.structural_gaps.items():
            gaps = np.flatnonzero(~is_present(imputer.as_read(name)))
            masks = [group.matches(imputer.cells.all_rows(), gaps) for group in groups]
            counts.setdefault(name, empty_counts())["expected"] = int(np.any(masks, 0).sum())
        return counts


def series_name(group: int) -> str:
    return f"{group:016x}"


class SeriesDigest:
    """A hash of a split's series fills and their donors, which shows if other files change them."""

    def __init__(self, bound_model: BoundModel) -> None:
        methods = {step.number + 1: method for step, method in bound_model.series_steps}
        self._steps, self._row_index = set(methods), bound_model.row_index
        self._digest = xxhash.xxh3_64()
        order = [name for m in methods.values() for name in m.references().get("order_by", [])]
        self._time_column = order[0] if len(order) == 1 else None
        self._order_keys = [
            partial(method.order_key, step.fitted_model)
            for step, method in bound_model.series_steps
            if isinstance(method, Series) and method.order_by
        ]
        self._times: list[float] = []
        self._waiting: set[int] = set()
        self.lacks_past = False
        """Whether some gap found fewer earlier values than it looks at."""

    def add(self, batch: ParquetBatch, imputer: BatchImputer) -> None:
        if not self._steps:
            return
        for part in (part for part in imputer.audit_log.entries() if part.step in self._steps):
            self._digest.update(f"{part.column} {part.reason}".encode())
            self._digest.update(batch.positions(part.rows).data)
            if part.values is not None:
                self._digest.update(_digest_input(part.values).data)
            if part.donors is not None:
                self._add_donors(part.donors[part.donors >= 0])
        for pending in imputer.pending_gaps:
            self.lacks_past |= pending.lacks_past
            self._waiting.update(pending.waiting[: MAX_WAITING + 1].tolist())
        column = imputer.cells.column(self._time_column) if self._time_column else None
        if column is not None and self._order_keys:
            column = self._order_keys[0](column)
        if column is not None and numbers.is_quantity(column.type):
            times = numbers.floats(column)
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
        starts = run_starts(files)
        used, which = factorize(files[starts])
        names = json.dumps(self._row_index.files.take(used).to_pylist())
        self._digest.update(starts.tobytes() + which.tobytes() + names.encode())


def _digest_input(values: pa.Array) -> np.ndarray:
    if numbers.is_quantity(values.type):
        return buffer_view(values, f"V{values.type.byte_width}").view(np.uint8)
    return hash_rows([values], len(values))
