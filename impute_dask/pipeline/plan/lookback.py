"""Finds the old files that new ones need for their series or their context, and those they change.

With one series step an incremental run reads a window of the last few files, so its cost does not
grow with the history. The window has the old files with gaps pending on the new rows, and widens
while a gap in it lacks earlier values. In any other case the run reads all files.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from impute_dask.incremental.plan import RunPlan
from impute_dask.io.dataset import Dataset
from impute_dask.io.manifest import SeriesEntry
from impute_dask.io.splits import Split
from impute_dask.methods.protocol.series import Series
from impute_dask.pipeline.batch import BatchImputer
from impute_dask.pipeline.fill.observers import SeriesDigest, series_name
from impute_dask.pipeline.model import BoundModel
from impute_dask.pipeline.session import Session
from impute_dask.table.paths import sorted_paths

_FIRST_LOOK_BACK = 3
_WIDENING = 8
_CONTEXT_TIMES = 16
"""Two weeks and more, for nightly partitions of one size."""
_CONTEXT_BYTES = 4 * 2**20
"""Of so little data, files count and not their bytes."""

SeriesByFile = dict[str, list[SeriesEntry]]


def first_window(session: Session, plan: RunPlan) -> list[str]:
    history = _SeriesHistory(session, plan)
    return history.paths[max(history.first_waiting(set()) - _FIRST_LOOK_BACK, 0) :]


def context_files(plan: RunPlan) -> set[str]:
    """The files that give context to those that are written: the nearest in the order of paths,
    up to a multiple of their size. They are only read, so their published fills stay."""
    paths = list(plan.sources)
    written = np.flatnonzero([path in plan.write for path in paths])
    if not len(written):
        return set()
    positions, sizes = (
        np.arange(len(paths)),
        np.array([s.stamp.size for s in plan.sources.values()]),
    )
    after = np.searchsorted(written, positions)
    ahead = np.append(written, 2 * len(paths))[after] - positions
    behind = positions - np.append(written, -2 * len(paths))[after - 1]
    order = np.argsort(np.minimum(ahead, behind + 0.5), kind="stable")
    before = np.cumsum(sizes[order]) - sizes[order]
    is_near = before <= _CONTEXT_TIMES * sizes[written].sum()
    is_near |= (before <= _CONTEXT_BYTES) & (positions <= _CONTEXT_TIMES * len(written))
    return {paths[i] for i in order[is_near]}


def follow(
    session: Session,
    plan: RunPlan,
    dataset: Dataset,
    bound_model: BoundModel,
    bind: Callable[[Iterable[str]], tuple[Dataset, BoundModel]],
) -> tuple[list[str], Dataset, BoundModel]:
    """The unchanged files whose fills would now differ, and the window that fills them."""
    history = _SeriesHistory(session, plan)
    paths, new, first = history.paths, history.first_new, history.first_waiting(set())
    # Finding the new rows' series takes a pass, which few runs need.
    if any(entry.get("waiting") for entry in history.published(0, first)):
        first = history.first_waiting(_series_in(session, dataset.only(paths[new:]), bound_model))
    while start := len(paths) - len(dataset.files):
        if start < first:
            digests, lacks_past = _digest_series(session, dataset.only(paths[first:]), bound_model)
            if not lacks_past and history.is_in_order(digests, (start, first, new)):
                break
        look_back = max(_WIDENING * (first - start), _FIRST_LOOK_BACK)
        dataset, bound_model = bind(paths[max(first - look_back, 0) :])
    else:
        kept = dataset.only(plan.keep.keys() - plan.write)
        digests, _ = _digest_series(session, kept, bound_model)
    unchanged = sorted(digests.keys() - plan.write)
    changed = [path for path in unchanged if digests[path] != plan.keep[path].get("series", [])]
    return changed, dataset, bound_model


class _SeriesHistory:
    """The table's files in order, with what the manifest says of their series."""

    def __init__(self, session: Session, plan: RunPlan) -> None:
        self.paths = list(plan.sources)
        self._steps = list(session.recipe.series_steps().values())
        self._entries = [
            list(plan.keep[p].get("series", [])) if p in plan.keep else [] for p in self.paths
        ]
        changed = [i for i, path in enumerate(self.paths) if path in plan.write]
        # A file that is removed counts as an earlier version of the one that follows it.
        merged = sorted_paths({*self.paths, *plan.remove}) if plan.remove else []
        before = accumulate((path in plan.sources for path in merged), initial=0)
        positions = dict(zip(merged, before, strict=False))
        for path in plan.remove:
            position = positions[path]
            changed.append(min(position, len(self.paths) - 1))
            self._entries[changed[-1]] += session.entries[path].get("series", [])
        step, *others = self._steps
        new = min(changed)
        # Gaps that already have their later values are safe only from files appended after all.
        is_appended = not plan.remove and plan.keep.keys().isdisjoint(self.paths[new:])
        has_window = (
            not others and isinstance(step, Series) and (is_appended or not step.full_reach().after)
        )
        self.first_new = new if has_window else 0
        """The position of the first file that is new or changed, or 0 if no window will do."""

    def published(self, start: int, end: int) -> list[SeriesEntry]:
        return [entry for entries in self._entries[start:end] for entry in entries]

    def first_waiting(self, arrived: set[str]) -> int:
        """The position of the first file with a gap that may be waiting for one of these series."""
        for i, entries in enumerate(self._entries[: self.first_new]):
            for entry in entries:
                if (waiting := entry.get("waiting")) is None or arrived.intersection(waiting):
                    return i
        return self.first_new

    def is_in_order(self, digests: SeriesByFile, cuts: tuple[int, int, int]) -> bool:
        """Whether `order_by` agrees with the order of four groups: the files outside the window,
        the donor files, those with pending gaps, and the new ones in both their versions."""
        if not any(step.references().get("order_by") for step in self._steps):
            return True
        ranges = []
        for start, end in pairwise((0, *cuts, len(self.paths))):
            entries = self.published(start, end)
            entries += [entry for path in self.paths[start:end] for entry in digests.get(path, [])]
            if any(entry["times"] is None for entry in entries):
                return False
            if times := [time for entry in entries for time in entry["times"] or []]:
                ranges.append((min(times), max(times)))
        return all(earlier[1] < later[0] for earlier, later in pairwise(ranges))


