import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask import recipe
from impute_dask.recipe.reading import from_yaml

COLUMNS = {"income": [1, None, 3], "code": ["x", None, "x"], "tags": [[1], None, []]}


@pytest.fixture
def with_yaml(run, tmp_path):
    def attempt(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return run(COLUMNS, recipe=tmp_path / "recipe.yaml")

    return attempt


@pytest.mark.parametrize(
    "typed", ["no", "00123", "1.50", "2026-01-02", "1e3", "0x1F", "TRUE", "1_000"]
)
def test_text_stays_as_typed(with_yaml, typed):
    assert (
        with_yaml(f"steps: [{{method: constant, columns: [code], value: {typed}}}]")["code"][1]
        == typed
    )


def test_all_mistakes_come_at_once_with_line_and_suggestion(with_yaml):
    with pytest.raises(imp.RecipeError) as failure:
        with_yaml(
            "kye: [income]\n"
            "missing_values: {income: ['?']}\n"
            "columns:\n"
            "  incme: {min: 0}\n"
            "  income: {min: 5, max: 1, knd: number}\n"
            "steps:\n"
            "  - {method: meen}\n"
            "  - method: knn\n"
            "    k: many\n"
            "    wieghts: distance\n"
            "    predictors: [Code, tags]\n"
            "  - {method: constant}\n"
            "  - {method: mean, where: {income: {gte: 1, under: 3}}}\n"
            "checks: {max_filled: 30}\n"
        )
    lines = str(failure.value).splitlines()
    expected = [
        ("line 1, kye", "Did you mean 'key'?"),
        ("line 2, missing_values.income", "'?' is not a value of type int64"),
        ("line 4, columns.incme", "Did you mean 'income'?"),
        ("line 5, columns.income.knd", "Did you mean 'kind'?"),
        ("line 5, columns.income.min", "above max"),
        ("line 7, step 1", "Did you mean 'mean'?"),
        ("line 9, step 2, k", "found 'many'"),
        ("line 10, step 2, wieghts", "Did you mean 'weights'?"),
        ("line 11, step 2, predictors", "Did you mean 'code'?"),
        ("line 11, step 2, predictors", "'tags' is nested"),
        ("line 12, step 3", "`value` is required"),
        ("line 13, step 4, where.income.under", "no such setting"),
        ("line 14, checks.max_filled", "less than or equal to 1"),
    ]
    assert lines[0] == f"{len(expected)} mistakes in recipe.yaml:"
    for line, (place, words) in zip(lines[1:], expected, strict=True):
        assert line.startswith(f"  {place}:")
        assert words in line


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("steps:\r\n\r\n- method: Mean  \r\n  indicator: No\r\ncolumns:\r\n", "utf-8-sig"),
        ("---\n# why\nsteps: MEAN\n", "utf-16"),
        (
            "steps:\n  - &first {method: mean, columns: income}\n  - {<<: *first, columns: [code]}",
            "utf-8",
        ),
        ('{"steps": [{"method": "mean", "by": null, "columns": null}]}', "utf-8"),
        ("steps:\n  - method: mean\n    by:\n    where:\ncolumns:\n  income:\n", "utf-8"),
    ],
)
def test_a_recipe_as_people_save_it(with_yaml, text, encoding):
    ran = with_yaml(text, encoding)
    assert (ran["income"], ran["code"]) == ([1, 2, 3], ["x"] * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- mean", "name: value"),
        ("steps: []", "at least 1"),
        ("steps:\n\t- mean", "line 2: this is not valid YAML"),
        ("steps: [mean]\nsteps: [mode]", "line 2: 'steps' is set twice"),
        ("steps: [{method: constant, value: null}]", "`value` is required"),
        ("steps: [{method: mean, columns: }]\ntarget: [a]", "line 2, target"),
        ("steps: &a [*a]", "nests deeper"),
        ("steps: " + "[" * 3000 + "]" * 3000, "nests deeper"),
        ("#" * 3_000_000, "larger than 2 MiB"),
        ("steps: [{method: mean, where: {income: '> 1'}}]", "{ge: 18}"),
        ("steps: [{method: mean, where: {income: {gt: }}}]", "needs a value"),
        ("target: code\nsteps: [{method: mode, columns: [code]}]", "is the target"),
    ],
    ids=range(13),
)
def test_a_bad_recipe_names_its_cause(with_yaml, text, message):
    with pytest.raises(imp.RecipeError) as failure:
        with_yaml(text)
    assert message in str(failure.value)


