"""Undoes one output file: its data, audit and removed cells give back the input, block by block."""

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
from impute_dask.io import dataset
from impute_dask.io.location import Location
from impute_dask.io.manifest import FileEntry
from impute_dask.parquet.footer import Footer, arrow_schema, open_reader
from impute_dask.parquet.format import FileMetaData
from impute_dask.parquet.physical import physical_footer, to_physical
from impute_dask.parquet.reader import SpanReader, Stream, declared_dictionaries, leaf_positions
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
from impute_dask.table.edits import Action, Was
from impute_dask.table.literals import parse
from impute_dask.threads import blocks

_READ = [
    "row",
    "column",
    "action",
    "method",
    "value_float",
    "value_int",
    "value_text",
    "was",
    "reason",
]


class Columns:
    """Reads a whole file from its first row on, each column at its own pace."""

    def __init__(self, file: pa.NativeFile) -> None:
        self.file, self.footer = file, Footer.read(file)
        metadata = open_reader(file).metadata
        self.schema = arrow_schema(metadata)
        leaves = leaf_positions(self.schema)
        dictionaries = [leaves[name][0] for name in declared_dictionaries(self.schema)]
        physical = physical_footer(self.footer).for_pyarrow()
        self._readers = (
            SpanReader(file, physical, leaves, dictionaries),
            SpanReader(file, metadata, leaves),
        )
        self._streams: dict[tuple[str, bool], Stream] = {}

    @property
    def rows(self) -> int:
        return sum(group.num_rows for group in self.footer.meta.row_groups)

    def physical(self, name: str, rows: int) -> pa.Array:
        return self._stream(name, False).take(rows)

    def logical(self, name: str, start: int, rows: int) -> pa.Array:
        stream = self._stream(name, True)
        stream.skip(start - stream.position)
        return working(stream.take(rows))

    def _stream(self, name: str, logical: bool) -> Stream:
        if (name, logical) not in self._streams:
            groups = [g for g, group in enumerate(self.footer.meta.row_groups) if group.num_rows]
            self._streams[name, logical] = self._readers[logical].stream(name, groups)
        return self._streams[name, logical]


@dataclass(frozen=True)
class Block:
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
        """Where the records' rows stand among the rows that were kept."""
        at = records["row"].to_numpy() - self.rows.start
        return at if self._written is None else self._written[at]

    @cached_property
    def _written(self) -> np.ndarray | None:
        return None if self.keep.all() else np.cumsum(self.keep) - 1


def split_by(records: pa.Table, column: str) -> Iterator[tuple[str, pa.Table]]:
    """Records are written in long runs of one column, action and cause, so nothing is copied."""
    encoded = pc.dictionary_encode(contiguous(records[column]))
    codes = pc.fill_null(encoded.indices, -1).to_numpy()
    runs: dict[int, list[pa.Table]] = {}
    for start, end in pairwise([*run_starts(codes).tolist(), len(codes)]):
        runs.setdefault(int(codes[start]), []).append(records.slice(start, end - start))
    runs.pop(-1, None)
    return ((encoded.dictionary[code].as_py(), pa.concat_tables(own)) for code, own in runs.items())


def with_action(records: pa.Table, action: Action) -> pa.Table:
    return dict(split_by(records, "action")).get(action, records.slice(0, 0))


class Replay(ExitStack):
    def __init__(self, output: Location, entry: FileEntry, source_schema: str | None) -> None:
        super().__init__()
        self._output, self._entry, self._source_schema = output, entry, source_schema

    @cached_property
    def data(self) -> Columns:
        return Columns(self.enter_context((self._output / f"data/{self._entry['path']}").open()))

    @cached_property
    def footer(self) -> Footer:
        """The input's schema and metadata."""
        if self._source_schema is None:
            return self.data.footer
        return Footer(FileMetaData.decode(base64.b64decode(self._source_schema)))

    @cached_property
    def audit(self) -> pq.ParquetFile | None:
        file = self._open(audit_path(self._entry["path"]))
        coded = ["column", "action", "method", "was", "reason"]
        return file and pq.ParquetFile(file, read_dictionary=coded, pre_buffer=False)

    def blocks(self) -> Iterator[Block]:
        lost_rows, lost_columns = (
            file and Columns(file) for file in map(self._open, removed_paths(self._entry["path"]))
        )
        schema, written = arrow_schema(self.footer.for_pyarrow()), 0
        for rows in blocks(
            self._entry["source"]["rows"], self._block_rows(lost_rows, lost_columns)
        ):
            records, count = self._records(rows), rows.stop - rows.start
            keep = np.ones(count, bool)
            keep[with_action(records, Action.DROPPED_ROW)["row"].to_numpy() - rows.start] = False
            block, kept = Block(rows, keep, written, records, {}), int(keep.sum())
            # Where each row stands among the kept ones followed by the dropped ones.
            order = (
                np.where(keep, np.cumsum(keep), kept + np.cumsum(~keep)) - 1
                if kept < count
                else None
            )
            fills = dict(split_by(with_action(records, Action.FILLED), "column"))
            for field in schema:
                name = field.name
                if lost_columns and name in lost_columns.footer.columns:
                    block.columns[name] = lost_columns.physical(name, count)
                    continue
                parts = [self.data.physical(name, kept)] if kept else []
                for was, own in split_by(fills[name], "was") if name in fills else ():
                    before = to_physical(
                        stood_there(was, field.type), self.footer.columns[name].elements[0]
                    )
                    parts[0] = patch(parts[0], block.written_at(own), repeat(before, len(own)))
                if kept < count:
                    if lost_rows is None:
                        raise pa.ArrowInvalid("its dropped rows are not in removed/")
                    parts = [concat([*parts, lost_rows.physical(name, count - kept)]).take(order)]
                block.columns[name] = parts[0]
            written += kept
            yield block

    def _open(self, path: str) -> pa.NativeFile | None:
        is_there = path in self._entry["outputs"]
        return self.enter_context((self._output / path).open()) if is_there else None

    def _block_rows(self, *others: Columns | None) -> int:
        groups = [g for f in (self.data, *others) if f for g in f.footer.meta.row_groups]
        size = sum(max(g.uncompressed_size, 8 * g.num_rows * len(g.columns)) for g in groups)
        return max(self._entry["source"]["rows"] * dataset.SPAN_BYTES // max(size, 1), 1)

    def _records(self, rows: slice) -> pa.Table:
        if self.audit is None:
            return pa.table(
                {"row": pa.array([], pa.int64())}
                | {n: pa.array([], pa.string()) for n in _READ[1:]}
            )
        metadata = self.audit.metadata
        spans = (metadata.row_group(g).column(1).statistics for g in range(metadata.num_row_groups))
        groups = [
            g for g, span in enumerate(spans) if span.min < rows.stop and span.max >= rows.start
        ]
        records = self.audit.read_row_groups(groups, _READ, use_threads=False)
        at = records["row"].to_numpy()
        is_inside = (at >= rows.start) & (at < rows.stop)
        return records if is_inside.all() else records.take(np.flatnonzero(is_inside))


def stood_there(was: str, type_: pa.DataType) -> pa.Array:
    """The working value that an audit record's `was` stands for."""
    if was.startswith(Was.SENTINEL):
        return decoded(parse(was.removeprefix(Was.SENTINEL), type_))
    return pa.array([float("nan") if was == Was.NAN else None], working_type(type_))
