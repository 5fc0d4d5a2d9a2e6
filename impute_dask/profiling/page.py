"""Lays out a profile, as a file and as a notebook cell."""

from collections.abc import Iterator

from markupsafe import Markup

from impute_dask.drawing import charts, page
from impute_dask.drawing.charts import BLUE, GREY, ORANGE, PURPLE
from impute_dask.drawing.page import Picture, collapsible, gallery, join, section, table, tag
from impute_dask.drawing.text import counted, percent
from impute_dask.io.manifest import Finding
from impute_dask.profiling import conclusions
from impute_dask.profiling.measurements import ColumnProfile, Measurements, systematic_rows
from impute_dask.report.summary import RELATIONS

_TITLE = "What is missing, and why"
_MAX_BARS, _MAX_PATTERN_COLUMNS, _MAX_STRIPS = 30, 22, 12


def document(profile: Measurements, findings: list[Finding], recipe: str) -> str:
    return page.document(_TITLE, _overview(profile, findings), _details(profile, recipe))


def cell(profile: Measurements, findings: list[Finding], recipe: str) -> str:
    rest = collapsible("The rest of the profile", _details(profile, recipe))
    return str(page.fragment(_overview(profile, findings), rest))


def format_sentinels(column: ColumnProfile) -> str:
    return ", ".join(f"{s['value']!r} ({s['cells']:,})" for s in column["sentinels"])


def _sentinel_cells(column: ColumnProfile) -> int:
    return sum(sentinel["cells"] for sentinel in column["sentinels"] if sentinel["likely"])


def _overview(profile: Measurements, findings: list[Finding]) -> Markup:
    rows, columns, files = profile.rows, len(profile.columns), profile.files
    share = percent(profile.missing / (rows * columns or 1))
    tiles = {
        f"rows in {counted(files, 'file')}" if files else "rows": f"{rows:,}",
        "columns have gaps": f"{len(profile.incomplete):,} of {columns:,}",
        f"missing cells ({share})": f"{profile.missing:,}",
        "of the rows are complete": percent(profile.complete_rows / rows if rows else 1),
    }
    return join(
        page.heading(_TITLE, profile.input.rpartition("/")[2], tiles),
        tag("p", conclusions.verdict(profile, findings), class_="verdict"),
        *(
            page.notice("warning" if t.alarm else "note", t.title, t.advice, items=t.messages)
            for t in conclusions.topics(findings)
        ),
        section(
            "Gaps by column",
            "Counted on all rows." if profile.missing else "",
            gallery(_by_column(profile)),
            collapsible(f"Kinds and sentinels of {counted(columns, 'column')}", _columns(profile)),
        ),
    )


def _details(profile: Measurements, recipe: str) -> Markup:
    is_whole = profile.sample_rows == profile.rows
    basis = "all rows" if is_whole else f"a sample of {profile.sample_rows:,} rows"
    priorities = [
        [p["column"], p["where"] or "anywhere", p["cells"], p["why"]]
        for p in conclusions.worth_collecting(profile)
    ]
    mechanism = (
        [conclusions.describe_little_test(profile), conclusions.CAVEAT] if profile.missing else []
    )
    starter = collapsible("The recipe that --write-recipe saves", tag("pre", recipe))
    return join(
        section(
            "Missingness patterns",
            "The most frequent sets of columns that are missing in the same row.",
            gallery(_patterns(profile)),
        ),
        section(
            "Gaps by partition",
            "The share of each partition's rows in which a column is missing.",
            gallery(_by_partition(profile)),
        ),
        section(
            "What predicts a gap",
            "Strength is the share of the uncertainty about a gap that another column removes "
            f"(Theil's U). Measured on {basis}.",
            _predictors(profile),
        ),
        section("Are the gaps random?", "", *(tag("p", text) for text in mechanism)),
        section(
            "Where more data would help most",
            "Columns with many gaps that the other columns predict poorly. Ignore one whose gaps "
            "mean that the value does not exist.",
            table(["Column", "Where", "Gaps", "Why"], priorities, ["Gaps"]),
        ),
        section(
            "Relations", RELATIONS, table(["Relation"], [[text] for text in profile.relations])
        ),
        section("Class balance", "", gallery(_classes(profile), captions=True)),
        section("Starter recipe", "", starter),
    )


