"""The two passes that count on all rows: gaps and sentinels by column, then patterns of gaps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from impute_dask.incremental.request import partition_of
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.profiling.measurements import GapPattern, PartitionGaps
from impute_dask.stats import sentinels
from impute_dask.stats.sentinels import Sentinel, SentinelCounts
from impute_dask.stats.summary import Counts
from impute_dask.table.arrays import find, is_present, run_starts
from impute_dask.table.batch import Batch, Column
from impute_dask.table.hashing import mix
from impute_dask.table.numbers import is_finite
from impute_dask.table.where import Where, matches

# These limits bound the time and the size of a wide table's profile.
MAX_ANALYSED, MAX_TRACKED = 300, 50
_MAX_CANDIDATES, _MAX_PATTERNS = 200, 15

_GapState = tuple[np.ndarray, dict[str, SentinelCounts], list[tuple[np.ndarray, np.ndarray]]]
_PatternState = tuple[np.ndarray, list[tuple[int, np.ndarray]]]


@dataclass(frozen=True)
class GapMasks:
    """Distinguishes missing cells from those that do not exist, by the recipe's `where`."""

    rules: Mapping[str, Where]
    columns: Mapping[str, Column]

    def exists(self, batch: Batch, name: str) -> np.ndarray:
        return matches(self.rules.get(name, {}), batch, self.columns)

    def is_gap(self, batch: Batch, name: str) -> np.ndarray:
        missing = ~is_present(batch[name])
        return missing & self.exists(batch, name) if name in self.rules else missing

    def reads(self, names: Sequence[str]) -> list[str]:
        return [*names, *(tested for name in names for tested in self.rules.get(name, {}))]


@dataclass(frozen=True)
class GapCounts:
    cells: dict[str, int]
    """For each column, the rows in which it exists."""
    missing: dict[str, int]
    sentinels: dict[str, list[Sentinel]]
    masks: GapMasks
    sample: Batch
    """Holds the columns that have a summary."""
    sampled_gaps: dict[str, np.ndarray]
    sampled_cells: dict[str, np.ndarray]
    """For each column, masks of the sample's rows: where it has a gap, and where it exists."""

    @cached_property
    def incomplete(self) -> list[str]:
        """The columns with gaps, most first."""
        return sorted(filter(self.missing.get, self.missing), key=lambda n: -self.missing[n])

    @cached_property
    def analysed(self) -> list[str]:
        """The columns whose gaps are compared with every other column."""
        return [n for n in self.incomplete if self.missing[n] < self.cells[n]][:MAX_ANALYSED]


def count_gaps(view: DatasetView, certain: Mapping[str, list[str]]) -> GapCounts:
    """`certain` are the sentinels that the survey found, which its summaries and sample lack."""
    model, names = view.bound_model.model, list(view.columns)
    rules = {name: rule.where for name, rule in model.recipe.columns.items() if rule.where}
    masks = GapMasks(rules, view.columns)
    assert view.cache.sample is not None
    sample, summaries = view.cache.sample, model.summaries
    ordinals = sample.ordinals

    def levels(name: str) -> Counts:
        return Counts.of(sample[name].filter(is_finite(sample[name])))

    detectors = {
        name: detector
        for name, column in view.columns.items()
        if name not in view.source.layout.keys
        and model.recipe.missing_values.get(name) != []
        and (
            detector := sentinels.candidates(
                column, summaries.get(name), partial(levels, name), certain.get(name, ())
            )
        )
    }
    read = [n for n in names if n not in summaries or summaries[n].missing or n in masks.rules]

    def chunk(batch: Batch) -> _GapState:
        at = find(ordinals, batch.ordinals)
        rows, totals = np.flatnonzero(at >= 0), np.zeros((2, len(read)), np.int64)
        sampled = np.zeros((2, len(read), len(rows)), bool)
        for j, name in enumerate(read):
            for i, mask in enumerate((masks.is_gap(batch, name), masks.exists(batch, name))):
                totals[i, j], sampled[i, j] = np.count_nonzero(mask), mask[rows]
        return totals, {n: d.count(batch[n]) for n, d in detectors.items()}, [(at[rows], sampled)]

    def combine(parts: list[_GapState]) -> _GapState:
        codes = {name: SentinelCounts.merge([p[1][name] for p in parts]) for name in detectors}
        return np.sum([p[0] for p in parts], axis=0), codes, [m for p in parts for m in p[2]]

    totals, codes, pieces = view.reduce(chunk, combine, [*masks.reads(read), *detectors])
    sampled = np.zeros((2, len(read), len(sample)), bool)
    for at, piece in pieces:
        sampled[:, :, at] = piece
    return GapCounts(
        dict.fromkeys(names, view.rows) | dict(zip(read, totals[1].tolist(), strict=True)),
        dict.fromkeys(names, 0) | dict(zip(read, totals[0].tolist(), strict=True)),
        {name: list(detector.classify(codes[name])) for name, detector in detectors.items()},
        masks,
        sample,
        dict(zip(read, sampled[0], strict=True)),
        dict(zip(read, sampled[1], strict=True)),
    )


