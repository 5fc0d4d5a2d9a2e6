"""Follows a series into an existing output: the old files that new ones need, or change.

With one series step a night reads a window of the last few files, so its cost does not grow with
the history. The window holds the old files whose gaps were waiting for the new rows, and widens
while a gap in it lacks earlier values. Any other night follows the series through all files.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from impute_dask.methods.protocol.series import Series
from impute_dask.pipeline.editing.sheet import Sheet
from impute_dask.pipeline.filling.series_digest import SeriesDigest, series_name
from impute_dask.pipeline.fitted.program import Program
from impute_dask.pipeline.scoping.scope import Scope
from impute_dask.pipeline.session import Session
from impute_dask.storage.location import Location
from impute_dask.storage.output.manifest import SeriesEntry, decode_schema
from impute_dask.storage.reading.dataset import Dataset
from impute_dask.storage.reading.layout import Split

_FIRST_LOOK_BACK = 3
_WIDENING = 8

Found = dict[str, list[SeriesEntry]]


def first_window(session: Session, scope: Scope) -> list[str]:
    first = _first_waiting(scope, _first_new(session, scope), set())
    return scope.neighbours[max(first - _FIRST_LOOK_BACK, 0) :]


def follow(
    session: Session, scope: Scope, dataset: Dataset, program: Program, staging: Location
) -> tuple[Dataset, Program]:
    """Adds to `scope.todo` the unchanged files that would now be filled otherwise."""
    if not scope.neighbours or not session.job.incremental:
        return dataset, program
    first = new = _first_new(session, scope)
    if new:
        # Naming the new rows' series takes a pass, which few nights need.
        first = _first_waiting(scope, new, set())
        if any(entry.get("waiting") for entry in _published(scope, scope.neighbours[:first])):
            arrived = _series_in(session, dataset.only(scope.neighbours[new:]), program)
            first = _first_waiting(scope, new, arrived)
    while start := len(scope.neighbours) - len(dataset.files):
        if start < first:
            found, lacks_past = _try_out(session, dataset.only(scope.neighbours[first:]), program)
            if not lacks_past and _is_in_order(session, scope, found, (start, first, new)):
                break
        look_back = max(_WIDENING * (first - start), _FIRST_LOOK_BACK)
        wider = scope.neighbours[max(first - look_back, 0) :]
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


def _first_new(session: Session, scope: Scope) -> int:
    """The position of the first file that is new or changed, or 0 if no window will do."""
    step, *others = (step for step in session.recipe.steps if step.is_series)
    previous, usable = session.output.previous, set(scope.neighbours)
    # A file that has left, or is held back in a new version, may have been anyone's donor.
    has_lost = len(scope.kept.keys() - usable) != previous["counts"]["files_gone"]
    # So may one that a first night held back, since that night fits and fills all files as one.
    has_lost |= any(hold["run"] == previous["run"] for hold in previous["held"].values())
    if has_lost or not session.job.incremental or others or not isinstance(step, Series):
        return 0
    due = set(scope.todo)
    new = next((i for i, path in enumerate(scope.neighbours) if path in due), len(usable))
    # Gaps that have their later values are safe from files that follow all, and from no others.
    is_appended = not scope.kept.keys() & set(scope.neighbours[new:])
    return new if is_appended or not step.full_reach().after else 0


def _first_waiting(scope: Scope, new: int, arrived: set[str]) -> int:
    """The position of the first file with a gap that may be waiting for one of these series."""
    for i, path in enumerate(scope.neighbours[:new]):
        for entry in _published(scope, [path]):
            if (waiting := entry.get("waiting")) is None or arrived.intersection(waiting):
                return i
    return new


def _published(scope: Scope, paths: Sequence[str]) -> list[SeriesEntry]:
    return [e for path in paths if path in scope.kept for e in scope.kept[path].get("series", [])]


def _is_in_order(session: Session, scope: Scope, found: Found, cuts: tuple[int, int, int]) -> bool:
    """Whether `order_by` agrees with the order of the files outside the window, those that lend
    values, those that wait, and the new ones as they are now and as they were."""
    if not any(
        step.references().get("order_by") for step in session.recipe.steps if step.is_series
    ):
        return True
    paths, ranges = scope.neighbours, []
    for start, end in pairwise((0, *cuts, len(paths))):
        entries = _published(scope, paths[start:end])
        entries += [entry for path in paths[start:end] for entry in found.get(path, [])]
        if any(entry["times"] is None for entry in entries):
            return False
        if times := [time for entry in entries for time in entry["times"] or []]:
            ranges.append((min(times), max(times)))
    return all(earlier[1] < later[0] for earlier, later in pairwise(ranges))


def _up_to(program: Program, steps: int) -> Program:
    return replace(program, model=replace(program.model, steps=program.model.steps[:steps]))


def _series_in(session: Session, dataset: Dataset, program: Program) -> set[str]:
    """The series of these files' rows, as the one series step sees them."""
    ((step, method),) = (pair for pair in program.steps if pair[1].is_series)
    layout, earlier, by = dataset.layout, _up_to(program, step.number), method.references()["by"]

    def series(task: Sequence[Split]) -> list[np.ndarray]:
        return [np.unique(Sheet(raw, earlier).batch().groups(by)) for raw in layout.batches(task)]

    found = session.engine.map(series, dataset.tasks, "Following series")
    return {series_name(group) for task in found for own in task for group in own.tolist()}


def _try_out(session: Session, dataset: Dataset, program: Program) -> tuple[Found, bool]:
    """What the series fills in these files now, and whether some gap lacked earlier values."""
    last = max(step.number for step, method in program.steps if method.is_series)
    layout, program = dataset.layout, _up_to(program, last + 1)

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
