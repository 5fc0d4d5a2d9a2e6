import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from impute_dask.table.hashing import hash_rows, uniform


def hashes(array):
    return hash_rows([array], len(array)).tolist()


@pytest.mark.parametrize(
    ("values", "types"),
    [
        (
            [0, 3, -7, None],
            [
                pa.int8(),
                pa.int64(),
                pa.float32(),
                pa.float64(),
                pa.decimal128(9, 2),
                pa.decimal256(60, 30),
            ],
        ),
        (
            [Decimal("1.5"), Decimal("-1.5"), Decimal(1)],
            [pa.decimal128(5, 1), pa.decimal128(20, 9)],
        ),
        (
            [datetime.datetime(2026, 1, 1, 0, 0, 0, m) for m in (0, 1000)],
            [pa.timestamp(u) for u in ("ms", "us", "ns")],
        ),
        (
            ["", "a", "ab", "ba", "\0", "a\0", None],
            [pa.string(), pa.dictionary(pa.int32(), pa.string()), pa.binary()],
        ),
    ],
)
def test_equal_values_hash_alike_in_any_type_and_others_apart(values, types):
    first, *others = (hashes(pa.array(values, type_)) for type_ in types)
    assert len(set(first)) == len(values)
    assert others == [first] * len(others)
    assert hashes(pa.array(values, types[0])[1:]) == first[1:]


def test_uniform_numbers_are_flat_and_unrelated_across_rows_and_seeds():
    a, b = (uniform(np.arange(100_000), seed) for seed in (1, 2))
    assert np.abs(np.sort(a) - np.linspace(0, 1, len(a))).max() < 0.007
    assert max(abs(np.corrcoef(x, y)[0, 1]) for x, y in ((a, b), (a[1:], a[:-1]))) < 0.012
