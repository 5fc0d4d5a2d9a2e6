import json
import os
import stat
import subprocess

import pytest
from ruamel.yaml import YAML

from tests.servers import find_program
from tests.support import snapshot

pytestmark = pytest.mark.xdist_group("prefect")


def compose(folder, *arguments):
    return subprocess.run(
        [find_program("docker-compose"), *arguments],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder)},
        capture_output=True,
        text=True,
    )


def test_the_compose_file_validates_and_publishes_no_scheduler_port(deploy):
    checked = compose(deploy, "config", "-q")
    assert (checked.returncode, checked.stderr) == (0, "")
    services = json.loads(compose(deploy, "config", "--format", "json").stdout)["services"]
    ports = {(p["host_ip"], p["target"]) for s in services.values() for p in s.get("ports", [])}
    assert ports == {("127.0.0.1", 4200), ("127.0.0.1", 8787), ("127.0.0.1", 9000)}
    password = services["prefect-server"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"]
    assert password == services["prefect-worker"]["environment"]["PREFECT_API_AUTH_STRING"]
    assert len(password) > 32


def test_there_is_no_default_password(deploy):
    checked = compose(deploy, "--env-file", os.devnull, "config", "-q")
    assert checked.returncode != 0
    assert "run make-secrets.sh" in checked.stderr


def test_secrets_are_private_and_made_only_once(deploy):
    before = snapshot(deploy)
    subprocess.run(["sh", deploy / "make-secrets.sh"], check=True)
    assert snapshot(deploy) == before
    assert [stat.S_IMODE((deploy / p).stat().st_mode) for p in (".env", "tls")] == [0o600, 0o700]


def test_kubernetes_runs_the_same_roles_as_compose_inside_the_cluster(deploy):
    yaml = YAML(typ="safe", pure=True)
    services = yaml.load(deploy / "compose.yaml")["services"]
    project = yaml.load(deploy / "kustomization.yaml")
    cluster, driver, _ = (yaml.load(deploy / path)["spec"] for path in project["resources"])
    assert cluster["scheduler"]["service"]["type"] == "ClusterIP"
    made = {own["name"] for own in project["configMapGenerator"] + project["secretGenerator"]}
    for role, pod in (
        ("dask-scheduler", cluster["scheduler"]["spec"]),
        ("dask-worker", cluster["worker"]["spec"]),
        ("prefect-worker", driver["template"]["spec"]),
    ):
        assert pod["containers"][0]["args"][:3] == services[role]["command"][:3]
        assert pod["securityContext"]["runAsNonRoot"]
        settings, tls = pod["volumes"]
        assert {settings["configMap"]["name"], tls["secret"]["secretName"]} == made
