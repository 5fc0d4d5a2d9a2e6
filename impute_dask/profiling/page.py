"""Lays out a profile, as a file and as a notebook cell."""

from collections.abc import Iterator

from markupsafe import Markup

from impute_dask.drawing import charts, page
from impute_dask.drawing.charts import BLUE, GREY, ORANGE, PURPLE
from impute_dask.drawing.page import Picture, folded, gallery, join, section, table, tag
from impute_dask.drawing.text import counted, percent
from impute_dask.profiling import conclusions
from impute_dask.profiling.facts import ColumnProfile, Facts
from impute_dask.profiling.findings import Remark

_TITLE = "What is missing, and why"
_MAX_BARS, _MAX_MARKS, _MAX_STRIPS = 30, 22, 12


def document(facts: Facts, found: list[Remark], recipe: str) -> str:
    return page.document(_TITLE, _overview(facts, found), _details(facts, recipe))


def cell(facts: Facts, found: list[Remark], recipe: str) -> str:
    rest = folded("The rest of the profile", _details(facts, recipe))
    return str(page.fragment(_overview(facts, found), rest))


def suspects(column: ColumnProfile) -> str:
    return ", ".join(f"{s['value']!r} ({s['cells']:,})" for s in column["sentinels"])


def _hidden(column: ColumnProfile) -> int:
    return sum(found["cells"] for found in column["sentinels"] if found["likely"])


def _overview(facts: Facts, found: list[Remark]) -> Markup:
    share = percent(facts.missing / (facts.rows * len(facts.columns) or 1))
    tiles = {
        f"rows in {counted(facts.files, 'file')}" if facts.files else "rows": f"{facts.rows:,}",
        "columns have gaps": f"{len(facts.holed):,} of {len(facts.columns):,}",
        f"missing cells ({share})": f"{facts.missing:,}",
        "of the rows are complete": percent(facts.complete_rows / facts.rows if facts.rows else 1),
    }
    return join(
        page.heading(_TITLE, facts.input.rpartition("/")[2], tiles),
        tag("p", conclusions.verdict(facts, found), class_="verdict"),
        *(
            page.notice("warning" if t.alarm else "note", t.title, t.advice, items=t.messages)
            for t in conclusions.topics(found)
        ),
        section(
            "Gaps by column",
            "Counted on all rows." if facts.missing else "",
            gallery(_by_column(facts)),
            folded(
                f"Kinds and sentinels of {counted(len(facts.columns), 'column')}", _columns(facts)
            ),
        ),
    )


def _details(facts: Facts, recipe: str) -> Markup:
    basis = (
        "all rows" if facts.sample_rows == facts.rows else f"a sample of {facts.sample_rows:,} rows"
    )
    wanted = [
        [w["column"], w["where"] or "anywhere", w["cells"], w["why"]]
        for w in conclusions.worth_collecting(facts)
    ]
    return join(
        section(
            "Commonest patterns",
            "Which columns are missing in the same row.",
            gallery(_patterns(facts)),
        ),
        section(
            "Gaps by partition",
            "The share of each partition's rows that lack a column.",
            gallery(_by_partition(facts)),
        ),
        section(
            "What predicts a gap",
            "Strength is the share of the uncertainty about a gap that another column removes. "
            f"Measured on {basis}.",
            _predictors(facts),
        ),
        section(
            "Are the gaps random?",
            "",
            *(
                [tag("p", conclusions.about_little(facts)), tag("p", conclusions.CAVEAT)]
                * bool(facts.missing)
            ),
        ),
        section(
            "Where more data would help most",
            "Columns with many gaps that the others cannot make up for. Ignore one whose gaps "
            "mean that there is no value.",
            table(["Column", "Where", "Gaps", "Why"], wanted, ["Gaps"]),
        ),
        section("Class balance", "", gallery(_classes(facts), captions=True)),
        section(
            "Starter recipe", "", folded("The recipe that --write-recipe saves", tag("pre", recipe))
        ),
    )


def _ranked(facts: Facts) -> list[tuple[str, ColumnProfile]]:
    return sorted(facts.columns.items(), key=lambda item: -item[1]["missing"] - _hidden(item[1]))


def _by_column(facts: Facts) -> Iterator[Picture]:
    rows = []
    for name, column in _ranked(facts)[:_MAX_BARS]:
        missing, hidden = column["missing"], _hidden(column)
        blank = column["never_observed"]["rows"] if column["never_observed"] else 0
        note = f"{missing:,} ({percent(column['missing_share'])})" + f" + {hidden:,}" * (hidden > 0)
        rows += [(name, [missing - blank, blank, hidden], note)] * (missing + hidden > 0)
    colours = {"missing": ORANGE, "where never observed": GREY, "suspected sentinel": PURPLE}
    if rows:
        yield charts.bars("Missing cells by column", rows, colours)


def _columns(facts: Facts) -> Markup:
    rows = [
        [name, c["kind"], c["type"][:60], c["missing"], percent(c["missing_share"]), suspects(c)]
        for name, c in _ranked(facts)
    ]
    headings = ["Column", "Kind", "Type", "Missing", "Share", "Suspected sentinels"]
    return table(headings, rows, ["Missing", "Share"])


def _patterns(facts: Facts) -> Iterator[Picture]:
    involved = {name for pattern in facts.patterns for name in pattern["missing"]}
    names, rows = [name for name in facts.holed if name in involved][:_MAX_MARKS], []
    for pattern in facts.patterns:
        marks, count = [name in pattern["missing"] for name in names], pattern["rows"]
        note = f"{count:,} ({percent(count / facts.rows)})"
        if others := len(pattern["missing"]) - sum(marks):
            note += f", and {counted(others, 'other column')}"
        rows.append((marks, count, note if pattern["missing"] else f"{note}, complete"))
    if names:
        yield charts.patterns("Commonest patterns of gaps", names, rows)


def _by_partition(facts: Facts) -> Iterator[Picture]:
    if len(facts.partitions) > 1 and facts.missing:
        shares = {
            name: [p["columns"].get(name, 0) / p["rows"] for p in facts.partitions]
            for name in list(facts.holed)[:_MAX_STRIPS]
        }
        names = [partition["name"] for partition in facts.partitions]
        yield charts.by_partition("Missing share by partition", names, shares)


def _predictors(facts: Facts) -> Markup:
    rows = [
        [
            name,
            ", ".join(found["column"] for found in own),
            percent(own[0]["strength"]),
            *(
                f"{percent(r['share'])} where {r['where']}"
                for r in (own[0]["highest"], own[0]["lowest"])
            ),
        ]
        for name, column in facts.holed.items()
        if (own := column["predictors"])
    ]
    if facts.missing and not rows:
        return tag("p", "No column predicts another's gaps beyond chance.")
    headings = ["Gaps in", "Predicted by", "Strength", "Often missing", "Seldom missing"]
    return table(headings, rows[:_MAX_BARS], ["Strength"])


def _classes(facts: Facts) -> Iterator[Picture]:
    if facts.target and (classes := facts.target["classes"][:_MAX_BARS]):
        rows = [
            (c["value"], [c["rows"]], f"{c['rows']:,} ({percent(c['share'])})") for c in classes
        ]
        yield charts.bars(f"Classes of {facts.target['column']}", rows, {"rows": BLUE})