def _ranked(profile: Measurements) -> list[tuple[str, ColumnProfile]]:
    columns = profile.columns.items()
    return sorted(columns, key=lambda item: -item[1]["missing"] - _sentinel_cells(item[1]))


def _by_column(profile: Measurements) -> Iterator[Picture]:
    rows = []
    for name, column in _ranked(profile)[:_MAX_BARS]:
        missing, sentinels = column["missing"], _sentinel_cells(column)
        systematic = systematic_rows(column)
        note = f"{missing:,} ({percent(column['missing_share'])})"
        note += f" + {sentinels:,}" if sentinels else ""
        if missing or sentinels:
            rows.append((name, [missing - systematic, systematic, sentinels], note))
    colours = {"missing": ORANGE, "where never observed": GREY, "suspected sentinel": PURPLE}
    if rows:
        yield charts.bars("Missing cells by column", rows, colours)


def _columns(profile: Measurements) -> Markup:
    rows = [
        [
            name,
            c["kind"],
            c["type"][:60],
            c["missing"],
            percent(c["missing_share"]),
            format_sentinels(c),
        ]
        for name, c in _ranked(profile)
    ]
    headings = ["Column", "Kind", "Type", "Missing", "Share", "Suspected sentinels"]
    return table(headings, rows, ["Missing", "Share"])


def _patterns(profile: Measurements) -> Iterator[Picture]:
    involved = {name for pattern in profile.patterns for name in pattern["missing"]}
    names, rows = [n for n in profile.incomplete if n in involved][:_MAX_PATTERN_COLUMNS], []
    for pattern in profile.patterns:
        marks, count = [name in pattern["missing"] for name in names], pattern["rows"]
        note = f"{count:,} ({percent(count / profile.rows)})"
        if others := len(pattern["missing"]) - sum(marks):
            note += f", and {counted(others, 'other column')}"
        rows.append((marks, count, note if pattern["missing"] else f"{note}, complete"))
    if names:
        yield charts.patterns("Most frequent patterns of gaps", names, rows)


def _by_partition(profile: Measurements) -> Iterator[Picture]:
    if len(profile.partitions) > 1 and profile.missing:
        shares = {
            name: [p["columns"].get(name, 0) / p["rows"] for p in profile.partitions]
            for name in list(profile.incomplete)[:_MAX_STRIPS]
        }
        names = [partition["name"] for partition in profile.partitions]
        yield charts.by_partition("Missing share by partition", names, shares)


def _predictors(profile: Measurements) -> Markup:
    rows = []
    for name, column in profile.incomplete.items():
        if predictors := column["predictors"]:
            best, names = predictors[0], ", ".join(p["column"] for p in predictors)
            rates = map(conclusions.format_rate, (best["highest"], best["lowest"]))
            rows.append([name, names, percent(best["strength"]), *rates])
    if profile.missing and not rows:
        return tag("p", "No column is a significant predictor of another's gaps.")
    headings = ["Gaps in", "Predicted by", "Strength", "Often missing", "Seldom missing"]
    return table(headings, rows[:_MAX_BARS], ["Strength"])


def _classes(profile: Measurements) -> Iterator[Picture]:
    if profile.target and (top := profile.target["classes"][:_MAX_BARS]):
        rows = [(c["value"], [c["rows"]], f"{c['rows']:,} ({percent(c['share'])})") for c in top]
        yield charts.bars(f"Classes of {profile.target['column']}", rows, {"rows": BLUE})
