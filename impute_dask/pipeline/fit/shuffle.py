"""Brings records together by hash: through the driver if they are few, else through storage."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import ceil, log2
from typing import Any, TypeAlias, TypeVar
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.io.location import Location
from impute_dask.table.hashing import mix
from impute_dask.threads import bundled

T = TypeVar("T")

SHARE_BYTES = 64 * 2**20
"""About what one task finishes at a time, and the most that passes through the driver."""
_MAX_BITS = 12


def bucket(records: pa.Table, bits: int) -> np.ndarray:
    """The top bits of each record's hash, so that a bucket of fewer bits is a run of these."""
    return mix(records["hash"].to_numpy()) >> np.uint64(64 - bits)


@dataclass(frozen=True)
class Spill:
    """Records on their way from one task to another, in a file of buckets by their hash."""

    location: Location
    bits: int
    nbytes: int

    @classmethod
    def write(cls, folder: Location, records: pa.Table, bits: int) -> "Spill":
        buckets = bucket(records, bits).astype(np.uint16)
        ends = np.cumsum(np.bincount(buckets, minlength=1 << bits))
        (ordered,) = records.take(np.argsort(buckets, kind="stable")).combine_chunks().to_batches()
        location = folder / f"{uuid4().hex}.arrow"
        with location.sink() as sink, pa.ipc.new_file(sink, records.schema) as writer:
            for start, end in zip([0, *ends], ends, strict=False):
                writer.write_batch(ordered[start:end])
        return cls(location, bits, records.nbytes)

    def read(self, share: int, bits: int) -> pa.Table:
        """The buckets that overlap one of 2^bits shares."""
        first = (share << self.bits) >> bits
        with self.location.open(fetch=False) as file:
            reader = pa.ipc.open_file(file)
            wanted = range(first, first + (1 << max(self.bits - bits, 0)))
            return pa.Table.from_batches([reader.get_batch(i) for i in wanted])


Part: TypeAlias = pa.Table | Spill


def shuffle(
    engine: Engine,
    produce: Callable[[Any], Iterable[dict[str, pa.Table]]],
    tasks: Sequence[Any],
    finish: Callable[[str, pa.Table], T],
    scratch: Location | None,
    label: str,
) -> dict[str, list[T]]:
    """`scratch` is removed afterwards, also on failure."""
    with ExitStack() as cleanup:
        if scratch:
            cleanup.callback(scratch.remove)
        scatter = partial(_scatter, produce, scratch, len(tasks), SHARE_BYTES)
        named: dict[str, list[Part]] = {}
        for parts in engine.map(scatter, tasks, label):
            for name, part in parts:
                named.setdefault(name, []).append(part)
        bits = {
            name: _bits(sum(p.nbytes for p in parts), SHARE_BYTES) for name, parts in named.items()
        }

        def gather(item: tuple[str, int]) -> list[T]:
            name, share = item
            records = pa.concat_tables(_share_of(part, share, bits[name]) for part in named[name])
            return [finish(name, records)] if len(records) else []

        items = [(name, share) for name in named for share in range(1 << bits[name])]
        results: dict[str, list[T]] = {name: [] for name in named}
        for (name, _), found in zip(items, engine.map(gather, items, label), strict=True):
            results[name] += found
        return results


def _scatter(
    produce: Callable[[Any], Iterable[dict[str, pa.Table]]],
    scratch: Location | None,
    tasks: int,
    share_bytes: int,
    task: Any,
) -> list[tuple[str, Part]]:
    """One task's records. It spills them if all tasks' together would be too many to return."""
    parts: list[tuple[str, Part]] = []
    produced = Counter[str]()
    for chunks in bundled(produce(task), _size, share_bytes):
        names = dict.fromkeys(name for chunk in chunks for name in chunk)
        tables = {n: pa.concat_tables(chunk[n] for chunk in chunks if n in chunk) for n in names}
        produced.update({name: table.nbytes for name, table in tables.items()})
        folder = scratch if produced.total() * tasks > share_bytes else None
        for name in names:
            # Buckets are finer than shares will be, even if this task has less than the others.
            bits = min(max(_bits(4 * produced[name] * tasks, share_bytes), 1), _MAX_BITS)
            parts.append((name, _spill_or_keep(tables.pop(name), folder, bits)))
        chunks.clear()  # or they would be held while the next are made
    return parts


def _spill_or_keep(table: pa.Table, folder: Location | None, bits: int) -> Part:
    # Every batch adds a chunk, which costs more to send than the few records that it may hold.
    return Spill.write(folder, table, bits) if folder and len(table) else table.combine_chunks()


def _size(chunk: dict[str, pa.Table]) -> int:
    return sum(table.nbytes for table in chunk.values())


def _share_of(part: Part, share: int, bits: int) -> pa.Table:
    """One of 2^bits shares."""
    table = part.read(share, bits) if isinstance(part, Spill) else part
    is_exact = not bits or (isinstance(part, Spill) and part.bits >= bits)
    return table if is_exact else table.filter(bucket(table, bits) == share)


def _bits(size: int, share_bytes: int) -> int:
    return max(ceil(log2(max(size, 1) / share_bytes)), 0)
