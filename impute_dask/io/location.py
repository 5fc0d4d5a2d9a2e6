"""A file or folder, on this machine or in any store that fsspec reaches."""

import errno
import glob
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeVar
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.parquet.reader import REQUEST_BYTES

T = TypeVar("T")
Place = str | os.PathLike[str]

CREDENTIALS_PATTERN = re.sub(
    r"(?<!\\)[a-z]",
    lambda letter: f"[{letter[0].upper()}{letter[0]}]",
    r"://[^/@]*:[^@]*@|^https?://([^/]*@|.*\?)|[?&](sig|token|x-amz-\w+)=",
)
"""Matches a URL with a password or token. It lists both cases, as JSON Schema has no flags."""
_FETCH_WHOLE = 2 * REQUEST_BYTES
_DOWNLOAD_LIMIT = 256 * 2**20
"""Without range requests a file is held in memory, and downloaded again for each pass."""


class Stamp(NamedTuple):
    """A file's size and version in a listing. An equal stamp means that the file is unchanged. If
    it differs, only the checksum can tell."""

    size: int
    version: str


def without_credentials(url: str) -> str:
    """The URL without its user name and password, for display."""
    return re.sub(r"(?<=://)[^/?#]*@", "", url, count=1)


def refuse_credentials(url: str) -> None:
    if re.search(CREDENTIALS_PATTERN, url):
        raise InputError(
            "A location holds credentials, which would be recorded. Give the plain URL, and put "
            "them in the environment (for S3: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)."
        )


def locate(place: "Place | Location") -> "Location":
    if isinstance(place, Location):
        return place
    url = os.fspath(place)
    if not url.strip():
        raise InputError("A path is empty. Give a file, a folder or a URL.")
    refuse_credentials(url)
    if url.startswith("file://"):
        url = unquote(urlsplit(url).path)
    if "://" not in url:
        return Local(os.path.abspath(os.path.expanduser(url)))
    return Remote(re.sub("^s3[an]?://", "s3://", url, flags=re.IGNORECASE).rstrip("/"))


