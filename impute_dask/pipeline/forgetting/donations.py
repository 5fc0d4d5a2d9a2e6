"""Finds the files whose fills may have come from rows that are to be forgotten."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from impute_dask.incremental.changes import Source
from impute_dask.incremental.plan import RunPlan
from impute_dask.pipeline.auditing.verify import bundles
from impute_dask.pipeline.checking.rows import Numbered, RowReader, tasks_of
from impute_dask.pipeline.fitted.model import Model
from impute_dask.pipeline.forgetting.selection import Selection
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Sources
from impute_dask.statistics.summary import Counts
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import FileEntry, Manifest, decode_schema
from impute_dask.storage.writing.audit import audit_path, value_column
from impute_dask.table.arrays import codes, concat, plain, working_type
from impute_dask.table.changes import Action

_READ = ["column", "action", "step", "reason", "donors", "value_float", "value_int", "value_text"]
_MOST_ROWS = 100_000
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
    if not (candidates and is_traceable and rows <= _MOST_ROWS):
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
    files = sources.listing({path: Source.published(session.entries[path]) for path in paths})

    def gather(task: Sequence[Numbered]) -> list[tuple[str, pa.Array]]:
        found = []
        for batch in chain.from_iterable(reader.batches(file) for _, file in task):
            positions = batch.positions(np.arange(batch.rows))
            goes = np.isin(positions, selection.rows.get(batch.path, positions))
            found += [(n, plain(batch[n].filter(goes))) for n in names if n in batch.types]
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
