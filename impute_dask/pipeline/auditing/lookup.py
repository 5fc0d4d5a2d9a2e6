"""Finds the input's rows by what the output's data holds in them."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import FileEntry, Manifest, decode_schema
from impute_dask.storage.writing import audit
from impute_dask.table.arrays import working
from impute_dask.table.changes import Action
from impute_dask.table.literals import parse
from impute_dask.table.where import position_among


def rows_with(
    output: Location, manifest: Manifest, values: Mapping[str, str]
) -> Iterator[tuple[FileEntry, np.ndarray]]:
    """Each file that has rows with these values, and their positions in its input."""
    keys = {key.name: key.type for key in decode_schema(manifest["keys"]) if key.name in values}
    cells = {name: text for name, text in values.items() if name not in keys}
    for entry in manifest["files"]:
        if all(
            (own := entry["partition"].get(name)) is not None
            and parse(own, type_) == parse(values[name], type_)
            for name, type_ in keys.items()
        ):
            rows = _matching(output / f"data/{entry['path']}", cells) if cells else None
            rows = _in_input(output, entry, rows)
            if len(rows):
                yield entry, rows


def _matching(location: Location, cells: Mapping[str, str]) -> np.ndarray:
    found, start = [np.zeros(0, int)], 0
    with location.open() as file:
        reader = pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
        for batch in reader.iter_batches(columns=list(cells)):
            tests = [position_among(working(batch[n]), [text]) == 0 for n, text in cells.items()]
            found.append(start + np.flatnonzero(np.all(tests, axis=0)))
            start += len(batch)
    return np.concatenate(found)


def _in_input(output: Location, entry: FileEntry, rows: np.ndarray | None) -> np.ndarray:
    """Dropped rows shift the positions, and added rows, which come last, have none."""
    size = entry["source"]["rows"]
    if rows is None:
        return np.arange(size)
    if not len(rows) or all(tally[1] != Action.DROPPED_ROW for tally in entry["tally"]):
        return rows[rows < size]
    is_kept, wanted = np.ones(size, bool), pc.field("action") == Action.DROPPED_ROW.value
    for records in audit.scan(output / audit.audit_path(entry["path"]), wanted):
        is_kept[records["row"].to_numpy()] = False
    kept = np.flatnonzero(is_kept)
    return kept[rows[rows < len(kept)]]
