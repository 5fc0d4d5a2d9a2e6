import re

import pytest
from typer.main import get_command

from impute_dask.cli import app
from impute_dask.incremental.remedies import remedies_for

pytestmark = pytest.mark.xdist_group("prefect")


def wording(flow):
    from impute_dask.orchestration import flows
    from impute_dask.orchestration.wording import FormWording

    return FormWording(getattr(flows, flow).parameters.properties)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Add --overwrite to replace it.", "Use `overwrite` to replace it."),
        ("Give --method (with --set), or --model.", "Give `method` (with `options`), or `model`."),
        (
            "Raise --memory-limit, or add --no-delta.",
            "Raise `engine.memory_limit`, or use `delta: false`.",
        ),
        (
            "--fit-from: it's for `--refit`",
            "the reprocess flow's `fit_from`: it's for the reprocess flow's `refit`",
        ),
        (
            "Run impute-dask run '/a b' /c --incremental --accept 'c=St. Louis'",
            "Run the nightly flow (accept: 'c=St. Louis')",
        ),
        (
            "Use `reprocess --from d=1 --refit`.",
            "Use the reprocess flow (start: 'd=1', refit: true).",
        ),
    ],
)
def test_options_become_fields_and_commands_flows(message, shown):
    assert wording("nightly").text(message) == shown


@pytest.mark.parametrize(
    "message",
    [
        "There is no column '--seed', nor \"it's --model\", in /a--model/k=--seed.",
        "Erase it: impute-dask forget /out --partition day=1",
        "`impute-dask profile --write-recipe` writes one.",
    ],
)
def test_users_names_and_commands_without_a_flow_stay(message):
    assert wording("nightly").text(message) == message


@pytest.mark.parametrize(("name", "flow"), [("run", "impute"), ("reprocess",) * 2, ("fit",) * 2])
def test_every_option_of_a_command_has_its_field(name, flow):
    options = get_command(app).commands[name].params
    flags = [flag for option in options for flag in option.opts if flag.startswith("--")]
    left = re.findall(r"--[\w-]+", wording(flow).text(", ".join(flags)))
    assert set(left) <= {"--dry-run", "--json", "--prefect"}


def test_remedies_name_the_flow_and_its_fields():
    def commands(**hold):
        remedies = remedies_for(
            "day=3", {"checks": [{"check": "outage"}], "files": {}} | hold, "/in", "/out"
        )
        return [wording("nightly").command(remedy.command) for remedy in remedies[1:]]

    assert commands(release="accept") == ["run the nightly flow (accept: 'day=3')"]
    assert commands(release="refit", files={"day=3/a": {"copy": {}}}) == [
        "run the reprocess flow (refit: true, accept: 'day=3', no start or end)",
        "impute-dask forget /out --partition held/day=3",
    ]
