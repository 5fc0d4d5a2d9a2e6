"""A Delta table's schema, comments, properties and features across runs."""

import datetime
import json

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import impute_dask as imp
from impute_dask.io.delta.target import walk
from tests.io.delta_support import ALL, Lake, two_nights, with_features


@pytest.fixture
def lake(tmp_path):
    return two_nights(tmp_path / "out")


def comments(table):
    fields = walk(json.loads(table.schema().to_json()))
    return {".".join(p): f["metadata"]["comment"] for p, f in fields if "comment" in f["metadata"]}


def commented(name, type_, comment):
    return pa.field(name, type_, metadata={"comment": comment})


def test_a_new_schema_is_one_commit_that_keeps_what_users_have_set(tmp_path):
    lake = Lake(tmp_path)
    narrow = {"id": pa.array([1], pa.int32()), "s": [[{"a": 1}]]}
    lake.put("1", pa.table(narrow)).mirror()
    (metadata,) = lake.actions("metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"][1]["type"]["elementType"]["fields"][0]["metadata"] = {"comment": "inner"}
    lake.commit({"metaData": metadata | {"schemaString": json.dumps(schema)}})
    lake.table().alter.set_column_metadata("id", {"comment": "key", "owner": "me"})
    lake.table().alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    lake.table().alter.set_table_description("loans")
    lake.table().alter.set_table_name("filled")
    before = lake.table()
    assert not lake.mirror()

    wide = {"id": [2**40], "s": [[{"a": 1, "b": "c"}]], "at": [datetime.datetime(2026, 1, 1)]}
    lake.put("1", pa.table(wide)).mirror()
    after = lake.table()
    assert after.version() == before.version() + 1
    assert str(after.metadata()) == str(before.metadata())
    assert comments(after) == {"id": "key", "s.elementType.a": "inner"}
    assert after.schema().fields[0].metadata["owner"] == "me"
    assert {"timestampNtz", "changeDataFeed"} <= set(after.protocol().writer_features)
    assert lake.read().to_pydict() == pl.read_delta(lake.root.url).to_dict(as_series=False) == wide
    assert lake.ids(before.version()) == [1]


def test_field_ids_change_nothing_from_night_to_night(tmp_path):
    inner = pa.field("a", pa.int64(), metadata={"PARQUET:field_id": "7"})
    schema, lake = pa.schema({"id": pa.int64(), "s": pa.struct([inner])}), Lake(tmp_path)
    for i in range(3):
        lake.put(str(i), pa.table({"id": [i], "s": [{"a": i}]}, schema)).mirror()
    assert (lake.ids(), len(lake.actions("add")), lake.actions("metaData")) == ([0, 1, 2], 1, [])


def test_the_input_is_followed_until_a_user_edits_the_output(lake, tmp_path):
    fields = [commented("id", pa.int64(), "key"), commented("x", pa.float64(), "old")]
    write_deltalake(
        source := tmp_path / "in",
        pa.table({"id": [1], "x": [1.0], "k": ["a"]}, pa.schema([*fields, ("k", pa.string())])),
        description="loans",
        name="raw",
        configuration={"delta.appendOnly": "true", "delta.logRetentionDuration": "interval 9 days"},
    )
    DeltaTable(source).alter.add_constraint({"positive": "x > 0"})
    DeltaTable(source).alter.set_table_properties({"team": "risk"}, raise_if_not_exists=False)
    lake.mirror(source)
    actual = lake.table().metadata()
    assert (actual.description, actual.name) == ("loans", None)
    assert actual.configuration == {"delta.logRetentionDuration": "interval 9 days", "team": "risk"}
    assert comments(lake.table()) == {"id": "key", "x": "old"}

    lake.table().alter.set_column_metadata("id", {"comment": "mine"})
    for column in ("id", "x", "k"):
        DeltaTable(source).alter.set_column_metadata(column, {"comment": "new"})
    lake.mirror(source)
    assert not lake.mirror(None)
    assert comments(lake.table()) == {"id": "mine", "x": "new", "k": "new"}


def test_comments_come_from_arrow_and_from_spark_and_outlast_a_rewrite(tmp_path):
    inner = pa.list_(pa.struct([commented("a", pa.int64(), "arrow")]))
    spark = {"fields": [{"name": "id", "type": "long", "metadata": {"comment": "spark"}}]}
    metadata = {"org.apache.spark.sql.parquet.row.metadata": json.dumps(spark)}
    columns, lake = {"id": [1], "s": [[{"a": 1}]]}, Lake(tmp_path / "out")
    for schema in (pa.schema({"id": pa.int64(), "s": inner}, metadata), None):
        lake.put("1", pa.table(columns, schema)).mirror(tmp_path / "in")
        assert comments(lake.table()) == {"id": "spark", "s.elementType.a": "arrow"}


def test_rules_that_we_cannot_enforce_stop_us_and_force_drops_them(lake):
    lake.table().alter.add_constraint({"small": "id < 6"})
    assert "delta.constraints.small" in lake.foreign_change()
    lake.put("k=a/3", [6]).mirror(force=True)
    assert (lake.ids(), lake.table().metadata().configuration) == ([*ALL, 6], {})


def test_column_mapping_is_a_foreign_change(lake):
    (metadata,) = lake.actions("metaData", 0)
    schema = json.loads(metadata["schemaString"])
    for i, field in enumerate(schema["fields"], 1):
        mapping = {"id": i, "physicalName": field["name"]}
        field["metadata"] = {f"delta.columnMapping.{k}": v for k, v in mapping.items()}
    mapped = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "3"}
    lake.commit(
        {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}},
        {"metaData": metadata | {"schemaString": json.dumps(schema), "configuration": mapped}},
    )
    assert "columnMapping" in lake.foreign_change()
    lake.mirror(force=True)
    assert (lake.ids(), lake.table().metadata().configuration) == (ALL, {})


def test_an_append_only_table_takes_new_files_and_loses_none(lake):
    lake.table().alter.set_table_properties({"delta.appendOnly": "true"})
    lake.put("k=a/3", [6]).mirror()
    with pytest.raises(imp.CheckError, match="appendOnly"):
        lake.drop("k=a/3").mirror()
    lake.mirror(force=True)
    assert lake.ids() == ALL


def test_an_unknown_table_feature_is_refused_even_by_force(lake):
    lake.commit(with_features("rowTracking", "domainMetadata"))
    for call in (lake.foreign_change, lambda: lake.mirror(force=True)):
        with pytest.raises(imp.InputError, match="rowTracking"):
            call()


def test_commit_timestamps_rise(lake):
    (metadata,) = lake.actions("metaData", 0)
    metadata["configuration"] = {"delta.enableInCommitTimestamps": "true"}
    info = {"commitInfo": {"inCommitTimestamp": (future := 2**42)}}
    lake.commit(info, with_features("inCommitTimestamp"), {"metaData": metadata})
    lake.put("k=a/3", [6]).mirror()
    assert lake.actions("commitInfo")[0]["inCommitTimestamp"] == future + 1
