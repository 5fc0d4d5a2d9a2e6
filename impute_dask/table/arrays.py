"""Operations on Arrow arrays, and their conversion to working types.

Methods see a small set of *working types*: every string type becomes `string` (dictionary-encoded
or not), half floats become `float32`, and extension types become their storage type.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types


def value_type(type_: pa.DataType) -> pa.DataType:
    """The type of the values themselves, without a dictionary or an extension around them."""
    if isinstance(type_, pa.BaseExtensionType):
        return value_type(type_.storage_type)
    return value_type(type_.value_type) if types.is_dictionary(type_) else type_


def working_type(type_: pa.DataType) -> pa.DataType:
    type_ = value_type(type_)
    if types.is_large_string(type_) or types.is_string_view(type_):
        return pa.string()
    if types.is_large_binary(type_) or types.is_binary_view(type_):
        return pa.binary()
    if types.is_float16(type_):
        return pa.float32()
    if types.is_decimal(type_) and type_.byte_width < 16:
        return pa.decimal128(type_.precision, type_.scale)
    return type_


def working(array: pa.Array) -> pa.Array:
    """The same values in their working type. Strings keep their dictionary, which is faster."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    type_ = working_type(array.type)
    if types.is_dictionary(array.type) and types.is_string(type_):
        type_ = pa.dictionary(pa.int32(), type_)
    return array if array.type == type_ else array.cast(type_)


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def compact(array: pa.Array) -> pa.Array:
    """Drop the unused dictionary entries of a few cells taken from a long column."""
    if types.is_dictionary(array.type) and len(array.dictionary) > len(array):
        return array.dictionary_decode().dictionary_encode()
    return array


def contiguous(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def concat(arrays: Sequence[pa.Array]) -> pa.Array:
    """Concatenate arrays of one column, of which only some may be dictionary-encoded."""
    if len(arrays) == 1:
        return arrays[0]
    if any(array.type != arrays[0].type for array in arrays):
        arrays = [decoded(array) for array in arrays]
    return pa.concat_arrays(arrays)


def is_present(array: pa.Array) -> np.ndarray:
    """A new boolean mask of the cells that are not null."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count == 0)
    bits = np.frombuffer(array.buffers()[0], np.uint8)
    end = array.offset + len(array)
    return np.unpackbits(bits, count=end, bitorder="little")[array.offset :].view(bool)


def is_true(array: pa.Array) -> np.ndarray:
    """A boolean array as a mask, with null as false."""
    return pc.fill_null(array, False).to_numpy(zero_copy_only=False)


def buffer_view(array: pa.Array, dtype: np.typing.DTypeLike) -> np.ndarray:
    """A zero-copy view of a fixed-width array. The values of null cells are arbitrary."""
    if len(array) == 0:
        return np.empty(0, dtype)
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, len(array), start)


def from_buffer(
    values: np.ndarray, type_: pa.DataType, present: np.ndarray | None = None
) -> pa.Array:
    """The inverse of `buffer_view`."""
    bits = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    memory = pa.py_buffer(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    return pa.Array.from_buffers(type_, len(values), [bits, memory])


def set_null(array: pa.Array, mask: np.ndarray) -> pa.Array:
    """The array with the masked cells set to null."""
    if _is_fixed_width(array.type):
        values = buffer_view(array, _slot_type(array.type))
        return from_buffer(values, array.type, is_present(array) & ~mask)
    return array.take(pa.array(np.arange(len(array)), mask=mask))


def patch(array: pa.Array, rows: np.ndarray, values: pa.Array) -> pa.Array:
    """A copy of the array with `values` at `rows`."""
    if types.is_dictionary(array.type):
        values = pc.dictionary_encode(values)
        used = values.dictionary.cast(array.dictionary.type)
        new = used.filter(pc.invert(pc.is_in(used, array.dictionary)))
        dictionary = pa.concat_arrays([array.dictionary, new])
        indices = pc.index_in(used, dictionary).take(values.indices)
        indices = patch(array.indices.cast(pa.int32()), rows, indices)
        return pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)
    values = values if values.type == array.type else decoded(values).cast(array.type)
    if _is_fixed_width(array.type):
        patched, present = buffer_view(array, _slot_type(array.type)).copy(), is_present(array)
        patched[rows], present[rows] = buffer_view(values, patched.dtype), is_present(values)
        return from_buffer(patched, array.type, None if present.all() else present)
    order = np.arange(len(array))
    order[rows] = len(array) + np.arange(len(rows))
    return pa.concat_arrays([array, values]).take(order)


def repeat(value: pa.Array, times: int) -> pa.Array:
    """Repeat the single element of `value`. A string is stored once, in a dictionary."""
    indices = from_buffer(np.zeros(times, np.int32), pa.int32())
    if types.is_string(value.type) and not value.null_count:
        return pa.DictionaryArray.from_arrays(indices, value, safe=False)
    return value.take(indices)


def codes(array: pa.Array, levels: pa.Array) -> np.ndarray:
    """Each cell's position among the levels, or -1 where it is null or not among them."""
    if types.is_dictionary(array.type):
        positions = pc.index_in(array.dictionary, levels).take(array.indices)
    else:
        positions = pc.index_in(array, levels)
    return pc.fill_null(positions, -1).to_numpy()


def factorize(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order of appearance, and each key's position among them."""
    encoded = pc.dictionary_encode(from_buffer(keys, pa.from_numpy_dtype(keys.dtype)))
    return buffer_view(encoded.dictionary, keys.dtype), buffer_view(encoded.indices, np.int32)


def run_starts(keys: np.ndarray) -> np.ndarray:
    """The positions at which a run of equal keys begins."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)])


def within(sorted_keys: np.ndarray, span: slice) -> slice:
    """The part of a sorted array that lies in the span."""
    return slice(*np.searchsorted(sorted_keys, (span.start, span.stop)).tolist())


def find(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's position in a sorted array, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    at = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[at] == keys, at, -1)


def _is_fixed_width(type_: pa.DataType) -> bool:
    primitive = types.is_primitive(type_) and not types.is_boolean(type_)
    return (primitive and not types.is_null(type_)) or types.is_decimal(type_)


def _slot_type(type_: pa.DataType) -> str:
    return f"{'u' if type_.byte_width <= 8 else 'V'}{type_.byte_width}"
