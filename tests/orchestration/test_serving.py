import json
import stat
from datetime import datetime, timedelta

import httpx
import psutil
import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.testing import tables
from tests.orchestration.support import ODD, eventually, land, stop

pytestmark = pytest.mark.xdist_group("prefect")


def _server(prefect):
    processes = psutil.Process(prefect.process.pid).children()
    return next(process for process in processes if "hosting" in " ".join(process.cmdline()))


def test_a_cron_run_fires_from_the_wheel_and_tells_its_story(prefect):
    assert str(prefect.site / "impute_dask") in " ".join(_server(prefect).cmdline())
    run = prefect.first
    assert (run["auto_scheduled"], run["state_type"]) == (True, "COMPLETED")
    assert run["state"]["message"] == (
        "Filled 90 of 90 missing cells in 600 rows. Wrote 3 partitions: 'day=1', 'day=2', 'day=4'."
    )
    in_tokyo = datetime.fromisoformat(run["expected_start_time"]) + timedelta(hours=9)
    assert run["name"] == f"sales {in_tokyo:%Y-%m-%d %H:%M}"

    stages = ["Discover", "Profile", "Fit step 1: mice", "Fill", "Check", "Publish"]
    eventually(lambda: prefect.tasks(run) == [(name, "Completed") for name in stages])
    eventually(lambda: "Found 600 rows in 3 files" in prefect.logs(run))
    artifacts = prefect.artifacts(run)
    assert artifacts["progress"]["data"] == 100
    assert "(http://localhost:" in artifacts["dask-dashboard"]["data"]
    assert artifacts["checks"]["description"] == "Every check passed."
    fills, convergence = (json.loads(artifacts[kind]["data"]) for kind in ("fills", "convergence"))
    assert {row["column"]: row["filled now"] for row in fills} == {"price": 60, ODD: 30}
    assert {row["column"]: row["converged"] for row in convergence}[ODD] == "yes"
    eventually(lambda: prefect.events(run).keys() == {"checks.finished", "run.finished"})


def test_three_nights_with_a_late_partition_a_changed_one_and_an_outage(prefect, nights):
    runs, manifest = nights
    assert [run["state_type"] for run in runs] == ["COMPLETED", "COMPLETED", "FAILED"]
    made = {int(file["partition"]["day"]): file["run"] for file in manifest["files"]}
    order = sorted(set(made.values()))
    assert {day: order.index(run) + 1 for day, run in made.items()} == {
        1: 2,
        2: 1,
        3: 2,
        4: 1,
        6: 3,
    }
    assert {file["model"] for file in manifest["files"]} == {manifest["model"]}
    assert list(manifest["held"]) == ["day=5"]
    changed = tables.read(prefect.output / "data" / "day=1")
    assert (len(changed), changed["price"].null_count) == (100, 0)
    assert imp.verify(prefect.output).ok

    outage = runs[2]
    said = outage["state"]["message"]
    assert said.startswith("Filled 30 of 30 missing cells in 200 rows. Wrote 1 partition: 'day=6'.")
    assert "'price' is 100% missing" in said
    assert "--accept" not in said + prefect.logs(outage) + json.dumps(prefect.artifacts(outage))
    eventually(lambda: prefect.tasks(outage)[3:] == [("Check", "Failed"), ("Publish", "Completed")])
    (failed,) = eventually(lambda: prefect.events(outage).get("checks.failed"))["checks"]
    assert (failed["check"], failed["partition"]) == ("outage", "day=5")
    assert json.loads(prefect.artifacts(outage)["checks"]["data"])[0]["partition"] == "day=5"
    alerts = {"event": {"name": ["prefect.automation.triggered"]}}
    eventually(lambda: prefect.post("/events/filter", filter=alerts)["events"])
    for noise in ("Traceback", "NoneType", "Retry 1", "distributed.", prefect.password):
        assert noise not in prefect.logs(outage) + prefect.log.read_text()


