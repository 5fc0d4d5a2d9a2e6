"""One writer at a time: a lease that its holder renews, and that others may take once it lapses.

Leases are numbered files that can be created only once, so of two who take over, one wins. The
holder is whoever has the highest number.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any
from uuid import uuid4

import psutil

from impute_dask.errors import ImputeError, InputError
from impute_dask.retrying import retried
from impute_dask.storage.location import Location

SECONDS = 90.0


def _host() -> str:
    """Names the space in which a process id means something; containers can share a host name."""
    namespace = "/proc/self/ns/pid"
    inode = os.stat(namespace).st_ino if os.path.exists(namespace) else 0
    return f"{socket.gethostname()}/{inode}"


def _is_dead(holder: dict[str, Any]) -> bool:
    if holder["host"] != _host():
        return False
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Lease:
    def __init__(self, folder: Location, guarded: Location) -> None:
        self._folder, self._guarded = folder, guarded
        self._me = {"host": _host(), "pid": os.getpid(), "token": uuid4().hex}
        self._number = 0
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)

    def acquire(self) -> None:
        number, holder = retried(self._holder)
        if holder and holder["until"] > time.time() and not _is_dead(holder):
            raise self._busy(holder)
        self._number = number + 1
        content = self._content()
        if not retried(lambda: (self._folder / str(self._number)).create(content)):
            raise self._busy(retried(self._holder)[1])
        if not self._is_mine():
            (self._folder / str(self._number)).remove()
            raise self._busy(retried(self._holder)[1])
        for name in self._folder.files():
            if name.isdigit() and int(name) < self._number:
                (self._folder / name).remove()
        self._renewer.start()

    def confirm(self) -> None:
        if not self._is_mine():
            raise ImputeError(
                f"Another run took over {self._guarded} while this one was stalled. Nothing was "
                "published by this one."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        # If the store is down, the lease lapses by itself.
        with suppress(Exception):
            if (holder := self._holder()[1]) and holder["token"] == self._me["token"]:
                (self._folder / str(self._number)).remove()

    def _content(self) -> bytes:
        return json.dumps(self._me | {"until": time.time() + SECONDS}).encode()

    def _holder(self) -> tuple[int, dict[str, Any] | None]:
        number = max((int(name) for name in self._folder.files() if name.isdigit()), default=0)
        try:
            return number, json.loads((self._folder / str(number)).read()) if number else None
        except (FileNotFoundError, ValueError):
            return number, None

    def _is_mine(self) -> bool:
        holder = retried(self._holder)[1]
        return holder is not None and holder["token"] == self._me["token"]

    def _renew(self) -> None:
        while not self._released.wait(SECONDS / 6):
            # A renewal that fails is tried again in time; `confirm` has the last word.
            with suppress(Exception):
                if (holder := self._holder()[1]) and holder["token"] == self._me["token"]:
                    (self._folder / str(self._number)).write(self._content())

    def _busy(self, holder: dict[str, Any] | None) -> InputError:
        who = f" (process {holder['pid']} on {holder['host'].split('/')[0]})" if holder else ""
        return InputError(
            f"Another run is writing to {self._guarded}{who}. Wait for it to end; if it has "
            f"died, its lease lapses within {SECONDS:g} s."
        )
