import datetime
import json
import shutil
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import CommitProperties, DeltaTable, Field, write_deltalake
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import impute_dask as imp
from impute_dask.io.delta.log import Log
from impute_dask.io.delta.target import walk
from impute_dask.io.location import Local
from tests.io.delta_support import Lake
from tests.support import ROOT, snapshot

ALL = [1, 2, 3, 4, 5]


def two_nights(place):
    lake = Lake(place, k=pa.string())
    lake.put("k=a/1", [1, 2]).mirror()
    lake.put("k=a/2", [3]).put("k=b/1", [4]).put("k=b/2", [5]).mirror()
    return lake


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
    found = lake.table().metadata()
    assert (found.description, found.name) == ("loans", None)
    assert found.configuration == {"delta.logRetentionDuration": "interval 9 days", "team": "risk"}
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


CHANGES = {
    "RESTORE": lambda lake: lake.table().restore(0),
    "DELETE": lambda lake: lake.table().delete("id = 1"),
    "UPDATE": lambda lake: lake.table().update({"x": "x + 1"}, predicate="id = 2"),
    "WRITE": lambda lake: lake.append({"id": [9], "x": [9.0], "k": ["c"]}),
    "MERGE": lambda lake: (
        lake.table()
        .merge(pa.table({"id": [4]}), "s.id = t.id", "s", "t")
        .when_matched_delete()
        .execute()
    ),
    "ADD COLUMN": lambda lake: lake.table().alter.add_columns([Field("extra", "long")]),
}


@pytest.mark.parametrize("operation", CHANGES)
@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_foreign_change_is_undone_only_by_force(lake, operation, is_compacted):
    identity = lake.table().metadata().id
    lake.table().create_checkpoint()
    CHANGES[operation](lake)
    if is_compacted:
        lake.table().optimize.compact()
    before = snapshot(lake.root.url)
    assert f"{operation} in version 2" in lake.foreign_change()
    assert lake.problems()
    with pytest.raises(imp.CheckError, match=operation):
        lake.mirror()
    assert snapshot(lake.root.url) == before

    assert lake.mirror(force=True)
    assert lake.read().to_pydict() == {"id": ALL, "x": [i / 2 for i in ALL], "k": list("aaabb")}
    assert lake.table().metadata().id == identity


def test_a_foreign_commit_cannot_pass_for_ours_by_naming_a_run(lake):
    lake.table().delete("id = 1", commit_properties=CommitProperties({"run": "theirs"}))
    assert "DELETE" in lake.foreign_change()


def test_a_change_that_the_user_takes_back_is_none(lake):
    lake.table().delete("id = 1")
    lake.table().restore(1)
    assert not lake.mirror()


@pytest.mark.parametrize("is_harmless", [True, False])
def test_rows_decide_where_the_log_has_expired(lake, is_harmless):
    if not is_harmless:
        CHANGES["UPDATE"](lake)
    lake.table().optimize.compact()
    lake.vacuum()
    lake.expire_log()
    assert (lake.foreign_change() is None) == is_harmless
    lake.put("k=a/1", [1, 2, 6]).mirror(force=not is_harmless)
    assert lake.ids() == [*ALL, 6]


def test_compacted_files_stay_until_their_partition_loses_a_file(lake):
    lake.table().optimize.compact()
    lake.vacuum()
    assert not lake.mirror()
    lake.put("k=a/3", [6]).mirror()
    assert (len(lake.actions("add")), lake.actions("remove")) == (1, [])
    lake.table().optimize.z_order(["x"])
    lake.drop("k=a/2").mirror()
    touched = lake.actions("add") + lake.actions("remove")
    assert [action["partitionValues"]["k"] for action in touched] == ["a"] * 3
    assert lake.ids() == [1, 2, 4, 5, 6]


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_lost_file_is_noticed_and_put_back(lake, is_compacted):
    if is_compacted:
        lake.table().optimize.compact()
    Local(lake.table().file_uris()[0]).unlink()
    assert "is missing" in lake.problems()[0]
    assert lake.mirror()
    assert lake.ids() == ALL


