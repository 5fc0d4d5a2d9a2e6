import threading

import psutil
import pytest

import impute_dask as imp
from impute_dask.engine.base import parse_size
from impute_dask.io import dataset
from impute_dask.methods.mean import Mean
from impute_dask.pipeline.fit import shuffle
from impute_dask.testing import tables
from tests import servers
from tests.support import snapshot

STEPS = [
    {"method": "median", "columns": "price", "by": "region"},
    {"method": "locf", "columns": "count"},
    {"method": "drop_rows", "columns": "flag"},
    {"method": "knn", "columns": "y"},
    "mice",
]


def test_one_local_worker_and_a_cluster_write_the_same_bytes(scheduler, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "TASK_FILES", 1)
    monkeypatch.setattr(shuffle, "SHARE_BYTES", 2**12)
    source = tables.write(tables.mixed_table(), tmp_path / "in", cut_seed=3)
    recipe = {"key": "id", "steps": STEPS}
    alone = imp.run(source, tmp_path / "alone", recipe=recipe, workers=1)
    shared = imp.run(source, tmp_path / "shared", recipe=recipe, scheduler=scheduler)
    assert snapshot(shared.data) == snapshot(alone.data)
    assert shared.manifest["model"] == alone.manifest["model"]
    assert imp.verify(shared.output, scheduler=scheduler).problems == []


def test_workers_of_several_threads_write_the_same_bytes_too(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "TASK_FILES", 1)
    source = tables.write(tables.mixed_table(), tmp_path / "in", cut_seed=3)
    recipe = {"key": "id", "steps": STEPS}
    alone = imp.run(source, tmp_path / "alone", recipe=recipe, workers=1)
    with servers.DaskCluster(tmp_path / "cluster") as cluster:
        cluster.add_workers(2, threads=3)
        shared = imp.run(source, tmp_path / "shared", recipe=recipe, scheduler=cluster.address)
    assert snapshot(shared.data) == snapshot(alone.data)


def test_a_worker_tells_of_bad_input_in_the_same_words(scheduler, tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(imp.InputError, match=r"a\.parquet is truncated"):
        imp.run(tmp_path / "a.parquet", tmp_path / "out", scheduler=scheduler)


def test_a_local_run_listens_on_no_socket(run, monkeypatch, tiny_splits):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before, during, apply = listening(), [], Mean.apply
    monkeypatch.setattr(
        Mean, "apply", lambda *a: during.append((listening(), threading.get_ident())) or apply(*a)
    )
    run(*[tables.mixed_table(200)] * 4, method="mean", workers=2)
    assert all(sockets == before for sockets, _ in during)
    assert threading.get_ident() not in {thread for _, thread in during}


def test_an_unreachable_scheduler_is_an_error(run, monkeypatch):
    monkeypatch.setattr("impute_dask.engine.cluster._CONNECT_SECONDS", 0.3)
    with pytest.raises(imp.InputError, match="Cannot connect to a Dask scheduler"):
        run({"x": [1]}, scheduler=f"tcp://127.0.0.1:{servers.free_port()}")


def test_sizes():
    assert [parse_size(s) for s in ("2GB", "1.5 gib", "512M", 10**9)] == [
        2e9,
        1.5 * 2**30,
        512e6,
        1e9,
    ]
    for size in ("plenty", "4", "0GB"):
        with pytest.raises(imp.InputError, match="such as 2GB"):
            parse_size(size)
