"""The checks of filled files: the recipe's limits, drift from the training data, and volume.

The thresholds are rules of thumb, except where a source is named.
"""

import json
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from impute_dask.drawing.text import counted
from impute_dask.errors import quoted_list
from impute_dask.incremental.plan import RunPlan
from impute_dask.incremental.request import Fault, folder_of, partition_of
from impute_dask.io.manifest import CheckResult, FileEntry
from impute_dask.pipeline import drift
from impute_dask.pipeline.cells import LEFT_ALONE
from impute_dask.pipeline.drift import BinCounts, BinCountsJson
from impute_dask.pipeline.fill import summary as fill_summary
from impute_dask.pipeline.model import Model
from impute_dask.recipe import Recipe
from impute_dask.recipe.schema import Checks
from impute_dask.stats import sentinels
from impute_dask.table import numbers
from impute_dask.table.edits import Action

OUTAGE_SHARE = 0.9
"""The missing share that counts as an outage. A feed that is down often still trickles."""
_MOSTLY_PRESENT = 0.5
_OUTAGE_P_VALUE = 1e-4
_RATE_SHIFT = 0.1
_MAX_STABILITY_INDEX = 0.25
"""The conventional threshold of the population stability index for a major shift."""
_MIN_CELLS, _MIN_SHARE = 5, 0.01
"""With fewer cells a value is no sentinel, and the disappearance of fewer gaps means nothing."""

_RECENT, _MIN_RECENT = 30, 3
_SHARE_OF_MEDIAN, _SHARE_OF_DECILE = 0.2, 0.5
"""A partition is small below this share of the median, and of the lowest tenth, so that neither
quiet weekends nor partitions that differ widely are taken for faults."""
_MIN_USUAL_ROWS = 100


@dataclass(frozen=True)
class MissingnessBaseline:
    """The missing shares at fit, which new rows are compared with."""

    model: Model
    outages: Mapping[str, int]
    """For each column, the gaps of accepted outages among the rows that were fitted."""

    def missing_share(self, name: str) -> float | None:
        """None for a column that is not checked."""
        summary, out = self.model.summaries.get(name), self.outages.get(name, 0)
        if summary is None or summary.rows <= out or name == self.model.recipe.target:
            return None
        return max(summary.missing - out, 0) / (summary.rows - out)


def check_limits(
    recipe: Recipe, entries: Sequence[FileEntry], is_incremental: bool
) -> Iterator[Fault]:
    for partition, files in _groups(entries, is_incremental).items():
        rows = _FileGroup(partition, files)
        yield from rows.over_limits(recipe)
        if partition is None or is_incremental:
            yield from rows.all_dropped()


def check_drift(
    checks: Checks,
    baseline: MissingnessBaseline,
    entries: Sequence[FileEntry],
    counts: Mapping[str, Sequence[BinCountsJson]],
    is_incremental: bool,
) -> Iterator[Fault]:
    """Reports on each partition, or on the whole table if it has none."""
    groups = _groups(entries, is_incremental)
    for partition, files in groups.items():
        if partition is not None or len(groups) == 1:
            splits = (packed for file in files for packed in counts[file["path"]])
            levels = checks.drift, _outage_level(checks, is_incremental)
            yield from _DriftCheck(baseline, _FileGroup(partition, files), splits).faults(*levels)


def check_compacted(
    checks: Checks,
    baseline: MissingnessBaseline,
    new: Iterable[FileEntry],
    replaced: Iterable[FileEntry],
) -> Iterator[Fault]:
    """Finds gaps in new rows that were compacted with older ones before any run saw them, from how
    many more gaps and rows the files have than those that they replace."""
    folders: dict[str, tuple[list[FileEntry], ...]] = {}
    for side, entries in enumerate((new, replaced)):
        for entry in entries:
            folders.setdefault(folder_of(entry["path"]), ([], []))[side].append(entry)
    for files, old in folders.values():
        now, before = _FileGroup(None, files), _FileGroup(None, old)
        if not before.rows or (added := now.rows - before.rows) <= 0:
            continue
        partitions = list(dict.fromkeys(partition_of(file["path"]) for file in files))
        for name, missing in (now.gaps - before.gaps).items():
            base, share = baseline.missing_share(name), missing / added
            if (
                base is None
                or name in baseline.model.structural_by_column
                or share * OUTAGE_SHARE > 1
            ):
                continue
            if missing - base * added <= 5 * (2 * before.gaps[name] + base * added + 1) ** 0.5:
                continue  # within five standard deviations: updated rows can explain it
            message = f"{name!r} is {min(share, 1):.0%} missing in its {added:,} new rows."
            check, level = "outage", _outage_level(checks, True)
            if not _is_outage(base, share, added):
                check = "missing_rate"
                level = checks.drift if share - base > _RATE_SHIFT else "ignore"
            for partition in partitions if level != "ignore" else ():
                yield Fault.of(check, level, partition, name, message)


