"""The pass over the columns with gaps: their commonest patterns, and their partitions."""

from collections.abc import Iterable
from typing import TypedDict

import numpy as np

from impute_dask.pipeline.check.checks import partition_of
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.profiling.census import Census
from impute_dask.table.arrays import find, run_starts
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import mix

_CANDIDATES, _MAX_PATTERNS = 200, 15
MAX_TRACKED = 50


class Pattern(TypedDict):
    missing: list[str]
    rows: int


class Partition(TypedDict):
    name: str
    rows: int
    missing: int
    columns: dict[str, int]
    """Its gaps in each of the table's `MAX_TRACKED` columns with most gaps, if it has any."""


_Part = tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]


def locate_gaps(view: DatasetView, census: Census) -> tuple[list[Pattern], list[Partition], int]:
    """Also gives the complete rows. Patterns can be as many as rows, so the sample names the
    candidates, and only these are counted."""
    holed, gaps, row_index = census.holed, census.gaps, view.source.row_index
    marks, tracked = mix(np.arange(len(holed))), holed[:MAX_TRACKED]

    def fingerprints(masks: Iterable[np.ndarray], rows: int) -> np.ndarray:
        """A number for each row's pattern; 0 for a complete row."""
        found = np.zeros(rows, np.uint64)
        for mark, mask in zip(marks, masks, strict=True):
            found[np.flatnonzero(mask)] ^= mark
        return found

    sampled = fingerprints((census.sampled_gaps[name] for name in holed), len(census.sample))
    distinct, example, seen = np.unique(sampled, return_index=True, return_counts=True)
    commonest = np.argsort(-seen, kind="stable")[:_CANDIDATES]
    examples = dict(zip(distinct[commonest].tolist(), example[commonest], strict=True))
    candidates = np.array(sorted({0, *examples}), np.uint64)

    def chunk(batch: Batch) -> _Part:
        masks = [gaps.of(batch, name) for name in holed]
        at = find(candidates, fingerprints(masks, len(batch)))
        files = row_index.locate(batch.ordinals)[0]
        starts = run_starts(files)
        counts = np.zeros((len(starts), len(tracked) + 2), np.int64)
        counts[:, 0] = np.diff(starts, append=len(batch))
        for j, mask in enumerate(masks):
            own = np.diff(np.searchsorted(np.flatnonzero(mask), np.append(starts, len(batch))))
            counts[:, 1] += own
            counts[:, 2 + j : 3 + j] = own[:, None]
        return np.bincount(at[at >= 0], minlength=len(candidates)), [(files[starts], counts)]

    def combine(parts: list[_Part]) -> _Part:
        return np.sum([part[0] for part in parts], axis=0), [f for part in parts for f in part[1]]

    rows, by_file = view.reduce(chunk, combine, gaps.reads(holed))
    patterns: list[Pattern] = [
        {
            "missing": [n for n in holed if code and census.sampled_gaps[n][examples[code]]],
            "rows": count,
        }
        for code, count in zip(candidates.tolist(), rows.tolist(), strict=True)
        if count
    ]
    patterns.sort(key=lambda pattern: -pattern["rows"])

    paths, totals = row_index.files.to_pylist(), dict[str, np.ndarray]()
    for files, counts in by_file:
        for file, own in zip(files, counts, strict=True):
            name = partition_of(paths[file])
            totals[name] = totals.get(name, 0) + own
    partitions: list[Partition] = [
        {
            "name": name,
            "rows": int(own[0]),
            "missing": int(own[1]),
            "columns": {n: c for n, c in zip(tracked, own[2:].tolist(), strict=True) if c},
        }
        for name, own in totals.items()
    ]
    return patterns[:_MAX_PATTERNS], partitions, int(rows[0])
