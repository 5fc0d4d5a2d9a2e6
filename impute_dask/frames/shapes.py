"""Series, arrays and pandas' index levels as the columns of a frame, and the way back."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.frames.libraries import library_of

Back = Callable[[Any], Any]


def as_frame(given: Any, wanted: Collection[str]) -> tuple[Any, Back]:
    """An index level is a column only if it is `wanted`, as by `order_by`."""
    if isinstance(given, np.ndarray):
        return _from_array(given)
    if type(given).__name__ == "Series":
        frame, back = as_frame(given.to_frame(), wanted)
        return frame, lambda filled: _to_series(back(filled), given.name)
    if library_of(given) != "pandas":
        return given, lambda filled: filled
    levels = [name for name in given.index.names if name in wanted and name not in given]
    if not levels:
        return given, lambda filled: filled
    frame = given.assign(**{name: given.index.get_level_values(name) for name in levels})
    return frame, lambda filled: filled.drop(columns=levels, errors="ignore")


def array_names(count: int) -> list[str]:
    return [f"x{j}" for j in range(count)]


def _from_array(array: np.ndarray) -> tuple[pa.Table, Back]:
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiub" or np.ma.isMaskedArray(array):
        raise InputError(
            "An array must hold numbers in one or two dimensions, with NaN for a gap. Give "
            "anything else as a data frame."
        )

    def back(filled: pa.Table) -> np.ndarray:
        values = np.column_stack([column.to_numpy() for column in filled.columns])
        return values[:, 0] if array.ndim == values.shape[1] == 1 else values

    columns = np.ascontiguousarray(np.atleast_2d(array.T))
    return pa.table(list(columns), array_names(len(columns))), back


def _to_series(frame: Any, name: Any) -> Any:
    """With an indicator beside it, it stays a frame."""
    return frame[frame.columns[0]].rename(name) if len(frame.columns) == 1 else frame
