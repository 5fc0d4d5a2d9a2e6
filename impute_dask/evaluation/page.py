"""An evaluation as a notebook cell."""

from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from impute_dask.drawing import charts, page
from impute_dask.drawing.canvas import BLUE
from impute_dask.drawing.figures import number

if TYPE_CHECKING:
    from impute_dask.evaluation.evaluate import Evaluation


def cell(found: "Evaluation") -> str:
    errors = {row["method"]: row["relative_error"] or 0 for row in found.ranking}
    bars = [(method, [error], f"{error:.3f}") for method, error in errors.items()]
    by_column = [{"column": name} | row for name, rows in found.columns.items() for row in rows]
    parts = [
        page.heading(
            "How well each method fills",
            "Relative error: 1 is no better than the mean or mode, and 0 is perfect.",
            {"rows": f"{found.rows:,}", "cells hidden and guessed": f"{found.hidden:,}"},
        ),
        page.gallery([charts.bars("Relative error", bars, {"relative error": BLUE}, least=1)]),
        _grid(found.ranking),
        page.folded("By column", _grid(by_column)),
    ]
    if about := found.downstream:
        title = f"Predicting {about['target']!r} with {about['model']}"
        parts.append(page.section(title, "Cross-validated.", _grid(about["scores"])))
    return str(page.fragment(*parts))


def _grid(rows: list[dict[str, Any]]) -> Markup:
    names = list(dict.fromkeys(name for row in rows for name in row))
    headings = [name.replace("_", " ").capitalize() for name in names]
    values = ([row.get(name) for name in names] for row in rows)
    cells = [[number(v) if isinstance(v, float) else v for v in row] for row in values]
    numeric = [h for h in headings if h not in ("Column", "Method", "Note")]
    return page.table(headings, cells, numeric)
