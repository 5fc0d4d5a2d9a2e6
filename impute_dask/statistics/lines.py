"""Points on the straight line between two values."""

import numpy as np

from impute_dask.table import numbers


def between(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The ticks that lie a share of the way from `start` to `end`."""
    low, high = np.minimum(start, end), np.maximum(start, end)
    if start.dtype.kind == "f":
        return np.clip(start * (1 - share) + end * share, low, high)
    # Floats hold only the rise, counted from an even number so that ties still go to even.
    start, end = numbers.summable(np.stack([start, end]), 2)
    rise = np.rint((start % 2).astype(float) + (end - start).astype(float) * share)
    whole = np.frompyfunc(int, 1, 1)(rise) if start.dtype == object else rise.astype(np.int64)
    return np.clip(start - start % 2 + whole, low.astype(start.dtype), high.astype(start.dtype))
