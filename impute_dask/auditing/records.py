"""The audit log's files: one Parquet record for each edit."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from pyarrow import types

from impute_dask.io.files import Sink
from impute_dask.io.location import Location
from impute_dask.io.splits import ParquetBatch
from impute_dask.parquet.chunks import Assembler
from impute_dask.parquet.encoding import ColumnData, WriteOptions, encode, encode_runs
from impute_dask.parquet.footer import Footer
from impute_dask.table import numbers
from impute_dask.table.arrays import concat, decoded, from_buffer, working_type
from impute_dask.table.edits import AuditRecords
from impute_dask.table.literals import as_text
from impute_dask.threads import blocks, thread_map

EMPTY = "audit/schema.parquet"
"""Always there, so that an audit with no records can still be queried."""

FieldValues: TypeAlias = pa.Array | str | int | None
"""One column of some records: a value for each, or one for all."""

_DONOR = pa.struct([pa.field("file", pa.string(), False), pa.field("row", pa.int64(), False)])
_FIELDS = {
    "file": pa.string(),
    "row": pa.int64(),
    "column": pa.string(),
    "action": pa.string(),
    "method": pa.string(),
    "value_float": pa.float64(),
    "value_int": pa.int64(),
    "value_text": pa.string(),
    "was": pa.string(),
    "reason": pa.string(),
    "uncertainty": pa.float64(),
    "step": pa.int32(),
    "run": pa.string(),
    "donors": pa.list_(pa.field("element", _DONOR, False)),
}
_ENTRIES_AT_ONCE = 1_000_000
"""Records, their donors and their cells. Encoding takes some 50 bytes for each."""
_FEW_FILES = 32
_TRIAL_VALUES, _MAX_DISTINCT = 2048, 0.9  # rules of thumb
_WRITE_OPTIONS = {
    "row": WriteOptions("none", encoding="DELTA_BINARY_PACKED"),
    "value_float": WriteOptions("lz4"),
    "uncertainty": WriteOptions("lz4", encoding="BYTE_STREAM_SPLIT"),
    "value_text": WriteOptions(dictionary=True),
    "donors": WriteOptions("none", dictionary=True, encoding="DELTA_BINARY_PACKED"),
    "cells": WriteOptions("lz4"),
}


def audit_path(file: str) -> str:
    """Flat, because readers would take the input's folders for columns of the audit."""
    return f"audit/{xxhash.xxh3_128_hexdigest(file.encode())[:24]}.parquet"


def removed_paths(file: str) -> tuple[str, str]:
    """Where an input file's dropped rows and its replaced columns are kept."""
    return f"removed/rows/{file}", f"removed/columns/{file}"


def read_schema(location: Location) -> pa.Schema:
    with location.open() as file:
        return pq.read_schema(file)


def scan(location: Location, wanted: pc.Expression | None) -> Iterator[pa.Table]:
    """The matching records of one audit file. Row groups are skipped by their statistics."""
    from pyarrow.dataset import ParquetFileFormat

    with location.open() as file:
        for group in ParquetFileFormat().make_fragment(file).split_by_row_group(wanted):
            yield group.to_table(filter=wanted, use_threads=False)


def value_column(values: pa.Array) -> tuple[str, pa.Array]:
    """Which of the three value columns holds these values exactly, and how."""
    if types.is_floating(values.type):
        return "value_float", values if values.type == pa.float64() else values.cast(pa.float64())
    if types.is_integer(values.type) and values.type != pa.uint64():
        return "value_int", values.cast(pa.int64())
    return "value_text", as_text(values)


class AuditFormat:
    def __init__(self, key: Mapping[str, pa.DataType], cells: Mapping[str, pa.DataType]) -> None:
        """`cells` are the columns in which added rows may differ from their parents."""
        self.key = {name: working_type(type_) for name, type_ in key.items()}
        self.cells = {name: working_type(type_) for name, type_ in cells.items()}
        structs = {"key": self.key, "cells": self.cells}
        self.schema = pa.schema(_FIELDS | {n: pa.struct(s) for n, s in structs.items() if s})

    @cached_property
    def footer(self) -> Footer:
        return Footer.of(self.schema)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return AuditFormat, (self.key, self.cells)


