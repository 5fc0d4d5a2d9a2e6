"""The classes of a label, and a random numbering of each one's rows that needs no shuffle."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.statistics.data import Data
from impute_dask.statistics.summary import MOST_LEVELS, Counts
from impute_dask.table.arrays import codes
from impute_dask.table.batch import Batch
from impute_dask.table.hashing import mix, seed_of
from impute_dask.table.stored import stored

_ROUNDS = 6


@stored("classes")
class Classes:
    label: str
    values: pa.Array
    sizes: np.ndarray

    @classmethod
    def of(cls, data: Data, label: str) -> "Classes":
        def few(counts: Counts) -> Counts:
            if len(counts.counts) > MOST_LEVELS:
                raise InputError(
                    f"The target {label!r} has over {MOST_LEVELS:,} values, and rebalancing needs "
                    "classes. Bin it into a column of its own, and make that the target."
                )
            return counts

        if pa.types.is_null(data.columns[label].type):
            return cls(label, pa.nulls(0), np.zeros(0, np.int64))
        found = data.reduce(
            lambda batch: few(Counts.of(batch[label])), lambda p: few(Counts.merge(p)), [label]
        )
        return cls(label, found.values, found.counts)

    def codes(self, batch: Batch) -> np.ndarray:
        """Each row's class, or -1 if it has no label."""
        return codes(batch[self.label], self.values) if len(self.sizes) else np.full(len(batch), -1)

    def count(self, batch: Batch) -> np.ndarray:
        return np.bincount(self.codes(batch) + 1, minlength=len(self.sizes) + 1)[1:]

    def lots(
        self, batch: Batch, before: np.ndarray, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the wanted classes, their classes, and their lots.

        The n rows of a class hold the lots 0 to n - 1 in a random order, so a test such as
        `lot < k` picks exactly k of them. `before` counts each class in the earlier batches.
        """
        found = self.codes(batch)
        rows = np.flatnonzero(np.append(wanted, False)[found])
        found, lots = found[rows], np.empty(len(rows), np.int64)
        order = np.argsort(found.astype(np.int16), kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(found))[:-1])
        for code, own in enumerate(parts if len(rows) else []):
            if before[code] + len(own) > self.sizes[code]:  # `permuted` might never end
                raise InputError(f"The target {self.label!r} changed during the run. Run again.")
            if len(own):
                ranks = before[code] + np.arange(len(own))
                lots[own] = permuted(ranks, int(self.sizes[code]), seed_of(batch.seed, code))
        return rows, found, lots


def counted_before(counts: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    totals = np.cumsum(list(counts.values()), axis=0)
    return {key: total - counts[key] for key, total in zip(counts, totals, strict=True)}


def permuted(numbers: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a random permutation of range(size) sends the numbers.

    A Feistel network, repeated for results that are too large (Black and Rogaway, 2002).
    """
    bits = max((size - 1).bit_length(), 2)
    result, waiting = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(waiting):
        value = result[waiting]
        for turn in range(_ROUNDS):
            low = bits // 2 if turn % 2 else bits - bits // 2
            right = value & np.uint64((1 << low) - 1)
            noise = mix(right ^ np.uint64(seed_of(seed, turn))) >> np.uint64(64 - bits + low)
            value = right << np.uint64(bits - low) | (value >> np.uint64(low)) ^ noise
        result[waiting] = value
        waiting = waiting[value >= size]
    return result.view(np.int64)
