import subprocess
import sys
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import impute_dask as imp
from impute_dask.testing import tables


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "count": pd.array([10, 21, None, 2**53 + 1], "Int64"),
            "size": pd.Categorical(["L", "S", None, "S"], ["S", "M", "L"], ordered=True),
            "ratio": np.array([1, np.nan, 2, 3], np.float32),
            "word": ["a", None, "a", "b"],
            "price": [Decimal("1.50"), None, Decimal("2.50"), Decimal("3.50")],
            "odd": [1, "one", None, 1.0],
            7: pd.array([True, None, True, False], "boolean"),
        },
        index=range(1000, 1004),
    )


def test_pandas_keeps_its_index_dtypes_and_observed_cells(frame):
    before, expected = frame.copy(), frame.copy()
    expected.loc[1002, ["count", "size"]] = [21, "S"]
    expected.loc[1001, ["ratio", "word", "price", 7]] = [2.0, "a", Decimal("2.50"), True]
    pd.testing.assert_frame_equal(imp.impute(frame, method="median"), expected, check_exact=True)
    pd.testing.assert_frame_equal(frame, before)


def test_a_constant_joins_a_categorical(frame):
    filled = imp.impute(frame, method="constant", value="?", columns=["size"])
    assert filled["size"].cat.categories.tolist() == ["S", "M", "L", "?"]
    assert filled["size"].tolist() == ["L", "S", "?", "S"]


def test_rows_and_columns_change_as_in_pandas(frame):
    frame = frame.drop(columns="odd")
    pd.testing.assert_frame_equal(imp.impute(frame, method="drop_rows"), frame.dropna())
    flagged = imp.impute(frame, method="mode", columns=["word"], indicator=True)
    assert flagged["word_missing"].equals(frame["word"].isna())


@pytest.mark.parametrize("method", ["median", "locf", "mice", "knn"])
def test_every_kind_of_frame_gets_the_fills_of_a_run(method, run):
    table = tables.mixed_table(300)
    expected = run(table, method=method).table
    tables.assert_close(imp.impute(table, method=method), expected)

    polars = pl.from_arrow(table).with_columns(pl.col("colour").cast(pl.Categorical))
    filled = imp.impute(polars, method=method)
    assert filled.schema == polars.schema
    tables.assert_close(filled.to_arrow().cast(expected.schema), expected)

    whole = table.drop_columns("tags").to_pandas(types_mapper=pd.ArrowDtype)
    lazy = imp.impute(dd.from_pandas(whole, npartitions=3), method=method)
    assert isinstance(lazy, dd.DataFrame)
    expected = expected.drop_columns("tags")
    found = pa.Table.from_pandas(lazy.compute(), expected.schema, preserve_index=False)
    tables.assert_close(found, expected)


def test_a_saved_model_fills_a_frame(run):
    fitted = run({"x": [1.0, 3.0], "c": ["a", "a"]}, method="mean").result
    filled = imp.impute(pd.DataFrame({"x": [np.nan], "c": [None]}), model=fitted.model)
    assert filled.to_dict("list") == {"x": [2.0], "c": ["a"]}


