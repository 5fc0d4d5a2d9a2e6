"""Saves stored classes as JSON and NumPy arrays. Nothing is pickled, and loading runs no code."""

import io
import json
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.io.files import FileDigest, Sink
from impute_dask.io.location import Location
from impute_dask.io.manifest import decode_schema, encode_schema
from impute_dask.table.stored import BY_CLASS, BY_NAME, LazyArtifact

_CACHE_BYTES = 400 * 2**20
_DOCUMENT = "document"

_loaded: OrderedDict[str, tuple[Any, int]] = OrderedDict()
_released: OrderedDict[str, int] = OrderedDict()
_cache_lock = threading.Lock()


class Packer:
    """Turns a value into JSON, and collects its arrays and lazy artifacts separately."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.artifacts: list[ArtifactFile] = []

    def pack(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if np.isfinite(value) else {"float": repr(value)}
        if isinstance(value, list):
            return [self.pack(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [self.pack(item) for item in value]}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": {key: self.pack(item) for key, item in value.items()}}
        if isinstance(value, dict):
            return {"pairs": [[self.pack(key), self.pack(item)] for key, item in value.items()]}
        if isinstance(value, Fraction):
            return {"fraction": str(value)}
        if isinstance(value, np.ndarray):
            self.arrays[name := f"a{len(self.arrays)}"] = value
            return {"array": name}
        if isinstance(value, pa.Array):
            return {"arrow": self.pack(np.frombuffer(_serialize(value), np.uint8))}
        if isinstance(value, pa.DataType):
            return {"type": encode_schema(pa.schema([("", value)]))}
        if isinstance(value, ArtifactFile):
            self.artifacts.append(value)
            return {"stash": [value.path, value.written]}
        name, _, attributes = BY_CLASS[type(value)]
        return {"class": [name, {k: self.pack(getattr(value, a)) for k, a in attributes.items()}]}


def unpack(packed: Any, arrays: Mapping[str, np.ndarray], folder: Location) -> Any:
    """The inverse of `Packer.pack`."""
    if isinstance(packed, list):
        return [unpack(item, arrays, folder) for item in packed]
    if not isinstance(packed, dict):
        return packed
    build = partial(unpack, arrays=arrays, folder=folder)
    ((kind, content),) = packed.items()
    match kind:
        case "float":
            return float(content)
        case "tuple":
            return tuple(build(content))
        case "dict":
            return {key: build(item) for key, item in content.items()}
        case "pairs":
            return dict(build(content))
        case "fraction":
            return Fraction(content)
        case "array":
            return arrays[content]
        case "arrow":
            return _deserialize(build(content))
        case "type":
            return decode_schema(content).types[0]
        case "stash":
            return ArtifactFile(folder, f"parts/{content[0].rpartition('/')[2]}", content[1])
        case "class":
            _, cls, attributes = BY_NAME[content[0]]
            return cls(**{attributes[key]: build(item) for key, item in content[1].items()})
    raise KeyError(kind)


def write_arrays(location: Location, arrays: Mapping[str, np.ndarray]) -> FileDigest:
    """An .npz file whose bytes depend on the arrays alone."""
    with Sink(location) as sink, zipfile.ZipFile(sink, "w") as archive:  # type: ignore[call-overload]
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return sink.written


def read_arrays(location: Location) -> dict[str, np.ndarray]:
    try:
        with (
            location.open() as file,
            np.load(io.BufferedReader(file), allow_pickle=False) as archive,
        ):
            return dict(archive)
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError) as error:
        raise InputError(
            f"The model file {location} is missing or damaged ({error}). Copy the model's whole "
            "folder again, or fit anew."
        ) from error


@dataclass(frozen=True)
class ArtifactFile(LazyArtifact[Any]):
    """A file in a model's folder. Each process has an LRU cache of them, of a fixed size."""

    folder: Location
    path: str
    written: FileDigest

    @classmethod
    def keep(cls, folder: Location, value: Any) -> "ArtifactFile":
        packer, temporary = Packer(), folder / f"parts/{uuid4().hex}.tmp"
        document = np.frombuffer(json.dumps(packer.pack(value)).encode(), np.uint8)
        written = write_arrays(temporary, packer.arrays | {_DOCUMENT: document})
        artifact = cls(folder, f"parts/{written['checksum'].partition(':')[2]}.npz", written)
        temporary.move(folder / artifact.path)
        with _cache_lock:
            artifact._evict()
            _loaded[artifact.path] = value, written["size"]
        return artifact

    def load(self) -> Any:
        with _cache_lock:
            if self.path not in _loaded:
                self._evict()
                arrays = read_arrays(self.folder / self.path)
                value = unpack(json.loads(arrays[_DOCUMENT].tobytes()), arrays, self.folder)
                _loaded[self.path] = value, self.written["size"]
            _loaded.move_to_end(self.path)
            return _loaded[self.path][0]

    def release(self, cached_bytes: int = 0) -> None:
        with _cache_lock:
            _released[self.path] = self.written["size"]
            _released.move_to_end(self.path)
            while sum(_released.values()) > cached_bytes:
                _loaded.pop(_released.popitem(last=False)[0], None)

    def _evict(self) -> None:
        room = _CACHE_BYTES - self.written["size"]
        while _loaded and sum(size for _, size in _loaded.values()) > room:
            _loaded.popitem(last=False)


def clear_artifact_cache() -> None:
    with _cache_lock:
        _loaded.clear()
        _released.clear()


def _serialize(array: pa.Array) -> pa.Buffer:
    batch, sink = pa.record_batch([array], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _deserialize(encoded: np.ndarray) -> pa.Array:
    array = pa.ipc.open_stream(pa.py_buffer(encoded)).read_next_batch().column(0)
    array.validate(full=not pa.types.is_string(array.type))
    return array