def test_settings_of_the_command_line_are_the_same_recipe():
    typed = ["value=a,b", "columns=x, y", "by=[g]", "where={n: {gt: 1}}", "indicator=true"]
    step = {
        "value": "a,b",
        "columns": ["x", "y"],
        "by": "g",
        "where": {"n": {">": 1}},
        "indicator": True,
    }
    wanted = imp.Recipe(steps=[{"method": "constant", **step}])
    assert recipe.from_settings("constant", typed)[0].document() == wanted.document()
    assert imp.Recipe(**wanted.document()) == wanted


def test_an_indicator_cannot_take_an_existing_name(run):
    with pytest.raises(imp.RecipeError, match="'x_missing' is taken"):
        run({"x": [1, None], "x_missing": pa.array([True, True])}, method="mean", indicator=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "ffill"}, "Did you mean 'locf'?"),
        ({"method": "most_frequent"}, "Did you mean 'mode'?"),
        ({"method": "wizardry"}, "`impute-dask methods` lists them."),
        ({"method": "knn", "n_neighbors": 3}, "Did you mean 'k'?"),
        ({"strategy": "mean"}, "Did you mean 'method'?"),
        ({"method": "knn", "random_state": 1}, "Give `seed` to the run"),
        ({"method": "mean", "missing_values": {}}, "a setting of the whole recipe"),
    ],
)
def test_the_words_of_other_libraries_lead_to_ours(run, options, message):
    with pytest.raises(imp.RecipeError) as failure:
        run(COLUMNS, **options)
    assert message in str(failure.value)


def test_a_part_of_a_long_name_suggests_it(run):
    with pytest.raises(imp.RecipeError, match=r"Did you mean 'Gross Annual Income \(\$\)'"):
        run({"Gross Annual Income ($)": [1, None]}, method="mean", columns="income")


def test_a_method_may_bring_its_options():
    joined = recipe.from_settings("knn:k=3,predictors=a,b", ["weights=distance"])[0]
    step = {"method": "knn", "k": 3, "predictors": ["a", "b"], "weights": "distance"}
    assert joined.document() == {"steps": [step]}


@pytest.mark.parametrize(
    "text",
    [
        "columns: {x: {fill:false}}",
        "columns: {x: {max: 1,000}}",
        "steps: [{method: mean, by: h, g}]",
        "steps: [{method: mean, where: {g:a}}]",
        "checks: {max_filled:0.1}",
    ],
)
def test_a_setting_without_a_value_in_braces_is_refused(text):
    with pytest.raises(imp.RecipeError, match=r"line 1: .* has no value"):
        recipe.from_yaml(text, "r.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("missing_values: {a: [1,000]}", "1,000 would be two values"),
        ("rules: [a <= max(b, c)]", "the comma after 'a <= max.b' ends it"),
        ("columns: {a: {where: {g: x, y}}}", "'y' has no value"),
        ("columns: {a: {where: {g: !x }}}", "for a tag"),
    ],
)
def test_what_yaml_would_misread_is_refused(text, message):
    with pytest.raises(imp.RecipeError, match=message):
        from_yaml(text, "recipe.yaml")


def test_the_word_null_can_be_a_sentinel():
    recipe, _ = from_yaml("missing_values: {a: [NULL, null, 99,999]}", "recipe.yaml")
    assert recipe.missing_values == {"a": ["NULL", "99", "999"]}
