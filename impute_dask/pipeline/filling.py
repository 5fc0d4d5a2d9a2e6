"""The fill pass: workers write data, audit and removed cells to staging, and leave receipts."""

import base64
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypedDict
from uuid import uuid4

import pyarrow as pa
import xxhash

from impute_dask.engine import Engine
from impute_dask.pipeline import drift
from impute_dask.pipeline.drift import Reference, Seen
from impute_dask.pipeline.glimpses import Glimpse, Glimpser
from impute_dask.pipeline.model import fingerprint
from impute_dask.pipeline.program import Program
from impute_dask.pipeline.sheet import Sheet, TallyKey
from impute_dask.retrying import retried
from impute_dask.storage.audit import AuditFormat, AuditWriter, audit_path, removed_paths
from impute_dask.storage.checksums import Sink, Written, checksum
from impute_dask.storage.dataset import Dataset
from impute_dask.storage.layout import Layout, OpenSplit, Split, StoredBatch
from impute_dask.storage.location import Location
from impute_dask.storage.manifest import FileEntry, Tally
from impute_dask.storage.parquet.assembler import join_files
from impute_dask.storage.parquet.reader import reading
from impute_dask.storage.rewriter import Rewriter
from impute_dask.storage.targets import Targets
from impute_dask.table.arrays import factorize
from impute_dask.table.changes import Changes, Records
from impute_dask.table.hashing import hash_rows

_TAIL = "added rows"
"""Stands in a receipt for a path: these rows join their data file after all its splits."""

Staged = tuple[str, Written]
"""A file's name in the staging area, and what was written to it."""


class Receipt(TypedDict):
    """What a worker made of one split."""

    outputs: dict[str, Staged]
    rows: int
    tally: list[Tally]
    source_checksum: str | None
    source_schema: str | None
    run: str
    series: str
    seen: dict[str, Seen]
    glimpses: list[Glimpse]


class SeriesDigest:
    """Sums up a split's series fills, with their donors by file and position."""

    def __init__(self, program: Program) -> None:
        self._steps = {step.number + 1 for step, method in program.steps if method.is_series}
        self._origins, self._digest = program.origins, xxhash.xxh3_64()

    def add(self, batch: StoredBatch, edits: Sequence[Records]) -> None:
        for part in edits:
            if part.step in self._steps and part.values is not None:
                self._digest.update(f"{part.column} {part.reason}".encode())
                self._digest.update(batch.positions(part.rows).tobytes())
                self._digest.update(hash_rows([part.values], len(part.rows)).tobytes())
                if part.donors is not None:
                    files, rows = self._origins.locate(part.donors[part.donors >= 0])
                    names = self._origins.files.take(factorize(files)[0]).to_pylist()
                    self._digest.update(rows.tobytes() + json.dumps(names).encode())

    @property
    def value(self) -> str:
        return self._digest.hexdigest() if self._steps else ""


@dataclass(frozen=True)
class Filled:
    entries: list[FileEntry]
    staged: dict[str, Location]
    source_schemas: dict[str, str]
    seen: dict[str, dict[str, Seen]]
    """For each file, its columns' distributions, if the model was fitted on other data."""
    glimpses: dict[str, list[Glimpse]]


@dataclass(frozen=True)
class Filler:
    layout: Layout
    program: Program
    staging: Location
    run: str
    glimpser: Glimpser | None = None

    @cached_property
    def schema(self) -> pa.Schema:
        model, dropped = self.program.model, set(self.program.model.dropped_columns)
        kept = [field for field in self.layout.schema if field.name not in dropped]
        return pa.schema(
            [*kept, *(pa.field(name, pa.bool_(), False) for name in model.added_columns)]
        )

    @cached_property
    def audit(self) -> AuditFormat:
        return AuditFormat(
            {name: self.layout.types[name] for name in self.program.model.recipe.key}
        )

    @cached_property
    def references(self) -> dict[str, Reference]:
        known = {} if self.program.is_fitted_data else self.program.model.references
        return {name: known[name] for name in known if name in self.layout.types}

    def __call__(self, item: tuple[str, Sequence[Split]]) -> list[Receipt]:
        name, task = item
        receipts = []
        for split in task:
            with self.layout.open(split) as source:
                receipts.append(self._fill(source))
        (self.staging / f"receipts/{name}").write(json.dumps(receipts).encode())
        return receipts

    def _fill(self, source: OpenSplit) -> Receipt:
        split, program, targets = source.split, self.program, Targets(source, self.schema)
        own, replaced = self.layout.schemas[split.file.schema], targets.replaced()
        unread = [name for name in own.names if name not in program.surveyed]
        may_fill = [name for name in program.model.filled_columns if not program.is_gapless(name)]
        tally, sinks, series = Counter[TallyKey](), {}, SeriesDigest(program)
        seen: dict[str, Seen] = {}
        glimpses: list[Glimpse] = []
        with ExitStack() as stack:

            def sink(path: str) -> Sink:
                # Each attempt has its own name, so a task that was given up on can harm nothing.
                sinks[path] = stack.enter_context(Sink(self.staging / f"files/{uuid4().hex}"))
                return sinks[path]

            def rewriter(
                path: str, columns: Targets, fills: Sequence[str], drops: bool
            ) -> Rewriter:
                writer = Rewriter(source, columns, sink(path), fills, drops)
                stack.callback(writer.close)
                return writer

            rows_path, columns_path = removed_paths(split.file.path)
            data = rewriter(f"data/{split.file.path}", targets, may_fill, program.changes_rows)
            lost_rows = (
                rewriter(rows_path, Targets(source, own), [], True)
                if program.changes_rows
                else None
            )
            lost_columns = (
                rewriter(columns_path, Targets(source, replaced), [], False)
                if replaced.names
                else None
            )
            tail = rewriter(_TAIL, targets, [], False)
            audit = AuditWriter(sink(audit_path(split.file.path)), self.audit, self.run)

            for batch in source.batches():
                sheet = Sheet(batch, program)
                changes, counted = sheet.finish()
                tally += counted
                series.add(batch, sheet.edits_so_far())
                drift.merge(
                    seen, {n: r.count(sheet.as_read(n)) for n, r in self.references.items()}
                )
                if self.glimpser:
                    glimpses += self.glimpser.take(sheet, changes)
                audit.write(batch, changes.records)
                with reading(source.location):
                    data.write(batch, changes)
                    tail.append(batch, changes)
                    if lost_rows:
                        lost_rows.write(batch, changes.dropped(batch.rows))
                    if lost_columns:
                        lost_columns.write(batch, Changes())
                batch.check(unread)
                del batch, sheet, changes

            audit.finish()
            with reading(source.location):
                for writer in (data, lost_columns, lost_rows, tail):
                    if writer and (writer.rows or writer in (data, lost_columns)):
                        writer.finish()

        schema = None
        if not targets.is_identity:
            footer = source.footer.with_columns(list(source.footer.columns.values()))
            schema = base64.b64encode(footer.meta.encode()).decode()
        return {
            "outputs": {path: (s.location.name, s.written) for path, s in sinks.items() if s.size},
            "rows": data.rows + tail.rows,
            "tally": _listed(tally),
            "source_checksum": checksum(source.file) if split.number == 0 else None,
            "source_schema": schema,
            "run": self.run,
            "series": series.value,
            "seen": seen,
            "glimpses": glimpses,
        }


