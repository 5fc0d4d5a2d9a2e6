import re

import jsonschema
import pytest
from ruamel.yaml import YAML

import impute_dask as imp
from impute_dask.recipe.jobfile import JobFile
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("prefect")


@pytest.fixture
def read(tmp_path):
    from impute_dask.orchestration import serving

    def read(text):
        (tmp_path / "job.yaml").write_text(text)
        return serving.deployments(tmp_path / "job.yaml")

    return read


def test_a_job_becomes_two_deployments_with_paths_relative_to_its_file(read, tmp_path):
    (tmp_path / "recipe.yaml").write_text("steps: [mean]")
    nightly, reprocess = read(
        "input: ../in\noutput: s3://bucket/out\nrecipe: recipe.yaml\nincremental: true\n"
        "schedule: {cron: 30 2 * * *, timezone: Europe/Berlin}\nengine: {workers: 3}\n"
        "reprocess: {refit: true, start: 2026-01-01, fit_from: 2025-10-01}\nretries: 5\n"
    )
    assert (nightly.full_name, reprocess.full_name) == ("nightly/job", "reprocess/job")
    shared = {
        "input": str(tmp_path.parent / "in"),
        "output": "s3://bucket/out",
        "recipe": str(tmp_path / "recipe.yaml"),
        "engine": {"workers": 3, "stall_timeout": 300, "dashboard": True},
        "retries": 5,
        "retry_delay": 60,
    }
    assert nightly.parameters == shared | {"overwrite": False}
    assert reprocess.parameters == shared | {
        "refit": True,
        "start": "2026-01-01",
        "fit_from": "2025-10-01",
    }
    (schedule,) = [entry.schedule for entry in nightly.schedules]
    assert (schedule.cron, schedule.timezone) == ("30 2 * * *", "Europe/Berlin")
    assert not reprocess.schedules


def test_a_schedule_may_be_its_cron_alone_and_a_method_may_have_options(read):
    job, _ = read("input: in\noutput: out\nschedule: 30 2 * * *\nmethod: knn:k=3\n")
    assert (job.schedules[0].schedule.cron, job.parameters["method"]) == ("30 2 * * *", "knn:k=3")


def test_a_recipe_given_as_a_job_is_told_apart(read):
    with pytest.raises(imp.RecipeError, match=r"is a recipe\. .* `recipe: job\.yaml`"):
        read("steps: [mean]")


def test_an_inline_recipe_reaches_the_flow_unchanged(read):
    from impute_dask.orchestration.flows import recipe_of
    from impute_dask.recipe import from_document, from_yaml

    recipe = (
        "{missing_values: {zip: [00123, no, 'null', '', 'a: b']}, checks: {max_filled: 0.3}, "
        "columns: {'1': {fill: false}}, steps: [{method: knn, k: 3, where: {married: true}}]}"
    )
    text = read(f"input: in\noutput: out\nrecipe: {recipe}")[0].parameters["recipe"]
    arrived, errors = from_document(recipe_of(text))
    assert (arrived, errors.found) == (from_yaml(recipe, "recipe")[0], {})


def test_all_mistakes_come_at_once_with_their_lines(read):
    with pytest.raises(imp.RecipeError) as failure:
        read(
            "inptu: in\n"
            "output: s3://key:hunter2@bucket/out\n"
            "model: saved\n"
            "recipe:\n"
            "  steps: [{method: knn, kk: 3}]\n"
            "schedule: {cron: 30 25 * * *, timezone: Berlin}\n"
            "engine: {worker: 2, memory_limit: lots}\n"
            "retries: -1\n"
            "name: a/b\n"
        )
    for message in (
        "`input` is required",
        "line 1, inptu: .* Did you mean 'input'",
        "line 2, output: .* credentials",
        "line 3, model: give only one",
        "line 5, recipe.steps.kk: .* Did you mean 'k'",
        "line 6, schedule.cron: .* no cron expression",
        "line 6, schedule.timezone: .* Did you mean 'Europe/Berlin'",
        "line 7, engine.worker: .* Did you mean 'workers'",
        "line 7, engine.memory_limit: .* such as 2GB",
        "line 8, retries",
        "line 9, name",
    ):
        assert re.search(message, str(failure.value))
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("recipe: absent.yaml", r"line 3, recipe: .*absent.yaml does not exist"),
        ("recipe: recipe.yaml", r"(?s)line 3, recipe: .*recipe.yaml.*line 2, step 1"),
        ("recipe: [mean]", r"line 3, recipe"),
        ("recipe: {steps: [mean], checks: 3}", r"line 3, recipe.checks"),
        ("schedule: nightly", r"line 3, schedule: 'nightly' is no cron expression"),
        ("method: knn:kk=3", r"line 3, method: kk: .* Did you mean 'k'"),
        ("method: knn\nk: 3", r"line 4, k: .* `method: knn:k=10`"),
        ("workers: 2", r"line 3, workers: .* belongs under `engine`"),
        ("target: y", r"line 3, target: .* belongs under `recipe`"),
        ("engine: {workers: 2, scheduler: 'tls://dask:8786'}", r"line 3, engine: `workers`"),
        ("reprocess: {fit_from: day=3}", r"line 3, reprocess: `fit_from` .* `refit: true`"),
        ("model: saved\nseed: 1", r"own target and seed"),
        ("method: mean\nimputations: 3", r"Nothing in 'mean' is random"),
    ],
)
def test_a_job_that_could_never_run_is_refused_before_it_is_scheduled(
    read, tmp_path, more, message
):
    (tmp_path / "recipe.yaml").write_text("steps:\n  - meen\n")
    with pytest.raises(imp.InputError, match=message):
        read(f"input: in\noutput: out\n{more}\n")


@pytest.mark.parametrize("name", ["impute", "nightly", "reprocess"])
def test_each_flow_has_an_entry_point_and_a_scheduled_example(name):
    from prefect.flows import load_flow_from_entrypoint

    from impute_dask.orchestration import serving

    example = ROOT / "flows" / f"{name}.yaml"
    assert name in [made.flow_name for made in serving.deployments(example) if made.schedules]
    jsonschema.validate(YAML(typ="safe").load(example), JobFile.model_json_schema())
    assert load_flow_from_entrypoint(f"{ROOT / 'flows' / 'imputation.py'}:{name}").name == name
