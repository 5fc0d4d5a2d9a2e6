"""How each column of an output file derives from the input file and from a batch's fills."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.schemas import stored_form
from impute_dask.io.splits import OpenSplit, ParquetBatch
from impute_dask.parquet import physical
from impute_dask.parquet.footer import ColumnSchema, Footer
from impute_dask.parquet.format import FileMetaData, Repetition
from impute_dask.table.arrays import (
    buffer_view,
    compact,
    concat,
    decoded,
    is_present,
    patch,
    value_type,
    within,
)
from impute_dask.table.edits import AuditRecords, Changes


@dataclass(frozen=True)
class OutputColumn:
    field: pa.Field
    schema: ColumnSchema
    original: ColumnSchema | None
    """The column in the input file, if it is there."""
    keeps_type: bool
    is_generated: bool = False
    """Whether pyarrow made `schema` from the field, rather than it coming from a file."""

    @property
    def name(self) -> str:
        return str(self.field.name)

    @property
    def is_copy(self) -> bool:
        return self.schema is self.original

    @property
    def is_categorical(self) -> bool:
        """Whether its dictionary page holds the order of its levels, and so must stay whole."""
        return bool(types.is_dictionary(self.field.type))

    def read(self, batch: ParquetBatch) -> pa.Array:
        """The column before any fill, ready to be encoded."""
        if self.keeps_type:
            if not (self.schema.is_flat and physical.round_trips(self.schema.elements[0])):
                return batch.physical(self.name)
            return self.store(batch.in_file_type(self.name))
        if self.original is not None and self.original.is_int96:
            self._refuse_lost_nanoseconds(batch)
        if self.schema.is_flat:
            return self.store(batch[self.name])
        if self.is_generated:
            return batch[self.name]
        return physical.physical_nulls(self.schema, batch.rows)

    def store(self, values: pa.Array) -> pa.Array:
        return physical.to_physical(values, self.schema.elements[0])

    def refuse_outside_enum(self, fills: pa.Array) -> None:
        """Polars keeps an Enum's levels in the field, and reads any other value as null."""
        metadata = self.field.metadata or {}
        if (encoded := metadata.get(b"_PL_ENUM_VALUES2", metadata.get(b"_PL_ENUM_VALUES"))) is None:
            return
        levels = set()
        while encoded:  # each is its length, a semicolon and its bytes
            length, _, rest = encoded.partition(b";")
            levels.add(rest[: int(length)].decode())
            encoded = rest[int(length) :]
        if others := set(decoded(fills).drop_null().unique().to_pylist()) - levels:
            raise InputError(
                f"Column {self.name!r} is a Polars Enum that lacks {quoted_list(sorted(others))}, "
                "so Polars would read that fill as null. Add it to the Enum, or cast the column."
            )

    def _refuse_lost_nanoseconds(self, batch: ParquetBatch) -> None:
        """INT96 is read in microseconds."""
        cells = batch.physical(self.name)
        if (buffer_view(cells, physical.INT96)["nanos"][is_present(cells)] % 1000).any():
            raise _lossy_widening(self.name, batch.source)


