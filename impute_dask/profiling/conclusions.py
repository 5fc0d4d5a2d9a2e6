"""What a profile's findings add up to: a verdict, topics to read, and values worth collecting."""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from impute_dask.drawing.text import percent
from impute_dask.profiling.facts import Facts
from impute_dask.profiling.findings import MOSTLY, Remark, unexplained_share

CAVEAT = (
    "No test on the data can rule out that values are missing not at random, that is, because of "
    "what they would have been (high incomes withheld). Only knowing the source can."
)
_NEGLIGIBLE = 0.001
_MAX_WANTED = 5
_MAX_OF_PER_KIND = 6
_TITLES = {
    "sentinel": "Gaps in disguise",
    "mistyped": "Types that seem an accident",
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


def topics(found: list[Remark]) -> Iterator[Topic]:
    for kind, title in _TITLES.items():
        if own := [finding for finding in found if finding["kind"] == kind]:
            messages = [finding["message"] for finding in own[:_MAX_OF_PER_KIND]]
            if more := len(own) - len(messages):
                messages.append(f"And {more:,} more, which --json lists.")
            yield Topic(title, own[0]["alarm"], messages, own[0]["advice"])


def verdict(facts: Facts, found: list[Remark]) -> str:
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
        for name, column in facts.holed.items()
        if (found := column["never_observed"]) and found["does_not_exist"]
    }
    void |= {name for names in facts.missing_together if void & set(names) for name in names}
    for name, column in facts.holed.items():
        stretch, cells, explained = column["never_observed"], column["missing"], column["explained"]
        if (name in void and not stretch) or column["missing_share"] == 1:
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
    return [wanted for _, wanted in sorted(ranked, key=lambda pair: -pair[0])[:_MAX_WANTED]]
