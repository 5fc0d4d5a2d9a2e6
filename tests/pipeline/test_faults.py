"""After any fault, data/ holds no broken file and a rerun gives the undisturbed output."""

import errno
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import impute_dask as imp
from impute_dask import retry
from impute_dask.io import dataset, files
from impute_dask.io import output as lease
from impute_dask.io.location import locate
from impute_dask.methods.median import Median
from impute_dask.pipeline.fill import tasks
from impute_dask.testing import tables
from tests import servers
from tests.support import ROOT, command, snapshot

ARGUMENTS = ["--method", "median", "--workers", "1"]


def saboteur(where, call, action, *arguments):
    line = [sys.executable, "-m", "tests.saboteur", where, call, action, "run", *arguments]
    return subprocess.Popen(
        list(map(str, line)), cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


class Scene:
    """An output of yesterday's input, and what an undisturbed run makes of today's."""

    def __init__(self, folder):
        self.source, self.output = folder / "in", folder / "out"
        tables.write(tables.mixed_table(300, seed=1), self.source, cut_seed=1)
        imp.run(self.source, self.output, method="median")
        self.old = snapshot(self.output)
        tables.write(tables.mixed_table(300, seed=2), self.source, cut_seed=2)
        (self.source / "part-12.parquet").unlink()
        imp.run(self.source, folder / "calm", method="median")
        self.new = snapshot(folder / "calm/data")
        self.audit = imp.audit(folder / "calm").drop_columns("run")

    def assert_no_broken_file(self):
        for path, content in snapshot(self.output / "data").items():
            assert content in (self.old.get(f"data/{path}"), self.new.get(path))

    def assert_recovered(self):
        assert snapshot(self.output / "data") == self.new
        assert imp.audit(self.output).drop_columns("run") == self.audit
        assert imp.verify(self.output).problems == []
        assert not (self.output / ".impute-dask/staging").exists()

    def rerun(self):
        imp.run(self.source, self.output, method="median")
        self.assert_recovered()


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "TASK_FILES", 1)
    return Scene(tmp_path)


@pytest.mark.parametrize(
    ("where", "call", "is_committed"),
    [
        ("io.dataset:inspect", 3, False),
        ("stats.summary:Summary.of", 40, False),
        ("methods.median:Median.fit", 1, False),
        ("io.location:Local.write", 1, False),
        ("io.files:Sink.write", 200, False),
        ("pipeline.check.checks:check_limits", 1, False),
        ("io.location:Local.create", 2, False),
        ("io.output:Output._roll_forward", 1, True),
        ("io.location:Local.move", 1, True),
        ("io.location:Local.move", 12, True),
        ("io.output:Lease.release", 1, None),
    ],
)
def test_the_driver_is_killed(scene, where, call, is_committed):
    driver = saboteur(where, call, "kill", scene.source, scene.output, *ARGUMENTS)
    streams = driver.communicate()
    assert driver.returncode == -signal.SIGKILL, streams
    scene.assert_no_broken_file()
    if is_committed:
        assert "interrupted" in imp.verify(scene.output).problems[0]
    elif is_committed is False:
        assert snapshot(scene.output) == scene.old
    scene.rerun()


def test_a_resumed_run_neither_fits_nor_fills_again(scene, monkeypatch):
    saboteur(
        "pipeline.fill.tasks:FillTask._fill", 9, "kill", scene.source, scene.output, *ARGUMENTS
    ).communicate()
    fill, filled = tasks.FillTask._fill, []
    monkeypatch.setattr(tasks.FillTask, "_fill", lambda *a: filled.append(1) or fill(*a))
    monkeypatch.setattr(Median, "fit", lambda *_: pytest.fail("it fitted again"))
    scene.rerun()
    assert len(filled) == 12 - 8


def test_the_very_first_run_is_killed_while_it_moves_files(scene, tmp_path):
    scene.output = tmp_path / "fresh"
    saboteur(
        "io.location:Local.move", 5, "kill", scene.source, scene.output, *ARGUMENTS
    ).communicate()
    scene.assert_no_broken_file()
    scene.rerun()


def test_of_two_runs_one_is_refused_and_a_stalled_one_loses_its_lease(scene, tmp_path, monkeypatch):
    flag = tmp_path / "waiting"
    first = saboteur(
        "pipeline.check.checks:check_limits",
        1,
        f"wait:{flag}",
        scene.source,
        scene.output,
        *ARGUMENTS,
    )
    try:
        servers.wait_until(flag.exists)
        with pytest.raises(imp.InputError, match=f"Another run is writing.*process {first.pid}"):
            imp.run(scene.source, scene.output, method="median")
        first.send_signal(signal.SIGSTOP)
        (held,) = (scene.output / ".impute-dask/lease").iterdir()
        held.write_text(json.dumps(json.loads(held.read_text()) | {"until": 0}))
        scene.rerun()
        after = snapshot(scene.output)
    finally:
        flag.unlink(missing_ok=True)
        first.send_signal(signal.SIGCONT)
        _, stderr = first.communicate()
    assert (first.returncode, "Another run took over" in stderr) == (1, True), stderr
    assert snapshot(scene.output) == after