def test_a_small_frame_loads_no_cluster():
    code = (
        "import sys, pyarrow as pa, impute_dask as imp;"
        "imp.impute(pa.table({'x': [1, None]}), method='mean');"
        "print({'dask', 'distributed', 'prefect'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_other_objects_are_refused():
    with pytest.raises(imp.InputError, match="Cannot fill a list"):
        imp.impute([1, None])
    with pytest.raises(imp.InputError, match="collect"):
        imp.impute(pl.LazyFrame({"x": [1, None]}))
    with pytest.raises(imp.InputError, match=r"found a DataFrame.* use `impute`"):
        imp.run(pd.DataFrame({"x": [1, None]}), "never")


def test_series_and_arrays_come_back_as_they_went_in():
    holed, whole = [1, np.nan, 3], [1.0, 2.0, 3.0]
    series = imp.impute(pd.Series(holed, list("abc")), "mean")
    pd.testing.assert_series_equal(series, pd.Series(whole, list("abc")))
    assert imp.impute(pl.Series("n", holed, pl.Float32), "mean").equals(pl.Series("n", whole))
    lazy = imp.impute(dd.from_pandas(pd.Series(holed, name="n"), npartitions=2), "mean")
    pd.testing.assert_series_equal(lazy.compute(), pd.Series(whole, name="n"))
    assert imp.impute(np.array(holed), "mean").tolist() == whole
    assert imp.impute(np.array([holed, holed]).T, "mean").T.tolist() == [whole, whole]


def test_a_level_of_the_index_can_order_and_group():
    days = pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-11"] * 2)
    index = pd.MultiIndex.from_arrays([list("aaabbb"), days], names=["site", "day"])
    frame = pd.DataFrame({"v": [0, np.nan, 10, 20, np.nan, 0]}, index)
    filled = imp.impute(frame, "interpolate", by="site", order_by="day")
    pd.testing.assert_frame_equal(filled, pd.DataFrame({"v": [0.0, 1, 10, 20, 18, 0]}, index))


def test_columns_may_be_named_by_an_index_of_numbers():
    frame = pd.DataFrame([[1, 1], [np.nan, np.nan]])
    assert imp.impute(frame, "mean", columns=frame.columns[:1]).count().tolist() == [2, 1]


@pytest.mark.parametrize(
    ("make", "gap"),
    [(pd.DataFrame, np.nan), (pd.DataFrame, None), (pl.DataFrame, None), (pa.table, None)],
)
def test_a_single_new_row_is_filled_whatever_type_its_gaps_took(make, gap):
    imputer = imp.Imputer("mean").fit(make({"x": [1.0, 3.0], "c": ["a", "a"], "b": [True, True]}))
    filled = imputer.transform(make({"x": [gap], "c": [gap], "b": [gap]}))
    assert pa.table(filled).to_pylist() == [{"x": 2, "c": "a", "b": True}]


def test_what_is_left_or_doubtful_is_logged(caplog):
    frame = pd.DataFrame({"userId": pd.array([1, None]), "x": [1, None], "y": [0, None]})
    imp.impute(frame, "mean", target="y")
    imp.impute(frame, "mean", columns="x")
    imp.impute(pd.Series(["a", "N/A", None]), "mode")
    imp.impute(pd.DataFrame({"x": [1, 2, 3], "odd": [1, "one", None]}), "mode")
    left, doubt, mixed = caplog.messages
    assert mixed == "Gaps are left in 'odd' (it mixes Python types)."
    assert left == "Gaps are left in 'userId' (an identifier)."
    assert "'N/A' in '0'" in doubt


def test_a_profile_of_a_frame_is_that_of_its_file(run):
    table = tables.mixed_table(300)
    expected, found = imp.profile(run(table, method="mean").source), imp.profile(table)
    assert (found.columns, found.patterns) == (expected.columns, expected.patterns)
    assert "the data frame" in found.html()


def test_an_imputer_hands_on_no_gap_of_a_group_that_never_observes_the_column():
    values = np.array(
        [np.repeat([0, 1], 500), np.r_[np.full(500, np.nan), np.arange(500) + 0.25]]
    ).T
    assert np.isnan(imp.impute(values, "mean")).sum() == 500
    assert set(imp.Imputer("mean").fit_transform(values)[:500, 1]) == {249.75}


@parametrize_with_checks([imp.Imputer("mean"), imp.Imputer("knn", k=3), imp.Imputer("mice")])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_imputer_in_a_search_and_with_set_output():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(200, 1)) + 0.1 * rng.normal(size=(200, 3))
    holed = np.where(rng.random(truth.shape) < 0.2, np.nan, truth)
    pipeline = make_pipeline(imp.Imputer("knn"), LinearRegression())
    search = GridSearchCV(pipeline, {"imputer__k": [5, 130]}, cv=3).fit(holed, truth[:, 0])
    assert search.best_params_ == {"imputer__k": 5}

    imputer = clone(imp.Imputer("mean", indicator=True)).set_output(transform="pandas")
    filled = imputer.fit_transform(holed)
    assert list(filled) == ["x0", "x1", "x2", "x0_missing", "x1_missing", "x2_missing"]
    np.testing.assert_allclose(filled["x0"][np.isnan(holed[:, 0])], np.nanmean(holed[:, 0]))


def test_an_imputer_takes_the_array_of_nullable_columns():
    array = pd.DataFrame({"a": [1, None, 3], "b": [1.5, 2.5, None]}).convert_dtypes().to_numpy()
    assert imp.Imputer("mean").fit_transform(array).tolist() == [[1, 1.5], [2, 2.5], [3, 2]]


def test_rows_drawn_one_at_a_time_have_noise_of_their_own():
    imputer = imp.Imputer("random").fit(np.arange(2000.0).reshape(-1, 2))
    drawn = [imputer.transform([[x, np.nan]])[0, 1] for x in [*range(10), 0]]
    assert len(set(drawn)) >= 8
    assert drawn[0] == drawn[-1]
