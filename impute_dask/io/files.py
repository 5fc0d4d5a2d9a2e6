"""Files are written with a running checksum, so that the manifest costs no second read.

Moves many files. In an object store a move is a copy and a delete, so workers take a share.

Keeps a new local folder from being more readable than the files that it is made from.
"""

import json
import logging
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import IO, Any, NamedTuple, Self

import pyarrow as pa
import xxhash
from typing_extensions import TypedDict

from impute_dask.errors import ImputeError
from impute_dask.io.location import REQUEST_BYTES, Local, Location, is_remote
from impute_dask.retry import retried
from impute_dask.threads import Mapper, blocks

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


MOVES_PER_TASK = 256
_REQUESTS_AT_ONCE = 16

logger = logging.getLogger(__name__)


class Move(NamedTuple):
    """Safe to repeat: a source that is gone has been moved before."""

    source: Location
    target: Location | None
    """None deletes the source."""


def move_all(moves: Sequence[Move], mapper: Mapper | None = None) -> None:
    if mapper and len(moves) > MOVES_PER_TASK:
        try:
            mapper(move_all, [moves[part] for part in blocks(len(moves), MOVES_PER_TASK)], "Moving")
            return
        except ImputeError:
            logger.warning("The workers have failed, so the driver moves the remaining files")
    if len(moves) < 2 or isinstance(moves[0].source, Local):
        list(map(_move, moves))
        return
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(_move, moves))


def flush_all(files: Sequence[Location]) -> None:
    """The files and their folders. A disk joins the flushes that wait at the same time."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(lambda place: place.flush(), [*files, *{file.parent for file in files}]))


def _move(move: Move) -> None:
    source, target = move
    with suppress(FileNotFoundError):
        retried(lambda: source.move(target) if target else source.unlink())


def restrict(folder: Location, sources: Iterable[Location]) -> None:
    """Close the folder to its group, or to others, if those cannot read all of the sources."""
    if not isinstance(folder, Local):
        return
    own, above = os.stat(folder.url), set(Path(folder.resolved()).parents)
    files = {Path(source.resolved()) for source in sources if isinstance(source, Local)}
    # A folder above both protects both.
    folders = {
        parent for path in {file.parent for file in files} for parent in (path, *path.parents)
    }
    closed = 0
    for paths, for_group, for_others in (
        (files, stat.S_IRGRP, stat.S_IROTH),
        (folders - above, stat.S_IXGRP, stat.S_IXOTH),
    ):
        for status in (path.stat() for path in paths if path.exists()):
            if not status.st_mode & for_others:
                closed |= stat.S_IRWXO
            if not status.st_mode & (for_group if status.st_gid == own.st_gid else for_others):
                closed |= stat.S_IRWXG
    if own.st_mode & closed and os.geteuid() in (0, own.st_uid):
        os.chmod(folder.url, stat.S_IMODE(own.st_mode) & ~closed)
