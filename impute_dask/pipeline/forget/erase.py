"""`forget`: erases the selected rows, and refills the files whose fills may have come from them."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from impute_dask.auditing.records import audit_path, value_column
from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.incremental.changes import FileSource
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Erasure, ScanResults, partition_of
from impute_dask.io.listing import Listing
from impute_dask.io.location import Location, Place, locate
from impute_dask.io.manifest import Manifest, read_manifest
from impute_dask.io.output import Output
from impute_dask.pipeline import run
from impute_dask.pipeline.check.rows import RowReader
from impute_dask.pipeline.forget.selection import Selector, select
from impute_dask.pipeline.job import Job
from impute_dask.pipeline.model import Model
from impute_dask.pipeline.session import Session, open_session
from impute_dask.pipeline.sources import DamagedError, Sources
from impute_dask.progress import ProgressCallback
from impute_dask.stats.summary import Counts
from impute_dask.table.arrays import codes, concat, decoded, working_type
from impute_dask.table.edits import Action, ReasonPrefix
from impute_dask.table.paths import sorted_paths

_AUDIT_COLUMNS = [
    "column",
    "action",
    "step",
    "reason",
    "donors",
    "value_float",
    "value_int",
    "value_text",
]
_MAX_ROWS = 100_000
"""The values of more rows are not gathered: some would be among nearly every file's fills."""

Values = list[tuple[str, str, pa.Array]]
"""A column, the audit's column that holds its fills, and some values."""


@dataclass(frozen=True)
class Forgotten:
    """What `forget` did, or with `dry_run` would do. It never holds the values it was given."""

    output: str
    dry_run: bool
    changed: bool
    rows: int
    partitions: list[str]
    """The partitions that lose rows."""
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
        results = [
            forget((output.folder / n).url, selector, dry_run, engine, callback) for n in folders
        ]
        models = [model for result in results for model in result.models]
        return replace(results[0], output=output.folder.url, models=models)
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
            session.discard_staging()  # what was restored there holds the rows


def _forget(session: Session, selector: Selector, dry_run: bool) -> Forgotten:
    manifest, request = session.previous, session.settings.request
    assert manifest is not None
    scan, sources = ScanResults(lost=session.output.lost_files()), Sources(session)
    erasure = select(session, manifest, session.plan(request, scan), sources, selector)
    plan = session.plan(replace(request, erasure=erasure), scan)
    refilled = _recipients(session, manifest, plan, sources, erasure) | _with_context(plan)
    is_due = plan.erases_from is not None or bool(erasure.held)
    if not dry_run:
        run.refuse_foreign_change(session)
        after = manifest
        if is_due:
            request = replace(request, erasure=replace(erasure, refill=refilled))
            after = run.execute(session, request, Sources(session, erasure.partly))
            written = {entry["path"] for entry in after["files"] if entry["run"] == session.run}
            refilled = frozenset(written - erasure.partly.keys())
        run.mirror(session, after)

    since, models = plan.erases_from, manifest["models"]
    return Forgotten(
        output=session.output.folder.url,
        dry_run=dry_run,
        changed=is_due,
        rows=erasure.count_rows(session.entries),
        partitions=sorted_paths(set(map(partition_of, plan.remove))),
        held_files=sorted(erasure.held),
        refitted=plan.fit is not None,
        models=[] if since is None else [m for m in models if models[m]["commit"] >= since],
        refilled=sorted_paths(refilled),
        delta=manifest["delta"] and since is not None,
    )


@dataclass(frozen=True)
class _DonorTraces:
    """What shows in an audit log that a fill may have come from the erased rows."""

    donors: list[str]
    """The files that lose rows."""
    values: Values
    steps: list[int]
    """The steps that fill from real rows. If such a fill names no donors, any row may be one."""

    def appear_in(self, records: pa.RecordBatch) -> bool:
        files = records["donors"].flatten().field("file")
        is_fill = pc.equal(records["action"], str(Action.FILLED))
        is_fallback = pc.starts_with(pc.fill_null(records["reason"], ""), ReasonPrefix.FALLBACK)
        is_unnamed = pc.and_not(pc.and_(is_fill, records["donors"].is_null()), is_fallback)
        traces = [
            pc.is_in(files, pa.array(self.donors, pa.string())),
            pc.is_in(records["step"].filter(is_unnamed), pa.array(self.steps, pa.int32())),
            *(
                pc.and_(pc.equal(records["column"], name), pc.is_in(records[holder], cells))
                for name, holder, cells in self.values
            ),
        ]
        return any(pc.any(trace).as_py() for trace in traces)


