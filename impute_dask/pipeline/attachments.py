"""The output's files that belong to no input file: models, key index, held copies and history."""

from collections import Counter
from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import partial

from impute_dask.auditing import records as audit
from impute_dask.incremental import history
from impute_dask.incremental.changes import FileSource
from impute_dask.incremental.plan import fit_from
from impute_dask.incremental.request import Fault
from impute_dask.io.files import FileDigest, Sink, copy_file, digest_of
from impute_dask.io.location import Location
from impute_dask.io.manifest import HELD, FileEntry, Hold, ModelEntry
from impute_dask.pipeline.check import key_index
from impute_dask.pipeline.check.rows import DILUTABLE_CHECKS, sample_held_rows
from impute_dask.pipeline.model import SavedModel
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import Sources
from impute_dask.pipeline.stage import StagedRun
from impute_dask.retry import retried

RECENT_MODELS = 5
"""How many earlier models are kept even if no file depends on them."""


class Attachments:
    def __init__(self, session: Session, staged: StagedRun) -> None:
        self._session, self._staged, self._plan = session, staged, staged.bound.plan
        self._folder = session.staging / f"attachments-{session.run}"
        self.listed: dict[str, FileDigest] = {}
        self.staged: dict[str, Location] = {}
        self._keep(history.FOLDER)

    def add(self, path: str, content: bytes) -> None:
        retried(lambda: (self._folder / path).write(content))
        self._stage(path, self._folder / path, digest_of(content))

    def add_empty_audit(self) -> None:
        fill_task = self._staged.fill_task

        def write() -> FileDigest:
            with Sink(self._folder / audit.EMPTY) as sink:
                audit.AuditWriter(sink, fill_task.audit, fill_task.run).finish(even_if_empty=True)
            return sink.written

        self._stage(audit.EMPTY, self._folder / audit.EMPTY, retried(write))

    def add_models(self, entries: Sequence[FileEntry]) -> dict[str, ModelEntry]:
        """The current model goes in model/, and the earlier ones that are kept in models/."""
        session, saved = self._session, self._staged.bound.saved
        erases_from = self._plan.erases_from
        previous = session.base
        records = dict(previous["models"]) if previous else {}
        current = records.pop(saved.id, None)
        if current is None or self._plan.fit is not None:
            current = {"commit": session.output.next_commit, "own": self._plan.fit is not None}
            if start := fit_from(session.settings.request, previous):
                current["fit_from"] = start
            if outages := _accepted_gaps(entries, set(self._plan.fit or ())):
                current["outages"] = outages
        self._add_model("model", saved)

        wanted = {entry["model"] for entry in entries} | set(list(records)[-RECENT_MODELS:])
        kept = {}
        for model, record in records.items():
            folder = "model" if previous and model == previous["model"] else f"models/{model}"
            is_lost = any(path.startswith(f"{folder}/") for path in self._staged.scan.lost)
            is_erased = erases_from is not None and record["commit"] >= erases_from
            if model in wanted and not is_lost and not is_erased:
                kept[model] = record
                if folder == "model":
                    superseded = SavedModel.load(session.output.folder / folder)
                    self._add_model(f"models/{model}", superseded)
                else:
                    self._keep(folder)
        return kept | {saved.id: current}

    def add_key_index(self, entries: Sequence[FileEntry], purges: bool) -> None:
        index, rows = self._staged.index, sum(entry["source"]["rows"] for entry in entries)
        segments = key_index.merged(self._session, index, rows, purges) if index else {}
        for location, written in segments.items():
            self._stage(f"{key_index.FOLDER}/{location.name}", location, written)

    def add_holds(self, sources: Sources) -> dict[str, Hold]:
        """The plan's holds, with the row samples and copies that let them outlast their files."""
        session, plan, scan = self._session, self._plan, self._staged.scan
        holds, arrivals = deepcopy(plan.holds), plan.changes.arrivals
        uncopied, unsampled, faults = {}, dict[str, FileSource](), dict[str, list[Fault]]()
        for fault in scan.faults:
            if fault.finding["check"] in DILUTABLE_CHECKS and not fault.sample:
                faults.setdefault(fault.partition, []).append(fault)
        for name, hold in holds.items():
            readable = {p: f for p, f in hold["files"].items() if not f.get("unreadable")}
            unsampled |= {path: arrivals[path] for path in readable if name in faults}
            for path, file in readable.items():
                if "copy" in file and f"{HELD}/{path}" not in scan.lost:
                    self.listed[f"{HELD}/{path}"] = file["copy"]
                    continue
                file.pop("copy", None)
                if plan.keeps_copies and path in arrivals and arrivals[path].is_file(file):
                    uncopied[f"{HELD}/{path}"] = file
        schema = self._staged.bound.dataset.layout.schema
        samples = sample_held_rows(session, sources.listing(unsampled), faults, schema)
        for name, sample in samples.items():
            holds[name]["samples"] = [*holds[name].get("samples", []), sample]
        pairs = [(session.listing.location(f["source"]), p) for p, f in uncopied.items()]
        done = session.engine.map(partial(_copy, self._folder), pairs, "Copying held files")
        for (path, file), written in zip(uncopied.items(), done, strict=True):
            file["copy"] = written
            self._stage(path, self._folder / path, written)
        session.refuse_changed_input(file["source"] for file in uncopied.values())
        return holds

    def _add_model(self, path: str, saved: SavedModel) -> None:
        folder = saved.folder
        if folder != self._session.output.folder / path and not self._session.staging.contains(
            folder
        ):
            saved.copy_to(folder := self._folder / path)
        for name, written in saved.files.items():
            self._stage(f"{path}/{name}", folder / name, written)

    def _stage(self, path: str, location: Location, written: FileDigest) -> None:
        self.listed[path] = written
        if location != self._session.output.folder / path:
            self.staged[path] = location

    def _keep(self, folder: str) -> None:
        previous, lost = self._session.previous, self._staged.scan.lost
        listed = previous["other_files"].items() if previous else ()
        self.listed |= {p: w for p, w in listed if p.startswith(f"{folder}/") and p not in lost}


def _accepted_gaps(entries: Sequence[FileEntry], fitted: Collection[str]) -> dict[str, int]:
    """For each column, the gaps of accepted outages in the training files."""
    gaps = Counter[str]()
    for entry in (entry for entry in entries if entry["path"] in fitted):
        for column, _, _, _, cells in entry["tally"]:
            gaps[str(column)] += cells * (f"outage:{column}" in entry.get("accepted", ()))
    return dict(+gaps)


def _copy(folder: Location, item: tuple[Location, str]) -> FileDigest:
    return copy_file(item[0], folder / item[1])
