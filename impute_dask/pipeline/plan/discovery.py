"""Reads the footers and row hashes that a plan depends on, and replans until it is stable.

This includes finding files that have left the input and whose rows have come back in others. Taking
one file for another's successor deletes it, so every one of its rows must be found again.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from impute_dask.errors import InputError
from impute_dask.incremental.changes import FileSource
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import (
    Fault,
    Overlap,
    Request,
    ScanResults,
    folder_of,
    partition_of,
)
from impute_dask.io.inspection import FileInfo
from impute_dask.io.listing import Listing
from impute_dask.io.manifest import FileEntry, HeldFile, held_files
from impute_dask.io.migration import is_held_by_format_1
from impute_dask.io.schemas import deserialize, is_compatible
from impute_dask.pipeline.check import rows as tracing
from impute_dask.pipeline.check.rows import RowReader, flat_columns
from impute_dask.pipeline.check.schemas import check_schemas, unreadable_fault
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Footers, Sources
from impute_dask.table.batch import Kind

Overlaps = Mapping[Overlap, int]


class Discovery:
    """Gathers a plan's `ScanResults`. They only grow, and each fact is read once."""

    def __init__(self, session: Session, request: Request, sources: Sources) -> None:
        self._session, self._request, self._sources = session, request, sources
        self.scan = ScanResults(lost=session.output.lost_files())
        self.warnings: list[Fault] = []
        self._inspected: set[str] = set()
        self._probed: set[tuple[str, ...]] = set()

    def add(self, faults: Sequence[Fault]) -> bool:
        """Records the new failures among the faults, and returns whether there were any."""
        known = {fault.identity for fault in self.scan.faults}
        new = [fault for fault in faults if fault.is_failure and fault.identity not in known]
        self.scan = replace(self.scan, faults=(*self.scan.faults, *new))
        return bool(new)

    def plan(self, reads_rows: bool = True) -> RunPlan:
        probes = [self._inspect, self._migrate_holds]
        if reads_rows:
            probes = [self._find_redeliveries, self._find_moves, *probes]
            probes += [self._follow_held_rows, self._trace_changes]
        while True:
            plan = self._session.plan(self._request, self.scan)
            if self._request.command == "forget" or not any(probe(plan) for probe in probes):
                return plan

    def undecodable(self, plan: RunPlan) -> list[Fault]:
        """The new files with corrupt pages under a valid footer, or with values that the output's
        types cannot hold. Worth a pass only after a run has failed."""
        session = self._session
        known = session.schema if session.previous and plan.fit is None else None
        reader = RowReader({}, self._request.recipe.aliases(), known)

        def decode(file: Listing) -> list[Fault]:
            try:
                for batch in reader.batches(file):
                    for name in batch.types:
                        batch.read_once([name])(name)[name]
            except InputError as error:
                return [unreadable_fault(path, error) for path in file.files]
            return []

        files = self._sources.listing({path: plan.sources[path] for path in plan.arrivals})
        return list(chain(*session.map_files(decode, files, "Looking for corrupt files").values()))

    def _inspect(self, plan: RunPlan) -> bool:
        if self._request.command == "run" or self._inspected >= set(plan.arrivals):
            return False
        self._inspected |= set(plan.arrivals)
        files = self._sources.listing({path: plan.sources[path] for path in plan.arrivals})
        footers = self._sources.footers(files)
        faults = list(check_schemas(self._session, plan, footers))
        self.warnings += [fault for fault in faults if not fault.is_failure]
        self.scan = replace(self.scan, rows={**self.scan.rows, **_row_counts(footers)})
        self.add(faults)
        return True

    def _migrate_holds(self, plan: RunPlan) -> bool:
        """Converts format 1 holds, which name no files. Schema checks are repeated anyway."""
        faults = list[Fault]()
        for name, hold in self._session.holds.items():
            if not hold["files"] and self._is_first("format 1", name):
                arrivals = plan.changes.arrivals.items()
                files = {p: source.stamp for p, source in arrivals if partition_of(p) == name}
                checks = self._request.recipe.checks.model_dump()
                if is_held_by_format_1(hold["state"], files, checks):
                    repeated = "schema", "replaced"
                    faults += [Fault(f) for f in hold["checks"] if f["check"] not in repeated]
        return self.add(faults)

    def _is_first(self, *probe: str) -> bool:
        is_first = probe not in self._probed
        self._probed.add(probe)
        return is_first

    def _fresh(self, plan: RunPlan) -> dict[str, FileSource]:
        """The arrivals that no earlier run has held."""
        held = {
            path: file
            for hold in self._session.holds.values()
            if hold["release"] != "wait"
            for path, file in hold["files"].items()
        }
        return {
            path: source
            for path, source in plan.changes.arrivals.items()
            if not (path in held and source.is_file(held[path]))
        }

    def _find_redeliveries(self, plan: RunPlan) -> bool:
        arrivals, previous = plan.changes.arrivals, self._session.previous
        copies = {path: source for path, source in arrivals.items() if source.place == "held"}
        fresh = {path: s for path, s in self._fresh(plan).items() if path not in copies}
        if not (previous and copies and fresh and self._is_first("redeliveries")):
            return False
        (old, new), columns = map(self._sources.listing, (copies, fresh)), self._columns(plan)
        holds = previous["held"].values()
        superseded = _redelivered_copies(
            tracing.count_overlaps(self._session, old, new, columns),
            {path: file for path, file in held_files(previous).items() if path in copies},
            _row_counts(self._sources.footers(old)),
            arrivals,
            [path for hold in holds if hold["release"] == "repair" for path in hold["files"]],
            columns == self._request.recipe.key,
            any(previous["columns"][name]["kind"] == Kind.IDENTIFIER for name in columns),
        )
        self.scan = replace(self.scan, superseded=superseded)
        return True

    def _find_moves(self, plan: RunPlan) -> bool:
        changes, entries = plan.changes, self._session.entries
        if not (changes.expired and changes.arrivals and self._is_first("moves")):
            return False
        departed = [*changes.expired, *changes.departures]
        overlaps = self.overlaps(plan, departed, list(changes.arrivals))
        has_key = self._columns(plan) == self._request.recipe.key
        moved, faults = _moved_files(overlaps, entries, changes.expired, has_key)
        self.scan = replace(self.scan, moved=moved)
        return self.add(faults) or bool(moved)

    def _follow_held_rows(self, plan: RunPlan) -> bool:
        """A hold goes with its faulty rows to whatever files they are in now, or may be."""
        rechecked = [
            (name, hold, sample)
            for name, hold in plan.hold_plan.rechecked.items()
            for sample in hold.get("samples", [])
        ]
        unreadable = plan.hold_plan.unreadable
        if not (rechecked and self._is_first("held rows", *sorted(unreadable))):
            return False
        files, partitions = self._fresh(plan), plan.hold_plan.rechecked
        files |= {p: s for p, s in plan.changes.arrivals.items() if partition_of(p) in partitions}
        samples = [sample for _, _, sample in rechecked]
        matches = tracing.find_held_rows(self._session, self._sources.listing(files), samples)

        inherited: dict[tuple[str, ...], Fault] = {}
        for (name, hold, sample), hits in zip(rechecked, matches, strict=True):
            candidates = (p for p in unreadable & files.keys() if folder_of(p) in (name, ""))
            checks = [f for f in hold["checks"] if f["check"] in tracing.DILUTABLE_CHECKS]
            hits = hits or {path: set(sample["hashes"]) for path in candidates}
            for path, hashes in hits.items():
                for finding in checks:
                    moved = finding | {"partition": partition_of(path)}
                    fault = Fault(moved, sample=sample | {"hashes": []}, since=hold["run"])
                    alike = fault.partition, fault.tag, *sample["columns"]
                    merged = inherited.setdefault(alike, fault).sample
                    assert merged is not None
                    merged["hashes"] = sorted({*merged["hashes"], *hashes})[: tracing.SAMPLE_SIZE]
        return self.add(list(inherited.values()))

    def _trace_changes(self, plan: RunPlan) -> bool:
        changes, blocked = plan.changes, plan.hold_plan.blocked
        if not (changes.departures and changes.arrivals and (blocked.new or blocked.old)):
            return False
        if not self._is_first("changes", *self._columns(plan)):
            return False
        overlaps = self.overlaps(plan, list(changes.departures), list(changes.arrivals))
        self.scan = replace(self.scan, overlaps=overlaps)
        return True

    def overlaps(
        self, plan: RunPlan, old: Sequence[str], new: Sequence[str], ignoring: Sequence[Fault] = ()
    ) -> dict[Overlap, int]:
        """The rows that published files have in common with arrivals."""
        return self._overlaps(plan, old, new, self._columns(plan, ignoring))

    def unchanged(
        self, plan: RunPlan, faults: Sequence[Fault], old: Sequence[str], new: Sequence[str]
    ) -> dict[Overlap, int]:
        """Like `overlaps`, for rows that also agree in the faulty columns."""
        flat = flat_columns(self._session.schema)
        faulty = {fault.finding["column"] for fault in faults}
        columns = [*self._columns(plan, faults), *(name for name in flat if name in faulty)]
        return self._overlaps(plan, old, new, columns)

    def _overlaps(
        self, plan: RunPlan, old: Sequence[str], new: Sequence[str], columns: Sequence[str]
    ) -> dict[Overlap, int]:
        entries = self._session.entries
        intact = (p for p in old if self.scan.lost.isdisjoint(entries[p]["outputs"]))
        published = {path: FileSource.published(entries[path]) for path in intact}
        before = self._sources.listing(published, columns)
        after = self._sources.listing({path: plan.changes.arrivals[path] for path in new})
        return tracing.count_overlaps(self._session, before, after, columns)

    def _columns(self, plan: RunPlan, faults: Sequence[Fault] = ()) -> list[str]:
        """What tells rows apart: the key, or else every column that no fault has touched."""
        schema, key = self._session.schema, self._request.recipe.key
        holds = [*plan.holds.values(), *self._session.holds.values()]
        unusable = {finding["column"] for hold in holds for finding in hold["checks"]}
        unusable |= {fault.finding["column"] for fault in faults if fault.is_failure}
        for types in self._schemas(plan.changes.arrivals):
            unusable |= {
                field.name
                for field in schema
                if field.name not in types or not is_compatible(field.type, types[field.name])
            }
        if key and unusable.isdisjoint(key):
            return key
        return [name for name in flat_columns(schema) if name not in unusable]

    def _schemas(self, files: Mapping[str, FileSource]) -> Iterator[dict[str, object]]:
        footers = self._sources.footers(self._sources.listing(files)).values()
        aliases = self._request.recipe.aliases()
        for schema in {footer.schema for footer in footers if isinstance(footer, FileInfo)}:
            yield {aliases.get(f.name, f.name): f.type for f in deserialize(schema)}


