"""Tells whether other files have changed what a series method fills in a split."""

import json

import numpy as np
import xxhash

from impute_dask.pipeline.program import Program
from impute_dask.pipeline.sheet import Sheet
from impute_dask.statistics.series.answers import REASONS, Refusal
from impute_dask.storage.layout import StoredBatch
from impute_dask.storage.manifest import SeriesEntry
from impute_dask.table import numbers
from impute_dask.table.arrays import factorize
from impute_dask.table.hashing import hash_rows


class SeriesDigest:
    """Sums up a split's series fills, with their donors by file and position."""

    def __init__(self, program: Program) -> None:
        methods = {step.number + 1: method for step, method in program.steps if method.is_series}
        self._steps, self._origins, self._digest = set(methods), program.origins, xxhash.xxh3_64()
        order = [name for m in methods.values() for name in m.references().get("order_by", [])]
        self._clock = order[0] if len(order) == 1 else None
        self._times: list[float] = []
        self.lacks_past = False
        """Whether some gap found no earlier value."""

    def add(self, batch: StoredBatch, sheet: Sheet) -> None:
        if not self._steps:
            return
        for part in (part for part in sheet.edits_so_far() if part.step in self._steps):
            self.lacks_past |= part.reason == REASONS[Refusal.NOTHING_EARLIER]
            if part.values is None:
                continue
            self._digest.update(f"{part.column} {part.reason}".encode())
            self._digest.update(batch.positions(part.rows).tobytes())
            self._digest.update(hash_rows([part.values], len(part.rows)).tobytes())
            if part.donors is not None:
                files, rows = self._origins.locate(part.donors[part.donors >= 0])
                names = self._origins.files.take(factorize(files)[0]).to_pylist()
                self._digest.update(rows.tobytes() + json.dumps(names).encode())
        if self._clock and numbers.has_ticks((clock := sheet.column(self._clock)).type):
            times = numbers.floats(clock)
            self._times += [np.fmin.reduce(times), np.fmax.reduce(times)]

    @property
    def entry(self) -> SeriesEntry | None:
        if not self._steps:
            return None
        is_known = self._times and np.isfinite(self._times).all()
        times = [float(min(self._times)), float(max(self._times))] if is_known else None
        return {"digest": self._digest.hexdigest(), "times": times}