def test_a_damaged_copy_is_noticed_and_replaced_by_force(lake):
    file = Local(lake.table().file_uris()[0])
    file.write(file.read()[::-1])
    assert "differs from its file in data/" in lake.problems()[0]
    assert lake.mirror(force=True)
    assert lake.ids() == ALL


def test_a_table_may_lose_all_its_files_and_keeps_its_schema(tmp_path):
    lake = Lake(tmp_path)
    rows = pa.table({"id": [1], "at": pa.array([0], pa.timestamp("us"))})
    lake.put("1", rows, use_deprecated_int96_timestamps=True)
    lake.manifest["schema"] = Lake(tmp_path / "other").put("1", rows).manifest["schema"]
    lake.mirror()
    lake.drop("1").mirror()
    assert (lake.ids(), lake.actions("metaData")) == ([], [])
    shutil.rmtree(lake.root.url)
    assert "holds no Delta table" in lake.problems()[0]
    lake.mirror()
    assert lake.ids() == []


@pytest.mark.parametrize(
    ("type_", "text", "value"),
    [
        (pa.int64(), "01", 1),
        (pa.bool_(), "true", True),
        (pa.float64(), "1.0", 1.0),
        (pa.decimal128(5, 2), "1.5", Decimal("1.50")),
        (pa.string(), "a%2Fb %25é", "a/b %é"),
        (pa.date32(), "2026-01-02", datetime.date(2026, 1, 2)),
        (pa.timestamp("us"), "2026-01-02 03:04:05", datetime.datetime(2026, 1, 2, 3, 4, 5)),
        (
            pa.timestamp("us", "UTC"),
            "2026-01-02 03:04:05Z",
            datetime.datetime(2026, 1, 2, 3, 4, 5, tzinfo=datetime.UTC),
        ),
    ],
)
def test_partition_values_of_each_type_survive_compaction(tmp_path, type_, text, value):
    lake = Lake(tmp_path, k=type_)
    for i, folder in enumerate([text, text, "NULL", "NULL"]):
        lake.put(f"k={folder}/{i}", [i])
    lake.mirror()
    assert lake.read()["k"].to_pylist() == [value, value, None, None]
    assert lake.table().optimize.compact()["numFilesAdded"] == 2
    assert not lake.mirror()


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


def with_features(*names, readers=()):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    features = {"readerFeatures": list(readers), "writerFeatures": [*names, *readers]}
    return {"protocol": versions | features}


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


def test_a_deletion_vector_is_a_foreign_change(lake):
    (add,) = lake.actions("add", 0)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 34}
    lake.commit(
        with_features(readers=["deletionVectors"]),
        {"add": add | {"deletionVector": vector | {"cardinality": 1}}},
        {"remove": {"path": add["path"], "dataChange": True}},
    )
    assert lake.foreign_change()
    assert "deletion vectors" in lake.problems()[0]
    lake.mirror(force=True)
    assert lake.ids() == ALL


def test_a_commit_that_loses_its_version_looks_at_the_winner(lake, monkeypatch):
    rivals, commit = [], Log.commit

    def contested(*arguments):
        if rivals:
            rivals.pop()(lake)
        commit(*arguments)

    monkeypatch.setattr(Log, "commit", contested)
    rivals.append(lambda lake: lake.table().optimize.compact())
    lake.drop("k=a/2").mirror()
    assert lake.ids() == [1, 2, 4, 5]
    rivals.append(CHANGES["DELETE"])
    with pytest.raises(imp.CheckError, match="DELETE"):
        lake.put("k=c/1", [6]).mirror()


def test_the_log_is_checkpointed_and_expires_as_the_table_says(lake):
    properties = {"checkpointInterval": "2", "logRetentionDuration": "interval 0 seconds"}
    lake.table().alter.set_table_properties({f"delta.{k}": v for k, v in properties.items()})
    lake.drop("k=a/2").mirror()
    log = Log(lake.root)
    assert (list(log.checkpoints), 0 in log.commits) == ([3], False)
    assert lake.ids() == [1, 2, 4, 5]
    assert len(lake.table().vacuum(0, enforce_retention_duration=False)) == 1


