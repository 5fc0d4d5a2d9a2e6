"""Mergeable column summaries, and the sampling pass that computes them.

The sample depends on the seed alone: each row has a random priority, and the lowest are taken
(bottom-k sampling).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.table import numbers
from impute_dask.table.arrays import compact, from_buffer, working_type
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import seed_of, uniform
from impute_dask.table.stored import stored
from impute_dask.threads import thread_map

MAX_LEVELS = 2_000
"""Value counts are kept for up to this many distinct values. Both limits are rules of thumb."""
FEW_LEVELS = 64
"""The most levels of a grouping column, and the most distinct floats that are counted."""
MIN_COMMON = 5
"""A value with fewer cells could single a person out."""
_DENSE_SPAN = 1 << 16  # integers in a narrower range are counted with `bincount`

SummariesAndSample = tuple[list["Summary"], Batch]


@stored("counts", "values counts")
class Counts:
    values: pa.Array
    """Distinct and in ascending order."""
    counts: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence["Counts"]) -> "Counts":
        encoded = pc.dictionary_encode(pa.concat_arrays([part.values for part in parts]))
        counts = np.zeros(len(encoded.dictionary), np.int64)
        np.add.at(counts, encoded.indices.to_numpy(), np.concatenate([p.counts for p in parts]))
        order = pc.array_sort_indices(encoded.dictionary).to_numpy()
        return cls(encoded.dictionary.take(order), counts[order])

    @classmethod
    def of(cls, array: pa.Array) -> "Counts":
        if types.is_dictionary(array.type):
            counts = np.bincount(_present_raw(array.indices))
            used = np.flatnonzero(counts)
            return cls.merge([cls(array.dictionary.take(used), counts[used])])
        counted = pc.value_counts(array.drop_null())
        return cls.merge([cls(counted.field("values"), counted.field("counts").to_numpy())])

    def common(self) -> "Counts":
        is_common = self.counts >= MIN_COMMON
        return Counts(self.values.filter(is_common), self.counts[is_common])


@stored("summary", "rows missing infinite total low high levels ignored")
class Summary:
    rows: int
    missing: int
    infinite: int = 0
    """Infinite cells are not missing, but no statistic uses them."""
    total: Fraction = Fraction(0)
    low: float | None = None
    high: float | None = None
    """Total, low and high are raw values."""
    levels: Counts | None = None
    """None when there are too many to count."""
    ignored: int = 0
    """In a model: the cells that hold an undeclared sentinel. They are like infinite ones."""

    @property
    def observed(self) -> int:
        return self.rows - self.missing - self.infinite - self.ignored

    @classmethod
    def of(cls, array: pa.Array) -> "Summary":
        if numbers.is_quantity(array.type):
            return _summarise_numbers(array)
        if types.is_nested(array.type) or types.is_null(array.type):
            return cls(len(array), array.null_count)
        head = array[: 4 * MAX_LEVELS]
        is_long = len(array) > len(head) and not types.is_dictionary(array.type)
        too_many = is_long and len(head.unique()) > MAX_LEVELS + 1
        levels = None if too_many else _if_few(Counts.of(array))
        return cls(len(array), array.null_count, levels=levels)

    @classmethod
    def merge(cls, parts: Sequence["Summary"]) -> "Summary":
        if len(parts) == 1:
            return parts[0]
        counted = [part.levels for part in parts if part.levels is not None]
        return cls(
            rows=sum(part.rows for part in parts),
            missing=sum(part.missing for part in parts),
            infinite=sum(part.infinite for part in parts),
            total=sum((part.total for part in parts), Fraction(0)),
            low=min((part.low for part in parts if part.low is not None), default=None),
            high=max((part.high for part in parts if part.high is not None), default=None),
            levels=_if_few(Counts.merge(counted)) if len(counted) == len(parts) else None,
        )

    def extremes(self, type_: pa.DataType) -> pa.Array:
        """The lowest and the highest value, of a column that has any."""
        return numbers.from_raw(np.array([self.low, self.high], object), working_type(type_))


@dataclass(frozen=True)
class SamplingPass:
    """One pass that samples rows and may summarise all. It reads each column of a batch once."""

    columns: Sequence[str]
    share: float
    seed: int
    with_summaries: bool

    @classmethod
    def of(
        cls, columns: Sequence[str], rows: int, among: int, seed: int, with_summaries: bool
    ) -> "SamplingPass":
        """Oversamples by six standard deviations, so that the `rows` lowest priorities are in."""
        share = (rows + 6 * rows**0.5 + 10) / max(among, 1) if rows else 0
        return cls(columns, share, seed, with_summaries)

    def chunk(self, batch: Batch) -> SummariesAndSample:
        rows = np.flatnonzero(_priorities(batch, self.seed) < self.share)
        indices = from_buffer(rows, pa.int64())

        def scan(name: str) -> tuple[Summary | None, pa.Array]:
            array = batch[name]
            sample = array if self.share >= 1 else compact(array.take(indices))
            return Summary.of(array) if self.with_summaries else None, sample

        results = thread_map(scan, self.columns)
        sample = {name: array for name, (_, array) in zip(self.columns, results, strict=True)}
        summaries = [summary for summary, _ in results if summary]
        return summaries, Batch.of(sample, batch.ordinals[rows])

    def combine(self, parts: list[SummariesAndSample]) -> SummariesAndSample:
        by_column = zip(*(summaries for summaries, _ in parts), strict=True)
        sample = Batch.join([sample for _, sample in parts], self.columns)
        return list(map(Summary.merge, by_column)), sample


def subsample(sample: Batch, rows: int, columns: Sequence[str], seed: int) -> Batch:
    """The sample of `rows` rows, taken from any larger one."""
    if len(sample) <= rows:
        return sample
    return sample.take(np.sort(np.argpartition(_priorities(sample, seed), rows)[:rows]), columns)


def _priorities(batch: Batch, seed: int) -> np.ndarray:
    return uniform(batch.ordinals, seed_of(seed, "sample"))


def _max_levels(type_: pa.DataType) -> int:
    return FEW_LEVELS if types.is_floating(type_) else MAX_LEVELS


def _if_few(levels: Counts) -> Counts | None:
    return levels if len(levels.counts) <= _max_levels(levels.values.type) else None


def _present_raw(array: pa.Array) -> np.ndarray:
    return numbers.raw(array.drop_null() if array.null_count else array)


def _summarise_numbers(array: pa.Array) -> Summary:
    values = _present_raw(array)
    present = len(values)
    low, high = (values.min(), values.max()) if present else (0, 0)
    if values.dtype.kind == "f" and (np.isinf(low) or np.isinf(high)):
        values = values[np.isfinite(values)]
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    counts = (len(array), array.null_count, present - len(values))
    if not len(values):
        return Summary(*counts, levels=Counts(array[:0], np.zeros(0, np.int64)))
    if values.dtype.kind == "f":
        levels = _count_sparse(values, array.type)
        return Summary(*counts, _float_total(values), float(low), float(high), levels)
    low, high = int(low), int(high)
    if high - low >= _DENSE_SPAN or values.dtype == object:
        # Added in two halves, which cannot overflow.
        wide = values if values.itemsize == 8 else values.astype(np.int64)
        total = (int((wide >> 32).sum()) << 32) + int((wide & 0xFFFFFFFF).sum())
        return Summary(*counts, Fraction(total), low, high, _count_sparse(values, array.type))
    start = values.dtype.type(0 if low >= 0 and high < _DENSE_SPAN else low)
    is_ready = start == 0 and values.dtype == np.int64
    offsets = values if is_ready else np.subtract(values, start, dtype=np.int64, casting="unsafe")
    used = np.flatnonzero(dense := np.bincount(offsets))
    total = int(start) * len(values) + int(used @ dense[used])
    levels = Counts(numbers.from_raw(used.astype(values.dtype) + start, array.type), dense[used])
    return Summary(*counts, Fraction(total), low, high, _if_few(levels))


def _float_total(values: np.ndarray) -> Fraction:
    with np.errstate(over="ignore", invalid="ignore"):
        total = values.sum(dtype=np.float64)
    if np.isfinite(total):
        return Fraction(float(total))
    return Fraction(float((values * 2.0**-64).sum())) * 2**64


def _count_sparse(values: np.ndarray, type_: pa.DataType) -> Counts | None:
    limit = _max_levels(type_)
    head = np.sort(values[: 4 * limit])
    if np.count_nonzero(head[1:] != head[:-1]) >= limit:
        return None
    return _if_few(Counts.of(numbers.from_raw(values + 0, type_)))  # -0.0 + 0 is 0.0
