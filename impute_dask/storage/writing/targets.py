"""How each column of an output file derives from its input file."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError
from impute_dask.storage.parquet import physical
from impute_dask.storage.parquet.footer import ColumnSchema, Footer
from impute_dask.storage.parquet.format import FileMetaData, Repetition
from impute_dask.storage.reading.layout import OpenSplit, StoredBatch
from impute_dask.storage.schemas import stored_form
from impute_dask.table.arrays import is_present, slots, value_type


@dataclass(frozen=True)
class Target:
    field: pa.Field
    schema: ColumnSchema
    own: ColumnSchema | None
    """The column in the input file, if it is there."""
    keeps_type: bool
    is_generated: bool = False
    """Whether pyarrow made `schema` from the field, rather than it coming from a file."""

    @property
    def name(self) -> str:
        return str(self.field.name)

    @property
    def is_copy(self) -> bool:
        return self.schema is self.own

    @property
    def is_categorical(self) -> bool:
        """Whether its dictionary page holds the order of its levels, and so must stay whole."""
        return bool(types.is_dictionary(self.field.type))

    def read(self, batch: StoredBatch) -> pa.Array:
        """The column before any fill, ready to be encoded."""
        if self.keeps_type:
            if not (self.schema.is_flat and physical.round_trips(self.schema.elements[0])):
                return batch.physical(self.name)
            return self.store(batch.own(self.name))
        if self.own is not None and self.own.is_int96:
            self._refuse_lost_nanoseconds(batch)
        if self.schema.is_flat:
            return self.store(batch[self.name])
        return (
            batch[self.name]
            if self.is_generated
            else physical.physical_nulls(self.schema, batch.rows)
        )

    def store(self, values: pa.Array) -> pa.Array:
        return physical.to_physical(values, self.schema.elements[0])

    def _refuse_lost_nanoseconds(self, batch: StoredBatch) -> None:
        """INT96 is read in microseconds."""
        cells = batch.physical(self.name)
        if (slots(cells, physical.INT96)["nanos"][is_present(cells)] % 1000).any():
            raise _unfaithful(self.name, batch.source)


class Targets:
    """The columns of one output file."""

    def __init__(self, source: OpenSplit, wanted: pa.Schema) -> None:
        self._source, self._wanted = source, wanted
        self._schema = source.layout.schemas[source.split.file.schema]
        self.is_identity = wanted is self._schema or wanted.equals(self._schema)

    @cached_property
    def columns(self) -> list[Target]:
        return [self._target(field) for field in self._wanted]

    @cached_property
    def footer(self) -> Footer:
        if self.is_identity:
            return self._source.footer
        footer = self._source.footer.with_columns([target.schema for target in self.columns])
        return footer.describing(self._schema, self._wanted)

    def replaced(self) -> pa.Schema:
        """The input's columns that the output lacks, or holds in another type."""
        kept = (
            {t.name for t in self.columns if t.is_copy}
            if not self.is_identity
            else self._schema.names
        )
        return pa.schema(field for field in self._schema if field.name not in kept)

    def _target(self, field: pa.Field) -> Target:
        own = self._source.footer.columns.get(field.name)
        if own is not None:
            before = field if self.is_identity else self._schema.field(field.name)
            if before.type == field.type or stored_form(before.type) == stored_form(field.type):
                if before.nullable == field.nullable:
                    return Target(field, own, own, keeps_type=True)
                if own.elements[0].repetition == Repetition.REQUIRED:
                    return Target(field, own.optional(), own, keeps_type=True)
        is_nested = types.is_nested(value_type(field.type))
        if own is not None and is_nested and (own.is_int96 or _has_variant(own)):
            raise _unfaithful(field.name, self._source)
        if (encoded := self._source.layout.templates.get(field.name)) and not (is_nested and own):
            template = Footer(FileMetaData.decode(encoded)).columns[field.name]
            if template.elements[0].repetition != Repetition.REPEATED:
                return Target(
                    field, template.optional() if field.nullable else template, own, False
                )
        generated = Footer.of(pa.schema([field])).columns[field.name]
        return Target(field, generated, own, keeps_type=False, is_generated=True)


def _has_variant(column: ColumnSchema) -> bool:
    return any(e.logical_type and e.logical_type.variant for e in column.elements)


def _unfaithful(name: str, source: OpenSplit) -> InputError:
    return InputError(
        f"Column {name!r} has another type in {source.location} than in other files, and cannot "
        "be widened without loss. Give it one type in all files."
    )
