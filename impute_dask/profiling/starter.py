"""A first recipe for a profiled table, with the reason for each choice."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from impute_dask import methods
from impute_dask.drawing.text import counted, percent
from impute_dask.errors import quoted_list
from impute_dask.profiling.facts import ColumnProfile, Facts
from impute_dask.profiling.findings import MOSTLY, Remark, unexplained_share

_LONGEST_PLAIN_KEY = 1_000
"""YAML needs a longer key marked with a question mark."""


def starter_recipe(facts: Facts, found: list[Remark], given: dict[str, Any]) -> str:
    """What the `given` recipe says stays, and the profile adds to it."""
    lines = [
        *_comment(f"A starter recipe for {facts.input.rpartition('/')[2]!r}. Read it, then run:"),
        "#   impute-dask run INPUT OUTPUT --recipe THIS_FILE",
    ]
    for setting, why in (
        ("key", "Names rows in the audit."),
        ("target", "The label: never filled."),
    ):
        if setting in given:
            lines += ["", f"# {why}", _entry(setting, given[setting])]
    for setting, body in (
        ("missing_values", _missing_values(facts, given.get("missing_values", {}))),
        ("columns", _rules(facts, given.get("columns", {}))),
        ("steps", _steps(facts, found, given)),
    ):
        if indented := [f"  {line}" for entry in body for line in entry.split("\n")]:
            is_empty = all(line.startswith("  #") for line in indented)
            lines += ["", f"{'# ' * is_empty}{setting}:", *indented]
    lines += ["", "# Checks stop a run before it publishes."]
    checks = _entry("checks", given.get("checks", {"max_filled": MOSTLY}))
    return "\n".join([*lines, checks if "checks" in given else f"# {checks}", ""])


def _missing_values(facts: Facts, given: dict[str, list[str]]) -> Iterator[str]:
    for name, column in facts.columns.items():
        values = list(given.get(name, []))
        for found in column["sentinels"]:
            said = f"{found['value']!r} in {counted(found['cells'], 'cell')} of {name!r}"
            doubt = "" if found["likely"] else " Add it only if it stands for a gap."
            yield from _comment(f"{said}: {found['why']}.{doubt}")
            values += [found["value"]] * found["likely"]
        if values:
            yield _entry(name, values)


def _rules(facts: Facts, given: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, column in facts.columns.items():
        rule: dict[str, Any] = given.get(name, {})
        if not rule and not column["left_alone"]:
            why, rule = _choice(facts, name, column)
            yield from _comment(why)
        if rule:
            yield _entry(name, rule)


def _choice(facts: Facts, name: str, column: ColumnProfile) -> tuple[str, dict[str, Any]]:
    """A column's rule, after the reason for it."""
    if column["missing_share"] < 1 and unexplained_share(facts, column) > MOSTLY:
        said = f"{percent(column['missing_share'])} missing, which often means there is no value."
        return f"{said} Remove this if values were lost.", {"fill": False}
    if (stretch := column["never_observed"]) is None:
        return "", {}
    said = f"never observed where {stretch['where']} ({counted(stretch['rows'], 'row')})"
    if stretch["elsewhere"]:
        why = "it seems not to exist" if stretch["does_not_exist"] else "a fill would be a guess"
        return f"It is {said}: {why} there.", {"where": stretch["elsewhere"]}
    return f"{name!r} is {said}. Check in the report what became of these gaps.", {}


def _steps(facts: Facts, found: list[Remark], given: dict[str, Any]) -> Iterator[str]:
    if (steps := given["steps"]) != [{"method": methods.DEFAULT}]:
        yield "# As in the recipe that was given."
    elif predicted := [n for f in found if f["kind"] == "predictable" for n in f["columns"]]:
        yield from _comment(
            f"Other columns predict the gaps of {quoted_list(predicted)}, so a mean would be biased. "
            "Add `indicator: true` to let a later model see where the gaps were."
        )
    else:
        yield "# Learns each column from the others. `impute-dask evaluate` compares methods."
    yield from (f"- {_flow(step)}" for step in steps)
    if facts.missing_together:
        yield "# These go missing together. If there is no value to find, give them `fill: false`:"
        yield from (f"#   {quoted_list(names, 8)}" for names in facts.missing_together)
    alone = [f"{n!r} ({c['left_alone']})" for n, c in facts.holed.items() if c["left_alone"]]
    if alone:
        yield from _comment(
            f"Left as they are: {', '.join(alone[:20])}{', ...' * (len(alone) > 20)}."
        )
    if any(finding["kind"] == "imbalance" for finding in found):
        yield "# One class is rare. For training data only, rebalance in a last step:"
        yield "# - {method: oversample}"


def _comment(said: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(_printable(said), 94, break_on_hyphens=False)]


def _printable(text: str) -> str:
    """YAML refuses some characters and takes others for line breaks, even in a comment."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _entry(name: str, value: Any) -> str:
    key = _flow(name)
    return (
        f"{key}: {_flow(value)}" if len(key) < _LONGEST_PLAIN_KEY else f"? {key}\n: {_flow(value)}"
    )


def _flow(value: Any) -> str:
    """A value on one line of YAML."""
    if isinstance(value, dict):
        return f"{{{', '.join(_entry(*pair).replace(chr(10), ' ') for pair in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(r"-?\w[\w.]*", value, re.ASCII) and value.lower() != "null":
        return value
    return '"' + _printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'
