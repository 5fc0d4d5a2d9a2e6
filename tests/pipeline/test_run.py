"""A run is a function of its input, and touches nothing that is not its own."""

import json
import os
import shutil

import pytest

import impute_dask as imp
from impute_dask.pipeline.fill import tasks
from impute_dask.testing import tables
from tests.support import snapshot, write


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "in/k=1/a.parquet", {"x": [1.0, None]})
    write(tmp_path / "in/k=2/a.parquet", {"x": [5.0, None]})
    return tmp_path / "in"


@pytest.fixture
def output(source):
    imp.run(source, source.with_name("out"), method="mean")
    return source.with_name("out")


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_nothing_changed_does_nothing(source, output):
    before = stamps(output)
    assert not imp.run(source, output, method="mean").changed
    assert stamps(output) == before


def test_a_changed_input_is_fitted_anew_and_deleted_files_go(source, output):
    shutil.rmtree(source / "k=1")
    write(source / "k=3/a.parquet", {"x": [7.0]})
    result = imp.run(source, output, method="mean")
    assert tables.read(result.data)["x"].to_pylist() == [5, 6, 7]
    assert sorted(path.name for path in (output / "data").iterdir()) == ["k=2", "k=3"]
    assert len(imp.audit(output)) == len(tables.read(output / "audit")) == 1


def test_a_damaged_output_is_written_again(source, output):
    before = snapshot(output / "data")
    (output / "data/k=1/a.parquet").unlink()
    assert imp.run(source, output, method="mean").changed
    assert snapshot(output / "data") == before


def test_an_emptied_input_is_an_error_and_the_output_stays(source, output):
    before = snapshot(output)
    for folder in source.iterdir():
        shutil.rmtree(folder)
    with pytest.raises(imp.InputError, match="holds no Parquet files"):
        imp.run(source, output, method="mean")
    assert snapshot(output) == before


@pytest.mark.parametrize(
    "other", [{"method": "min"}, {"method": "mean", "seed": 1}, {"method": "mean", "by": "k"}]
)
def test_another_recipe_needs_overwrite(source, output, other):
    with pytest.raises(imp.InputError, match="--overwrite"):
        imp.run(source, output, **other)
    assert imp.run(source, output, **other, overwrite=True).changed
    assert imp.verify(output).ok


@pytest.mark.parametrize("name", ["notes.txt", "data/k=1/mine.parquet", "manifest.json"])
@pytest.mark.parametrize("is_output", [False, True])
def test_a_folder_with_files_of_others_is_refused(source, tmp_path, name, is_output):
    if is_output and name != "manifest.json":
        imp.run(source, tmp_path / "out", method="mean")
    (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "out" / name).write_text("{}")
    before = snapshot(tmp_path / "out")
    with pytest.raises(imp.InputError, match=f"did not write: '{name}'"):
        imp.run(source, tmp_path / "out", method="mean", overwrite=True)
    assert snapshot(tmp_path / "out") == before


def test_an_output_that_overlaps_the_input_is_refused(source, output, tmp_path):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/a.parquet").symlink_to(output / "data/k=1/a.parquet")
    for pair in (
        (source, source),
        (f"{source}/**/*.parquet", source / "out"),
        (source, source / "out"),
        (source, tmp_path / "link/out"),
        (source, tmp_path),
        (output / "data", output),
        (tmp_path / "linked", output),
    ):
        with pytest.raises(imp.InputError, match="overlaps"):
            imp.run(*pair, method="mean", overwrite=True)


def test_an_output_beside_the_input_of_a_file_or_a_glob_is_fine(tmp_path):
    write(tmp_path / "a.parquet", {"x": [1, None]})
    for i, source in enumerate(("a.parquet", "*.parquet")):
        for changed in (True, False):
            assert (
                imp.run(f"{tmp_path}/{source}", tmp_path / f"out{i}", method="mean").changed
                == changed
            )


@pytest.mark.parametrize("change", ["rewritten", "touched", "deleted"])
def test_an_input_that_changes_during_the_run_is_noticed(source, output, monkeypatch, change):
    before, fill, path = snapshot(output), tasks.FillTask._fill, source / "k=2/a.parquet"

    def meddle(filler, opened):
        if change == "rewritten":
            write(path, {"x": [6.0, None, 8.0]})
        elif change == "touched":
            os.utime(path, ns=(1, 1))
        else:
            path.unlink(missing_ok=True)
        return fill(filler, opened)

    monkeypatch.setattr(tasks.FillTask, "_fill", meddle)
    with pytest.raises(imp.ImputeError, match="input changed during the run: 'k=2/a"):
        imp.run(source, output, method="min", overwrite=True)
    assert snapshot(output) == before


def test_fit_saves_a_model_of_json_and_arrays_that_is_applied_without_refitting(
    source, run, tmp_path
):
    fitted = imp.fit(source, tmp_path / "model", method="mean")
    assert set(snapshot(tmp_path / "model")) == {"model.json", "arrays.npz", "manifest.json"}
    write(tmp_path / "new/k=3/a.parquet", {"x": [100.0, None]})
    assert run(tmp_path / "new", model=fitted)["x"] == [100, 3]


@pytest.mark.parametrize("file", ["model/model.json", "manifest.json"])
def test_a_newer_format_is_refused(source, output, file):
    document = json.loads((output / file).read_text())
    (output / file).write_text(json.dumps(document | {"format_version": 99}))
    with pytest.raises(imp.InputError, match=r"format version 99.*Upgrade"):
        imp.run(source, output, model=output / "model")


@pytest.mark.parametrize("file", ["model.json", "arrays.npz"])
def test_a_damaged_model_is_refused(source, output, run, file):
    (output / "model" / file).write_bytes((output / "model" / file).read_bytes()[:-30])
    with pytest.raises(imp.InputError, match="damaged"):
        run(source, model=output)


def test_a_dry_run_tells_the_plan_and_writes_nothing(source, tmp_path):
    recipe = {"steps": [{"method": "median", "by": "k"}, "mice"]}
    plan = imp.run(source, tmp_path / "out", recipe=recipe, dry_run=True, memory_limit="2GB")
    assert (plan.rows, plan.splits, plan.memory_limit) == (4, 2, 2 * 10**9)
    assert plan.columns["x"] == {
        "kind": "number",
        "missing": 2,
        "steps": ["median", "mice"],
        "left_alone": None,
    }
    assert plan.columns["k"]["left_alone"] == "a partition key"
    with pytest.raises(imp.InputError, match=r"needs about \d+ MB .* budget is 50 MB"):
        imp.run(source, tmp_path / "out", recipe=recipe, memory_limit="50MB")
    assert not (tmp_path / "out").exists()
