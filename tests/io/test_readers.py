"""Files as other writers leave them, and outputs as other readers see them."""

import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import impute_dask as imp
from impute_dask.parquet.footer import Footer, footer_bytes
from impute_dask.testing import tables
from tests.support import Warehouse, write

X = [1.0, None, 3.0]


def footer_of(path):
    return Footer.read(pa.BufferReader(path.read_bytes()))


def assert_restores(source, output):
    assert imp.verify(output).problems == []
    imp.restore(output, restored := output.with_name("restored"))
    for path in source.rglob("*.parquet"):
        before, after = (
            pq.ParquetFile(p).read() for p in (path, restored / path.relative_to(source))
        )
        assert after.equals(before)


def commit(root, columns, fields=None, features=()):
    """Add one file to a Delta table as Spark would write it, with `fields` as the new schema."""
    log = root / "_delta_log"
    log.mkdir(parents=True, exist_ok=True)
    version = len(list(log.glob("*.json")))
    options = {"store_schema": False, "use_deprecated_int96_timestamps": True}
    path = write(root / f"{version}.parquet", columns, **options)
    add = {"path": path.name, "partitionValues": {}, "size": path.stat().st_size}
    actions = [{"add": add | {"modificationTime": 0, "dataChange": True}}]
    if fields:
        named = [
            {"name": n, "type": t, "nullable": True, "metadata": {}} for n, t in fields.items()
        ]
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        metadata = {
            "id": "1c6f5998-5781-464e-8ff8-d33c43a4c97b",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": named}),
            "partitionColumns": [],
            "configuration": {},
        }
        protocol |= {"readerFeatures": list(features), "writerFeatures": list(features)}
        actions += [{"protocol": protocol}, {"metaData": metadata}]
    (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_columns_that_a_delta_table_does_not_declare_are_no_data(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    hidden = {"_change_type": pa.nulls(3, pa.string()), "_row-id-col-6f0a": [10, None, 12]}
    commit(source, {"x": X} | hidden, {"x": "double"})
    for _ in range(2):
        result = imp.run(source, output, method="mean", incremental=True)
        assert list(result.columns) == [
            f.name for f in DeltaTable(output / "delta").schema().fields
        ]
        assert list(result.columns) == ["x"]
        commit(source, {"x": [5.0, None, 7.0]} | hidden)
    imp.run(source, output, incremental=True)
    assert tables.read(output / "data")["x"].to_pylist() == [1, 2, 3, 5, 2, 7, 5, 2, 7]
    assert_restores(source, output)


def test_widened_delta_columns_have_their_declared_type(tmp_path):
    source, output, day = tmp_path / "in", tmp_path / "out", datetime.date(2024, 1, 2)
    columns = {"n": pa.array([1, None, 2], pa.int32()), "at": [day] * 3}
    fields = {"n": "double", "at": "timestamp_ntz"}
    commit(source, columns, fields, ["typeWidening", "timestampNtz"])
    found = tables.read(imp.run(source, output, method="mean").data)
    assert found["n"].to_pylist() == [1, 1.5, 2]
    assert found["at"][0].as_py() == datetime.datetime(2024, 1, 2)
    assert_restores(source, output)


def test_int96_joins_timestamps_in_utc(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    at = pa.array([1_700_000_000_000_000] * 3, pa.timestamp("us", "UTC"))
    commit(source, {"x": X, "at": at}, {"x": "double", "at": "timestamp"})
    write_deltalake(source, pa.table({"x": X, "at": at}), mode="append")
    assert tables.read(imp.run(source, output, method="mean").data)["at"].unique() == at[:1]
    assert_restores(source, output)


@pytest.mark.parametrize("values", [["north", "north", "south"], [4, 4, 5]])
def test_a_column_without_a_value_takes_any_type(tmp_path, values):
    house, empty = Warehouse(tmp_path), {"shop": pa.nulls(2, pa.float64()), "x": [1, 2]}
    write(house.source / "1.parquet", empty)
    write(house.source / "2.parquet", {"shop": values, "x": [3, 4, 5]})
    house.night(recipe={"steps": ["mode"], "checks": {"outage": "warn"}})
    write(house.source / "3.parquet", empty | {"shop": pa.nulls(2, pa.bool_())})
    found = tables.read(house.night().data)["shop"].combine_chunks()
    assert found == pa.array([*values[:2], *values, *values[:2]])
    assert_restores(house.source, house.output)


def test_rows_keep_the_labels_of_a_range_index_when_others_are_dropped(tmp_path):
    house = Warehouse(tmp_path)
    house.source.mkdir(exist_ok=True)
    for first in (2001, 2004):
        years = pd.RangeIndex(first, first + 3, name="year")
        pd.DataFrame({"x": X}, years).to_parquet(house.source / f"{first}.parquet")
        result = house.night(method="drop_rows", on_new_data=True)
    index = pd.read_parquet(result.data).index
    assert (index.name, index.tolist()) == ("year", [2001, 2003, 2004, 2006])
    assert not [f for f in result.manifest["findings"] if "year" in f["message"]]
    assert_restores(house.source, house.output)
    assert pd.read_parquet(tmp_path / "restored/2004.parquet").index.equals(years)


def test_a_fill_that_polars_would_read_as_null_is_refused(tmp_path):
    levels = ["a;1", "größer"]
    source = tmp_path / "a.parquet"
    pl.DataFrame({"e": pl.Series([levels[0], None], dtype=pl.Enum(levels))}).write_parquet(source)
    with pytest.raises(imp.InputError, match="'e' is a Polars Enum that lacks 'unknown'"):
        imp.run(source, tmp_path / "refused", method="constant", value="unknown")
    result = imp.run(source, tmp_path / "out", method="constant", value=levels[1])
    assert pl.read_parquet(f"{result.data}/a.parquet")["e"].to_list() == levels


def test_all_row_groups_have_an_ordinal_or_none(tmp_path):
    rng, source = np.random.default_rng(0), tmp_path / "a.parquet"
    pl.DataFrame({"a": rng.random(50), "y": [0] * 40 + [1] * 10}).write_parquet(source)
    imp.run(source, tmp_path / "out", recipe={"target": "y", "steps": ["smote"]})
    groups = footer_of(tmp_path / "out/data/a.parquet").meta.row_groups
    assert [group.ordinal for group in groups] == [0, 1]


def test_a_chunk_with_nan_has_no_bounds(run):
    columns = {"x": [1.0, None, np.nan, 3.0], "g": [1, 1, 2, 1]}
    ran = run(columns, method="mean", where={"g": 1})
    chunk = footer_of(ran.output / "data/part-0.parquet").meta.row_groups[0].columns[0]
    found = chunk.meta.statistics
    assert (found.min, found.max, found.old_max, found.nan_count) == (None, None, None, 1)


def test_a_wrong_null_count_hides_no_gap_from_a_saved_model(tmp_path):
    source = write(tmp_path / "a.parquet", {"c": pa.array(["a", "a", None]).dictionary_encode()})
    imp.fit(source, tmp_path / "model", method="mode")
    raw, footer = source.read_bytes(), footer_of(source)
    footer.meta.row_groups[0].columns[0].meta.statistics.null_count = 0
    source.write_bytes(raw[: -8 - len(footer_bytes(pa.BufferReader(raw)))] + footer.tail())
    result = imp.run(source, tmp_path / "out", model=tmp_path / "model")
    assert tables.read(result.data)["c"].to_pylist() == ["a"] * 3
