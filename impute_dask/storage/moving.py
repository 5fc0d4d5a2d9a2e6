"""Moves many files. In an object store a move is a copy and a delete, so workers take a share."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from impute_dask.errors import ImputeError
from impute_dask.retrying import retried
from impute_dask.storage.location import Local, Location
from impute_dask.threads import Mapper, blocks

MOVES_A_TASK = 256
_REQUESTS_AT_ONCE = 16

logger = logging.getLogger(__name__)


class Move(NamedTuple):
    """Safe to repeat: a source that is gone has been moved before."""

    source: Location
    target: Location | None
    """None deletes the source."""


def move_all(moves: Sequence[Move], mapper: Mapper | None = None) -> None:
    if mapper and len(moves) > MOVES_A_TASK:
        try:
            mapper(move_all, [moves[part] for part in blocks(len(moves), MOVES_A_TASK)], "Moving")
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
