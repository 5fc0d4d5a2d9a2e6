"""An input dataset: one schema for its files, and their rows cut into splits and tasks."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import TypeVar

import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError, quoted_list
from impute_dask.io.inspection import FileInfo, inspect
from impute_dask.io.listing import Listing
from impute_dask.io.location import Location
from impute_dask.io.schemas import (
    deserialize,
    key_type,
    renamed,
    stored_form,
    unify,
)
from impute_dask.io.splits import DatasetLayout, InputFile, Split
from impute_dask.parquet.footer import Footer
from impute_dask.parquet.reader import Span
from impute_dask.table.arrays import working_type
from impute_dask.table.literals import parse
from impute_dask.table.paths import NULL_WORD
from impute_dask.table.source import RowIndex
from impute_dask.threads import Mapper, blocks, bundles

T = TypeVar("T")


SPLIT_BYTES = 256 * 2**20
"""A larger file is shared among workers, and assembled from the fragments that they write."""
TASK_BYTES = 32 * 2**20
TASK_FILES = 200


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
