"""OUTPUT/keys: the hash of every published row's key, against which new rows are checked.

The index is a few segments, each an Arrow file of hashes in order, with the number of each one's
file. A run looks its new keys up by binary search and adds a segment. Segments of similar size are
merged, as in a log-structured merge tree, so that there are few. Removed files only lose their
numbers; their hashes go when their segment is next merged.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from operator import itemgetter
from uuid import uuid4

import numpy as np
import pyarrow as pa

from impute_dask.errors import quoted_list
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, partition_of
from impute_dask.io.files import FileDigest, Sink
from impute_dask.io.listing import Listing
from impute_dask.io.location import Location
from impute_dask.io.manifest import KeyIndex
from impute_dask.pipeline.check.rows import RowReader, cells, hashes, shuffle_hashes
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Sources
from impute_dask.table.arrays import decoded
from impute_dask.table.literals import as_text

FOLDER = "keys"
_ENTRY_BYTES = 12
_MAX_MERGED_BYTES = 64 * 2**20
_MAX_COLLISIONS = 3
"""How many equal hashes, in how many other files, are compared by value to rule out chance."""

Segments = dict[Location, FileDigest]
Collisions = dict[tuple[int, int], list[int]]
"""The hashes that two files share, by the files' numbers with the lower first."""


@dataclass(frozen=True)
class StagedIndex:
    """The key index as it will be once the plan is committed."""

    state: KeyIndex
    ids: dict[str, int]
    segments: Segments


def check_keys(
    session: Session,
    sources: Sources,
    plan: RunPlan,
    key_types: Mapping[str, pa.DataType],
    lost: Collection[str],
) -> tuple[StagedIndex, list[Fault]]:
    """Finds the new files that repeat a key. Published files that the index lacks are added."""
    key, previous = session.recipe.key, session.previous
    columns = [f"{name}: {key_types[name]}" if name in key_types else name for name in key]
    state: KeyIndex = {"columns": columns, "next_id": 0}
    ids, segments = dict[str, int](), Segments()
    if previous and (known := previous["key_index"]) and known["columns"] == columns:
        listed = {p: w for p, w in previous["other_files"].items() if p.startswith(f"{FOLDER}/")}
        if listed.keys().isdisjoint(lost):
            state = known
            ids = {path: entry["key_id"] for path, entry in plan.keep.items() if "key_id" in entry}
            segments = {session.output.folder / p: w for p, w in listed.items()} if ids else {}

    live = np.array(list(ids.values()), np.uint32)
    added = [path for path in plan.sources if path in plan.keep and path not in ids] + plan.arrivals
    ids |= {path: state["next_id"] + i for i, path in enumerate(added)}
    reader, folder = (
        RowReader(key_types, session.recipe.aliases(), key=session.recipe.key),
        session.staging / FOLDER,
    )

    def files(paths: Sequence[str]) -> list[Listing]:
        return sources.listing({path: plan.sources[path] for path in paths}, key).per_file()

    numbered = {ids[path]: file for path, file in zip(added, files(added), strict=True)}
    finish = partial(_add_segment, list(segments), live, folder)
    collisions: Collisions = {}
    blocks = shuffle_hashes(session, reader, numbered, key, finish, "Checking the key")
    for segment, shared in blocks:
        segments |= segment
        collisions |= shared

    paths, new = {number: path for path, number in ids.items()}, set(plan.arrivals)
    is_new_key = bool(previous and previous["recipe"].get("key") != key)
    pairs: dict[tuple[str, str], list[int]] = {}
    faults: dict[str, Fault] = {}
    for second, group in groupby(sorted(collisions, key=itemgetter(1, 0)), itemgetter(1)):
        for first, _ in islice(group, _MAX_COLLISIONS if paths[second] in new or is_new_key else 0):
            pair = paths[first], paths[second]
            if pair[0] in plan.sources:
                pairs[pair] = collisions[first, second]
            else:  # the file is lost, so equal hashes have to suffice
                faults[partition_of(pair[1])] = _fault(key, pair, None, True)
    involved = list(dict.fromkeys(chain(*pairs)))
    listings = dict(zip(involved, files(involved), strict=True))
    items = [(equal, [listings[p] for p in dict.fromkeys(pair)]) for pair, equal in pairs.items()]
    confirmed = session.engine.map(partial(_repeated_rows, reader, key), items, "Comparing keys")
    for pair, rows in zip(pairs, confirmed, strict=True):
        is_other_held = pair[0] in new and partition_of(pair[0]) in faults
        if rows and not is_other_held:
            faults.setdefault(partition_of(pair[1]), _fault(key, pair, rows, pair[1] in new))
    state = {"columns": columns, "next_id": state["next_id"] + len(added)}
    return StagedIndex(state, ids, segments), list(faults.values())


