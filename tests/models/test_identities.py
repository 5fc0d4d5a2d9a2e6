"""An exact identity holds in what is written, after rounding, snapping and clipping."""

import numpy as np
import pyarrow as pa
import pytest

from impute_dask.models.gaussian.identities import REASON

METHODS = {
    "mice": {"method": "mice"},
    "auto": {"method": "auto", "models": []},
    "regression": {"method": "regression"},
    "matching": {"method": "mice", "draw": True},
    "normal": {"method": "mice", "draw": True, "draw_method": "normal"},
}


def holed(truth, rng):
    gaps = rng.random((len(truth), 600)) < 0.2
    gaps[:, 0] = True
    return {n: pa.array(cells, mask=g) for (n, cells), g in zip(truth.items(), gaps, strict=True)}


@pytest.mark.parametrize("method", METHODS)
def test_whole_numbers_that_skip_values(run, method):
    rng = np.random.default_rng(0)
    before, change = rng.integers(1000, 5000, 600), rng.integers(-900, 900, 600)
    truth = {"before": before, "change": change, "after": before + change}
    ran = run(table := holed(truth, rng), **METHODS[method])
    filled = ran.table.to_pandas()
    assert (filled.after - filled.before == filled.change).all()
    is_alone = pa.table(table).to_pandas().isna().sum(axis=1) == 1
    assert (filled.after == truth["after"])[is_alone].all()
    assert REASON in {record["reason"] for record in ran.audit()}


@pytest.mark.parametrize("method", ["mice", "auto", "regression"])
def test_the_parts_of_a_total_stay_in_their_ranges(run, method):
    rng = np.random.default_rng(1)
    a, b, c = rng.poisson(rng.exponential([[1], [5], [30]], (3, 600)))
    table = holed({"a": a, "b": b, "c": c, "total": a + b + c}, rng)
    filled = run(table, **METHODS[method]).table.to_pandas()
    assert (filled.a + filled.b + filled.c == filled.total).all()
    assert (filled >= 0).all(axis=None)


def test_a_value_that_follows_exactly_is_not_clipped(run):
    before, change = np.random.default_rng(2).normal([[70], [2]], [[10], [5]], (2, 300))
    after = before + change
    table = {"before": before, "change": change, "after": pa.array(after, mask=after > 90)}
    np.testing.assert_allclose(run(table, method="mice")["after"], after)
