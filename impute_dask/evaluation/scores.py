"""How close the fills of one column's hidden cells came."""

from typing import TypedDict

import numpy as np
import pyarrow as pa

from impute_dask.statistics.summary import Counts
from impute_dask.table import numbers
from impute_dask.table.arrays import codes, plain


class Score(TypedDict):
    error: float
    """The root mean square error of a number, or the share of wrong classes."""
    relative_error: float | None
    """The error over that of the mean or mode."""
    variance_kept: float | None
    """The variance of the fills over that of the true values; for classes, Gini impurity."""
    distance: float
    """Between the two distributions: Wasserstein in standard deviations, or total variation."""
    filled: float
    """The share of the hidden cells that got a value. The others count as the mean or mode."""


def score(truth: pa.Array, fills: pa.Array, visible: pa.Array, is_numeric: bool) -> Score:
    """`visible` is the column as the methods saw it."""
    filled = 1 - fills.null_count / len(fills)
    if is_numeric:
        wanted, found = numbers.floats(truth), numbers.floats(fills)
        known = numbers.floats(visible)[numbers.is_finite(visible)]
        mean = known.mean()
        found[~np.isfinite(found)] = mean
        error, baseline = (np.sqrt(np.mean((guess - wanted) ** 2)) for guess in (found, mean))
        spreads = found.var(), wanted.var()
        distance = np.abs(np.sort(found) - np.sort(wanted)).mean() / (
            np.append(known, wanted).std() or 1
        )
    else:
        seen = Counts.of(visible)
        levels = pa.concat_arrays([seen.values, plain(truth), plain(fills).drop_null()]).unique()
        wanted, found, mode = codes(truth, levels), codes(fills, levels), seen.counts.argmax()
        found = np.where(found < 0, mode, found)
        error, baseline = np.mean(found != wanted), np.mean(mode != wanted)
        shares = [np.bincount(c, minlength=len(levels)) / len(c) for c in (found, wanted)]
        spreads = 1 - shares[0] @ shares[0], 1 - shares[1] @ shares[1]
        distance = np.abs(shares[0] - shares[1]).sum() / 2
    return {
        "error": float(error),
        "relative_error": float(error / baseline) if baseline > 0 else None,
        "variance_kept": float(spreads[0] / spreads[1]) if spreads[1] > 0 else None,
        "distance": float(distance),
        "filled": filled,
    }
