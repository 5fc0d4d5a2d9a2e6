"""The parts of a page. The same body serves as a file and as a notebook cell."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from impute_dask.drawing.grid import spell
from impute_dask.drawing.markup import join, tag

OPENING = Markup(
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="generator" content="impute-dask">'
)
_HEAD = Markup(
    '<meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    '<link rel="icon" href="data:,">'
)
_MOST_ROWS = 200


class Picture(NamedTuple):
    title: str
    svg: str


def fragment(*parts: object) -> Markup:
    style = Markup(Path(__file__).with_name("page.css").read_text("utf-8"))
    return tag("div", tag("style", style), *parts, class_="impute-dask")


def document(title: str, *parts: object) -> str:
    return str(join(OPENING, _HEAD, tag("title", title), tag("body", fragment(*parts))))


def heading(title: str, subject: str, facts: Mapping[str, str]) -> Markup:
    return join(tag("h1", title), remark(subject), tiles(facts))


def tiles(facts: Mapping[str, str]) -> Markup:
    parts = [tag("div", tag("b", value), " ", label) for label, value in facts.items()]
    return tag("div", *parts, class_="tiles") if parts else Markup()


def section(title: str, lead: str, *parts: object) -> Markup:
    """Nothing at all if there are no parts to show."""
    if not any(parts):
        return Markup()
    return tag("section", tag("h2", title), remark(prose(lead)), *parts)


def prose(said: str) -> Markup:
    """Our own words, in which `backticks` mark code."""
    return join(*(tag("code", part) if i % 2 else part for i, part in enumerate(said.split("`"))))


def remark(said: str) -> Markup:
    return tag("p", said, class_="quiet") if said else Markup()


def notice(
    level: str, said: str, advice: str = "", code: str = "", items: Sequence[str] = ()
) -> Markup:
    """The level is good, note, warning or failed."""
    listed = tag("ul", *(tag("li", item) for item in items)) if items else ""
    line = join(" ", tag("code", code)) if code else ""
    return tag("div", tag("b", said), listed, prose(advice), line, class_=f"notice {level}")


def folded(title: str, *parts: object) -> Markup:
    return tag("details", tag("summary", title), *parts) if any(parts) else Markup()


def gallery(pictures: Iterable[Picture], captions: bool = False) -> Markup:
    figures = [
        tag("figure", tag("figcaption", title) if captions else "", Markup(svg))
        for title, svg in pictures
    ]
    return tag("div", *figures, class_="gallery") if figures else Markup()


def table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], numbers: Sequence[str] = ()
) -> Markup:
    """The first rows, and how many more there are."""
    if not rows:
        return Markup()
    titles = [name[:1].upper() + name[1:] for name in headings]
    styles = [{"class_": "n"} if name in numbers else {} for name in headings]

    def line(kind: str, cells: Sequence[object]) -> Markup:
        return tag("tr", *(tag(kind, spell(c), **s) for c, s in zip(cells, styles, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows[:_MOST_ROWS]))
    grid = tag("table", tag("thead", line("th", titles)), body)
    more = f"And {len(rows) - _MOST_ROWS:,} more." if len(rows) > _MOST_ROWS else ""
    return join(tag("div", grid, class_="scroll"), remark(more))
