import pytest

from impute_dask import methods
from impute_dask.testing import CHECKS, tables
from impute_dask.testing.scaling import small_samples


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("method", methods.names())
def test_contract(method, check, tmp_path):
    check(method, tmp_path)


@pytest.mark.parametrize("method", ["em", "mice", "soft_impute"])
def test_small_samples_make_a_fit_read_all_rows_until_they_are_undone(method, run):
    table = tables.mixed_table().select(["x", "twin"])
    with small_samples():
        assert run(table, method=method).result.manifest["steps"][0]["passes"] > 0
    assert run(table, method=method).result.manifest["steps"][0]["passes"] == 0
