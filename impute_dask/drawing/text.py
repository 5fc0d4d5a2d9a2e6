"""Formatting of numbers, and the table type that the terminal, the pages and Prefect share."""

from collections.abc import Sequence
from typing import NamedTuple


def percent(share: float) -> str:
    """Rounding never gives 0% or 100%: only exactly none and exactly all do."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def minute(timestamp: str) -> str:
    """An ISO 8601 time without its seconds and its zone."""
    return timestamp[:16].replace("T", " ")


class Grid(NamedTuple):
    """A table before it is laid out."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    numbers: Sequence[str] = ()
    """The headings of the columns that are aligned to the right."""

    def records(self) -> list[dict[str, object]]:
        return [dict(zip(self.headings, row, strict=True)) for row in self.rows]


def format_cell(cell: object) -> object:
    return f"{cell:,}" if isinstance(cell, int) else "" if cell is None else cell
