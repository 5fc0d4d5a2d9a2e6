"""An input dataset: its files' footers, validated, and their rows cut into splits and tasks."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.listing import Listing, not_parquet
from impute_dask.io.location import Location
from impute_dask.io.schemas import (
    as_declared,
    categoricals_in,
    deserialize,
    key_type,
    renamed,
    stored_form,
    unify,
    with_types,
)
from impute_dask.io.splits import DatasetLayout, InputFile, RangeIndex, Split
from impute_dask.parquet.encoding import CODECS
from impute_dask.parquet.footer import ColumnSchema, Footer
from impute_dask.parquet.format import ENCRYPTED_MAGIC, MAGIC, ColumnChunk, Repetition
from impute_dask.parquet.reader import Span, leaf_positions, open_reader, reading
from impute_dask.table.arrays import working_type
from impute_dask.table.literals import parse
from impute_dask.table.paths import NULL_WORD
from impute_dask.table.source import RowIndex
from impute_dask.threads import Mapper, blocks, bundles

T = TypeVar("T")

SPAN_BYTES = 32 * 2**20
"""Small row groups are joined, and giant ones are sliced, to about this many decoded bytes."""
GIANT_BYTES = 96 * 2**20
MAX_COLUMNS = 20_000

SPLIT_BYTES = 256 * 2**20
"""A larger file is shared among workers, and assembled from the fragments that they write."""
TASK_BYTES = 32 * 2**20
TASK_FILES = 200

_OLD_DUCKDB = re.compile(r"DuckDB($| version v(0|1\.[0-4])\.)")


@dataclass(frozen=True)
class FileInfo:
    schema: bytes
    """The Arrow schema without its metadata, serialized so that equal ones can be shared."""
    spans: list[Span]
    categoricals: Mapping[str, bool]
    empty: frozenset[str]
    """The flat columns that hold no value."""
    int96: frozenset[str]
    index: RangeIndex | None = None
    spells_null: bool = False
    """Whether its writer names the folder of a missing key NULL, as DuckDB 1 did."""

    def columns(self, declared: pa.Schema | None, others: pa.Schema | None) -> pa.Schema:
        """Its schema beside the columns that `others` types. A column without a value takes any
        type, and INT96 does not say whether it is in UTC."""
        schema = as_declared(deserialize(self.schema), declared)
        typed = {field.name: field.type for field in others or [] if not types.is_null(field.type)}
        if self.index and self.index.name in typed.keys() - schema.names:
            schema = schema.append(pa.field(self.index.name, pa.int64()))
        zoned = {n: typed[n] for n in self.int96 & typed.keys() if getattr(typed[n], "tz", None)}
        return with_types(schema, zoned | dict.fromkeys(self.empty & typed.keys(), pa.null()))


def inspect(location: Location) -> FileInfo:
    with location.open(fetch=False) as file, reading(location):
        _check_ends(location, file)
        reader = open_reader(file)
        metadata, schema = reader.metadata, reader.schema_arrow
        if len(schema) > MAX_COLUMNS:
            raise InputError(
                f"{location} has {len(schema):,} columns; the limit is {MAX_COLUMNS:,}. "
                "Split it by columns."
            )
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise InputError(
                f"{location} has several columns named {quoted_list(repeated)}. Rename them."
            )
        _check_chunks(location, footer := Footer.read(file), file.size())
        flat = [column for column in footer.columns.values() if column.is_flat]
        serialized = schema.remove_metadata().serialize().to_pybytes()
        stored = metadata.metadata or {}
        return FileInfo(
            serialized,
            _spans(metadata, schema),
            categoricals_in(stored.get(b"pandas"), stored.get(b"ARROW:schema")),
            frozenset(c.name for c in flat if metadata.num_rows and _is_empty(footer, c)),
            frozenset(column.name for column in flat if column.is_int96),
            _range_index(schema, metadata.num_rows),
            bool(_OLD_DUCKDB.match(metadata.created_by or "")),
        )


@dataclass(frozen=True)
class Dataset:
    layout: DatasetLayout
    splits: list[Split]

    @classmethod
    def of(
        cls,
        listing: Listing,
        footers: Mapping[str, FileInfo | InputError],
        known: pa.Schema | None = None,
        hints: Mapping[str, pa.DataType] | None = None,
        known_keys: pa.Schema | None = None,
        aliases: Mapping[str, str] | None = None,
        wanted: Collection[str] = (),
        stores_indexes: bool = False,
    ) -> "Dataset":
        """The schema is at least as wide as `known`, and the path keys as `known_keys`. `hints`
        types the columns and keys whose files do not. `aliases` maps other names to columns.
        A pandas RangeIndex counts as a column if it is `wanted` or has a hint. It becomes one
        of the files with `stores_indexes`, since a range cannot label rows that come and go."""
        paths, inspected = list(listing.files), list[FileInfo]()
        for item in (footers[path] for path in paths):
            if isinstance(item, InputError):
                raise item
            inspected.append(item)
        declared, fixed_keys = listing.declared or [], {f.name: f.type for f in known_keys or []}
        hints = {f.name: f.type for f in declared} | dict(hints or {}) | fixed_keys

        examples: dict[bytes, Location] = {}
        for path, item in zip(paths, inspected, strict=True):
            if item.schema not in examples:
                examples[item.schema] = listing.location(path)
        schemas = list(map(deserialize, examples))
        schema = _unified(listing, dict(zip(paths, inspected, strict=True)), known, aliases or {})
        schema = pa.schema(
            f.with_type(hints[f.name]) if types.is_null(f.type) and f.name in hints else f
            for f in schema
        )

        # A Delta table can declare columns that no file has yet.
        keyed = {key for path in paths for key in listing.partition(path)} | fixed_keys.keys()
        taken = {*schema.names, *keyed, *(aliases or {})}
        fields = [*schema, *(f for f in declared if f.name not in taken)]
        if declared and known is None:
            positions = {field.name: i for i, field in enumerate(declared)}
            fields.sort(key=lambda field: positions.get(field.name, len(positions)))
        named_indexes = {item.index.name for item in inspected if item.index}
        if stores_indexes:
            fields += [pa.field(name, pa.int64()) for name in sorted(named_indexes - taken)]
        schema = pa.schema(fields)

        keys = fixed_keys | _key_types(map(listing.partition, paths), schema, hints)
        key_types = keys | {key: schema.field(key).type for key in keyed if key in schema.names}
        words = {key for key, type_ in key_types.items() if types.is_string(working_type(type_))}
        index, splits, first = {schema: i for i, schema in enumerate(examples)}, [], 0
        for path, item in zip(paths, inspected, strict=True):
            rows = sum(span.rows for span in item.spans)
            stamp, values = listing.files[path], listing.partition(path)
            if NULL_WORD in values.values():
                kept = () if item.spells_null else words
                values = {k: v if v != NULL_WORD or k in kept else None for k, v in values.items()}
            relocated = listing.relocated.get(path)
            file = InputFile(
                path, stamp, index[item.schema], values, first, rows, relocated, item.index
            )
            runs = _group_spans(item.spans)
            splits += [Split(file, run, i, len(runs)) for i, run in enumerate(runs)]
            first += rows
        indexes = sorted((named_indexes & {*wanted, *hints}) - {*schema.names, *keys})
        templates = _templates(schema, schemas, list(examples.values()))
        categoricals = {n: o for item in inspected for n, o in item.categoricals.items()}
        layout = DatasetLayout(
            listing.root, schemas, schema, keys, templates, aliases or {}, categoricals, indexes
        )
        return cls(layout, splits)

    @cached_property
    def files(self) -> list[InputFile]:
        return [split.file for split in self.splits if split.number == 0]

    @cached_property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @cached_property
    def row_index(self) -> RowIndex:
        return RowIndex.of({file.path: file.first for file in self.files})

    @property
    def largest_batch(self) -> int:
        return max((span.size for split in self.splits for span in split.spans), default=0)

    @cached_property
    def tasks(self) -> list[list[Split]]:
        return bundle_tasks(self.splits, lambda split: split.size) or [[]]

    def only(self, paths: Iterable[str]) -> "Dataset":
        """Some of the files, whose rows keep their ordinals."""
        wanted = set(paths)
        return Dataset(self.layout, [split for split in self.splits if split.file.path in wanted])

    def partitions(self) -> list[tuple[dict[str, pa.Array], int]]:
        """Each file's partition keys, and its rows."""
        keys = dict.fromkeys(key for file in self.files for key in file.partition)
        examples = {(key, f.partition.get(key)): f for f in reversed(self.files) for key in keys}
        values = {pair: self.layout.constant(file, pair[0]) for pair, file in examples.items()}
        return [({k: values[k, f.partition.get(k)] for k in keys}, f.rows) for f in self.files]


