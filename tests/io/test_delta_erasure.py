import shutil

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from impute_dask.io import delta
from impute_dask.io.location import Local
from tests.io.delta_support import Lake


def with_secret(place):
    """A table that has the secret in data files, statistics, partition values and a predicate."""
    lake = Lake(place, k=pa.string())
    for i, path in enumerate(["k=a/1", "k=a/2", "k=SECRET/1", "k=SECRET/2", "k=b/1", "k=b/2"]):
        lake.put(path, pa.table({"id": [i], "name": ["SECRET" if 0 < i < 4 else "other"]}))
    lake.mirror()
    lake.table().alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    lake.table().update({"name": "name"}, predicate="name = 'SECRET'")
    lake.table().optimize.compact()
    lake.table().create_checkpoint()
    assert lake.foreign_change() is None
    lake.drop("k=a/2").drop("k=SECRET/1").drop("k=SECRET/2").manifest["erased"] = "forget"
    return lake


def traces(lake):
    def text(path):
        content = (lake.root / path).read()
        is_parquet = content.startswith(b"PAR1")
        return repr(pq.read_table(pa.BufferReader(content)).to_pylist() if is_parquet else content)

    return [path for path in lake.root.files() if "SECRET" in path + text(path)]


def check_erasure(lake):
    metadata = str(lake.table().metadata())
    assert traces(lake)
    assert "may still hold" in lake.problems()[-1]
    assert lake.mirror()
    assert (traces(lake), lake.ids(), str(lake.table().metadata())) == ([], [0, 4, 5], metadata)


def test_erasure_leaves_no_trace_and_happens_once(tmp_path):
    check_erasure(lake := with_secret(tmp_path))
    assert not list((tmp_path / "delta").rglob("*SECRET*"))
    assert pl.read_delta(lake.root.url)["id"].sort().to_list() == [0, 4, 5]
    lake.table().alter.set_table_description("later")
    lake.expire_log()
    assert lake.foreign_change() is None
    purged = lake.table().version()
    lake.drop("k=a/1").mirror()
    assert lake.ids(purged) == [0, 4, 5]


def test_after_a_crash_at_any_write_the_table_is_whole_and_the_next_call_finishes(tmp_path):
    class Crash(BaseException):
        pass

    original = with_secret(tmp_path / "original")
    for step in range(100):
        lake = Lake(shutil.copytree(original.output.url, tmp_path / str(step)))
        lake.manifest, left = original.manifest, iter(range(step))

        def failing(method, left=left):
            def call(*arguments):
                if next(left, None) is None:
                    raise Crash
                return method(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("create", "write", "duplicate", "unlink"):
                patch.setattr(Local, name, failing(getattr(Local, name)))
            try:
                delta.mirror(lake.output, lake.manifest)
                break
            except Crash:
                pass
        assert lake.ids() in ([0, 1, 2, 3, 4, 5], [0, 4, 5])
        assert lake.foreign_change() is None
        lake.mirror()
        assert (traces(lake), lake.ids()) == ([], [0, 4, 5])
    assert 10 < step < 99


def test_erasure_on_s3(s3):
    check_erasure(with_secret(f"{s3.url}/erased"))