def _with_context(plan: RunPlan) -> frozenset[str]:
    """The files with a fill from context, which any row may have informed under any model."""
    return frozenset(
        path
        for path, entry in plan.keep.items()
        if plan.erases_from is not None and path in plan.sources
        if any(ReasonPrefix.CONTEXT.is_in(reason) for _, _, _, reason, *_ in entry["tally"])
    )


def _recipients(
    session: Session, manifest: Manifest, plan: RunPlan, sources: Sources, erasure: Erasure
) -> frozenset[str]:
    """The files whose audit log names a donor in a file that loses rows, or has a value of those
    rows. Where the log cannot tell, all files filled by a model that may have seen the rows."""
    if plan.erases_from is None:
        return frozenset()
    clean = {m for m, record in manifest["models"].items() if record["commit"] < plan.erases_from}
    candidates = [
        entry
        for path, entry in plan.keep.items()
        if path in plan.sources
        and entry["model"] not in clean
        and any(outcome == Action.FILLED for _, outcome, *_ in entry["tally"])
    ]
    rows = erasure.count_rows(session.entries)
    # Once files have been replaced or lost, neither their values nor their donors can be traced.
    is_traceable = manifest["oldest_removed"] is None and not session.output.lost_files()
    if not (candidates and is_traceable and rows <= _MAX_ROWS):
        return frozenset(entry["path"] for entry in candidates)

    assert session.settings.model is not None
    values = _rare_values(session, sources, erasure, session.settings.model.model)
    steps = [step["step"] for step in manifest["steps"] if "holds_real_rows" in step]
    current = [entry for entry in candidates if entry["model"] == manifest["model"]]
    traces = _DonorTraces(list(plan.remove), values, steps)
    work = partial(_has_traces, session.output.folder, traces)
    paths, sizes = [e["path"] for e in current], (e["source"]["size"] for e in current)
    traced = compress(paths, session.map_bundled(work, paths, sizes, "Reading the audit"))
    return frozenset(traced) | {e["path"] for e in candidates if e["model"] != manifest["model"]}


def _rare_values(session: Session, sources: Sources, erasure: Erasure, model: Model) -> Values:
    """The values of the erased rows, except categories that other rows have too."""
    types = {column.name: working_type(column.type) for column in session.schema}
    reader, names = RowReader.of(session), sorted(model.filled_columns & types.keys())
    paths = [*erasure.whole, *erasure.partly]
    files = sources.listing({path: FileSource.published(session.entries[path]) for path in paths})

    def gather(file: Listing) -> list[tuple[str, pa.Array]]:
        columns = []
        for batch in reader.batches(file):
            positions = batch.positions(np.arange(batch.rows))
            is_erased = np.isin(positions, erasure.partly.get(batch.path, positions))
            columns += [(n, decoded(batch[n].filter(is_erased))) for n in names if n in batch.types]
        return columns

    by_column: dict[str, list[pa.Array]] = {}
    for name, cells in chain(*session.map_files(gather, files, "Reading the rows").values()):
        by_column.setdefault(name, []).append(cells.cast(types[name]))
    values: Values = []
    for name, parts in by_column.items():
        counts, summary = Counts.of(concat(parts)), model.summaries.get(name)
        is_rare = np.ones(len(counts.counts), bool)
        if summary and summary.levels and summary.levels.values.type == types[name]:
            at = codes(counts.values, summary.levels.values)
            is_rare = np.append(summary.levels.counts, 0)[at] <= counts.counts
        values.append((name, *value_column(counts.values.filter(is_rare))))
    return values


def _has_traces(output: Location, traces: _DonorTraces, path: str) -> bool:
    with (output / audit_path(path)).open() as file:
        return any(map(traces.appear_in, pq.ParquetFile(file).iter_batches(columns=_AUDIT_COLUMNS)))
