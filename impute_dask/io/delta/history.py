"""A Delta table's history: what other writers did since our last commit, checkpoints and purges."""

import logging
import os
from collections.abc import Collection, Container
from dataclasses import dataclass, field, replace

from impute_dask.errors import InputError
from impute_dask.io.delta.log import FOLDER, LAST_CHECKPOINT, DeltaLog, Json, Snapshot
from impute_dask.io.delta.metadata import Annotations, is_enabled
from impute_dask.io.delta.target import TargetTable, without_metadata
from impute_dask.io.deltalake import import_deltalake, open_table
from impute_dask.io.files import Move, move_all
from impute_dask.io.location import Local

_KEY = "imputeDask"

_CHECKPOINT_INTERVAL = 10
"""Spark's default."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CommitState:
    """What the log's actions do not record. Each of our commits has it in its `commitInfo`."""

    foreign: list[str] = field(default_factory=list)
    """The table's files that another writer made, as OPTIMIZE does."""
    compacted: dict[str, Json] = field(default_factory=dict)
    """The files of ours whose rows those hold, with their partition values."""
    inherited: Annotations = field(default_factory=dict)
    """The annotations that were copied from the input."""

    @classmethod
    def of(cls, info: Json) -> "CommitState":
        recorded = info.get(_KEY, {})
        return cls(
            recorded.get("foreign", []),
            recorded.get("compacted", {}),
            recorded.get("inherited", {}),
        )

    def info(self, run: str) -> Json:
        recorded = {
            "foreign": self.foreign,
            "compacted": self.compacted,
            "inherited": self.inherited,
        }
        return {"run": run, _KEY: recorded}

    def verified(self, table: Snapshot, target: TargetTable) -> "CommitState":
        """The state of a table that was found to hold the target's rows."""
        mapped = target.mapped(table)
        compacted = {n: dict(f.partition) for n, f in target.files.items() if n not in mapped}
        return replace(self, foreign=sorted(table.files.keys() - mapped), compacted=compacted)


def current_state(log: DeltaLog, table: Snapshot) -> tuple[CommitState, str | None]:
    """The state now, and why the rows may differ from those of our last commit, if they may."""
    if table.version < 0:
        return CommitState(), None
    versions = sorted(log.commits, reverse=True)
    # The commits of release 0.1.0 have only the key "run".
    our_version = next((v for key in (_KEY, "run") for v in versions if key in log.info(v)), None)
    state = CommitState() if our_version is None else CommitState.of(log.info(our_version))
    previous = (
        None
        if our_version is None
        else table
        if our_version == table.version
        else log.snapshot(our_version)
    )
    if previous is None:
        return state, "its log no longer reaches back to the last run"
    our_files = previous.files.keys() - state.foreign
    removed = {
        name: previous.files[name]["partitionValues"] for name in our_files - table.files.keys()
    }
    foreign = sorted(table.files.keys() - our_files)
    state = replace(state, foreign=foreign, compacted=state.compacted | removed)
    return state, _describe_changes(log, previous, table)


def erasure_id(run: str) -> str:
    """The application id of the transaction that records a purge. Unlike a `commitInfo`, a
    transaction outlives the log's retention, and RESTORE leaves it alone."""
    return f"impute-dask.erased.{run}"


def checkpoint_if_due(log: DeltaLog, table: Snapshot, stored: Container[str]) -> None:
    setting = table.properties.get("delta.checkpointInterval", "")
    interval = int(setting) if setting.isdecimal() else _CHECKPOINT_INTERVAL
    if table.version < max(log.checkpoints, default=0) + interval:
        return
    log.checkpoint(table, stored)
    if is_enabled(table, "delta.enableExpiredLogCleanup", default=True):
        try:
            open_table(log.root).cleanup_metadata()
        except (import_deltalake().exceptions.DeltaError, InputError, OSError) as error:
            logger.warning("Expired commits of %s are left: %s", log.root, error)


def truncate_history(log: DeltaLog, table: Snapshot, stored: Collection[str]) -> None:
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


def _describe_changes(log: DeltaLog, previous: Snapshot, table: Snapshot) -> str | None:
    """The commits between two versions that changed rows or columns, unless they cancel out."""
    if _content(previous) == _content(table) and _layout(previous) == _layout(table):
        return None
    changes, layout = [], _layout(previous)
    for version in range(previous.version + 1, table.version + 1):
        if version not in log.commits:
            return f"version {version} is missing from its log"
        # Only the operation is named: its parameters may hold values of the rows.
        operation, is_change = log.info(version).get("operation", "a write"), False
        for action in log.actions(version):
            if "metaData" in action:
                before, layout = layout, _layout(Snapshot(metadata=action["metaData"]))
                is_change |= layout != before
            elif file := action.get("add") or action.get("remove"):
                is_change |= file.get("dataChange", True) or operation == "RESTORE"
        if is_change:
            changes.append(f"{operation} in version {version}")
    more = f" and {len(changes) - 3:,} more" if len(changes) > 3 else ""
    return ", ".join(changes[:3]) + more or None


def _content(table: Snapshot) -> Json:
    return {
        path: (add["partitionValues"], bool(add.get("deletionVector")))
        for path, add in table.files.items()
    }


def _layout(table: Snapshot) -> object:
    return without_metadata(table.schema), table.partition_columns
