import re

import pytest

import impute_dask as imp
from impute_dask.io.location import CREDENTIALS_PATTERN, refuse_credentials, without_credentials


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:secret@bucket/table",
        "HTTPS://token@example.invalid/table",
        "https://example.invalid/table?anything",
        "az://container/table?a=1&SIG=secret",
        "s3://bucket/table?X-Amz-Signature=secret",
    ],
)
def test_credentials_are_recognised_without_regex_flags(url):
    assert re.search(CREDENTIALS_PATTERN, url)
    with pytest.raises(imp.InputError, match="holds credentials"):
        refuse_credentials(url)


@pytest.mark.parametrize("url", ["s3://bucket/part-?.parquet", "abfs://container@account/table"])
def test_a_glob_or_a_container_is_no_credential(url):
    refuse_credentials(url)


def test_only_the_user_and_password_are_removed_for_display():
    shown = without_credentials("http://me:p@ss@example.invalid:4200/a@b")
    assert shown == "http://example.invalid:4200/a@b"
