import numpy as np
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.io.splits import DatasetLayout
from impute_dask.pipeline.check import key_index
from impute_dask.pipeline.check import rows as row_hashing
from tests.support import write


@pytest.mark.parametrize("start", ["night", "full run"])
def test_a_key_is_unique_across_nights_and_files_that_have_left(house, start):
    recipe = {"key": ["id"], "steps": ["mean"], "checks": {"replaced": "keep"}}
    imp.run(house.source, house.output, recipe=recipe, incremental=start == "night")
    house.remove(1)
    house.land(5, first=10_199)
    house.land(6)
    house.land(7, first=60_100)
    failure = house.failed_night()
    assert "row 0 of day=5/part.parquet repeats row 199 of day=1/part.parquet" in str(failure)
    assert "10199" not in str(failure), "the message is stored"
    assert house.days() == [1, 2, 4, 6]
    with pytest.raises(imp.InputError, match="cannot be accepted"):
        house.night(accept="day=5")

    imp.forget(house.output, partition="day=1")
    assert list(house.night().held) == ["day=7"]
    assert house.days() == [2, 4, 5, 6]


def test_a_repeat_within_a_file_holds_only_its_partition_also_on_the_first_night(house):
    house.land(5, id=np.arange(200) // 2)
    with pytest.raises(imp.CheckError, match="day=5: The key 'id' is not unique"):
        house.first_night(key=["id"])
    assert house.days() == [1, 2, 4]


def test_a_copy_that_comes_before_its_original_leaves_is_released_then(house):
    house.first_night(key=["id"], replaced="drop")
    old = house.source / "day=1/part.parquet"
    write(old.with_name("compacted.parquet"), pq.ParquetFile(old).read()[::-1])
    house.failed_night()
    old.unlink()
    assert house.night().held == {}
    house.assert_has_the_rows_of_the_input()


def test_a_key_may_include_a_folder_key(house):
    house.first_night(key=["day", "id"])
    house.land(5, first=10_000)
    house.night()
    house.land(5, name="late", first=10_199)
    assert list(house.failed_night().result.held) == ["day=5"]


def test_equal_hashes_of_other_keys_are_no_repeat(house, monkeypatch):
    real = key_index.hashes
    for module in (key_index, row_hashing):
        monkeypatch.setattr(module, "hashes", lambda *arguments: real(*arguments) % np.uint64(997))
    house.first_night(key=["id"])
    house.land(5)
    assert house.night().held == {}


def test_a_night_opens_no_old_file_and_the_index_stays_small(house, monkeypatch, tiny_splits):
    house.first_night(key=["id"], replaced="drop")
    opened, open_split = set(), DatasetLayout.open
    monkeypatch.setattr(
        DatasetLayout, "open", lambda s, split: opened.add(split.file.path) or open_split(s, split)
    )
    for day in range(5, 25):
        opened.clear()
        house.land(day)
        house.night()
        assert opened == {f"day={day}/part.parquet"}
    assert len(list((house.output / "keys").iterdir())) <= 4
    house.land(30, first=50_150)
    assert "day=5/part.parquet" in str(house.failed_night())


def test_a_lost_index_is_built_again(house):
    house.first_night(key=["id"])
    next((house.output / "keys").iterdir()).unlink()
    house.land(5, first=10_000)
    house.failed_night()
    assert imp.verify(house.output).problems == []


def test_the_keys_of_a_lost_file_stay_taken(house):
    house.first_night(key=["id"], replaced="keep")
    house.remove(1)
    (house.output / "data/day=1/part.parquet").unlink()
    house.land(5, first=10_100)
    assert list(house.failed_night().result.held) == ["day=5", "day=1"]


def test_a_key_that_published_rows_repeat_cannot_be_declared(house):
    house.land(5, first=10_100)
    house.first_night()
    failure = house.failed_night(recipe={"key": ["id"], "steps": ["mean"]}, overwrite=True)
    assert ("Add a column to `key`" in str(failure), failure.result) == (True, None)
