"""Builds the manifest of the staged and the kept files, and commits it."""

from collections.abc import Mapping

import pyarrow as pa

from impute_dask.incremental import history
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.refusals import refuse_loss
from impute_dask.incremental.request import DELTA_CHANGE, OTHER_INPUT, folder_of, partition_of
from impute_dask.io.manifest import (
    REPORT,
    Acceptance,
    FileEntry,
    Manifest,
    ManifestHeader,
    RunRecord,
    encode_schema,
    held_files,
)
from impute_dask.io.schemas import stored_forms
from impute_dask.io.splits import DatasetLayout
from impute_dask.pipeline.attachments import Attachments
from impute_dask.pipeline.fill import summary
from impute_dask.pipeline.fill.report_sample import measure
from impute_dask.pipeline.findings import findings
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Sources
from impute_dask.pipeline.stage import StagedRun
from impute_dask.report.page import report
from impute_dask.table.paths import sorted_paths


def publish(session: Session, staged: StagedRun, sources: Sources) -> Manifest:
    plan, command = staged.bound.plan, session.command
    written = _written_entries(session, staged)
    entries = _numbered(plan.keep | written, staged)
    attachments = Attachments(session, staged)
    manifest = _manifest(session, staged, entries, written)
    manifest["held"] = attachments.add_holds(sources)
    manifest["models"] = attachments.add_models(entries)
    attachments.add_key_index(entries, purges=command == "forget")
    attachments.add_empty_audit()
    record = history.encode(manifest["last_run"], written, list(manifest["columns"]))
    attachments.add(history.path(session.run), record)
    manifest["other_files"] = attachments.listed
    attachments.add(REPORT, report(manifest, session.output.folder).encode())

    read = filter(None, (plan.sources.get(file.path) for file in staged.bound.dataset.files))
    session.refuse_changed_input(source.path for source in read if source.place == "input")
    files = {p: staged.filled.staged[p] for entry in written.values() for p in entry["outputs"]}
    _commit(session, plan, manifest, files | attachments.staged)
    return manifest


def record_listing(session: Session, plan: RunPlan) -> Manifest:
    """For a run that changes no row: record which files were touched, or have left the input."""
    before = session.previous
    assert before is not None
    entries = [plan.keep[entry["path"]] for entry in before["files"]]
    manifest: Manifest = before | {
        "files": entries,
        "ignored": _ignored(plan),
        "incremental": before["incremental"] or session.job.incremental,
        "counts": before["counts"] | {"files_gone": sum("left" in entry for entry in entries)},
    }
    if manifest != before:
        _commit(session, plan, manifest, {})
    return manifest


def _commit(session: Session, plan: RunPlan, manifest: Manifest, files: Mapping) -> None:
    before = session.previous
    copies = held_files(before).keys() if before else set()
    # A held copy may be deleted if the input has replaced it, or on `forget`.
    is_asked = session.command == "forget"
    arrivals = plan.changes.arrivals
    released = {p for p in copies if is_asked or p not in arrivals or arrivals[p].place != "held"}
    refuse_loss(before, manifest, plan.arrivals, plan.remove, released)
    session.output.commit(files, manifest, session.staging, session.engine.map if files else None)


def _numbered(entries: Mapping[str, FileEntry], staged: StagedRun) -> list[FileEntry]:
    """The entries in file order, each with its number in the key index."""
    ids, ordered = staged.index.ids if staged.index else {}, []
    for path in sorted_paths(entries):
        ordered.append(entry := entries[path].copy())
        entry.pop("key_id", None)
        if path in ids:
            entry["key_id"] = ids[path]
    return ordered


def _ignored(plan: RunPlan) -> dict:
    return {path: list(stamp) for path, stamp in plan.changes.ignored.items()}


