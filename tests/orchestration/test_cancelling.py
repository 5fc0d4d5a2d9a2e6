import signal
import sys

import psutil
import pytest
from distributed import Client, Event

from tests.orchestration.support import eventually, land, stop
from tests.support import snapshot

pytestmark = pytest.mark.xdist_group("prefect")


@pytest.fixture
def busy(scheduler):
    """Counts the tasks that wait on a cluster whose every thread is taken."""
    with Client(scheduler, set_as_default=False) as client:
        gate = Event(client=client)
        blockers = [
            client.submit(Event.wait, gate, workers=[worker], pure=False)
            for worker in client.nthreads()
        ]

        def waiting():
            known = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            return known - len(blockers)

        eventually(lambda: all(client.processing().values()) and waiting() == 0)
        yield waiting
        gate.set()
        client.gather(blockers)


@pytest.mark.parametrize("started_by", ["serve", "the command line"])
def test_cancelling_stops_the_dask_work_and_publishes_nothing(
    prefect, scheduler, busy, tmp_path, started_by
):
    source, output = land(tmp_path / "in", 1), tmp_path / "out"
    if started_by == "serve":
        places = {"input": str(source), "output": str(output)}
        prefect.submit("nightly/sales", **places, engine={"scheduler": scheduler})
    else:
        process, log = prefect.start(
            *(sys.executable, "-m", "impute_dask", "run", source, output),
            *("--method", "mean", "--scheduler", scheduler, "--prefect"),
        )
    eventually(busy)
    run = prefect.run_into(output)
    eventually(lambda: " 0 of 1 tasks" in prefect.artifacts(run)["progress"]["description"])

    prefect.post(f"/flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
    assert prefect.ended(run)["state_type"] == "CANCELLED"
    eventually(lambda: not busy())
    assert snapshot(output) == {}
    if started_by != "serve":
        assert process.wait(120) == 1
        assert "Error: The run was cancelled" in log.read_text()


@pytest.mark.parametrize("by", ["SIGTERM", "Ctrl-C"])
def test_stopping_serve_on_a_configured_server_ends_its_run_and_pauses_its_schedule(
    prefect, scheduler, busy, tmp_path, by
):
    land(tmp_path / "in", 1)
    (tmp_path / "leap.yaml").write_text(
        "input: in\noutput: out\nmethod: mean\nschedule: {cron: 0 0 29 2 *}\n"
        f"engine: {{scheduler: '{scheduler}'}}\n"
    )
    process, log = prefect.serve(tmp_path / "leap.yaml")
    assert f"Prefect UI: {prefect.ui}\nPress" in log.read_text()
    assert not prefect.deployment("impute/leap")["paused"]
    run = prefect.submit("impute/leap")
    eventually(busy)

    if by == "Ctrl-C":  # a terminal sends it to the run's process too
        for each in (*psutil.Process(process.pid).children(), process):
            each.send_signal(signal.SIGINT)
    assert (process.wait(120) if by == "Ctrl-C" else stop(process)) == 0
    assert "Traceback" not in log.read_text()
    assert prefect.get(f"/flow_runs/{run['id']}")["state_type"] in ("CRASHED", "CANCELLED")
    assert prefect.deployment("impute/leap")["paused"]
    eventually(lambda: not busy())
    assert snapshot(tmp_path / "out") == {}
