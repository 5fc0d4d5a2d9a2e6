"""The tables of a run that the terminal, the report and the Prefect UI share.

What one run did and what is still held, in the words that every front uses.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from impute_dask.drawing.text import Grid, counted, minute, number, percent
from impute_dask.errors import quoted_list
from impute_dask.incremental.remedies import Remedy, way_out
from impute_dask.io.manifest import ColumnEntry, Head, Manifest, Outcome, RunRecord

_MAX_OUTCOMES = 5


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
        for part in outcomes[:_MAX_OUTCOMES]
    ]
    rest = sum(part["cells"] for part in outcomes[_MAX_OUTCOMES:])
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


IDLE = "Nothing has changed, so nothing was written."


class OpenHold(NamedTuple):
    partition: str
    run: str
    """The run that held it back."""
    is_new: bool
    reasons: list[str]
    remedies: list[Remedy]

    @property
    def title(self) -> str:
        if self.is_new:
            return f"Held back: {self.partition!r}"
        return f"Still held back: {self.partition!r}, since run {self.run}"


def is_whole(manifest: Manifest, record: RunRecord | None) -> bool:
    """Whether the run wrote every file, so that the output's figures are its own."""
    return record is not None and 0 < record["files"] == manifest["counts"]["files"]


def headline(manifest: Manifest, record: RunRecord | None) -> str:
    """The figures of this run alone. `record` is None if it committed nothing."""
    if record is None:
        return IDLE
    if is_whole(manifest, record):
        said = [totals(manifest)]
    elif record["files"]:
        said = [f"{_filled(record['filled'], record['missing'], record['rows'])}."]
    else:
        said = []
    if record["rows_removed"]:
        said.append(f"Removed or replaced {counted(record['rows_removed'], 'earlier row')}.")
    if record["fitted"] and record["command"] != "run" and manifest["commit"] > 1:
        said.append("Fitted a new model.")
    return " ".join(said) or "No rows were written."


def totals(manifest: Manifest) -> str:
    """The figures of the whole output."""
    counts = manifest["counts"]
    said = _filled(counts["filled"], counts["missing"], counts["rows_in"])
    for verb in ("dropped", "added"):
        said += f"; {verb} {counted(rows, 'row')}" if (rows := counts[f"{verb}_rows"]) else ""
    return f"{said}."


def _filled(filled: int, missing: int, rows: int) -> str:
    return f"Filled {filled:,} of {counted(missing, 'missing cell')} in {counted(rows, 'row')}"


def partitions(record: RunRecord | None, most: int) -> Iterator[str]:
    """A sentence for each thing that the run did to partitions, naming up to `most`."""
    if record is None:
        return
    for verb, names in (
        ("Wrote", record["written"]),
        ("Removed files from", record["removed"]),
        ("Accepted", record["accepted"]),
    ):
        if names:
            yield f"{verb} {named(names, most)}"


def named(names: list[str], most: int) -> str:
    """Of many partitions, the first and the last say most."""
    count = counted(len(names), "file" if all(".parq" in name for name in names) else "partition")
    if len(names) <= most:
        return f"{count}: {quoted_list(names, most)}."
    return f"{count}: {quoted_list(names[: most - 1], most)}, ..., {names[-1]!r}."


def brief(manifest: Manifest, record: RunRecord | None) -> str:
    """The whole story in one line."""
    held = [f"Holding back {named(list(manifest['held']), 3)}"] if manifest["held"] else []
    return " ".join([headline(manifest, record), *partitions(record, 3), *held])


def columns(manifest: Manifest, record: RunRecord) -> Grid:
    """The gaps in the rows that the run wrote, most first, beside those of the whole output."""
    rows = [
        [
            name,
            cells["missing"],
            cells["filled"],
            percent(cells["missing"] / (record["rows"] or 1)),
            percent(manifest["columns"][name]["missing"] / (manifest["counts"]["rows_in"] or 1)),
        ]
        for name, cells in sorted(record["columns"].items(), key=lambda item: -item[1]["missing"])
    ]
    figures = ["missing", "filled", "missing share", "in the whole output"]
    return Grid(["column", *figures], rows, figures)


def holds(manifest: Manifest, record: RunRecord | None, output: str) -> list[OpenHold]:
    """Every open hold: this run's before earlier ones, and those that only wait last."""
    new = set(record["held"] if record else ())
    ranked = sorted(
        manifest["held"].items(),
        key=lambda item: (item[1]["release"] == "wait", item[0] not in new),
    )
    return [
        OpenHold(
            partition,
            hold["run"],
            partition in new,
            [found["message"] for found in hold["checks"]],
            way_out(partition, hold, manifest["input"], output),
        )
        for partition, hold in ranked
    ]


def last_change(manifest: Manifest) -> str:
    record = manifest["last_run"]
    return (
        f"The output was last changed at {minute(record['finished'])} UTC, by run {record['run']}."
    )
