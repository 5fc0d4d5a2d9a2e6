"""Every front takes the same options, with the same defaults and checks."""

import inspect
import json

import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.options import OPTIONS
from impute_dask.pipeline.job import MethodSpec
from tests.support import command, write

COLUMNS = {"x": [1.0, None, 3.0, 4.0, 6.0], "y": [2.0, 4.0, 6.0, 9.0, 11.0]}


@pytest.mark.parametrize("function", [imp.run, imp.fit, imp.reprocess, imp.impute])
def test_python_signatures_have_the_shared_defaults(function):
    for name, parameter in inspect.signature(function).parameters.items():
        if name in OPTIONS and parameter.default not in (parameter.empty, ()):
            assert parameter.default == OPTIONS[name].default, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "--workers 0: give a number from 1 to 1,024"),
        ({"imputations": 1_001}, "from 1 to 1,000"),
        ({"stall_timeout": 0}, "at least 1"),
        ({"method": "mean", "model": "saved"}, "only one of"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(imp.InputError, match=message):
        imp.run(tmp_path / "in", tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("spec", "method"),
    [
        (MethodSpec(options={"draw": False, "columns": ["x"]}), "auto"),
        (MethodSpec(options=["draw=true", "draw=no"]), "auto"),
        (MethodSpec(options={"draw": True}), "mice"),
        (MethodSpec(options=["draw=true"]), "mice"),
        (MethodSpec(imputations=2), "mice"),
    ],
)
def test_only_asking_for_draws_changes_the_default_method(spec, method):
    recipe, errors = spec.parse_recipe()
    errors.raise_any()
    assert recipe.steps[0].name == method


def test_a_draw_that_is_no_boolean_is_refused():
    with pytest.raises(imp.RecipeError, match=r"draw: .* boolean"):
        MethodSpec(options=["draw=maybe"]).parse_recipe()[1].raise_any()


def test_a_false_draw_leaves_files_the_default_method(tmp_path):
    source = write(tmp_path / "a.parquet", COLUMNS)
    done = command("run", source, tmp_path / "cli", "--set", "draw=false", "--dry-run", "--json")
    assert "auto" in json.loads(done.stdout)["columns"]["x"]["steps"][0]
    for function in (imp.run, imp.fit):
        result = function(source, tmp_path / function.__name__, draw=False)
        assert result.manifest["steps"][0]["method"] == "auto"


def test_a_false_draw_leaves_frames_the_default_method():
    table = pa.table(COLUMNS)
    assert imp.impute(table, draw=False) == imp.impute(table) != imp.impute(table, "mice")
    assert imp.Imputer(draw=False).fit(table).model_.recipe.steps[0].name == "auto"