def fill(dataset: Dataset, filler: Filler, engine: Engine, model_id: str) -> Filled:
    """Fill the tasks that have no receipt yet, and join the fragments of large files."""
    staging = filler.staging
    filler = replace(filler, glimpser=Glimpser.of(dataset, filler.program))
    names = (fingerprint([(split.file.path, split.number) for split in t]) for t in dataset.tasks)
    tasks = {f"{name}.json": task for name, task in zip(names, dataset.tasks, strict=True)}
    done = _valid_receipts(staging)
    todo = [(name, task) for name, task in tasks.items() if name not in done]
    done |= zip((name for name, _ in todo), engine.map(filler, todo, "Filling"), strict=True)

    by_file: dict[str, list[Receipt]] = {}
    fragments: dict[str, list[Staged]] = {}
    tails: dict[str, list[Staged]] = {}
    for name, task in tasks.items():
        for split, receipt in zip(task, done[name], strict=True):
            by_file.setdefault(split.file.path, []).append(receipt)
            for path, staged in receipt["outputs"].items():
                if path == _TAIL:
                    tails.setdefault(f"data/{split.file.path}", []).append(staged)
                else:
                    fragments.setdefault(path, []).append(staged)
    fragments |= {path: fragments[path] + parts for path, parts in tails.items()}

    def join(parts: list[Staged]) -> Staged:
        with Sink(staging / f"files/{uuid4().hex}") as sink:
            join_files([staging / f"files/{name}" for name, _ in parts], sink)
        return sink.location.name, sink.written

    large = {path: parts for path, parts in fragments.items() if len(parts) > 1}
    outputs = {path: parts[0] for path, parts in fragments.items()}
    outputs |= zip(large, engine.map(join, list(large.values()), "Joining"), strict=True)

    entries, schemas, seen = [], dict[str, str](), dict[str, dict[str, Seen]]()
    for file in dataset.files:
        receipts, tally = by_file[file.path], Counter[TallyKey]()
        for column, outcome, method, reason, count in (t for r in receipts for t in r["tally"]):
            tally[column, outcome, method, reason] += count
        entry: FileEntry = {
            "path": file.path,
            "partition": file.partition,
            "source": {
                "size": file.stamp.size,
                "version": file.stamp.version,
                "checksum": receipts[0]["source_checksum"] or "",
                "rows": file.rows,
            },
            "rows": sum(receipt["rows"] for receipt in receipts),
            "run": receipts[-1]["run"],
            "model": model_id,
            "outputs": {
                path: outputs[path][1] for r in receipts for path in r["outputs"] if path != _TAIL
            },
            "tally": _listed(tally),
        }
        if schema := receipts[0]["source_schema"]:
            entry["source_schema"] = checksum(pa.BufferReader(schema.encode()))[-16:]
            schemas[entry["source_schema"]] = schema
        if receipts[0]["series"]:
            entry["series"] = [receipt["series"] for receipt in receipts]
        for receipt in receipts:
            drift.merge(seen.setdefault(file.path, {}), receipt["seen"])
        entries.append(entry)
    locations = {path: staging / f"files/{name}" for path, (name, _) in outputs.items()}
    glimpses = {path: [g for r in own for g in r["glimpses"]] for path, own in by_file.items()}
    return Filled(entries, locations, schemas, seen, glimpses)


def _listed(tally: Mapping[TallyKey, int]) -> list[Tally]:
    return [(*key, int(count)) for key, count in tally.items()]


def _valid_receipts(staging: Location) -> dict[str, list[Receipt]]:
    """The receipts of an interrupted run whose files are all still there."""
    files, valid = retried((staging / "files").files), {}
    for name in retried((staging / "receipts").files):
        if name.endswith(".json"):
            receipts: list[Receipt] = json.loads(retried((staging / f"receipts/{name}").read))
            staged = (pair for receipt in receipts for pair in receipt["outputs"].values())
            if all(
                file in files and files[file].size == written["size"] for file, written in staged
            ):
                valid[name] = receipts
    return valid
