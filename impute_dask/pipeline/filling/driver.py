"""The driver's part of the fill pass: it hands out the tasks, and adds up the receipts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from uuid import uuid4

import pyarrow as pa

from impute_dask.engine import Engine
from impute_dask.pipeline.filling import accounts
from impute_dask.pipeline.filling.glimpses import Glimpse, Glimpser
from impute_dask.pipeline.filling.worker import Filler, Receipt
from impute_dask.pipeline.fitted.drift import Packed
from impute_dask.storage.checksums import Sink, checksum
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import FileEntry
from impute_dask.storage.parquet.assembler import join_files
from impute_dask.storage.reading.dataset import Dataset
from impute_dask.storage.writing.split_writer import TAIL, Staged


@dataclass(frozen=True)
class Filled:
    entries: list[FileEntry]
    staged: dict[str, Location]
    source_schemas: dict[str, str]
    seen: dict[str, list[Packed]]
    """For each file, its columns' distributions, if it was compared with a baseline."""
    glimpses: dict[str, list[Glimpse]]


def fill(dataset: Dataset, filler: Filler, engine: Engine, model_id: str, commit: int) -> Filled:
    """Fill every split, and join the fragments of large files."""
    staging = filler.staging
    filler = replace(filler, glimpser=Glimpser.of(dataset, filler.program))
    by_file: dict[str, list[Receipt]] = {}
    for task, done in zip(dataset.tasks, engine.map(filler, dataset.tasks, "Filling"), strict=True):
        for split, receipt in zip(task, done, strict=True):
            by_file.setdefault(split.file.path, []).append(receipt)
    outputs = _joined(by_file, staging / "files", engine)

    entries, schemas = [], dict[str, str]()
    for file in dataset.files:
        receipts = by_file[file.path]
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
                path: outputs[path][1] for r in receipts for path in r["outputs"] if path != TAIL
            },
            "tally": accounts.listed(accounts.total(receipts))
            if receipts[1:]
            else receipts[0]["tally"],
            "added": filler.run,
            "since": commit,
        }
        if schema := receipts[0]["source_schema"]:
            entry["source_schema"] = checksum(pa.BufferReader(schema.encode()))[-16:]
            schemas[entry["source_schema"]] = schema
        if series := [receipt["series"] for receipt in receipts if receipt["series"]]:
            entry["series"] = series
        entries.append(entry)
    locations = {path: staging / f"files/{name}" for path, (name, _) in outputs.items()}
    glimpses = {path: [g for r in own for g in r["glimpses"]] for path, own in by_file.items()}
    seen = {path: [receipt["seen"] for receipt in own] for path, own in by_file.items()}
    return Filled(entries, locations, schemas, seen, glimpses)


def _joined(
    by_file: Mapping[str, list[Receipt]], folder: Location, engine: Engine
) -> dict[str, Staged]:
    """One staged file for each path of the output."""
    fragments: dict[str, list[Staged]] = {}
    for file, receipts in by_file.items():
        for path, staged in (pair for receipt in receipts for pair in receipt["outputs"].items()):
            fragments.setdefault(path, []).append(staged)
        fragments[f"data/{file}"] += fragments.pop(TAIL, [])

    def join(parts: list[Staged]) -> Staged:
        with Sink(folder / uuid4().hex) as sink:
            join_files([folder / name for name, _ in parts], sink)
        return sink.location.name, sink.written

    large = {path: parts for path, parts in fragments.items() if len(parts) > 1}
    joined = dict(zip(large, engine.map(join, list(large.values()), "Joining"), strict=True))
    return {path: parts[0] for path, parts in fragments.items()} | joined
