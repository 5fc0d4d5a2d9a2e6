import datetime
import json

import duckdb
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import impute_dask as imp
from impute_dask.io import delta
from impute_dask.io.listing import list_input
from impute_dask.io.location import locate
from tests.support import snapshot, write


def rows(place, version=None):
    table = pa.table(DeltaTable(str(place), version=version).scan().read_all())
    return pa.Table.from_pylist(sorted(table.to_pylist(), key=lambda row: row["id"])).to_pydict()


@pytest.fixture
def source(tmp_path):
    days = [datetime.date(2026, 1, day) for day in (1, 1, 2, 2)]
    columns = {"id": [1, 2, 3, 4], "x": [1.0, None, 3.0, 1000.0], "day": days}
    columns["city"] = ["New York", "a/b%c", None, "007"]
    write_deltalake(tmp_path / "in", pa.table(columns), partition_by=["day", "city"])
    DeltaTable(tmp_path / "in").delete("id = 4")
    return tmp_path / "in"


def test_a_snapshot_goes_in_and_each_run_is_one_commit(source, tmp_path):
    table = tmp_path / "out" / "delta"
    imp.run(source, tmp_path / "out", method="mean")
    assert rows(table) == rows(source) | {"x": [1.0, 2.0, 3.0]}
    imp.run(source, tmp_path / "out", method="mean")
    assert DeltaTable(table).version() == 0

    more = {"id": [5], "x": [8.0], "day": [datetime.date(2026, 1, 3)], "city": ["007"], "new": [1]}
    write_deltalake(source, pa.table(more), mode="append", schema_mode="merge")
    imp.run(source, tmp_path / "out", method="mean", columns=["x"], overwrite=True)
    assert DeltaTable(table).version() == 1
    assert rows(table) == rows(source) | {"x": [1.0, 4.0, 3.0, 8.0]}
    assert rows(table, version=0)["x"] == [1.0, 2.0, 3.0]
    assert imp.verify(tmp_path / "out").ok


