"""Finds the files whose fills may have come from rows that are to be forgotten.

`forget`, from finding the rows to the commit.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from impute_dask.auditing.records import audit_path, value_column
from impute_dask.auditing.restore import bundles
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.incremental.changes import FileSource
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Erasure, Evidence, partition_of
from impute_dask.io.listing import natural
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import FileEntry, Manifest, decode_schema, read_manifest
from impute_dask.io.output import Output
from impute_dask.pipeline import run
from impute_dask.pipeline.check.rows import Numbered, RowReader, tasks_of
from impute_dask.pipeline.forget.selection import Selection, Selector, select
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.model import Model
from impute_dask.pipeline.session import Session, open_session
from impute_dask.pipeline.sources import DamagedError, Sources
from impute_dask.progress import ProgressCallback
from impute_dask.stats.summary import Counts
from impute_dask.table.arrays import codes, concat, decoded, working_type
from impute_dask.table.edits import Action

_READ = ["column", "action", "step", "reason", "donors", "value_float", "value_int", "value_text"]
_MAX_ROWS = 100_000
"""The values of more rows are not gathered: some would be among nearly every file's fills."""

Values = list[tuple[str, str, pa.Array]]
"""A column, the audit's column that holds its fills, and some values."""


@dataclass(frozen=True)
class _Signs:
    donors: list[str]
    """The files that lose rows."""
    values: Values
    steps: list[int]
    """Those that fill from real rows. Where such a fill names no donors, any row may be one."""

    def are_in(self, records: pa.RecordBatch) -> bool:
        files = records["donors"].flatten().field("file")
        is_fill = pc.equal(records["action"], str(Action.FILLED))
        is_fallback = pc.starts_with(pc.fill_null(records["reason"], ""), "fallback")
        is_unnamed = pc.and_not(pc.and_(is_fill, records["donors"].is_null()), is_fallback)
        signs = [
            pc.is_in(files, pa.array(self.donors, pa.string())),
            pc.is_in(records["step"].filter(is_unnamed), pa.array(self.steps, pa.int32())),
            *(
                pc.and_(pc.equal(records["column"], name), pc.is_in(records[holder], cells))
                for name, holder, cells in self.values
            ),
        ]
        return any(pc.any(sign).as_py() for sign in signs)


def recipients(
    session: Session, manifest: Manifest, plan: RunPlan, sources: Sources, selection: Selection
) -> frozenset[str]:
    """Those whose audit names a donor in a file that loses rows, or holds a value of those rows.
    Where the audit cannot tell, all that a model filled which may have known the rows."""
    if plan.erases_from is None:
        return frozenset()
    clean = {m for m, own in manifest["models"].items() if own["commit"] < plan.erases_from}
    candidates = [
        entry
        for path, entry in plan.keep.items()
        if path in plan.sources
        and entry["model"] not in clean
        and any(outcome == Action.FILLED for _, outcome, *_ in entry["tally"])
    ]
    rows = sum(session.entries[path]["source"]["rows"] for path in selection.whole)
    rows += sum(map(len, selection.rows.values()))
    # Once files have been replaced or lost, neither their values nor their donors can be traced.
    is_traceable = manifest["oldest_removed"] is None and not session.output.lost_files()
    if not (candidates and is_traceable and rows <= _MAX_ROWS):
        return frozenset(entry["path"] for entry in candidates)

    assert session.settings.model is not None
    values = _rare_values(session, sources, selection, session.settings.model.model)
    steps = [step["step"] for step in manifest["steps"] if "holds_real_rows" in step]
    current = [entry for entry in candidates if entry["model"] == manifest["model"]]
    work = partial(_with_donations, session.output.folder, _Signs(list(plan.remove), values, steps))
    found = chain(*session.engine.map(work, bundles(current), "Reading the audit"))
    return frozenset(found) | {e["path"] for e in candidates if e["model"] != manifest["model"]}


