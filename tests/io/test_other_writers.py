"""Files from other Parquet writers survive a run and a restore."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.methods.drop_rows import DropRows
from impute_dask.parquet.footer import Footer
from impute_dask.table.edits import Edits
from impute_dask.testing import tables
from tests.io.readers import READERS
from tests.support import OUTSIDE_DATA, needs_outside_data


def schema_bytes(path):
    with pa.OSFile(str(path)) as file:
        elements = [element.encode() for element in Footer.read(file).meta.schema]
    return elements, str(pq.read_metadata(path).schema).partition("\n")[2]


def cells(column):
    if pa.types.is_struct(column.type):
        return [
            str(row) if v.is_valid else None
            for v, *row in zip(column, *map(cells, column.flatten()), strict=True)
        ]
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int64() if column.type.bit_width == 64 else pa.int32())
    return [None if tables.is_missing(value) else repr(value) for value in column.to_pylist()]


@needs_outside_data
@pytest.mark.parametrize("steps", [["mode"], ["drop_rows"]], ids=["mode", "drop_rows"])
@pytest.mark.parametrize(
    "path", sorted(OUTSIDE_DATA.glob("parquet/*.parquet")), ids=lambda path: path.stem
)
def test_files_of_other_writers(run, path, steps, tmp_path):
    ran = run(path, recipe={"steps": steps})
    written = ran.output / "data" / path.name
    imp.restore(ran.output, tmp_path / "back")
    schemas = [schema_bytes(file) for file in (path, written, tmp_path / "back" / path.name)]
    assert schemas[1] == schemas[2] == schemas[0]
    assert pq.read_metadata(written).metadata == pq.read_metadata(path).metadata
    assert imp.verify(ran.output).problems == []

    dropped, readable = {record["row"] for record in ran.audit(action="dropped_row")}, 0
    for read in READERS.values():
        try:
            before = read(path)
        except (duckdb.Error, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            continue
        if len(before) != ran.result.counts["rows_in"]:
            continue  # this reader trusts a wrong count in the input's footer
        after, restored, readable = read(written), read(tmp_path / "back" / path.name), readable + 1
        for name in before.column_names:
            old = cells(before[name])
            assert cells(restored[name]) == old
            kept = [value for row, value in enumerate(old) if row not in dropped]
            assert [
                new if was else None for was, new in zip(kept, cells(after[name]), strict=True)
            ] == kept
    assert readable


@needs_outside_data
@pytest.mark.parametrize(
    "path", sorted(OUTSIDE_DATA.glob("parquet/*.parquet")), ids=lambda path: path.stem
)
def test_every_column_of_other_writers_survives_being_encoded_again(path, tmp_path, monkeypatch):
    # Most of these files have no gap, so the first row is dropped regardless.
    monkeypatch.setattr(DropRows, "has_work", lambda *_: True)
    monkeypatch.setattr(
        DropRows,
        "apply",
        lambda _, __, batch, ___: Edits(dropped_rows=np.flatnonzero(batch.ordinals == 0)),
    )
    before = READERS["pyarrow"](path)
    imp.run(path, tmp_path / "out", method="drop_rows")
    after = READERS["pyarrow"](tmp_path / "out/data" / path.name)
    assert after.schema.equals(before.schema, check_metadata=True)
    assert [cells(column) for column in after.columns] == [
        cells(column[1:]) for column in before.columns
    ]
    assert imp.verify(tmp_path / "out").problems == []
