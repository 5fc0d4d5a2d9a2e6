"""The example of docs/plugins.md, installed as a package would be."""

import re
import sys
import tomllib

import pytest

from impute_dask import methods
from impute_dask.errors import InputError
from impute_dask.testing import CHECKS
from tests import servers
from tests.support import ROOT, command

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("site")
    (site / "midrange.py").write_text(BLOCKS[0])
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    ((group, documented),) = tomllib.loads(BLOCKS[1])["project"]["entry-points"].items()

    def install(package="midrange", **points):
        (info := site / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        lines = (f"{name} = {value}\n" for name, value in (points or documented).items())
        (info / "entry_points.txt").write_text(f"[{group}]\n{''.join(lines)}")
        methods._plugins.cache_clear()

    yield install
    sys.modules.pop("midrange", None)
    methods._plugins.cache_clear()


@pytest.mark.parametrize("check", CHECKS)
def test_the_example_keeps_the_contract(install, check, tmp_path):
    install()
    check("midrange", tmp_path)


def test_it_runs_on_workers_and_from_a_saved_model(install, run, tmp_path):
    install()
    files = {"v": [0.0, None]}, {"v": [8.0, None]}
    (tmp_path / "dask").mkdir()
    with servers.DaskCluster(tmp_path / "dask") as cluster:
        cluster.add_workers(1)
        first = run(*files, method="midrange", share=0.25, scheduler=cluster.address)
    assert first["v"] == [0, 2, 8, 2]
    done = command("run", first.source, tmp_path / "again", "--model", first.result.model)
    assert done.returncode == 0, done.stderr
    assert run(tmp_path / "again/data", method="drop_rows")["v"] == [0, 2, 8, 2]


def test_faulty_plugins_are_named_and_harm_no_other_method(install, run):
    install(mean="midrange:Midrange", gone="nowhere:Gone", other="midrange:Midrange", twice="a:A")
    install("rival", twice="b:B")
    table = {"v": [0.0, 0.0, 9.0, None]}
    assert run(table, method="mean")["v"][3] == 3
    for name, said in (
        ("gone", "cannot be loaded from nowhere:Gone"),
        ("other", "with name = 'other'"),
        ("twice", "Uninstall one"),
    ):
        with pytest.raises(InputError, match=said):
            run(table, method=name)