def count_patterns(
    view: DatasetView, counts: GapCounts
) -> tuple[list[GapPattern], list[PartitionGaps], int]:
    """The most frequent missingness patterns, the gaps by partition, and the complete rows.

    There can be as many patterns as rows, so only the sample's most frequent ones are counted.
    """
    names, masks, row_index = counts.incomplete, counts.masks, view.source.row_index
    column_hashes, tracked = mix(np.arange(len(names))), names[:MAX_TRACKED]

    def pattern_hashes(gaps: Iterable[np.ndarray], rows: int) -> np.ndarray:
        """A Zobrist hash of each row's pattern; 0 for a complete row."""
        hashes = np.zeros(rows, np.uint64)
        for column_hash, mask in zip(column_hashes, gaps, strict=True):
            hashes[np.flatnonzero(mask)] ^= column_hash
        return hashes

    sampled = pattern_hashes((counts.sampled_gaps[name] for name in names), len(counts.sample))
    distinct, example, sizes = np.unique(sampled, return_index=True, return_counts=True)
    frequent = np.argsort(-sizes, kind="stable")[:_MAX_CANDIDATES]
    lacking = {
        int(distinct[i]): [name for name in names if counts.sampled_gaps[name][example[i]]]
        for i in frequent
    }
    lacking[0] = []
    candidates = np.array(sorted(lacking), np.uint64)

    def chunk(batch: Batch) -> _PatternState:
        gaps = [masks.is_gap(batch, name) for name in names]
        at = find(candidates, pattern_hashes(gaps, len(batch)))
        files = row_index.locate(batch.ordinals)[0]
        starts = run_starts(files)
        bounds = np.append(starts, len(batch))
        # For each file: its rows, all its gaps, and the gaps of each tracked column.
        totals = np.zeros((len(starts), len(tracked) + 2), np.int64)
        totals[:, 0] = np.diff(bounds)
        for j, mask in enumerate(gaps):
            missing = np.diff(np.searchsorted(np.flatnonzero(mask), bounds))
            totals[:, 1] += missing
            totals[:, 2 + j : 3 + j] = missing[:, None]
        by_file = list(zip(files[starts].tolist(), totals, strict=True))
        return np.bincount(at[at >= 0], minlength=len(candidates)), by_file

    def combine(parts: list[_PatternState]) -> _PatternState:
        return np.sum([part[0] for part in parts], axis=0), [f for part in parts for f in part[1]]

    rows, by_file = view.reduce(chunk, combine, masks.reads(names))
    patterns = [
        GapPattern(missing=lacking[int(candidates[i])], rows=int(rows[i]))
        for i in np.argsort(-rows, kind="stable")[:_MAX_PATTERNS]
        if rows[i]
    ]
    paths, by_partition = row_index.files.to_pylist(), dict[str, np.ndarray]()
    for file, totals in by_file:
        name = partition_of(paths[file])
        by_partition[name] = by_partition.get(name, 0) + totals
    partitions = []
    for name, totals in by_partition.items():
        size, missing, *by_column = totals.tolist()
        columns = {column: n for column, n in zip(tracked, by_column, strict=True) if n}
        partitions.append(PartitionGaps(name=name, rows=size, missing=missing, columns=columns))
    return patterns, partitions, int(rows[0])
