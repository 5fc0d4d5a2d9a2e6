"""Refuses runs that would lose or duplicate rows: before planning, and again at the commit."""

from collections.abc import Collection, Mapping

from impute_dask.errors import CheckError, ImputeError, InputError, quoted_list, suggest
from impute_dask.incremental.changes import FileChanges, Policy, Removal
from impute_dask.incremental.remedies import shell_quote
from impute_dask.incremental.request import (
    DELTA_CHANGE,
    OTHER_INPUT,
    Request,
    folder_of,
    make_finding,
    partition_of,
)
from impute_dask.io.listing import Listing, refuse_empty
from impute_dask.io.location import locate
from impute_dask.io.manifest import Manifest, held_files

_CHOICES = """\
  checks: {replaced: drop, deleted: drop}   a maintained table: keep exactly the input's rows
  checks: {replaced: drop}                  old partitions expire: keep those too
  checks: {replaced: keep}                  a landing folder: keep every delivery"""


def refuse_unsafe(
    request: Request,
    listing: Listing,
    manifest: Manifest | None,
    changes: FileChanges,
    policy: Policy,
) -> None:
    # An empty folder may be a mount that is down, or a table in the middle of an overwrite.
    is_emptied = policy.deleted == "drop" and listing.declared is None
    if manifest is None or request.command == "run" or is_emptied:
        refuse_empty(listing)
    _refuse_unknown_partitions(request, listing, manifest, changes)
    if manifest is None:
        return
    if manifest["incremental"] or request.command != "run":
        _refuse_other_input(request, listing, manifest, changes)
    if request.command == "run":
        _refuse_full_run(manifest, changes)
    elif changes.undeclared:
        message = f"Published files have left the input: {quoted_list(changes.undeclared)}."
        present = set(map(folder_of, listing.files))
        check = "replaced" if folder_of(changes.undeclared[0]) in present else "deleted"
        raise CheckError(
            f"{message} Nothing was published, because the recipe does not say whether their rows "
            f"stay. Add one of these lines to it, or give that line alone as the recipe:"
            f"\n{_CHOICES}",
            [make_finding(check, "fail", None, None, message)],
        )
    if request.command != "incremental" and not manifest["incremental"]:
        _refuse_not_parquet(changes)


def refuse_loss(
    before: Manifest | None,
    after: Manifest,
    arrivals: Collection[str],
    removals: Mapping[str, Removal],
    released: Collection[str],
) -> None:
    """The last guard before a commit: the rows after it are those before it, without the planned
    removals and with the planned arrivals. `released` are the held copies that may go."""
    old = {entry["path"]: entry["source"] for entry in before["files"]} if before else {}
    new = {entry["path"]: entry["source"] for entry in after["files"]}
    kept, held = old.keys() - removals.keys(), held_files(after)
    wrong = (kept | set(arrivals)) ^ new.keys() | kept & set(arrivals)
    wrong |= {
        path
        for path in kept & new.keys()
        if any(old[path].get(key) != new[path].get(key) for key in ("checksum", "rows"))
    }
    awaited = {path for hold in after["held"].values() for path in hold["keeps"]}
    wrong |= awaited - kept - {*arrivals}
    copies = {p for p, file in held_files(before).items() if "copy" in file} if before else set()
    wrong |= copies - {p for p, file in held.items() if "copy" in file} - {*arrivals, *released}
    if wrong or len(new) < len(after["files"]):
        raise ImputeError(
            f"The commit would lose or repeat rows of {quoted_list(sorted(wrong))}, against its "
            "plan. Nothing was published. This is a bug in impute-dask: please report it."
        )


def _refuse_unknown_partitions(
    request: Request, listing: Listing, manifest: Manifest | None, changes: FileChanges
) -> None:
    if not (unknown := request.accept - {OTHER_INPUT, DELTA_CHANGE}):
        return
    paths = [*listing.files, *listing.skipped, *changes.arrivals]
    paths += [entry["path"] for entry in manifest["files"]] if manifest else []
    partitions = dict.fromkeys([*map(partition_of, paths), *(manifest["held"] if manifest else ())])
    for name in sorted(unknown - partitions.keys()):
        raise InputError(f"--accept: there is no partition {name!r}. {suggest(name, partitions)}")


def _refuse_other_input(
    request: Request, listing: Listing, manifest: Manifest, changes: FileChanges
) -> None:
    """A table that has only moved has the same files under the same names."""
    before = locate(manifest["input"])
    if before.resolved() == listing.source.resolved() or OTHER_INPUT in request.accept:
        return
    live = {entry["path"] for entry in manifest["files"] if not entry.get("left")}
    live -= {path for hold in manifest["held"].values() for path in hold["keeps"]}
    if not live or not live <= changes.unchanged.keys():
        raise InputError(
            f"The output was made from {before}, and {listing.source} does not have the same "
            "files. Nothing was changed. Check both paths; if the table has moved, add --accept "
            f"{OTHER_INPUT} once."
        )


def _refuse_full_run(manifest: Manifest, changes: FileChanges) -> None:
    """A full run writes the input's rows and no others, and holds nothing back."""
    remedy = "Add --incremental, which keeps them; with --overwrite it also fits a new model."
    known = changes.unchanged.keys() | changes.departures.keys()
    if output_only := [entry["path"] for entry in manifest["files"] if entry["path"] not in known]:
        raise InputError(
            "A full run would delete rows that have left the input, and that only the output "
            f"holds: {quoted_list(output_only)}. {remedy}"
        )
    if held := manifest["held"]:
        raise InputError(f"A full run would end the holds of {quoted_list(held)}. {remedy}")
    _refuse_not_parquet(changes)


def _refuse_not_parquet(changes: FileChanges) -> None:
    if paths := sorted(changes.arrivals[path].path for path in changes.not_parquet):
        raise InputError(
            f"Empty, or not Parquet: {quoted_list(paths)}. Nothing was changed. Write it again as "
            f"Parquet, or go on without it with --accept {shell_quote(partition_of(paths[0]))}"
        )