def merged(session: Session, index: StagedIndex, rows: int, purges: bool) -> Segments:
    """The segments to publish. Dead hashes are dropped with `purges`, or once they are half."""
    sizes = {location: written["size"] for location, written in index.segments.items()}
    groups: list[list[Location]] = []
    total = 0
    for location in sorted(sizes, key=sizes.__getitem__):
        if not (groups and sizes[location] <= min(2 * total, _MAX_MERGED_BYTES - total)):
            groups.append([])
            total = 0
        groups[-1].append(location)
        total += sizes[location]
    purges = purges or sum(sizes.values()) > 2 * _ENTRY_BYTES * rows + 2**20
    groups = [group for group in groups if purges or len(group) > 1]
    live = np.array(list(index.ids.values()), np.uint32)
    work, gone = partial(_merge, live, session.staging / FOLDER), set(chain(*groups))
    segments = {file: written for file, written in index.segments.items() if file not in gone}
    for segment in session.engine.map(work, groups, "Merging keys"):
        segments |= segment
    return segments


def _read(segment: Location) -> tuple[np.ndarray, np.ndarray]:
    batch = pa.ipc.open_file(segment.mapped()).get_batch(0)
    return batch["hash"].to_numpy(), batch["file"].to_numpy()


def _write(hashed: np.ndarray, files: np.ndarray, folder: Location) -> Segments:
    batch, encoded = pa.record_batch({"hash": hashed, "file": files}), pa.BufferOutputStream()
    with pa.ipc.new_file(encoded, batch.schema) as writer:
        writer.write_batch(batch)
    with Sink(folder / f"{uuid4().hex}.arrow") as sink:
        sink.write(encoded.getvalue())
    return {sink.location: sink.written}


def _merge(live: np.ndarray, folder: Location, group: list[Location]) -> Segments:
    hashed, files = map(np.concatenate, zip(*map(_read, group), strict=True))
    is_live = np.isin(files, live)
    order = np.flatnonzero(is_live)[np.argsort(hashed[is_live], kind="stable")]
    return _write(hashed[order], files[order], folder) if len(order) else {}


def _add_segment(
    segments: list[Location], live: np.ndarray, folder: Location, _: str, records: pa.Table
) -> tuple[Segments, Collisions]:
    order = np.argsort(records["hash"].to_numpy())
    hashed, files = records["hash"].to_numpy()[order], records["file"].to_numpy()[order]
    at = np.flatnonzero(hashed[1:] == hashed[:-1])
    hits = [(files[at], files[at + 1], hashed[at])]
    for known, axis_features in map(_read, segments):
        # A hash is there once for each version of its row, of which at most one is live.
        rows, at = np.arange(len(hashed)), np.searchsorted(known, hashed)
        while (is_equal := (at < len(known)) & (known.take(at, mode="clip") == hashed[rows])).any():
            rows, at = rows[is_equal], at[is_equal]
            is_live = np.isin(axis_features[at], live)
            hits.append((axis_features[at][is_live], files[rows][is_live], hashed[rows][is_live]))
            at += 1
    a, b, equal = map(np.concatenate, zip(*hits, strict=True))
    pairs = pa.table({"first": np.minimum(a, b), "second": np.maximum(a, b), "hash": equal})
    grouped = pairs.group_by(["first", "second"], use_threads=False).aggregate([("hash", "list")])
    collisions = {
        (first.as_py(), second.as_py()): shared.values[:_MAX_COLLISIONS].to_pylist()
        for first, second, shared in zip(*grouped.columns, strict=True)
    }
    return _write(hashed, files, folder), collisions


def _repeated_rows(
    reader: RowReader, key: Sequence[str], item: tuple[list[int], list[Listing]]
) -> tuple[int, int] | None:
    """The positions of two rows with the same key: in the first file and in the last."""
    (equal, files), seen = item, dict[tuple[str, ...], int]()
    for file in files:
        for batch in reader.batches(file):
            rows = np.flatnonzero(np.isin(hashes(batch, key), np.array(equal, np.uint64)))[:1000]
            texts = (as_text(decoded(array.take(rows))).to_pylist() for array in cells(batch, key))
            for values, row in zip(zip(*texts, strict=True), batch.positions(rows), strict=True):
                if values in seen and file is files[-1]:
                    return seen[values], int(row)
                seen.setdefault(values, int(row))
    return None


def _fault(
    key: Sequence[str], paths: tuple[str, str], rows: tuple[int, int] | None, is_new: bool
) -> Fault:
    """The message is stored, so it names the rows and not their key."""
    first, second = (f"row {row}" for row in rows) if rows else ("a row", "a row")
    text = f"The key {quoted_list(key)} is not unique: "
    text += f"{second} of {paths[1]} repeats {first} of {paths[0]}."
    if not is_new:
        text += " Add a column to `key`."
        return Fault.of("key", "fail", None, None, text, release="repair")
    text += (
        " Remove the repeated rows from the input. If the other file has left the input and is out "
        "of date, `forget` its rows."
    )
    partition = partition_of(paths[1])
    return Fault.of("key", "fail", partition, None, text, release="repair", is_persistent=False)
