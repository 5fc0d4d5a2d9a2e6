from typing import Literal

import numpy as np
from pydantic import Field

from impute_dask.methods.protocol.series import Series
from impute_dask.series.gaps import SeriesFills, SeriesGaps, SkipReason
from impute_dask.stats.sorting import mode_index, ranks
from impute_dask.table import numbers
from impute_dask.table.arrays import decoded


class MovingWindow(Series):
    """Fill with the mean or median of the rows around a gap; a category takes their mode.

    It evens out noise (Moritz and Bartz-Beielstein, 2017), but it flattens peaks, and a window
    that is not centred lags behind a trend. Only observed values count, never other fills.
    """

    name = "moving_window"
    averages = True

    window: int = Field(5, ge=2, le=10_000, description="Its rows, counting the gap's own.")
    statistic: Literal["mean", "median"] = Field("mean", description="What numbers are given.")
    center: bool = Field(
        True,
        description="Centre the window on the gap. If false it ends there, and sees no future.",
    )

    def reach(self) -> tuple[int, int]:
        return (self.window // 2, (self.window - 1) // 2) if self.center else (self.window - 1, 0)

    def answer(self, gaps: SeriesGaps, is_numeric: bool) -> SeriesFills:
        before, after = self.reach()
        near = gaps.around(before, after)
        inside = near.exists & (near.steps >= -before) & (near.steps <= after)
        if is_numeric:
            combine = _mean if self.statistic == "mean" else _median
            values = numbers.from_raw(combine(near.raw_values, inside), near.values.type)
        else:
            codes = ranks(decoded(near.values)).reshape(inside.shape)
            values = near.values.take(mode_index(codes, inside))
        return SeriesFills.of(values).only(np.any(inside, axis=0), SkipReason.EMPTY_WINDOW)


def _mean(raw: np.ndarray, inside: np.ndarray) -> np.ndarray:
    terms = np.where(inside, numbers.summable(raw, len(raw)), 0)
    counts = np.maximum(inside.sum(axis=0), 1)
    if terms.dtype.kind == "f":
        # Scaled by a power of two, which is exact, so that the total cannot overflow.
        return (terms * 2.0**-14).sum(axis=0) / counts * 2.0**14
    return numbers.divide(terms.sum(axis=0), counts.astype(terms.dtype))


def _median(raw: np.ndarray, inside: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.where(inside, raw, raw.max()), axis=0)
    counts, gap = np.maximum(inside.sum(axis=0), 1), np.arange(raw.shape[1])
    return numbers.midpoint(ordered[(counts - 1) // 2, gap], ordered[counts // 2, gap])
