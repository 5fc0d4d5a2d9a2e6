"""A table before it is laid out, so that the terminal, a page and Prefect show the same one."""

from collections.abc import Sequence
from typing import NamedTuple


class Grid(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    numbers: Sequence[str] = ()
    """The headings of the columns that are aligned to the right."""

    def records(self) -> list[dict[str, object]]:
        return [dict(zip(self.headings, row, strict=True)) for row in self.rows]


def spell(cell: object) -> object:
    return f"{cell:,}" if isinstance(cell, int) else "" if cell is None else cell
