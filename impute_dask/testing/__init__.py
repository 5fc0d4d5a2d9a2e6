"""The contract that every method must keep. Run each check on yours:

@pytest.mark.parametrize("check", impute_dask.testing.CHECKS)
def test_contract(check, tmp_path):
    check("my_method", tmp_path)
"""

from impute_dask.testing.contract import CHECKS

__all__ = ["CHECKS"]
