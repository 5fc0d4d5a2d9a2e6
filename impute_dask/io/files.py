"""Operations on whole files: checksummed writes, bulk moves and permissions."""

import json
import logging
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import pyarrow as pa
import xxhash
from typing_extensions import TypedDict

from impute_dask.errors import ImputeError
from impute_dask.io.location import Local, Location
from impute_dask.parquet.reader import REQUEST_BYTES, is_remote
from impute_dask.retry import retried
from impute_dask.threads import Mapper, blocks

_BLOCK = 2**20

MOVES_PER_TASK = 256
_REQUESTS_AT_ONCE = 16

logger = logging.getLogger(__name__)


class FileDigest(TypedDict):
    size: int
    checksum: str


def checksum(file: pa.NativeFile) -> str:
    digest = xxhash.xxh3_128()
    for block in _read_range(file, 0, file.size()):
        digest.update(block)
    return f"xxh3-128:{digest.hexdigest()}"


class Sink:
    """Writes a file with a running checksum, so that the manifest needs no second read. The file is
    created by the first write, and deleted if the `with` block fails."""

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
        for block in _read_range(file, start, length):
            self.write(block)

    def flush(self) -> None:
        """`zipfile` calls this."""

    @property
    def written(self) -> FileDigest:
        return {"size": self.size, "checksum": f"xxh3-128:{self._digest.hexdigest()}"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._file is None:
            return
        if error_type is None:
            self._file.close()
            return
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            self.location.remove()


def copy_file(source: Location, target: Location) -> FileDigest:
    with source.open() as file, Sink(target) as sink:
        sink.copy(file, 0, file.size())
    return sink.written


def fingerprint(*parts: Any) -> str:
    """A short digest of JSON values."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def digest_of(content: bytes) -> FileDigest:
    return {"size": len(content), "checksum": checksum(pa.BufferReader(content))}


class Move(NamedTuple):
    """Safe to repeat: a source that is gone has been moved before."""

    source: Location
    target: Location | None
    """None deletes the source."""


def move_all(moves: Sequence[Move], mapper: Mapper | None = None) -> None:
    """In an object store a move is a copy and a delete, so many moves are shared among workers."""
    if mapper and len(moves) > MOVES_PER_TASK:
        try:
            mapper(move_all, [moves[part] for part in blocks(len(moves), MOVES_PER_TASK)], "Moving")
            return
        except ImputeError:
            logger.warning("The workers have failed, so the driver moves the remaining files")
    if len(moves) < 2 or isinstance(moves[0].source, Local):
        list(map(_move, moves))
    else:
        concurrently(_move, moves)


def flush_all(files: Sequence[Location]) -> None:
    """Flush the files and their folders, concurrently so that the disk can batch the flushes."""
    concurrently(lambda location: location.flush(), [*files, *{file.parent for file in files}])


def concurrently(operation: Callable[[Any], object], items: Iterable[Any]) -> None:
    """Run a file operation on each item in threads, so that their waits overlap."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(operation, items))


def restrict_permissions(folder: Location, sources: Iterable[Location]) -> None:
    """Keep a local folder from being more readable than the files that it is made from: remove the
    permissions of its group, or of others, if those cannot read all of the sources."""
    if not isinstance(folder, Local):
        return
    target, ancestors = os.stat(folder.url), set(Path(folder.resolved()).parents)
    files = {Path(source.resolved()) for source in sources if isinstance(source, Local)}
    parents = {file.parent for file in files}
    folders = parents.union(*(parent.parents for parent in parents))
    denied = 0
    for paths, for_group, for_others in (
        (files, stat.S_IRGRP, stat.S_IROTH),
        (folders - ancestors, stat.S_IXGRP, stat.S_IXOTH),  # a common ancestor protects both
    ):
        for status in (path.stat() for path in paths if path.exists()):
            if not status.st_mode & for_others:
                denied |= stat.S_IRWXO
            if not status.st_mode & (for_group if status.st_gid == target.st_gid else for_others):
                denied |= stat.S_IRWXG
    if target.st_mode & denied and os.geteuid() in (0, target.st_uid):
        os.chmod(folder.url, stat.S_IMODE(target.st_mode) & ~denied)


def _read_range(file: pa.NativeFile, start: int, length: int) -> Iterator[bytes]:
    for part in blocks(length, REQUEST_BYTES if is_remote(file) else _BLOCK):
        block = file.read_at(part.stop - part.start, start + part.start)
        if len(block) != part.stop - part.start:
            raise pa.ArrowInvalid("its footer points beyond its end")
        yield block


def _move(move: Move) -> None:
    source, target = move
    with suppress(FileNotFoundError):
        retried(lambda: source.move(target) if target else source.unlink())
