"""Keeps a refit from taking a filled outage for a group that never observes the column."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from impute_dask.pipeline.checking.checks import BLANK
from impute_dask.pipeline.fitted.model import Model
from impute_dask.statistics.structural import LEAST_ROWS, BlankGroups
from impute_dask.storage.output.manifest import FileEntry, Manifest
from impute_dask.table.changes import Action
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import parse


def real_blanks(
    manifest: Manifest, accepted: Collection[str], earlier: Callable[[], Model | None]
) -> dict[str, list[BlankGroups]]:
    """For each column with an outage that was filled or is `accepted` now, the blank groups that
    the earlier model knew and that are no such outage."""
    files: dict[str, list[FileEntry]] = {name: [] for name in accepted}
    for found in (found for record in manifest["accepted"] for found in record["checks"]):
        if found["check"] == "outage":
            files.setdefault(str(found["column"]), [])
    for entry in manifest["files"]:
        for column, outcome, _, _, cells in entry["tally"]:
            is_filled = outcome == Action.FILLED and cells >= max(
                BLANK * entry["source"]["rows"], LEAST_ROWS
            )
            if is_filled or f"outage:{column}" in entry.get("accepted", ()):
                files.setdefault(str(column), []).append(entry)
    if not files or (model := earlier()) is None:
        return {name: [] for name in files}
    return {
        name: [_without(blank, own, model) for blank in model.blanks_by_column.get(name, [])]
        for name, own in files.items()
    }


def _without(blank: BlankGroups, entries: Sequence[FileEntry], model: Model) -> BlankGroups:
    """Without the groups that are these files' partitions."""
    types, groups = [model.columns[key].type for key in blank.by], []
    for texts in {tuple(entry["partition"].get(key) for key in blank.by) for entry in entries}:
        if None not in texts:
            groups.append(hash_rows(list(map(parse, texts, types)), 1)[0])
    return replace(blank, groups=np.setdiff1d(blank.groups, np.array(groups, np.uint64)))
