"""The sentences and tables about a run that the terminal, the report and the Prefect UI share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from impute_dask.drawing.text import Grid, counted, minute, number, percent
from impute_dask.errors import quoted_list
from impute_dask.incremental.remedies import Remedy, remedies_for
from impute_dask.io.manifest import ColumnEntry, Manifest, ManifestHeader, Outcome, RunRecord
from impute_dask.table.batch import Basis

IDLE = "Nothing has changed, so nothing was written."
RELATIONS = "Every observed row keeps these, and so do the fills."
_MAX_OUTCOMES = 5


def fills(columns: Mapping[str, ColumnEntry]) -> Grid:
    rows = [
        [
            name,
            c["kind"] if c["why"] == Basis.TYPE else f"{c['kind']} ({c['why']})",
            c["missing"],
            c["filled"],
            _outcomes(c["fills"], with_method=True, dropped=c["dropped"]),
            c["unfilled"],
            _outcomes(c["left"], with_method=False),
        ]
        for name, c in columns.items()
    ]
    headings = ["column", "kind", "missing", "filled", "by", "left", "why"]
    return Grid(headings, rows, ["missing", "filled", "left"])


def scores(manifest: ManifestHeader, step: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The held-out error of each column that the step filled; of all, if the run only fitted."""
    errors, columns = step.get("held_out", {}), cast(Manifest, manifest).get("columns")
    if columns is None:
        return dict(errors)
    return {
        name: errors[name]
        for name, column in columns.items()
        if name in errors and any(part["method"] == step["method"] for part in column["fills"])
    }


def held_out(manifest: ManifestHeader) -> Grid:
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


def shifts(manifest: ManifestHeader, most: int) -> Grid:
    """The columns whose distribution was shifted most by dropping rows."""
    moved = [(s["step"], *pair) for s in manifest["steps"] for pair in s.get("shifts", {}).items()]
    rows = []
    show: Callable[[float], str]
    for step, name, s in sorted(moved, key=lambda item: -abs(item[2]["shift"]))[:most]:
        if "level" in s:
            what, show = f"share of {s['level']!r}", percent
        else:
            what, show = f"mean, by {s['shift']:+.2f} standard deviations", number
        if s["shift"]:
            rows.append([name, step, what, show(s["before"]), show(s["after"])])
    figures = ["before", "after"]
    return Grid(["column", "step", "dropping rows moved", *figures], rows, figures)


def changed_columns(manifest: Manifest) -> dict[str, list[str]]:
    changed = {
        "Dropped columns": manifest["dropped_columns"],
        "Added columns": manifest["added_columns"],
        "Widened to one schema": list(manifest["widened_columns"]),
    }
    return {title: names for title, names in changed.items() if names}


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


def wrote_all_files(manifest: Manifest, record: RunRecord | None) -> bool:
    """Whether the run wrote every file, so that the output's figures are its own."""
    return record is not None and 0 < record["files"] == manifest["counts"]["files"]


def headline(manifest: Manifest, record: RunRecord | None) -> str:
    """The figures of this run alone. `record` is None if it committed nothing."""
    if record is None:
        return IDLE
    sentences = []
    if wrote_all_files(manifest, record):
        sentences.append(totals(manifest))
    elif record["files"]:
        sentences.append(f"{_filled(record['filled'], record['missing'], record['rows'])}.")
    if record["rows_removed"]:
        sentences.append(f"Removed or replaced {counted(record['rows_removed'], 'earlier row')}.")
    if record["fitted"] and record["command"] != "run" and manifest["commit"] > 1:
        sentences.append("Fitted a new model.")
    return " ".join(sentences) or "No rows were written."


def totals(manifest: Manifest) -> str:
    """The figures of the whole output."""
    counts = manifest["counts"]
    text = _filled(counts["filled"], counts["missing"], counts["rows_in"])
    for verb in ("dropped", "added"):
        text += f"; {verb} {counted(rows, 'row')}" if (rows := counts[f"{verb}_rows"]) else ""
    return f"{text}."


def partitions(record: RunRecord | None, most: int) -> Iterator[str]:
    """A sentence for each kind of change to partitions, naming up to `most` of them."""
    if record is None:
        return
    for verb, names in (
        ("Wrote", record["written"]),
        ("Removed files from", record["removed"]),
        ("Accepted", record["accepted"]),
    ):
        if names:
            yield f"{verb} {format_partitions(names, most)}"


def format_partitions(names: list[str], most: int) -> str:
    """List partitions. Of many, the first few and the last are the most informative."""
    count = counted(len(names), "file" if all(".parq" in name for name in names) else "partition")
    if len(names) <= most:
        return f"{count}: {quoted_list(names, most)}."
    return f"{count}: {quoted_list(names[: most - 1], most)}, ..., {names[-1]!r}."


def brief(manifest: Manifest, record: RunRecord | None) -> str:
    """A one-line summary of the run and the open holds."""
    held = (
        [f"Holding back {format_partitions(list(manifest['held']), 3)}"] if manifest["held"] else []
    )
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
            [check["message"] for check in hold["checks"]],
            remedies_for(partition, hold, manifest["input"], output),
        )
        for partition, hold in ranked
    ]


def last_change(manifest: Manifest) -> str:
    run, finished = manifest["last_run"]["run"], minute(manifest["last_run"]["finished"])
    return f"The output was last changed at {finished} UTC, by run {run}."


def _outcomes(outcomes: list[Outcome], with_method: bool, dropped: int = 0) -> str:
    lines = [
        ", ".join(filter(None, [part["method"] if with_method else None, part["reason"]]))
        + f" ({part['cells']:,})" * (len(outcomes) > 1)
        for part in outcomes[:_MAX_OUTCOMES]
    ]
    rest = sum(part["cells"] for part in outcomes[_MAX_OUTCOMES:])
    lines += [f"{label} ({n:,})" for label, n in (("others", rest), ("dropped", dropped)) if n]
    return "\n".join(lines)


def _filled(filled: int, missing: int, rows: int) -> str:
    return f"Filled {filled:,} of {counted(missing, 'missing cell')} in {counted(rows, 'row')}"
