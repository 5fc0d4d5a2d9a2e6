"""Checkpoints, the expiry of old commits, and the deletion of a table's whole history."""

import logging
import os
from collections.abc import Collection, Container

from impute_dask.errors import InputError
from impute_dask.storage.deltalake import library, open_table
from impute_dask.storage.location import Local
from impute_dask.storage.moving import Move, move_all
from impute_dask.storage.output.delta.log import FOLDER, LAST_CHECKPOINT, Log, Snapshot
from impute_dask.storage.output.delta.metadata import is_enabled

_CHECKPOINT_INTERVAL = 10
"""Spark's default."""

logger = logging.getLogger(__name__)


def checkpoint_if_due(log: Log, table: Snapshot, stored: Container[str]) -> None:
    interval = table.properties.get("delta.checkpointInterval", "")
    due = max(log.checkpoints, default=0) + (
        int(interval) if interval.isdecimal() else _CHECKPOINT_INTERVAL
    )
    if table.version < due:
        return
    log.checkpoint(table, stored)
    if is_enabled(table, "delta.enableExpiredLogCleanup", default=True):
        try:
            open_table(log.root).cleanup_metadata()
        except (library().exceptions.DeltaError, InputError, OSError) as error:
            logger.warning("Expired commits of %s are left: %s", log.root, error)


def truncate_history(log: Log, table: Snapshot, stored: Collection[str]) -> None:
    """Make the latest version the only one. Its commit must name no file.

    `stored` is a listing from before that commit, so it has nothing that was committed later.
    Readers of the latest version start from its checkpoint, and need nothing that is deleted.
    """
    log.checkpoint(table, stored=())
    kept = {*table.files, f"{FOLDER}/{LAST_CHECKPOINT}"}
    move_all([Move(log.root / path, None) for path in sorted(stored) if path not in kept])
    if isinstance(log.root, Local):
        # The names of empty folders are partition values.
        for folder, _, _ in os.walk(log.root.url, topdown=False):
            Local(folder).prune(log.root)