def _manifest(
    session: Session, staged: StagedRun, entries: list[FileEntry], written: Mapping[str, FileEntry]
) -> Manifest:
    """The manifest without its holds, models and other files."""
    bound, filled, previous = staged.bound, staged.filled, session.previous
    plan, layout, model = bound.plan, bound.dataset.layout, bound.saved.model
    command = session.command
    before: Mapping = session.base or {}

    tally = summary.total(entries)
    columns = summary.column_entries(model, layout.types, layout.keys, tally)
    schemas = before.get("source_schemas", {}) | filled.source_schemas
    new_files = bound.bound_model.new_files
    skips_steps = new_files is None or bool(new_files & plan.write)
    notes = summary.notes(model, session.listing, plan.fit is not None, skips_steps)
    header = session.header("run", bound.saved.id, model.diagnostics(), notes)
    widened = {} if plan.writes_all else before.get("widened_columns", {})
    gone = sum("left" in entry for entry in entries)
    acceptances = _acceptances(session, staged)
    manifest: Manifest = {
        **header,
        "relations": summary.relations(model.found),
        "findings": findings(model, {name for name, c in columns.items() if c["missing"]}),
        "last_run": _run_record(session, staged, header, written, acceptances),
        "refitted": set(plan.fit or ()) == written.keys() == {entry["path"] for entry in entries},
        "incremental": session.job.incremental
        or bool((previous and previous["incremental"]) or gone),
        "delta": session.writes_delta,
        "counts": summary.counts(entries, columns, tally)
        | {"files_written": len(written), "files_gone": gone},
        "columns": columns,
        "effects": measure([g for path in written for g in filled.samples[path]], model),
        "checks": staged.findings,
        "held": {},
        "accepted": before.get("accepted", []) + acceptances,
        "dropped_columns": model.dropped_columns,
        "added_columns": model.added_columns,
        "widened_columns": widened | _widened(layout),
        "schema": encode_schema(layout.schema),
        "keys": encode_schema(pa.schema(layout.keys)),
        "source_schemas": {
            e["source_schema"]: schemas[e["source_schema"]] for e in entries if "source_schema" in e
        },
        "erased": previous and previous["erased"],
        "oldest_removed": previous and previous["oldest_removed"],
        "forgotten": previous["forgotten"] if previous else [],
        "ignored": _ignored(plan),
        "models": {},
        "key_index": staged.index.state if staged.index else None,
        "files": entries,
    }
    removed = [session.entries[path] for path in plan.remove]
    if command == "forget":
        _mark_erasure(manifest, removed, plan.erases_from, staged.request.erasure.by_values)
    elif removed:
        known = [] if manifest["oldest_removed"] is None else [manifest["oldest_removed"]]
        manifest["oldest_removed"] = min(known + [entry["since"] for entry in removed])
    return manifest


def _mark_erasure(
    manifest: Manifest, removed: list[FileEntry], erased_from: int | None, by_values: bool
) -> None:
    if erased_from is None:
        return  # only copies of held files go, which were never published
    manifest["erased"], oldest = manifest["run"], manifest["oldest_removed"]
    if oldest is not None and erased_from <= oldest:
        manifest["oldest_removed"] = None
    manifest["forgotten"] = manifest["forgotten"] + [
        {
            "size": entry["source"]["size"],
            "checksum": entry["source"]["checksum"],
            "partition": None if by_values else entry["partition"],
        }
        for entry in removed
    ]
    # Of all findings, only these quote values.
    manifest["accepted"] = [
        record | {"checks": [f for f in record["checks"] if f["check"] != "new_categories"]}
        for record in manifest["accepted"]
    ]


def _widened(layout: DatasetLayout) -> dict[str, str]:
    forms, unified = list(map(stored_forms, layout.schemas)), stored_forms(layout.schema)
    return {
        name: str(layout.types[name])
        for name in unified
        if any(form.get(name) != unified[name] for form in forms)
    }