@dataclass(frozen=True)
class Location(ABC):
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, relative: str) -> Self:
        return type(self)(f"{self.url.rstrip('/')}/{relative}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.url.rpartition("/")[0] or "/")

    def contains(self, other: "Location") -> bool:
        return f"{other.resolved()}/".startswith(f"{self.resolved().rstrip('/')}/")

    def resolved(self) -> str:
        return self.url

    @abstractmethod
    def stamp(self) -> Stamp | None:
        """None unless this is a file."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def files(self) -> dict[str, Stamp]:
        """Every file below, by relative path."""

    @abstractmethod
    def matches(self) -> dict[str, Stamp | None]:
        """Expand this URL as a glob. Matches that are files have a stamp."""

    @abstractmethod
    def open(self, fetch: bool = True) -> pa.NativeFile:
        """For reading at any offset. With `fetch`, a small remote file is downloaded at once."""

    @abstractmethod
    def read(self) -> bytes: ...

    def mapped(self) -> pa.Buffer:
        """The content, memory-mapped if the file is local."""
        return pa.py_buffer(self.read())

    @abstractmethod
    def sink(self) -> IO[bytes]:
        """Open for writing. This is not atomic, so nobody may read the file before it is closed."""

    @abstractmethod
    def write(self, content: bytes) -> None:
        """Replace the file atomically."""

    @abstractmethod
    def create(self, content: bytes) -> bool:
        """Create the file atomically unless it exists. Of concurrent callers, one gets True."""

    @abstractmethod
    def move(self, target: Self) -> None: ...

    @abstractmethod
    def duplicate(self, target: Self) -> None:
        """Hard-link the file to `target`, or copy it where there are no links."""

    @abstractmethod
    def unlink(self) -> None:
        """Delete the file, if one is there. A folder of that name stays."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the file or the whole folder, if it is there."""

    def flush(self) -> None:
        """Make a finished file, or a folder's entries, survive a power failure (fsync)."""
        return

    def prune(self, until: Self) -> None:
        """Delete this folder and those above it, below `until`, for as long as they are empty."""
        return


class Local(Location):
    def resolved(self) -> str:
        return os.path.realpath(self.url)

    def stamp(self) -> Stamp | None:
        return _local_stamp(os.stat(self.url)) if os.path.isfile(self.url) else None

    def exists(self) -> bool:
        return os.path.exists(self.url)

    def files(self) -> dict[str, Stamp]:
        with self._refusing_loops():
            return dict(_walk(self.url, "", ()))

    def matches(self) -> dict[str, Stamp | None]:
        return {url.rstrip("/"): Local(url).stamp() for url in glob.glob(self.url, recursive=True)}

    def open(self, fetch: bool = True) -> pa.NativeFile:
        with self._refusing_loops():
            return pa.OSFile(self.url)

    def read(self) -> bytes:
        return Path(self.url).read_bytes()

    def mapped(self) -> pa.Buffer:
        with pa.memory_map(self.url) as file:
            return file.read_buffer()

    def sink(self) -> IO[bytes]:
        return self._with_folder(lambda: open(self.url, "wb"))

    def write(self, content: bytes) -> None:
        os.replace(self._write_temporary(content), self.url)

    def create(self, content: bytes) -> bool:
        temporary = self._write_temporary(content)
        try:
            os.link(temporary, self.url)
        except FileExistsError:
            return False
        finally:
            os.unlink(temporary)
        return True

    def move(self, target: Self) -> None:
        target._with_folder(lambda: os.replace(self.url, target.url))

    def duplicate(self, target: Self) -> None:
        os.makedirs(target.parent.url, exist_ok=True)
        target.remove()
        os.link(self.url, target.url)

    def unlink(self) -> None:
        if os.path.islink(self.url) or os.path.isfile(self.url):
            with suppress(FileNotFoundError):
                os.unlink(self.url)

    def remove(self) -> None:
        if os.path.isdir(self.url) and not os.path.islink(self.url):
            # A task of an abandoned run may still be writing here; the next run cleans up again.
            shutil.rmtree(self.url, ignore_errors=True)
        else:
            self.unlink()

    def flush(self) -> None:
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def prune(self, until: Self) -> None:
        folder = self
        with suppress(OSError):
            while len(folder.url) > len(until.url):
                os.rmdir(folder.url)
                folder = folder.parent

    @contextmanager
    def _refusing_loops(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            raise InputError(f"{self} is a loop of symbolic links. Remove it.") from error

    def _with_folder(self, create: Callable[[], T]) -> T:
        try:
            return create()
        except FileNotFoundError:
            os.makedirs(self.parent.url, exist_ok=True)
            return create()

    def _write_temporary(self, content: bytes) -> str:
        temporary = self.parent / f".{uuid4().hex}.tmp"
        try:
            with temporary.sink() as sink:
                sink.write(content)
        except OSError:
            temporary.remove()
            raise
        return temporary.url


class Remote(Location):
    @property
    def _fs(self) -> Any:
        import fsspec

        protocol = self.url.partition("://")[0]
        try:
            # A cached listing would miss what other writers have done since.
            return fsspec.filesystem(protocol, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            remedy = "pip install 'impute-dask[s3]'" if protocol == "s3" else "see fsspec's list"
            raise InputError(f"Cannot open {protocol}:// locations: {error} ({remedy}).") from error

    def stamp(self) -> Stamp | None:
        try:
            info = self._fs.info(self.url)
        except FileNotFoundError:
            return None
        if info["type"] == "file" and info["size"] is None:  # a web server that streams it
            info |= {"size": len(self.read())}
        return _remote_stamp(info) if info["type"] == "file" else None

    def exists(self) -> bool:
        return bool(self._fs.exists(self.url))

    def files(self) -> dict[str, Stamp]:
        prefix = self._fs._strip_protocol(self.url).rstrip("/") + "/"
        try:
            entries = self._fs.find(self.url, detail=True)
        except FileNotFoundError:
            return {}
        return {
            path.removeprefix(prefix): _remote_stamp(info)
            for path, info in entries.items()
            if path.startswith(prefix) and info["type"] == "file" and not path.endswith("/")
        }

    def matches(self) -> dict[str, Stamp | None]:
        protocol = self.url.partition("://")[0]
        return {
            f"{protocol}://{path}": _remote_stamp(info) if info["type"] == "file" else None
            for path, info in self._fs.glob(self.url, detail=True).items()
        }

    def open(self, fetch: bool = True) -> pa.NativeFile:
        file = self._fs.open(self.url, "rb", cache_type="none")
        is_small = fetch and (file.size or 0) <= _FETCH_WHOLE
        if not is_small and (not self.url.startswith("http") or _serves_ranges(file)):
            return pa.PythonFile(file, "r")
        file.close()
        if (file.size or 0) > _DOWNLOAD_LIMIT:
            raise InputError(
                f"The server of {self} does not answer range requests, and the file is over "
                f"{_DOWNLOAD_LIMIT >> 20} MiB. Download it first."
            )
        return pa.BufferReader(self.read())

    def read(self) -> bytes:
        return bytes(self._fs.cat_file(self.url))

    def sink(self) -> IO[bytes]:
        return self._fs.open(self.url, "wb")

    def write(self, content: bytes) -> None:
        self._fs.pipe_file(self.url, content)

    def create(self, content: bytes) -> bool:
        try:
            self._fs.pipe_file(self.url, content, mode="create")
        except OSError:
            # Stores report the lost race in different ways, and a repeated request loses to itself.
            if self.stamp() is None:
                raise
            return self.read() == content
        return True

    def move(self, target: Self) -> None:
        self.duplicate(target)
        self._fs.rm_file(self.url)

    def duplicate(self, target: Self) -> None:
        self._fs.cp_file(self.url, target.url)

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self.url)

    def remove(self) -> None:
        # Files are named one by one, because a recursive `rm` would read [ and * as a pattern.
        for location in [self / path for path in self.files()] or [self]:
            location.unlink()


def _serves_ranges(file: Any) -> bool:
    try:
        file.seek(-1, os.SEEK_END)
        file.read(1)
    except ValueError:  # how fsspec reports that the server sent, or will send, the whole file
        return False
    file.seek(0)
    return True


def _local_stamp(status: os.stat_result) -> Stamp:
    # `cp -p` and tar set the modification time, but nobody can set the time of the last change.
    return Stamp(status.st_size, f"{status.st_mtime_ns}.{status.st_ctime_ns}")


def _walk(folder: str, prefix: str, linked_from: tuple[str, ...]) -> Iterator[tuple[str, Stamp]]:
    """Follows symbolic links, as Parquet readers do, except those that form a cycle. A broken link
    is listed, so that the error names it."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                trail = (*linked_from, folder) if entry.is_symlink() else ()
                if not any(Local(entry.path).contains(Local(earlier)) for earlier in trail):
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", trail or linked_from)
            else:
                with suppress(FileNotFoundError):
                    follow = entry.is_symlink() and os.path.isfile(entry)
                    yield prefix + entry.name, _local_stamp(entry.stat(follow_symlinks=follow))


def _remote_stamp(info: dict[str, Any]) -> Stamp:
    versions = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")
    return Stamp(info["size"], next((str(info[key]) for key in versions if key in info), ""))
