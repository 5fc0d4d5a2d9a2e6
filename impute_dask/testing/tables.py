"""The contract's table, and plain ways to write, read and compare datasets."""

import math
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from impute_dask.table.paths import sorted_paths

FILLABLE = ["x", "y", "z", "count", "big", "price", "colour", "flag"]
NEVER_INVENTED = ["customer_id", "note", "seen", "tags"]


def mixed_table(rows: int = 600, seed: int = 0) -> pa.Table:
    """Correlated columns of many types. `z` does not exist in the north; `twin` has no gaps."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=rows)
    region = np.array(["north", "south", "east"])[np.arange(rows) % 3]

    def noisy(scale: float) -> np.ndarray:
        return scale * (latent + 0.4 * rng.normal(size=rows))

    def with_gaps(values: Any, type_: pa.DataType | None = None, also: Any = False) -> pa.Array:
        return pa.array(values, type_, mask=(rng.random(rows) < 0.12) | also)

    columns = {
        "id": pa.array(np.arange(rows)),
        "x": with_gaps(np.where(rng.random(rows) < 0.04, np.nan, noisy(1))),
        "y": with_gaps(noisy(5) + 20, pa.float32()),
        "z": with_gaps(noisy(2), also=region == "north"),
        "twin": pa.array(noisy(1)),
        "count": with_gaps(np.rint(noisy(3)).astype(np.int16)),
        "big": with_gaps(2**53 + 1 + 2 * np.rint(noisy(1e6)).astype(np.int64)),
        "price": with_gaps([Decimal(f"{v:.2f}") for v in noisy(9) + 50], pa.decimal128(9, 2)),
        "colour": with_gaps(np.array(["red", "green", "blue"])[np.digitize(noisy(1), [-0.5, 0.5])]),
        "flag": with_gaps(noisy(1) > 0),
        "region": pa.array(region),
        "label": pa.array(np.where(noisy(1) > 0.9, "rare", "common")),
        "customer_id": with_gaps(rng.integers(0, 10**6, rows)),
        "note": with_gaps([f"note {i}" for i in range(rows)]),
        "seen": with_gaps(np.datetime64("2026-01-01", "ms") + np.arange(rows) * 60_000),
        "tags": with_gaps(
            [[i % 3] * (i % 3) for i in range(rows)], pa.list_(pa.field("element", pa.int8()))
        ),
    }
    fields = [
        pa.field(name, array.type, name != "id", {"PARQUET:field_id": str(i + 1)})
        for i, (name, array) in enumerate(columns.items())
    ]
    return pa.table(columns, pa.schema(fields, {"owner": "the contract"}))


def write(table: pa.Table, folder: Path, cut_seed: int | None = None, cuts: int = 11) -> Path:
    """As one file, or cut at random into files and row groups, with an empty file among them."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(cut_seed)
    ends = [] if cut_seed is None else sorted([*rng.integers(0, len(table) + 1, cuts), 0])
    for i, (start, end) in enumerate(zip([0, *ends], [*ends, len(table)], strict=True)):
        group_rows = None if cut_seed is None else int(rng.integers(1, 60))
        pq.write_table(table[start:end], folder / f"part-{i}.parquet", row_group_size=group_rows)
    return folder


def files(folder: Path | str) -> dict[str, pa.Table]:
    paths = (path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.parquet"))
    return {path: pq.ParquetFile(Path(folder, path)).read() for path in sorted_paths(paths)}


def read(folder: Path | str) -> pa.Table:
    return pa.concat_tables(files(folder).values())


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def assert_close(actual: pa.Table, expected: pa.Table) -> None:
    """Equal up to float rounding, which can also move a large integer."""
    assert actual.schema.equals(expected.schema)
    for name in actual.column_names:
        if pa.types.is_floating(actual[name].type) or name == "big":
            offset = 2**53 if name == "big" else 0
            a, b = (
                np.array([np.nan if v is None else v - offset for v in t[name].to_pylist()])
                for t in (actual, expected)
            )
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=64 if offset else 1e-6, err_msg=name)
        else:
            assert actual[name].to_pylist() == expected[name].to_pylist(), name


def assert_audit_is_the_difference(source: Path | str, output: Path | str) -> None:
    """Replay the audit on the input cell by cell, with none of the product's file_records code."""
    records: dict[str, list[dict[str, Any]]] = {}
    for record in read(Path(output, "audit")).to_pylist():
        records.setdefault(record["file"], []).append(record)
    inputs, outputs = files(source), files(Path(output, "data"))
    assert list(inputs) == list(outputs)
    for path, before in inputs.items():
        after, file_records = outputs[path], records.get(path, [])
        dropped = {r["row"] for r in file_records if r["action"] == "dropped_row"}
        kept = [row for row in range(len(before)) if row not in dropped]
        assert len(after) == len(kept) + sum(r["action"] == "added_row" for r in file_records)
        fills = {(r["row"], r["column"]): r for r in file_records if r["action"] == "filled"}
        assert len(fills) == sum(r["action"] == "filled" for r in file_records)
        for field in (field for field in before.schema if field.name in after.column_names):
            assert after.schema.field(field.name).equals(field, check_metadata=True)
            old, new = before[field.name].to_pylist(), after[field.name].to_pylist()
            for row, value in zip(kept, new, strict=False):
                if (record := fills.pop((row, field.name), None)) is None:
                    assert repr(value) == repr(old[row]), (path, row, field.name)
                    continue
                assert is_missing(old[row]), record
                assert not is_missing(value), record
                assert record["was"] == ("null" if old[row] is None else "NaN")
                text = str(value).lower() if isinstance(value, bool) else str(value)
                assert (
                    value in (record["value_float"], record["value_int"])
                    or record["value_text"] == text
                )
        assert not fills
