import pytest

from impute_dask import methods
from impute_dask.testing import CHECKS


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("method", methods.names())
def test_contract(method, check, tmp_path):
    check(method, tmp_path)
