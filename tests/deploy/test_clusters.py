import shutil
import sys
import urllib.error
import urllib.request

import dask
import distributed
import numpy as np
import psutil
import pyarrow as pa
import pytest
from ruamel.yaml import YAML

import impute_dask as imp
from impute_dask.engine import EngineOptions, open_engine
from impute_dask.pipeline.job import Job, MethodSpec
from impute_dask.pipeline.run import run_job
from impute_dask.progress import ProgressCallback
from impute_dask.testing import tables
from tests.servers import DaskCluster, free_port
from tests.support import ROOT, snapshot, write

pytestmark = pytest.mark.xdist_group("prefect")


@pytest.fixture
def source(tmp_path):
    rng = np.random.default_rng(0)
    for part in range(24):
        x = rng.normal(size=300)
        columns = {"x": x, "y": 2 * x + rng.normal(size=300)}
        holed = {name: pa.array(v, mask=rng.random(300) < 0.1) for name, v in columns.items()}
        write(tmp_path / "in" / f"part-{part}.parquet", holed)
    return tmp_path / "in"


class TlsCluster(DaskCluster):
    """Under the settings of deploy/dask.yaml."""

    def __init__(self, folder, deploy):
        super().__init__(folder)
        self.settings = folder / "dask.yaml"
        text = (deploy / "dask.yaml").read_text()
        self.settings.write_text(text.replace("/etc/dask-tls", str(deploy / "tls")))

    def start(self, *arguments, **environment):
        return super().start(*arguments, **environment, DASK_CONFIG=str(self.settings))

    def __enter__(self):
        port = free_port()
        self.address, self.workers = f"tls://127.0.0.1:{port}", []
        self.start(
            *(sys.executable, "-m", "dask", "scheduler", "--protocol", "tls", "--port", port),
            *("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
        )
        return self

    def trusted(self):
        settings = YAML(typ="safe", pure=True).load(self.settings)["distributed"]["comm"]
        merged = dask.config.merge(distributed.config["distributed"]["comm"], settings)
        return dask.config.set({"distributed.comm": merged})


class Upheaval(ProgressCallback):
    """Adds a worker before the fit, and kills the first in the middle of the filling."""

    def __init__(self, cluster):
        self.cluster, self.now = cluster, None

    def stage(self, name, work):
        self.now = name
        if name == "Profile":
            self.cluster.add_workers(1)
        return work()

    def progress(self, label, done, total):
        if self.now == "Fill" and 0 < done < total:
            self.cluster.workers[0].kill()


def test_a_tls_cluster_that_shares_only_s3_outlives_its_first_worker(
    deploy, s3, source, tmp_path, tiny_splits
):
    expected = tables.read(imp.run(source, tmp_path / "local", method="mice").data)
    s3.fs.put(str(source), f"{s3.url}/in", recursive=True)
    shutil.rmtree(source)
    with TlsCluster(tmp_path / "cluster", deploy) as cluster:
        with cluster.trusted():
            cluster.add_workers(1)
            callback = Upheaval(cluster)
            engine = EngineOptions(scheduler=cluster.address)
            run_job(Job(f"{s3.url}/in", f"{s3.url}/out", MethodSpec("mice"), engine), callback)
        assert [worker.poll() for worker in cluster.workers] == [-9, None]

        for address in (cluster.address, cluster.address.replace("tls", "tcp")):
            with pytest.raises(imp.InputError, match="Cannot connect"):
                open_engine(EngineOptions(scheduler=address, stall_timeout=1), print).__enter__()

    assert imp.verify(f"{s3.url}/out").ok
    s3.fs.get(f"{s3.url}/out/data", str(tmp_path / "fetched"), recursive=True)
    found = tables.read(tmp_path / "fetched")
    for name in ("x", "y"):
        np.testing.assert_allclose(found[name], expected[name], equal_nan=False)


def _other_install(folder, kind):
    """The environment of a process that has another version of the package, or none."""
    package = folder / "impute_dask"
    if kind == "none":
        package.mkdir(parents=True)
        (package / "__init__.py").write_text("raise ModuleNotFoundError('no impute_dask')")
    else:
        shutil.copytree(ROOT / "impute_dask", package)
        (package / "version.py").write_text(f"__version__ = {kind!r}")
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    ("kind", "said"), [("0.0.1", "has impute-dask 0.0.1, and this"), ("none", "has no impute-dask")]
)
def test_a_worker_without_this_version_is_refused_whenever_it_joins(source, tmp_path, kind, said):
    with DaskCluster(tmp_path / "cluster") as cluster:
        cluster.add_workers(1)

        class Swapping(ProgressCallback):
            def stage(self, name, work):
                if name == "Fill":
                    cluster.add_workers(1, **_other_install(tmp_path / "other", kind))
                    cluster.workers[0].kill()
                return work()

        job = Job(
            source, tmp_path / "out", MethodSpec("mean"), EngineOptions(scheduler=cluster.address)
        )
        with pytest.raises(imp.InputError, match=said):
            run_job(job, Swapping())
        assert snapshot(tmp_path / "out") == {}

        untouched = ProgressCallback()
        untouched.stage = lambda name, work: pytest.fail(f"{name} has started")
        with pytest.raises(imp.InputError, match=rf"Worker tcp://127.0.0.1:\d+ {said}"):
            run_job(job, untouched)


def test_the_dashboard_of_a_local_run_shows_charts_on_loopback_and_takes_no_work():
    def listening():
        sockets = psutil.Process().net_connections()
        return {own.laddr for own in sockets if own.status == psutil.CONN_LISTEN}

    before = listening()
    with open_engine(EngineOptions(dashboard=True), lambda *_: None) as engine:
        assert engine.reduce(abs, sum, range(-20, 0), "Adding") == 210
        assert engine.client.scheduler.address.startswith("inproc://127.0.0.1/")
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        with urllib.request.urlopen(engine.dashboard) as page:
            assert b"Dask Diagnostic UI" in page.read()
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(engine.dashboard.replace("status", "info/main/logs.html"))
    assert listening() == before
