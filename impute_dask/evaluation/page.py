"""An evaluation as tables, and as a notebook cell."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from impute_dask.drawing import charts, page
from impute_dask.drawing.canvas import BLUE
from impute_dask.drawing.figures import number
from impute_dask.drawing.grid import Grid

if TYPE_CHECKING:
    from impute_dask.evaluation.evaluate import Evaluation


def cell(found: "Evaluation") -> str:
    errors = {row["method"]: row["relative_error"] or 0 for row in found.ranking}
    bars = [(method, [error], f"{error:.3f}") for method, error in errors.items()]
    parts = [
        page.heading(
            "How well each method fills",
            "Relative error: 1 is no better than the mean or mode, and 0 is perfect.",
            {"rows": f"{found.rows:,}", "cells hidden and guessed": f"{found.hidden:,}"},
        ),
        page.gallery([charts.bars("Relative error", bars, {"relative error": BLUE}, least=1)]),
        page.table(*grid(found.ranking)),
        page.folded("By column", page.table(*by_column(found, found.columns))),
    ]
    if about := found.downstream:
        title = f"Predicting {about['target']!r} with {about['model']}"
        parts.append(page.section(title, "Cross-validated.", page.table(*grid(about["scores"]))))
    return str(page.fragment(*parts))


def by_column(found: "Evaluation", names: Iterable[str]) -> Grid:
    ranked = ((name, found.columns[name]) for name in names)
    return grid(
        [{"column": "" if i else n} | row for n, own in ranked for i, row in enumerate(own)]
    )


def grid(rows: list[dict[str, Any]]) -> Grid:
    """Rows of scores. The share that was filled shows only if some fill is lacking."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if all(row.get("filled") == 1 for row in rows):
        names.remove("filled")
    headings = [name.replace("_", " ") for name in names]
    cells = [[_spell(name, row.get(name)) for name in names] for row in rows]
    return Grid(headings, cells, [h for h in headings if h not in ("column", "method", "note")])


def _spell(name: str, value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return number(value) if name in ("error", "rmse") else f"{value:.3f}"
