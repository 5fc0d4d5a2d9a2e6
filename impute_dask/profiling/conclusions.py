"""A profile's findings with their advice, its verdict, and the values worth collecting."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np

from impute_dask.drawing.text import counted, percent
from impute_dask.errors import quoted_list
from impute_dask.io.manifest import Finding
from impute_dask.pipeline.findings import CAST_ADVICE, MOSTLY
from impute_dask.profiling.counts import MAX_ANALYSED, MAX_TRACKED
from impute_dask.profiling.measurements import (
    ColumnProfile,
    Measurements,
    MissingRate,
    systematic_rows,
)
from impute_dask.stats import significance

# Rules of thumb.
_RARE_CLASS = 0.2  # relative to the largest class
_MIN_EXCESS = 0.1  # of a partition's missing share over that of the rest
_NEARLY_ALL, _NEGLIGIBLE = 0.9, 0.001
_MAX_PRIORITIES, _MAX_PER_TOPIC = 5, 6
_UNOBSERVED = "no_event", "does_not_exist", "systematic"

CAVEAT = (
    "No test on the data can rule out that values are missing not at random, that is, because of "
    "what they would have been (high incomes withheld). Only knowing the source can."
)
_DEPENDENT = (
    "Gaps that depend on other columns",
    "Dropping these rows or filling with a mean would bias results. Use a method that learns from "
    "other columns.",
)
_KINDS = {
    "unmatched": ("Recipe values that match nothing", ""),
    "sentinel": (
        "Suspected sentinels",
        "It counts as a value, here and in a run, until the recipe lists it under "
        "`missing_values`.",
    ),
    "mistyped": ("Types that look wrong", CAST_ADVICE),
    "left_alone": ("Columns that cannot be known", ""),
    "no_event": ("Events that did not happen", ""),
    "does_not_exist": (
        "Values that seem not to exist",
        "A flag or a zero marks these rows. If they have no such value, do not fill it.",
    ),
    "systematic": (
        "Systematic gaps",
        "A fill there would be an extrapolation. Collect some values, or leave the gaps.",
    ),
    "together": (
        "Missing together",
        "They probably share a cause, such as an event that did not happen. If it did not, there "
        "is nothing to fill. They cannot predict each other's gaps.",
    ),
    "empty": ("Empty columns", ""),
    "mostly_absent": ("Mostly absent", ""),
    "partition": ("Partitions with unusually many gaps", "Find the cause before filling them."),
    "predictable": _DEPENDENT,
    "little": _DEPENDENT,
    "target": ("Missing labels", "A label is never filled. Drop these rows to train."),
    "imbalance": (
        "A rare class",
        "Weight the classes, or rebalance the training rows with `oversample` or `smote`.",
    ),
    "limit": ("Not everything was searched", ""),
}
"""The title and the advice of each kind of finding, in the order in which they are shown. Those
without advice here come with their own."""


class CollectionPriority(TypedDict):
    """Values that would be worth collecting."""

    column: str
    where: str | None
    cells: int
    why: str


class Topic(NamedTuple):
    """The first few findings of one kind, for display."""

    title: str
    alarm: bool
    messages: list[str]
    advice: str


def findings(profile: Measurements) -> list[Finding]:
    """Those that a run has too, and then what only the profile's own passes show. A column keeps
    the advice of its first finding, and later ones add none."""
    found = list(profile.shared_findings)
    known = {(finding["kind"], finding["columns"][0]) for finding in found}
    known |= {(kind, name) for k, name in known if k in _UNOBSERVED for kind in _UNOBSERVED}
    advised = {finding["columns"][0]: finding["advice"] for finding in found}
    rules = _sentinels, _mistyped, _systematic, _together, _partitions, _predictable, _target
    for finding in (finding for rule in (*rules, _limits) for finding in rule(profile)):
        names = finding["columns"]
        is_repeated = all((finding["kind"], name) in known for name in names)
        if is_repeated and (finding["alarm"] or finding["kind"] == "mistyped"):
            continue
        if earlier := {advised.get(name) for name in names} - {None, finding["advice"]}:
            finding["advice"] = advised[names[0]] if len(names) == len(earlier) == 1 else ""
        advised = dict.fromkeys(names if finding["advice"] else (), finding["advice"]) | advised
        found.append(finding)
    return found


def topics(findings: list[Finding]) -> Iterator[Topic]:
    """Each piece of advice is shown once: under its topic, or beside its column's first finding."""
    shown = {""}
    for kind, (title, advice) in _KINDS.items():
        if of_kind := [finding for finding in findings if finding["kind"] == kind]:
            is_common = all(finding["advice"] == advice for finding in of_kind)
            messages = []
            for finding in of_kind[:_MAX_PER_TOPIC]:
                is_new = not is_common and finding["advice"] not in shown
                messages.append(finding["message"] + f" {finding['advice']}" * is_new)
                shown.add(finding["advice"])
            if more := len(of_kind) - len(messages):
                messages.append(f"And {more:,} more, which --json lists.")
            yield Topic(title, of_kind[0]["alarm"], messages, advice * is_common)


