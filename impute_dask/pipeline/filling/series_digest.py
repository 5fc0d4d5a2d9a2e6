"""Tells whether other files have changed what a series method fills in a split, or could."""

import json

import numpy as np
import pyarrow as pa
import xxhash

from impute_dask.pipeline.editing.sheet import Sheet
from impute_dask.pipeline.fitted.program import Program
from impute_dask.storage.output.manifest import SeriesEntry
from impute_dask.storage.reading.layout import StoredBatch
from impute_dask.table import numbers
from impute_dask.table.arrays import factorize, run_starts, slots
from impute_dask.table.hashing import hash_rows

MOST_WAITING = 64
"""The manifest names so many of a split's series that wait for later values, or else none."""


def series_name(group: int) -> str:
    return f"{group:016x}"


class SeriesDigest:
    """Sums up a split's series fills, with their donors by file and position."""

    def __init__(self, program: Program) -> None:
        methods = {step.number + 1: method for step, method in program.steps if method.is_series}
        self._steps, self._origins, self._digest = set(methods), program.origins, xxhash.xxh3_64()
        order = [name for m in methods.values() for name in m.references().get("order_by", [])]
        self._clock = order[0] if len(order) == 1 else None
        self._times: list[float] = []
        self._waiting: set[int] = set()
        self.lacks_past = False
        """Whether some gap found fewer earlier values than it looks at."""

    def add(self, batch: StoredBatch, sheet: Sheet) -> None:
        if not self._steps:
            return
        for part in (part for part in sheet.ledger.entries() if part.step in self._steps):
            self._digest.update(f"{part.column} {part.reason}".encode())
            self._digest.update(batch.positions(part.rows).data)
            if part.values is not None:
                self._digest.update(_bits(part.values).data)
            if part.donors is not None:
                self._add_donors(part.donors[part.donors >= 0])
        for ends in sheet.loose_ends:
            self.lacks_past |= ends.lacks_past
            self._waiting.update(ends.waiting[: MOST_WAITING + 1].tolist())
        if self._clock and numbers.has_ticks((clock := sheet.cells.column(self._clock)).type):
            times = numbers.floats(clock)
            self._times += [np.fmin.reduce(times), np.fmax.reduce(times)]

    @property
    def entry(self) -> SeriesEntry | None:
        if not self._steps:
            return None
        is_known = self._times and np.isfinite(self._times).all()
        times = [float(min(self._times)), float(max(self._times))] if is_known else None
        is_few = len(self._waiting) <= MOST_WAITING
        waiting = list(map(series_name, sorted(self._waiting))) if is_few else None
        return {"digest": self._digest.hexdigest(), "times": times, "waiting": waiting}

    def _add_donors(self, ordinals: np.ndarray) -> None:
        files, rows = self._origins.locate(ordinals)
        self._digest.update(rows.data)
        # A file's number changes when another arrives before it; its name does not.
        heads = run_starts(files)
        used, which = factorize(files[heads])
        names = json.dumps(self._origins.files.take(used).to_pylist())
        self._digest.update(heads.tobytes() + which.tobytes() + names.encode())


def _bits(values: pa.Array) -> np.ndarray:
    if numbers.has_ticks(values.type):
        return slots(values, f"V{values.type.byte_width}").view(np.uint8)
    return hash_rows([values], len(values))
