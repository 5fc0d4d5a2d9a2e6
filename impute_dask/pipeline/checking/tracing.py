"""Follows rows from file to file by their hashes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.incremental.request import Overlap
from impute_dask.pipeline.checking.rows import Numbered, RowReader, hashes, numbered, tasks_of
from impute_dask.pipeline.fitting.shuffle import shuffle
from impute_dask.pipeline.session import Session
from impute_dask.storage.reading.listing import Listing
from impute_dask.table.arrays import run_starts
from impute_dask.table.hashing import mix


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
