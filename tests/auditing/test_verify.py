import json
import shutil

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import impute_dask as imp
from impute_dask.io.files import digest_of
from impute_dask.testing import tables
from tests.support import write


@pytest.fixture
def ran(run):
    columns = {"id": [7, 8, 9], "x": [1.0, None, 3.0], "y": [4, 5, 6]}
    return run(columns, recipe={"key": "id", "steps": [{"method": "knn", "k": 2}]})


def forge(output, folder, column, values):
    """Change a file, and its checksum in the manifest to match."""
    manifest = json.loads((output / "manifest.json").read_text())
    outputs = manifest["files"][0]["outputs"]
    (name,) = (path for path in outputs if path.startswith(folder))
    table = pq.read_table(output / name)
    position = table.column_names.index(column)
    pq.write_table(
        table.set_column(position, table.field(position), pa.array(values, table[column].type)),
        output / name,
    )
    outputs[name] = digest_of((output / name).read_bytes())
    (output / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda r: write(r.output / "data/part-0.parquet", {"x": [1]}), "checksum differs"),
        (lambda r: (r.output / "data/part-0.parquet").unlink(), "is missing"),
        (lambda r: (r.output / "model/arrays.npz").write_text(""), "arrays.npz has changed"),
        (lambda r: (r.output / "manifest.json").write_text("{"), "missing or damaged"),
        (lambda r: write(r.output / "data/stray.parquet", {"x": [1]}), "not in the manifest"),
        (lambda r: write(r.output / "data/.copy.parquet", {"x": [1]}), "not in the manifest"),
        (lambda r: write(r.source / "part-0.parquet", {"x": [1]}), "has changed since the run"),
        (lambda r: write(r.source / "part-1.parquet", {"x": [1]}), "is new since the run"),
        (lambda r: shutil.rmtree(r.source), "--no-input"),
        (lambda r: forge(r.output, "data", "y", [4, 5, 60]), "'y' differs from the input"),
        (lambda r: forge(r.output, "data", "x", [1.0, 2.5, 3.0]), "not the values in the audit"),
        (lambda r: forge(r.output, "audit", "value_float", [2.5]), "not the values in the audit"),
        (lambda r: forge(r.output, "audit", "was", ["NaN"]), "'x' differs from the input"),
        (lambda r: forge(r.output, "audit", "action", ["unfilled"]), "calls unfilled have a value"),
        (lambda r: forge(r.output, "audit", "row", [50]), "count different edits"),
    ],
)
def test_verify_finds(ran, harm, message):
    assert imp.verify(ran.output)
    harm(ran)
    verdict = imp.verify(ran.output)
    assert not verdict.ok
    assert message in " ".join(verdict.problems)


def test_an_output_and_its_input_may_move(ran, tmp_path):
    shutil.move(ran.source, tmp_path / "there")
    shutil.move(ran.output, tmp_path / "here")
    assert imp.verify(tmp_path / "here", input=tmp_path / "there").compared == 1
    assert imp.verify(tmp_path / "here", with_input=False).ok


def test_restore_needs_the_output_alone_and_overwrites_nothing(run, tmp_path, tiny_splits):
    table = tables.mixed_table(800)
    steps = [
        {"method": "drop_columns", "columns": ["tags", "z"]},
        {"method": "drop_rows", "columns": "y"},
        {"method": "median", "indicator": True},
    ]
    ran = run(table[:700], table[700:], recipe={"steps": steps})
    shutil.rmtree(ran.source)
    imp.restore(ran.output, tmp_path / "back")
    restored = tables.read(tmp_path / "back")
    assert restored.schema.equals(table.schema)
    assert (repr(restored.to_pylist()), restored.schema.metadata) == (
        repr(table.to_pylist()),
        table.schema.metadata,
    )
    with pytest.raises(imp.InputError, match="is not empty"):
        imp.restore(ran.output, tmp_path / "back")

    (ran.output / "removed/rows/part-1.parquet").unlink()
    with pytest.raises(imp.CheckError, match="is missing"):
        imp.restore(ran.output, tmp_path / "again")
    assert not list((tmp_path / "again").rglob("*"))


def test_a_key_finds_its_fills_in_python_and_in_sql(ran):
    (record,) = ran.audit(key=8)
    donors = record["donors"]
    assert sorted((d["file"], d["row"]) for d in donors) == [
        ("part-0.parquet", 0),
        ("part-0.parquet", 2),
    ]
    assert (record["column"], record["value_float"], record["method"]) == ("x", 2, "knn")
    assert ran.audit(key=7) == []
    query = f"SELECT value_float, donors FROM '{ran.output}/audit/*.parquet' WHERE key.id = 8"
    assert duckdb.sql(query).fetchall() == [(2, donors)]
    with pytest.raises(imp.InputError, match="Did you mean 'x'"):
        ran.audit(column="X")


def test_verify_finds_replaced_rows_that_the_recipe_drops(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    files = [
        write(source / f"{p}.parquet", {"x": [1.0, None]}) for p in ("k=1/a", "k=1/b", "k=2/a")
    ]
    recipe = {"steps": ["mean"], "checks": {"replaced": "drop"}}
    imp.run(source, output, recipe=recipe, incremental=True)
    for file in files[1:]:
        file.unlink()
    assert imp.verify(output).problems == [
        "data/k=1/b.parquet holds 2 surplus rows: its file has left the input."
    ]
