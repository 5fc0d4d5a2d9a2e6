"""An SVG picture that stands alone: its colours and fonts are attributes, not page styles."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

from impute_dask.drawing.markup import tag

INK, QUIET, RULE = "#1c2430", "#586374", "#dde2e8"
BLUE, ORANGE, GREY, RED, PURPLE = "#3572b0", "#e08a2e", "#aab3bf", "#c0392b", "#8a63b8"


def text_width(text: str) -> float:
    """At least the width of the text in a common sans-serif font of 12 pixels."""
    return sum(map(_letter_width, text))


def _letter_width(letter: str) -> float:
    if letter in "MWmw%@" or letter > "\u024f":
        return 15.0 if letter > "\u2000" else 12.0
    if letter in "ijltfr.,:;' ()-":
        return 5.0
    return 7.7 if letter.islower() or letter.isdigit() else 10.1


def shortened(text: str, room: float) -> str:
    """Cut in the middle, since names and paths often differ only at their end."""
    if len(text) < room and text_width(text) <= room:
        return text
    half = (room - text_width("…")) / 2
    head, tail = (
        sum(width <= half for width in accumulate(map(_letter_width, letters[: int(room)])))
        for letters in (text, text[::-1])
    )
    return f"{text[:head]}…{text[len(text) - tail :]}"


class Canvas:
    def __init__(self, width: float) -> None:
        self.width, self._parts = width, list[object]()

    def label(
        self, x: float, y: float, text: str, room: float, anchor: str = "start", **style: object
    ) -> None:
        """Text centred on `y`. If it must be cut to fit its room, a tooltip has all of it."""
        shown = shortened(text, room)
        tip = tag("title", text) if shown != text else ""
        self._parts.append(tag("text", shown, tip, x=x, y=y + 4, text_anchor=anchor, **style))

    def box(
        self, x: float, y: float, width: float, height: float, colour: str, tip: str = ""
    ) -> None:
        title = tag("title", tip) if tip else ""
        self._parts.append(tag("rect", title, x=x, y=y, width=width, height=height, fill=colour))

    def dot(self, x: float, y: float, colour: str) -> None:
        self._parts.append(tag("circle", cx=x, cy=y, r=4.5, fill=colour))

    def line(self, points: Iterable[tuple[float, float]], colour: str, **style: object) -> None:
        spelt = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self._parts.append(tag("polyline", points=spelt, stroke=colour, **{"fill": "none"} | style))

    def legend(self, x: float, y: float, colours: Mapping[str, str]) -> None:
        for name, colour in colours.items():
            self.box(x, y - 5, 10, 10, colour)
            self.label(x + 14, y, name, 170, fill=QUIET)
            x += min(text_width(name), 170) + 24

    def svg(self, height: float, description: str) -> str:
        size = {"width": round(self.width), "height": round(height)}
        return str(
            tag(
                "svg",
                tag("rect", **size, fill="#fff"),
                *self._parts,
                **size,
                xmlns="http://www.w3.org/2000/svg",
                viewBox="0 0 {width} {height}".format_map(size),
                role="img",
                aria_label=description,
                font_family="system-ui,sans-serif",
                font_size=12,
                fill=INK,
            )
        )
