"""Splits, the units of work of a dataset, and the batches that a worker reads from them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask import threads
from impute_dask.errors import InputError
from impute_dask.io.location import Location, Stamp
from impute_dask.io.schemas import widen
from impute_dask.parquet.footer import Footer
from impute_dask.parquet.format import DICTIONARY
from impute_dask.parquet.physical import physical_footer
from impute_dask.parquet.reader import (
    Span,
    SpanReader,
    is_remote,
    leaf_positions,
    open_reader,
    reading,
)
from impute_dask.table.arrays import repeat, value_type, working, working_type
from impute_dask.table.hashing import seed_of
from impute_dask.table.literals import parse
from impute_dask.table.source import RawBatch

_LONG_COLUMN_ROWS = 50_000
_DICTIONARY_SLACK = 2 * 2**20
"""A dictionary is small if its chunk has at most this, plus two bytes a row (a rule of thumb)."""


class RangeIndex(NamedTuple):
    """A named pandas index of evenly spaced integers, which is stored only in the metadata."""

    name: str
    values: range


@dataclass(frozen=True)
class InputFile:
    path: str
    stamp: Stamp
    schema: int
    """Its position in `DatasetLayout.schemas`."""
    partition: dict[str, str | None]
    first: int
    """The ordinal of its first row."""
    rows: int
    relocated: Location | None = None
    """Where it is read, if not at its path in the input."""
    index: RangeIndex | None = None


@dataclass(frozen=True)
class Split:
    file: InputFile
    spans: list[Span]
    number: int
    of: int
    """How many splits the file has."""

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


@dataclass(frozen=True)
class DatasetLayout:
    """What a worker needs to read any split of a dataset."""

    root: Location
    schemas: list[pa.Schema]
    schema: pa.Schema
    """The unified schema of the files."""
    keys: dict[str, pa.DataType]
    """The partition keys that are only in paths."""
    templates: dict[str, bytes]
    """For each column whose type differs among files, a footer that has its unified type."""
    aliases: Mapping[str, str]
    """The column name for each alias."""
    categoricals: Mapping[str, bool]
    """The columns that the files' metadata calls categorical, and whether each is ordered."""
    indexes: Sequence[str] = ()
    """The range indexes that are read like columns."""

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        columns = dict(zip(self.schema.names, self.schema.types, strict=True))
        return columns | self.keys | dict.fromkeys(self.indexes, pa.int64())

    @cached_property
    def leaves(self) -> list[dict[str, range]]:
        return [leaf_positions(schema) for schema in self.schemas]

    @cached_property
    def strings(self) -> list[list[str]]:
        return [[f.name for f in s if types.is_string(working_type(f.type))] for s in self.schemas]

    def location(self, file: InputFile) -> Location:
        return file.relocated or self.root / file.path

    def constant(self, file: InputFile, name: str) -> pa.Array:
        """The one value of a column that the file lacks: its key in the path, or null."""
        if (text := file.partition.get(name)) is None:
            return pa.nulls(1, working_type(self.types[name]))
        try:
            return parse(text, self.types[name])
        except ValueError as error:
            raise InputError(f"{self.root / file.path}: folder key {name}: {error}.") from error

    @contextmanager
    def open(self, split: Split) -> Iterator["OpenSplit"]:
        location = self.location(split.file)
        with location.open() as file:
            if file.size() != split.file.stamp.size:
                raise InputError(f"{location} changed during the run. Run again.")
            yield OpenSplit(self, split, file)

    def batches(self, task: Sequence[Split]) -> Iterator["ParquetBatch"]:
        for split in task:
            with self.open(split) as opened:
                yield from opened.batches()


class OpenSplit:
    def __init__(self, layout: DatasetLayout, split: Split, file: pa.NativeFile) -> None:
        self.layout, self.split, self.file = layout, split, file
        self.location = layout.location(split.file)
        self.leaves = layout.leaves[split.file.schema]
        self.aliases = {n: alias for alias, n in layout.aliases.items() if alias in self.leaves}
        """The alias under which this file has each column, where it uses one."""
        with reading(self.location):
            self.metadata = open_reader(file).metadata

    def batches(self) -> Iterator["ParquetBatch"]:
        return (ParquetBatch(self, span) for span in self.split.spans)

    @cached_property
    def footer(self) -> Footer:
        return Footer.read(self.file)

    @cached_property
    def reader(self) -> SpanReader:
        """Strings that are stored with a small dictionary are read with it."""
        dictionaries = []
        for name in self.layout.strings[self.split.file.schema]:
            group = self.footer.meta.row_groups[self.split.spans[0].groups[0]]
            chunk = group.columns[leaf := self.leaves[name][0]].meta
            is_small = chunk.uncompressed_size <= _DICTIONARY_SLACK + 2 * group.num_rows
            if is_small and any(encoding in DICTIONARY for encoding in chunk.encodings):
                dictionaries.append(leaf)
        return SpanReader(self.file, self.metadata, self.leaves, dictionaries)

    @cached_property
    def physical_reader(self) -> SpanReader:
        return SpanReader(self.file, physical_footer(self.footer).for_pyarrow(), self.leaves)


