import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from tests.support import needs_outside_data, real_table

pytestmark = needs_outside_data

TABLES = ["airquality", "ames", "credit_data", "diamonds", "flights", "nhefs", "weather", "yrbss"]


@pytest.mark.parametrize("method", ["median", "knn", "mice"])
@pytest.mark.parametrize("name", TABLES)
def test_only_gaps_change_and_the_audit_is_the_difference(run, name, method):
    before, ran = pq.read_table(real_table(name)), run(real_table(name), method=method)
    after, fills = ran.table, imp.audit(ran.output, action="filled")
    assert pq.read_metadata(ran.output / f"data/{name}.parquet").schema.equals(
        pq.read_metadata(real_table(name)).schema
    )
    for column in before.column_names:
        observed = before[column].is_valid()
        assert after[column].filter(observed).equals(before[column].filter(observed))
        changed = np.flatnonzero(pc.and_not(after[column].is_valid(), observed))
        records = fills.filter(pc.field("column") == column).sort_by("row")
        assert records["row"].to_pylist() == changed.tolist()
        holder = {"double": "value_float", "int64": "value_int"}.get(
            str(after[column].type), "value_text"
        )
        assert records[holder].to_pylist() == after[column].take(changed).to_pylist()
        assert ran.result.columns[column]["unfilled"] == after[column].null_count

    if name == "flights":
        assert after["tailnum"].null_count == before["tailnum"].null_count > 0
        is_cancelled = before["dep_time"].is_null()
        for column in ("dep_time", "dep_delay", "arr_time", "arr_delay", "air_time"):
            assert after[column].filter(is_cancelled).null_count == 8_255
        assert after["air_time"].null_count == before["arr_time"].null_count
