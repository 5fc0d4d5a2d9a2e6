"""Reconstructs an input file block by block, from its output, audit records and removed cells."""

import base64
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from impute_dask.auditing.records import audit_path, removed_paths
from impute_dask.io import inspection
from impute_dask.io.location import Location
from impute_dask.io.manifest import FileEntry
from impute_dask.parquet.footer import Footer
from impute_dask.parquet.format import FileMetaData
from impute_dask.parquet.physical import physical_footer, to_physical
from impute_dask.parquet.reader import ColumnStream, SpanReader, leaf_positions, open_reader
from impute_dask.table.arrays import (
    concat,
    contiguous,
    decoded,
    patch,
    repeat,
    run_starts,
    working,
    working_type,
)
from impute_dask.table.edits import Action, MissingAs
from impute_dask.table.literals import parse
from impute_dask.threads import blocks

_CODED_FIELDS = ["column", "action", "method", "was", "reason"]
_FIELDS = ["row", *_CODED_FIELDS, "value_float", "value_int", "value_text"]


class ColumnReader:
    """Reads a file sequentially, with a separate position for each column."""

    def __init__(self, file: pa.NativeFile) -> None:
        self.footer, reader = Footer.read(file), open_reader(file)
        metadata, schema = reader.metadata, reader.schema_arrow
        leaves = leaf_positions(schema)
        # The dictionary page of a categorical holds the order of its levels.
        dictionaries = [leaves[f.name][0] for f in schema if pa.types.is_dictionary(f.type)]
        physical = physical_footer(self.footer).for_pyarrow()
        self._readers = (
            SpanReader(file, physical, leaves, dictionaries),
            SpanReader(file, metadata, leaves),
        )
        self._streams: dict[tuple[str, bool], ColumnStream] = {}

    @property
    def rows(self) -> int:
        return sum(group.num_rows for group in self.footer.meta.row_groups)

    def physical(self, name: str, rows: int) -> pa.Array:
        return self._stream(name, False).take(rows)

    def logical(self, name: str, start: int, rows: int) -> pa.Array:
        stream = self._stream(name, True)
        stream.skip(start - stream.position)
        return working(stream.take(rows))

    def _stream(self, name: str, logical: bool) -> ColumnStream:
        if (name, logical) not in self._streams:
            groups = [g for g, group in enumerate(self.footer.meta.row_groups) if group.num_rows]
            self._streams[name, logical] = self._readers[logical].stream(name, groups)
        return self._streams[name, logical]


@dataclass(frozen=True)
class InputBlock:
    """Some consecutive rows of the input."""

    rows: slice
    keep: np.ndarray
    """Which of them are in the output."""
    written_from: int
    """The position in the output of the first that is."""
    records: pa.Table
    columns: dict[str, pa.Array]
    """Their physical values in the input."""

    def written_at(self, records: pa.Table) -> np.ndarray:
        """The positions of the records' rows among the kept rows."""
        at = records["row"].to_numpy() - self.rows.start
        return at if self._written is None else self._written[at]

    @cached_property
    def _written(self) -> np.ndarray | None:
        return None if self.keep.all() else np.cumsum(self.keep) - 1


def split_by(records: pa.Table, column: str) -> Iterator[tuple[str, pa.Table]]:
    """Group records by a column. They are written in long runs, so slicing copies nothing."""
    encoded = pc.dictionary_encode(contiguous(records[column]))
    codes = pc.fill_null(encoded.indices, -1).to_numpy()
    runs: dict[int, list[pa.Table]] = {}
    for start, end in pairwise([*run_starts(codes).tolist(), len(codes)]):
        runs.setdefault(int(codes[start]), []).append(records.slice(start, end - start))
    runs.pop(-1, None)
    for code, parts in runs.items():
        yield encoded.dictionary[code].as_py(), pa.concat_tables(parts)


def with_action(records: pa.Table, action: Action) -> pa.Table:
    return dict(split_by(records, "action")).get(action, records.slice(0, 0))


