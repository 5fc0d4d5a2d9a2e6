"""Follows a series into an existing output: the old files that new ones need, or change.

A value that is only carried forward needs the last few files, so a night's cost does not grow with
the history. That window widens while a gap in it finds no earlier value. Any other series is
followed through all files.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from impute_dask.pipeline.program import Program
from impute_dask.pipeline.scope import Scope
from impute_dask.pipeline.series_digest import SeriesDigest
from impute_dask.pipeline.session import Session
from impute_dask.pipeline.sheet import Sheet
from impute_dask.storage.dataset import Dataset
from impute_dask.storage.layout import Split
from impute_dask.storage.location import Location
from impute_dask.storage.manifest import SeriesEntry, decode_schema

_FIRST_LOOK_BACK = 3
_WIDENING = 8

Found = dict[str, list[SeriesEntry]]


def first_window(session: Session, scope: Scope) -> list[str]:
    return scope.neighbours[max(_first_affected(session, scope) - _FIRST_LOOK_BACK, 0) :]


def follow(
    session: Session, scope: Scope, dataset: Dataset, program: Program, staging: Location
) -> tuple[Dataset, Program]:
    """Adds to `scope.todo` the unchanged files that would now be filled otherwise."""
    if not scope.neighbours or not session.job.incremental:
        return dataset, program
    first = _first_affected(session, scope)
    while start := len(scope.neighbours) - len(dataset.files):
        found, lacks_past = _try_out(session, dataset.only(scope.neighbours[first:]), program)
        if not lacks_past and _is_in_order(session, scope, found, start, first):
            break
        wider = scope.neighbours[max(first - _WIDENING * (first - start), 0) :]
        keys = decode_schema(session.output.previous["keys"])
        dataset = session.discover(session.listing.only(wider), None, dataset.layout.schema, keys)
        program = session.obtain_model(dataset, staging)[1]
    else:
        found, _ = _try_out(session, dataset.only(scope.kept.keys() - set(scope.todo)), program)
    unchanged = found.keys() - set(scope.todo)
    scope.todo += sorted(
        path for path in unchanged if found[path] != scope.kept[path].get("series")
    )
    return dataset, program


def _first_affected(session: Session, scope: Scope) -> int:
    """The position of the first file whose fills may have changed."""
    series = [step for step in session.recipe.steps if step.is_series]
    previous, usable = session.output.previous, set(scope.neighbours)
    # A file that has left, or is held back in a new version, may have been anyone's donor.
    has_lost = len(scope.kept.keys() - usable) != previous["counts"]["files_gone"]
    if (
        has_lost
        or not session.job.incremental
        or len(series) > 1
        or not series[0].carries_forward()
    ):
        return 0
    due = set(scope.todo)
    return next((i for i, path in enumerate(scope.neighbours) if path in due), len(usable))


def _is_in_order(session: Session, scope: Scope, found: Found, start: int, first: int) -> bool:
    """Whether `order_by` agrees that the files outside the window come before those that lend
    values, and both before the affected ones, as these are now and as they were."""
    if not any(
        step.references().get("order_by") for step in session.recipe.steps if step.is_series
    ):
        return True

    def published(paths: Sequence[str]) -> list[SeriesEntry]:
        return [
            e for path in paths if path in scope.kept for e in scope.kept[path].get("series", [])
        ]

    paths = scope.neighbours
    affected = published(paths[first:]) + [entry for own in found.values() for entry in own]
    ranges = []
    for entries in (published(paths[:start]), published(paths[start:first]), affected):
        if any(entry["times"] is None for entry in entries):
            return False
        if times := [time for entry in entries for time in entry["times"] or []]:
            ranges.append((min(times), max(times)))
    return all(earlier[1] < later[0] for earlier, later in pairwise(ranges))


def _try_out(session: Session, dataset: Dataset, program: Program) -> tuple[Found, bool]:
    """What the series fills in these files now, and whether some gap found no earlier value."""
    last = max(step.number for step, method in program.steps if method.is_series)
    layout = dataset.layout
    program = replace(program, model=replace(program.model, steps=program.model.steps[: last + 1]))

    def digests(task: Sequence[Split]) -> list[tuple[str, SeriesEntry | None, bool]]:
        results = []
        for split in task:
            digest = SeriesDigest(program)
            for batch in layout.batches([split]):
                digest.add(batch, Sheet(batch, program))
            results.append((split.file.path, digest.entry, digest.lacks_past))
        return results

    done = [
        r for task in session.engine.map(digests, dataset.tasks, "Following series") for r in task
    ]
    found: Found = {}
    for path, entry, _ in done:
        found.setdefault(path, []).extend([entry] if entry else [])
    return found, any(lacks_past for _, _, lacks_past in done)