def test_runs_that_start_together_leave_one_whole_output(scene):
    racers = [
        saboteur(
            "pipeline.check.checks:format_finding",
            0,
            "kill",
            scene.source,
            scene.output,
            *ARGUMENTS,
        )
        for _ in range(3)
    ]
    outcomes = [(racer.communicate()[1], racer.returncode) for racer in racers]
    assert all(code == 0 or "Another run is writing" in stderr for stderr, code in outcomes), (
        outcomes
    )
    scene.assert_recovered()


def test_a_live_lease_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    held = lease.Lease(locate(tmp_path), locate(tmp_path))
    held.acquire()
    first = json.loads((tmp_path / "1").read_text())["until"]
    assert servers.wait_until(lambda: json.loads((tmp_path / "1").read_text())["until"] > first)
    held.release()


def test_the_system_refuses_to_write_more(scene):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    done = command("run", scene.source, scene.output, *ARGUMENTS, preexec_fn=limit)
    assert (done.returncode, "disk is full" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )
    assert snapshot(scene.output) == scene.old
    scene.rerun()


@pytest.mark.parametrize(
    ("code", "attempts"), [(errno.ENOSPC, 1), (errno.EACCES, 1), (errno.EIO, 3)]
)
def test_transient_errors_are_retried_and_terminal_ones_are_not(scene, monkeypatch, code, attempts):
    write, failures = files.Sink.write, []

    def failing(sink, block):
        if "/files/" in sink.location.url and sink.size > 500 and len(failures) < 3:
            failures.append(code)
            raise OSError(code, "injected")
        return write(sink, block)

    with monkeypatch.context() as patch:
        patch.setattr(files.Sink, "write", failing)
        patch.setattr(retry, "WAITS", (0, 0, 0))
        if attempts == 1:
            with pytest.raises(OSError, match="injected"):
                imp.run(scene.source, scene.output, method="median", workers=1)
            assert snapshot(scene.output) == scene.old
        else:
            imp.run(scene.source, scene.output, method="median", workers=1)
    assert len(failures) == attempts
    scene.rerun()


def test_a_worker_is_killed_and_a_cluster_without_workers_gives_an_error(scene, tmp_path):
    with servers.DaskCluster(tmp_path / "dask") as cluster:
        preload = {
            "DASK_DISTRIBUTED__WORKER__PRELOAD": "['tests.saboteur']",
            "PYTHONPATH": str(ROOT),
        }
        cluster.add_workers(1, SABOTAGE="io.files:Sink.write 100 kill", **preload)
        arguments = "--method", "median", "--scheduler", cluster.address
        done = command("run", scene.source, scene.output, *arguments, "--stall-timeout", 3)
        assert cluster.workers[0].wait(10) == -signal.SIGKILL
        assert (done.returncode, "has done no work for 3 s" in done.stderr) == (1, True), (
            done.stderr
        )
        assert snapshot(scene.output) == scene.old

        cluster.add_workers(1, SABOTAGE="io.files:Sink.write 5 kill", **preload)
        cluster.add_workers(1)
        imp.run(scene.source, scene.output, method="median", scheduler=cluster.address)
        assert cluster.workers[1].poll() == -signal.SIGKILL
    scene.assert_recovered()


@pytest.mark.parametrize("where", ["pipeline.fill.tasks:FillTask._fill", "io.location:Remote.move"])
def test_the_s3_server_restarts(scene, s3, tmp_path, where):
    s3.fs.put(str(scene.source), f"{s3.url}/in", recursive=True)
    flag, output = tmp_path / "waiting", f"{s3.url}/out"
    driver = saboteur(where, 5, f"wait:{flag}", f"{s3.url}/in", output, *ARGUMENTS)
    servers.wait_until(lambda: flag.exists() or driver.poll() is not None)
    s3.process.kill()
    s3.process.wait()
    flag.unlink()
    s3.boot()
    stderr = driver.communicate()[1]
    assert driver.returncode == 0, stderr
    contents = s3.fs.cat(f"{output}/data", recursive=True, on_error="omit")
    assert {Path(path).name: content for path, content in contents.items()} == scene.new
    assert imp.verify(output).problems == []
