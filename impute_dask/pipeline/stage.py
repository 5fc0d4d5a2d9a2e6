"""Fills and checks the files that a plan writes, and plans again whenever a check finds a fault."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from impute_dask.errors import CheckError, InputError
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, Request, ScanResults, make_finding, partition_of
from impute_dask.io.files import fingerprint
from impute_dask.io.manifest import CheckResult
from impute_dask.io.schemas import has_grown
from impute_dask.pipeline.check import acceptance, checks
from impute_dask.pipeline.check.checks import MissingnessBaseline, check_volume
from impute_dask.pipeline.check.data_quality import data_quality_warnings
from impute_dask.pipeline.check.key_index import StagedIndex, check_keys
from impute_dask.pipeline.fill.observers import DriftObserver
from impute_dask.pipeline.fill.tasks import FillOutput, FillTask, fill
from impute_dask.pipeline.plan.binding import BoundPlan, ModelBinder, PlannedInput
from impute_dask.pipeline.plan.discovery import Discovery
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import DamagedError, Sources

_FAILURES_SHOWN = 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StagedRun:
    """A run whose files are filled and checked, and ready to be published."""

    request: Request
    bound: BoundPlan
    fill_task: FillTask
    filled: FillOutput
    """It may have more files than the plan writes."""
    scan: ScanResults
    findings: list[CheckResult]
    accepted: dict[str, set[str]]
    """For each partition, the tags of the failed checks that the user has accepted."""
    index: StagedIndex | None


def check_error(findings: Sequence[CheckResult], outcome: str, result: object = None) -> CheckError:
    failed = [finding for finding in findings if finding["status"] == "failed"]
    lines = [f"  {checks.format_finding(finding)}" for finding in failed[:_FAILURES_SHOWN]]
    if len(failed) > _FAILURES_SHOWN:
        lines.append(f"  and {len(failed) - _FAILURES_SHOWN:,} more")
    count = "A check" if len(failed) == 1 else f"{len(failed):,} checks"
    return CheckError("\n".join([f"{count} failed:", *lines, outcome]), findings, result)


def nothing_published(findings: Sequence[CheckResult]) -> CheckError:
    outcome = "Nothing was published. Repair the input, or change `checks` in the recipe."
    return check_error(findings, outcome)


def stage(session: Session, request: Request, sources: Sources) -> StagedRun:
    stager = _Stager(session, request, sources)
    while (staged := stager.attempt()) is None:
        logger.info("Starting again, without what is held back")
    return staged


class _Stager:
    def __init__(self, session: Session, request: Request, sources: Sources) -> None:
        self._session, self._request, self._sources = session, request, sources
        self._discovery = Discovery(session, request, sources)
        self._binder = ModelBinder(session, sources)
        self._plan: RunPlan | None = None

    def attempt(self) -> StagedRun | None:
        """One try at filling and checking. None if a new fault has invalidated its work."""
        discovery, callback = self._discovery, self._session.callback
        try:
            planned = callback.stage("Discover", self._open_files)
            bound = self._binder.bind(planned, self._accepted_outages(planned.plan))
            baseline = self._baseline() if self._drift_checked(bound.plan) else None
            fill_task = self._fill_task(bound, baseline)
            engine, commit = self._session.engine, self._session.output.next_commit
            written = bound.dataset.only(bound.plan.write)
            filled = callback.stage(
                "Fill", lambda: fill(written, fill_task, engine, bound.saved.id, commit)
            )
            return callback.stage("Check", lambda: self._check(bound, baseline, fill_task, filled))
        except DamagedError as error:
            if error.paths <= discovery.scan.lost:
                raise
            lost = discovery.scan.lost | error.paths
            discovery.scan = replace(discovery.scan, lost=lost)
        except InputError:
            plan = self._plan
            if not (plan and plan.is_incremental and discovery.add(discovery.undecodable(plan))):
                raise
            self._plan = None
        return None

    def _open_files(self) -> PlannedInput:
        self._plan = None
        plan = self._plan = self._discovery.plan()
        has_output = self._session.previous is not None
        if plan.holds and not (plan.is_incremental and (has_output or plan.write)):
            findings = [finding for hold in plan.holds.values() for finding in hold["checks"]]
            self._session.callback.checked(findings)
            raise nothing_published(findings)
        return self._binder.open_files(plan)

    def _accepted_outages(self, plan: RunPlan) -> set[str]:
        findings = [fault.finding for fault in self._discovery.scan.faults]
        findings += [f for hold in self._session.holds.values() for f in hold["checks"]]
        outages = (finding for finding in findings if finding["check"] == "outage")
        return {str(f["column"]) for f in outages if f["partition"] in plan.hold_plan.accepted}

    def _baseline(self) -> MissingnessBaseline | None:
        previous, saved = self._session.previous, self._session.settings.model
        if (model := self._binder.earlier_model) is None:
            return None
        record = previous and previous["models"].get(saved.id if saved else previous["model"])
        return MissingnessBaseline(model, record.get("outages", {}) if record else {})

    def _drift_checked(self, plan: RunPlan) -> frozenset[str]:
        """The files that are checked for drift. Rows that were published once have passed."""
        if self._request.command == "forget":
            return frozenset()
        if plan.is_incremental:
            return frozenset(plan.arrivals) - plan.changes.renamed.keys()
        return plan.write if plan.fit is None else frozenset()

    def _fill_task(self, bound: BoundPlan, baseline: MissingnessBaseline | None) -> FillTask:
        session, layout = self._session, bound.dataset.layout
        compared = self._drift_checked(bound.plan)
        read = [(file.path, file.stamp) for file in bound.dataset.files]
        inputs = bound.saved.id, read, sorted(bound.plan.write), layout.schema.to_string()
        folder = session.staging / f"fill-{fingerprint(*inputs)}"
        observer = DriftObserver.of(baseline.model, layout.types, compared) if baseline else None
        fill_task = FillTask(layout, bound.bound_model, folder, session.run, observer)
        if session.writes_delta:
            from impute_dask.io import delta

            delta.table_schema(fill_task.schema, layout.keys)
        return fill_task

    def _check(
        self,
        bound: BoundPlan,
        baseline: MissingnessBaseline | None,
        fill_task: FillTask,
        filled: FillOutput,
    ) -> StagedRun | None:
        session, discovery, plan = self._session, self._discovery, bound.plan
        faults = self._faults(bound, baseline, filled)
        before = session.base_entries
        trace = partial(discovery.overlaps, plan, ignoring=faults)
        inherited = partial(acceptance.inherited, plan, before, filled.entries, faults, trace)
        accepted = inherited(acceptance.accepted_tags)
        excused = accepted | inherited(acceptance.outage_tags)
        faults = [fault for fault in faults if (fault.partition, fault.tag) not in excused]
        if before and plan.is_incremental:
            trace = partial(discovery.unchanged, plan, [f for f in faults if f.is_failure])
            excused = acceptance.rearranged(plan, filled.entries, faults, trace)
            faults = [fault for fault in faults if (fault.partition, fault.tag) not in excused]
        # Only an incremental run can hold a partition back, and only one that has new files.
        holdable = set(map(partition_of, plan.arrivals)) if plan.is_incremental else set()
        tolerated = holdable | plan.hold_plan.accepted
        index, has_new_fault = None, discovery.add(faults)
        while not (fatal := [f for f in faults if f.is_failure and f.partition not in tolerated]):
            if has_new_fault:
                if (revised := self._revised(bound)) is None:
                    return None
                bound, plan = revised, revised.plan
            if not self._has_index():
                break
            keys, lost = bound.dataset.layout.keys, discovery.scan.lost
            index, repeated = check_keys(session, self._sources, plan, keys, lost)
            faults += (repeated := [] if self._request.command == "forget" else repeated)
            if not (has_new_fault := discovery.add(repeated)):
                break

        findings = self._findings(plan, [*discovery.warnings, *faults], bool(fatal))
        session.callback.checked(findings)
        if fatal:
            raise nothing_published(findings)
        scan, tags = discovery.scan, dict[str, set[str]]()
        partitions = plan.hold_plan.accepted
        accepted |= {(f.partition, f.tag) for f in scan.faults if f.partition in partitions}
        for partition, tag in accepted:
            tags.setdefault(partition, set()).add(tag)
        return StagedRun(self._request, bound, fill_task, filled, scan, findings, tags, index)

    def _has_index(self) -> bool:
        command, previous = self._request.command, self._session.previous
        if command == "forget":
            return bool(previous and previous["key_index"])
        return bool(self._request.recipe.key) and command != "run"

    def _faults(
        self, bound: BoundPlan, baseline: MissingnessBaseline | None, filled: FillOutput
    ) -> list[Fault]:
        request, plan, entries = self._request, bound.plan, self._session.entries
        settings, compared = request.recipe.checks, self._drift_checked(plan)
        new = {entry["path"]: entry for entry in filled.entries if entry["path"] in compared}
        faults = []
        if request.fits and settings.doubts == "warn":
            warnings = data_quality_warnings(bound.saved.model)
            faults += [Fault.of("doubts", "warn", None, None, text) for text in warnings]
        # Files that are written again only for the sake of others have passed before.
        is_asked = request.command in ("run", "reprocess") or request.overwrite
        limited = filled.entries if is_asked else list(new.values())
        faults += checks.check_limits(request.recipe, limited, plan.is_incremental)
        if baseline and new:
            faults += checks.check_drift(
                settings, baseline, list(new.values()), filled.bin_counts, plan.is_incremental
            )
        if baseline and plan.is_incremental:
            known = {(fault.partition, fault.tag) for fault in faults}
            replaced = [entries[path] for path, why in plan.remove.items() if why == "replaced"]
            compacted = checks.check_compacted(settings, baseline, new.values(), replaced)
            faults += [fault for fault in compacted if (fault.partition, fault.tag) not in known]
            arrived = {e["path"]: e for e in filled.entries if e["path"] not in plan.keep}
            faults += check_volume(settings.volume, plan, entries, arrived)
        return faults

    def _revised(self, bound: BoundPlan) -> BoundPlan | None:
        """The plan under the latest scan results, if the files already filled are valid for it. A
        held file must have had no part in the model, the schema or a series."""
        old, plan = bound.plan, self._discovery.plan()
        if (plan.arrivals, plan.remove) == (old.arrivals, old.remove):
            refilled = plan.with_refills(old.write)
            return replace(bound, plan=refilled) if plan.fit == old.fit else None
        has_series = self._request.recipe.series_steps() or bound.saved.model.context_columns
        if has_series or old.fit is not None or plan.fit is not None or plan.write - old.write:
            return None
        planned = self._binder.open_files(plan)
        is_same = not has_grown(planned.dataset.layout.schema, bound.dataset.layout.schema)
        is_same &= planned.plan.write <= old.write
        # An old version that now stays is another file than the one that was filled at its path.
        is_same &= all(planned.plan.sources[p] == old.sources.get(p) for p in planned.plan.write)
        return replace(bound, plan=planned.plan) if is_same else None

    def _findings(
        self, plan: RunPlan, faults: Sequence[Fault], is_refused: bool
    ) -> list[CheckResult]:
        """This run's findings: on the files that it writes, and those it is the first to hold."""
        findings, written = list(plan.findings), {"", *map(partition_of, plan.write)}
        if self._session.output.is_recovered:
            text = "manifest.json was missing or damaged, and is restored from the output's copy."
            findings.append(make_finding("manifest", "warn", None, None, text))
        for fault in (*faults, *self._discovery.scan.faults):
            if fault.is_failure and fault.partition in plan.hold_plan.accepted:
                findings.append(fault.finding | {"status": "accepted"})
            elif is_refused or (not fault.is_failure and fault.partition in written):
                findings.append(fault.finding)
            elif not fault.is_failure and fault.finding["check"] == "schema":
                findings.append(fault.finding)  # it may explain why the partition is held
        for name, hold in plan.holds.items():
            before, reported = self._session.holds.get(name), set()
            if before and all(
                path in before["files"] and before["files"][path]["version"] == file["version"]
                for path, file in hold["files"].items()
            ):
                reported = {(f["check"], f["column"]) for f in before["checks"]}
            findings += [f for f in hold["checks"] if (f["check"], f["column"]) not in reported]
        return list({str(finding): finding for finding in findings}.values())
