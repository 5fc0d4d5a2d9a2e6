"""Reads each file under its own schema, so that files which disagree can be compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from impute_dask.pipeline.session import Session
from impute_dask.storage.output.manifest import decode_schema
from impute_dask.storage.reading.dataset import TASK_BYTES, TASK_FILES, Dataset
from impute_dask.storage.reading.inspection import inspect
from impute_dask.storage.reading.layout import StoredBatch
from impute_dask.storage.reading.listing import Listing
from impute_dask.table.arrays import value_type
from impute_dask.table.hashing import hash_rows
from impute_dask.threads import bundles

Numbered = tuple[int, Listing]
"""One file, and a number that stands for it."""


@dataclass(frozen=True)
class RowReader:
    key_types: Mapping[str, pa.DataType]
    """Of the keys in the paths, which one file cannot tell."""
    aliases: Mapping[str, str]
    known: pa.Schema | None = None
    """If given, columns are widened to it."""

    @classmethod
    def of(cls, session: Session) -> "RowReader":
        keys = decode_schema(session.previous["keys"]) if session.previous else []
        return cls({key.name: key.type for key in keys}, session.settings.recipe.aliases())

    def batches(self, file: Listing) -> Iterator[StoredBatch]:
        footers = {path: inspect(file.location(path)) for path in file.files}
        dataset = Dataset.of(file, footers, self.known, self.key_types, aliases=self.aliases)
        return dataset.layout.batches(dataset.splits)


def flat_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if not pa.types.is_nested(value_type(field.type))]


def cells(batch: StoredBatch, columns: Sequence[str]) -> list[pa.Array]:
    batch.load(columns)
    return [batch[name] if name in batch.types else pa.nulls(batch.rows) for name in columns]


def hashes(batch: StoredBatch, columns: Sequence[str]) -> np.ndarray:
    return hash_rows(cells(batch, columns), batch.rows)


def tasks_of(files: Sequence[Numbered]) -> list[list[Numbered]]:
    def size(file: Numbered) -> int:
        return sum(stamp.size for stamp in file[1].files.values())

    return bundles(files, size, TASK_BYTES, TASK_FILES)


def numbered(hashed: np.ndarray, number: int) -> pa.Table:
    """The records of a shuffle that brings equal rows together."""
    return pa.table({"hash": hashed, "file": np.full(len(hashed), number, np.uint32)})
