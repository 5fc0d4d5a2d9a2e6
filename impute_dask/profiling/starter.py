"""A starter recipe for a profiled table, with a comment that explains each choice."""

import textwrap
from collections.abc import Iterator
from typing import Any

from impute_dask import methods
from impute_dask.drawing.text import counted, percent
from impute_dask.errors import quoted_list
from impute_dask.io.manifest import Finding
from impute_dask.pipeline.findings import MOSTLY
from impute_dask.profiling.conclusions import is_mostly_absent
from impute_dask.profiling.measurements import ColumnProfile, Measurements
from impute_dask.recipe.writing import entry, flow, printable

_COMMENTS = {"key": "Identifies rows in the audit log.", "target": "The label: never filled."}


def starter_recipe(profile: Measurements, findings: list[Finding], given: dict[str, Any]) -> str:
    """Keeps the settings of the `given` recipe, and adds what the profile suggests."""
    lines = [
        *_comment(f"A starter recipe for {profile.input.rpartition('/')[2]!r}. Read it, then run:"),
        "#   impute-dask run INPUT OUTPUT --recipe THIS_FILE",
    ]
    for setting, why in _COMMENTS.items():
        if setting in given:
            lines += ["", f"# {why}", entry(setting, given[setting])]
    for setting, body in (
        ("missing_values", _missing_values(profile, given.get("missing_values", {}))),
        ("columns", _rules(profile, given.get("columns", {}))),
        ("steps", _steps(profile, findings, given)),
    ):
        if indented := [f"  {line}" for part in body for line in part.split("\n")]:
            is_empty = all(line.startswith("  #") for line in indented)
            lines += ["", f"{'# ' * is_empty}{setting}:", *indented]
    lines += ["", "# Checks stop a run before it publishes."]
    checks = entry("checks", given.get("checks", {"max_filled": MOSTLY}))
    return "\n".join([*lines, checks if "checks" in given else f"# {checks}", ""])


def _missing_values(profile: Measurements, given: dict[str, list[str]]) -> Iterator[str]:
    for name, column in profile.columns.items():
        values = list(given.get(name, []))
        for sentinel in column["sentinels"]:
            text = f"{sentinel['value']!r} in {counted(sentinel['cells'], 'cell')} of {name!r}"
            caveat = "" if sentinel["likely"] else " Add it only if it stands for a gap."
            yield from _comment(f"{text}: {sentinel['why']}.{caveat}")
            values += [sentinel["value"]] * sentinel["likely"]
        if values or name in given:
            yield entry(name, values)


def _rules(profile: Measurements, given: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, column in profile.columns.items():
        rule: dict[str, Any] = given.get(name, {})
        if column["advice"]:
            said = (f["message"] for f in profile.shared_findings if f["columns"] == [name])
            yield from _comment(" ".join([*said, column["advice"]]))
        if not rule and not column["left_alone"]:
            why, rule = _suggested_rule(profile, name, column)
            yield from _comment("" if column["advice"] else why)
        if rule:
            yield entry(name, rule)


def _suggested_rule(
    profile: Measurements, name: str, column: ColumnProfile
) -> tuple[str, dict[str, Any]]:
    """The reason for a column's rule, and the rule."""
    if is_mostly_absent(profile, column):
        text = f"{percent(column['missing_share'])} missing, which often means there is no value."
        return f"{text} Remove this if values were lost.", {"fill": False}
    if (systematic := column["never_observed"]) is None:
        return "", {}
    text = f"never observed where {systematic['where']} ({counted(systematic['rows'], 'row')})"
    if systematic["elsewhere"]:
        why = "it seems not to exist" if systematic["does_not_exist"] else "a fill would be a guess"
        return f"It is {text}: {why} there.", {"where": systematic["elsewhere"]}
    return f"{name!r} is {text}. Check in the report what became of these gaps.", {}


def _steps(profile: Measurements, findings: list[Finding], given: dict[str, Any]) -> Iterator[str]:
    predicted = [f["columns"][0] for f in findings if f["kind"] == "predictable"]
    predicted = [name for name in predicted if not profile.columns[name]["advice"]]
    if (steps := given["steps"]) != [{"method": methods.DEFAULT}]:
        yield "# As in the recipe that was given."
    elif predicted:
        yield from _comment(
            f"Other columns predict the gaps of {quoted_list(predicted)}, so a mean would be "
            "biased. Add `indicator: true` to let a later model see where the gaps were."
        )
    else:
        yield "# Learns each column from the others. `impute-dask evaluate` compares methods."
    yield from (f"- {flow(step)}" for step in steps)
    if together := [f["columns"] for f in findings if f["kind"] == "together" and f["advice"]]:
        yield "# These are missing together. If the values do not exist, give them `fill: false`:"
        yield from (f"#   {quoted_list(names, 8)}" for names in together)
    if any(finding["kind"] == "imbalance" for finding in findings):
        yield "# One class is rare. For training data only, rebalance in a last step:"
        yield "# - {method: oversample}"


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), 94, break_on_hyphens=False)]
