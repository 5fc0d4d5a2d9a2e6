"""Runs what the manual shows. `sh` blocks need servers or users' data, and are only parsed."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from typer.main import get_command

from impute_dask import recipe
from impute_dask.cli import app
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tutorial.md",
        "docs/python.md",
        "docs/recipes.md",
        "docs/multiple-imputation.md",
    ],
)
def test_the_commands_and_code_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    names, ran = {}, 0
    for language, code in blocks(ROOT / page):
        ran += language in ("bash", "python", "sql")
        if language == "bash":
            done = subprocess.run(["bash", "-e", "-c", code], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        elif language == "python":
            exec(code, names)
        elif language == "sql":
            assert duckdb.sql(code).fetchall()
        elif language == "yaml":
            recipe.from_yaml(code, page)[1].raise_any()
            if named := re.match(r"# (\S+\.yaml)", code):
                Path(named[1]).write_text(code)
    assert ran


def test_every_other_command_is_one_that_the_program_takes():
    shown = "\n".join(code for page in PAGES for kind, code in blocks(page) if kind == "sh")
    lines = re.findall(r"^impute-dask (.*)", shown.replace("\\\n", " "), re.MULTILINE)
    assert lines
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        get_command(app).commands[name].make_context(name, arguments)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def test_the_method_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run python docs/generate.py"
