import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import impute_dask as imp
from impute_dask.io.output import Output
from impute_dask.testing import tables
from tests.servers import DaskCluster
from tests.support import Warehouse, command, snapshot, write

NAME, INCOME = "c3@example.test", 987_654.25


def people(day, rows=300):
    rng, numbers = np.random.default_rng(day), np.arange(rows) + day * rows
    age = rng.uniform(20, 70, rows)
    income = np.where(numbers == 3, INCOME, age * 50 + rng.normal(size=rows))
    return pa.table(
        {
            "id": numbers,
            "email": pa.array([f"c{i}@example.test" for i in numbers]).dictionary_encode(),
            "age": age,
            "income": pa.array(income, mask=numbers % 3 == 1),
        }
    )


def traces(folder):
    """The files in which the person's name or income can be found, however it is encoded."""
    paths = []
    for path in (path for path in folder.rglob("*") if path.is_file()):
        content = path.read_bytes()
        if path.suffix == ".parquet":
            table = pq.ParquetFile(path).read()
            levels = [
                c.dictionary
                for column in table.columns
                for c in column.chunks
                if hasattr(c, "dictionary")
            ]
            content += str([table.to_pylist(), [column.to_pylist() for column in levels]]).encode()
        elif path.suffix == ".npz":
            content = b"".join(array.tobytes() for array in np.load(path).values())
        marks = (
            NAME.encode(),
            b"987654",
            np.float64(INCOME).tobytes(),
            np.float32(INCOME).tobytes(),
        )
        if any(mark in content for mark in marks):
            paths.append(path.relative_to(folder).as_posix())
    return paths


@pytest.fixture
def landed(tmp_path):
    house = Warehouse(tmp_path)
    for day in range(3):
        write(house.source / f"day={day}/part.parquet", people(day))
    return house


@pytest.mark.parametrize(
    "steps",
    [
        ["hot_deck"],
        ["knn"],
        ["mean"],
        ["locf"],
        [{"method": "mice", "draw": True}],
        [{"method": "drop_rows", "columns": ["age"], "on_new_data": True}, "random"],
    ],
    ids=str,
)
def test_a_person_leaves_no_trace(landed, steps):
    recipe = {"key": ["email"], "steps": steps, "checks": {"replaced": "keep"}}
    landed.night(recipe=recipe, delta=True)
    landed.reprocess(refit=True, recipe=recipe | {"columns": {"age": {"min": 0}}})
    with pytest.raises(imp.InputError, match="still in the input"):
        imp.forget(landed.output, where={"email": NAME})
    delivery = (landed.source / "day=0/part.parquet").read_bytes()
    shutil.rmtree(landed.source)
    before = snapshot(landed.output)
    assert {"data", "delta", "model", "models"} <= {
        path.split("/")[0] for path in traces(landed.output)
    }

    planned = imp.forget(landed.output, where={"email": NAME}, dry_run=True)
    assert snapshot(landed.output) == before
    done = imp.forget(landed.output, where={"email": NAME})
    assert (done.rows, done.partitions, done.refitted, len(done.models)) == (1, ["day=0"], True, 2)
    assert (planned.rows, planned.models) == (done.rows, done.models)
    assert traces(landed.output) == []
    assert landed.ids() == [i for i in range(900) if i != 3]
    assert tables.read(landed.output / "data")["income"].null_count == 0
    assert imp.verify(landed.output).problems == []
    assert imp.history(landed.output)[-1]["rows_removed"] == 1

    (landed.source / "day=0").mkdir(parents=True)
    (landed.source / "day=0/again.parquet").write_bytes(delivery)
    landed.night()
    assert len(landed.ids()) == 899


def test_files_that_owe_nothing_to_the_rows_stay_as_they_are(landed):
    landed.first_night({"method": "hot_deck", "by": ["day"]}, replaced="keep")
    shutil.rmtree(landed.source)
    before = snapshot(landed.output / "data")
    assert imp.forget(landed.output, where="id=3").refilled == []
    after = snapshot(landed.output / "data")
    assert [path for path in before if before[path] != after[path]] == ["day=0/part.parquet"]
    assert not imp.forget(landed.output, where="id=3").changed


