import datetime
import json
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import CommitProperties, Field
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import impute_dask as imp
from impute_dask.io.delta.log import DeltaLog
from impute_dask.io.location import Local
from tests.io.delta_support import ALL, Lake, two_nights, with_features
from tests.support import ROOT, snapshot


@pytest.fixture
def lake(tmp_path):
    return two_nights(tmp_path / "out")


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
    rivals, commit = [], DeltaLog.commit

    def contested(*arguments):
        if rivals:
            rivals.pop()(lake)
        commit(*arguments)

    monkeypatch.setattr(DeltaLog, "commit", contested)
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
    log = DeltaLog(lake.root)
    assert (list(log.checkpoints), 0 in log.commits) == ([3], False)
    assert lake.ids() == [1, 2, 4, 5]
    assert len(lake.table().vacuum(0, enforce_retention_duration=False)) == 1


@pytest.mark.parametrize("kind", ["parts", "sidecar"])
def test_the_checkpoints_of_other_writers_are_read(lake, kind):
    expected = DeltaLog(lake.root).latest().files.keys()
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
    assert DeltaLog(lake.root).latest().files.keys() == expected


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
