"""Finds the rows to forget, and refuses those that a later run would bring back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from impute_dask.auditing.query import validate_key_value
from impute_dask.errors import InputError, quoted_list, suggest
from impute_dask.incremental import history
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Erasure, partition_of
from impute_dask.io.listing import Listing
from impute_dask.io.manifest import HELD, Manifest, held_files
from impute_dask.io.splits import ParquetBatch
from impute_dask.pipeline.check.rows import RowReader
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Sources
from impute_dask.table.literals import as_list, as_literal, parse
from impute_dask.table.where import position_among


@dataclass(frozen=True)
class Selector:
    """Which rows to forget. Exactly one field is given."""

    where: Mapping[str, Any] | Sequence[str] = ()
    """Each column's value or values, or the COLUMN=VALUE texts of the command line."""
    partitions: Sequence[str] = ()
    run: str | None = None

    def __post_init__(self) -> None:
        if bool(self.where) + bool(self.partitions) + (self.run is not None) != 1:
            raise InputError("Say what to forget with one of --where, --partition and --run.")


def select(
    session: Session, manifest: Manifest, plan: RunPlan, sources: Sources, selector: Selector
) -> Erasure:
    if selector.where:
        return _by_values(session, plan, sources, _values(selector.where, session))
    if selector.run is not None:
        erasure = _by_run(session, manifest, selector.run.strip())
        present = erasure.whole & {*plan.changes.unchanged, *plan.changes.renamed.values()}
        departures = plan.changes.departures
        if pending := sorted(p for p in erasure.whole if departures.get(p) == "replaced"):
            raise InputError(
                f"Other files of the input may have the rows of {quoted_list(pending)}. "
                "Nothing was changed. Run with --incremental first."
            )
    else:
        names = [name.strip().strip("/") for name in selector.partitions]
        erasure = _by_partitions(session, manifest, names)
        present = frozenset(path for path in session.listing.files if _lies_in(path, names))
    arrivals = plan.changes.arrivals
    present |= {p for p in erasure.held if p in arrivals and arrivals[p].place == "input"}
    _refuse_present(session, sorted(present))
    return erasure


def _refuse_present(session: Session, paths: Sequence[str]) -> None:
    if paths:
        raise InputError(
            f"These rows are still in the input, from where a run would bring them back: see "
            f"{quoted_list(paths)} in {session.listing.source}. Nothing was changed. "
            "Delete them there first."
        )


def _lies_in(path: str, partitions: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(f"{name}/") for name in partitions)


def _by_run(session: Session, manifest: Manifest, run: str) -> Erasure:
    whole = frozenset(path for path, entry in session.entries.items() if entry["added"] == run)
    if not whole and all(r["run"] != run for r in history.records(session.output.folder, manifest)):
        raise InputError(f"--run: there is no run {run!r}. `impute-dask history` lists them.")
    return Erasure(whole)


def _by_partitions(session: Session, manifest: Manifest, names: Sequence[str]) -> Erasure:
    copies = [path for path, file in held_files(manifest).items() if "copy" in file]
    paths = [*session.entries, *copies, *(f"{HELD}/{path}" for path in copies)]
    removed = []
    if unknown := [name for name in names if not any(_lies_in(path, [name]) for path in paths)]:
        records = history.records(session.output.folder, manifest)
        removed = [name for record in records for name in record["removed"]]
    for name in unknown:
        if not any(_lies_in(path, [name]) for path in (*removed, *session.listing.files)):
            hint = suggest(name, dict.fromkeys(map(partition_of, paths)))
            raise InputError(f"--partition: there is no partition {name!r}. {hint}")
    return Erasure(
        whole=frozenset(path for path in session.entries if _lies_in(path, names)),
        held=frozenset(p for p in copies if _lies_in(p, names) or _lies_in(f"{HELD}/{p}", names)),
        includes_removed=not all(name.startswith(f"{HELD}/") for name in names),
    )


def _values(where: Mapping[str, Any] | Sequence[str], session: Session) -> dict[str, list[str]]:
    """For each column, the values that a row may have."""
    types = {column.name: column.type for column in (*session.schema, *session.partition_keys)}
    values: dict[str, list[str]] = {}
    if isinstance(where, Mapping):
        pairs = [(name, str(as_literal(v))) for name in where for v in as_list(where[name]) or ()]
    elif all("=" in text for text in where):
        pairs = [(name.strip(), text) for name, _, text in (w.partition("=") for w in where)]
    else:
        raise InputError("--where: write COLUMN=VALUE, as in --where customer_id=1042.")
    for name, text in pairs:
        validate_key_value(name, text, types)
        values.setdefault(name, []).append(text)
    if isinstance(where, Mapping) and (empty := where.keys() - values.keys()):
        raise InputError(f"--where: give a value for {quoted_list(empty)}.")
    return values


def _by_values(
    session: Session, plan: RunPlan, sources: Sources, values: Mapping[str, list[str]]
) -> Erasure:
    def find(files: Listing) -> dict[str, np.ndarray]:
        work = partial(_matching_rows, RowReader.of(session), values)
        matches = session.map_files(work, files, "Finding rows")
        return {path: positions for path, positions in matches.items() if len(positions)}

    _refuse_present(session, list(find(session.listing)))
    copies = {path: s for path, s in plan.changes.arrivals.items() if s.place == "held"}
    if held := list(find(sources.listing(copies))):
        raise InputError(
            f"These rows are also in files that are held back: {quoted_list(held)}. Nothing was "
            "changed. Release those first."
        )
    if lost := sorted(session.entries.keys() - plan.sources.keys()):
        raise InputError(
            f"Parts of {quoted_list(lost)} are missing from the output, so their rows cannot be "
            "searched. Nothing was changed. Put them back, or accept their loss in a run."
        )
    published = {path: source for path, source in plan.sources.items() if source.place == "output"}
    rows = find(sources.listing(published, values.keys()))
    whole = {path for path in rows if len(rows[path]) == session.entries[path]["source"]["rows"]}
    partly = {path: positions for path, positions in rows.items() if path not in whole}
    return Erasure(frozenset(whole), partly, includes_removed=True, by_values=True)


def _matching_rows(reader: RowReader, values: Mapping[str, list[str]], file: Listing) -> np.ndarray:
    rows = []
    try:
        for batch in reader.batches(file):
            masks = [_is_among(batch, name, texts) for name, texts in values.items()]
            rows.append(batch.positions(np.flatnonzero(np.all(masks, axis=0))))
    except InputError as error:
        message = f"Nothing was forgotten, because the rows may be there: {error}"
        raise InputError(message) from error
    return np.concatenate(rows) if rows else np.empty(0, np.int64)


def _is_among(batch: ParquetBatch, name: str, texts: list[str]) -> np.ndarray:
    """A file may lack the column, or have it in a type too narrow for some of the values."""
    if name not in batch.types:
        return np.zeros(batch.rows, bool)
    fitting = []
    for text in texts:
        with suppress(ValueError):
            parse(text, batch[name].type)
            fitting.append(text)
    return position_among(batch[name], fitting) >= 0