def test_compacting_the_input_repeats_no_row_of_an_incremental_output(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    for i, x in enumerate([1.0, None, 3.0]):
        write_deltalake(
            source, pa.table({"id": [i], "x": pa.array([x], pa.float64())}), mode="append"
        )
        imp.run(source, output, method="mean", incremental=True)
    DeltaTable(source).optimize.compact()
    imp.run(source, output, incremental=True)
    assert rows(output / "delta") == {"id": [0, 1, 2], "x": [1.0, 1.0, 3.0]}
    assert duckdb.sql(f"SELECT count(*) FROM '{output}/data/*.parquet'").fetchall() == [(3,)]


def test_an_interrupted_commit_is_finished_by_the_next_run(tmp_path, monkeypatch):
    write(tmp_path / "in/k=01/a.parquet", {"id": [1, 2], "x": [1.0, None]})
    with monkeypatch.context() as patch:
        patch.setattr(delta, "mirror", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            imp.run(tmp_path / "in", tmp_path / "out", method="mean", delta=True)
    assert not imp.run(tmp_path / "in", tmp_path / "out", method="mean").changed
    assert rows(tmp_path / "out/delta") == {"id": [1, 2], "x": [1.0, 1.0], "k": [1, 1]}


@pytest.mark.parametrize("feature", ["columnMapping", "deletionVectors"])
def test_features_that_we_cannot_honour_are_refused_by_name(source, tmp_path, feature):
    first = (source / "_delta_log/00000000000000000000.json").read_text().splitlines()
    actions = {name: body for line in first for name, body in json.loads(line).items()}
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    commit = [{"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}]
    if feature == "columnMapping":
        schema = json.loads(actions["metaData"]["schemaString"])
        for i, field in enumerate(schema["fields"], 1):
            field["metadata"] = {
                "delta.columnMapping.id": i,
                "delta.columnMapping.physicalName": field["name"],
            }
        mapped = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "4"}
        commit.append(
            {
                "metaData": actions["metaData"]
                | {"configuration": mapped, "schemaString": json.dumps(schema)}
            }
        )
    if feature == "deletionVectors":
        vector = {
            "storageType": "u",
            "pathOrInlineDv": "0" * 20,
            "offset": 1,
            "sizeInBytes": 34,
            "cardinality": 1,
        }
        commit.append({"add": actions["add"] | {"deletionVector": vector}})
    (source / "_delta_log/00000000000000000002.json").write_text("\n".join(map(json.dumps, commit)))
    with pytest.raises(imp.InputError, match=feature):
        imp.run(source, tmp_path / "out", method="mean")


def test_a_part_of_a_table_is_not_read_as_plain_parquet(source, tmp_path):
    for part in (source / "day=2026-01-02", f"{source}/*/*/*.parquet"):
        with pytest.raises(imp.InputError, match="_delta_log"):
            imp.run(part, tmp_path / "out", method="mean")


def test_a_type_that_delta_lacks_is_refused_before_anything_is_published(tmp_path):
    write(tmp_path / "in/a.parquet", {"n": pa.array([1, None], pa.uint64())})
    with pytest.raises(imp.InputError, match=r"'n' \(uint64\)"):
        imp.run(tmp_path / "in", tmp_path / "out", method="mean", delta=True)
    assert snapshot(tmp_path / "out") == {}


def test_tables_on_s3(s3):
    write_deltalake(
        f"{s3.url}/in",
        pa.table({"id": [1, 2], "x": [4.0, None]}),
        storage_options={"allow_http": "true"},
    )
    imp.run(f"{s3.url}/in", f"{s3.url}/out", method="mean")
    table = DeltaTable(f"{s3.url}/out/delta", storage_options={"allow_http": "true"})
    assert table.scan().read_all()["x"].to_pylist() == [4.0, 4.0]


def file_actions(table, version):
    lines = (table / f"_delta_log/{version:020}.json").read_text().splitlines()
    actions = [pair for line in lines for pair in json.loads(line).items()]
    return [(kind, body["path"]) for kind, body in actions if kind in ("add", "remove")]


def test_a_commit_names_only_the_files_that_changed_and_each_once(tmp_path):
    source, table = tmp_path / "in", tmp_path / "out/delta"
    for path, x in (("k=1/a", 1.0), ("k=2/a", 2.0), ("k=1/a", 30.0), ("k=three/a", 4.0)):
        write(source / f"{path}.parquet", {"id": [x], "x": [x]})
        imp.run(source, tmp_path / "out", method="mean", delta=True)
    commits = [file_actions(table, version) for version in range(4)]
    assert [sorted(kind for kind, _ in commit) for commit in commits[1:3]] == [
        ["add"],
        ["add", "remove"],
    ]
    assert all(len({path for _, path in commit}) == len(commit) for commit in commits)
    assert rows(table) == {"id": [2, 4, 30], "x": [2, 4, 30], "k": ["2", "three", "1"]}


def test_the_timestamps_of_spark_stay_instants(tmp_path):
    columns = {"id": [1], "x": [1.0], "at": pa.array([10**15], pa.timestamp("us", "UTC"))}
    spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    imp.run(write(tmp_path / "a.parquet", columns, **spark), tmp_path / "out", delta=True)
    assert rows(tmp_path / "out/delta") == pa.table(columns).to_pydict()
    assert DeltaTable(tmp_path / "out/delta").protocol().min_reader_version == 1


def test_names_that_differ_only_in_case_are_refused_before_anything_is_published(tmp_path):
    source = write(tmp_path / "a.parquet", {"x": [1, None], "X": [1, 2]})
    with pytest.raises(imp.InputError, match="cannot tell 'x', 'X' apart"):
        imp.run(source, tmp_path / "out", method="mean", delta=True)
    assert snapshot(tmp_path / "out") == {}


def test_nested_names_that_differ_only_in_case_are_refused():
    columns = pa.schema({"s": pa.list_(pa.struct({"a": pa.int8(), "A": pa.int8()}))})
    with pytest.raises(imp.InputError, match=r"cannot tell 's\.a', 's\.A' apart"):
        delta.table_schema(columns, {})


def test_a_binary_partition_column_is_refused():
    with pytest.raises(imp.InputError, match="binary partition values, as in 'k'"):
        delta.table_schema(pa.schema({"x": pa.int8()}), {"k": pa.binary()})


def test_an_input_without_rows_has_no_files_and_still_a_schema(source):
    DeltaTable(source).delete()
    listing = list_input(locate(source), may_be_empty=True)
    assert (listing.files, listing.declared.names) == ({}, ["id", "x", "day", "city"])


def test_verify_compares_the_table_with_the_data(source, tmp_path):
    imp.run(source, tmp_path / "out", method="mean")
    DeltaTable(tmp_path / "out/delta").delete("id = 3")
    assert imp.verify(tmp_path / "out").problems == [
        "delta/ has 1 row fewer than data/ in day=2026-01-02/city=NULL."
    ]


@pytest.mark.parametrize("incremental", [False, True])
def test_verify_finds_rows_that_the_input_has_deleted(source, tmp_path, incremental):
    imp.run(source, tmp_path / "out", method="mean", incremental=incremental)
    DeltaTable(source).delete("id = 3")
    (problem,) = imp.verify(tmp_path / "out").problems
    assert "has left the input" in problem
