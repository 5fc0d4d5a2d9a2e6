"""The fill pass's tasks, and the driver that adds up their results.

A task writes its splits to staging and leaves a receipt, from which an interrupted run resumes.
"""

import base64
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypedDict
from uuid import uuid4

import pyarrow as pa

from impute_dask.auditing.records import AuditFormat
from impute_dask.engine import Engine
from impute_dask.io.dataset import Dataset
from impute_dask.io.files import Sink, checksum, fingerprint
from impute_dask.io.location import Location
from impute_dask.io.manifest import FileEntry, SeriesEntry, Tally
from impute_dask.io.schemas import output_schema
from impute_dask.io.splits import DatasetLayout, OpenSplit, Split
from impute_dask.parquet.chunks import join_files
from impute_dask.pipeline import drift
from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.cells import TallyKey
from impute_dask.pipeline.drift import BinCounts, BinCountsJson
from impute_dask.pipeline.fill import summary
from impute_dask.pipeline.fill.observers import DriftObserver, SeriesDigest
from impute_dask.pipeline.fill.report_sample import ReportSample, ReportSampler
from impute_dask.pipeline.fill.writer import ADDED_ROWS, SplitWriter, StagedFile
from impute_dask.pipeline.model import BoundModel


class Receipt(TypedDict):
    """The result of filling one split. Its keys are a stored format."""

    outputs: dict[str, StagedFile]
    rows: int
    tally: list[Tally]
    source_checksum: str | None
    source_schema: str | None
    run: str
    series: SeriesEntry | None
    seen: BinCountsJson
    report_samples: list[ReportSample]


@dataclass(frozen=True)
class FillTask:
    layout: DatasetLayout
    bound_model: BoundModel
    staging: Location
    run: str
    observer: DriftObserver | None = None
    sampler: ReportSampler | None = None

    @cached_property
    def schema(self) -> pa.Schema:
        model = self.bound_model.model
        return output_schema(self.layout.schema, model.dropped_columns, model.added_columns)

    @cached_property
    def audit(self) -> AuditFormat:
        steps, types = self.bound_model.steps, self.layout.types
        varied = [n for step, method in steps for n in method.varied_columns(step.fitted_model)]
        key = self.bound_model.model.recipe.key
        return AuditFormat({n: types[n] for n in key}, {n: types[n] for n in varied})

    def __call__(self, task: Sequence[Split]) -> list[Receipt]:
        name = fingerprint([(split.file.path, split.number) for split in task])
        record = self.staging / f"receipts/{name}.json"
        if receipts := self._resumed(record):
            return receipts
        for split in task:
            with self.layout.open(split) as source:
                receipts.append(self._fill(source))
        record.write(json.dumps(receipts).encode())
        return receipts

    def _resumed(self, record: Location) -> list[Receipt]:
        """The receipts of an interrupted attempt, if its files are all still there."""
        try:
            receipts: list[Receipt] = json.loads(record.read())
        except FileNotFoundError:
            return []
        for name, written in (pair for r in receipts for pair in r["outputs"].values()):
            stamp = (self.staging / f"files/{name}").stamp()
            if stamp is None or stamp.size != written["size"]:
                return []
        return receipts

    def _fill(self, source: OpenSplit) -> Receipt:
        bound_model, schema_in = self.bound_model, self.layout.schemas[source.split.file.schema]
        unread = [name for name in schema_in.names if name not in bound_model.surveyed]
        may_fill = {n for n in bound_model.model.filled_columns if not bound_model.is_gapless(n)}
        tally, series = Counter[TallyKey](), SeriesDigest(bound_model)
        bin_counts: dict[str, BinCounts] = {}
        samples: list[ReportSample] = []
        folder, drops = self.staging / "files", bound_model.changes_rows
        with SplitWriter(
            source, self.schema, folder, self.audit, self.run, may_fill, drops
        ) as writer:
            for batch in source.batches():
                imputer = BatchImputer(batch, bound_model)
                changes, counted = imputer.finish()
                tally += counted
                series.add(batch, imputer)
                if self.observer:
                    drift.merge(bin_counts, self.observer.observe(imputer))
                if self.sampler:
                    samples += self.sampler.take(imputer, changes)
                writer.write(batch, changes)
                batch.check(unread)
                del batch, imputer, changes  # or they would be held while the next is read
            writer.finish()

        schema = None
        if not writer.targets.is_identity:
            footer = source.footer.with_columns(list(source.footer.columns.values()))
            schema = base64.b64encode(footer.meta.encode()).decode()
        return {
            "outputs": writer.outputs,
            "rows": writer.rows,
            "tally": summary.tally_rows(tally),
            "source_checksum": checksum(source.file) if source.split.number == 0 else None,
            "source_schema": schema,
            "run": self.run,
            "series": series.entry,
            "seen": json.dumps(bin_counts, separators=(",", ":")),
            "report_samples": samples,
        }