class AuditWriter:
    """Writes row groups batch by batch, so the records of nearby rows lie together."""

    def __init__(self, sink: Sink, format_: AuditFormat, run: str) -> None:
        self._format, self._run = format_, run
        self._assembler = Assembler(sink, format_.footer)

    def write(self, batch: ParquetBatch, records: Sequence[AuditRecords]) -> None:
        group, entries = list[AuditRecords](), 0
        for part in records:
            width = 1 + (0 if part.donors is None else part.donors.shape[1]) + len(part.cells) // 4
            for rows in blocks(len(part.rows), max(_ENTRIES_AT_ONCE // width, 1)):
                group.append(part.part(rows))
                if (entries := entries + width * (rows.stop - rows.start)) >= _ENTRIES_AT_ONCE:
                    self._write(batch, group)
                    group, entries = [], 0
        if group:
            self._write(batch, group)

    def _write(self, batch: ParquetBatch, records: Sequence[AuditRecords]) -> None:
        lengths = [len(part.rows) for part in records]
        rows = np.concatenate([part.rows for part in records])
        columns: dict[str, Sequence[FieldValues]] = {
            "file": [batch.source.split.file.path] * len(records),
            "row": [from_buffer(batch.positions(rows), pa.int64())],
            "run": [self._run] * len(records),
            "uncertainty": [_uncertainty(part) for part in records],
            "donors": thread_map(_donors, records),
        }
        for name in ("column", "action", "method", "was", "reason", "step"):
            columns[name] = [getattr(part, name) for part in records]
        values = [(None, None) if p.values is None else value_column(p.values) for p in records]
        for name in ("value_float", "value_int", "value_text"):
            columns[name] = [cells if holder == name else None for holder, cells in values]
        if self._format.key:
            columns["key"] = [self._key(batch, part) for part in records]
        if self._format.cells:
            columns["cells"] = [self._cells(part) for part in records]

        schemas, chunks = self._format.footer.columns, {}
        for name, parts in columns.items():
            constants = list(map(_constant, parts))
            if len(parts) == len(lengths) and not any(isinstance(s, pa.Array) for s in constants):
                runs = list(zip(constants, lengths, strict=True))
                chunks[name] = [encode_runs(runs, leaf) for leaf in schemas[name].leaves]

        def column(name: str) -> ColumnData:
            array = _concat_parts(columns[name], lengths)
            return ColumnData(array, schemas[name], _write_options(name, array))

        varied = [name for name in columns if name not in chunks]
        chunks |= zip(varied, encode(column, varied, len(rows)), strict=True)
        self._assembler.add([chunk for name in schemas for chunk in chunks[name]], len(rows))

    def _cells(self, records: AuditRecords) -> pa.Array | None:
        if not records.cells:
            return None
        names = list(self._format.cells)
        return pa.StructArray.from_arrays([decoded(records.cells[name]) for name in names], names)

    def _key(self, batch: ParquetBatch, records: AuditRecords) -> pa.Array:
        names = list(self._format.key)
        parts = (
            records.cells[n] if n in records.cells else batch[n].take(records.rows) for n in names
        )
        return pa.StructArray.from_arrays([decoded(part) for part in parts], names)

    def finish(self, even_if_empty: bool = False) -> None:
        if self._assembler.groups or even_if_empty:
            self._assembler.finish()


def _write_options(name: str, array: pa.Array) -> WriteOptions:
    """Dictionary-encode values if a sample repeats: copied or rounded ones do, estimates do not."""
    if name in ("value_float", "value_int") and len(array) > _TRIAL_VALUES:
        trial = array.take(np.arange(_TRIAL_VALUES) * (len(array) // _TRIAL_VALUES)).drop_null()
        if len(trial.unique()) < _MAX_DISTINCT * len(trial):
            return WriteOptions("lz4", dictionary=True)
    return _WRITE_OPTIONS.get(name, WriteOptions())


def _concat_parts(parts: Sequence[FieldValues], lengths: Sequence[int]) -> pa.Array:
    type_ = next(part.type for part in parts if isinstance(part, pa.Array))
    return concat([pa.nulls(lengths[i], type_) if p is None else p for i, p in enumerate(parts)])


def _constant(cells: FieldValues) -> bytes | pa.Array | None:
    """The plain bytes of the one value that the cells repeat, or else the cells."""
    if cells is None:
        return None
    if isinstance(cells, str):
        return cells.encode()
    if isinstance(cells, int):
        return struct.pack("<i", cells)
    if types.is_dictionary(cells.type) and len(cells.dictionary) == 1:
        return bytes(cells.dictionary[0].as_buffer())
    if numbers.is_number(cells.type) and not cells.null_count:
        raw = numbers.raw(cells)
        if raw[0] == raw[-1] and (raw == raw[0]).all():
            return raw[:1].tobytes()
    return cells


def _uncertainty(records: AuditRecords) -> pa.Array | None:
    if records.uncertainty is None:
        return None
    # An uncertainty needs few digits, and without the others it compresses to a third.
    bits = records.uncertainty.astype(np.float64).view(np.uint64) + np.uint64(1 << 39)
    rounded = (bits >> np.uint64(40) << np.uint64(40)).view(np.float64)
    return from_buffer(rounded, pa.float64(), np.isfinite(rounded))


def _donors(records: AuditRecords) -> pa.Array | None:
    if records.donors is None or records.row_index is None:
        return None
    is_donor, (count, width) = records.donors >= 0, records.donors.shape
    if is_donor.all():
        offsets, ordinals = np.arange(count + 1, dtype=np.int32) * width, records.donors.ravel()
    else:
        offsets = np.append(0, np.cumsum(np.einsum("ij->i", is_donor, dtype=np.int32)))
        ordinals = records.donors[is_donor]
    files, rows = records.row_index.locate(ordinals)
    paths = records.row_index.files
    if len(paths) > _FEW_FILES:  # a dictionary is written whole, into every row group
        is_used = np.bincount(files, minlength=len(paths)) > 0
        files, paths = (np.cumsum(is_used, dtype=np.int32) - 1)[files], paths.filter(is_used)
    names = pa.DictionaryArray.from_arrays(files, paths, safe=False)
    fields = [_DONOR[0].with_type(names.type), _DONOR[1]]
    donors = pa.StructArray.from_arrays([names, rows], fields=fields)
    type_ = pa.list_(pa.field("element", donors.type, False))
    return pa.ListArray.from_arrays(offsets.astype(np.int32, copy=False), donors, type_)
