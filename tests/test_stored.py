"""Outputs of earlier releases must open, whole. Never write the files in stored/ again."""

import json
from pathlib import Path

import pytest

import impute_dask as imp
from impute_dask.testing import tables

STORED = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.mark.parametrize("output", STORED, ids=lambda path: path.name)
def test_an_output_verifies_restores_and_lends_its_model(output, tmp_path):
    assert imp.verify(output, with_input=False).problems == []
    counts = json.loads((output / "manifest.json").read_text())["counts"]
    assert len(imp.audit(output, action="filled")) == counts["filled"] > 0

    imp.restore(output, tmp_path / "in")
    again = imp.run(tmp_path / "in", tmp_path / "out", model=output)
    tables.assert_close(tables.read(again.data), tables.read(output / "data"))