def _acceptances(session: Session, staged: StagedRun) -> list[Acceptance]:
    plan = staged.bound.plan
    touched = {*map(partition_of, [*plan.write, *plan.remove, *plan.changes.ignored])}
    return [
        {
            "run": session.run,
            "partition": name,
            "checks": [finding for finding in staged.findings if finding["partition"] == name],
        }
        for name in sorted(plan.hold_plan.accepted & {*touched, OTHER_INPUT, DELTA_CHANGE})
    ]


def _run_record(
    session: Session,
    staged: StagedRun,
    header: ManifestHeader,
    written: Mapping[str, FileEntry],
    acceptances: list[Acceptance],
) -> RunRecord:
    plan, layout = staged.bound.plan, staged.bound.dataset.layout
    tally = summary.total(written.values())
    columns = summary.column_entries(staged.bound.saved.model, layout.types, layout.keys, tally)
    gone = [path for path, why in plan.remove.items() if why != "renamed"]
    rows_removed = sum(session.entries[path]["source"]["rows"] for path in gone)
    rows_removed -= sum(
        written[path]["source"]["rows"]
        for path in gone
        if path in written and plan.remove[path] in ("forgotten", "lost")
    )
    failed = (finding["partition"] for finding in staged.findings if finding["status"] == "failed")
    return {
        "run": session.run,
        "finished": header["finished"],
        "command": session.command,
        "model": header["model"],
        "fitted": plan.fit is not None,
        "files": len(written),
        "rows": sum(entry["source"]["rows"] for entry in written.values()),
        "missing": sum(column["missing"] for column in columns.values()),
        "filled": sum(column["filled"] for column in columns.values()),
        "columns": {
            name: {"missing": column["missing"], "filled": column["filled"]}
            for name, column in columns.items()
            if column["missing"]
        },
        "written": list(dict.fromkeys(map(partition_of, written))),
        "removed": sorted_paths(set(map(partition_of, gone))),
        "held": list(dict.fromkeys(filter(None, failed))),
        "accepted": [record["partition"] for record in acceptances],
        "rows_removed": rows_removed,
    }


def _written_entries(session: Session, staged: StagedRun) -> dict[str, FileEntry]:
    """The manifest entries of the written files, with what they inherit from earlier ones."""
    plan, bound_model = staged.bound.plan, staged.bound.bound_model
    before = session.base_entries
    # Rows may come from any removed file, but hardly from one replaced within its own folder.
    rewritten = set(map(folder_of, plan.arrivals))
    since: dict[str | None, int] = {}
    for path in before.keys() & plan.remove.keys():
        folder = folder_of(path) if folder_of(path) in rewritten else None
        since[folder] = min(before[path]["since"], since.get(folder, before[path]["since"]))
    skips_new_data = not all(step.applies_to_new_data() for step in bound_model.model.recipe.steps)
    new_files = bound_model.new_files

    entries = {}
    for entry in (entry.copy() for entry in staged.filled.entries if entry["path"] in plan.write):
        path, source = entry["path"], plan.sources[entry["path"]]
        old = plan.changes.renamed.get(path, path if source.place in ("output", "data") else None)
        tags = set(staged.accepted.get(partition_of(path), ()))
        if (same := plan.keep.get(path) or before.get(old or "")) and before:
            entry["added"], entry["since"] = same["added"], same["since"]
            tags.update(same.get("accepted", []))
        else:
            entry["since"] = min(since.get(key, entry["since"]) for key in (folder_of(path), None))
        if path in plan.keep:
            entry["source"] = plan.keep[path]["source"]
        elif source.place == "input" and source.path != path:
            entry["source"] = entry["source"] | {"path": source.path}
        if plan.keep[path].get("left") if path in plan.keep else source.place != "input":
            entry["left"] = True
        if skips_new_data and new_files is not None and path not in new_files:
            entry["fitted"] = True
        if tags:
            entry["accepted"] = sorted(tags)
        entries[path] = entry
    return entries
