"""Every fill is a possible value: on its column's grid, and true to the relations of its row."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import impute_dask as imp
from impute_dask.io.location import locate
from impute_dask.pipeline.model import SavedModel

NORMAL = {"method": "mice", "draw": True, "draw_method": "normal"}
STEPS = [
    {"method": "mean"},
    {"method": "median"},
    {"method": "mice"},
    {"method": "knn"},
    {"method": "em"},
    {"method": "auto", "models": []},
    {"method": "interpolate"},
    {"method": "random"},
    {"method": "mice", "draw": True},
    NORMAL,
]


def is_on_grid(values, step):
    return np.allclose(values / step, np.rint(values / step), rtol=0, atol=1e-6)


def plant_sum(rng, n):
    net, tax = rng.uniform([[10], [1]], [[500], [90]], (2, n)).round(2)
    columns = {"net": net, "tax": tax, "gross": (net + tax).round(2)}
    return columns, lambda t: np.allclose(t.net + t.tax, t.gross) and is_on_grid(t.net, 0.01)


def plant_product(rng, n):
    count, price = rng.integers(1, 9, n).astype(float), rng.uniform(1, 50, n).round(2)
    columns = {"units": count, "price": price, "paid": (count * price).round(2)}
    return columns, lambda t: np.allclose(t.units * t.price, t.paid) and is_on_grid(t.units, 1)


def plant_rounded_ratio(rng, n):
    mass, height = rng.normal([[75], [170]], [[12], [9]], (2, n)).round(1)
    columns = {"mass": mass, "height": height, "bmi": (1e4 * mass / height**2).round(2)}
    return columns, lambda t: np.allclose(1e4 * t.mass / t.height**2, t.bmi, atol=0.04)


def plant_order(rng, n):
    tries = rng.integers(1, 60, n)
    columns = {"tries": tries.astype(float), "hits": rng.binomial(tries, 0.7).astype(float)}
    return columns, lambda t: (t.hits <= t.tries).all() and is_on_grid(t.hits, 1)


def plant_one_hot(rng, n):
    columns = pd.get_dummies(rng.choice(list("pqrs"), n)).astype(
        str(rng.choice(["boolean", "float"]))
    )
    return dict(columns), lambda t: (t[list("pqrs")].sum(axis=1) == 1).all()


def plant_lookup(rng, n):
    town = rng.integers(0, 12, n)
    columns = {"town": [f"t{i}" for i in town], "state": [f"s{i % 4}" for i in town]}
    return columns, lambda t: (t.groupby("town").state.nunique() == 1).all()


def plant_codes(rng, n):
    return {"arm": rng.choice([1.0, 2.0, 9.0], n)}, lambda t: t.arm.isin([1, 2, 9]).all()


PLANTS = [
    plant_sum,
    plant_product,
    plant_rounded_ratio,
    plant_order,
    plant_one_hot,
    plant_lookup,
    plant_codes,
]


def with_gaps(columns, rng, share=0.12):
    table = pd.DataFrame(columns)
    return table.mask(rng.random(table.shape) < share)


def found_in(table, tmp_path, **recipe):
    table.to_parquet(tmp_path / "in.parquet")
    fitted = imp.fit(tmp_path / "in.parquet", tmp_path / "m", recipe={"steps": ["mean"], **recipe})
    found = SavedModel.load(locate(fitted.model)).model.found
    return [constraint.text for constraint in (*found.relations, *found.lookups)]


@settings(max_examples=30)
@given(st.sets(st.sampled_from(PLANTS), min_size=1), st.sampled_from(STEPS), st.integers(0, 999))
def test_planted_relations_and_grids_hold_in_every_filled_row(plants, step, seed):
    rng, columns, checks = np.random.default_rng(seed), {}, {}
    for plant in sorted(plants, key=PLANTS.index):
        planted, checks[plant.__name__] = plant(rng, 400)
        columns |= planted
    table = with_gaps(columns | {"noise": rng.normal(size=400)}, rng)
    filled = imp.impute(table, recipe={"steps": [step]})
    pd.testing.assert_frame_equal(filled.mask(table.isna()), table)
    assert filled.isna().any(axis=1).mean() < 0.03
    assert [name for name, holds in checks.items() if not holds(filled.dropna())] == []


def test_relations_are_listed_as_a_recipe_would_have_them(tmp_path):
    rng, columns = np.random.default_rng(0), {}
    for plant in (plant_sum, plant_product, plant_one_hot, plant_lookup):
        columns |= plant(rng, 500)[0]
    columns["celsius"] = rng.normal(15, 8, 500)
    columns["in F"] = columns["celsius"] * 1.8 + 32
    assert {
        "gross == net + tax",
        "paid == price * units",
        "p + q + r + s == 1",
        "town -> state",
        "`in F` == 1.8 * celsius + 32",
    } <= set(found_in(with_gaps(columns, rng), tmp_path))


@pytest.mark.parametrize("rows", [12, 40, 1000])
def test_independent_columns_have_no_relation(tmp_path, rows):
    rng = np.random.default_rng(rows)
    columns = {f"x{j}": rng.normal(j / 2, size=rows).round(j % 3) for j in range(15)}
    columns |= {f"rare{j}": rng.random(rows) < 0.03 for j in range(8)}
    columns |= {f"kind{j}": rng.choice(list("abcdef"), rows) for j in range(4)}
    assert found_in(with_gaps(columns, rng), tmp_path) == []


def test_one_row_beyond_the_sample_refutes_a_relation(tmp_path):
    low, width = np.random.default_rng(0).random((2, 120_000))
    table = pd.DataFrame({"low": low, "high": low + width, "higher": low + 2 * width})
    table.loc[77_777, "high"] = table.low[77_777] / 2
    texts = found_in(table, tmp_path)
    assert "low < higher" in texts
    assert "low < high" not in texts


def test_the_mean_of_a_measurement_stays_exact_and_that_of_cents_is_cents():
    rng = np.random.default_rng(0)
    table = with_gaps({n: rng.normal(50, 9, 300).round(2) for n in ("length", "price")}, rng)
    filled, is_gap = imp.impute(table, "mean"), table.isna()
    np.testing.assert_allclose(filled.length[is_gap.length], table.length.mean(), rtol=1e-12)
    assert set(filled.price[is_gap.price]) == {round(table.price.mean(), 2)}
    plain = imp.impute(table, recipe={"steps": ["mean"], "infer": False})
    np.testing.assert_allclose(plain.price[is_gap.price], table.price.mean(), rtol=1e-12)


def test_a_constant_is_not_moved_by_what_was_found():
    columns = plant_sum(rng := np.random.default_rng(0), 200)[0]
    table = with_gaps(columns, rng)
    filled = imp.impute(table, "constant", value=0.001, columns=["tax"])
    assert (filled.tax[table.tax.isna()] == 0.001).all()


def test_declared_rules_hold_or_the_cell_is_left_with_the_reason(run):
    table = {"start": [1, 5, 9, 2, 8], "x": [2.0, None, None, 2.5, None], "end": [3, 7, 4, 3, 8]}
    ran = run(table, recipe={"steps": ["mean"], "rules": ["start <= x <= end"]})
    assert ran.table["x"].to_pylist() == [2, 5, None, 2.5, 8]
    assert [record["reason"] for record in ran.audit(action="unfilled")] == [
        "no value satisfies start <= x <= end"
    ]


@pytest.mark.parametrize("observes_bmi", [True, False])
def test_a_derived_column_is_computed_from_observed_and_filled_cells(observes_bmi):
    table = pd.DataFrame({"kg": [60.5, 80.25, None, 71], "cm": [160.5, None, 180.2, 170]})
    table["bmi"] = [23.5, None, None, None] if observes_bmi else np.nan
    recipe = {"steps": ["median"], "columns": {"bmi": {"derive": "kg / (cm / 100) ** 2"}}}
    filled = imp.impute(table, recipe=recipe)
    assert (filled.kg[2], filled.cm[1]) == (71, 170)
    expected = filled.kg / (filled.cm / 100) ** 2
    np.testing.assert_allclose(filled.bmi, table.bmi.fillna(expected))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"rules": ["a = b"]}, "Write == for equality"),
        ({"rules": ["a + b"]}, "must compare"),
        ({"rules": ["a ^ 2 > b"]}, r"\*\* for a power"),
        ({"rules": ["a < bb"]}, "no column 'bb'"),
        ({"rules": ["a < name"]}, "not numbers"),
        ({"rules": ["__import__('os').getpid() > a"]}, "not allowed"),
        ({"rules": ["-" * 5000 + "a > 0"]}, "cannot read|nests"),
        ({"columns": {"a": {"derive": "b +"}}}, "cannot read"),
        ({"columns": {"name": {"period": 360}}}, "only numbers take a period"),
        ({"columns": {"name": {"kind": "ordinal"}}}, "levels"),
    ],
)
def test_a_rule_that_cannot_be_obeyed_is_refused(recipe, message):
    table = pd.DataFrame({"a": [1, None], "b": [1, 2], "name": ["x", "y"]})
    with pytest.raises(imp.RecipeError, match=message):
        imp.impute(table, recipe={"steps": ["mean"], **recipe})


@pytest.mark.parametrize("method", ["mean", "interpolate", "knn", "mice"])
def test_an_angle_is_averaged_on_the_circle(method):
    table = pd.DataFrame({"wind": [350, 10, 355, None, 5, 350, 10], "x": np.arange(7.0) % 2})
    fill = imp.impute(table, recipe={"steps": [method], "columns": {"wind": {"period": 360}}}).wind
    assert 0 <= fill[3] < 360
    assert min(fill[3], 360 - fill[3]) < 11


def test_an_ordinal_has_a_median_a_line_and_bounds():
    levels = ["none", "low", "mid", "high", "top"]
    table = pd.DataFrame({"stage": ["none", "none", "low", None, "high", "top"]})

    def fill(method, **rule):
        columns = {"stage": {"kind": "ordinal", "levels": levels, **rule}}
        return imp.impute(table, recipe={"steps": [method], "columns": columns}).stage[3]

    assert (fill("median"), fill("interpolate"), fill("mode")) == ("low", "mid", "none")
    assert fill("mode", min="high") == "high"


def test_draws_of_integers_go_beyond_the_observed_values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    y = np.rint(70 + 12 * x + rng.normal(0, 3, 4000))
    table = pd.DataFrame({"x": x, "y": pd.array(y, "Int64")})
    table.loc[x > 0.5, "y"] = None
    filled = imp.impute(table, recipe={"steps": [NORMAL]})
    assert filled.y[x > 0.5].mean() == pytest.approx(y[x > 0.5].mean(), abs=0.5)


@pytest.mark.parametrize("bound", [0.0, 1.5])
def test_draws_under_a_bound_are_truncated_and_not_piled_on_it(bound):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=4000), "y": rng.normal(size=4000)})
    table.loc[:1499, "y"] = None
    recipe = {"steps": [NORMAL], "columns": {"y": {"min": bound}}}
    draws = imp.impute(table, recipe=recipe).y[:1500]
    assert draws.min() > bound
    assert stats.kstest(draws, stats.truncnorm(bound, np.inf).cdf).statistic < 0.08


@pytest.mark.parametrize("method", ["auto", "mice"])
def test_a_skewed_amount_is_modelled_on_its_logarithm(method):
    rng = np.random.default_rng(0)
    body = np.exp(rng.uniform(-4, 8, 90))
    brain = 0.01 * body**0.75 * rng.lognormal(0, 0.3, 90)
    table = pd.DataFrame({"body": body, "brain": np.where(np.arange(90) % 3, brain, np.nan)})
    ratios = imp.impute(table, method).brain / brain
    assert ratios.between(1 / 3, 3).all()


def test_rates_of_one_population_hold_where_a_count_is_zero(run):
    rng, rows = np.random.default_rng(0), 400
    people = rng.integers(2_000, 90_000, rows)
    truth = {
        "people": people,
        "births": rng.poisson(people / 2e4),
        "deaths": rng.poisson(people / 3e4),
    }
    truth |= {f"{name}_rate": 1e4 * truth[name] / people for name in ("births", "deaths")}
    is_hidden = (truth["births"] == 0) & (np.arange(rows) % 3 == 0)
    hidden = ("people", "deaths", "births_rate")
    columns = {n: pa.array(v, mask=is_hidden & (n in hidden)) for n, v in truth.items()}
    found = {
        name: np.array(cells, float)
        for name, cells in run(columns, method="mean").table.to_pydict().items()
    }
    assert is_hidden.sum() > 10
    assert (found["people"] > 0).all()
    for name in ("births", "deaths"):
        np.testing.assert_allclose(
            found[f"{name}_rate"] * found["people"] / 1e4, found[name], atol=1e-3
        )


def test_an_angle_keeps_its_grid(run):
    angles = np.random.default_rng(0).integers(-4, 9, 60) * 10 % 360
    recipe = {"columns": {"a": {"period": 360}}, "steps": "mean"}
    exact = np.degrees(np.angle(np.exp(1j * np.radians(angles)).mean()))
    assert run({"a": [*angles.tolist(), None]}, recipe=recipe)["a"][-1] == round(exact, -1)
