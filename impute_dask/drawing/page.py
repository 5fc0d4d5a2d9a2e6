"""HTML building blocks. The same body serves as a file, a notebook cell and a Markdown artifact.

Every string is escaped unless it is `Markup`. Pages are built by function calls, since every run
would pay for compiling templates.
"""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup, escape

from impute_dask.drawing.text import format_cell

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
_MAX_ROWS = 200
_SIGNS = {"failed": "✖ ", "warning": "⚠ ", "good": "✔ ", "note": ""}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ufffe\uffff]")


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` stands for class, and `font_size` for font-size."""
    formatted = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{formatted}>{''.join(map(_escaped, children))}</{name}>")


def join(*children: object) -> Markup:
    return Markup("".join(map(_escaped, children)))


class Picture(NamedTuple):
    title: str
    svg: str


def fragment(*parts: object) -> Markup:
    style = Markup(Path(__file__).with_name("page.css").read_text("utf-8"))
    return tag("div", tag("style", style), *parts, class_="impute-dask")


def document(title: str, *parts: object) -> str:
    return str(join(OPENING, _HEAD, tag("title", title), tag("body", fragment(*parts))))


def heading(title: str, subject: str, figures: Mapping[str, str]) -> Markup:
    return join(tag("h1", title), caption(subject), tiles(figures))


def tiles(figures: Mapping[str, str]) -> Markup:
    parts = [tag("div", tag("b", value), " ", label) for label, value in figures.items()]
    return tag("div", *parts, class_="tiles") if parts else Markup()


def section(title: str, lead: str, *parts: object) -> Markup:
    """Empty if there are no parts to show."""
    if not any(parts):
        return Markup()
    return tag("section", tag("h2", title), caption(prose(lead)), *parts)


def prose(text: str) -> Markup:
    """Format the package's own text, in which `backticks` mark code."""
    return join(*(tag("code", part) if i % 2 else part for i, part in enumerate(text.split("`"))))


def caption(text: str) -> Markup:
    return tag("p", text, class_="quiet") if text else Markup()


def notice(
    level: str, text: str, advice: str = "", code: str = "", items: Sequence[str] = ()
) -> Markup:
    """The level is good, note, warning or failed."""
    listed = tag("ul", *(tag("li", item) for item in items)) if items else ""
    line = join(" ", tag("code", code)) if code else ""
    return tag("div", tag("b", text), listed, prose(advice), line, class_=f"notice {level}")


def collapsible(title: str, *parts: object) -> Markup:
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

    def table_row(cell_tag: str, cells: Sequence[object]) -> Markup:
        styled = zip(map(format_cell, cells), styles, strict=True)
        return tag("tr", *(tag(cell_tag, cell, **style) for cell, style in styled))

    body = tag("tbody", *(table_row("td", row) for row in rows[:_MAX_ROWS]))
    grid = tag("table", tag("thead", table_row("th", titles)), body)
    more = f"And {len(rows) - _MAX_ROWS:,} more." if len(rows) > _MAX_ROWS else ""
    return join(tag("div", grid, class_="scroll"), caption(more))


def as_markdown(body: Markup) -> str:
    """A page's body for a Markdown viewer, which keeps HTML but drops styles and inline SVG.

    The result is one HTML block without a line break, so nothing in it is read as Markdown. Users'
    text is escaped in `body`, so the patterns match only the package's own elements.
    """
    html = re.sub("<svg .*?</svg>", lambda svg: _image(svg[0]), str(body), flags=re.DOTALL)
    html = re.sub(r"\r\n?|\n", "<br>", html)
    html = re.sub(
        r'<div class="notice (\w+)"><b>(.*?)</b>(.*?)</div>',
        lambda notice: f"<p><b>{_SIGNS[notice[1]]}{notice[2]}</b> {notice[3]}</p>",
        html,
    )
    html = html.replace(' class="n">', ' align="right">')
    return f"<div>{html}</div>"


def _escaped(value: object) -> str:
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:.1f}"
    return _NOT_IN_XML.sub("\ufffd", escape(value))


def _image(svg: str) -> str:
    label = re.search(r'aria-label="([^"]*)"', svg)
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    return f'<img alt="{label[1] if label else ""}" src="{source}">'
