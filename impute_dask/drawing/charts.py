"""Standalone SVG charts: their colours and fonts are attributes, not page styles.

Each chart leaves room for its labels, so that none overlaps another.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from impute_dask.drawing.page import Picture, tag
from impute_dask.drawing.text import percent

TEXT, MUTED, GRID = "#1c2430", "#586374", "#dde2e8"
BLUE, ORANGE, GREY, RED, PURPLE = "#3572b0", "#e08a2e", "#aab3bf", "#c0392b", "#8a63b8"
WIDE, MEDIUM, HALF, SMALL = 960, 720, 476, 308
_ROW = 22
_SVG_ATTRIBUTES = {
    "xmlns": "http://www.w3.org/2000/svg",
    "role": "img",
    "font_family": "system-ui,sans-serif",
    "font_size": 12,
    "fill": TEXT,
}
_COMPARED = {"observed": BLUE, "filled": ORANGE}


def text_width(text: str) -> float:
    """An upper bound (empirical) on the text's width in a common sans-serif font of 12 pixels."""
    return sum(map(_letter_width, text))


def shortened(text: str, room: float) -> str:
    """Truncate in the middle, since names and paths often differ only at their end."""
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
        """Text centred on `y`. If it is truncated to fit `room`, a tooltip has all of it."""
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
        formatted = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self._parts.append(
            tag("polyline", points=formatted, stroke=colour, **{"fill": "none"} | style)
        )

    def legend(self, x: float, y: float, colours: Mapping[str, str]) -> None:
        for name, colour in colours.items():
            self.box(x, y - 5, 10, 10, colour)
            self.label(x + 14, y, name, 170, fill=MUTED)
            x += min(text_width(name), 170) + 24

    def svg(self, height: float, description: str) -> str:
        size = {"width": round(self.width), "height": round(height)}
        view = {"viewBox": "0 0 {width} {height}".format_map(size), "aria_label": description}
        background = tag("rect", **size, fill="#fff")
        return str(tag("svg", background, *self._parts, **size, **view, **_SVG_ATTRIBUTES))


def bars(
    title: str,
    rows: Sequence[tuple[str, Sequence[float], str]],
    colours: Mapping[str, str],
    width: int = WIDE,
    least: float = 0,
) -> Picture:
    """Stacked bars. A row is a label, a length for each colour, and a note.

    The scale reaches at least `least`.
    """
    canvas = Canvas(width)
    left = _label_width((r[0] for r in rows), max(width / 4, 190))
    right = _label_width((r[2] for r in rows), width / 3)
    scale = (width - left - right - 20) / (max(least, *(sum(r[1]) for r in rows)) or 1)
    used = {n: c for i, (n, c) in enumerate(colours.items()) if any(row[1][i] for row in rows)}
    canvas.legend(left + 10, 10, used)
    for i, (label, lengths, note) in enumerate(rows):
        x, y = left + 10, 34 + i * _ROW
        canvas.label(left, y, label, left, "end")
        for length, colour in zip(lengths, colours.values(), strict=True):
            if length:
                canvas.box(x, y - 7, max(length * scale, 1.0), 14, colour)
                x += length * scale
        canvas.label(x + 7, y, note, right, fill=MUTED)
    return Picture(title, canvas.svg(26 + len(rows) * _ROW, title))


def before_and_after(title: str, rows: Sequence[tuple[str, str, float, float]]) -> Picture:
    """A dumbbell chart: for pairs of names, two values between -1 and 1."""
    labels = [f"{shortened(a, 115)} ~ {shortened(b, 115)}" for a, b, _, _ in rows]
    canvas, left = Canvas(HALF), max(map(text_width, labels)) + 1
    bottom = 26 + len(rows) * _ROW
    middle, extent = (left + HALF - 90) / 2, (HALF - left - 125) / 2
    canvas.legend(left + 10, 10, {"before": BLUE, "after": ORANGE})
    for time_unit in (-1, 0, 1):
        canvas.box(middle + time_unit * extent, 24, 1, bottom - 24, GRID)
        canvas.label(
            middle + time_unit * extent, bottom + 10, str(time_unit), 30, "middle", fill=MUTED
        )
    for i, (label, (_, _, before, after)) in enumerate(zip(labels, rows, strict=True)):
        y = 34 + i * _ROW
        canvas.label(left, y, label, left, "end")
        canvas.line([(middle + before * extent, y), (middle + after * extent, y)], GREY)
        canvas.dot(middle + before * extent, y, BLUE)
        canvas.dot(middle + after * extent, y, ORANGE)
        canvas.label(HALF - 2, y, f"{before:.2f} to {after:.2f}", 100, "end", fill=MUTED)
    return Picture(title, canvas.svg(bottom + 22, title))


