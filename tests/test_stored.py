"""Outputs of earlier releases must open, whole. Never write the files in stored/ again."""

import ast
import importlib
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask import methods
from impute_dask.table.stored import BY_NAME
from impute_dask.testing import tables
from tests.support import Warehouse

FOLDER = Path(__file__).with_name("stored")
STORED = sorted(FOLDER.glob("format-?"))
ARCHIVES = sorted(FOLDER.glob("models-*/models.zip"))
CASES = sorted(
    f"{archive.parent.name}/{path.name}"
    for archive in ARCHIVES
    for path in zipfile.Path(archive).iterdir()
    if (path / "model").exists()
)
"""Each is a format, a method's name, and after a hyphen what its options vary."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for archive in ARCHIVES:
        shutil.unpack_archive(archive, folder / archive.parent.name)
    return folder


@pytest.mark.parametrize("output", STORED, ids=lambda path: path.name)
def test_an_output_verifies_restores_and_has_a_usable_model(output, tmp_path):
    assert imp.verify(output, with_input=False).problems == []
    counts = json.loads((output / "manifest.json").read_text())["counts"]
    assert len(imp.audit(output, action="filled")) == counts["filled"] > 0

    imp.restore(output, tmp_path / "in")
    again = imp.run(tmp_path / "in", tmp_path / "out", model=output)
    tables.assert_close(tables.read(again.data), tables.read(output / "data"))


@pytest.mark.parametrize("stored", sorted(FOLDER.glob("nights-*")), ids=lambda path: path.name)
def test_an_incremental_output_can_be_continued(stored, tmp_path):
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


@pytest.mark.parametrize("case", CASES)
def test_a_saved_model_gives_the_fills_that_it_gave(case, models, tmp_path):
    """Each archive was written by the make.py inside it; that of format 1 with commit e4c62af.

    That script makes a small synthetic table. For each case it saves a model with `fit`,
    applies it to the same table with `run`, and keeps the model and that run's audit log.
    """
    source = (models / case).with_name("input")
    result = imp.run(source, tmp_path / "out", model=models / case / "model")
    expected = pq.read_table(models / case / "audit.parquet")
    order = [("row", "ascending"), ("column", "ascending")]
    found, wanted = (
        imp.audit(result.output).drop_columns("run").sort_by(order),
        expected.sort_by(order),
    )
    if case.endswith("context"):
        # It computes in single precision, so another processor may round a few fills the other way.
        numbers = (np.array([t["value_float"], t["uncertainty"]], float) for t in (found, wanted))
        is_close = np.isclose(*numbers, rtol=1e-3, equal_nan=True).all(axis=0)
        assert is_close.mean() > 0.95
        assert found["value_text"] == wanted["value_text"]
        return
    tables.assert_close(found.drop_columns("uncertainty"), wanted.drop_columns("uncertainty"))
    # It is stored in few bits, the last of which depends on the processor.
    np.testing.assert_allclose(found["uncertainty"], wanted["uncertainty"], rtol=1e-3, atol=1e-6)
    tables.assert_audit_is_the_difference(source, result.output)
    columns = expected.schema.metadata[b"output_columns"].decode().split()
    assert tables.read(result.data).column_names == columns


def test_every_method_has_a_saved_model():
    assert set(methods.names()) <= {Path(case).name for case in CASES}


def test_every_record_type_lists_its_keys_and_is_in_a_saved_model(models):
    """Without a list of keys, renaming a field would change the file format."""
    package, declared = Path(imp.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            for decorator in getattr(node, "decorator_list", []):
                if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "stored":
                    name, *keys = map(ast.literal_eval, decorator.args)
                    assert keys, f"{name} lists no keys"
                    assert name not in declared, f"{name} is declared twice"
                    declared.add(name)
                    parts = path.relative_to(package.parent).with_suffix("").parts
                    importlib.import_module(".".join(parts).removesuffix(".__init__"))
    built_in = {n for n, record in BY_NAME.items() if record.cls.__module__.startswith("impute_")}
    assert declared == built_in

    documents = [path.read_bytes() for path in models.glob("*/*/model/model.json")]
    for path in models.glob("*/*/model/parts/*.npz"):
        with np.load(path) as arrays:
            documents.append(arrays["document"].tobytes())
    saved = {}

    def collect(value):
        if isinstance(value.get("class"), list):
            name, content = value["class"]
            saved[name] = max(saved.get(name, []), list(content), key=len)
        return value

    for document in documents:
        json.loads(document, object_hook=collect)
    # The series records are scratch files of one run, and are never part of a saved model.
    kept = (name for name in declared if not name.startswith("series-"))
    # A newer key goes last, and has a default.
    assert saved == {n: list(BY_NAME[n].attributes)[: len(saved.get(n, ()))] for n in kept}
