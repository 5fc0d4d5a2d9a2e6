"""A real Prefect server, as `impute-dask serve` starts it from an installed wheel."""

import os
import re
import signal
import sys
import time
from contextlib import ExitStack

import httpx
import numpy as np
import pyarrow as pa

from tests.servers import Processes, wait_until
from tests.support import command, write

EVERY_FEW_SECONDS = "* * * * * */3"
ODD = "<img src=x> [a](http://127.0.0.1:9) *b* | c"
"""A column name that is neither HTML nor Markdown."""
QUICK = {
    "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "1",
    "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "0.3",
}


def land(folder, day, rows=200, **replaced):
    rng = np.random.default_rng(day)
    x = rng.normal(size=rows)
    columns = {
        "price": pa.array(x, mask=np.arange(rows) % 10 == 0),
        ODD: pa.array(2 * x + rng.normal(size=rows), mask=np.arange(rows) % 20 == 1),
    }
    return write(folder / f"day={day}" / "part.parquet", columns | replaced)


def eventually(condition):
    """Asks seldom enough to leave the server time for its work."""
    return wait_until(lambda: condition() or time.sleep(0.2), 300)


class Patient(httpx.HTTPTransport):
    """Asks again, as Prefect's own client does, while the server says that SQLite is locked."""

    def handle_request(self, request):
        while (response := super().handle_request(request)).status_code == 503:
            response.close()
            time.sleep(0.2)
        return response


def stop(process):
    process.send_signal(signal.SIGTERM)
    return process.wait(120)


class Prefect(ExitStack):
    """Serves the nightly job `sales`. Its processes see the wheel, and not the checkout."""

    def __init__(self, folder, site):
        super().__init__()
        self.folder, self.site, self.started = folder, site, 0
        self.source, self.output = folder / "in", folder / "out"
        self.unconfigured = QUICK | {"PREFECT_HOME": str(folder / "home"), "PYTHONPATH": str(site)}

    def boot(self):
        for day in (1, 2, 4):
            land(self.source, day)
        (self.folder / "sales.yaml").write_text(
            "input: in\noutput: out\nincremental: true\nrecipe: {steps: [mice]}\n"
            f"schedule: {{cron: '{EVERY_FEW_SECONDS}', timezone: Asia/Tokyo}}\n"
        )
        self.environment = self.unconfigured
        self.process, self.log = self.serve(self.folder / "sales.yaml", "--port", 0)
        self.ui = re.search(r"Prefect UI: (\S+)", self.log.read_text())[1]
        self.password_file = self.folder / "home" / "impute-dask-password"
        self.password = self.password_file.read_text().strip()
        self.api = self.enter_context(
            httpx.Client(
                base_url=f"{self.ui}/api",
                auth=tuple(self.password.split(":")),
                timeout=60,
                transport=Patient(),
            )
        )
        self.environment = self.unconfigured | {
            "PREFECT_API_URL": f"{self.ui}/api",
            "PREFECT_API_AUTH_STRING": self.password,
        }
        self.first = self.ended(self.fired("nightly/sales"))

    def start(self, *arguments, **environment):
        """The process and its log."""
        self.started += 1
        processes = self.enter_context(Processes(self.folder / f"process-{self.started}"))
        process = processes.start(*arguments, **self.environment | environment)
        self.callback(stop, process)
        return process, processes.folder / "log.txt"

    def serve(self, *arguments):
        process, log = self.start(sys.executable, "-m", "impute_dask", "serve", *arguments)
        eventually(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process, log

    def command(self, *arguments, **environment):
        environment = os.environ | self.environment | environment
        return command(*arguments, env=environment, cwd=self.folder)

    def post(self, path, **body):
        return self.api.post(path, json=body).raise_for_status().json()

    def get(self, path):
        return self.api.get(path).raise_for_status().json()

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}")

    def runs(self, **conditions):
        return self.post("/flow_runs/filter", flow_runs=conditions, sort="EXPECTED_START_TIME_ASC")

    def fired(self, name):
        """The first run that the schedule starts. The schedule is then turned off."""
        deployment = self.deployment(name)
        own = {"deployment_id": {"any_": [deployment["id"]]}}
        begun = {"type": {"not_any_": ["SCHEDULED"]}}
        run = eventually(lambda: self.runs(**own, state=begun))[0]
        path = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
        self.api.patch(path, json={"active": False}).raise_for_status()
        return run

    def submit(self, name, **parameters):
        """As the form in the UI does."""
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.post(path, parameters=parameters)

    def ended(self, run):
        def final():
            found = self.get(f"/flow_runs/{run['id']}")
            return found["state_type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED") and found

        return eventually(final)

    def run_into(self, output):
        def found():
            return [run for run in self.runs() if run["parameters"].get("output") == str(output)]

        return eventually(found)[-1]

    def tasks(self, run):
        own = {"id": {"any_": [run["id"]]}}
        tasks = self.post("/task_runs/filter", flow_runs=own, sort="EXPECTED_START_TIME_ASC")
        return [(task["name"], task["state_name"]) for task in tasks]

    def logs(self, run):
        found = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
        return "\n".join(log["message"] for log in found)

    def artifacts(self, run):
        """By their kind, for a run into a folder named out."""
        found = self.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {re.sub(r"^(.*-out-[0-9a-f]{6}|out)-", "", a["key"]): a for a in found}

    def events(self, run):
        wanted = {
            "event": {"prefix": ["impute-dask."]},
            "related": {"id": [f"prefect.flow-run.{run['id']}"]},
        }
        found = self.post("/events/filter", filter=wanted)["events"]
        return {event["event"].removeprefix("impute-dask."): event["payload"] for event in found}
