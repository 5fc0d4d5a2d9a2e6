"""Puts a profile's facts into words, with what to do about each."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from impute_dask.drawing.text import counted, percent
from impute_dask.errors import quoted_list
from impute_dask.pipeline.check.data_quality import CAST
from impute_dask.profiling.census import MAX_STUDIED
from impute_dask.profiling.facts import ColumnProfile, Facts
from impute_dask.profiling.whereabouts import MAX_TRACKED
from impute_dask.stats import significance

MOSTLY = 0.5
RARE_CLASS = 0.2
_UNEVEN = 0.1
_EXPLAINS_ALL = 0.9


class Remark(TypedDict):
    kind: str
    alarm: bool
    """Whether it shows hidden gaps, or gaps that are not completely at random."""
    columns: list[str]
    message: str
    advice: str


def _remark(kind: str, alarm: bool, columns: list[str], message: str, advice: str) -> Remark:
    return {"kind": kind, "alarm": alarm, "columns": columns, "message": message, "advice": advice}


def findings(facts: Facts) -> list[Remark]:
    searches = _sentinels, _mistyped, _stretches, _together, _absent, _partitions, _predicted
    return [found for search in (*searches, _label, _limits) for found in search(facts)]


def _are(names: list[str]) -> str:
    return f"{quoted_list(names)} {'is' if len(names) == 1 else 'are'}"


def _sentinels(facts: Facts) -> Iterator[Remark]:
    by_value: dict[tuple[bool, str], dict[str, int]] = {}
    for name, column in facts.columns.items():
        for found in column["sentinels"]:
            by_value.setdefault((found["likely"], found["value"]), {})[name] = found["cells"]
    for (likely, value), cells in sorted(by_value.items(), key=lambda item: not item[0][0]):
        yield _remark(
            "sentinel",
            likely,
            list(cells),
            f"{value!r} {'looks like' if likely else 'might be'} a code for a gap in "
            f"{quoted_list(cells)} ({counted(sum(cells.values()), 'cell')}).",
            "It counts as a value, here and in a run, until the recipe lists it under "
            "`missing_values`.",
        )


def _mistyped(facts: Facts) -> Iterator[Remark]:
    for what, names in facts.mistyped.items():
        said = f"There seem to be {what} in {quoted_list(names)}."
        yield _remark("mistyped", False, names, said, CAST)


def _stretches(facts: Facts) -> Iterator[Remark]:
    alike: dict[tuple[bool, str, int], list[str]] = {}
    for name, column in facts.holed.items():
        if found := column["never_observed"]:
            alike.setdefault((found["does_not_exist"], found["where"], found["rows"]), []).append(
                name
            )
    for (does_not_exist, where, rows), names in alike.items():
        said = f"{_are(names)} never observed where {where} ({counted(rows, 'row')})."
        if does_not_exist:
            advice = (
                "A flag or a zero marks these rows. If they have no such value, do not fill it."
            )
            yield _remark("does_not_exist", True, names, said, advice)
        else:
            advice = (
                "A fill there would be an extrapolation. Collect some values, or leave the gaps."
            )
            yield _remark("systematic", True, names, said, advice)


def _together(facts: Facts) -> Iterator[Remark]:
    for names in facts.missing_together:
        yield _remark(
            "together",
            True,
            names,
            f"{quoted_list(names, 8)} go missing together.",
            "They probably share a cause, such as an event that did not happen. If it did not, "
            "there is nothing to fill. They cannot predict each other's gaps.",
        )


def unexplained_share(facts: Facts, column: ColumnProfile) -> float:
    """The missing share outside the stretch that never observes the column."""
    blank = column["never_observed"]["rows"] if column["never_observed"] else 0
    return (column["missing"] - blank) / max(facts.rows - blank, 1)


def _absent(facts: Facts) -> Iterator[Remark]:
    if empty := [name for name, column in facts.holed.items() if column["missing_share"] == 1]:
        advice = "There is nothing to learn from. Mend the source, or drop the column."
        yield _remark("empty", False, empty, f"{_are(empty)} never observed.", advice)
    shares = {
        name: column["missing_share"]
        for name, column in facts.holed.items()
        if column["missing_share"] < 1 and unexplained_share(facts, column) > MOSTLY
    }
    if shares:
        yield _remark(
            "mostly_absent",
            False,
            list(shares),
            f"{_are(list(shares))} mostly absent ({'up to ' * (len(shares) > 1)}"
            f"{percent(max(shares.values()))}).",
            "If a value is recorded only when there is one, like a rating that was given, a gap "
            'means "does not exist". Leave it, or fill it with a constant.',
        )


def _partitions(facts: Facts) -> Iterator[Remark]:
    if len(facts.partitions) < 2:
        return
    rows = np.array([partition["rows"] for partition in facts.partitions])
    for name, column in list(facts.holed.items())[:MAX_TRACKED]:
        gaps = np.array([partition["columns"].get(name, 0) for partition in facts.partitions])
        missing, stretch = column["missing"], column["never_observed"]
        # Where a recipe says that the column does not exist, the partitions' rows are no base.
        if column["missing_share"] != missing / facts.rows:
            continue
        excess = gaps / rows - (missing - gaps) / (facts.rows - rows)
        is_odd = significance.is_uneven(gaps, rows, missing, facts.rows, len(rows) * MAX_TRACKED)
        odd = np.flatnonzero(is_odd & (excess >= _UNEVEN) & ~((gaps == rows) & bool(stretch)))
        if len(odd) and not (stretch and stretch["rows"] >= _EXPLAINS_ALL * missing):
            worst = odd[excess[odd].argmax()]
            more = f" {counted(len(odd) - 1, 'other partition')} too." * (len(odd) > 1)
            yield _remark(
                "partition",
                True,
                [name],
                f"{name!r} is {percent(gaps[worst] / rows[worst])} missing in "
                f"{facts.partitions[worst]['name']}, against {percent(missing / facts.rows)} "
                f"overall.{more}",
                "Ask that source why, before the gaps are filled.",
            )


def _predicted(facts: Facts) -> Iterator[Remark]:
    best = {
        name: column["predictors"][0]
        for name, column in facts.holed.items()
        if column["predictors"]
        and not (
            (found := column["never_observed"])
            and found["rows"] >= _EXPLAINS_ALL * column["missing"]
        )
    }
    advice = (
        "Dropping these rows or filling with a mean would bias results. Use a method that learns "
        "from other columns."
    )
    for name in sorted(best, key=lambda n: -best[n]["strength"] * facts.columns[n]["missing"]):
        high, low = best[name]["highest"], best[name]["lowest"]
        said = (
            f"{name!r} is {percent(high['share'])} missing where {high['where']}, and "
            f"{percent(low['share'])} where {low['where']}."
        )
        yield _remark("predictable", True, [name], said, advice)
    if not best and facts.little and facts.little["rejects"] and not any(_stretches(facts)):
        said = "Rows with gaps differ from the others, by Little's test."
        yield _remark("little", True, facts.little["columns"], said, advice)


def _label(facts: Facts) -> Iterator[Remark]:
    if (target := facts.target) is None:
        return
    name, classes = target["column"], target["classes"]
    if target["missing"]:
        said = f"The target {name!r} is missing in {counted(target['missing'], 'row')}."
        yield _remark(
            "target", False, [name], said, "A label is never filled. Drop these rows to train."
        )
    if classes and classes[-1]["rows"] < RARE_CLASS * classes[0]["rows"]:
        yield _remark(
            "imbalance",
            False,
            [name],
            f"Only {percent(classes[-1]['share'])} of the labels are {classes[-1]['value']!r}.",
            "Weight the classes, or rebalance the training rows with `oversample` or `smote`.",
        )


def _limits(facts: Facts) -> Iterator[Remark]:
    if len(facts.holed) > MAX_STUDIED:
        yield _remark(
            "limit",
            False,
            [],
            f"Of {len(facts.holed):,} columns with gaps, the {MAX_STUDIED} with most were "
            "searched for predictors, shared gaps and cut-off dates.",
            "",
        )
