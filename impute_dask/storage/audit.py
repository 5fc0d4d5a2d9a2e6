"""The audit: one Parquet record for each edit."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from pyarrow import types

from impute_dask.storage.checksums import Sink
from impute_dask.storage.layout import StoredBatch
from impute_dask.storage.location import Location
from impute_dask.storage.parquet.assembler import Assembler
from impute_dask.storage.parquet.chunks import Chunk, Style, encode
from impute_dask.storage.parquet.footer import Footer
from impute_dask.storage.parquet.runs import encode_runs
from impute_dask.table import numbers
from impute_dask.table.arrays import concat, from_slots, plain, working_type
from impute_dask.table.changes import Records
from impute_dask.table.literals import as_text
from impute_dask.threads import fan_out

EMPTY = "audit/schema.parquet"
"""Always there, so that an audit with no records can still be queried."""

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
    "step": pa.int32(),
    "run": pa.string(),
    "donors": pa.list_(pa.field("element", _DONOR, False)),
}
_STYLES = {
    "row": Style("none", encoding="DELTA_BINARY_PACKED"),
    "value_float": Style("lz4"),
    "value_text": Style(dictionary=True),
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
    """The matching records of one audit file. Statistics spare the row groups that have none."""
    from pyarrow.dataset import ParquetFileFormat

    with location.open() as file:
        for group in ParquetFileFormat().make_fragment(file).split_by_row_group(wanted):
            yield group.to_table(filter=wanted, use_threads=False)


def value_column(values: pa.Array) -> tuple[str, pa.Array]:
    """Which of the three value columns holds these values exactly, and how."""
    if types.is_floating(values.type):
        return "value_float", values.cast(pa.float64())
    if types.is_integer(values.type) and values.type != pa.uint64():
        return "value_int", values.cast(pa.int64())
    return "value_text", as_text(values)


class AuditFormat:
    def __init__(self, key: Mapping[str, pa.DataType]) -> None:
        self.key = {name: working_type(type_) for name, type_ in key.items()}
        self.schema = pa.schema(_FIELDS | ({"key": pa.struct(self.key)} if key else {}))

    @cached_property
    def footer(self) -> Footer:
        return Footer.of(self.schema)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return AuditFormat, (self.key,)


class AuditWriter:
    """Writes a row group for each batch, so the records of nearby rows lie together."""

    def __init__(self, sink: Sink, format_: AuditFormat, run: str) -> None:
        self._format, self._run = format_, run
        self._assembler = Assembler(sink, format_.footer)

    def write(self, batch: StoredBatch, records: Sequence[Records]) -> None:
        if not records:
            return
        rows = np.concatenate([part.rows for part in records])
        values = [None if part.values is None else value_column(part.values) for part in records]
        keys = [batch[name] for name in self._format.key]
        constant: dict[str, Callable[[Records], str | int | None]] = {
            "file": lambda _: batch.source.split.file.path,
            "run": lambda _: self._run,
            **{
                name: _getter(name)
                for name in ("column", "action", "method", "was", "reason", "step")
            },
        }

        def chunks(name: str) -> list[Chunk]:
            schema, type_ = self._format.footer.columns[name], self._format.schema.field(name).type
            parts: list[pa.Array | None] = []
            if name in constant:
                runs = [(_plain_bytes(constant[name](part)), len(part.rows)) for part in records]
                return [encode_runs(runs, schema.leaves[0])]
            if name == "row":
                parts = [from_slots(batch.positions(rows), type_)]
            elif name == "key":
                parts = [
                    pa.StructArray.from_arrays(
                        [plain(k.take(rows)) for k in keys], fields=list(type_)
                    )
                ]
            else:
                if name == "donors":
                    parts = [_donors(part) for part in records]
                else:
                    parts = [value[1] if value and value[0] == name else None for value in values]
                cells = [None if part is None else _only_value(part) for part in parts]
                if all(
                    part is None or cell is not None
                    for part, cell in zip(parts, cells, strict=True)
                ):
                    runs = [
                        (cell, len(part.rows)) for cell, part in zip(cells, records, strict=True)
                    ]
                    return [encode_runs(runs, leaf) for leaf in schema.leaves]
                type_ = next(part.type for part in parts if part is not None)
                lengths = (len(part.rows) for part in records)
                parts = [
                    pa.nulls(n, type_) if p is None else p
                    for p, n in zip(parts, lengths, strict=True)
                ]
            return encode(concat(parts), schema, _STYLES.get(name, Style()))

        columns = fan_out(chunks, self._format.schema.names)
        self._assembler.add([chunk for column in columns for chunk in column], len(rows))

    def finish(self, even_if_empty: bool = False) -> None:
        if self._assembler.groups or even_if_empty:
            self._assembler.finish()


def _getter(name: str) -> Callable[[Records], str | int | None]:
    return lambda records: getattr(records, name)


def _plain_bytes(value: str | int | None) -> bytes | None:
    if isinstance(value, int):
        return struct.pack("<i", value)
    return None if value is None else value.encode()


def _only_value(values: pa.Array) -> bytes | None:
    """The plain bytes of the one value that a statistic or a constant repeats."""
    if types.is_dictionary(values.type) and len(values.dictionary) == 1:
        return bytes(values.dictionary[0].as_buffer())
    if numbers.is_number(values.type):
        ticks = numbers.ticks(values)
        return ticks[:1].tobytes() if ticks[0] == ticks[-1] and (ticks == ticks[0]).all() else None
    return None


def _donors(records: Records) -> pa.Array | None:
    if records.donors is None or records.origins is None:
        return None
    is_donor = records.donors >= 0
    offsets = np.append(0, np.cumsum(np.einsum("ij->i", is_donor, dtype=np.int32))).astype(np.int32)
    files, rows = records.origins.locate(records.donors[is_donor])
    names = pa.DictionaryArray.from_arrays(files, records.origins.files, safe=False)
    fields = [_DONOR[0].with_type(names.type), _DONOR[1]]
    donors = pa.StructArray.from_arrays([names, rows], fields=fields)
    return pa.ListArray.from_arrays(
        offsets, donors, pa.list_(pa.field("element", donors.type, False))
    )
