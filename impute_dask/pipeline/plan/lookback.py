"""Follows a series into an existing output: the old files that new ones need, or change.

With one series step a night reads a window of the last few files, so its cost does not grow with
the history. The window holds the old files whose gaps were waiting for the new rows, and widens
while a gap in it lacks earlier values. Any other night follows the series through all files.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from impute_dask.incremental.plan import RunPlan
from impute_dask.io.dataset import Dataset
from impute_dask.io.listing import natural
from impute_dask.io.manifest import SeriesEntry
from impute_dask.io.splits import Split
from impute_dask.methods.protocol.series import Series
from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.fill.observers import SeriesDigest, series_name
from impute_dask.pipeline.model import BoundModel
from impute_dask.pipeline.session import Session

_FIRST_LOOK_BACK = 3
_WIDENING = 8

Found = dict[str, list[SeriesEntry]]


def first_window(session: Session, plan: RunPlan) -> list[str]:
    history = _History(session, plan)
    return history.paths[max(history.first_waiting(set()) - _FIRST_LOOK_BACK, 0) :]


def follow(
    session: Session,
    plan: RunPlan,
    dataset: Dataset,
    bound_model: BoundModel,
    bind: Callable[[Iterable[str]], tuple[Dataset, BoundModel]],
) -> tuple[list[str], Dataset, BoundModel]:
    """The unchanged files that would now be filled otherwise, and the window that fills them."""
    history = _History(session, plan)
    paths, new, first = history.paths, history.first_new, history.first_waiting(set())
    # Naming the new rows' series takes a pass, which few nights need.
    if any(entry.get("waiting") for entry in history.published(0, first)):
        first = history.first_waiting(_series_in(session, dataset.only(paths[new:]), bound_model))
    while start := len(paths) - len(dataset.files):
        if start < first:
            found, lacks_past = _try_out(session, dataset.only(paths[first:]), bound_model)
            if not lacks_past and history.is_in_order(found, (start, first, new)):
                break
        look_back = max(_WIDENING * (first - start), _FIRST_LOOK_BACK)
        dataset, bound_model = bind(paths[max(first - look_back, 0) :])
    else:
        found, _ = _try_out(session, dataset.only(plan.keep.keys() - plan.write), bound_model)
    unchanged = sorted(found.keys() - plan.write)
    changed = [path for path in unchanged if found[path] != plan.keep[path].get("series", [])]
    return changed, dataset, bound_model


class _History:
    """The table's files in order, with what the manifest says of their series."""

    def __init__(self, session: Session, plan: RunPlan) -> None:
        self.paths = list(plan.sources)
        self._steps = [step for step in session.settings.recipe.steps if step.is_series]
        self._entries = [
            list(plan.keep[p].get("series", [])) if p in plan.keep else [] for p in self.paths
        ]
        changed = [i for i, path in enumerate(self.paths) if path in plan.write]
        # A file that is removed counts as an earlier version of the one that follows it.
        for path in plan.remove:
            changed.append(
                min(bisect_left(self.paths, natural(path), key=natural), len(self.paths) - 1)
            )
            self._entries[changed[-1]] += session.entries[path].get("series", [])
        step, *others = self._steps
        new = min(changed)
        # Gaps that have their later values are safe from files that follow all, and from no others.
        is_appended = not plan.remove and plan.keep.keys().isdisjoint(self.paths[new:])
        has_window = (
            not others and isinstance(step, Series) and (is_appended or not step.full_reach().after)
        )
        self.first_new = new if has_window else 0
        """The position of the first file that is new or changed, or 0 if no window will do."""

    def published(self, start: int, end: int) -> list[SeriesEntry]:
        return [entry for own in self._entries[start:end] for entry in own]

    def first_waiting(self, arrived: set[str]) -> int:
        """The position of the first file with a gap that may be waiting for one of these series."""
        for i, own in enumerate(self._entries[: self.first_new]):
            for entry in own:
                if (waiting := entry.get("waiting")) is None or arrived.intersection(waiting):
                    return i
        return self.first_new

    def is_in_order(self, found: Found, cuts: tuple[int, int, int]) -> bool:
        """Whether `order_by` agrees with the order of the files outside the window, those that
        lend values, those that wait, and the new ones as they are now and as they were."""
        if not any(step.references().get("order_by") for step in self._steps):
            return True
        ranges = []
        for start, end in pairwise((0, *cuts, len(self.paths))):
            entries = self.published(start, end)
            entries += [entry for path in self.paths[start:end] for entry in found.get(path, [])]
            if any(entry["times"] is None for entry in entries):
                return False
            if times := [time for entry in entries for time in entry["times"] or []]:
                ranges.append((min(times), max(times)))
        return all(earlier[1] < later[0] for earlier, later in pairwise(ranges))


def _up_to(bound_model: BoundModel, steps: int) -> BoundModel:
    return replace(
        bound_model, model=replace(bound_model.model, steps=bound_model.model.steps[:steps])
    )


def _series_in(session: Session, dataset: Dataset, bound_model: BoundModel) -> set[str]:
    """The series of these files' rows, as the one series step sees them."""
    ((step, method),) = (pair for pair in bound_model.steps if pair[1].is_series)
    layout, earlier, by = (
        dataset.layout,
        _up_to(bound_model, step.number),
        method.references()["by"],
    )

    def series(task: Sequence[Split]) -> list[np.ndarray]:
        return [
            np.unique(BatchImputer(raw, earlier).batch().groups(by)) for raw in layout.batches(task)
        ]

    found = session.engine.map(series, dataset.tasks, "Following series")
    return {series_name(group) for task in found for own in task for group in own.tolist()}


def _try_out(session: Session, dataset: Dataset, bound_model: BoundModel) -> tuple[Found, bool]:
    """What the series fills in these files now, and whether some gap lacked earlier values."""
    last = max(step.number for step, method in bound_model.steps if method.is_series)
    layout, bound_model = dataset.layout, _up_to(bound_model, last + 1)

    def digests(task: Sequence[Split]) -> list[tuple[str, SeriesEntry | None, bool]]:
        results = []
        for split in task:
            digest = SeriesDigest(bound_model)
            for batch in layout.batches([split]):
                digest.add(batch, BatchImputer(batch, bound_model))
            results.append((split.file.path, digest.entry, digest.lacks_past))
        return results

    done = [
        r for task in session.engine.map(digests, dataset.tasks, "Following series") for r in task
    ]
    found: Found = {}
    for path, entry, _ in done:
        found.setdefault(path, []).extend([entry] if entry else [])
    return found, any(lacks_past for _, _, lacks_past in done)
