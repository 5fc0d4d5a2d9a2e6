import json

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.testing import tables
from tests.support import command, snapshot, write
from tests.synthetic import as_table, as_values, factor_data


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in/a.parquet", as_table(factor_data(200, columns=4)[1])).parent


def folders(output):
    return sorted(path.name for path in output.iterdir() if not path.name.startswith("."))


def test_each_imputation_is_a_whole_output_of_other_draws(source, tmp_path):
    output = tmp_path / "out"
    done = command("run", source, output, "--imputations", 3, "--json")
    steps = [one["recipe"]["steps"] for one in json.loads(done.stdout)["imputations"]]
    assert steps == [[{"method": "mice", "draw": True}]] * 3
    assert folders(output) == ["imputation-1", "imputation-2", "imputation-3", "manifest.json"]
    drawn = [tables.read(output / f"imputation-{i}/data") for i in (1, 2, 3)]
    gaps = np.isnan(as_values(tables.read(source)))
    assert np.mean((as_values(drawn[0]) != as_values(drawn[1]))[gaps]) > 0.8
    for i in (1, 2, 3):
        tables.assert_audit_is_the_difference(source, output / f"imputation-{i}")
    assert imp.verify(output).compared == 3

    before = snapshot(output)
    assert not any(result.changed for result in imp.run(source, output, imputations=3))
    assert snapshot(output) == before
    again = imp.run(source, tmp_path / "again", model=output, imputations=3)
    assert [tables.read(result.data) for result in again] == drawn


def test_fewer_imputations_or_another_recipe_leave_nothing_stale(source, tmp_path):
    output = tmp_path / "out"
    imp.run(source, output, method="random", imputations=3)
    imp.run(source, output, method="random", imputations=2)
    assert folders(output) == ["imputation-1", "imputation-2", "manifest.json"]
    with pytest.raises(imp.InputError, match="holds imputations"):
        imp.run(source, output, method="mean")
    imp.run(source, output, method="mean", overwrite=True)
    assert folders(output) == ["audit", "data", "manifest.json", "model", "report.html", "runs"]
    imp.run(source, output, method="random", imputations=1, overwrite=True)
    assert folders(output) == ["imputation-1", "manifest.json"]


def test_frames_and_single_draws(source):
    table = tables.read(source)
    first, second = imp.impute(table, imputations=2)
    assert first != second
    assert imp.impute(table, imputations=2) == [first, second]
    # Mean matching hands out observed values only.
    assert set(imp.impute(table, draw=True)["x0"].to_pylist()) <= set(table["x0"].to_pylist())
    with pytest.raises(imp.InputError, match="Nothing in 'median', 'knn' is random"):
        imp.impute(table, recipe={"steps": ["median", "knn"]}, imputations=2)


@pytest.mark.parametrize("method", ["hot_deck", "random"])
def test_draws_of_donors_know_no_more_than_the_observed_values(method):
    values = np.random.default_rng(0).normal(size=80)
    table = pa.table({"v": [*values, *[None] * 320]})
    drawn = [one["v"].to_numpy() for one in imp.impute(table, method, imputations=60, seed=1)]
    pooled = imp.pool([v.mean() for v in drawn], [v.var() / len(v) for v in drawn])
    assert pooled.std_error == pytest.approx(values.std() / 80**0.5, rel=0.2)


def test_a_fixed_guess_among_draws_is_refused_and_a_fact_is_not():
    table = pa.table({"a": [1.0, None, 3.0], "b": [None, 2.0, 5.0]})
    guess, fact = {"method": "median"}, {"method": "constant", "value": 0}
    with pytest.raises(imp.InputError, match="'median' would make the same guess"):
        imp.impute(table, recipe={"steps": [guess | {"columns": "a"}, "random"]}, imputations=2)
    drawn = imp.impute(table, recipe={"steps": [fact | {"columns": "a"}, "random"]}, imputations=2)
    assert [one["a"][1].as_py() for one in drawn] == [0, 0]
