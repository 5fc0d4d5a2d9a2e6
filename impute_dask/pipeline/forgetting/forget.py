"""`forget`, from finding the rows to the commit."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from impute_dask.engine import EngineOptions
from impute_dask.errors import InputError
from impute_dask.incremental.partitions import partition_of
from impute_dask.incremental.request import Erasure, Evidence
from impute_dask.pipeline import run
from impute_dask.pipeline.forgetting.donations import recipients
from impute_dask.pipeline.forgetting.selection import Selector, select
from impute_dask.pipeline.job import Job, Place
from impute_dask.pipeline.session import Session, open_session
from impute_dask.pipeline.sources import DamagedError, Sources
from impute_dask.pipeline.watcher import Watcher
from impute_dask.storage.location import locate
from impute_dask.storage.output.manifest import read_manifest
from impute_dask.storage.output.publishing import Output
from impute_dask.storage.reading.listing import natural


@dataclass(frozen=True)
class Forgotten:
    """What `forget` did, or with `dry_run` would do. It never holds the values it was given."""

    output: str
    dry_run: bool
    changed: bool
    rows: int
    partitions: list[str]
    """Those that lose rows."""
    held_files: list[str]
    refitted: bool
    models: list[str]
    """The models that may have known the rows, and are deleted."""
    refilled: list[str]
    """The other files whose fills may have come from the rows."""
    delta: bool
    """Whether the history of the Delta table is deleted."""

    def document(self) -> dict[str, Any]:
        return asdict(self)


def forget(
    place: Place, selector: Selector, dry_run: bool, engine: EngineOptions, watcher: Watcher
) -> Forgotten:
    output = Output(locate(place))
    previous = output.previous if output.is_ours() else None
    if previous and (folders := previous.get("imputations")):
        each = [
            forget((output.folder / n).url, selector, dry_run, engine, watcher) for n in folders
        ]
        models = [model for own in each for model in own.models]
        return replace(each[0], output=output.folder.url, models=models)
    manifest = previous if previous and previous["kind"] == "run" else read_manifest(output.folder)
    with open_session(Job(manifest["input"], place, engine=engine), watcher, "forget") as session:
        try:
            return _forget(session, selector, dry_run)
        except DamagedError as error:
            raise InputError(
                f"{output.folder / min(error.paths)} has changed since it was written. Nothing "
                "was forgotten. Put it back from a backup, or forget its whole partition."
            ) from error
        finally:
            session.discard_work()  # what was restored there holds the rows


def _forget(session: Session, selector: Selector, dry_run: bool) -> Forgotten:
    manifest, request = session.previous, session.settings.request
    assert manifest is not None
    evidence, sources = Evidence(lost=session.output.lost_files()), Sources(session)
    selection = select(session, manifest, session.plan(request, evidence), sources, selector)
    erasure = Erasure(
        selection.whole,
        frozenset(selection.rows),
        selection.held,
        selection.is_open_ended,
        bool(selector.where),
    )
    plan = session.plan(replace(request, erasure=erasure), evidence)
    refilled = recipients(session, manifest, plan, sources, selection)
    is_due = plan.erases_from is not None or bool(selection.held)
    if not dry_run:
        run.refuse_foreign_change(session)
        after = manifest
        if is_due:
            request = replace(request, erasure=replace(erasure, refill=refilled))
            after = run.carry_out(session, request, Sources(session, selection.rows))
            written = {entry["path"] for entry in after["files"] if entry["run"] == session.run}
            refilled = frozenset(written - selection.rows.keys())
        run.mirror(session, after)

    rows = sum(session.entries[path]["source"]["rows"] for path in selection.whole)
    since = plan.erases_from
    return Forgotten(
        output=session.output.folder.url,
        dry_run=dry_run,
        changed=is_due,
        rows=rows + sum(map(len, selection.rows.values())),
        partitions=sorted(set(map(partition_of, plan.remove)), key=natural),
        held_files=sorted(selection.held),
        refitted=plan.fit is not None,
        models=[
            m
            for m, own in manifest["models"].items()
            if since is not None and own["commit"] >= since
        ],
        refilled=sorted(refilled, key=natural),
        delta=manifest["delta"] and since is not None,
    )