def format_finding(finding: CheckResult) -> str:
    partition, message = finding["partition"], finding["message"]
    return f"{partition}: {message}" if partition else message


def check_volume(
    level: str, plan: RunPlan, before: Mapping[str, FileEntry], new: Mapping[str, FileEntry]
) -> Iterator[Fault]:
    if level == "ignore":
        return
    # A table without folders is one whole where files replace others.
    unit = folder_of if "" in map(folder_of, plan.remove) else partition_of
    had, has = Counter[str](), Counter[str]()
    for counts, entries in ((had, before), (has, plan.keep | dict(new))):
        for path, entry in entries.items():
            counts[unit(path)] += entry["source"]["rows"]
    recent = list(had.values())[-_RECENT:]
    median = least = 0.0
    if len(recent) >= _MIN_RECENT:
        median = float(np.median(recent))
        least = min(_SHARE_OF_MEDIAN * median, _SHARE_OF_DECILE * float(np.quantile(recent, 0.1)))
    for partition, name in {partition_of(path): unit(path) for path in new}.items():
        if had[name] >= _MIN_USUAL_ROWS and has[name] < _SHARE_OF_MEDIAN * had[name]:
            message = f"It has {has[name]:,} rows, and had {had[name]:,}."
        elif name not in had and median >= _MIN_USUAL_ROWS and has[name] < least:
            message = f"It has {has[name]:,} rows, against a usual {median:,.0f}."
        else:
            continue
        yield Fault.of("volume", level, partition, None, f"{message} Is it incomplete?")


def _groups(
    entries: Sequence[FileEntry], is_incremental: bool
) -> dict[str | None, list[FileEntry]]:
    """The files by partition. Unless each may be held by itself, all are one group too."""
    groups: dict[str | None, list[FileEntry]] = {} if is_incremental else {None: list(entries)}
    for entry in entries:
        if is_incremental or "/" in entry["path"]:
            groups.setdefault(partition_of(entry["path"]), []).append(entry)
    return groups


def _outage_level(checks: Checks, is_incremental: bool) -> str:
    return checks.outage or ("fail" if is_incremental else "warn")


def _is_outage(base: float, now: float, rows: int) -> bool:
    """Whether the missing share `now` is an outage, given the share `base` at fit."""
    if now < OUTAGE_SHARE or base >= _MOSTLY_PRESENT:
        return False
    # The Chernoff bound on the binomial tail, for a missing share of at least 5%.
    p, q = max(base, 0.05), min(now, 1 - 1e-12)
    divergence = q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p))
    return bool(-rows * divergence < np.log(_OUTAGE_P_VALUE))


class _FileGroup:
    """The files of one partition, or all."""

    def __init__(self, partition: str | None, files: Sequence[FileEntry]) -> None:
        self.partition, self._files = partition, files
        self.rows = sum(file["source"]["rows"] for file in files)

    @cached_property
    def gaps(self) -> Counter[str]:
        return self._cells(None)

    def _cells(self, outcomes: Container[str] | None) -> Counter[str]:
        """Each column's gaps that had one of the outcomes, or any."""
        gaps = Counter[str]()
        for (column, outcome, _, _), cells in fill_summary.total(self._files).items():
            if column is not None and (outcomes is None or outcome in outcomes):
                gaps[column] += cells
        return gaps

    def over_limits(self, recipe: Recipe) -> Iterator[Fault]:
        checks = recipe.checks
        for check, limits, outcomes, verb in (
            ("max_filled", checks.max_filled, [Action.FILLED], "filled"),
            ("max_unfilled", checks.max_unfilled, [Action.UNFILLED, LEFT_ALONE], "left missing"),
        ):
            if limits is None:
                continue
            for name, count in self._cells(outcomes).items():
                if isinstance(limits, dict):
                    limit = limits.get(name)
                else:
                    is_exempt = name == recipe.target or recipe.rule(name).fill is False
                    limit = None if is_exempt else limits
                if limit is not None and count / self.rows > limit:
                    message = f"{count / self.rows:.1%} of {name!r} ({count:,} cells) was {verb}"
                    yield self.fault(check, "fail", name, f"{message}; `{check}` is {limit:g}.")

    def all_dropped(self) -> Iterator[Fault]:
        if self.rows and not any(file["rows"] for file in self._files):
            most = quoted_list(name for name, _ in self.gaps.most_common(3))
            message = (
                f"Every row was dropped. Most gaps are in {most}: name other `columns` in the "
                "step, or put `drop_columns` before it."
            )
            yield self.fault("emptied", "warn", None, message)

    def fault(self, check: str, level: str, column: str | None, message: str) -> Fault:
        return Fault.of(check, level, self.partition, column, message)