@pytest.mark.parametrize("kind", ["parts", "sidecar"])
def test_the_checkpoints_of_other_writers_are_read(lake, kind):
    expected = Log(lake.root).latest().files.keys()
    lake.expire_log()
    file = lake.root / f"_delta_log/{1:020}.checkpoint.parquet"
    rows, stem = pq.read_table(file.url), file.url.removesuffix(".parquet")
    if kind == "parts":
        for i, part in enumerate([rows[:3], rows[3:]], 1):
            pq.write_table(part, f"{stem}.{i:010}.{2:010}.parquet")
        file.unlink()
    else:
        file.move(file.parent / "_sidecars/s.parquet")
        Local(f"{stem}.a-uuid.json").write(b'{"sidecar": {"path": "s.parquet"}}')
    assert Log(lake.root).latest().files.keys() == expected


@pytest.mark.parametrize("harm", [Local.unlink, lambda file: file.write(b"")])
def test_a_damaged_log_is_reported_and_left_alone(lake, harm):
    harm(lake.root / f"_delta_log/{0:020}.json")
    assert "is damaged" in lake.problems()[0]
    with pytest.raises(imp.InputError, match="is damaged"):
        lake.mirror(force=True)


@pytest.mark.parametrize("since", ["nothing", "OPTIMIZE", "RESTORE"])
def test_a_table_of_the_first_release_goes_on(tmp_path, since):
    lake = Lake(shutil.copytree(ROOT / "tests/stored/delta-0.1.0", tmp_path / "out"))
    lake.manifest = json.loads((lake.output / "manifest.json").read())
    lake.committed = json.loads((lake.output / "manifest.json").read())
    if since == "OPTIMIZE":
        lake.table().optimize.compact()
    if since == "RESTORE":
        lake.table().restore(0)
        assert "RESTORE" in lake.foreign_change()
    assert lake.mirror(force=since == "RESTORE") == (since == "RESTORE")
    lake.put("k=a/3.parquet", [6]).mirror()
    assert (len(lake.actions("add")), lake.actions("remove")) == (1, [])
    assert lake.ids() == list(range(7))


def test_on_s3(s3):
    lake = two_nights(f"{s3.url}/out")
    lake.table().restore(0)
    assert "RESTORE" in lake.foreign_change()
    lake.mirror(force=True)
    lake.table().optimize.compact()
    lake.vacuum()
    lake.drop("k=a/2").mirror()
    assert lake.ids() == [1, 2, 4, 5]


def test_any_sequence_of_runs_and_maintenance_keeps_the_rows(tmp_path_factory):
    paths = st.sampled_from([f"k={k}/{n}" for k in "ab" for n in range(3)])

    class Nights(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.lake, self.count = two_nights(tmp_path_factory.mktemp("out")), 10
            self.files = {"k=a/1": [1, 2], "k=a/2": [3], "k=b/1": [4], "k=b/2": [5]}
            self.is_changed = False

        @rule(
            written=st.sets(paths, max_size=2),
            gone=st.sets(paths, max_size=1),
            erases=st.booleans(),
        )
        def night(self, written, gone, erases):
            assert bool(self.lake.foreign_change()) == self.is_changed
            for path in sorted(written):
                self.count += 2
                self.files[path] = [self.count, self.count + 1]
                self.lake.put(path, self.files[path])
            for path in gone:
                self.files.pop(path, None)
                self.lake.drop(path)
            if erases and gone:
                self.lake.manifest["erased"] = f"run-{self.lake.table().version()}"
            self.lake.mirror(force=self.is_changed)
            self.is_changed = False
            assert self.lake.ids() == sorted(i for ids in self.files.values() for i in ids)

        @rule()
        def optimize(self):
            self.lake.table().optimize.compact()

        @rule()
        def vacuum(self):
            self.lake.vacuum()

        @rule()
        def expire_log(self):
            self.lake.expire_log()

        @precondition(lambda self: self.files)
        @rule(is_harmless=st.booleans())
        def update(self, is_harmless):
            value = "x" if is_harmless else "x + 1"
            self.lake.table().update({"x": value}, predicate=f"id = {self.lake.ids()[0]}")
            self.is_changed |= not is_harmless

    run_state_machine_as_test(Nights, settings=settings(max_examples=10, stateful_step_count=15))