def _row_counts(footers: Footers) -> dict[str, int]:
    return {
        path: sum(span.rows for span in footer.spans)
        for path, footer in footers.items()
        if isinstance(footer, FileInfo)
    }


def _redelivered_copies(
    overlaps: Overlaps,
    held: Mapping[str, HeldFile],
    rows: Mapping[str, int],
    arrivals: Mapping[str, FileSource],
    unpublishable: Collection[str],
    has_key: bool,
    has_identifier: bool,
) -> frozenset[str]:
    """The copies of held files that new deliveries replace. One that can never be published, as
    for its repeated keys, is also replaced by a part of itself."""

    def may_replace(new: str, old: str) -> bool:
        source, file = arrivals[new], held[old]
        # Apart from the faulty column, tomorrow's snapshot may look just like today's.
        is_same_place = source.path == file["source"] or folder_of(old) != ""
        is_identified = has_key or has_identifier or is_same_place
        return is_identified and source.partition == file["partition"]

    matched, missing, parts = Counter[str](), set[str](), dict[str, set[str]]()
    for overlap, count in overlaps.items():
        for old in overlap.old:
            if any(may_replace(new, old) for new in overlap.new):
                matched[old] += count
            else:
                missing.add(old)
        for new in overlap.new:
            candidates = parts.get(new, {old for old in held if may_replace(new, old)})
            parts[new] = candidates & overlap.old
    trimmed = set().union(*parts.values()) & set(unpublishable)
    return frozenset(
        old
        for old in matched
        if (old not in missing or old in trimmed)
        and (has_key or _are_distinct(matched[old], rows[old]))
    )


