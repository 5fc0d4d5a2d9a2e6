"""The tables of a run that the terminal, the report and the Prefect UI share."""

from collections.abc import Mapping
from typing import Any, cast

from impute_dask.drawing.figures import number, percent
from impute_dask.drawing.grid import Grid
from impute_dask.storage.output.manifest import ColumnEntry, Head, Manifest, Outcome

_MOST_OUTCOMES = 5


def fills(columns: Mapping[str, ColumnEntry]) -> Grid:
    rows = [
        [
            name,
            c["kind"] if c["why"] == "its type" else f"{c['kind']} ({c['why']})",
            c["missing"],
            c["filled"],
            "\n".join(
                _outcomes(c["fills"], True) + [f"dropped ({c['dropped']:,})"] * bool(c["dropped"])
            ),
            c["unfilled"],
            "\n".join(_outcomes(c["left"], False)),
        ]
        for name, c in columns.items()
    ]
    headings = ["column", "kind", "missing", "filled", "by", "left", "why"]
    return Grid(headings, rows, ["missing", "filled", "left"])


def _outcomes(outcomes: list[Outcome], with_method: bool) -> list[str]:
    lines = [
        ", ".join(filter(None, [part["method"] if with_method else None, part["reason"]]))
        + f" ({part['cells']:,})" * (len(outcomes) > 1)
        for part in outcomes[:_MOST_OUTCOMES]
    ]
    rest = sum(part["cells"] for part in outcomes[_MOST_OUTCOMES:])
    return lines + [f"others ({rest:,})"] * bool(rest)


def scores(manifest: Head, step: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The held-out error of each column that the step filled; after a mere fit, of all."""
    found, columns = step.get("held_out", {}), cast(Manifest, manifest).get("columns")
    if columns is None:
        return dict(found)
    return {
        name: found[name]
        for name, column in columns.items()
        if name in found and any(part["method"] == step["method"] for part in column["fills"])
    }


def held_out(manifest: Head) -> Grid:
    rows = [
        [
            name,
            step["step"],
            step.get("chosen", {}).get(name, step["method"]),
            number(score["error"]),
            f"{score['relative']:.2f}",
            score["cells"],
        ]
        for step in manifest["steps"]
        for name, score in scores(manifest, step).items()
    ]
    figures = ["error to expect", "against mean or mode", "cells hidden"]
    return Grid(["column", "step", "model", *figures], rows, ["step", *figures])


def shifts(manifest: Head, most: int) -> Grid:
    """The columns that dropping rows moved most."""
    found = [(s["step"], *pair) for s in manifest["steps"] for pair in s.get("shifts", {}).items()]
    rows = [
        [name, step, f"share of {s['level']!r}", percent(s["before"]), percent(s["after"])]
        if "level" in s
        else [
            name,
            step,
            f"mean, by {s['shift']:+.2f} standard deviations",
            number(s["before"]),
            number(s["after"]),
        ]
        for step, name, s in sorted(found, key=lambda item: -abs(item[2]["shift"]))[:most]
        if s["shift"]
    ]
    return Grid(
        ["column", "step", "dropping rows moved", "before", "after"], rows, ["before", "after"]
    )


def changed_columns(manifest: Manifest) -> dict[str, list[str]]:
    changed = {
        "Dropped columns": manifest["dropped_columns"],
        "Added columns": manifest["added_columns"],
        "Widened to one schema": list(manifest["widened_columns"]),
    }
    return {title: names for title, names in changed.items() if names}
