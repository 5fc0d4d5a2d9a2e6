import sys

import pytest
from ruamel.yaml import YAML

import impute_dask as imp
from tests.orchestration.support import EVERY_FEW_SECONDS, eventually, land, stop
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("prefect")


def test_a_cron_run_of_prefect_yaml_fires_on_the_compose_files_worker(prefect, tmp_path):
    yaml = YAML(typ="safe", pure=True)
    services = yaml.load(ROOT / "deploy" / "compose.yaml")["services"]
    project = yaml.load(ROOT / "deploy" / "prefect.yaml")
    land(tmp_path / "in", 1)
    here = {"input": str(tmp_path / "in"), "output": str(tmp_path / "out")}
    project["definitions"]["job"].update(here, engine={"dashboard": False})
    project["deployments"][0]["schedules"][0]["cron"] = EVERY_FEW_SECONDS
    for deployment in project["deployments"]:
        deployment["name"] = f"pooled-{deployment['name']}"
    yaml.dump(project, tmp_path / "prefect.yaml")

    worker, log = prefect.start(sys.executable, "-m", *services["prefect-worker"]["command"])
    eventually(lambda: prefect.api.get("/work_pools/impute-dask").is_success)
    deploying, message = prefect.start(
        *(sys.executable, "-m", *services["deployments"]["command"]),
        *("--prefect-file", tmp_path / "prefect.yaml"),
    )
    assert deploying.wait(300) == 0, message.read_text()
    run = prefect.ended(prefect.fired("nightly/pooled-sales"))
    stop(worker)

    assert run["state_type"] == "COMPLETED", log.read_text()
    assert (run["auto_scheduled"], run["work_pool_name"]) == (True, "impute-dask")
    assert len(imp.audit(tmp_path / "out")) == 30
    for name in ("reprocess/pooled-sales", "impute/pooled-any-dataset"):
        assert "input" in prefect.deployment(name)["parameter_openapi_schema"]["properties"]