def test_fills_from_neighbours_that_the_audit_does_not_name_are_made_again(landed):
    rng = np.random.default_rng(0)
    for day in range(3):
        rows = people(day)
        waves = pa.array(np.sin(rows["age"].to_numpy()), mask=rng.random(300) < 0.2)
        write(landed.source / f"day={day}/part.parquet", rows.set_column(3, "income", waves))
    (step,) = landed.first_night("auto", replaced="keep").manifest["steps"]
    shutil.rmtree(landed.source)
    assert step["holds_real_rows"]
    assert len(imp.forget(landed.output, where="id=3").refilled) == 2


def test_a_fill_that_equals_a_forgotten_value_is_made_again(landed):
    write(
        landed.source / "day=3/part.parquet",
        people(3).set_column(3, "income", [[-7.5] + [1.0] * 299]),
    )
    landed.first_night("min", replaced="keep")
    shutil.rmtree(landed.source)
    assert len(imp.forget(landed.output, where={"id": [900, 901]}).refilled) == 3
    assert min(tables.read(landed.output / "data")["income"].to_pylist()) == 1


@pytest.mark.parametrize("method", ["hot_deck", "mean"])
def test_rows_that_a_night_has_removed_are_forgotten_by_models_and_history(tmp_path, method):
    house = Warehouse(tmp_path)
    for day in range(2):
        rows = people(day)
        write_deltalake(
            house.source,
            rows.set_column(1, "email", rows["email"].cast(pa.string())),
            mode="append",
        )
    house.first_night(method)
    DeltaTable(house.source).delete("id = 3")
    assert house.night().this_run["fitted"] == (method == "hot_deck")
    assert any(path.startswith("model") for path in traces(house.output)) == (method == "mean")
    done = imp.forget(house.output, where={"email": NAME})
    assert (done.rows, done.changed, traces(house.output)) == (0, True, [])
    assert not house.night().changed


def test_a_bad_night_is_undone_without_a_new_model(house):
    model = house.first_night(key=["id"], replaced="keep").manifest["model"]
    before = snapshot(house.output / "data")
    house.land(4, name="late", first=500)
    house.land(5)
    run = house.night().manifest["run"]
    house.reprocess("5")
    assert command("forget", house.output, "--run", run).returncode == 2
    shutil.rmtree(house.source)
    done = command("forget", house.output, "--run", run)
    assert "Erased 400 rows of 'day=4', 'day=5'" in done.stdout
    assert snapshot(house.output / "data") == before
    house.land(5, 150)
    assert house.night().manifest["model"] == model


def test_each_imputation_forgets(house):
    recipe = {"steps": ["random"], "checks": {"replaced": "drop"}}
    house.night(recipe=recipe, imputations=2)
    house.remove(1)
    done = command("forget", house.output, "--partition", "day=1/", "--json")
    assert json.loads(done.stdout)["rows"] == 200
    assert [len(house.ids(path)) for path in house.output.glob("imputation-*/data")] == [400, 400]
    assert not any(result.changed for result in house.night(recipe=recipe, imputations=2))


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ({}, "one of --where"),
        ({"where": "id=1", "run": "r"}, "one of --where"),
        ({"where": "ID=1"}, "Did you mean 'id'"),
        ({"where": "id=one"}, "not a value of type int64"),
        ({"where": "id"}, "COLUMN=VALUE"),
        ({"where": {"id": []}}, "give a value"),
        ({"partition": "day=3"}, "no partition"),
        ({"run": "yesterday"}, "no run"),
        ({"partition": ["day=1", "day=2", "day=4"]}, "No row would be left"),
    ],
)
def test_an_invalid_selector_changes_nothing(house, selector, message):
    house.first_night(replaced="keep")
    house.remove(1, 2, 4)
    before = snapshot(house.output)
    with pytest.raises(imp.InputError, match=message):
        imp.forget(house.output, **selector)
    assert snapshot(house.output) == before


