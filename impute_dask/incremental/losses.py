"""Published files that are missing from the output. Every run finds them anew."""

from collections.abc import Collection, Iterable, Mapping

from impute_dask.incremental.partitions import partition_of
from impute_dask.incremental.request import finding
from impute_dask.storage.output.manifest import FileEntry, Hold


def damaged(entries: Mapping[str, FileEntry], lost: Collection[str]) -> set[str]:
    """The entries of which the data, the audit or the removed cells are lost."""
    return {path for path, entry in entries.items() if any(p in lost for p in entry["outputs"])}


def without_losses(holds: Mapping[str, Hold]) -> dict[str, Hold]:
    checks = {
        name: [found for found in hold["checks"] if found["check"] != "lost"]
        for name, hold in holds.items()
    }
    return {name: hold | {"checks": checks[name]} for name, hold in holds.items() if checks[name]}


def with_losses(
    holds: Mapping[str, Hold], paths: Iterable[str], earlier: Mapping[str, Hold], run: str
) -> dict[str, Hold]:
    """`paths` have no source to be written from again, so somebody has to decide."""
    holds = dict(holds)
    for path in paths:
        name = partition_of(path)
        said = (
            f"data/{path} or its audit is missing from the output, and the input no longer has "
            "its source. Put it back from a backup, or accept the loss."
        )
        hold = holds.get(name) or {
            "run": earlier[name]["run"] if name in earlier else run,
            "state": "",
            "checks": [],
            "release": "accept",
            "files": {},
            "keeps": [],
        }
        found = finding("lost", "fail", name, None, said)
        holds[name] = hold | {"checks": [*hold["checks"], found]}
    return holds
