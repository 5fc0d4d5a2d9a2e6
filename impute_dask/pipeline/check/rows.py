"""Traces rows from file to file by their hashes.

A hold keeps a sample of its faulty rows, by which they are recognised after a compaction. The
sample is the rows with the lowest hashes (a bottom-k sketch): a repair changes them, and moving
them to other files does not.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.incremental.request import Fault, Overlap, partition_of
from impute_dask.io.dataset import Dataset
from impute_dask.io.inspection import inspect
from impute_dask.io.listing import Listing
from impute_dask.io.manifest import RowSample
from impute_dask.io.splits import ParquetBatch
from impute_dask.pipeline.fit.shuffle import shuffle
from impute_dask.pipeline.session import Session, as_tasks
from impute_dask.table.arrays import is_present, run_starts, value_type
from impute_dask.table.hashing import hash_rows, mix
from impute_dask.table.missing import NullifiedColumn

T = TypeVar("T")

SAMPLE_SIZE = 64
"""With this many rows, the share that is found again has a standard error of about 6%."""
_GAP_CHECKS = {"outage", "sentinel", "missing_rate", "max_filled", "max_unfilled"}
DILUTABLE_CHECKS = _GAP_CHECKS | {"distribution"}
"""The checks that faulty rows would pass once they are compacted with good ones."""
Sentinels = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class RowReader:
    """Reads each file under its own schema, so that files which disagree can be compared."""

    key_types: Mapping[str, pa.DataType]
    """The types of the partition keys, which cannot be inferred from one file."""
    aliases: Mapping[str, str]
    known: pa.Schema | None = None
    """If given, columns are widened to it."""
    key: Sequence[str] = ()

    @classmethod
    def of(cls, session: Session) -> "RowReader":
        key_types = {key.name: key.type for key in session.partition_keys}
        return cls(key_types, session.recipe.aliases(), key=session.recipe.key)

    def batches(self, file: Listing) -> Iterator[ParquetBatch]:
        footers = {path: inspect(file.location(path)) for path in file.files}
        dataset = Dataset.of(
            file, footers, self.known, self.key_types, aliases=self.aliases, wanted=self.key
        )
        return dataset.layout.batches(dataset.splits)


def flat_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if not pa.types.is_nested(value_type(field.type))]


def cells(batch: ParquetBatch, columns: Sequence[str]) -> list[pa.Array]:
    batch.load(columns)
    return [batch[name] if name in batch.types else pa.nulls(batch.rows) for name in columns]


def hashes(batch: ParquetBatch, columns: Sequence[str]) -> np.ndarray:
    return hash_rows(cells(batch, columns), batch.rows)


def shuffle_hashes(
    session: Session,
    reader: RowReader,
    files: Mapping[int, Listing],
    columns: Sequence[str],
    finish: Callable[[str, pa.Table], T],
    label: str,
    skip_unreadable: bool = False,
) -> list[T]:
    """Calls `finish` on blocks of (hash, file number) records. Equal rows are in one block."""

    def produce(task: Sequence[tuple[int, Listing]]) -> Iterator[dict[str, pa.Table]]:
        for number, file in task:
            with suppress(InputError) if skip_unreadable else nullcontext():
                for batch in reader.batches(file):
                    numbers = np.full(batch.rows, number, np.uint32)
                    yield {"rows": pa.table({"hash": hashes(batch, columns), "file": numbers})}

    sizes = (stamp.size for file in files.values() for stamp in file.files.values())
    tasks, scratch = as_tasks(files.items(), sizes), session.staging / "shuffle"
    return shuffle(session.engine, produce, tasks, finish, scratch, label).get("rows", [])


def count_overlaps(
    session: Session, old: Listing, new: Listing, columns: Sequence[str]
) -> dict[Overlap, int]:
    """For each set of files, how many distinct rows are in all of them and in no other."""
    reader, paths = RowReader.of(session), [*old.files, *new.files]
    files = dict(enumerate([*old.per_file(), *new.per_file()]))
    # The plan already knows which files are unreadable.
    counts = shuffle_hashes(
        session, reader, files, columns, _file_sets, "Tracing rows", skip_unreadable=True
    )
    return {
        Overlap(
            frozenset(paths[i] for i in numbers if i < len(old.files)),
            frozenset(paths[i] for i in numbers if i >= len(old.files)),
        ): rows
        for numbers, rows in sum(counts, Counter()).items()
    }


def sample_held_rows(
    session: Session, held: Listing, faults: Mapping[str, Sequence[Fault]], schema: pa.Schema
) -> dict[str, RowSample]:
    """A sample for each partition of the held files."""
    recipe, flat = session.recipe, flat_columns(schema)
    wanted: dict[str, tuple[list[str], Sentinels]] = {}
    for name, group in faults.items():
        faulty = dict.fromkeys(n for f in group if (n := f.finding["column"]) and n in flat)
        gaps = {
            column: [*recipe.missing_values.get(column, []), *fault.sentinels]
            for fault in group
            if fault.finding["check"] in _GAP_CHECKS and (column := fault.finding["column"])
        }
        wanted[name] = [*recipe.key, *faulty] if recipe.key else flat, gaps

    work = partial(_lowest_hashes, RowReader.of(session), wanted)
    samples: dict[str, RowSample] = {}
    for path, batches in session.map_files(work, held, "Sampling held rows").items():
        name = partition_of(path)
        for lowest, rows in batches:
            sample = samples.setdefault(name, {"columns": wanted[name][0], "hashes": [], "rows": 0})
            sample["hashes"] = sorted({*sample["hashes"], *lowest})[:SAMPLE_SIZE]
            sample["rows"] += rows
    return samples


def find_held_rows(
    session: Session, new: Listing, samples: Sequence[RowSample]
) -> list[dict[str, set[str]]]:
    """For each sample, the files that its rows have moved to unrepaired, with their hashes.

    If all are there, nothing was repaired. If most are, among other rows, no check would see them.
    """
    wanted: dict[tuple[str, ...], set[int]] = {}
    for sample in samples:
        numbers = (int(text, 16) for text in sample["hashes"])
        wanted.setdefault(tuple(sample["columns"]), set()).update(numbers)
    arrays = {columns: np.array(list(values), np.uint64) for columns, values in wanted.items()}
    work = partial(_find_hashes, RowReader.of(session), arrays)
    rows, files = dict[str, int](), dict[tuple[tuple[str, ...], str], list[str]]()
    for path, (count, matches) in session.map_files(work, new, "Tracing held rows").items():
        rows[path] = count
        for match in matches:
            files.setdefault(match, []).append(path)

    results = []
    for sample in samples:
        hits: dict[str, set[str]] = {}
        for text in sample["hashes"]:
            for path in files.get((tuple(sample["columns"]), text), ()):
                hits.setdefault(path, set()).add(text)
        share = len(set().union(*hits.values())) / max(len(sample["hashes"]), 1)
        is_diluted = sum(rows[path] for path in hits) > sample["rows"]
        results.append(hits if share == 1 or (share >= 0.5 and is_diluted) else {})
    return results


def _as_hex(hashed: np.ndarray) -> list[str]:
    return [f"{value:016x}" for value in hashed.tolist()]


def _lowest_hashes(
    reader: RowReader, wanted: Mapping[str, tuple[list[str], Sentinels]], file: Listing
) -> list[tuple[list[str], int]]:
    """For each batch, the lowest hashes of its faulty rows, and its number of rows."""
    results = []
    for batch in reader.batches(file):
        columns, gaps = wanted[partition_of(batch.path)]
        lowest = np.unique(hashes(batch, columns)[_has_gap(batch, gaps)])[:SAMPLE_SIZE]
        results.append((_as_hex(lowest), batch.rows))
    return results


def _has_gap(batch: ParquetBatch, sentinels: Sentinels) -> np.ndarray:
    if not sentinels or not sentinels.keys() <= batch.types.keys():
        return np.ones(batch.rows, bool)
    cleaned = (NullifiedColumn.of(batch[name], values).array for name, values in sentinels.items())
    return ~np.all(list(map(is_present, cleaned)), axis=0)


def _find_hashes(
    reader: RowReader, wanted: Mapping[tuple[str, ...], np.ndarray], file: Listing
) -> tuple[int, set[tuple[tuple[str, ...], str]]]:
    """The file's number of rows, and the wanted hashes that it has, each with its columns."""
    matches, rows = set[tuple[tuple[str, ...], str]](), 0
    with suppress(InputError):  # the plan already knows which files are unreadable
        for batch in reader.batches(file):
            rows += batch.rows
            for columns, values in wanted.items():
                hits = values[np.isin(values, hashes(batch, columns))]
                matches.update((columns, text) for text in _as_hex(hits))
    return rows, matches


def _file_sets(_: str, records: pa.Table) -> Counter[tuple[int, ...]]:
    distinct = records.group_by(["hash", "file"], use_threads=False).aggregate([])
    distinct = distinct.sort_by([("hash", "ascending"), ("file", "ascending")])
    files, starts = distinct["file"].to_numpy(), run_starts(distinct["hash"].to_numpy())
    ends = np.append(starts[1:], len(files))
    signatures = np.add.reduceat(mix(files), starts)
    _signatures, examples, counts = np.unique(signatures, return_index=True, return_counts=True)
    sets = (tuple(files[starts[i] : ends[i]].tolist()) for i in examples)
    return Counter(dict(zip(sets, counts.tolist(), strict=True)))
