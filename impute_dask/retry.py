"""Tells a transient failure from a terminal one, and retries it with exponential backoff."""

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from impute_dask.errors import ImputeError

T = TypeVar("T")

WAITS = (0.5, 1, 2, 4, 8, 16)

_TRANSIENT_ERRNOS = {
    errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.EINTR, errno.EPIPE, errno.ENETDOWN,
    errno.EHOSTUNREACH, getattr(errno, "EREMOTEIO", errno.EIO),
}  # fmt: skip
# By name, so that no HTTP client has to be installed or imported to recognise its errors.
_TRANSIENT_CLASSES = {
    "ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError",
    "ClientConnectionError", "ClientPayloadError",
}  # fmt: skip

logger = logging.getLogger(__name__)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ImputeError):
        return False
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return True
    if any(cls.__name__ in _TRANSIENT_CLASSES for cls in type(error).__mro__):
        return True
    return error.__cause__ is not None and is_transient(error.__cause__)


def retried(action: Callable[[], T]) -> T:
    """Call an action that is safe to repeat, until it works or has failed for half a minute."""
    for wait in WAITS:
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            logger.warning("Trying again in %g s after: %s", wait, error)
            time.sleep(wait)
    return action()
