"""Samples of a hold's faulty rows, by which those are recognised after a compaction.

A sample is the rows with the lowest hashes (a bottom-k sketch). A repair changes them, and moving
them to other files does not.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.incremental.partitions import partition_of
from impute_dask.incremental.request import Fault
from impute_dask.pipeline.checking.rows import Numbered, RowReader, flat_columns, hashes, tasks_of
from impute_dask.pipeline.editing.missing import Cleaned
from impute_dask.pipeline.session import Session
from impute_dask.storage.output.manifest import RowSample
from impute_dask.storage.reading.layout import StoredBatch
from impute_dask.storage.reading.listing import Listing
from impute_dask.table.arrays import is_present

SIZE = 64
"""The share of so many rows that is found again is known to about 6%."""
_GAP_CHECKS = {"outage", "sentinel", "missing_rate", "max_filled", "max_unfilled"}
DILUTABLE = _GAP_CHECKS | {"distribution"}
"""The checks that faulty rows would pass once they are compacted with sound ones."""

Sentinels = Mapping[str, Sequence[str]]


def draw(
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
        sample["hashes"] = sorted({*sample["hashes"], *found})[:SIZE]
        sample["rows"] += rows
    return samples


def find(session: Session, new: Listing, samples: Sequence[RowSample]) -> list[dict[str, set[str]]]:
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
        lowest = np.unique(hashes(batch, columns)[_has_gap(batch, gaps)])[:SIZE]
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