def verdict(profile: Measurements, findings: list[Finding]) -> str:
    alarms = {finding["kind"] for finding in findings if finding["alarm"]}
    if alarms - {"sentinel"}:
        return "The gaps are not completely at random."
    if profile.missing:
        return "The gaps are consistent with being missing completely at random."
    return "No cell is null or NaN." if alarms else "Nothing is missing."


def describe_little_test(profile: Measurements) -> str:
    if (test := profile.little) is None:
        return "Little's test needs two numeric columns of 30 values or more, and gaps in one."
    sizes = ((0.5, "large"), (0.3, "medium"), (0.1, "small"), (0, "negligible"))
    size = next(word for least, word in sizes if test["effect"] >= least)
    p = "p < 0.00001" if test["p"] < 1e-5 else f"p = {test['p']:.2g}"
    return (
        f"Little's test on {len(test['columns'])} columns and {test['rows']:,} rows: chi-square "
        f"{test['statistic']:,.1f} on {test['degrees']:,.0f} degrees of freedom, {p}, effect size "
        f"{test['effect']:.2f} ({size})."
    )


def worth_collecting(profile: Measurements) -> list[CollectionPriority]:
    """Systematic gaps first. The rest are ranked by their number, times 1 - R²."""
    ranked: list[tuple[float, CollectionPriority]] = []
    gaps = {name: column["never_observed"] for name, column in profile.incomplete.items()}
    nonexistent = {name for name, gap in gaps.items() if gap and gap["does_not_exist"]}
    nonexistent.update(*(names for names in profile.missing_together if nonexistent & set(names)))
    for name, column in profile.incomplete.items():
        if (name in nonexistent and not gaps[name]) or column["missing_share"] == 1:
            continue
        cells, explained = column["missing"], column["explained"]
        if (systematic := gaps[name]) and not is_mostly_absent(profile, column):
            where, rows = systematic["where"], systematic["rows"]
            cells -= rows
            if not systematic["does_not_exist"]:
                why = "No row there has it, so even a small sample would show whether fills hold."
                priority = CollectionPriority(column=name, where=where, cells=rows, why=why)
                ranked.append((profile.rows + rows, priority))
        if cells > _NEGLIGIBLE * profile.rows:
            why = f"{percent(cells / profile.rows)} of the rows lack it"
            why += "." if explained is None else f"; other numbers explain {explained:.0%} of it."
            priority = CollectionPriority(column=name, where=None, cells=cells, why=why)
            ranked.append((cells * (1 - (explained or 0)), priority))
    return [priority for _, priority in sorted(ranked, key=lambda pair: -pair[0])[:_MAX_PRIORITIES]]


def is_mostly_absent(profile: Measurements, column: ColumnProfile) -> bool:
    """Whether it is mostly missing even outside its systematic gaps, but not empty."""
    systematic = systematic_rows(column)
    share = (column["missing"] - systematic) / max(profile.rows - systematic, 1)
    return column["missing_share"] < 1 and share > MOSTLY


def format_rate(rate: MissingRate) -> str:
    return f"{percent(rate['share'])} where {rate['where']}"


def _finding(kind: str, columns: list[str], message: str, alarm: bool = False) -> Finding:
    advice = _KINDS[kind][1]
    return {"kind": kind, "alarm": alarm, "columns": columns, "message": message, "advice": advice}


def _are(names: list[str]) -> str:
    return f"{quoted_list(names)} {'is' if len(names) == 1 else 'are'}"


def _is_nearly_all_systematic(column: ColumnProfile) -> bool:
    return systematic_rows(column) >= _NEARLY_ALL * column["missing"]


