"""Sums up the glimpses as bins, variances and correlations, in which no single row shows."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from impute_dask.pipeline.filling.glimpses import Glimpse, cells_of, shown_levels
from impute_dask.pipeline.fitted.model import Model
from impute_dask.storage.output.manifest import Comparison, Effects
from impute_dask.table.literals import as_text

_MOST_COLUMNS = 24
_MOST_BINS = 30
_MOST_PAIRS = 12
_LEAST_PAIRED_ROWS = 10
_TAIL = 0.005
_LARGEST = 1e150
"""Beyond this a square overflows. Such values are left out, like infinite ones."""


def measure(glimpses: Sequence[Glimpse], model: Model) -> Effects:
    names = dict.fromkeys(name for glimpse in glimpses for name in glimpse["columns"])
    position, parts = {name: j for j, name in enumerate(names)}, list(map(cells_of, glimpses))
    rows, start = sum(part.shape[2] for part in parts), 0
    cells, fill_weights = np.full((len(names), 3, rows), np.nan), np.zeros((len(names), rows))
    weights = np.zeros(rows)
    for glimpse, part in zip(glimpses, parts, strict=True):
        at, own = [position[n] for n in glimpse["columns"]], slice(start, start + part.shape[2])
        cells[at, :, own], weights[own], start = part, glimpse["weight"], own.stop
        fill_weights[at, own] = np.array(glimpse["fill_weights"])[:, None]
    cells[np.abs(cells) > _LARGEST] = np.nan

    fills = np.sum(fill_weights * ~np.isnan(cells[:, 2]), axis=1)
    columns: dict[str, Comparison] = {}
    for name in sorted(names, key=lambda name: -fills[position[name]])[:_MOST_COLUMNS]:
        before, after, made = cells[position[name]]
        observed, filled = _known(before, weights), _known(made, fill_weights[position[name]])
        if not (len(observed[0]) and len(filled[0])):
            continue
        if (levels := shown_levels(model, name)) is not None:
            columns[name] = _by_level(levels, observed, filled)
            continue
        columns[name] = _by_bin(observed, filled)
        if (variance := _variance(*observed)) and len((kept := _known(after, weights))[0]):
            columns[name]["variance_kept"] = round(_variance(*kept) / variance, 4)

    numeric = [name for name in names if model.columns[name].is_numeric]
    at = [position[name] for name in numeric]
    pairs = _moved_pairs(cells[at, 0], cells[at, 1], weights) if numeric else []
    moved = [(numeric[i], numeric[j], old, new) for i, j, old, new in pairs]
    return {"rows": rows, "columns": columns, "correlations": moved}


Weighted = tuple[np.ndarray, np.ndarray]


def _known(values: np.ndarray, weights: np.ndarray) -> Weighted:
    known = ~np.isnan(values)
    return values[known], weights[known] / (weights[known].sum() or 1)


def _variance(values: np.ndarray, shares: np.ndarray) -> float:
    values = values - values[0]
    return float(shares @ (values - shares @ values) ** 2)


def _shares(bins: np.ndarray, shares: np.ndarray, count: int) -> list[float]:
    return np.bincount(bins.astype(np.intp), shares, count).round(4).tolist()


def _by_level(levels: pa.Array, observed: Weighted, filled: Weighted) -> Comparison:
    labels = as_text(levels).to_pylist()
    labels += ["(others)"] * int(min(observed[0].min(), filled[0].min()) < 0)
    old, new = (_shares(found % len(labels), w, len(labels)) for found, w in (observed, filled))
    return {"observed": old, "filled": new, "levels": labels}


def _by_bin(observed: Weighted, filled: Weighted) -> Comparison:
    """Bins of a round width, over all but the far tails."""
    ordered = [np.sort(values) for values, _ in (observed, filled)]
    low = min(float(values[int(_TAIL * len(values))]) for values in ordered)
    high = max(float(values[-1 - int(_TAIL * len(values))]) for values in ordered)
    wanted = min(max(2 * len(ordered[0]) ** 0.5, 8), _MOST_BINS)
    least = max((high - low) / wanted, abs(high) * 1e-12, 1e-300) if high > low else abs(high) or 1
    if all((values == np.rint(values)).all() for values in ordered):
        least = max(least, 1)
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    start = math.floor(low / step) * step
    count = max(int((high - start) / step), 0) + 1
    old, new = (
        _shares(np.clip((values - start) / step + 1e-9, 0, count - 1), shares, count)
        for values, shares in (observed, filled)
    )
    return {"observed": old, "filled": new, "start": start, "step": step}


def _moved_pairs(
    before: np.ndarray, after: np.ndarray, weights: np.ndarray
) -> list[tuple[int, int, float, float]]:
    old, new = _correlations(before, weights), _correlations(after, weights)
    moves = np.triu(np.nan_to_num(np.abs(new - old)), 1)
    largest = (divmod(int(k), len(moves)) for k in np.argsort(-moves, None)[:_MOST_PAIRS])
    return [
        (i, j, round(float(old[i, j]), 4), round(float(new[i, j]), 4))
        for i, j in largest
        if moves[i, j] > 1e-6
    ]


def _correlations(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Pearson's r for each pair, over the rows that have both."""
    known = ~np.isnan(values)
    first = values[np.arange(len(values)), known.argmax(axis=1), None]
    x, has = np.where(known, values - first, 0), known.astype(float)
    with np.errstate(all="ignore"):
        weighted, total = x * weights, (has * weights) @ has.T
        means, squares = weighted @ has.T / total, (weighted * x) @ has.T / total
        variances = squares - means**2
        spreads = np.sqrt(np.where(variances > 1e-12 * squares, variances, np.nan))
        r = (weighted @ x.T / total - means * means.T) / (spreads * spreads.T)
    return np.where(has @ has.T >= _LEAST_PAIRED_ROWS, np.clip(r, -1, 1), np.nan)
