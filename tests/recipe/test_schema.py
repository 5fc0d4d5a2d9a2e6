import json
import re

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from impute_dask import demo
from tests.support import ROOT, command


@pytest.fixture(scope="module")
def validators():
    schemas = {what: json.loads(command("schema", what).stdout) for what in ("recipe", "job")}
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    return {what: Draft202012Validator(schema) for what, schema in schemas.items()}


def load(text):
    return YAML(typ="safe").load(text)


def test_our_own_recipes_and_jobs_are_valid(validators):
    shown = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)[1]
    conditions = "steps: [mean, {method: copy, columns: a, from: b, where: {c: {'>': 1}, d: [x]}}]"
    spans = "steps: [{method: locf, max_gap: 6}, {method: nocb, max_gap: 2h}]"
    for text in (shown, demo.RECIPE.read_text(), conditions, spans):
        validators["recipe"].validate(load(text))
    jobs = [job for path in (ROOT / "flows").rglob("*.yaml") if "input" in (job := load(path))]
    assert jobs
    for job in jobs:
        validators["job"].validate(job)


@pytest.mark.parametrize(
    "text",
    ["steps: [meen]", "steps: [{method: knn, kk: 3}]", "steps: [{method: constant}]", "keys: [a]"],
)
def test_mistakes_are_invalid(validators, text):
    assert not validators["recipe"].is_valid(load(text))
    assert not validators["job"].is_valid({"input": "a", "output": "b", "recipe": load(text)})
