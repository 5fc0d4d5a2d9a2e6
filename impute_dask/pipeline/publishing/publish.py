"""Builds the manifest of what is staged and what is kept, and commits it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from impute_dask.errors import InputError
from impute_dask.incremental import history
from impute_dask.pipeline.checking.checks import partition_of
from impute_dask.pipeline.filling import accounts
from impute_dask.pipeline.filling.driver import Filled
from impute_dask.pipeline.filling.worker import Filler
from impute_dask.pipeline.fitted.model import SavedModel
from impute_dask.pipeline.publishing.effects import measure
from impute_dask.pipeline.publishing.report.page import report
from impute_dask.pipeline.scoping.scope import Scope, state_of
from impute_dask.pipeline.session import Session
from impute_dask.retrying import retried
from impute_dask.storage.checksums import Sink, Written, bytes_written
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import (
    REPORT,
    Acceptance,
    FileEntry,
    Finding,
    Hold,
    Manifest,
    encode_schema,
)
from impute_dask.storage.reading.listing import natural
from impute_dask.storage.schemas import stored_forms
from impute_dask.storage.writing import audit


@dataclass(frozen=True)
class Work:
    """What a run has staged, and what its checks made of it."""

    scope: Scope
    saved: SavedModel
    filler: Filler
    filled: Filled
    findings: list[Finding]
    attempted: list[str]
    """The files that were due, with those that could not even be filled."""

    @property
    def failed(self) -> list[Finding]:
        return [found for found in self.findings if found["status"] == "failed"]


def publish(session: Session, work: Work) -> Manifest:
    layout, model, scope = work.filler.layout, work.saved.model, work.scope
    before: Mapping = session.output.previous if scope.kept or scope.holds else {}
    holds = _new_holds(session, work)
    fresh = {e["path"]: e for e in work.filled.entries if partition_of(e["path"]) not in holds}
    # In a table without folders, a held file may be the successor of any other.
    held = scope.holds | holds
    gone = {p for p in scope.superseded if (partition_of(p) not in held if "/" in p else not held)}
    kept = {path: entry for path, entry in scope.kept.items() if path not in gone}
    entries = sorted((kept | fresh).values(), key=lambda entry: natural(entry["path"]))
    staged = {
        path: work.filled.staged[path] for entry in fresh.values() for path in entry["outputs"]
    }
    other_files = _stage_models(session, work, entries, staged)
    staged[audit.EMPTY] = work.filler.staging / "empty-audit"
    other_files[audit.EMPTY] = retried(lambda: _write_empty_audit(staged[audit.EMPTY], work.filler))

    tally = accounts.total(entries)
    columns = accounts.column_entries(model, layout.types, layout.keys, tally)
    is_fitted_data = work.filler.program.is_fitted_data
    schemas = before.get("source_schemas", {}) | work.filled.source_schemas
    forms, unified = list(map(stored_forms, layout.schemas)), stored_forms(layout.schema)
    widened = {
        name: str(layout.types[name])
        for name in unified
        if any(form.get(name) != unified[name] for form in forms)
    }
    notes = accounts.notes(model, session.listing, is_fitted_data)
    head = session.head("run", work.saved.id, model.diagnostics(), notes)
    now = accounts.column_entries(model, layout.types, layout.keys, accounts.total(fresh.values()))
    command = "incremental" if session.job.incremental else "run"
    manifest: Manifest = {
        **head,
        "erased": None,
        "last_run": {
            "run": session.run,
            "finished": head["finished"],
            "command": "reprocess" if session.job.reprocess else command,  # type: ignore[typeddict-item]
            "model": work.saved.id,
            "fitted": session.given is None,
            "files": len(fresh),
            "rows": sum(entry["source"]["rows"] for entry in fresh.values()),
            "missing": sum(column["missing"] for column in now.values()),
            "filled": sum(column["filled"] for column in now.values()),
            "columns": {
                name: {"missing": column["missing"], "filled": column["filled"]}
                for name, column in now.items()
                if column["missing"]
            },
            "written": list(dict.fromkeys(map(partition_of, fresh))),
            "removed": sorted(set(map(partition_of, gone))),
            "held": list(holds),
            "accepted": sorted(session.accepted),
            "rows_removed": sum(scope.kept[path]["source"]["rows"] for path in gone),
        },
        "refitted": is_fitted_data and len(fresh) == len(entries) == len(session.listing.files),
        "incremental": session.job.incremental or len(fresh) < len(entries),
        "delta": session.writes_delta,
        "counts": accounts.counts(entries, columns, tally)
        | {
            "files_written": len(fresh),
            "files_gone": len(kept.keys() - session.listing.files.keys()),
        },
        "columns": columns,
        "effects": measure([g for path in fresh for g in work.filled.glimpses[path]], model),
        "checks": work.findings,
        "held": held,
        "accepted": before.get("accepted", []) + _acceptances(session, work, fresh),
        "dropped_columns": model.dropped_columns,
        "added_columns": model.added_columns,
        "widened_columns": before.get("widened_columns", {}) | widened,
        "schema": encode_schema(layout.schema),
        "keys": encode_schema(pa.schema(layout.keys)),
        "source_schemas": {
            e["source_schema"]: schemas[e["source_schema"]] for e in entries if "source_schema" in e
        },
        "other_files": other_files,
        "files": entries,
    }
    listed = before.get("other_files", {})
    other_files |= {p: w for p, w in listed.items() if p.startswith(f"{history.FOLDER}/")}
    own, content = history.path(session.run), history.encode(manifest["last_run"], fresh, [*now])
    staged[own], other_files[own] = work.filler.staging / own, bytes_written(content)
    retried(lambda: staged[own].write(content))
    page = report(manifest, session.output.folder).encode()
    staged[REPORT] = work.filler.staging / f"{session.run}.html"
    retried(lambda: staged[REPORT].write(page))
    other_files[REPORT] = bytes_written(page)
    session.refuse_changed_input()
    session.output.commit(staged, manifest, work.filler.staging, session.engine.map)
    return manifest


def _acceptances(session: Session, work: Work, published: Iterable[str]) -> list[Acceptance]:
    return [
        {
            "run": session.run,
            "partition": p,
            "checks": [f for f in work.findings if f["partition"] == p],
        }
        for p in sorted(session.accepted & set(map(partition_of, published)))
    ]


def _new_holds(session: Session, work: Work) -> dict[str, Hold]:
    failures: dict[str, list[Finding]] = {}
    for found in work.failed:
        failures.setdefault(str(found["partition"]), []).append(found)
    paths: dict[str, list[str]] = {}
    for path in work.attempted:
        paths.setdefault(partition_of(path), []).append(path)
    return {
        partition: {
            "run": session.run,
            "state": state_of(session, paths.get(partition, [])),
            "checks": found,
            "release": "accept",
        }
        for partition, found in failures.items()
    }


def _stage_models(
    session: Session, work: Work, entries: list[FileEntry], staged: dict[str, Location]
) -> dict[str, Written]:
    """The current model goes in model/, and each earlier one that a file depends on in models/."""
    saved, staging, output = work.saved, work.filler.staging, session.output
    files = {f"model/{path}": written for path, written in saved.files.items()}
    if saved.folder != output.folder / "model":
        if saved.folder != staging / "model":
            saved.copy_to(staging / "model")
        staged |= {path: staging / path for path in files}
    for model in {entry["model"] for entry in entries} - {saved.id}:
        folder = f"models/{model}"
        if model != output.previous["model"]:
            files |= {
                p: w
                for p, w in output.previous["other_files"].items()
                if p.startswith(f"{folder}/")
            }
            continue
        earlier = SavedModel.load(output.folder / "model")
        earlier.copy_to(staging / folder)
        files |= {f"{folder}/{path}": written for path, written in earlier.files.items()}
        staged |= {f"{folder}/{path}": staging / f"{folder}/{path}" for path in earlier.files}
    return files


def refuse_other_columns(session: Session, scope: Scope, saved: SavedModel) -> None:
    """Files that stay as they are must have the columns of those that are rewritten."""
    before, model = session.output.previous, saved.model
    if scope.kept.keys() - set(scope.todo) and (
        (before["dropped_columns"], before["added_columns"], before["recipe"].get("key", []))
        != (model.dropped_columns, model.added_columns, model.recipe.key)
    ):
        raise InputError(
            "The new model adds or drops other columns than the old one, or has another key, so "
            "the files would disagree. Reprocess all partitions, or name the columns in the recipe."
        )


def _write_empty_audit(location: Location, filler: Filler) -> Written:
    with Sink(location) as sink:
        audit.AuditWriter(sink, filler.audit, filler.run).finish(even_if_empty=True)
    return sink.written
