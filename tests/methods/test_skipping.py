import math

import pytest

import impute_dask as imp
from impute_dask.testing import tables

COLUMNS = ["x", "y", "count", "price", "colour", "flag", "note", "tags"]


@pytest.mark.parametrize("share", [0, 0.125, 0.3])
def test_drop_rows_agrees_with_pandas(run, share):
    table = tables.mixed_table()
    ran = run(table[:250], table[250:], method="drop_rows", columns=COLUMNS, max_missing=share)
    kept = table.to_pandas().dropna(subset=COLUMNS, thresh=math.ceil(len(COLUMNS) * (1 - share)))
    assert ran["id"] == list(kept["id"])
    assert len(ran.audit(action="dropped_row")) == len(table) - len(kept) > 0


@pytest.mark.parametrize("share", [0, 0.14])
def test_drop_columns_agrees_with_pandas(run, share):
    table = tables.mixed_table()
    ran = run(table[:250], table[250:], method="drop_columns", max_missing=share)
    shares = table.to_pandas().isna().mean()
    assert ran.table.column_names == list(shares.index[shares <= share])


def test_a_saved_model_drops_rows_only_if_asked(run):
    table = {"a": [1, None], "b": [1, 2]}
    for asked, left in ((False, [1, 2]), (True, [1])):
        model = run(table, method="drop_rows", on_new_data=asked).result.model
        assert run(table, model=model)["b"] == left


def test_every_row_can_be_dropped_and_restored(run, tmp_path):
    ran = run({"a": [1, None], "b": [None, 2]}, method="drop_rows")
    assert ran["a"] == []
    imp.restore(ran.output, tmp_path / "back")
    assert tables.read(tmp_path / "back").equals(tables.read(ran.source))
