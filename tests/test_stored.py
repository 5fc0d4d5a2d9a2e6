"""Outputs of earlier releases must open, whole. Never write the files in stored/ again."""

import json
import os
import shutil
from pathlib import Path

import pytest

import impute_dask as imp
from impute_dask.testing import tables
from tests.support import Warehouse

FOLDER = Path(__file__).with_name("stored")
STORED = sorted(FOLDER.glob("format-?"))


@pytest.mark.parametrize("output", STORED, ids=lambda path: path.name)
def test_an_output_verifies_restores_and_lends_its_model(output, tmp_path):
    assert imp.verify(output, with_input=False).problems == []
    counts = json.loads((output / "manifest.json").read_text())["counts"]
    assert len(imp.audit(output, action="filled")) == counts["filled"] > 0

    imp.restore(output, tmp_path / "in")
    again = imp.run(tmp_path / "in", tmp_path / "out", model=output)
    tables.assert_close(tables.read(again.data), tables.read(output / "data"))


@pytest.mark.parametrize("stored", sorted(FOLDER.glob("nights-*")), ids=lambda path: path.name)
def test_a_nightly_output_goes_on(stored, tmp_path):
    """Days 1 and 2 have left a landing folder, 3 is an accepted outage, 4 was refitted and 5 is
    held back."""
    house = Warehouse(shutil.copytree(stored, tmp_path / "house"))
    held = house.source / "day=5/part.parquet"
    os.utime(held, (10**9, 10**9))  # as it was, which git does not keep
    ids, model = house.ids(), imp.history(house.output)[-1]["model"]
    house.land(6)
    house.land(7, first=10_199)
    result = house.failed_night(accept="input").result
    assert (list(result.held), result.manifest["model"]) == (["day=5", "day=7"], model)
    assert house.written(result) == [6]
    house.remove(3, 4, 5, 6, 7)
    house.night(accept="day=5")
    house.reprocess(refit=True)
    assert imp.forget(house.output, where={"id": ids[0]}).rows == 1
    assert house.ids() == [*ids[1:], *range(50_000, 50_200), *range(60_000, 60_200)]
    assert tables.read(house.output / "data")["x"].null_count == 0
    assert imp.verify(house.output).problems == []