def test_an_idle_night_says_so_and_shows_what_is_still_held(prefect, launch, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    land(source, 1)
    imp.run(source, output, method="mean", incremental=True)
    land(source, 2, price=pa.nulls(200, pa.float64()))
    with pytest.raises(imp.CheckError):
        imp.run(source, output, incremental=True)
    land(source, 3)
    imp.run(source, output, incremental=True)

    launch.flows.nightly(str(source), str(output), return_state=True)
    run = prefect.run_into(output)
    assert run["state"]["message"].startswith(
        "Nothing has changed, so nothing was written. Holding back 1 partition: 'day=2'."
    )
    artifacts = prefect.artifacts(run)
    assert artifacts.keys() == {"progress", "report", "holds", "trend", "checks"}
    (hold,) = json.loads(artifacts["holds"]["data"])
    assert "run the nightly flow (accept: 'day=2')" in hold["what to do"]
    assert eventually(lambda: prefect.events(run).get("partitions.held"))["held"] == ["day=2"]
    assert eventually(lambda: prefect.events(run).get("run.finished"))["this_run"] is None


def test_one_serve_runs_several_jobs_and_keeps_their_artifacts_apart(prefect, tmp_path):
    regions = ("east", "west")
    for region in regions:
        land(tmp_path / region / "in", 1)
        (tmp_path / f"{region}.yaml").write_text(
            f"input: {region}/in\noutput: {region}/filled\nmethod: mean\n"
            "engine: {dashboard: false}\n"
        )
    process, _ = prefect.serve(*(tmp_path / f"{region}.yaml" for region in regions))
    runs = [prefect.ended(prefect.submit(f"impute/{region}")) for region in regions]
    assert [run["state_type"] for run in runs] == ["COMPLETED"] * 2
    east, west = (prefect.artifacts(run).keys() for run in runs)
    assert "filled-fills" in east
    assert all(key.startswith("west-filled-") for key in west)
    assert stop(process) == 0


def test_an_output_keeps_its_artifact_keys_whoever_ran_last(prefect, launch, tmp_path):
    source, keys = str(land(tmp_path / "in", 1)), []
    for parent in "abab":
        output = tmp_path / parent / "twin"
        launch.flows.impute(source, str(output), "mean", engine={"dashboard": False})
        keys += [key for key in prefect.artifacts(prefect.run_into(output)) if "progress" in key]
    assert keys[:2] == keys[2:]
    assert keys[0] == "twin-progress" != keys[1]


def test_the_mistakes_of_all_job_files_come_at_once(tmp_path):
    from impute_dask.orchestration.serving import serve

    jobs = {"a": "name: b", "b": "", "c": "retries: -1"}
    for name, more in jobs.items():
        (tmp_path / f"{name}.yaml").write_text(f"input: in\noutput: {name}\n{more}")
    with pytest.raises(imp.InputError, match=r"(?s)both named 'b'.*line 3, retries"):
        serve([tmp_path / f"{name}.yaml" for name in jobs], None, pytest.fail)


def test_the_server_that_it_starts_is_closed_to_others(prefect):
    server = _server(prefect)
    listening = [c.laddr.ip for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"]
    assert prefect.password not in " ".join(server.cmdline())
    assert stat.S_IMODE(prefect.password_file.stat().st_mode) == 0o600

    url = f"{prefect.ui}/api/deployments/{prefect.first['deployment_id']}/create_flow_run"
    assert httpx.post(url, json={}, timeout=60).status_code == 401
    asking = {"Origin": "http://127.0.0.1:9", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in httpx.options(url, headers=asking).headers
    assert prefect.get("/admin/settings")["server"]["analytics_enabled"] is False


def test_the_form_turns_away_a_location_with_a_password(prefect):
    with pytest.raises(httpx.HTTPStatusError):
        prefect.submit("nightly/sales", input="s3://key:hunter2@bucket/sales")
    assert "hunter2" not in json.dumps(prefect.runs())


def test_a_job_cannot_take_the_name_of_another_that_is_served(launch, tmp_path):
    from impute_dask.orchestration.serving import serve

    (tmp_path / "sales.yaml").write_text("input: in\noutput: out\n")
    with pytest.raises(imp.InputError, match=r"served as reprocess/sales.*`name:`"):
        serve([tmp_path / "sales.yaml"], None, pytest.fail)


def test_an_input_that_is_not_there_is_told_at_once(launch, tmp_path):
    from impute_dask.orchestration.serving import serve

    def stop(said):
        raise InterruptedError(said)

    (tmp_path / "typo.yaml").write_text("input: sprak\noutput: out\n")
    with pytest.raises(InterruptedError, match=r"Warning: .*sprak does not exist"):
        serve([tmp_path / "typo.yaml"], None, stop)
