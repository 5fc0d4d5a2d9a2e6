"""Writes one split's outputs: its data, its audit log, and its removed and added rows and
columns."""

from collections.abc import Collection
from contextlib import ExitStack
from uuid import uuid4

import pyarrow as pa

from impute_dask.auditing.records import AuditFormat, AuditWriter, audit_path, removed_paths
from impute_dask.io.columns import EditedBatch, OutputColumns
from impute_dask.io.files import FileDigest, Sink
from impute_dask.io.location import Location
from impute_dask.io.rewriter import Rewriter
from impute_dask.io.splits import OpenSplit, ParquetBatch
from impute_dask.parquet.reader import reading
from impute_dask.table.edits import Action, Changes

ADDED_ROWS = "added rows"
"""A placeholder path: these rows are appended to their data file after all its splits."""

StagedFile = tuple[str, FileDigest]
"""A file's name in the staging area, and what was written to it."""


class SplitWriter(ExitStack):
    def __init__(
        self,
        source: OpenSplit,
        schema: pa.Schema,
        folder: Location,
        audit: AuditFormat,
        run: str,
        may_fill: Collection[str],
        may_drop_rows: bool,
    ) -> None:
        super().__init__()
        self._source, self._folder, self._sinks = source, folder, dict[str, Sink]()
        self.targets, file = OutputColumns(source, schema), source.split.file
        rows_path, columns_path = removed_paths(file.path)
        self._data = self._rewriter(f"data/{file.path}", self.targets, may_fill, may_drop_rows)
        self._added_rows = self._rewriter(ADDED_ROWS, self.targets)
        self._removed_rows = self._removed_columns = None
        if may_drop_rows:
            original = OutputColumns(source, source.layout.schemas[file.schema])
            self._removed_rows = self._rewriter(rows_path, original, may_drop_rows=True)
        if (replaced := self.targets.replaced()).names:
            self._removed_columns = self._rewriter(columns_path, OutputColumns(source, replaced))
        self._audit = AuditWriter(self._sink(audit_path(file.path)), audit, run)

    def write(self, batch: ParquetBatch, changes: Changes) -> None:
        self._audit.write(batch, changes.records)
        with reading(self._source.location):
            edited = EditedBatch(batch, changes)
            self._data.write(edited)
            for added in (part for part in changes.records if part.action == Action.ADDED_ROW):
                self._added_rows.append(edited, added)
            if self._removed_rows:
                self._removed_rows.write(EditedBatch(batch, changes.dropped(batch.rows)))
            if self._removed_columns:
                self._removed_columns.write(EditedBatch(batch, Changes()))

    def finish(self) -> None:
        self._audit.finish()
        with reading(self._source.location):
            self._data.finish()
            if self._removed_columns:
                self._removed_columns.finish()
            for writer in (self._removed_rows, self._added_rows):
                if writer and writer.rows:
                    writer.finish()

    @property
    def rows(self) -> int:
        return self._data.rows + self._added_rows.rows

    @property
    def outputs(self) -> dict[str, StagedFile]:
        """The staged files, by their path in the output."""
        return {path: (s.location.name, s.written) for path, s in self._sinks.items() if s.size}

    def _sink(self, path: str) -> Sink:
        # Each attempt has its own name, so a task that was given up on can harm nothing.
        self._sinks[path] = self.enter_context(Sink(self._folder / uuid4().hex))
        return self._sinks[path]

    def _rewriter(
        self,
        path: str,
        targets: OutputColumns,
        may_fill: Collection[str] = (),
        may_drop_rows: bool = False,
    ) -> Rewriter:
        writer = Rewriter(self._source, targets, self._sink(path), may_fill, may_drop_rows)
        self.callback(writer.close)
        return writer
