"""Brings records together by hash: through the driver if they are few, else through storage."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil, log2
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.storage.location import Location
from impute_dask.storage.spill import Spill, bucket

T = TypeVar("T")

SHARE_BYTES = 64 * 2**20
"""About what one task finishes at a time, and the most that passes through the driver."""
_MOST_BITS = 12

Part: TypeAlias = pa.Table | Spill


def shuffle(
    engine: Engine,
    produce: Callable[[Any], Iterable[dict[str, pa.Table]]],
    tasks: Sequence[Any],
    finish: Callable[[str, pa.Table], T],
    scratch: Location | None,
    label: str,
) -> dict[str, list[T]]:
    count, share_bytes = len(tasks), SHARE_BYTES

    def scatter(task: Any) -> list[tuple[str, Part]]:
        parts: list[tuple[str, Part]] = []
        held: dict[str, list[pa.Table]] = {}
        size = 0

        def flush(spill: bool) -> None:
            for name, tables in held.items():
                table = pa.concat_tables(tables)
                bits = min(
                    _bits(4 * table.nbytes * count * (len(parts) // len(held) + 1), share_bytes),
                    _MOST_BITS,
                )
                spills = spill and scratch is not None and len(table)
                parts.append(
                    (
                        name,
                        Spill.write(scratch, table, max(bits, 1)) if spills and scratch else table,
                    )
                )
            held.clear()

        for chunk in produce(task):
            for name, table in chunk.items():
                held.setdefault(name, []).append(table)
                size += table.nbytes
            if size > share_bytes:
                flush(spill=True)
                size = 0
        flush(spill=size > share_bytes / count)
        return parts

    named: dict[str, list[Part]] = {}
    for parts in engine.map(scatter, tasks, label):
        for name, part in parts:
            named.setdefault(name, []).append(part)
    bits = {
        name: _bits(sum(part.nbytes for part in parts), share_bytes)
        for name, parts in named.items()
    }

    def gather(item: tuple[str, int]) -> list[T]:
        name, share = item
        tables = []
        for part in named[name]:
            table = part.read(share, bits[name]) if isinstance(part, Spill) else part
            is_exact = not bits[name] or (isinstance(part, Spill) and part.bits >= bits[name])
            tables.append(table if is_exact else table.filter(bucket(table, bits[name]) == share))
        records = pa.concat_tables(tables)
        return [finish(name, records)] if len(records) else []

    items = [(name, share) for name in named for share in range(1 << bits[name])]
    results: dict[str, list[T]] = {name: [] for name in named}
    for (name, _), found in zip(items, engine.map(gather, items, label), strict=True):
        results[name] += found
    return results


def _bits(size: int, share_bytes: int) -> int:
    return max(ceil(log2(max(size, 1) / share_bytes)), 0)