class Replay(ExitStack):
    def __init__(self, output: Location, entry: FileEntry, source_schema: str | None) -> None:
        super().__init__()
        self._output, self._entry, self._source_schema = output, entry, source_schema

    @cached_property
    def data(self) -> ColumnReader:
        return ColumnReader(
            self.enter_context((self._output / f"data/{self._entry['path']}").open())
        )

    @cached_property
    def footer(self) -> Footer:
        """The input's schema and metadata."""
        if self._source_schema is None:
            return self.data.footer
        return Footer(FileMetaData.decode(base64.b64decode(self._source_schema)))

    @cached_property
    def audit(self) -> pq.ParquetFile | None:
        file = self._open(audit_path(self._entry["path"]))

        return file and pq.ParquetFile(file, read_dictionary=_CODED_FIELDS, pre_buffer=False)

    def blocks(self) -> Iterator[InputBlock]:
        files = map(self._open, removed_paths(self._entry["path"]))
        removed_rows, removed_columns = (file and ColumnReader(file) for file in files)
        schema, written = self.footer.arrow_schema(), 0
        size = self._block_rows(removed_rows, removed_columns)
        for rows in blocks(self._entry["source"]["rows"], size):
            records, count = self._records(rows), rows.stop - rows.start
            keep = np.ones(count, bool)
            keep[with_action(records, Action.DROPPED_ROW)["row"].to_numpy() - rows.start] = False
            block, kept = InputBlock(rows, keep, written, records, {}), int(keep.sum())
            if kept < count:
                # Each row's position among the kept rows followed by the dropped ones.
                order = np.where(keep, np.cumsum(keep), kept + np.cumsum(~keep)) - 1
            fills = dict(split_by(with_action(records, Action.FILLED), "column"))
            for field in schema:
                name = field.name
                if removed_columns and name in removed_columns.footer.columns:
                    block.columns[name] = removed_columns.physical(name, count)
                    continue
                parts = [self.data.physical(name, kept)] if kept else []
                for was, cells in split_by(fills[name], "was") if name in fills else ():
                    element = self.footer.columns[name].elements[0]
                    before = to_physical(_original_value(was, field.type), element)
                    parts[0] = patch(parts[0], block.written_at(cells), repeat(before, len(cells)))
                if kept < count:
                    if removed_rows is None:
                        raise pa.ArrowInvalid("its dropped rows are not in removed/")
                    parts = [
                        concat([*parts, removed_rows.physical(name, count - kept)]).take(order)
                    ]
                block.columns[name] = parts[0]
            written += kept
            yield block

    def _open(self, path: str) -> pa.NativeFile | None:
        is_there = path in self._entry["outputs"]
        return self.enter_context((self._output / path).open()) if is_there else None

    def _block_rows(self, *others: ColumnReader | None) -> int:
        groups = [g for f in (self.data, *others) if f for g in f.footer.meta.row_groups]
        size = sum(max(g.uncompressed_size, 8 * g.num_rows * len(g.columns)) for g in groups)
        return max(self._entry["source"]["rows"] * inspection.SPAN_BYTES // max(size, 1), 1)

    def _records(self, rows: slice) -> pa.Table:
        if self.audit is None:
            return pa.schema(
                dict.fromkeys(_FIELDS, pa.string()) | {"row": pa.int64()}
            ).empty_table()
        metadata = self.audit.metadata
        stats = (metadata.row_group(g).column(1).statistics for g in range(metadata.num_row_groups))
        groups = [g for g, row in enumerate(stats) if row.min < rows.stop and row.max >= rows.start]
        records = self.audit.read_row_groups(groups, _FIELDS, use_threads=False)
        at = records["row"].to_numpy()
        is_inside = (at >= rows.start) & (at < rows.stop)
        return records if is_inside.all() else records.take(np.flatnonzero(is_inside))


def _original_value(was: str, type_: pa.DataType) -> pa.Array:
    """The working value that an audit record's `was` stands for."""
    if was.startswith(MissingAs.SENTINEL):
        return decoded(parse(was.removeprefix(MissingAs.SENTINEL), type_))
    return pa.array([float("nan") if was == MissingAs.NAN else None], working_type(type_))
