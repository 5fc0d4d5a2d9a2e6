"""Support for rebalancing: class sizes, random ranks within a class, and keys for added rows."""

from collections.abc import Mapping
from math import ceil, floor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.errors import InputError, quoted_list
from impute_dask.stats.data import Data
from impute_dask.stats.summary import MAX_LEVELS, Counts
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, from_buffer, working_type
from impute_dask.table.batch import Batch, Column, Kind
from impute_dask.table.hashing import mix, seed_of
from impute_dask.table.stored import stored

_FEISTEL_ROUNDS = 6


@stored("classes", "label values sizes")
class Classes:
    label: str
    values: pa.Array
    sizes: np.ndarray

    @classmethod
    def of(cls, data: Data, label: str) -> "Classes":
        def checked(counts: Counts) -> Counts:
            if len(counts.counts) > MAX_LEVELS:
                raise InputError(
                    f"The target {label!r} has over {MAX_LEVELS:,} values, and rebalancing needs "
                    "classes. Bin it into a column of its own, and make that the target."
                )
            return counts

        def chunk(batch: Batch) -> Counts:
            return checked(Counts.of(batch[label]))

        if types.is_null(data.columns[label].type):
            return cls(label, pa.nulls(0), np.zeros(0, np.int64))
        counts = data.reduce(chunk, lambda parts: checked(Counts.merge(parts)), [label])
        return cls(label, counts.values, counts.counts)

    def codes(self, batch: Batch) -> np.ndarray:
        """Each row's class, or -1 if it has no label."""
        return codes(batch[self.label], self.values) if len(self.sizes) else np.full(len(batch), -1)

    def count(self, batch: Batch) -> np.ndarray:
        return np.bincount(self.codes(batch) + 1, minlength=len(self.sizes) + 1)[1:]

    def random_ranks(
        self, batch: Batch, before: np.ndarray, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the wanted classes, their classes, and their random ranks.

        The n rows of a class get the ranks 0 to n - 1 in random order, without a shuffle, so
        `rank < k` picks exactly k of them. `before` counts each class in the earlier batches.
        """
        classes = self.codes(batch)
        rows = np.flatnonzero(np.append(wanted, False)[classes])
        classes, ranks = classes[rows], np.empty(len(rows), np.int64)
        order = np.argsort(classes.astype(np.int16), kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(classes))[:-1])
        for code, members in enumerate(parts if len(rows) else []):
            if before[code] + len(members) > self.sizes[code]:  # `permuted` might never end
                raise InputError(f"The target {self.label!r} changed during the run. Run again.")
            if len(members):
                positions = before[code] + np.arange(len(members))
                size, seed = int(self.sizes[code]), seed_of(batch.seed, code)
                ranks[members] = permuted(positions, size, seed)
        return rows, classes, ranks


def cumulative_counts(counts: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    totals = np.cumsum(list(counts.values()), axis=0)
    return {key: total - counts[key] for key, total in zip(counts, totals, strict=True)}


def permuted(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Apply a random permutation of range(size) to the positions.

    A Feistel network with cycle walking (Black and Rogaway, 2002).
    """
    bits = max((size - 1).bit_length(), 2)
    result, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        value = result[pending]
        for round_ in range(_FEISTEL_ROUNDS):
            low = bits // 2 if round_ % 2 else bits - bits // 2
            right = value & np.uint64((1 << low) - 1)
            noise = mix(right ^ np.uint64(seed_of(seed, round_))) >> np.uint64(64 - bits + low)
            value = right << np.uint64(bits - low) | (value >> np.uint64(low)) ^ noise
        result[pending] = value
        pending = pending[value >= size]
    return result.view(np.int64)


@stored("fresh-keys", "column type first step")
class NewKeys:
    """Generates unused values for one key column, which makes the whole key unique."""

    column: str
    type: pa.DataType
    first: int
    """The first raw value; for text and bytes, a prefix that is a checksum of the existing keys."""
    step: int

    @classmethod
    def of(cls, data: Data, count: int) -> "NewKeys":
        columns = [data.columns[name] for name in reversed(data.key) if name != data.target]
        columns.sort(key=lambda column: column.kind != Kind.IDENTIFIER)
        # An added row lies in its parent's file, so it cannot differ in a partition key.
        for column in (column for column in columns if not column.is_partition):
            if (keys := cls._for_column(data, column, count)) is not None:
                return keys
        raise InputError(
            f"Added rows need {count:,} new values of the key, and {quoted_list(data.key)} has no "
            "room for them. Give a key column a wider type, or leave `key` out."
        )

    @classmethod
    def _for_column(cls, data: Data, column: Column, count: int) -> "NewKeys | None":
        name, type_ = column.name, working_type(column.type)
        if not numbers.is_quantity(type_):
            is_bytes = types.is_binary(type_) or type_ == pa.binary(16)
            if not (types.is_string(type_) or is_bytes):
                return None
            checksum = sum(data.map(lambda batch: int(batch.groups([name]).sum()), [name]).values())
            return cls(name, type_, checksum % 2**64, 1)
        summary, (least, most) = data.summaries([name])[name], numbers.raw_range(type_)
        if types.is_floating(type_):
            least, most = -(2 ** (digits := {4: 24, 8: 53}[type_.byte_width])), 2**digits
        low, high = floor(summary.low or 0), ceil(summary.high or 0)
        # Away from where real keys grow, and from those of rows that an earlier step dropped.
        is_number = numbers.is_number(type_)
        if is_number and least <= min(low, 0) - count:
            return cls(name, type_, min(low, 0) - 1, -1)
        if high + count > most:
            return None
        return cls(name, type_, int(most), -1) if is_number else cls(name, type_, high + 1, 1)

    def values(self, serials: np.ndarray) -> pa.Array:
        if numbers.is_quantity(self.type):
            wide = serials if abs(self.first) < 2**62 else serials.astype(object)
            return numbers.from_raw(self.first + self.step * wide, self.type)
        if types.is_string(self.type):
            texts = pa.array(serials).cast(pa.string())
            return pc.binary_join_element_wise(f"added-{self.first:016x}", texts, "-")
        words = np.column_stack([np.full(len(serials), self.first, ">u8"), serials.astype(">u8")])
        return from_buffer(words, pa.binary(16)).cast(self.type)