class ParquetBatch(RawBatch):
    def __init__(self, source: OpenSplit, span: Span) -> None:
        self.source, self.span = source, span
        self.first, self.rows = source.split.file.first + span.start, span.rows
        self.types, self.path = source.layout.types, source.split.file.path
        self._decoded: dict[str, pa.Array] = {}
        self._unified: dict[str, pa.Array] = {}
        self._physical: dict[str, pa.Array] = {}

    def load(self, names: Iterable[str]) -> None:
        wanted = [
            n for n in dict.fromkeys(names) if n in self.source.leaves and n not in self._decoded
        ]
        if wanted:
            with reading(self.source.location):
                self._decoded |= self.source.reader.read(self.span, wanted)

    def check(self, names: Iterable[str]) -> None:
        """Decode the columns that nobody has read, only to find out whether they are corrupt."""
        for name in names:
            if name in self.source.leaves and name not in self._decoded:
                with reading(self.source.location):
                    self.source.reader.decode(self.span, name)

    def read_once(self, names: Iterable[str]) -> Callable[[str], RawBatch]:
        """Read long columns one at a time and keep none, so that each stays in the CPU cache.
        Threads and remote requests do better with several at once."""
        if (
            self.rows < _LONG_COLUMN_ROWS
            or threads.allowed.get() > 1
            or is_remote(self.source.file)
        ):
            return super().read_once(names)
        return lambda _: ParquetBatch(self.source, self.span)

    def head(self, rows: int) -> "ParquetBatch":
        if rows >= self.rows:
            return self
        return ParquetBatch(self.source, replace(self.span, rows=rows, skip=self.span.skip or 0))

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._unified:
            self._unified[name] = self._unify(name)
        return self._unified[name]

    def in_file_type(self, name: str) -> pa.Array:
        """A column of the file, in the working type of the file's own type."""
        self.load([name])
        return working(self._decoded[name])

    def physical(self, name: str) -> pa.Array:
        if name not in self._physical:
            with reading(self.source.location):
                self._physical |= self.source.physical_reader.read(self.span, [name])
        return self._physical[name]

    def row_hashes(self) -> np.ndarray:
        positions = self.positions(np.arange(self.rows)).astype(np.uint64)
        hashes = positions + np.uint64(seed_of(self.path))
        # Rows that are served one at a time tend to come under one file name.
        is_alone = self.source.split.file.rows == 1
        return hashes ^ self.content_hashes(self.source.leaves) if is_alone else hashes

    def is_absent(self, name: str) -> bool:
        present = (self.source.leaves, self.source.aliases, self.source.split.file.partition)
        index = self.source.split.file.index
        return not any(name in names for names in present) and not (index and index.name == name)

    def is_one_group(self, columns: Iterable[str]) -> bool:
        return self.source.split.file.partition.keys() >= set(columns)

    def null_count(self, name: str) -> int | None:
        if name in self._decoded or name not in self.source.leaves:
            return self[name].null_count
        leaf, nulls = self.source.leaves[name][0], 0
        for g in self.span.groups:
            # Not through pyarrow, whose statistics abort the process if they are damaged.
            statistics = self.source.footer.meta.row_groups[g].columns[leaf].meta.statistics
            if statistics is None or statistics.null_count is None or statistics.null_count < 0:
                return None
            nulls += statistics.null_count
        is_exact = self.span.skip is None and not types.is_nested(value_type(self.types[name]))
        return nulls if is_exact or not nulls else None

    def _unify(self, name: str) -> pa.Array:
        layout, type_ = self.source.layout, self.types[name]
        stored_name = self.source.aliases.get(name, name)
        if stored_name not in self.source.leaves:
            if (index := self.source.split.file.index) and index.name == name:
                values = index.values.start + index.values.step * self.positions(
                    np.arange(self.rows)
                )
                return widen(pa.array(values), type_, name, self.source.location)
            value = layout.constant(self.source.split.file, name)
            return pa.nulls(self.rows, value.type) if value.null_count else repeat(value, self.rows)
        array = self.in_file_type(stored_name)
        if types.is_string(value_type(array.type)):
            with reading(f"{self.source.location}, column {name!r},"):
                (array.dictionary if types.is_dictionary(array.type) else array).validate(full=True)
        if value_type(array.type) == working_type(type_):
            return array
        if array.null_count == len(array):
            return pa.nulls(self.rows, working_type(type_))
        return widen(array, type_, name, self.source.location)

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """The positions in their file of some rows of the batch."""
        return rows + self.span.start