def bundle_tasks(files: Iterable[T], size: Callable[[T], int]) -> list[list[T]]:
    """Group small files into tasks. The grouping depends on the files, never on the workers."""
    return bundles(files, size, TASK_BYTES, TASK_FILES)


def inspect_files(listing: Listing, mapper: Mapper) -> dict[str, FileInfo | InputError]:
    """Each file's footer, or why it cannot be read."""
    locations = list(map(listing.location, listing.files))
    tasks = [locations[part] for part in blocks(len(locations), TASK_FILES)]
    results = mapper(_inspect_all, tasks, "Reading footers")
    return dict(zip(listing.files, chain.from_iterable(results), strict=True))


def _unified(
    listing: Listing,
    files: Mapping[str, FileInfo],
    known: pa.Schema | None,
    aliases: Mapping[str, str],
) -> pa.Schema:
    examples: dict[tuple[bytes, frozenset[str]], str] = {}
    for path, file in files.items():
        examples.setdefault((file.schema, file.empty), path)
    typed = {field.name: field for field in known or []}
    for file in (files[path] for path in examples.values() if len(examples) > 1):
        unsure = file.empty | file.int96
        fields = file.columns(listing.declared, None)
        typed |= {f.name: f for f in fields if f.name not in unsure and not types.is_null(f.type)}
    origins: list[object] = list(map(listing.location, examples.values()))
    schemas = [
        renamed(aliases, files[path].columns(listing.declared, pa.schema(typed.values())), origin)
        for path, origin in zip(examples.values(), origins, strict=True)
    ]
    if known is not None:
        schemas, origins = [known, *schemas], ["the earlier runs", *origins]
    return unify(schemas, origins)