def _rare_values(session: Session, sources: Sources, selection: Selection, model: Model) -> Values:
    """The values of the rows that go, without the categories that other rows have too."""
    assert session.previous is not None
    types = {own.name: working_type(own.type) for own in decode_schema(session.previous["schema"])}
    reader, names = RowReader.of(session), sorted(model.filled_columns & types.keys())
    paths = [*selection.whole, *selection.rows]
    files = sources.listing({path: FileSource.published(session.entries[path]) for path in paths})

    def gather(task: Sequence[Numbered]) -> list[tuple[str, pa.Array]]:
        found = []
        for batch in chain.from_iterable(reader.batches(file) for _, file in task):
            positions = batch.positions(np.arange(batch.rows))
            goes = np.isin(positions, selection.rows.get(batch.path, positions))
            found += [(n, decoded(batch[n].filter(goes))) for n in names if n in batch.types]
        return found

    by_column: dict[str, list[pa.Array]] = {}
    tasks = tasks_of(list(enumerate(files.each())))
    for name, cells in chain(*session.engine.map(gather, tasks, "Reading the rows")):
        by_column.setdefault(name, []).append(cells.cast(types[name]))
    values: Values = []
    for name, parts in by_column.items():
        own, summary = Counts.of(concat(parts)), model.summaries.get(name)
        is_rare = np.ones(len(own.counts), bool)
        if summary and summary.levels and summary.levels.values.type == types[name]:
            at = codes(own.values, summary.levels.values)
            is_rare = np.append(summary.levels.counts, 0)[at] <= own.counts
        values.append((name, *value_column(own.values.filter(is_rare))))
    return values


def _with_donations(output: Location, signs: _Signs, entries: list[FileEntry]) -> list[str]:
    found = []
    for entry in entries:
        with (output / audit_path(entry["path"])).open() as file:
            if any(map(signs.are_in, pq.ParquetFile(file).iter_batches(columns=_READ))):
                found.append(entry["path"])
    return found


@dataclass(frozen=True)
class Forgotten:
    """What `forget` did, or with `dry_run` would do. It never holds the values it was given."""

    output: str
    dry_run: bool
    changed: bool
    rows: int
    partitions: list[str]
    """Those that lose rows."""
    held_files: list[str]
    refitted: bool
    models: list[str]
    """The models that may have known the rows, and are deleted."""
    refilled: list[str]
    """The other files whose fills may have come from the rows."""
    delta: bool
    """Whether the history of the Delta table is deleted."""

    def document(self) -> dict[str, Any]:
        return asdict(self)


def forget(
    place: Place,
    selector: Selector,
    dry_run: bool,
    engine: EngineOptions,
    callback: ProgressCallback,
) -> Forgotten:
    output = Output(locate(place))
    previous = output.previous if output.is_ours() else None
    if previous and (folders := previous.get("imputations")):
        each = [
            forget((output.folder / n).url, selector, dry_run, engine, callback) for n in folders
        ]
        models = [model for own in each for model in own.models]
        return replace(each[0], output=output.folder.url, models=models)
    manifest = previous if previous and previous["kind"] == "run" else read_manifest(output.folder)
    with open_session(Job(manifest["input"], place, engine=engine), callback, "forget") as session:
        try:
            return _forget(session, selector, dry_run)
        except DamagedError as error:
            raise InputError(
                f"{output.folder / min(error.paths)} has changed since it was written. Nothing "
                "was forgotten. Put it back from a backup, or forget its whole partition."
            ) from error
        finally:
            session.discard_work()  # what was restored there holds the rows


def _forget(session: Session, selector: Selector, dry_run: bool) -> Forgotten:
    manifest, request = session.previous, session.settings.request
    assert manifest is not None
    evidence, sources = Evidence(lost=session.output.lost_files()), Sources(session)
    selection = select(session, manifest, session.plan(request, evidence), sources, selector)
    erasure = Erasure(
        selection.whole,
        frozenset(selection.rows),
        selection.held,
        selection.is_open_ended,
        bool(selector.where),
    )
    plan = session.plan(replace(request, erasure=erasure), evidence)
    refilled = recipients(session, manifest, plan, sources, selection)
    is_due = plan.erases_from is not None or bool(selection.held)
    if not dry_run:
        run.refuse_foreign_change(session)
        after = manifest
        if is_due:
            request = replace(request, erasure=replace(erasure, refill=refilled))
            after = run.carry_out(session, request, Sources(session, selection.rows))
            written = {entry["path"] for entry in after["files"] if entry["run"] == session.run}
            refilled = frozenset(written - selection.rows.keys())
        run.mirror(session, after)

    rows = sum(session.entries[path]["source"]["rows"] for path in selection.whole)
    since = plan.erases_from
    return Forgotten(
        output=session.output.folder.url,
        dry_run=dry_run,
        changed=is_due,
        rows=rows + sum(map(len, selection.rows.values())),
        partitions=sorted(set(map(partition_of, plan.remove)), key=natural),
        held_files=sorted(selection.held),
        refitted=plan.fit is not None,
        models=[
            m
            for m, own in manifest["models"].items()
            if since is not None and own["commit"] >= since
        ],
        refilled=sorted(refilled, key=natural),
        delta=manifest["delta"] and since is not None,
    )
