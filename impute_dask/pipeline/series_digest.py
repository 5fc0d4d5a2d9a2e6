"""Tells whether other files have changed what a series method fills in a split."""

import json
from collections.abc import Sequence

import xxhash

from impute_dask.pipeline.program import Program
from impute_dask.storage.layout import StoredBatch
from impute_dask.table.arrays import factorize
from impute_dask.table.changes import Records
from impute_dask.table.hashing import hash_rows


class SeriesDigest:
    """Sums up a split's series fills, with their donors by file and position."""

    def __init__(self, program: Program) -> None:
        self._steps = {step.number + 1 for step, method in program.steps if method.is_series}
        self._origins, self._digest = program.origins, xxhash.xxh3_64()

    def add(self, batch: StoredBatch, edits: Sequence[Records]) -> None:
        for part in edits:
            if part.step in self._steps and part.values is not None:
                self._digest.update(f"{part.column} {part.reason}".encode())
                self._digest.update(batch.positions(part.rows).tobytes())
                self._digest.update(hash_rows([part.values], len(part.rows)).tobytes())
                if part.donors is not None:
                    files, rows = self._origins.locate(part.donors[part.donors >= 0])
                    names = self._origins.files.take(factorize(files)[0]).to_pylist()
                    self._digest.update(rows.tobytes() + json.dumps(names).encode())

    @property
    def value(self) -> str:
        return self._digest.hexdigest() if self._steps else ""