def histograms(
    name: str, note: str, ticks: Mapping[float, str], observed: list[float], filled: list[float]
) -> str:
    """Two overlaid histograms of shares. `ticks` are keyed by their fraction of the axis."""
    canvas, base, step = _panel(name, note), 140, (SMALL - 4) / len(observed)
    # A single fill value would flatten the observed shape, so its bar is cut and labelled.
    highest = min(max(*observed, *filled), 2.5 * max(observed)) or 1
    for shares, colour in ((observed, BLUE), (filled, ORANGE)):
        steps = [
            (2 + (i + side) * step, base - 82 * min(share / highest, 1))
            for i, share in enumerate(shares)
            for side in (0, 1)
        ]
        outline = [(2, base), *steps, (SMALL - 2, base)]
        canvas.line(outline, colour, fill=colour, fill_opacity=0.35)
    peak = max(observed, filled, key=max)
    caption = percent(max(peak)) + " (cut)" * (max(peak) > highest)
    x = 2 + (peak.index(max(peak)) + 0.5) * step
    canvas.label(min(max(x, 42), SMALL - 42), 48, caption, 90, "middle", fill=MUTED)
    canvas.box(2, base, SMALL - 4, 1, GREY)
    free = 0.0
    for at, text in ticks.items():
        x, half = 2 + at * (SMALL - 4), text_width(text) / 2
        centre = min(max(x, half), SMALL - half)
        if centre - half >= free:
            canvas.box(x, base, 1, 4, GREY)
            canvas.label(centre, base + 14, text, SMALL, "middle", fill=MUTED)
            free = centre + half + 6
    return canvas.svg(base + 24, f"Observed and filled values of {name}")


def levels(
    name: str, note: str, labels: list[str], observed: list[float], filled: list[float]
) -> str:
    canvas, left = _panel(name, note), _label_width(labels, 140)
    scale = (SMALL - left - 120) / (max(*observed, *filled) or 1)
    for i, (label, old, new) in enumerate(zip(labels, observed, filled, strict=True)):
        y = 50 + i * 19
        canvas.label(left, y, label, left, "end")
        canvas.box(left + 8, y - 7, old * scale, 7, BLUE)
        canvas.box(left + 8, y, new * scale, 7, ORANGE)
        canvas.label(SMALL - 54, y, percent(old), 60, "end", fill=BLUE)
        canvas.label(SMALL - 2, y, percent(new), 60, "end", fill="#a85d0c")
    return canvas.svg(44 + len(labels) * 19, f"Observed and filled values of {name}")


def traces(
    title: str,
    lines: Sequence[tuple[Sequence[float], str]],
    ticks: Mapping[float, str],
    colours: Mapping[str, str],
) -> Picture:
    """Trace plots by sweep. A line is its values and a key of `colours`. Ticks span the scale."""
    canvas, left, top, base = Canvas(HALF), 66, 30, 190
    low, high, sweeps = min(ticks), max(ticks), max(len(values) for values, _ in lines)

    def point(sweep: int, value: float) -> tuple[float, float]:
        x = left + sweep / max(sweeps - 1, 1) * (HALF - left - 20)
        return x, base - (value - low) / (high - low) * (base - top)

    canvas.legend(left, 10, colours)
    for value, text in ticks.items():
        y = point(0, value)[1]
        canvas.box(left, y, HALF - left - 20, 1, GRID)
        canvas.label(left - 6, y, text, left - 6, "end", fill=MUTED)
    for sweep in range(0, sweeps, math.ceil(sweeps / 8)):
        canvas.label(point(sweep, 0)[0], base + 18, str(sweep + 1), 50, "middle", fill=MUTED)
    canvas.label((left + HALF) / 2, base + 36, "sweep", 60, "middle", fill=MUTED)
    for values, name in lines:
        points = [point(*pair) for pair in enumerate(values)]
        canvas.line(points, colours[name], stroke_opacity=0.6)
        if len(points) == 1:
            canvas.dot(*points[0], colours[name])
    return Picture(title, canvas.svg(base + 48, title))


def patterns(
    title: str, columns: Sequence[str], rows: Sequence[tuple[Sequence[bool], float, str]]
) -> Picture:
    """A missingness matrix: for each pattern a row of marks, a bar and a note."""
    canvas, top = Canvas(WIDE), _label_width(columns, 150) + 8
    left, most = len(columns) * _ROW + 12, max(row[1] for row in rows) or 1
    canvas.legend(left, top - 10, {"missing": ORANGE, "present": GRID, "rows": BLUE})
    for j, name in enumerate(columns):
        x, y = j * _ROW + 10, top - 4
        canvas.label(x, y, name, top - 8, transform=f"rotate(-90 {x} {y:.1f})")
    for i, (marks, length, note) in enumerate(rows):
        y, extent = top + 4 + i * _ROW, length / most * (WIDE - left - 290)
        for j, is_marked in enumerate(marks):
            canvas.box(j * _ROW, y, _ROW - 2, _ROW - 2, ORANGE if is_marked else GRID)
        canvas.box(left, y + 3, max(extent, 1.0), 14, BLUE)
        canvas.label(left + extent + 7, y + 10, note, 280, fill=MUTED)
    return Picture(title, canvas.svg(top + 8 + len(rows) * _ROW, title))