def _is_empty(footer: Footer, column: ColumnSchema) -> bool:
    return column.elements[0].repetition == Repetition.OPTIONAL and all(
        (statistics := group.columns[column.first_leaf].meta.statistics) is not None
        and statistics.null_count == group.num_rows
        for group in footer.meta.row_groups
    )


def _range_index(schema: pa.Schema, rows: int) -> RangeIndex | None:
    """Like pyarrow, this ignores an index of another length, which was copied from elsewhere."""
    pandas = (schema.metadata or {}).get(b"pandas", b"")
    if b'"range"' in pandas and b'"range", "name": null' not in pandas:
        with suppress(ValueError, KeyError, TypeError):
            (index,) = json.loads(pandas)["index_columns"]
            values = range(index["start"], index["stop"], index["step"])
            if index["name"] is not None and len(values) == rows:
                return RangeIndex(str(index["name"]), values)
    return None


def _check_ends(location: Location, file: pa.NativeFile) -> None:
    head, tail = file.read_at(4, 0), file.read_at(4, max(file.size() - 4, 0))
    if ENCRYPTED_MAGIC in (head, tail):
        raise _encrypted(location)
    if not MAGIC.startswith(head):
        raise not_parquet(location)
    if tail != MAGIC or file.size() < 12:
        raise InputError(
            f"{location} is {'truncated: its Parquet footer is missing' if head else 'empty'}. Its "
            "writer may have failed or may still be running. Write or copy it again."
        )


def _check_chunks(location: Location, footer: Footer, size: int) -> None:
    if footer.meta.encryption is not None:
        raise _encrypted(location)
    physical = [leaf.element.type for column in footer.columns.values() for leaf in column.leaves]
    for group in footer.meta.row_groups:
        if group.num_rows < 0 or [c.meta and c.meta.type for c in group.columns] != physical:
            raise pa.ArrowInvalid("a row group does not match its schema")
        for chunk in group.columns:
            if chunk.file_path:
                raise InputError(
                    f"{location} only points at other files. Give their folder instead."
                )
            if group.num_rows and not _lies_within(chunk, size):
                raise pa.ArrowInvalid("a column chunk lies outside the file")
            if chunk.meta.codec not in CODECS:
                raise InputError(
                    f"{location} is corrupt, or compressed with LZO. Write it with zstd."
                )


