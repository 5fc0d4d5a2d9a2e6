"""Fills and checks what a plan writes. A fault is new evidence, from which it plans again."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from impute_dask.errors import CheckError, InputError
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Evidence, Fault, Request, finding, partition_of
from impute_dask.io.files import fingerprint
from impute_dask.io.manifest import Finding
from impute_dask.io.schemas import has_grown
from impute_dask.pipeline.check import acceptance, checks
from impute_dask.pipeline.check.checks import ExpectedGaps, check_volume
from impute_dask.pipeline.check.data_quality import data_quality_warnings
from impute_dask.pipeline.check.key_index import Indexed, check_keys
from impute_dask.pipeline.fill.observers import Baseline
from impute_dask.pipeline.fill.tasks import Filled, FillTask, fill
from impute_dask.pipeline.plan.binding import Binder, BoundPlan, PlannedInput
from impute_dask.pipeline.plan.discovery import Discovery
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sources import DamagedError, Sources

_FAILURES_SHOWN = 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Staged:
    """What is ready to be published."""

    request: Request
    bound: BoundPlan
    filler: FillTask
    filled: Filled
    """It may have more files than the plan writes."""
    evidence: Evidence
    findings: list[Finding]
    accepted: dict[str, set[str]]
    """By partition, the tags of the checks that its new files fail with consent."""
    index: Indexed | None


def failure(findings: Sequence[Finding], outcome: str, result: object = None) -> CheckError:
    failed = [found for found in findings if found["status"] == "failed"]
    lines = [f"  {checks.format_finding(found)}" for found in failed[:_FAILURES_SHOWN]]
    lines += [f"  and {len(failed) - _FAILURES_SHOWN:,} more"] * (len(failed) > _FAILURES_SHOWN)
    count = "A check" if len(failed) == 1 else f"{len(failed):,} checks"
    return CheckError("\n".join([f"{count} failed:", *lines, outcome]), findings, result)


def refusal(findings: Sequence[Finding]) -> CheckError:
    outcome = "Nothing was published. Repair the input, or change `checks` in the recipe."
    return failure(findings, outcome)


def stage(session: Session, request: Request, sources: Sources) -> Staged:
    stager = _Stager(session, request, sources)
    while (staged := stager.attempt()) is None:
        logger.info("Starting again, without what is held back")
    return staged


class _Stager:
    def __init__(self, session: Session, request: Request, sources: Sources) -> None:
        self._session, self._request, self._sources = session, request, sources
        self._discovery, self._binder = (
            Discovery(session, request, sources),
            Binder(session, sources),
        )
        self._plan: RunPlan | None = None

    def attempt(self) -> Staged | None:
        """None if it has found a fault that its work depends on."""
        discovery, callback = self._discovery, self._session.callback
        try:
            draft = callback.stage("Discover", self._draft)
            bound = self._binder.bind(draft, self._accepted_outages(draft.plan))
            baseline = self._usual() if self._compared(bound.plan) else None
            filler = self._filler(bound, baseline)
            engine, commit = self._session.engine, self._session.output.next_commit
            written = bound.dataset.only(bound.plan.write)
            filled = callback.stage(
                "Fill", lambda: fill(written, filler, engine, bound.saved.id, commit)
            )
            return callback.stage("Check", lambda: self._check(bound, baseline, filler, filled))
        except DamagedError as error:
            if error.paths <= discovery.evidence.lost:
                raise
            lost = discovery.evidence.lost | error.paths
            discovery.evidence = replace(discovery.evidence, lost=lost)
        except InputError:
            plan = self._plan
            if not (plan and plan.is_nightly and discovery.add(discovery.undecodable(plan))):
                raise
            self._plan = None
        return None

    def _draft(self) -> PlannedInput:
        self._plan = None
        plan = self._plan = self._discovery.plan()
        has_output = self._session.previous is not None
        if plan.holding.holds and not (plan.is_nightly and (has_output or plan.write)):
            findings = [found for hold in plan.holding.holds.values() for found in hold["checks"]]
            self._session.callback.checked(findings)
            raise refusal(findings)
        return self._binder.draft(plan)

    def _accepted_outages(self, plan: RunPlan) -> set[str]:
        previous = self._session.previous
        faults = [f.finding for f in self._discovery.evidence.faults]
        faults += (
            [f for own in previous["held"].values() for f in own["checks"]] if previous else []
        )
        return {
            str(found["column"])
            for found in faults
            if found["check"] == "outage" and found["partition"] in plan.holding.accepted
        }

    def _usual(self) -> ExpectedGaps | None:
        previous, saved = self._session.previous, self._session.settings.model
        if (model := self._binder.earlier_model()) is None:
            return None
        record = (
            previous["models"].get(saved.id if saved else previous["model"]) if previous else None
        )
        return ExpectedGaps(model, record.get("outages", {}) if record else {})

    def _compared(self, plan: RunPlan) -> frozenset[str]:
        """The files that are checked for drift. Rows that were published once have passed."""
        if self._request.command == "forget":
            return frozenset()
        if plan.is_nightly:
            return frozenset(plan.arrivals) - plan.changes.renamed.keys()
        return plan.write if plan.fit is None else frozenset()

    def _filler(self, bound: BoundPlan, baseline: ExpectedGaps | None) -> FillTask:
        session, layout, compared = self._session, bound.dataset.layout, self._compared(bound.plan)
        read = [(file.path, file.stamp) for file in bound.dataset.files]
        name = fingerprint(
            bound.saved.id, read, sorted(bound.plan.write), layout.schema.to_string()
        )
        observer = Baseline.of(baseline.model, layout.types, compared) if baseline else None
        filler = FillTask(
            layout, bound.bound_model, session.area / f"fill-{name}", session.run, observer
        )
        if session.writes_delta:
            from impute_dask.io import delta

            delta.table_schema(filler.schema, layout.keys)
        return filler

    def _check(
        self, bound: BoundPlan, baseline: ExpectedGaps | None, filler: FillTask, filled: Filled
    ) -> Staged | None:
        session, discovery, plan = self._session, self._discovery, bound.plan
        faults = self._faults(bound, baseline, filled)
        before = session.extended_entries
        trace = partial(discovery.overlaps, plan, ignoring=faults)
        inherited = partial(acceptance.inherited, plan, before, filled.entries, faults, trace)
        accepted = inherited(acceptance.consents)
        excused = accepted | inherited(acceptance.blanks)
        faults = [fault for fault in faults if (fault.partition, fault.tag) not in excused]
        if before and plan.is_nightly:
            trace = partial(discovery.unchanged, plan, [f for f in faults if f.is_failure])
            excused = acceptance.rearranged(plan, filled.entries, faults, trace)
            faults = [fault for fault in faults if (fault.partition, fault.tag) not in excused]
        # Only a night can hold a partition back, and only one that has new files.
        holdable = set(map(partition_of, plan.arrivals)) if plan.is_nightly else set()
        tolerated = holdable | plan.holding.accepted
        index, is_news = None, discovery.add(faults)
        while not (fatal := [f for f in faults if f.is_failure and f.partition not in tolerated]):
            if is_news:
                if (revised := self._revised(bound)) is None:
                    return None
                bound, plan = revised, revised.plan
            if not self._has_index():
                break
            keys, lost = bound.dataset.layout.keys, discovery.evidence.lost
            index, repeated = check_keys(session, self._sources, plan, keys, lost)
            faults += (repeated := [] if self._request.command == "forget" else repeated)
            if not (is_news := discovery.add(repeated)):
                break

        findings = self._findings(plan, [*discovery.warnings, *faults], bool(fatal))
        session.callback.checked(findings)
        if fatal:
            raise refusal(findings)
        consented = (f for f in discovery.evidence.faults if f.partition in plan.holding.accepted)
        tags: dict[str, set[str]] = {}
        for partition, tag in accepted | {(fault.partition, fault.tag) for fault in consented}:
            tags.setdefault(partition, set()).add(tag)
        return Staged(
            self._request, bound, filler, filled, discovery.evidence, findings, tags, index
        )

    def _has_index(self) -> bool:
        command, previous = self._request.command, self._session.previous
        if command == "forget":
            return bool(previous and previous["key_index"])
        return bool(self._request.recipe.key) and command != "run"

    def _faults(
        self, bound: BoundPlan, baseline: ExpectedGaps | None, filled: Filled
    ) -> list[Fault]:
        request, plan, entries = self._request, bound.plan, self._session.entries
        settings, compared = request.recipe.checks, self._compared(plan)
        new = {entry["path"]: entry for entry in filled.entries if entry["path"] in compared}
        faults = []
        if request.fits and settings.doubts == "warn":
            said = data_quality_warnings(bound.saved.model)
            faults += [Fault(finding("doubts", "warn", None, None, each)) for each in said]
        # Files that are written again only for the sake of others have passed before.
        is_asked = request.command in ("run", "reprocess") or request.overwrite
        limited = filled.entries if is_asked else list(new.values())
        faults += checks.check_limits(request.recipe, limited, plan.is_nightly)
        if baseline and new:
            faults += checks.check_drift(
                settings, baseline, list(new.values()), filled.seen, plan.is_nightly
            )
        if baseline and plan.is_nightly:
            known = {(fault.partition, fault.tag) for fault in faults}
            replaced = [entries[path] for path, why in plan.remove.items() if why == "replaced"]
            found = checks.check_compacted(settings, baseline, new.values(), replaced)
            faults += [fault for fault in found if (fault.partition, fault.tag) not in known]
            arrived = {e["path"]: e for e in filled.entries if e["path"] not in plan.keep}
            faults += check_volume(settings.volume, plan, entries, arrived)
        return faults

    def _revised(self, bound: BoundPlan) -> BoundPlan | None:
        """The plan under the latest evidence, if what is filled already serves it. A held file
        must have had no part in the model, the schema or a series."""
        old, plan = bound.plan, self._discovery.plan()
        if (plan.arrivals, plan.remove) == (old.arrivals, old.remove):
            return replace(bound, plan=plan.refilling(old.write)) if plan.fit == old.fit else None
        has_series = any(step.is_series for step in self._request.recipe.steps)
        if has_series or old.fit is not None or plan.fit is not None or plan.write - old.write:
            return None
        draft = self._binder.draft(plan)
        is_same = not has_grown(draft.dataset.layout.schema, bound.dataset.layout.schema)
        is_same &= draft.plan.write <= old.write
        # An old version that now stays is another file than the one that was filled at its path.
        is_same &= all(
            draft.plan.sources[path] == old.sources.get(path) for path in draft.plan.write
        )
        return replace(bound, plan=draft.plan) if is_same else None

    def _findings(self, plan: RunPlan, faults: Sequence[Fault], is_refused: bool) -> list[Finding]:
        """What this run has to say: of what it writes, and of what it is the first to hold."""
        previous, holds = self._session.previous, plan.holding.holds
        earlier, written = (
            previous["held"] if previous else {},
            {"", *map(partition_of, plan.write)},
        )
        found = list(plan.findings)
        if self._session.output.is_recovered:
            said = "manifest.json was missing or damaged, and is restored from the output's copy."
            found.append(finding("manifest", "warn", None, None, said))
        for fault in (*faults, *self._discovery.evidence.faults):
            if fault.is_failure and fault.partition in plan.holding.accepted:
                found.append(fault.finding | {"status": "accepted"})
            elif is_refused or (not fault.is_failure and fault.partition in written):
                found.append(fault.finding)
            elif not fault.is_failure and fault.finding["check"] == "schema":
                found.append(fault.finding)  # it may explain why the partition is held
        for name, hold in holds.items():
            before = earlier.get(name)
            is_known = before and all(
                path in before["files"] and before["files"][path]["version"] == file["version"]
                for path, file in hold["files"].items()
            )
            told = (
                {(f["check"], f["column"]) for f in before["checks"]} if before and is_known else ()
            )
            found += [f for f in hold["checks"] if (f["check"], f["column"]) not in told]
        return list({str(own): own for own in found}.values())
