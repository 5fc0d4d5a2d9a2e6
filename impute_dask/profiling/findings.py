"""Puts a profile's facts into words, with what to do about each."""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np

from impute_dask.drawing.figures import counted, percent
from impute_dask.errors import listing
from impute_dask.profiling import chance
from impute_dask.profiling.census import MOST_STUDIED
from impute_dask.profiling.facts import ColumnProfile, Facts
from impute_dask.profiling.whereabouts import MOST_TRACKED

CAVEAT = (
    "No test on the data can rule out that values are missing not at random, that is, because of "
    "what they would have been (high incomes withheld). Only knowing the source can."
)
MOSTLY = 0.5
RARE_CLASS = 0.2
_UNEVEN = 0.1
_EXPLAINS_ALL = 0.9
_NEGLIGIBLE = 0.001
_MOST_WANTED = 5
_MOST_OF_A_KIND = 6
_TITLES = {
    "sentinel": "Gaps in disguise",
    "does_not_exist": "Values that seem not to exist",
    "systematic": "Systematic gaps",
    "together": "Missing together",
    "empty": "Empty columns",
    "mostly_absent": "Mostly absent",
    "partition": "Partitions that stand out",
    "predictable": "Gaps that depend on other columns",
    "little": "Gaps that depend on other columns",
    "target": "Missing labels",
    "imbalance": "A rare class",
    "limit": "Not everything was searched",
}


class Finding(TypedDict):
    kind: str
    alarm: bool
    """Whether it shows hidden gaps, or gaps that are not completely at random."""
    columns: list[str]
    message: str
    advice: str


class Wanted(TypedDict):
    """Values that would be worth collecting."""

    column: str
    where: str | None
    cells: int
    why: str


class Topic(NamedTuple):
    """The first few findings of one kind, for people to read."""

    title: str
    alarm: bool
    messages: list[str]
    advice: str


def topics(found: list[Finding]) -> Iterator[Topic]:
    for kind, title in _TITLES.items():
        if own := [finding for finding in found if finding["kind"] == kind]:
            messages = [finding["message"] for finding in own[:_MOST_OF_A_KIND]]
            if more := len(own) - len(messages):
                messages.append(f"And {more:,} more, which --json lists.")
            yield Topic(title, own[0]["alarm"], messages, own[0]["advice"])


def _finding(kind: str, alarm: bool, columns: list[str], message: str, advice: str) -> Finding:
    return {"kind": kind, "alarm": alarm, "columns": columns, "message": message, "advice": advice}


def findings(facts: Facts) -> list[Finding]:
    searches = _sentinels, _stretches, _together, _absent, _partitions, _predicted, _label, _limits
    return [found for search in searches for found in search(facts)]


def _are(names: list[str]) -> str:
    return f"{listing(names)} {'is' if len(names) == 1 else 'are'}"


def _sentinels(facts: Facts) -> Iterator[Finding]:
    by_value: dict[tuple[bool, str], dict[str, int]] = {}
    for name, column in facts.columns.items():
        for found in column["sentinels"]:
            by_value.setdefault((found["likely"], found["value"]), {})[name] = found["cells"]
    for (likely, value), cells in sorted(by_value.items(), key=lambda item: not item[0][0]):
        yield _finding(
            "sentinel",
            likely,
            list(cells),
            f"{value!r} {'looks like' if likely else 'might be'} a code for a gap in "
            f"{listing(cells)} ({counted(sum(cells.values()), 'cell')}).",
            "It counts as a value, here and in a run, until the recipe lists it under "
            "`missing_values`.",
        )


def _stretches(facts: Facts) -> Iterator[Finding]:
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
            yield _finding("does_not_exist", True, names, said, advice)
        else:
            advice = (
                "A fill there would be an extrapolation. Collect some values, or leave the gaps."
            )
            yield _finding("systematic", True, names, said, advice)


def _together(facts: Facts) -> Iterator[Finding]:
    for names in facts.missing_together:
        yield _finding(
            "together",
            True,
            names,
            f"{listing(names, 8)} go missing together.",
            "They probably share a cause, such as an event that did not happen. If it did not, "
            "there is nothing to fill. They cannot predict each other's gaps.",
        )


def unexplained_share(facts: Facts, column: ColumnProfile) -> float:
    """The missing share outside the stretch that never observes the column."""
    blank = column["never_observed"]["rows"] if column["never_observed"] else 0
    return (column["missing"] - blank) / max(facts.rows - blank, 1)


def _absent(facts: Facts) -> Iterator[Finding]:
    if empty := [name for name, column in facts.holed.items() if column["missing_share"] == 1]:
        advice = "There is nothing to learn from. Mend the source, or drop the column."
        yield _finding("empty", False, empty, f"{_are(empty)} never observed.", advice)
    shares = {
        name: column["missing_share"]
        for name, column in facts.holed.items()
        if column["missing_share"] < 1 and unexplained_share(facts, column) > MOSTLY
    }
    if shares:
        yield _finding(
            "mostly_absent",
            False,
            list(shares),
            f"{_are(list(shares))} mostly absent ({'up to ' * (len(shares) > 1)}"
            f"{percent(max(shares.values()))}).",
            "If a value is recorded only when there is one, like a rating that was given, a gap "
            'means "does not exist". Leave it, or fill it with a constant.',
        )


