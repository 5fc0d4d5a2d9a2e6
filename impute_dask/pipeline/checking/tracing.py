"""Follows rows from file to file by their hashes, on the nights on which a hold meets a change."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError
from impute_dask.incremental.request import Fault, Overlap
from impute_dask.pipeline.checking.rows import Numbered, RowReader, hashes, numbered, tasks_of
from impute_dask.pipeline.editing.missing import Cleaned
from impute_dask.pipeline.fitting.shuffle import shuffle
from impute_dask.pipeline.session import Session
from impute_dask.storage.output.manifest import RowSample
from impute_dask.storage.reading.layout import StoredBatch
from impute_dask.storage.reading.listing import Listing
from impute_dask.table.arrays import is_present, run_starts, value_type
from impute_dask.table.hashing import mix

_SAMPLE = 64
"""Rows that stand for a fault: the share of them that is found again is known to about 6%."""
_GAP_CHECKS = {"outage", "sentinel", "missing_rate", "max_filled", "max_unfilled"}
DILUTABLE = _GAP_CHECKS | {"distribution"}
"""The checks that faulty rows would pass once they are compacted with sound ones."""


def flat_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if not types.is_nested(value_type(field.type))]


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
    try:
        found = shuffle(session.engine, produce, tasks, _file_sets, scratch, "Tracing rows")
    finally:
        scratch.remove()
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


def sample(
    session: Session, held: Listing, faults: Sequence[Fault], schema: pa.Schema
) -> RowSample:
    """The faulty rows with the lowest hashes. A repair changes those; a compaction does not."""
    recipe, reader = session.settings.recipe, RowReader.of(session)
    faulty = list(dict.fromkeys(str(fault.finding["column"]) for fault in faults))
    flat = flat_columns(schema)
    columns = [*recipe.key, *(n for n in faulty if n in flat)] if recipe.key else flat
    gaps = {
        str(fault.finding["column"]): [fault.sentinel] if fault.sentinel is not None else []
        for fault in faults
        if fault.finding["check"] in _GAP_CHECKS
    }
    sentinels = {name: [*own, *recipe.missing_values.get(name, [])] for name, own in gaps.items()}

    def lowest(task: Sequence[Numbered]) -> tuple[np.ndarray, int]:
        found, rows = np.zeros(0, np.uint64), 0
        for batch in chain.from_iterable(reader.batches(file) for _, file in task):
            own = hashes(batch, columns)[_has_gap(batch, sentinels)]
            found, rows = np.union1d(found, own)[:_SAMPLE], rows + batch.rows
        return found, rows

    done = session.engine.map(lowest, tasks_of(list(enumerate(held.each()))), "Sampling held rows")
    found = np.unique(np.concatenate([own for own, _ in done]))[:_SAMPLE]
    spelt = [f"{value:016x}" for value in found.tolist()]
    return {"columns": columns, "hashes": spelt, "rows": sum(rows for _, rows in done)}


def _has_gap(batch: StoredBatch, sentinels: Mapping[str, Sequence[str]]) -> np.ndarray:
    if not sentinels or not sentinels.keys() <= batch.types.keys():
        return np.ones(batch.rows, bool)
    cleaned = (Cleaned.of(batch[name], own).array for name, own in sentinels.items())
    return ~np.all(list(map(is_present, cleaned)), axis=0)


def carriers(session: Session, new: Listing, sampled: RowSample) -> list[str]:
    """The files that the sampled rows have moved to unrepaired, if they have.

    If all are there, nothing was repaired. If most are, among other rows, no check would see them.
    """
    wanted = np.array([int(text, 16) for text in sampled["hashes"]], np.uint64)
    look = partial(_look_for, RowReader.of(session), sampled["columns"], wanted)
    done = session.engine.map(look, tasks_of(list(enumerate(new.each()))), "Tracing held rows")
    paths = list(new.files)
    hits = {paths[number]: (found, rows) for number, found, rows in chain(*done) if found}
    share = len(set().union(*(found for found, _ in hits.values()))) / max(len(wanted), 1)
    is_diluted = sum(rows for _, rows in hits.values()) > sampled["rows"]
    return list(hits) if share == 1 or (share >= 0.5 and is_diluted) else []


def _look_for(
    reader: RowReader, columns: Sequence[str], wanted: np.ndarray, task: Sequence[Numbered]
) -> list[tuple[int, set[int], int]]:
    results = []
    for number, file in task:
        found, rows = set[int](), 0
        with suppress(InputError):
            for batch in reader.batches(file):
                found.update(wanted[np.isin(wanted, hashes(batch, columns))].tolist())
                rows += batch.rows
        results.append((number, found, rows))
    return results