def by_partition(
    title: str, names: Sequence[str], shares: Mapping[str, Sequence[float]]
) -> Picture:
    """A heat map of columns by partition.

    Of many partitions, neighbours share a cell. It shows the highest of their shares, so that one
    bad partition stays visible.
    """
    canvas, left = Canvas(WIDE), _label_width(shares, 200) + 10
    per_cell = math.ceil(len(names) / 100)
    starts = range(0, len(names), per_cell)
    step, highest = (WIDE - left - 2) / len(starts), max(map(max, shares.values())) or 1
    canvas.legend(left, 10, {percent(highest * s): _shade(s) for s in (0, 0.5, 1)})
    if per_cell > 1:
        caption = f"A cell shows the highest of {per_cell:,} partitions"
        canvas.label(WIDE - 2, 10, caption, 400, "end", fill=MUTED)
    for i, (column, values) in enumerate(shares.items()):
        y = 24 + i * _ROW
        canvas.label(left - 10, y + 10, column, left - 10, "end")
        for j, start in enumerate(starts):
            cell = slice(start, start + per_cell)
            share, name = max(zip(values[cell], names[cell], strict=True))
            tip = f"{name[-60:]}: {percent(share)}"
            canvas.box(left + j * step, y, step - 1, _ROW - 2, _shade(share / highest), tip)
            if step > 60:
                x, colour = left + (j + 0.5) * step, "#fff" if share > 0.75 * highest else TEXT
                canvas.label(x, y + 10, percent(share), step, "middle", fill=colour)
    base = 24 + len(shares) * _ROW
    span = math.ceil(max(_label_width((names[s] for s in starts), 180) + 14, step) / step)
    for j in range(0, len(starts) - span + 1, span):
        x = left + j * step
        canvas.box(x, base, 1, 16, GREY)
        canvas.label(x + 4, base + 11, names[starts[j]], span * step - 10, fill=MUTED)
    return Picture(title, canvas.svg(base + 22, title))


def sparklines(
    title: str, times: Sequence[str], rows: Sequence[tuple[str, Sequence[float], str]]
) -> Picture:
    """A row is a label, a share at each of two or more times, and a note. All have one scale."""
    canvas, height = Canvas(MEDIUM), 36
    left = _label_width((r[0] for r in rows), 190) + 16
    right = _label_width((r[2] for r in rows), 190) + 16
    step, highest = (MEDIUM - left - right) / (len(times) - 1), max(max(r[1]) for r in rows) or 1
    scale = (height - 8) / highest
    canvas.label(left, 10, f"Scale: 0% to {percent(highest)}", 400, fill=MUTED)
    for i, (label, shares, note) in enumerate(rows):
        base = 20 + (i + 1) * height
        points = [(left + j * step, base - s * scale) for j, s in enumerate(shares)]
        canvas.label(left - 16, base - 10, label, left - 16, "end")
        canvas.box(left, base, MEDIUM - left - right, 1, GRID)
        area = [(left, base), *points, (MEDIUM - right, base)]
        canvas.line(area, "none", fill=BLUE, fill_opacity=0.12)
        canvas.line(points, BLUE, stroke_width=1.5)
        canvas.dot(*points[-1], ORANGE)
        canvas.label(MEDIUM - right + 14, base - 10, note, right - 16, fill=MUTED)
    bottom = 20 + len(rows) * height
    canvas.label(left, bottom + 16, times[0], 200, fill=MUTED)
    canvas.label(MEDIUM - right, bottom + 16, times[-1], 200, "end", fill=MUTED)
    return Picture(title, canvas.svg(bottom + 28, title))


def _letter_width(letter: str) -> float:
    if letter in "MWmw%@" or letter > "\u024f":
        return 15.0 if letter > "\u2000" else 12.0
    if letter in "ijltfr.,:;' ()-":
        return 5.0
    return 7.7 if letter.islower() or letter.isdigit() else 10.1


def _label_width(labels: Iterable[str], most: float) -> float:
    return min(max((text_width(label[:100]) for label in labels), default=0) + 1, most)


def _panel(name: str, note: str) -> Canvas:
    canvas = Canvas(SMALL)
    canvas.label(0, 9, name, SMALL * 0.85, font_weight=600)
    canvas.legend(0, 28, _COMPARED)
    canvas.label(SMALL - 2, 28, note, SMALL - 160, "end", fill=MUTED)
    return canvas


def _shade(share: float) -> str:
    ends = zip((243, 245, 248), (196, 92, 0), strict=True)
    return "#" + "".join(f"{round(pale + (dark - pale) * share):02x}" for pale, dark in ends)