def _series_in(session: Session, dataset: Dataset, bound_model: BoundModel) -> set[str]:
    """The series of these files' rows, as the one series step sees them."""
    ((step, method),) = bound_model.series_steps
    layout, by = dataset.layout, method.references()["by"]
    earlier = bound_model.up_to(step.number)

    def series(task: Sequence[Split]) -> list[np.ndarray]:
        batches = (BatchImputer(raw, earlier).batch() for raw in layout.batches(task))
        return [np.unique(batch.groups(by)) for batch in batches]

    results = session.engine.map(series, dataset.tasks, "Following series")
    return {series_name(group) for task in results for groups in task for group in groups.tolist()}


def _digest_series(
    session: Session, dataset: Dataset, bound_model: BoundModel
) -> tuple[SeriesByFile, bool]:
    """What the series fills in these files now, and whether some gap lacked earlier values."""
    last = bound_model.series_steps[-1][0].number
    layout, bound_model = dataset.layout, bound_model.up_to(last + 1)

    def digests(task: Sequence[Split]) -> list[tuple[str, SeriesEntry | None, bool]]:
        results = []
        for split in task:
            digest = SeriesDigest(bound_model)
            for batch in layout.batches([split]):
                digest.add(batch, BatchImputer(batch, bound_model))
            results.append((split.file.path, digest.entry, digest.lacks_past))
        return results

    done = list(chain(*session.engine.map(digests, dataset.tasks, "Following series")))
    digests_by_file: SeriesByFile = {}
    for path, entry, _ in done:
        digests_by_file.setdefault(path, []).extend([entry] if entry else [])
    return digests_by_file, any(lacks_past for _, _, lacks_past in done)
