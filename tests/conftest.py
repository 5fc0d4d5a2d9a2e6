import os

# Everything that the tests start stays on loopback and reports to nobody.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
)

import pytest
from hypothesis import HealthCheck, settings

from impute_dask.io import dataset, inspection
from impute_dask.pipeline.fit import shuffle
from tests import servers
from tests.support import Runner, Warehouse

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def run(tmp_path):
    return Runner(tmp_path)


@pytest.fixture
def house(tmp_path):
    house = Warehouse(tmp_path)
    for day in (1, 2, 4):
        house.land(day)
    return house


@pytest.fixture
def tiny_splits(monkeypatch):
    """Small files take the paths of huge ones: streamed groups, shared files, spilled shuffles."""
    monkeypatch.setattr(inspection, "SPAN_BYTES", 2**13)
    monkeypatch.setattr(inspection, "GIANT_BYTES", 2**14)
    monkeypatch.setattr(dataset, "SPLIT_BYTES", 2**15)
    monkeypatch.setattr(dataset, "TASK_BYTES", 2**14)
    monkeypatch.setattr(shuffle, "SHARE_BYTES", 2**14)


@pytest.fixture(scope="session")
def scheduler(tmp_path_factory):
    """The address of a scheduler with two worker processes, each started by itself."""
    with servers.DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_workers(2)
        yield cluster.address


@pytest.fixture
def s3(tmp_path_factory, monkeypatch):
    """A real S3 server, with the environment pointing at it. `s3.url` is an empty bucket."""
    with servers.S3Server(tmp_path_factory.mktemp("s3")) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        server.create_bucket()
        yield server