@pytest.mark.parametrize("before", ["a refit", "itself"])
def test_it_finishes_after_an_interruption(landed, monkeypatch, before):
    landed.first_night("hot_deck", replaced="keep")
    shutil.rmtree(landed.source)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        if before == "a refit":
            patch.setattr(Output, "commit", lambda *_: 1 / 0)
            landed.reprocess(refit=True)
        patch.setattr(Output, "_roll_forward", lambda *_: 1 / 0)
        imp.forget(landed.output, where={"email": NAME})
    imp.forget(landed.output, where={"email": NAME})
    assert (traces(landed.output), len(landed.ids())) == ([], 899)
    assert imp.verify(landed.output).problems == []


def test_nights_and_forget_run_on_s3_and_a_cluster(landed, s3, tmp_path):
    recipe = {"key": ["email"], "steps": ["knn"], "checks": {"replaced": "keep"}}
    with DaskCluster(tmp_path) as cluster:
        cluster.add_workers(2)
        landed.output, where = f"{s3.url}/out", {"scheduler": cluster.address}
        landed.night(recipe=recipe, **where)
        shutil.rmtree(landed.source)
        write(landed.source / "day=3/part.parquet", people(3).append_column("new", [[1] * 300]))
        write(landed.source / "day=4/part.parquet", people(2)[:10])
        outage = people(5).set_column(3, "income", pa.nulls(300, pa.float64()))
        write(landed.source / "day=5/part.parquet", outage)
        assert list(landed.failed_night(**where).result.held) == ["day=4", "day=5"]
        shutil.rmtree(landed.source)
        landed.night(accept="day=5", **where)
        assert imp.forget(landed.output, where={"email": NAME}, **where).rows == 1
        assert landed.night().counts["rows_out"] == 1499
        assert imp.verify(landed.output, **where).problems == []


def test_its_new_model_learns_from_the_partitions_that_the_last_one_did(house):
    house.land(5, x=[None, 10.0, 20.0, 30.0] * 50)
    house.first_night(replaced="keep")
    house.reprocess(refit=True, fit_from="5")
    house.remove(1)
    assert imp.forget(house.output, partition="day=1").refitted
    house.land(6)
    house.night()
    fills = imp.audit(house.output, file="day=6/part.parquet", column="x")["value_float"]
    assert set(fills.to_pylist()) == {20}


def test_rows_do_not_come_back_from_an_input_that_could_not_be_searched(house):
    house.first_night(replaced="drop")
    path = house.source / "day=1/part.parquet"
    path.write_bytes((content := path.read_bytes())[:-9])
    with pytest.raises(imp.InputError, match="the rows may be there"):
        imp.forget(house.output, where="id=10005")
    house.remove(1)
    imp.forget(house.output, where="id=10005")
    path.parent.mkdir()
    path.write_bytes(content)
    assert "is back as it was" in str(house.failed_night())
    assert 10_005 not in house.ids()


def test_a_run_whose_files_were_only_renamed_is_still_in_the_input(house):
    house.first_night(replaced="drop")
    path = house.land(5)
    run = house.night().manifest["run"]
    path.rename(path.with_name("other.parquet"))
    with pytest.raises(imp.InputError, match="still in the input"):
        imp.forget(house.output, run=run)


def test_a_delivery_to_the_wrong_day_can_be_made_again(house):
    house.first_night(replaced="keep")
    content = house.land(5).read_bytes()
    run = house.night().manifest["run"]
    house.remove(5)
    imp.forget(house.output, run=run)
    for day in (5, 6):
        house.land(day).write_bytes(content)
    assert house.written(house.night()) == [6]


def test_a_file_that_was_tampered_with_is_not_rewritten(house):
    house.first_night(replaced="keep")
    house.land(5)
    house.night()
    house.remove(5)
    (path,) = (p for p in house.output.glob("audit/*") if "day=5" in str(pq.read_table(p)["file"]))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(imp.InputError, match="has changed since it was written"):
        imp.forget(house.output, where="id=50001")
