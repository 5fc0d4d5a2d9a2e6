"""Brings the table up to the manifest, without undoing what others have done to it."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from impute_dask.errors import CheckError, ImputeError, quoted_list
from impute_dask.io.delta import history, metadata
from impute_dask.io.delta.comparison import differences, is_intact
from impute_dask.io.delta.history import CommitState, current_state, erasure_id
from impute_dask.io.delta.log import Action, CommitConflict, DeltaLog, Json, Snapshot
from impute_dask.io.delta.target import DataFile, TargetTable
from impute_dask.io.files import concurrently, flush_all
from impute_dask.io.location import Location, Stamp
from impute_dask.io.manifest import DELTA, Manifest
from impute_dask.retry import retried
from impute_dask.version import __version__

_ATTEMPTS = 5
"""How often to start again after losing a version to another writer."""


def foreign_change(output: Location, manifest: Manifest | None) -> str | None:
    """What another writer has done to the table that `mirror` would have to undo.

    Call it under the output's lease, before data/ changes. Where the log shows a possible change
    but the rows equal those of data/, an empty commit records that: later there may be nothing to
    compare with.
    """
    for _ in range(_ATTEMPTS):
        log = DeltaLog(output / DELTA)
        table = log.latest()
        state, unverified = current_state(log, table)
        target = TargetTable.of(output, manifest, table) if unverified and manifest else None
        if (change := _foreign_change(log, table, unverified, target)) or not (target and manifest):
            return change
        with suppress(CommitConflict):
            _commit(log, table, "VERIFY", state.verified(table, target).info(manifest["run"]), [])
            return None
    raise _contended(output)


def mirror(
    output: Location, manifest: Manifest, source: Location | None = None, force: bool = False
) -> bool:
    """Bring the table up to the manifest in one commit, and purge its history after an erasure.

    `source` is the input, whose comments and properties are carried over. A foreign change raises
    `CheckError`, unless `force` undoes it. Returns whether anything was written.
    """
    for _ in range(_ATTEMPTS):
        with suppress(CommitConflict):
            return _mirror(output, manifest, source, force)
    raise _contended(output)


def _mirror(output: Location, manifest: Manifest, source: Location | None, force: bool) -> bool:
    log = DeltaLog(output / DELTA)
    table, stored = log.latest(), retried(log.root.files)
    (state, unverified), target = current_state(log, table), TargetTable.of(output, manifest, table)
    if force:
        metadata.refuse_unsupported(log.root, table)
        state = CommitState(inherited=state.inherited)
    elif change := _foreign_change(log, table, unverified, target):
        raise _refusal(change)
    elif unverified:
        state = state.verified(table, target)

    state = _reusable(state, table, target, stored)
    kept = (target.mapped(table) - state.compacted.keys()) | set(state.foreign)
    files = {name: file for name, file in target.files.items() if name not in state.compacted}
    added, removed = [name for name in files if name not in kept], table.files.keys() - kept
    absent = {
        name: file
        for name, file in files.items()
        if not _is_stored(name, file.written["size"], stored)
        or (force and not is_intact((log.root / name, file)))
    }

    now, before = _now(), state.inherited
    state = replace(state, inherited=metadata.input_annotations(source, manifest, target, before))
    new_metadata = metadata.metadata_for(table, target, before, state.inherited, now)
    if removed and metadata.is_enabled(table, metadata.APPEND_ONLY):
        if not force:
            raise _refusal(f"{log.root} has {metadata.APPEND_ONLY} set, and files must leave it.")
        del new_metadata["configuration"][metadata.APPEND_ONLY]

    actions: list[Action] = []
    if (protocol := metadata.protocol_for(table, target)) != table.protocol:
        actions.append({"protocol": protocol})
    if new_metadata != table.metadata:
        actions.append({"metaData": new_metadata})
    actions += _removals(table, sorted(removed), set(added), now)
    actions += [{"add": _add(name, files[name], now)} for name in added]

    _duplicate(absent, log.root)
    version, info = table.version, state.info(manifest["run"])
    if actions or unverified or state.inherited != before:
        _commit(log, table, "WRITE", info, actions)
    if (erased := manifest.get("erased")) and erasure_id(erased) not in table.transactions:
        # The commit above names removed files and their partitions, so it must go as well.
        everything = retried(log.root.files)
        _commit(log, table, "PURGE START", info, [])
        history.truncate_history(log, table, everything)
        transaction = {"appId": erasure_id(erased), "version": 1}
        _commit(log, table, "PURGE END", info, [{"txn": transaction}])
    elif table.version != version:
        history.checkpoint_if_due(log, table, stored)
    return bool(absent) or table.version != version


def _foreign_change(
    log: DeltaLog, table: Snapshot, unverified: str | None, target: TargetTable | None
) -> str | None:
    metadata.refuse_unsupported(log.root, table)
    if rules := metadata.rules(table):
        return f"{log.root} was given {quoted_list(rules)}, which impute-dask cannot enforce."
    if unverified and (target is None or differences(log.root, table, target)):
        return f"{log.root} was changed by another writer: {unverified}."
    return None


def _reusable(
    state: CommitState, table: Snapshot, target: TargetTable, stored: Mapping[str, Stamp]
) -> CommitState:
    """The state without the compacted files that cannot stay.

    OPTIMIZE mixes the rows of a partition's files. What it wrote stays while all of those are
    wanted; once one is not, or a file is lost, the partition goes back to files of ours.
    """
    if not target.has_layout_of(table):
        return CommitState(inherited=state.inherited)
    foreign = {p: target.partition(table.files[p]["partitionValues"]) for p in state.foreign}
    compacted = {name: target.partition(values) for name, values in state.compacted.items()}
    usable = set(foreign.values()) & set(compacted.values())
    usable -= {compacted[name] for name in compacted.keys() - target.files.keys()}
    usable -= {foreign[p] for p in foreign if not _is_stored(p, table.files[p]["size"], stored)}
    return replace(
        state,
        foreign=[path for path in foreign if foreign[path] in usable],
        compacted={n: state.compacted[n] for n in sorted(compacted) if compacted[n] in usable},
    )


def _is_stored(path: str, size: int, stored: Mapping[str, Stamp]) -> bool:
    return path in stored and stored[path].size == size


def _duplicate(files: Mapping[str, DataFile], root: Location) -> None:
    """Link or copy files of data/ into the table, where no later run replaces them."""

    def duplicate(name: str) -> None:
        source, stamp = files[name].location, retried(files[name].location.stamp)
        if stamp is None or stamp.size != files[name].written["size"]:
            raise ImputeError(
                f"{source} is missing or damaged, so {root} is left as it was. Restore the file, "
                "and run again."
            )
        retried(partial(source.duplicate, root / name))

    concurrently(duplicate, files)
    flush_all([root / name for name in files])


def _add(name: str, file: DataFile, now: int) -> Json:
    return {
        "path": name,
        "partitionValues": dict(file.partition),
        "size": file.written["size"],
        "modificationTime": now,
        "dataChange": True,
        "stats": json.dumps({"numRecords": file.rows}),
    }


def _removals(table: Snapshot, paths: list[str], added: set[str], now: int) -> Iterator[Action]:
    """A file is known by its path and deletion vector, and an `add` of the same replaces it."""
    for path in paths:
        add = table.files[path]
        if path not in added or add.get("deletionVector"):
            copied = ("path", "partitionValues", "size", "deletionVector")
            remove = {key: add[key] for key in copied if add.get(key) is not None}
            remove |= {"deletionTimestamp": now, "dataChange": True, "extendedFileMetadata": True}
            yield {"remove": remove}


def _commit(
    log: DeltaLog, table: Snapshot, operation: str, info: Json, actions: list[Action]
) -> None:
    now = _now()
    info = info | {
        "timestamp": now,
        "operation": operation,
        "operationParameters": {},
        "engineInfo": f"impute-dask/{__version__}",
    }
    if metadata.is_enabled(table, "delta.enableInCommitTimestamps"):
        previous = log.info(table.version).get("inCommitTimestamp", 0)
        info["inCommitTimestamp"] = max(now, previous + 1)
    log.commit(table, [{"commitInfo": info}, *actions])


def _now() -> int:
    return time.time_ns() // 10**6


def _refusal(change: str) -> CheckError:
    return CheckError(f"{change} To undo that and make it equal to data/ again, add --accept delta")


def _contended(output: Location) -> ImputeError:
    return ImputeError(f"Other writers keep committing to {output / DELTA}. Run again.")