class OutputColumns:
    """The columns of one output file."""

    def __init__(self, source: OpenSplit, wanted: pa.Schema) -> None:
        self._source, self._wanted = source, wanted
        self._schema = source.layout.schemas[source.split.file.schema]
        self.is_identity = wanted is self._schema or wanted.equals(self._schema)

    @cached_property
    def columns(self) -> list[OutputColumn]:
        return [self._plan_column(field) for field in self._wanted]

    @cached_property
    def footer(self) -> Footer:
        if self.is_identity:
            return self._source.footer
        footer = self._source.footer.with_columns([target.schema for target in self.columns])
        return footer.with_schema_metadata(self._schema, self._wanted)

    def replaced(self) -> pa.Schema:
        """The input's columns that the output lacks, or holds in another type."""
        if self.is_identity:
            return pa.schema([])
        kept = {column.name for column in self.columns if column.is_copy}
        return pa.schema(field for field in self._schema if field.name not in kept)

    def _plan_column(self, field: pa.Field) -> OutputColumn:
        original = self._source.footer.columns.get(field.name)
        if original is not None:
            before = field if self.is_identity else self._schema.field(field.name)
            if before.type == field.type or stored_form(before.type) == stored_form(field.type):
                if before.nullable == field.nullable:
                    return OutputColumn(field, original, original, keeps_type=True)
                if original.elements[0].repetition == Repetition.REQUIRED:
                    return OutputColumn(field, original.optional(), original, keeps_type=True)
        is_nested = types.is_nested(value_type(field.type))
        if original is not None and is_nested and (original.is_int96 or _has_variant(original)):
            raise _lossy_widening(field.name, self._source)
        if (encoded := self._source.layout.templates.get(field.name)) and not (
            is_nested and original
        ):
            template = Footer(FileMetaData.decode(encoded)).columns[field.name]
            if template.elements[0].repetition != Repetition.REPEATED:
                schema = template.optional() if field.nullable else template
                return OutputColumn(field, schema, original, keeps_type=False)
        generated = Footer.of(pa.schema([field])).columns[field.name]
        return OutputColumn(field, generated, original, keeps_type=False, is_generated=True)


class EditedBatch:
    """A batch with its changes applied. After `load`, its methods are thread-safe."""

    def __init__(self, batch: ParquetBatch, changes: Changes) -> None:
        self.batch, self._changes = batch, changes
        self._read: dict[str, pa.Array] = {}
        self._patched: dict[str, pa.Array] = {}

    @cached_property
    def _fills(self) -> dict[str, list[AuditRecords]]:
        return self._changes.fills()

    def filled(self, rows: slice) -> set[str]:
        """The columns that have a fill in these rows."""
        if rows.stop - rows.start == self.batch.rows:
            return set(self._fills)
        return {
            name
            for name, parts in self._fills.items()
            if any(len(part.rows[within(part.rows, rows)]) for part in parts)
        }

    def kept(self, rows: slice) -> np.ndarray | None:
        """The positions of the rows that are not dropped, or None if none is dropped."""
        keep = self._changes.keep
        return None if keep is None or keep[rows].all() else np.flatnonzero(keep[rows]) + rows.start

    def load(self, targets: Iterable[OutputColumn]) -> None:
        added = self._changes.added
        new = [target for target in targets if target.name not in self._read]
        self.batch.load(target.name for target in new)
        for target in new:
            name = target.name
            self._read[name] = added[name] if name in added else target.read(self.batch)

    def column(self, target: OutputColumn, rows: slice | np.ndarray) -> pa.Array:
        """Some rows of a column, with their fills."""
        array = self._patched.get(target.name)
        if array is None:
            array = self._patch(target)
            if len(self.batch.span.groups) > 1:
                self._patched[target.name] = array  # its next row group will ask again
        array = array[rows] if isinstance(rows, slice) else array.take(rows)
        # A batch's dictionary is that of all its row groups, which each would otherwise repeat.
        return array if target.is_categorical else compact(array)

    def added(self, target: OutputColumn, added: AuditRecords) -> pa.Array:
        """A column of added rows. Where one has no value of its own it repeats its parent's cell,
        be that null, NaN or a sentinel."""
        cells = added.cells.get(target.name)
        if cells is None:
            return self.column(target, added.rows)
        if not cells.null_count:
            return target.store(cells)
        present = np.flatnonzero(is_present(cells))
        return patch(self.column(target, added.rows), present, target.store(cells.take(present)))

    def _patch(self, target: OutputColumn) -> pa.Array:
        array, parts = self._read[target.name], self._fills.get(target.name)
        if not parts:
            return array
        for part in parts:
            target.refuse_outside_enum(part.values)
        rows = np.concatenate([part.rows for part in parts]) if parts[1:] else parts[0].rows
        return patch(array, rows, concat([target.store(part.values) for part in parts]))


def _has_variant(column: ColumnSchema) -> bool:
    return any(e.logical_type and e.logical_type.variant for e in column.elements)


def _lossy_widening(name: str, source: OpenSplit) -> InputError:
    return InputError(
        f"Column {name!r} has another type in {source.location} than in other files, and cannot "
        "be widened without loss. Give it one type in all files."
    )
