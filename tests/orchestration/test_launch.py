import errno
import json
import os
from dataclasses import replace

import pyarrow as pa
import pytest

import impute_dask as imp
from impute_dask.engine import EngineOptions
from impute_dask.pipeline import run as pipeline
from impute_dask.pipeline.job import Job, MethodSpec, Reprocess
from impute_dask.pipeline.plan.binding import ModelBinder
from impute_dask.progress import ProgressCallback
from tests.orchestration.support import land
from tests.servers import free_port
from tests.support import command

pytestmark = pytest.mark.xdist_group("prefect")

CLUSTER = EngineOptions(None, "2GB", "tls://127.0.0.1:9", 7, dashboard=True)


@pytest.mark.parametrize(
    "options",
    [
        {
            "method_spec": MethodSpec("knn", ("k=3",), target="y", seed=0, imputations=2),
            "overwrite": True,
        },
        {
            "method_spec": MethodSpec(model="/m"),
            "incremental": True,
            "accept": ("day=5",),
            "delta": False,
        },
        {
            "method_spec": MethodSpec(recipe="/r.yaml"),
            "reprocess": Reprocess("day=1", "day=2", True),
        },
        {"reprocess": Reprocess(refit=True, fit_from="day=7")},
        {"incremental": True, "delta": True, "engine": EngineOptions(3, dashboard=True)},
    ],
)
def test_a_flow_carries_every_option(launch, monkeypatch, options):
    def arrive(job, callback):
        raise imp.InputError(job)

    monkeypatch.setattr(launch.flows, "run_job", arrive)
    job = replace(Job("/in", "/out", engine=CLUSTER), **options)
    with pytest.raises(imp.InputError) as arrived:
        launch.run(job)
    assert arrived.value.args == (job,)


def test_a_false_draw_leaves_a_flow_the_default_method(launch, tmp_path):
    job = Job(land(tmp_path / "in", 1), tmp_path / "out", MethodSpec(options=["draw=false"]))
    assert launch.run(job).manifest["steps"][0]["method"] == "auto"


def test_fit_reprocess_and_imputations_come_back_as_they_do_without_prefect(launch, tmp_path):
    source = land(tmp_path / "in", 1)
    fitted = launch.fit(Job(tmp_path / "in", tmp_path / "model", MethodSpec("median")))
    land(source.parent.parent, 2)
    launch.run(Job(tmp_path / "in", tmp_path / "days", MethodSpec(model=fitted)))
    again = launch.run(Job(tmp_path / "in", tmp_path / "days", reprocess=Reprocess("day=2")))
    assert (again.counts["files_written"], again.counts["files"]) == (1, 2)
    drawn = launch.run(Job(source, tmp_path / "drawn", MethodSpec(imputations=2)))
    assert [result.counts["filled"] for result in drawn] == [30, 30]


@pytest.mark.parametrize(
    ("error", "failures", "attempts", "succeeds"),
    [
        (OSError(errno.EIO, "The store is down"), 2, 3, True),
        (imp.ImputeError("The cluster has done no work"), 5, 3, False),
        (imp.InputError("Bad input"), 1, 1, False),
        (imp.CheckError("A check failed"), 1, 1, False),
        (PermissionError(errno.EACCES, "Refused"), 1, 1, False),
    ],
)
def test_only_transient_errors_are_retried(
    launch, monkeypatch, tmp_path, error, failures, attempts, succeeds
):
    tried, discover = [], ModelBinder.open_files

    def flaky(*arguments):
        tried.append(arguments)
        if len(tried) <= failures:
            raise error
        return discover(*arguments)

    monkeypatch.setattr(ModelBinder, "open_files", flaky)
    state = launch.flows.impute(
        *(str(land(tmp_path / "in", 1)), str(tmp_path / "out"), "mean"),
        **{"engine": {"dashboard": False}, "retries": 2, "retry_delay": 0, "return_state": True},
    )
    assert (len(tried), state.is_completed()) == (attempts, succeeds)
    assert (tmp_path / "out" / "data").exists() == succeeds


def test_a_scheduler_that_does_not_answer_may_come_back(tmp_path):
    from impute_dask.orchestration.runner import is_retryable

    absent = EngineOptions(scheduler=f"tcp://127.0.0.1:{free_port()}", stall_timeout=1)
    job = Job(land(tmp_path / "in", 1), tmp_path / "out", engine=absent)
    with pytest.raises(imp.InputError, match="Cannot connect") as failure:
        pipeline.run(job, ProgressCallback())
    assert is_retryable(failure.value)


def test_credentials_are_refused_before_prefect_hears_of_them(launch, prefect):
    for job in (
        Job("s3://key:hunter2@bucket/in", "/out"),
        Job("/in", "/out", engine=EngineOptions(scheduler="tls://me:hunter2@127.0.0.1:9")),
    ):
        with pytest.raises(imp.InputError, match="credentials"):
            launch.run(job)
    assert "hunter2" not in json.dumps(prefect.runs())


def test_a_server_that_refuses_us_is_named_with_the_remedy(launch):
    from prefect.settings import temporary_settings

    with (
        temporary_settings({"api.auth_string": "admin:wrong"}),
        pytest.raises(imp.InputError, match=r"401.*PREFECT_API_AUTH_STRING"),
    ):
        launch.run(Job("/in", "/out"))


def test_a_recipes_mistakes_give_exit_2_with_their_lines(prefect, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("steps:\n  - {method: knn, kk: 3}\n  - {method: mean, columns: [prize]}\n")
    source = land(tmp_path / "in", 1)
    done = prefect.command("run", source, tmp_path / "out", "--recipe", recipe, "--prefect")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("line 2, step 1, kk") == 1
    assert "line 3, step 2, columns: there is no column 'prize'" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_failed_check_gives_exit_3_and_one_json_document(prefect, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    land(source, 1)
    imp.run(source, output, method="mean", incremental=True)
    land(source, 2, price=pa.nulls(200, pa.float64()))
    done = prefect.command("run", source, output, "--incremental", "--json", "--prefect")
    assert (done.returncode, list(json.loads(done.stdout)["held"])) == (3, ["day=2"])
    assert "Traceback" not in done.stderr
    assert prefect.run_into(output)["state_type"] == "FAILED"


def test_the_demo_runs_on_a_server_of_its_own(prefect, tmp_path):
    done = command("demo", env=os.environ | prefect.unconfigured, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Before" in done.stdout
    assert not {"WARNING", "ERROR", "Traceback", "View"} & set(done.stderr.split())
    assert imp.verify(tmp_path / "demo-output").ok
    # It shares the database in PREFECT_HOME, and recorded everything before it ended.
    run = prefect.run_into(tmp_path / "demo-output")
    assert prefect.tasks(run)[-1] == ("Publish", "Completed")
    assert "Found 26,115 rows" in prefect.logs(run)
