import datetime

import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.incremental.request import in_range
from impute_dask.pipeline.attachments import RECENT_MODELS
from impute_dask.testing import tables
from tests.support import write

DAYS = [f"day={datetime.date(2026, 3, day)}/a.parquet" for day in (1, 2, 3, 10)]


@pytest.mark.parametrize(
    ("paths", "start", "end", "chosen"),
    [
        (DAYS, "20260303", None, [2, 3]),
        (DAYS, "day=2026-03-02 ", " Day=2026-03-03/", [1, 2]),
        ([*DAYS, "day=__HIVE_DEFAULT_PARTITION__/a.parquet"], "2026-03-10", None, [3]),
        (["y=2026/m=2/a", "y=2026/m=10/a", "y=2027/m=1/a"], "2026/03", "2026", [1]),
        (["t=-5/a", "t=-1/a", "t=3/a"], "-2", None, [1, 2]),
        (["2026-03-01.parquet", "2026-03-02.snappy.parquet"], "2026-03-02", "2026-03-02", [1]),
        (["at=2026-03-01 09%3A00/a", "at=2026-03-01 10%3A00/a"], "2026-03-01 10:00", None, [1]),
        (["region=east/a", "region=west/a"], "f", None, [1]),
    ],
)
def test_bounds_are_values_of_the_partitions_type(paths, start, end, chosen):
    assert in_range(paths, start, end) == {paths[i] for i in chosen}


@pytest.mark.parametrize(
    ("paths", "bound"),
    [
        *((DAYS, bound) for bound in ("2026-3-3", "2026-03", "03/03/2026", "date=2026-03-03", "")),
        (["day=20260301/a", "day=20260302/a"], "2026-03-02"),
        (["day=20260301/a", "day=20260302/a"], "202603"),
        (["y=2026/m=1/a", "y=2026/m=2/a"], "202601"),
        (["month=2026-03/a", "month=2026-04/a"], "202604"),
    ],
)
def test_any_other_bound_is_refused(paths, bound):
    with pytest.raises(imp.InputError, match="not formatted like the partitions"):
        in_range(paths, bound, None)


def test_a_refit_can_learn_from_recent_partitions_only_and_be_undone(house):
    old = house.first_night(drift="ignore").manifest["model"]
    before = tables.files(house.output / "data")
    house.land(5, x=[None, 10.0, 20.0, 30.0] * 50)
    house.night()
    house.reprocess(refit=True, fit_from="5")
    assert set(imp.audit(house.output, column="x")["value_float"].to_pylist()) == {20}

    assert house.reprocess(model=old[:8]).manifest["model"] == old
    assert tables.files(house.output / "data").items() >= before.items()
    assert house.night().manifest["recipe"]["checks"] == {"drift": "ignore"}
    with pytest.raises(imp.InputError, match="Add --refit"):
        house.reprocess(fit_from="5")


def test_only_recent_models_are_kept(house):
    models = [house.first_night().manifest["model"]]
    for day in range(5, 7 + RECENT_MODELS):
        house.land(day)
        models.append(house.reprocess(refit=True).manifest["model"])
    kept = {path.name for path in (house.output / "models").iterdir()}
    assert kept == set(models[-RECENT_MODELS - 1 : -1])


def test_dropped_rows_stay_dropped_when_their_files_are_written_again(house):
    recipe = {"steps": ["drop_rows"], "checks": {"replaced": "drop"}}
    imp.run(house.source, house.output, recipe=recipe)
    ids = house.ids()
    house.reprocess("2", "2")
    house.reprocess()
    (house.source / "day=1/part.parquet").rename(house.source / "day=1/renamed.parquet")
    house.land(5, extra=[1] * 200)
    house.night()
    assert house.ids() == [*ids, *range(50_000, 50_200)]


def test_balanced_rows_stay_balanced_or_the_run_is_refused(house):
    for day in (1, 2, 4):
        house.land(day, c=["a"] * 150 + ["b"] * 50)
    imp.run(house.source, house.output, recipe={"target": "c", "steps": ["mean", "undersample"]})
    ids = house.ids()
    house.reprocess("2", "2")
    assert house.ids() == ids
    house.land(2, c=["a"] * 100 + ["b"] * 100)
    with pytest.raises(imp.InputError, match="--refit"):
        house.reprocess()


def test_a_range_leaves_other_changes_alone_and_refuses_rows_that_crossed_it(house):
    house.first_night(replaced="drop", deleted="drop")
    house.land(1, 150)
    house.land(4, 150)
    house.reprocess(4, 4)
    assert len(house.ids()) == 550
    moved = pq.ParquetFile(house.source / "day=1/part.parquet").read()
    write(house.source / "day=1/part.parquet", moved[10:])
    write(house.source / "day=4/moved.parquet", moved[:10])
    with pytest.raises(imp.InputError, match="outside the range"):
        house.reprocess("4", "4")
    house.reprocess()
    house.assert_has_the_rows_of_the_input()


def test_a_model_that_breaks_a_limit_on_published_rows_replaces_nothing(house):
    house.first_night(max_unfilled=0)
    before = tables.files(house.output / "data")
    recipe = {"steps": [{"method": "median", "columns": ["x"]}], "checks": {"max_unfilled": 0}}
    with pytest.raises(imp.CheckError, match="Nothing was published"):
        house.reprocess(refit=True, recipe=recipe)
    assert tables.files(house.output / "data") == before