def _moved_files(
    overlaps: Overlaps, entries: Mapping[str, FileEntry], left: Collection[str], has_key: bool
) -> tuple[frozenset[str], list[Fault]]:
    """The files that seem to have expired and were compacted into other partitions. Where most of
    a file's rows were and some were not, removing it and keeping it are both wrong: a fault."""
    origins: dict[str, set[str]] = {}
    for overlap in overlaps:
        for folder in map(folder_of, overlap.new):
            origins.setdefault(folder, set()).update(map(folder_of, overlap.old))
    # A new partition with one old partition's rows and more may be the next daily snapshot.
    grown = {folder_of(path) for overlap in overlaps if not overlap.old for path in overlap.new}
    new = grown - set(map(folder_of, entries))
    snapshots = set() if has_key else {folder for folder in new if len(origins[folder]) == 1}

    matched, incomplete, receivers = Counter[str](), set[str](), dict[str, set[str]]()
    for overlap, count in overlaps.items():
        is_repeated = len(set(map(folder_of, overlap.old))) > 1
        if not overlap.new or is_repeated or snapshots & set(map(folder_of, overlap.new)):
            incomplete |= overlap.old
            continue
        for path in overlap.old:
            matched[path] += count
            receivers.setdefault(path, set()).update(map(partition_of, overlap.new))
    traced = [
        path
        for path in left
        if matched[path]
        and (has_key or _are_distinct(matched[path], entries[path]["source"]["rows"]))
    ]
    message = (
        "It has most of the rows of {!r}, which has left the input and counts as expired. If they "
        "have moved here, `forget` that partition first, and then accept this one."
    )
    faults = [
        Fault.of("moved", "fail", name, None, message.format(partition_of(path)))
        for path in traced
        if path in incomplete and not has_key  # with a key, its own check finds them
        for name in sorted(receivers[path])
    ]
    return frozenset(traced) - incomplete, faults


def _are_distinct(distinct: int, rows: int) -> bool:
    """Columns with few values would make any file pass for any other."""
    return 2 * distinct >= rows
