import numpy as np
import pyarrow as pa
import pytest
from sklearn.impute import KNNImputer

import impute_dask as imp
from impute_dask.models.knn import search as donors
from impute_dask.pipeline.fit import shuffle
from tests.synthetic import as_table, as_values, factor_data, rmse

EXACT = {"method": "knn", "search": "exact", "scale": False}
both_searches = pytest.mark.parametrize("search", ["exact", "indexed"])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_exact_search_matches_scikit_learn(run, weights):
    _, holed = factor_data(2500)
    found = as_values(run(as_table(holed), **EXACT, k=5, weights=weights).table)
    wanted, gaps = KNNImputer(weights=weights).fit_transform(holed), np.isnan(holed)
    assert np.mean(np.abs(found - wanted)[gaps] < 1e-4) >= 0.999


def test_indexed_search_is_more_accurate_than_exact(run):
    truth, holed = factor_data(10_000)
    indexed, exact = (
        as_values(run(as_table(holed), **o).table) for o in ({"method": "knn"}, EXACT)
    )
    assert rmse(indexed, truth, holed) < 0.9 * rmse(exact, truth, holed)


def test_the_tree_finds_nearly_all_true_neighbours():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20_000, 4))
    # With the row's own number as the value, one donor gives away which row was nearest.
    number = np.where(np.arange(len(points)) < 300, np.nan, np.arange(len(points)))
    table = as_table(np.column_stack([points, number]))
    filled = imp.impute(table, "knn", k=1, scale=False, predictors=table.column_names[:4])
    nearest = [300 + np.argmin(((points[300:] - point) ** 2).sum(axis=1)) for point in points[:300]]
    assert np.mean(as_values(filled)[:300, 4] == nearest) > 0.97


@both_searches
def test_the_donors_in_the_audit_make_the_fill(run, search):
    _, holed = factor_data(400)
    ran = run(as_table(holed[:150]), as_table(holed[150:]), method="knn", search=search, k=3)
    for record in ran.audit(column="x3"):
        rows = [
            donor["row"] + 150 * (donor["file"] == "part-1.parquet") for donor in record["donors"]
        ]
        assert len(set(rows)) == 3
        assert record["value_float"] == pytest.approx(holed[rows, 3].mean())


@both_searches
def test_a_row_with_nothing_observed_gets_the_statistic(run, search):
    ran = run({"a": [1.0, 3.0, None], "b": ["x", "x", None]}, method="knn", search=search)
    assert (ran["a"][2], ran["b"][2]) == (2, "x")
    assert [(r["method"], r["reason"][:8]) for r in ran.audit()] == [
        ("mean", "fallback"),
        ("mode", "fallback"),
    ]


@both_searches
def test_a_single_column_falls_back(run, search):
    ran = run({"a": [1.0, None, 3.0]}, method="knn", search=search)
    assert (ran["a"], ran.audit()[0]["method"]) == ([1, 2, 3], "mean")


def test_a_donor_that_shares_no_column_is_no_neighbour(run):
    assert run({"a": [1.0, None, 0.0], "b": [1.0, 2.0, None]}, **EXACT, k=2)["b"][2] == 1


@both_searches
def test_zero_distance_takes_all_the_weight(run, search):
    columns = {"a": [1.0, 1.0, 5.0], "b": [1.0, 1.0, 5.0], "c": [1.0, None, 9.0]}
    found = run(columns, method="knn", search=search, weights="distance")["c"][1]
    assert found == 1 if search == "exact" else 1 <= found < 5


@both_searches
def test_the_order_of_columns_breaks_no_tie(run, search):
    columns = {
        "a": [0.0, 1.0, 0.0, -1.0, 0],
        "b": [0.0, 0.0, 1.0, 0.0, -1],
        "c": [None, 1.0, 2.0, 3.0, 4],
    }
    orders = (columns, dict(reversed(columns.items())))
    assert len({run(table, method="knn", search=search, k=1)["c"][0] for table in orders}) == 1


@both_searches
def test_categories_count_by_hamming_distance_and_vote(run, search):
    columns = {"kind": list("aaazzzmmmaz"), "label": [*"xxyyyxqqq", None, None]}
    assert run(columns, method="knn", search=search, k=3)["label"][-2:] == ["x", "y"]


def test_donors_are_found_however_far_away_the_few_are(run):
    x = np.linspace(0, 1, 30_000) + 1e-9
    rare = pa.array(x, mask=x < 0.9999)
    ran = run({"x": x, "rare": rare}, method="knn", k=2, predictors="x")
    assert {len(record["donors"]) for record in ran.audit(limit=50)} == {2}
    assert ran["rare"][0] == pytest.approx(x[x >= 0.9999][:2].mean())


def test_sharded_donors_give_the_fills_of_one_shard(run, monkeypatch):
    _, holed = factor_data(1500)
    whole = run(as_table(holed), **EXACT)
    monkeypatch.setattr(donors, "SHARD_CELLS", 5000)
    monkeypatch.setattr(shuffle, "SHARE_BYTES", 2**16)
    sharded = run(as_table(holed), **EXACT, max_donors="all")
    assert len(list((sharded.output / "model/parts").iterdir())) > 2
    np.testing.assert_allclose(as_values(sharded.table), as_values(whole.table))
    again = run(sharded.source, model=sharded.result.model)
    assert again.table == sharded.table


def test_many_donors_are_gathered_file_by_file_to_the_same_fills(run, monkeypatch):
    table = as_table(factor_data(900)[1])
    sampled = run(table[:400], table[400:], method="knn")
    monkeypatch.setattr(donors, "_SAMPLE_CELLS", 0)
    assert run(table[:400], table[400:], method="knn").table == sampled.table


def test_exact_search_counts_shared_columns_beyond_one_word(run):
    rng = np.random.default_rng(0)
    holed = np.where(rng.random((200, 70)) < 0.4, np.nan, rng.normal(size=(200, 70)))
    found = as_values(run(as_table(holed), **EXACT).table)
    assert np.mean(np.abs(found - KNNImputer().fit_transform(holed)) < 1e-4) >= 0.999


def test_max_donors_bounds_the_real_rows_in_the_model(run):
    ran = run(as_table(factor_data(1000)[1]), method="knn", max_donors=50)
    assert len({donor["row"] for record in ran.audit() for donor in record["donors"] or []}) <= 50
    assert "saved 50 real rows" in ran.result.manifest["notes"][0]


def test_indexed_search_follows_a_curve_that_the_linear_guess_misses():
    x = np.random.default_rng(0).uniform(-2, 2, 20_000)
    truth = np.column_stack([x, x**2])
    holed = truth.copy()
    holed[::10, 1] = np.nan
    assert rmse(as_values(imp.impute(as_table(holed), "knn")), truth, holed) < 0.01