class _DriftCheck:
    """Compares a group of new files with the rows that a model was fitted on."""

    def __init__(
        self, baseline: MissingnessBaseline, rows: _FileGroup, splits: Iterable[BinCountsJson]
    ) -> None:
        self._baseline, self._model, self._rows = baseline, baseline.model, rows
        self._counts: dict[str, BinCounts] = {}
        for packed in splits:
            drift.merge(self._counts, json.loads(packed))

    def faults(self, level: str, outage: str) -> Iterator[Fault]:
        model, rows = self._model, self._rows
        for name in dict.fromkeys([*rows.gaps, *self._counts]) if rows.rows else ():
            if (base := self._baseline.missing_share(name)) is None:
                continue
            counts = self._counts.get(name, drift.empty_counts())
            now = max(rows.gaps[name] - counts["expected"], 0) / rows.rows
            shares = f"{name!r} is {now:.0%} missing, against {base:.0%} when the model was fitted."
            if _is_outage(base, now, rows.rows):
                if outage != "ignore":
                    yield rows.fault("outage", outage, name, f"{shares} Is its source down?")
            elif outage != "ignore" and (spike := self._sentinel(name, counts, base, now)):
                message = (
                    f"{spike[1]:.0%} of {name!r} is {spike[0]!r}, which looks like a code for a "
                    f"gap. {shares} If it is one, list it under `missing_values` and refit."
                )
                yield replace(rows.fault("sentinel", outage, name, message), sentinels=spike[:1])
            elif level != "ignore":
                variance = max(base * (1 - base), 0.05)
                noise = 5 * (variance * (1 / rows.rows + 1 / model.summaries[name].rows)) ** 0.5
                if now - base > max(_RATE_SHIFT, noise):
                    yield rows.fault("missing_rate", level, name, shares)
                yield from self._shifts(name, counts, level) if counts["bins"] else ()

    def _shifts(self, name: str, counts: BinCounts, level: str) -> Iterator[Fault]:
        if counts["new"]:
            # A rare value may identify a person, and the message is stored and sent to Prefect.
            common = [text for text, cells in counts["codes"].items() if cells >= _MIN_CELLS]
            examples = f": {quoted_list(common)}" if common else ", all rare"
            message = f"In {counted(counts['new'], 'cell')}, {name!r} has new categories{examples}."
            yield self._rows.fault("new_categories", level, name, message)
        if (index := self._model.references[name].instability(counts)) > _MAX_STABILITY_INDEX:
            message = (
                f"{name!r} is distributed otherwise than at fit (stability index {index:.2f})."
            )
            yield self._rows.fault("distribution", level, name, message)

    def _sentinel(
        self, name: str, counts: BinCounts, base: float, now: float
    ) -> tuple[str, float] | None:
        """A value that was rare at fit and is common now, with its share. It stands for gaps if
        it is far from all others or a usual word for one, or if the gaps have gone as it came."""
        present, rows = sum(counts["bins"]) + counts["new"], self._rows.rows
        have_gone = base * rows >= 2 * _MIN_CELLS and base >= _MIN_SHARE and now < base / 4
        if counts["new"]:
            spikes = [(t, n, sentinels.is_missing_token(t)) for t, n in counts["codes"].items()]
            have_gone &= len(spikes) == 1
        else:
            spikes = list(self._spikes(name, counts, base))
        for text, cells, is_evident in spikes:
            share = cells / present * (1 - now)
            is_common = cells >= _MIN_CELLS and share >= _MIN_SHARE
            if is_common and (is_evident or (have_gone and base / 2 <= share)):
                return text, share
        return None

    def _spikes(self, name: str, counts: BinCounts, base: float) -> Iterator[tuple[str, int, bool]]:
        """The suspect numbers that are commoner than at fit, and whether each is clearly a
        sentinel."""
        for text, cells in counts["codes"].items():
            reference, value = self._model.references[name], float(text)
            extremes = self._model.summaries[name].extremes(self._model.columns[name].type)
            low, high = numbers.floats(extremes)
            assert reference.edges is not None
            at, present = np.searchsorted(reference.edges, value), sum(counts["bins"])
            expected = present * reference.counts[at] / reference.counts.sum()
            enough = min(cells / 2, max(base * present / 2, 4 * expected**0.5))
            is_far = max(low - value, value - high) > (high - low) / 2 or value < 0 <= low
            if not low <= value <= high or counts["bins"][at] - expected >= enough:
                yield text, cells, bool(is_far and (value < 0 or value >= 999))
