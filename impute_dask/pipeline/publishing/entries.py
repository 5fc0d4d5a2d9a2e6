"""The manifest's entries of the files that a run wrote, with what they inherit."""

from impute_dask.incremental.partitions import folder_of, partition_of
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.staging.stage import Staged
from impute_dask.storage.output.manifest import FileEntry


def written_entries(session: Session, staged: Staged) -> dict[str, FileEntry]:
    plan, program = staged.bound.plan, staged.bound.program
    before = session.extended_entries
    # Rows can have come from any file that goes, but hardly from one that its folder replaces.
    rewritten = set(map(folder_of, plan.arrivals))
    since: dict[str | None, int] = {}
    for path in before.keys() & plan.remove.keys():
        folder = folder_of(path) if folder_of(path) in rewritten else None
        since[folder] = min(before[path]["since"], since.get(folder, before[path]["since"]))
    skips_new_data = not all(step.applies_to_new_data() for step in program.model.recipe.steps)

    entries = {}
    for entry in (entry.copy() for entry in staged.filled.entries if entry["path"] in plan.write):
        path, source = entry["path"], plan.sources[entry["path"]]
        old = plan.changes.renamed.get(path, path if source.place in ("output", "data") else None)
        tags = set(staged.accepted.get(partition_of(path), ()))
        if (same := plan.keep.get(path) or before.get(old or "")) and before:
            entry["added"], entry["since"] = same["added"], same["since"]
            tags.update(same.get("accepted", []))
        else:
            entry["since"] = min(since.get(own, entry["since"]) for own in (folder_of(path), None))
        if path in plan.keep:
            entry["source"] = plan.keep[path]["source"]
        elif source.place == "input" and source.path != path:
            entry["source"] = entry["source"] | {"path": source.path}
        if plan.keep[path].get("left") if path in plan.keep else source.place != "input":
            entry["left"] = True
        if skips_new_data and program.new_files is not None and path not in program.new_files:
            entry["fitted"] = True
        if tags:
            entry["accepted"] = sorted(tags)
        entries[path] = entry
    return entries
