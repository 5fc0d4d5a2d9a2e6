import json
import os
import pty
import subprocess
import sys

import pyarrow as pa
import pytest

from impute_dask import methods
from tests.support import COMMAND, ROOT, command, snapshot, write


@pytest.fixture
def source(tmp_path):
    columns = {"id": [1, 2, 3], "x": [1.0, None, 3.0], "shop_id": [None, 5, 6]}
    return write(tmp_path / "a.parquet", columns | {"[red]\x1b[2J": ["a", None, "a"]})


def test_the_summary_tells_what_was_filled_what_was_left_and_why(source, tmp_path):
    done = command("run", source, tmp_path / "out", "--method", "median")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["x", "number", "1", "1", "median", "0"] in rows
    assert ["shop_id", "identifier", "(its", "name)", "1", "0", "1", "an", "identifier"] in rows
    assert [r"[red]\x1b[2J", "category", "1", "1", "mode", "0"] in rows
    assert "  - {method: constant, columns: [shop_id], value: ...}" in done.stdout
    assert f"{tmp_path}/out/data" in done.stdout
    assert "\x1b" not in done.stdout


def test_each_command_prints_one_json_document(source, tmp_path):
    def document(*arguments, code=0):
        done = command(*arguments, "--json")
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    (recipe := tmp_path / "r.yaml").write_text("key: id\nsteps: [mean]")
    output = tmp_path / "out"
    assert (
        document("fit", source, tmp_path / "model", "--recipe", recipe)["steps"][0]["method"]
        == "mean"
    )
    assert document("run", source, output, "--model", tmp_path / "model", "--dry-run")["rows"] == 3
    assert document("run", source, output, "--model", tmp_path / "model")["counts"]["filled"] == 2
    (record,) = document("audit", output, "--key", 2, "--column", "x")["records"]
    assert (record["value"], record["method"], record["key"]) == (2, "mean", {"id": 2})
    assert document("verify", output)["ok"]
    assert command("restore", output, tmp_path / "back").returncode == 0
    assert document("verify", output, "--input", tmp_path / "back", code=3)["problems"]
    assert [method["name"] for method in document("methods")["methods"]] == methods.names()
    assert {"name": "k", "default": "5"}.items() <= next(
        o for o in document("methods", "KNN")["options"] if o["name"] == "k"
    ).items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nowhere out", "nowhere does not exist"),
        ("run table.csv out", "COPY (FROM 'table.csv') TO 'table.parquet'"),
        ("run csvs out", "b.CSV is a CSV file"),
        ("run cut.parquet out", "cut.parquet is truncated"),
        ("run empty.parquet out", "empty.parquet is empty"),
        ("run a.parquet out --method mean --set columns=X", "no column 'X'. Did you mean 'x'?"),
        (
            "run a.parquet out --method constant --set value=3.2 --set columns=shop_id",
            "'shop_id': '3.2' is not a value of type int64",
        ),
        ("run a.parquet out --method mean --recipe r.yaml", "only one of"),
        ("run a.parquet out --recipe r.yaml", "r.yaml does not exist"),
        ("run a.parquet out --model csvs", "holds no model"),
        ("run a.parquet out --method knn --set k", "OPTION=VALUE"),
        ("run a.parquet out --method mean --imputations 3", "Nothing in 'mean' is random"),
        ("run a.parquet table.csv", "is a file"),
        ("reprocess a.parquet out", "holds no output to reprocess"),
        ("verify csvs", "no readable manifest.json"),
        ("methods knnn", "Did you mean 'knn'?"),
    ],
)
def test_bad_input_gives_exit_2_and_names_the_cause(source, tmp_path, arguments, message):
    (tmp_path / "csvs").mkdir()
    for name in ("table.csv", "csvs/b.CSV"):
        (tmp_path / name).write_text("x,y\n1,\n")
    (tmp_path / "cut.parquet").write_bytes(source.read_bytes()[:-20])
    (tmp_path / "empty.parquet").touch()
    done = command(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", ["--help", "run --help"])
def test_help_loads_no_heavy_library(arguments):
    line = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments.split()]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "pyarrow", "pandas", "dask", "prefect"}
    assert "pydantic" not in loaded or arguments != "--help"  # Typer loads it for a command


def test_long_work_draws_progress_bars_on_a_terminal(source, tmp_path):
    code = "from impute_dask.cli import main, terminal; terminal._QUIET_SECONDS = 0; main()"
    screen, terminal = pty.openpty()
    line = [sys.executable, "-c", code, "run", source, tmp_path / "out", "--method", "mean"]
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        line, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=terminal, env=environment, check=True
    )
    shown = os.read(screen, 2**16).decode(errors="ignore")
    assert "Filling" in shown
    assert "100%" in shown


def test_the_demo_replaces_no_output_of_a_user(run):
    ran = run({"x": [1, None]}, method="mean")
    before, done = snapshot(ran.output), command("demo", ran.output)
    assert (done.returncode, snapshot(ran.output)) == (2, before)
    assert "another run" in done.stderr


def test_commands_leave_pandas_unimported_and_take_nanoseconds_without_it(tmp_path):
    times = pa.array([1, 2, 3], pa.timestamp("ns"))
    columns = {"at": times, "end": times.take([0, None, 2]), "x": [1.0, None, 3.0]}
    source, output = write(tmp_path / "a.parquet", columns), tmp_path / "out"
    (tmp_path / "r.yaml").write_text("key: at\nsteps: [{method: median, columns: [end, x]}]")
    watched = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    for arguments in (
        ["profile", source],
        ["run", source, output, "--recipe", tmp_path / "r.yaml"],
        ["verify", output],
        ["audit", output, "--json"],
    ):
        done = command(*arguments, env=watched)
        assert (done.returncode, "pandas.core" in done.stderr) == (0, False), arguments
    assert json.loads(done.stdout)["records"][0]["value"].endswith("00:00:00.000000002")
