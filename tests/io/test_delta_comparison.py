import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from impute_dask.io.delta import comparison, table_schema
from impute_dask.io.delta.comparison import digest
from impute_dask.io.location import Local
from tests.io.delta_support import Lake
from tests.support import write


@pytest.fixture
def lake(tmp_path):
    lake = Lake(tmp_path, k=pa.int64())
    lake.put("k=1/a", [1, 2]).put("k=1/b", [3]).put("k=2/a", [4]).mirror()
    return lake


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (
            lambda lake: lake.append({"id": [3], "x": [1.5], "k": [1]}),
            "1 row more than data/ in k=1",
        ),
        (lambda lake: lake.table().delete("id < 3"), "2 rows fewer than data/ in k=1"),
        (lambda lake: lake.table().update({"x": "0"}, predicate="id = 4"), "other values"),
        (
            lambda lake: lake.table().update({"k": "3"}, predicate="id = 4"),
            "more than data/ in k=3",
        ),
        (lambda lake: lake.put("k=2/b", [5]), "1 row fewer than data/ in k=2"),
        (lambda lake: lake.put("k=2/a", pa.table({"id": [4], "x": [2]})), "schemas, in 'x'"),
        (
            lambda lake: lake.commit(
                {"add": lake.actions("add", 0)[2] | {"partitionValues": {"k": "7"}}}
            ),
            "1 row more than data/ in k=7",
        ),
    ],
)
@pytest.mark.parametrize("is_compacted", [False, True])
def test_differences_are_named(lake, harm, message, is_compacted):
    harm(lake)
    if is_compacted:
        lake.table().optimize.compact()
    assert message in " ".join(lake.problems())


def test_only_compacted_files_are_decoded(lake, monkeypatch):
    read = []
    monkeypatch.setattr(comparison, "digest", lambda *a: read.append(a[0].url) or digest(*a))
    assert (lake.problems(), read) == ([], [])
    lake.table().optimize.compact()
    assert (lake.problems(), [("k=1" in url) for url in read]) == ([], [True] * 3)


def test_a_compacted_file_is_read_whatever_the_log_says(lake):
    lake.table().optimize.compact()
    (add,) = lake.actions("add")
    assert json.loads(add["stats"])["numRecords"] == 3
    pq.write_table(pa.table({"id": [1, 2, 3], "x": [1.0, 0.5, 1.5]}), (lake.root / add["path"]).url)
    assert lake.problems() == ["delta/ has other values than data/ in k=1."]


MAP = pa.map_(pa.string(), pa.int64())
DIFFERENT_VALUES = {
    "float": pa.array([0.0, 1e-300, float("nan"), float("inf"), None]),
    "flag": pa.array([True, False, None]),
    "text": pa.array(["", "ab", "ba", None]).dictionary_encode(),
    "large": pa.array(["", "a", None], pa.large_string()),
    "bytes": pa.array([b"", b"\0", b"\0\0", None]),
    "decimal": pa.array([Decimal("0.01"), Decimal(10**30), None], pa.decimal128(38, 2)),
    "date": pa.array([datetime.date(1, 1, 1), datetime.date(2026, 1, 1), None]),
    "instant": pa.array([0, 1, None], pa.timestamp("ms", "Europe/Paris")),
    "list": pa.array([[], [None], [0], [0, 0], [1, 2], [2, 1], None], pa.large_list(pa.int8())),
    "lists": pa.array([[[1], [2]], [[1, 2]], [[1, 2], []], [None]]),
    "struct": pa.array([{"a": 1, "b": 2}, {"a": 2, "b": 1}, {"a": None, "b": None}, None]),
    "map": pa.array([[], [("a", 1)], [("a", None)], [("b", 1)], None], MAP),
}


@pytest.mark.parametrize("name", DIFFERENT_VALUES)
def test_values_of_each_type_are_told_apart_and_recognised_after_compaction(tmp_path, name):
    values, lake = DIFFERENT_VALUES[name], Lake(tmp_path / "out")
    schema = table_schema(pa.schema({"v": values.type}), {})
    files = [write(tmp_path / str(i), {"v": values[i : i + 1]}) for i in range(len(values))]
    assert len({digest(Local(str(file)), schema) for file in files}) == len(values)

    lake.put("a", pa.table({"v": values}))
    lake.put("b", pa.table({"v": values[1:]}), row_group_size=2).mirror()
    assert lake.table().optimize.compact()["numFilesAdded"] == 1
    assert lake.problems() == []
