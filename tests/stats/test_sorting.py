import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype

from impute_dask.stats.sorting import Groups, stable_order
from impute_dask.table.hashing import hash_rows


@st.composite
def columns_with_ties(draw):
    rows, columns = draw(st.integers(0, 40)), []
    for dtype in draw(st.lists(st.sampled_from("bBhiIqQfd"), min_size=1, max_size=4)):
        values = draw(arrays(dtype, 4, elements=from_dtype(np.dtype(dtype), allow_nan=False)))
        column = values[draw(arrays(int, rows, elements=st.integers(0, 3), fill=st.nothing()))]
        columns.append(np.sort(column) if draw(st.booleans()) else column)
    return columns


@settings(max_examples=300)
@given(columns_with_ties())
def test_the_order_is_numpys(columns):
    np.testing.assert_array_equal(stable_order(*columns), np.lexsort(columns[::-1]))


def test_the_two_zeros_tie():
    assert stable_order(np.array([1.0, 0.0, -0.0, 0.0, -1.0])).tolist() == [4, 1, 2, 3, 0]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["b", None, "a", "b"]),
        pa.array(["x", "b", None, "a", "b"]).dictionary_encode()[1:],
        pa.array([0.0, -0.0, None, 2.5]),
        pa.array([True, None, False, True]),
        pa.array([3, 3, 1, 2], pa.timestamp("s")),
        pa.array([3, 3, None, 2], pa.decimal128(5, 2)),
        pa.nulls(4),
    ],
    ids=lambda column: str(column.type),
)
def test_groups_have_the_hashes_of_their_rows(column):
    hashes, codes = Groups.by([column], 4)
    np.testing.assert_array_equal(hashes[codes], hash_rows([column], 4))
    assert (hashes[1:] > hashes[:-1]).all()
