"""OUTPUT/runs/: a Parquet file for each run, with a row for each partition and column it wrote.

The run's record is in the file's metadata, so a run that wrote no partition is in the history too.
The files hold names and counts, never a cell's value.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from impute_dask.incremental.request import partition_of
from impute_dask.io.location import Location, locate
from impute_dask.io.manifest import FileEntry, Manifest, RunRecord, read_manifest
from impute_dask.retry import retried
from impute_dask.table.edits import Action

FOLDER = "runs"
SCHEMA = pa.schema(
    {
        "run": pa.string(),
        "finished": pa.timestamp("us", "UTC"),
        "command": pa.string(),
        "model": pa.string(),
        "partition": pa.string(),
        "column": pa.string(),
        "rows": pa.int64(),
        "missing": pa.int64(),
        "filled": pa.int64(),
    }
)
_RECORD_KEY = b"impute-dask.run"
_READER_THREADS = 8

logger = logging.getLogger(__name__)


def path(run: str) -> str:
    """The run's file, relative to OUTPUT."""
    return f"{FOLDER}/{run}.parquet"


def encode(record: RunRecord, entries: Mapping[str, FileEntry], columns: Sequence[str]) -> bytes:
    """The run's file. `entries` are the files that it wrote, by their path in the input."""
    rows = Counter[str]()
    for source, entry in entries.items():
        rows[partition_of(source)] += entry["source"]["rows"]
    partitions = {name: i for i, name in enumerate(rows)}
    positions = {name: i for i, name in enumerate(columns)}
    missing, filled = np.zeros((2, len(rows), len(columns)), np.int64)
    for source, entry in entries.items():
        for column, outcome, _, _, cells in entry["tally"]:
            if column in positions:
                cell = partitions[partition_of(source)], positions[column]
                missing[cell] += cells
                filled[cell] += cells * (outcome == Action.FILLED)

    by_partition, by_column = np.indices(missing.shape).reshape(2, -1)
    constants = {
        "run": record["run"],
        "finished": datetime.fromisoformat(record["finished"]),
        "command": record["command"],
        "model": record["model"],
    }
    arrays = {
        name: pa.repeat(pa.scalar(value, SCHEMA.field(name).type), missing.size)
        for name, value in constants.items()
    } | {
        "partition": pa.array(list(rows), pa.string()).take(by_partition),
        "column": pa.array(list(columns), pa.string()).take(by_column),
        "rows": pa.array(list(rows.values()), pa.int64()).take(by_partition),
        "missing": missing.ravel(),
        "filled": filled.ravel(),
    }
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, SCHEMA, compression="zstd", store_schema=False) as writer:
        writer.write_table(pa.table(arrays, SCHEMA))
        writer.add_key_value_metadata({_RECORD_KEY: json.dumps(record, separators=(",", ":"))})
    return bytes(sink.getvalue())


def history(output: str | os.PathLike[str]) -> list[RunRecord]:
    """Each run that changed the output, oldest first: what it read, filled, held and removed."""
    folder = locate(output)
    return records(folder, read_manifest(folder))


def records(folder: Location, manifest: Manifest, limit: int | None = None) -> list[RunRecord]:
    """The last `limit` runs, oldest first. The manifest need not be committed yet."""
    last = manifest["last_run"]
    last_path = path(last["run"])
    paths = [p for p in manifest["other_files"] if p.startswith(f"{FOLDER}/") and p != last_path]
    # A run's name is its time to the second, a dash and random digits. Ties stay as listed.
    paths.sort(key=lambda p: p.partition("-")[0])
    if limit is not None:
        paths = paths[max(len(paths) - limit + 1, 0) :]
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        earlier = pool.map(_read_record, (folder / p for p in paths))
        return [*filter(None, earlier), last]


def _read_record(file: Location) -> RunRecord | None:
    """A lost or damaged file leaves a gap in the history, and stops no run."""

    def read() -> RunRecord:
        with file.open(fetch=False) as opened:
            return json.loads((pq.read_metadata(opened).metadata or {})[_RECORD_KEY])

    try:
        return retried(read)
    except (OSError, ValueError, KeyError):
        logger.warning("%s cannot be read, so the history lacks that run.", file)
        return None
