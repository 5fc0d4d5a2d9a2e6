"""The server goes away once the commit is made."""

import json
import socket
import threading
from contextlib import suppress

import httpx
import pyarrow as pa
import pytest

import impute_dask as imp
from tests.orchestration.support import eventually, land

pytestmark = pytest.mark.xdist_group("prefect")


class Gate:
    """Forwards connections to the server, and drops them all while `is_down()`."""

    def __init__(self, port, is_down):
        self.port, self.is_down = port, is_down
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/api"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target):
        with source, suppress(OSError):
            while (data := source.recv(2**16)) and not self.is_down():
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def test_the_run_ends_as_it_would_and_the_next_one_delivers_its_events(prefect, launch, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    land(source, 1)
    imp.run(source, output, method="mean", incremental=True, delta=True)
    land(source, 2)
    land(source, 3, price=pa.nulls(200, pa.float64()))
    trigger = {
        "type": "event",
        "posture": "Reactive",
        "expect": ["impute-dask.checks.failed"],
        "match": {"prefect.resource.id": f"impute-dask.output.{output}"},
    }
    actions = [{"type": "do-nothing"}]
    alert = prefect.post("/automations/", name="late", trigger=trigger, actions=actions)

    gate = Gate(httpx.URL(prefect.ui).port, (output / "data" / "day=2").exists)
    with gate.listener:
        done = prefect.command(
            *("run", source, output, "--incremental", "--json", "--prefect"),
            PREFECT_API_URL=gate.url,
            PREFECT_CLIENT_MAX_RETRIES="1",
        )
    assert done.returncode == 3, done.stderr
    assert json.loads(done.stdout)["this_run"]["written"] == ["day=2"]
    assert "the next flow run on this output sends them" in done.stderr
    run = prefect.run_into(output)
    assert (run["state_type"], prefect.events(run)) == ("RUNNING", {})

    land(source, 4)
    launch.flows.nightly(str(source), str(output), engine={"dashboard": False})
    assert "Wrote 1 partition: 'day=2'" in prefect.ended(run)["state"]["message"]
    sent = {"checks.finished", "checks.failed", "partitions.held", "run.finished"}
    eventually(lambda: prefect.events(run).keys() == sent)
    fired = {
        "event": {"name": ["prefect.automation.triggered"]},
        "resource": {"id": [f"prefect.automation.{alert['id']}"]},
    }
    eventually(lambda: prefect.post("/events/filter", filter=fired)["events"])
    assert not list(output.glob(".impute-dask/outbox/*"))
    assert imp.verify(output).ok


def test_a_refused_artifact_costs_neither_the_run_nor_the_others(
    prefect, launch, tmp_path, monkeypatch
):
    from impute_dask.orchestration import runner

    def refuse(*_):
        httpx.Response(413, request=httpx.Request("POST", prefect.ui)).raise_for_status()

    monkeypatch.setattr(runner, "create_table_artifact", refuse)
    places = str(land(tmp_path / "in", 1)), str(tmp_path / "out")
    state = launch.flows.impute(*places, "mean", engine={"dashboard": False}, return_state=True)
    assert state.is_completed()
    run = prefect.run_into(tmp_path / "out")
    assert prefect.artifacts(run).keys() == {"progress", "report", "pictures"}
    eventually(lambda: prefect.events(run).keys() == {"checks.finished", "run.finished"})
