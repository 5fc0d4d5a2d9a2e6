import pytest

import impute_dask as imp
from impute_dask.io import location
from impute_dask.io.location import locate
from impute_dask.io.output import Lease
from impute_dask.testing import tables
from tests.support import command, snapshot


def download(s3, folder):
    root = locate(f"{s3.url}/{folder}")
    return {path: (root / path).read() for path in root.files()}


def test_input_output_and_models_on_s3(s3, tmp_path, tiny_splits, monkeypatch):
    monkeypatch.setattr(location, "_FETCH_WHOLE", 20_000)
    table, source = tables.mixed_table(), tmp_path / "in"
    tables.write(table[:500], source / "town=New York [1]")
    tables.write(table[500:], source / "town=a%2Fb")
    for path, content in snapshot(source).items():
        (locate(s3.url) / "in" / path).write(content)
    recipe = {"key": "id", "steps": [{"method": "median", "columns": "x", "by": "town"}, "knn"]}
    local = imp.run(source, tmp_path / "out", recipe=recipe)

    remote = imp.run(f"{s3.url}/in", f"{s3.url}/out", recipe=recipe)
    assert download(s3, "out/data") == snapshot(local.data)
    assert not imp.run(f"{s3.url}/in/", f"{s3.url}/out", recipe=recipe).changed
    assert imp.verify(remote.output).problems == []
    assert imp.audit(remote.output, column="y").drop_columns("run") == imp.audit(
        local.output, column="y"
    ).drop_columns("run")
    assert list(download(s3, "out/.impute-dask")) == ["journal/1.json", "manifest.json"]
    assert not any(
        s3.environment["AWS_SECRET_ACCESS_KEY"].encode() in c for c in download(s3, "out").values()
    )

    imp.fit(source, f"{s3.url}/model", recipe=recipe)
    applied = imp.run(
        f"{s3.url}/in/town=*/*.parquet", tmp_path / "applied", model=f"{s3.url}/model"
    )
    assert snapshot(applied.data) == snapshot(local.data)
    imp.restore(remote.output, tmp_path / "back")
    assert repr(tables.read(tmp_path / "back").to_pylist()) == repr(table.to_pylist())

    (locate(s3.url) / "in/town=a%2Fb").remove()
    imp.run(f"{s3.url}/in", f"{s3.url}/out", recipe=recipe)
    assert list(download(s3, "out/data")) == ["town=New York [1]/part-0.parquet"]


def test_one_writer_and_clear_errors_on_s3(s3, tmp_path, monkeypatch):
    source, output = tables.write(tables.mixed_table(30), tmp_path / "in"), locate(s3.url) / "out"
    assert [(output / ".once").create(content) for content in (b"a", b"b")] == [True, False]
    held = Lease(output / ".impute-dask/lease", output)
    held.acquire()
    with pytest.raises(imp.InputError, match="Another run is writing"):
        imp.run(source, output.url, method="mean")
    held.release()

    for arguments, message in (
        ((f"{s3.url}/nothing", tmp_path / "o"), "does not exist"),
        ((source, "s3://no-such-bucket/out"), "bucket does not exist"),
        (("s3://me:hunter2@bucket/in", tmp_path / "o"), "holds credentials"),
    ):
        done = command("run", *arguments, "--method", "mean")
        assert (done.returncode, message in done.stderr, "hunter2" in done.stderr) == (
            2,
            True,
            False,
        ), done.stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    done = command("run", output, tmp_path / "o", "--method", "mean")
    assert (done.returncode, "Access was refused" in done.stderr) == (2, True), done.stderr
