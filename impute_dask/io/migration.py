"""Upgrades a manifest of an earlier format to the current one, as it is read."""

from collections.abc import Mapping
from typing import Any

from impute_dask.io.files import fingerprint
from impute_dask.io.location import Stamp


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    if document["format_version"] == 1:
        document = document | {"format_version": 2}
        document |= _run_from_1(document) if document["kind"] == "run" else {}
    return document


def is_held_by_format_1(state: str, files: Mapping[str, Stamp], checks: dict[str, Any]) -> bool:
    """Whether a hold of format 1 was made for these files, under these checks."""
    stamps = [(p, (files[p].size, files[p].version.partition(".")[0])) for p in sorted(files)]
    known = {name: value for name, value in checks.items() if name not in ("volume", "deleted")}
    policies = ("fail", "keep", "drop")  # declaring the input's kind releases nothing
    return any(state == fingerprint(stamps, known | {"replaced": policy}) for policy in policies)


def _run_from_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 does not say when a row came, so every row is taken to be in every model."""
    accepted = {
        record["partition"]: [f"{check['check']}:{check['column']}" for check in record["checks"]]
        for record in old["accepted"]
    }
    files = []
    for entry in old["files"]:
        entry = entry | {"added": entry["run"], "since": 0}
        changed_rows = any(column is None for column, *_ in entry["tally"])
        entry |= {"fitted": True} if old["refitted"] or changed_rows else {}
        if checks := accepted.get(_partition(entry)):
            entry["accepted"] = checks
        files.append(entry)
    earlier = (path.split("/")[1] for path in old["other_files"] if path.startswith("models/"))
    return {
        "files": files,
        # Holds did not list their files. The next run does, with `is_held_by_format_1`.
        "held": {
            partition: hold | {"release": "accept", "files": {}, "keeps": []}
            for partition, hold in old["held"].items()
        },
        "last_run": _last_run(old),
        "erased": None,
        "oldest_removed": None if old["commit"] == 1 else 0,
        "forgotten": [],
        "ignored": {},
        "models": {
            model: {"commit": old["commit"], "own": old["refitted"]}
            for model in (*earlier, old["model"])
        },
        "key_index": None,
    }


def _last_run(old: dict[str, Any]) -> dict[str, Any]:
    written = [entry for entry in old["files"] if entry["run"] == old["run"]]
    columns: dict[str, dict[str, int]] = {}
    for column, outcome, _, _, cells in (tally for entry in written for tally in entry["tally"]):
        if column is not None:
            counts = columns.setdefault(column, {"missing": 0, "filled": 0})
            counts["missing"] += cells
            counts["filled"] += cells * (outcome == "filled")
    return {
        "run": old["run"],
        "finished": old["finished"],
        "command": "incremental" if old["incremental"] else "run",
        "model": old["model"],
        "fitted": old["refitted"],
        "files": len(written),
        "rows": sum(entry["source"]["rows"] for entry in written),
        "missing": sum(counts["missing"] for counts in columns.values()),
        "filled": sum(counts["filled"] for counts in columns.values()),
        "columns": columns,
        "written": list(dict.fromkeys(map(_partition, written))),
        "removed": [],
        "held": [name for name, hold in old["held"].items() if hold["run"] == old["run"]],
        "accepted": [a["partition"] for a in old["accepted"] if a["run"] == old["run"]],
        "rows_removed": 0,
    }


def _partition(entry: dict[str, Any]) -> str:
    return str(entry["path"].rpartition("/")[0] or entry["path"])