def _sentinels(profile: Measurements) -> Iterator[Finding]:
    by_value = defaultdict[tuple[bool, str], dict[str, int]](dict)
    for name, column in profile.columns.items():
        for sentinel in column["sentinels"]:
            by_value[sentinel["likely"], sentinel["value"]][name] = sentinel["cells"]
    for (likely, value), cells in sorted(by_value.items(), key=lambda item: not item[0][0]):
        verb, total = "looks like" if likely else "might be", counted(sum(cells.values()), "cell")
        message = f"{value!r} {verb} a code for a gap in {quoted_list(cells)} ({total})."
        yield _finding("sentinel", list(cells), message, alarm=likely)


def _mistyped(profile: Measurements) -> Iterator[Finding]:
    for what, names in profile.mistyped.items():
        yield _finding("mistyped", names, f"There seem to be {what} in {quoted_list(names)}.")


def _systematic(profile: Measurements) -> Iterator[Finding]:
    by_rows = defaultdict[tuple[str, str, int], list[str]](list)
    for name, column in profile.incomplete.items():
        if gaps := column["never_observed"]:
            kind = "does_not_exist" if gaps["does_not_exist"] else "systematic"
            by_rows[kind, gaps["where"], gaps["rows"]].append(name)
    for (kind, where, rows), names in by_rows.items():
        message = f"{_are(names)} never observed where {where} ({counted(rows, 'row')})."
        yield _finding(kind, names, message, alarm=True)


def _together(profile: Measurements) -> Iterator[Finding]:
    for names in profile.missing_together:
        message = f"{quoted_list(names, 8)} tend to be missing together."
        yield _finding("together", names, message, alarm=True)


def _partitions(profile: Measurements) -> Iterator[Finding]:
    if len(profile.partitions) < 2:
        return
    rows = np.array([partition["rows"] for partition in profile.partitions])
    for name, column in list(profile.incomplete.items())[:MAX_TRACKED]:
        missing, overall = column["missing"], column["missing"] / profile.rows
        # If the recipe confines the column to some rows, a partition's rows are the wrong base.
        if column["missing_share"] != overall or _is_nearly_all_systematic(column):
            continue
        gaps = np.array([partition["columns"].get(name, 0) for partition in profile.partitions])
        excess = gaps / rows - (missing - gaps) / (profile.rows - rows)
        differs = significance.is_uneven(gaps, rows, missing, profile.rows, len(rows) * MAX_TRACKED)
        is_systematic = (gaps == rows) & bool(column["never_observed"])
        if len(outliers := np.flatnonzero(differs & (excess >= _MIN_EXCESS) & ~is_systematic)):
            worst = outliers[excess[outliers].argmax()]
            message = (
                f"{name!r} is {percent(gaps[worst] / rows[worst])} missing in "
                f"{profile.partitions[worst]['name']}, against {percent(overall)} overall."
            )
            if len(outliers) > 1:
                message += f" It is also high in {counted(len(outliers) - 1, 'other partition')}."
            yield _finding("partition", [name], message, alarm=True)


def _predictable(profile: Measurements) -> Iterator[Finding]:
    best = {
        name: column["predictors"][0]
        for name, column in profile.incomplete.items()
        if column["predictors"] and not _is_nearly_all_systematic(column)
    }
    for name in sorted(best, key=lambda n: -best[n]["strength"] * profile.columns[n]["missing"]):
        high, low = best[name]["highest"], format_rate(best[name]["lowest"])
        message = f"{name!r} is {percent(high['share'])} missing where {high['where']}, and {low}."
        yield _finding("predictable", [name], message, alarm=True)
    if not best and profile.little and profile.little["rejects"] and not any(_systematic(profile)):
        message = "Rows with gaps differ from the others, by Little's test."
        yield _finding("little", profile.little["columns"], message, alarm=True)


def _target(profile: Measurements) -> Iterator[Finding]:
    if (target := profile.target) is None:
        return
    name, classes = target["column"], target["classes"]
    if target["missing"]:
        message = f"The target {name!r} is missing in {counted(target['missing'], 'row')}."
        yield _finding("target", [name], message)
    if classes and classes[-1]["rows"] < _RARE_CLASS * classes[0]["rows"]:
        message = f"Only {percent(classes[-1]['share'])} of labels are {classes[-1]['value']!r}."
        yield _finding("imbalance", [name], message)


def _limits(profile: Measurements) -> Iterator[Finding]:
    if len(profile.incomplete) > MAX_ANALYSED:
        message = (
            f"Of {len(profile.incomplete):,} columns with gaps, the {MAX_ANALYSED} with most were "
            "searched for predictors, shared gaps and cut-off dates."
        )
        yield _finding("limit", [], message)