def _lies_within(chunk: ColumnChunk, size: int) -> bool:
    meta = chunk.meta
    ranges = (
        (meta.data_page_offset, 0),
        (meta.dictionary_page_offset or meta.data_page_offset, meta.compressed_size),
        (meta.bloom_filter_offset, meta.bloom_filter_length),
        (chunk.column_index_offset, chunk.column_index_length),
        (chunk.offset_index_offset, chunk.offset_index_length),
    )
    return all(0 <= (at or 0) <= (at or 0) + (length or 0) <= size for at, length in ranges)


def _encrypted(location: Location) -> InputError:
    return InputError(f"{location} is encrypted, which is not supported. Write a decrypted copy.")


def _spans(metadata: pq.FileMetaData, schema: pa.Schema) -> list[Span]:
    # Encoded sizes understate what dictionaries and runs decode to: a cell counts 8 bytes or more.
    width = 8 * sum(map(len, leaf_positions(schema).values()))
    spans: list[Span] = []
    start = 0
    for g in range(metadata.num_row_groups):
        group = metadata.row_group(g)
        rows, size = group.num_rows, max(group.total_byte_size, group.num_rows * width)
        if rows and size > GIANT_BYTES:
            for part in blocks(rows, max(rows * SPAN_BYTES // size, 1)):
                skip, length = part.start, part.stop - part.start
                spans.append(Span((g,), start + skip, length, size * length // rows, skip))
        elif rows and spans and spans[-1].skip is None and spans[-1].size + size <= SPAN_BYTES:
            last = spans[-1]
            spans[-1] = Span((*last.groups, g), last.start, last.rows + rows, last.size + size)
        elif rows:
            spans.append(Span((g,), start, rows, size))
        start += rows
    return spans


def _inspect_all(locations: list[Location]) -> list[FileInfo | InputError]:
    results: list[FileInfo | InputError] = []
    for location in locations:
        try:
            results.append(inspect(location))
        except InputError as error:
            results.append(error)
    return results


def _group_spans(spans: list[Span]) -> list[list[Span]]:
    """Cut a file's spans into splits. The slices of one row group stay together."""
    if len(spans) < 2:
        return [spans]
    groups = [list(slices) for _, slices in groupby(spans, key=lambda span: span.groups)]
    runs = bundles(groups, lambda slices: sum(span.size for span in slices), SPLIT_BYTES)
    return [list(chain(*run)) for run in runs]


def _key_types(
    partitions: Iterable[Mapping[str, str | None]],
    schema: pa.Schema,
    hints: Mapping[str, pa.DataType],
) -> dict[str, pa.DataType]:
    """The types of the keys that are only in paths. A column in the files takes precedence."""
    texts: dict[str, set[str | None]] = {}
    for partition in partitions:
        for key, text in partition.items():
            texts.setdefault(key, set()).add(text)
    by_folded_name: dict[str, str] = {}
    for key in texts:
        if (other := by_folded_name.setdefault(key.casefold(), key)) != key:
            raise InputError(
                f"Folders spell one key as {quoted_list([other, key])}. Rename them alike."
            )
    keys = {k: hints.get(k) or key_type(v) for k, v in texts.items() if k not in schema.names}
    for key, type_ in keys.items():
        spellings: dict[pa.Scalar, str] = {}
        for text in sorted(text for text in texts[key] if text is not None and text != NULL_WORD):
            try:
                if (other := spellings.setdefault(parse(text, type_)[0], text)) != text:
                    raise ValueError(f"it equals {key}={other} if the key is {type_}")
            except ValueError as error:
                raise InputError(
                    f"Folder {key}={text}: {error}, as in the data that the model was fitted on. "
                    "Rename the folder, or fit again."
                ) from error
    return keys


def _templates(
    unified: pa.Schema, schemas: Sequence[pa.Schema], examples: Sequence[Location]
) -> dict[str, bytes]:
    """For each column that some file lacks or has in a narrower type, a footer with its final
    type."""
    forms = [{field.name: stored_form(field.type) for field in schema} for schema in schemas]
    wanted: dict[int, list[str]] = {}
    for field in unified:
        has = [form.get(field.name) == stored_form(field.type) for form in forms]
        if any(has) and not all(has):
            wanted.setdefault(has.index(True), []).append(field.name)
    templates = {}
    for i, names in wanted.items():
        with examples[i].open(fetch=False) as file:
            footer = Footer.read(file)
        for name in names:
            meta = footer.with_columns([footer.columns[name]]).meta
            templates[name] = meta.replace(key_value_metadata=None).encode()
    return templates
