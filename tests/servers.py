"""Real servers on loopback, each in processes of its own."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack

import pytest

from tests.support import ROOT


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {condition}"
        time.sleep(0.05)
    return outcome


def answers(url):
    try:
        with urllib.request.urlopen(url, timeout=2):
            return True
    except OSError:
        return False


def find_program(name):
    """A program on PATH, or one that `.ci/run` installed. Only outside CI may it be absent."""
    path = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"]])
    if (program := shutil.which(name, path=path)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return program


class Processes(ExitStack):
    """Kills what it started. Output goes to a log in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def start(self, *arguments, **environment):
        log = self.enter_context((self.folder / "log.txt").open("ab"))
        process = subprocess.Popen(
            list(map(str, arguments)),
            stdout=log,
            stderr=log,
            cwd=self.folder,
            env=os.environ | environment,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process


class DaskCluster(Processes):
    def __enter__(self):
        port = free_port()
        self.address, self.workers = f"tcp://127.0.0.1:{port}", []
        self.start(
            *(sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1"),
            *("--port", port, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
        )
        return self

    def add_workers(self, count, threads=1, **environment):
        from distributed import Client

        for _ in range(count):
            worker = self.start(
                *(sys.executable, "-m", "distributed.cli.dask_worker", self.address),
                *("--host", "127.0.0.1", "--nthreads", threads, "--no-nanny", "--no-dashboard"),
                *("--dashboard-address", "127.0.0.1:0", "--memory-limit", "4GB"),
                **environment,
            )
            self.workers.append(worker)
        with Client(self.address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(sum(w.poll() is None for w in self.workers), timeout=120)


class S3Server(Processes):
    url = "s3://bucket"

    def __enter__(self):
        self.port = free_port()
        self.environment = {
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
        }
        self.boot()
        return self

    def boot(self):
        minio = find_program("minio")
        self.process = self.start(
            *(minio, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"),
            MINIO_ROOT_USER=self.environment["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=self.environment["AWS_SECRET_ACCESS_KEY"],
            MINIO_BROWSER="off",
            MINIO_UPDATE="off",
            MINIO_CI_CD="1",
        )
        wait_until(lambda: answers(f"http://127.0.0.1:{self.port}/minio/health/cluster"))

    def create_bucket(self):
        import s3fs

        # fsspec keeps its clients, and an earlier test's would point at another server.
        s3fs.S3FileSystem.clear_instance_cache()
        self.fs = s3fs.S3FileSystem(use_listings_cache=False)
        self.fs.mkdir(self.url)
