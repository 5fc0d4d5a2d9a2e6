"""Reads each file under its own schema, so that files which disagree can be compared.

Follows rows from file to file by their hashes.

Samples of a hold's faulty rows, by which those are recognised after a compaction.

A sample is the rows with the lowest hashes (a bottom-k sketch). A repair changes them, and moving
them to other files does not.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.incremental.request import Fault, Overlap, partition_of
from impute_dask.io.dataset import TASK_BYTES, TASK_FILES, Dataset, inspect
from impute_dask.io.listing import Listing
from impute_dask.io.manifest import RowSample, decode_schema
from impute_dask.io.splits import StoredBatch
from impute_dask.pipeline.fit.shuffle import shuffle
from impute_dask.pipeline.session import Session
from impute_dask.table.arrays import is_present, run_starts, value_type
from impute_dask.table.hashing import hash_rows, mix
from impute_dask.table.missing import Cleaned
from impute_dask.threads import bundles

Numbered = tuple[int, Listing]
"""One file, and a number that stands for it."""


@dataclass(frozen=True)
class RowReader:
    key_types: Mapping[str, pa.DataType]
    """Of the keys in the paths, which one file cannot tell."""
    aliases: Mapping[str, str]
    known: pa.Schema | None = None
    """If given, columns are widened to it."""

    @classmethod
    def of(cls, session: Session) -> "RowReader":
        keys = decode_schema(session.previous["keys"]) if session.previous else []
        return cls({key.name: key.type for key in keys}, session.settings.recipe.aliases())

    def batches(self, file: Listing) -> Iterator[StoredBatch]:
        footers = {path: inspect(file.location(path)) for path in file.files}
        dataset = Dataset.of(file, footers, self.known, self.key_types, aliases=self.aliases)
        return dataset.layout.batches(dataset.splits)


def flat_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if not pa.types.is_nested(value_type(field.type))]


def cells(batch: StoredBatch, columns: Sequence[str]) -> list[pa.Array]:
    batch.load(columns)
    return [batch[name] if name in batch.types else pa.nulls(batch.rows) for name in columns]


def hashes(batch: StoredBatch, columns: Sequence[str]) -> np.ndarray:
    return hash_rows(cells(batch, columns), batch.rows)


def tasks_of(files: Sequence[Numbered]) -> list[list[Numbered]]:
    def size(file: Numbered) -> int:
        return sum(stamp.size for stamp in file[1].files.values())

    return bundles(files, size, TASK_BYTES, TASK_FILES)


def numbered(hashed: np.ndarray, number: int) -> pa.Table:
    """The records of a shuffle that brings equal rows together."""
    return pa.table({"hash": hashed, "file": np.full(len(hashed), number, np.uint32)})


def overlaps(
    session: Session, old: Listing, new: Listing, columns: Sequence[str]
) -> dict[Overlap, int]:
    """For each set of files that have rows in common, and no other file has, how many."""
    reader, paths = RowReader.of(session), [*old.files, *new.files]

    def produce(task: Sequence[Numbered]) -> Iterator[dict[str, pa.Table]]:
        for number, file in task:
            with suppress(InputError):  # the plan knows which files are unreadable
                for batch in reader.batches(file):
                    yield {"rows": numbered(hashes(batch, columns), number)}

    tasks = tasks_of(list(enumerate([*old.each(), *new.each()])))
    scratch = session.area / "shuffle"
    found = shuffle(session.engine, produce, tasks, _file_sets, scratch, "Tracing rows")
    return {
        Overlap(
            frozenset(paths[i] for i in files if i < len(old.files)),
            frozenset(paths[i] for i in files if i >= len(old.files)),
        ): rows
        for files, rows in sum(found.get("rows", []), Counter()).items()
    }


def _file_sets(_: str, records: pa.Table) -> Counter[tuple[int, ...]]:
    distinct = records.group_by(["hash", "file"], use_threads=False).aggregate([])
    distinct = distinct.sort_by([("hash", "ascending"), ("file", "ascending")])
    files, starts = distinct["file"].to_numpy(), run_starts(distinct["hash"].to_numpy())
    ends = np.append(starts[1:], len(files))
    signatures = np.add.reduceat(mix(files), starts)
    _signatures, examples, counts = np.unique(signatures, return_index=True, return_counts=True)
    sets = (tuple(files[starts[i] : ends[i]].tolist()) for i in examples)
    return Counter(dict(zip(sets, counts.tolist(), strict=True)))


SAMPLE_SIZE = 64
"""The share of so many rows that is found again is known to about 6%."""
_GAP_CHECKS = {"outage", "sentinel", "missing_rate", "max_filled", "max_unfilled"}
DILUTABLE = _GAP_CHECKS | {"distribution"}
"""The checks that faulty rows would pass once they are compacted with sound ones."""

Sentinels = Mapping[str, Sequence[str]]


def sample_held_rows(
    session: Session, held: Listing, faults: Mapping[str, Sequence[Fault]], schema: pa.Schema
) -> dict[str, RowSample]:
    """A sample for each partition of the held files."""
    recipe, flat = session.settings.recipe, flat_columns(schema)
    wanted: dict[str, tuple[list[str], Sentinels]] = {}
    for name, own in faults.items():
        faulty = dict.fromkeys(n for f in own if (n := f.finding["column"]) and n in flat)
        gaps = {
            column: [*recipe.missing_values.get(column, []), *fault.sentinels]
            for fault in own
            if fault.finding["check"] in _GAP_CHECKS and (column := fault.finding["column"])
        }
        wanted[name] = [*recipe.key, *faulty] if recipe.key else flat, gaps

    work = partial(_lowest, RowReader.of(session), wanted)
    done = session.engine.map(work, tasks_of(list(enumerate(held.each()))), "Sampling held rows")
    samples: dict[str, RowSample] = {}
    for name, found, rows in chain(*done):
        sample = samples.setdefault(name, {"columns": wanted[name][0], "hashes": [], "rows": 0})
        sample["hashes"] = sorted({*sample["hashes"], *found})[:SAMPLE_SIZE]
        sample["rows"] += rows
    return samples


def find_held_rows(
    session: Session, new: Listing, samples: Sequence[RowSample]
) -> list[dict[str, set[str]]]:
    """For each sample, the files that its rows have moved to unrepaired, with their hashes.

    If all are there, nothing was repaired. If most are, among other rows, no check would see them.
    """
    wanted: dict[tuple[str, ...], set[str]] = {}
    for sample in samples:
        wanted.setdefault(tuple(sample["columns"]), set()).update(sample["hashes"])
    work = partial(_look_for, RowReader.of(session), wanted)
    done = session.engine.map(work, tasks_of(list(enumerate(new.each()))), "Tracing held rows")
    rows, files = dict[str, int](), dict[tuple[tuple[str, ...], str], list[str]]()
    for path, count, found in chain(*done):
        rows[path] = count
        for hit in found:
            files.setdefault(hit, []).append(path)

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


def _spelt(hashed: np.ndarray) -> list[str]:
    return [f"{value:016x}" for value in hashed.tolist()]


def _lowest(
    reader: RowReader, wanted: Mapping[str, tuple[list[str], Sentinels]], task: Sequence[Numbered]
) -> list[tuple[str, list[str], int]]:
    results = []
    for batch in chain.from_iterable(reader.batches(file) for _, file in task):
        columns, gaps = wanted[name := partition_of(batch.path)]
        lowest = np.unique(hashes(batch, columns)[_has_gap(batch, gaps)])[:SAMPLE_SIZE]
        results.append((name, _spelt(lowest), batch.rows))
    return results


def _has_gap(batch: StoredBatch, sentinels: Sentinels) -> np.ndarray:
    if not sentinels or not sentinels.keys() <= batch.types.keys():
        return np.ones(batch.rows, bool)
    cleaned = (Cleaned.of(batch[name], own).array for name, own in sentinels.items())
    return ~np.all(list(map(is_present, cleaned)), axis=0)


def _look_for(
    reader: RowReader, wanted: Mapping[tuple[str, ...], set[str]], task: Sequence[Numbered]
) -> list[tuple[str, int, set[tuple[tuple[str, ...], str]]]]:
    numbers = {c: np.array([int(text, 16) for text in own], np.uint64) for c, own in wanted.items()}
    results = []
    for _, file in task:
        found, rows = set[tuple[tuple[str, ...], str]](), 0
        with suppress(InputError):  # the plan knows which files are unreadable
            for batch in reader.batches(file):
                rows += batch.rows
                for columns, own in numbers.items():
                    hits = own[np.isin(own, hashes(batch, columns))]
                    found.update((columns, text) for text in _spelt(hits))
        results.append((next(iter(file.files)), rows, found))
    return results
