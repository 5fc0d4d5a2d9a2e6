import json
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.orchestration.support import Prefect, land
from tests.support import ROOT


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which the wheel is installed, without its dependencies."""
    folder = tmp_path_factory.mktemp("wheel")

    def python(*arguments):
        subprocess.run([sys.executable, "-m", *arguments], check=True, cwd=folder)

    python("build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    python("pip", "install", "--no-deps", "--no-index", "--target", "site", *folder.glob("*.whl"))
    return folder / "site"


@pytest.fixture(scope="session")
def prefect(tmp_path_factory, site):
    with Prefect(tmp_path_factory.mktemp("prefect"), site) as server:
        server.boot()
        yield server


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """Importing Prefect reads and creates its home folder, so tests import it only after this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect-home")))
        patch.delenv("PREFECT_API_URL", raising=False)
        yield


@pytest.fixture
def launch(prefect):
    """Runs flows in this process, on the shared server."""
    from prefect.settings import temporary_settings

    from impute_dask.orchestration import launch

    with temporary_settings({"api.url": f"{prefect.ui}/api", "api.auth_string": prefect.password}):
        yield launch


@pytest.fixture(scope="session")
def nights(prefect):
    """The run that the schedule fired, one with a late and a changed day, one with an outage."""
    trigger = {"type": "event", "posture": "Reactive", "expect": ["impute-dask.checks.failed"]}
    prefect.post("/automations/", name="alert", trigger=trigger, actions=[{"type": "do-nothing"}])
    land(prefect.source, 3)
    land(prefect.source, 1, rows=100)
    second = prefect.ended(prefect.submit("nightly/sales", engine={"dashboard": False}))
    land(prefect.source, 5, price=pa.nulls(200, pa.float64()))
    land(prefect.source, 6)
    third = prefect.ended(prefect.submit("nightly/sales"))
    manifest = json.loads((prefect.output / "manifest.json").read_text())
    return [prefect.first, second, third], manifest
