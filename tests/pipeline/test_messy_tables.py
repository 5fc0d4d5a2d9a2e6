"""Tables as people export them: what their names and values give away."""

import numpy as np
import pyarrow as pa
import pytest

import impute_dask as imp
from tests.support import write

ROWS = 3_000


def with_gaps(values):
    return pa.array(values, mask=np.arange(len(values)) % 10 == 3)


def warnings(ran):
    return [finding["message"] for finding in ran.result.manifest["checks"]]


@pytest.mark.parametrize("name", ["customerId", "CustomerID", "Loan ID", "loan-id", "user.uuid"])
def test_an_identifier_is_not_invented_however_its_name_is_written(run, name):
    assert run({name: [10, None, 30]}, method="mean")[name] == [10, None, 30]


@pytest.mark.parametrize("name", ["paid", "COVID", "Humid", "id_count", "gzip"])
def test_a_word_that_only_ends_like_one_is_a_number(run, name):
    assert run({name: [10, None, 30]}, method="mean")[name] == [10, 20, 30]


def test_a_flag_is_no_identifier(run):
    assert run({"has_id": [True, None, True]}, method="mean")["has_id"] == [True] * 3


@pytest.mark.parametrize("name", ["zip", "ZIP Code", "billingZip", "postal_code", "postcode"])
def test_postcodes_are_not_averaged(run, name):
    assert run({name: [2134, 2134, 94110, None]}, method="mean")[name][3] == 2134


def test_very_many_postcodes_are_left(run):
    codes = with_gaps(10_000 + np.arange(ROWS) // 2)
    assert run({"zip": codes}, method="mean").table["zip"].null_count == codes.null_count


@pytest.mark.parametrize("day", ["2026-03-01", "2026-03-01T08:00:00Z", "3/1/2026", "01.03.2026"])
def test_a_date_in_text_is_not_invented(run, day):
    ran = run({"opened": [day, day, None], "version": ["1.2.30", "1.2.30", None]}, method="mean")
    assert (ran["opened"][2], ran["version"][2]) == (None, "1.2.30")
    assert ran.result.columns["opened"]["left_alone"] == "a date or time"


@pytest.fixture
def messy():
    rng = np.random.default_rng(0)
    is_coded = rng.random(ROWS) < 0.05
    return {
        "income": with_gaps(np.where(is_coded, -999, rng.normal(50_000, 9_000, ROWS))),
        "age": with_gaps(np.where(is_coded, 999, rng.integers(18, 80, ROWS))),
        "state": with_gaps(rng.choice(["CA", "NY", "", "N/A"], ROWS)),
        "rate": with_gaps([f"{rate:.1f}%" for rate in rng.uniform(2, 12, ROWS)]),
        "shop_id": with_gaps(rng.integers(0, 500, ROWS).astype(float)),
    }


def test_a_run_warns_of_undeclared_sentinels_and_accidental_types(run, messy):
    ran = run(messy, method="mean")
    income, age, state, text = warnings(ran)
    assert income.startswith("'-999' in 'income'")
    assert age.startswith("'999' in 'age'")
    assert '`missing_values: {state: ["", "N/A"]}`' in state
    assert "numbers stored as text in 'rate'" in text
    assert ran.result.columns["shop_id"]["kind"] == "identifier"
    mistyped = [f["columns"] for f in imp.profile(ran.source).findings if f["kind"] == "mistyped"]
    assert mistyped == [["rate"]]


def test_a_profile_tells_amounts_in_text_from_free_text(tmp_path):
    columns = {
        "amount": with_gaps([f"${100 * i:,}.50" for i in range(1, ROWS)]),
        "email": with_gaps([f"{i}@example.org" for i in range(1, ROWS)]),
        "day": with_gaps([f"{10 + i % 18}.0{1 + i % 5}.2026" for i in range(1, ROWS)]),
    }
    profile = imp.profile(write(tmp_path / "a.parquet", columns))
    assert profile.mistyped == {"numbers stored as text": ["amount"]}


def test_what_the_recipe_declares_gives_no_warning(run, messy):
    recipe = {
        "missing_values": {"income": [-999], "age": [999], "state": ["", "N/A"]},
        "columns": {"rate": {"kind": "category"}, "shop_id": {"kind": "identifier"}},
        "steps": ["mean"],
    }
    assert warnings(run(messy, recipe=recipe)) == []
    assert warnings(run(messy, recipe={"steps": ["mean"], "checks": {"doubts": "ignore"}})) == []


def test_genuine_values_give_no_warning(run):
    counter = np.arange(ROWS)
    columns = {
        "serial": with_gaps(counter % 1000),
        "offset": with_gaps(np.linspace(-999, 999, ROWS)),
        "price": with_gaps(np.linspace(1, 999.99, ROWS)),
        "country": with_gaps(np.array(["NA", "ZA", "BW"])[counter % 3]),
        "branch": with_gaps([f"{i % 50:04}" for i in counter]),
    }
    assert warnings(run(columns, method="mean")) == []


def test_an_empty_column_that_costs_every_row_is_named(run):
    (message,) = warnings(run({"x": [1, 2], "fax": pa.nulls(2, pa.string())}, method="drop_rows"))
    assert message.startswith("Every row was dropped. Most gaps are in 'fax':")
