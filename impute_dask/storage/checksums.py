"""Files are written with a running checksum, so that the manifest costs no second read."""

import json
from collections.abc import Iterator
from contextlib import suppress
from types import TracebackType
from typing import IO, Any, Self

import pyarrow as pa
import xxhash
from typing_extensions import TypedDict

from impute_dask.storage.location import REQUEST_BYTES, Location, is_remote
from impute_dask.threads import blocks

_BLOCK = 2**20


class Written(TypedDict):
    size: int
    checksum: str


def read_range(file: pa.NativeFile, start: int, length: int) -> Iterator[bytes]:
    for part in blocks(length, REQUEST_BYTES if is_remote(file) else _BLOCK):
        block = file.read_at(part.stop - part.start, start + part.start)
        if len(block) != part.stop - part.start:
            raise pa.ArrowInvalid("its footer points beyond its end")
        yield block


def checksum(file: pa.NativeFile) -> str:
    digest = xxhash.xxh3_128()
    for block in read_range(file, 0, file.size()):
        digest.update(block)
    return f"xxh3-128:{digest.hexdigest()}"


class Sink:
    """A file that comes into being with its first byte, and is deleted if its writer fails."""

    def __init__(self, location: Location) -> None:
        self.location, self.size = location, 0
        self._digest = xxhash.xxh3_128()
        self._file: IO[bytes] | None = None

    def write(self, block: Any) -> int:
        if self._file is None:
            self._file = self.location.sink()
        self._file.write(block)
        self._digest.update(block)
        self.size += (length := memoryview(block).nbytes)
        return length

    def copy(self, file: pa.NativeFile, start: int, length: int) -> None:
        for block in read_range(file, start, length):
            self.write(block)

    def flush(self) -> None:
        """`zipfile` calls this."""

    @property
    def written(self) -> Written:
        return {"size": self.size, "checksum": f"xxh3-128:{self._digest.hexdigest()}"}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._file is None:
            return
        if error is None:
            self._file.close()
            return
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            self.location.remove()


def copy_file(source: Location, target: Location) -> Written:
    with source.open() as file, Sink(target) as sink:
        sink.copy(file, 0, file.size())
    return sink.written


def fingerprint(*parts: Any) -> str:
    """A short digest of JSON values."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def bytes_written(content: bytes) -> Written:
    return {"size": len(content), "checksum": checksum(pa.BufferReader(content))}