@dataclass(frozen=True)
class FillOutput:
    entries: list[FileEntry]
    staged: dict[str, Location]
    source_schemas: dict[str, str]
    bin_counts: dict[str, list[BinCountsJson]]
    """For each file, its columns' distributions, if it was compared with a baseline."""
    samples: dict[str, list[ReportSample]]


def fill(
    dataset: Dataset, fill_task: FillTask, engine: Engine, model_id: str, commit: int
) -> FillOutput:
    """Fill every split, and join the fragments of large files."""
    staging = fill_task.staging
    fill_task = replace(fill_task, sampler=ReportSampler.of(dataset, fill_task.bound_model))
    by_file: dict[str, list[Receipt]] = {}
    for task, done in zip(
        dataset.tasks, engine.map(fill_task, dataset.tasks, "Filling"), strict=True
    ):
        for split, receipt in zip(task, done, strict=True):
            by_file.setdefault(split.file.path, []).append(receipt)
    outputs = _joined(by_file, staging / "files", engine)

    entries, schemas = [], dict[str, str]()
    for file in dataset.files:
        receipts = by_file[file.path]
        first, written = receipts[0], (p for r in receipts for p in r["outputs"] if p != ADDED_ROWS)
        entry: FileEntry = {
            "path": file.path,
            "partition": file.partition,
            "source": {
                "size": file.stamp.size,
                "version": file.stamp.version,
                "checksum": first["source_checksum"] or "",
                "rows": file.rows,
            },
            "rows": sum(receipt["rows"] for receipt in receipts),
            "run": receipts[-1]["run"],
            "model": model_id,
            "outputs": {path: outputs[path][1] for path in written},
            "tally": summary.tally_rows(summary.total(receipts))
            if receipts[1:]
            else first["tally"],
            "added": fill_task.run,
            "since": commit,
        }
        if schema := first["source_schema"]:
            entry["source_schema"] = checksum(pa.BufferReader(schema.encode()))[-16:]
            schemas[entry["source_schema"]] = schema
        if series := [receipt["series"] for receipt in receipts if receipt["series"]]:
            entry["series"] = series
        entries.append(entry)
    locations = {path: staging / f"files/{name}" for path, (name, _) in outputs.items()}
    samples = {path: [s for r in by_file[path] for s in r["report_samples"]] for path in by_file}
    bin_counts = {path: [receipt["seen"] for receipt in by_file[path]] for path in by_file}
    return FillOutput(entries, locations, schemas, bin_counts, samples)


def _joined(
    by_file: Mapping[str, list[Receipt]], folder: Location, engine: Engine
) -> dict[str, StagedFile]:
    """One staged file for each path of the output."""
    fragments: dict[str, list[StagedFile]] = {}
    for file, receipts in by_file.items():
        for path, staged in (pair for receipt in receipts for pair in receipt["outputs"].items()):
            fragments.setdefault(path, []).append(staged)
        fragments[f"data/{file}"] += fragments.pop(ADDED_ROWS, [])

    def join(parts: list[StagedFile]) -> StagedFile:
        with Sink(folder / uuid4().hex) as sink:
            join_files([folder / name for name, _ in parts], sink)
        return sink.location.name, sink.written

    large = {path: parts for path, parts in fragments.items() if len(parts) > 1}
    joined = dict(zip(large, engine.map(join, list(large.values()), "Joining"), strict=True))
    return {path: parts[0] for path, parts in fragments.items()} | joined
