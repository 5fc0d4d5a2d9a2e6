"""Converts pandas, Polars, Arrow and NumPy objects to Arrow tables, and applies a `Revision`.

A revision is applied to the original frame, so that untouched columns make no round trip.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError, quoted_list
from impute_dask.frames.revision import Revision
from impute_dask.io.schemas import is_compatible
from impute_dask.table.arrays import contiguous, decoded, patch, working, working_type
from impute_dask.table.numbers import is_number

ConvertBack = Callable[[Any], Any]


_SUPPORTED_HINT = (
    "Give a pandas, Polars or Dask DataFrame, an Arrow table or a NumPy array; `run` takes files"
)


class Adapter(NamedTuple):
    to_arrow: Callable[[Any], pa.Table]
    revised: Callable[[Any, Revision], Any]
    unconverted: Callable[[Any, Container[str]], list[str]] = lambda *_: []
    """The columns with gaps that are not among these names, which Arrow could convert."""


def library_of(frame: Any) -> str:
    """Read from the frame's class, so that no library is imported only to rule it out."""
    for cls in type(frame).__mro__:
        if cls.__name__ in ("DataFrame", "Table", "RecordBatch"):
            return cls.__module__.partition(".")[0]
    return ""


def adapter_of(frame: Any) -> Adapter:
    if (adapter := _ADAPTERS.get(library_of(frame))) is None:
        remedy = "Call its collect() first" if hasattr(frame, "collect") else _SUPPORTED_HINT
        raise InputError(f"Cannot fill a {type(frame).__name__}. {remedy}.")
    return adapter


def as_frame(given: Any, wanted: Collection[str]) -> tuple[Any, ConvertBack]:
    """A series or an array as a frame, and the function that converts the result back.

    A pandas index level becomes a column only if it is `wanted`, as by `order_by`.
    """
    if isinstance(given, np.ndarray):
        return _from_array(given)
    if type(given).__name__ == "Series":
        frame, back = as_frame(given.to_frame(), wanted)
        return frame, lambda filled: _to_series(back(filled), given.name)
    if (library := library_of(given)) not in ("pandas", "dask"):
        return given, lambda filled: filled
    names = (given._meta if library == "dask" else given).index.names
    levels = [name for name in names if name in wanted and name not in given.columns]
    if not levels:
        return given, lambda filled: filled
    add = partial(_with_levels, levels)
    frame = given.map_partitions(add, meta=add(given._meta)) if library == "dask" else add(given)
    return frame, lambda filled: filled.drop(columns=levels, errors="ignore")


def _with_levels(levels: list[str], frame: Any) -> Any:
    return frame.assign(**{name: frame.index.get_level_values(name) for name in levels})


def array_names(count: int) -> list[str]:
    return [f"x{j}" for j in range(count)]


def _distinct(names: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"The frame has several columns named {quoted_list(repeated)}. Rename them."
        )
    return names


def _from_array(array: np.ndarray) -> tuple[pa.Table, ConvertBack]:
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
    """A series that gained an indicator column stays a frame."""
    return frame[frame.columns[0]].rename(name) if len(frame.columns) == 1 else frame


def _from_arrow(frame: Any) -> pa.Table:
    _distinct(frame.schema.names)
    return pa.table(frame)


def _with_compatible_type(array: pa.Array, values: pa.Array) -> pa.Array:
    """A column with no value may have any type, and takes that of a saved model's fills."""
    if is_compatible(array.type, values.type):
        return array
    return pa.nulls(len(array), working_type(values.type))


def _patched(column: pa.ChunkedArray, rows: np.ndarray, values: pa.Array) -> pa.Array:
    array = _with_compatible_type(contiguous(column), values)
    if types.is_dictionary(array.type):
        widened = array.cast(pa.dictionary(pa.int32(), working(array.dictionary).type))
        patched = patch(widened, rows, decoded(values))
        indices = patched.indices.cast(array.type.index_type)
        levels = patched.dictionary.cast(array.type.value_type)
        return pa.DictionaryArray.from_arrays(indices, levels, ordered=array.type.ordered)
    return patch(working(array), rows, values).cast(array.type)


def _arrow_revised(frame: Any, revision: Revision) -> Any:
    table = pa.table(frame) if revision.rows is None else pa.table(frame).take(revision.rows)
    for name, (rows, values) in revision.values.items():
        position = table.schema.get_field_index(name)
        patched = _patched(table[name], rows, values)
        table = table.set_column(position, table.field(position).with_type(patched.type), patched)
    table = table.drop_columns(revision.dropped)
    for name, flags in revision.added.items():
        table = table.append_column(pa.field(name, pa.bool_(), False), pa.array(flags))
    if isinstance(frame, pa.RecordBatch):
        return pa.RecordBatch.from_arrays(list(map(contiguous, table.columns)), schema=table.schema)
    return table


def _from_pandas(frame: Any) -> pa.Table:
    """A column of mixed Python objects has no Arrow type, and is left as it is."""
    columns = {}
    for position, name in enumerate(_distinct([str(label) for label in frame.columns])):
        with suppress(pa.ArrowException, TypeError):
            columns[name] = pa.array(frame.iloc[:, position], from_pandas=True)
    return pa.table(columns)


def _mixed_columns(frame: Any, names: Container[str]) -> list[str]:
    return [str(c) for c in frame.columns if str(c) not in names and frame[c].hasnans]


def _pandas_revised(frame: Any, revision: Revision) -> Any:
    import pandas as pd

    labels = {str(label): label for label in frame.columns}
    result = frame.copy() if revision.rows is None else frame.iloc[revision.rows].copy()
    if revision.added_rows and pd.api.types.is_integer_dtype(frame.index) and frame.index.is_unique:
        new_labels = frame.index.max() + 1 + np.arange(revision.added_rows)
        new_index = pd.Index(new_labels, name=frame.index.name)
        result.index = result.index[: -revision.added_rows].append(new_index)
    for name, (rows, values) in revision.values.items():
        cells, values = result[labels[name]].array.copy(), decoded(values)
        if cells.dtype.kind == "f" and not is_number(values.type):  # it held nothing but NaN
            cells = pd.array(np.full(len(cells), None), object)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            new = values.to_pandas()
            cells = cells.add_categories(pd.Index(new.unique()).difference(cells.categories))
            cells[rows] = new.to_numpy()
        elif pd.api.types.is_object_dtype(cells.dtype):
            cells[rows] = values.to_pylist()
        else:
            cells[rows] = values.to_pandas().astype(cells.dtype).array
        dtype = object if pd.api.types.is_object_dtype(cells.dtype) else None
        result[labels[name]] = pd.Series(cells, index=result.index, dtype=dtype)
    return result.drop(columns=[labels[name] for name in revision.dropped]).assign(**revision.added)


def _polars_revised(frame: Any, revision: Revision) -> Any:
    import polars as pl

    result = frame if revision.rows is None else frame[revision.rows]
    columns = [pl.Series(name, flags) for name, flags in revision.added.items()]
    for name, (rows, values) in revision.values.items():
        column = decoded(working(result[name].to_arrow()))
        patched = pl.Series(name, patch(_with_compatible_type(column, values), rows, values))
        is_same = is_compatible(column.type, values.type)
        columns.append(patched.cast(result[name].dtype) if is_same else patched)
    return result.with_columns(columns).drop(revision.dropped)


_ADAPTERS = {
    "pyarrow": Adapter(_from_arrow, _arrow_revised),
    "pandas": Adapter(_from_pandas, _pandas_revised, _mixed_columns),
    "polars": Adapter(lambda frame: frame.to_arrow(), _polars_revised),
}