def _partitions(facts: Facts) -> Iterator[Finding]:
    if len(facts.partitions) < 2:
        return
    rows = np.array([partition["rows"] for partition in facts.partitions])
    for name, column in list(facts.holed.items())[:MOST_TRACKED]:
        gaps = np.array([partition["columns"].get(name, 0) for partition in facts.partitions])
        missing, stretch = column["missing"], column["never_observed"]
        # Where a recipe says that the column does not exist, the partitions' rows are no base.
        if column["missing_share"] != missing / facts.rows:
            continue
        excess = gaps / rows - (missing - gaps) / (facts.rows - rows)
        is_odd = chance.is_uneven(gaps, rows, missing, facts.rows, len(rows) * MOST_TRACKED)
        odd = np.flatnonzero(is_odd & (excess >= _UNEVEN) & ~((gaps == rows) & bool(stretch)))
        if len(odd) and not (stretch and stretch["rows"] >= _EXPLAINS_ALL * missing):
            worst = odd[excess[odd].argmax()]
            more = f" {counted(len(odd) - 1, 'other partition')} too." * (len(odd) > 1)
            yield _finding(
                "partition",
                True,
                [name],
                f"{name!r} is {percent(gaps[worst] / rows[worst])} missing in "
                f"{facts.partitions[worst]['name']}, against {percent(missing / facts.rows)} "
                f"overall.{more}",
                "Ask that source why, before the gaps are filled.",
            )


def _predicted(facts: Facts) -> Iterator[Finding]:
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
        yield _finding("predictable", True, [name], said, advice)
    if not best and facts.little and facts.little["rejects"] and not any(_stretches(facts)):
        said = "Rows with gaps differ from the others, by Little's test."
        yield _finding("little", True, facts.little["columns"], said, advice)


def _label(facts: Facts) -> Iterator[Finding]:
    if (target := facts.target) is None:
        return
    name, classes = target["column"], target["classes"]
    if target["missing"]:
        said = f"The target {name!r} is missing in {counted(target['missing'], 'row')}."
        yield _finding(
            "target", False, [name], said, "A label is never filled. Drop these rows to train."
        )
    if classes and classes[-1]["rows"] < RARE_CLASS * classes[0]["rows"]:
        yield _finding(
            "imbalance",
            False,
            [name],
            f"Only {percent(classes[-1]['share'])} of the labels are {classes[-1]['value']!r}.",
            "Weight the classes, or rebalance the training rows with `oversample` or `smote`.",
        )


def _limits(facts: Facts) -> Iterator[Finding]:
    if len(facts.holed) > MOST_STUDIED:
        yield _finding(
            "limit",
            False,
            [],
            f"Of {len(facts.holed):,} columns with gaps, the {MOST_STUDIED} with most were "
            "searched for predictors, shared gaps and cut-off dates.",
            "",
        )


def verdict(facts: Facts, found: list[Finding]) -> str:
    if any(finding["alarm"] and finding["kind"] != "sentinel" for finding in found):
        return "The gaps are not completely at random."
    if facts.missing:
        return "Nothing speaks against gaps that are completely at random."
    return "No cell is null or NaN." if any(f["alarm"] for f in found) else "Nothing is missing."


def about_little(facts: Facts) -> str:
    if (test := facts.little) is None:
        return "Little's test needs two numeric columns of 30 values or more, and gaps in one."
    sizes = ((0.5, "large"), (0.3, "medium"), (0.1, "small"), (0, "negligible"))
    size = next(word for least, word in sizes if test["effect"] >= least)
    p = "p < 0.00001" if test["p"] < 1e-5 else f"p = {test['p']:.2g}"
    return (
        f"Little's test on {len(test['columns'])} columns and {test['rows']:,} rows: chi-square "
        f"{test['statistic']:,.1f} on {test['degrees']:,.0f} degrees of freedom, {p}, effect size "
        f"{test['effect']:.2f} ({size})."
    )


def worth_collecting(facts: Facts) -> list[Wanted]:
    """Ranked by the gaps, times the share of each that other columns cannot give back."""
    ranked: list[tuple[float, Wanted]] = []
    void = {
        name
        for found in _stretches(facts)
        if found["kind"] == "does_not_exist"
        for name in found["columns"]
    }
    void |= {name for names in facts.missing_together if void & set(names) for name in names}
    for name, column in facts.holed.items():
        stretch, cells, explained = column["never_observed"], column["missing"], column["explained"]
        if name in void and not stretch:
            continue
        if unexplained_share(facts, column) > MOSTLY:
            stretch = None  # the column is scarce everywhere
        cells -= stretch["rows"] if stretch else 0
        if stretch and not stretch["does_not_exist"]:
            why = "No row there has it, so even a small sample would show whether fills hold."
            wanted = Wanted(column=name, where=stretch["where"], cells=stretch["rows"], why=why)
            ranked.append((facts.rows + stretch["rows"], wanted))
        if cells > _NEGLIGIBLE * facts.rows:
            why = f"{percent(cells / facts.rows)} of the rows lack it"
            why += "." if explained is None else f"; other numbers explain {explained:.0%} of it."
            wanted = Wanted(column=name, where=None, cells=cells, why=why)
            ranked.append((cells * (1 - (explained or 0)), wanted))
    return [wanted for _, wanted in sorted(ranked, key=lambda pair: -pair[0])[:_MOST_WANTED]]
