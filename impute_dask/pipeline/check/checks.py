"""The checks of filled files: the recipe's limits, and drift from the data that was fitted.

Finds partitions that have far fewer rows than is usual, or than they had.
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
from impute_dask.incremental.request import Fault, finding, folder_of, partition_of
from impute_dask.io.manifest import FileEntry, Finding
from impute_dask.pipeline import drift
from impute_dask.pipeline.batch import LEFT_ALONE
from impute_dask.pipeline.drift import BinCounts, BinCountsJson
from impute_dask.pipeline.fill import summary as accounts
from impute_dask.pipeline.model import Model
from impute_dask.recipe import Recipe
from impute_dask.recipe.schema import Checks
from impute_dask.stats import sentinels
from impute_dask.table import numbers
from impute_dask.table.edits import Action

BLANK = 0.9
"""The missing share from which a column is out. A feed that is down often still trickles."""
_MOSTLY_PRESENT = 0.5
_BY_CHANCE = 1e-4
_RATE_SHIFT = 0.1
_INSTABILITY = 0.25
_MIN_CELLS, _MIN_SHARE = 5, 0.01
"""Fewer cells of one value make no sentinel, and fewer gaps are not missed."""


@dataclass(frozen=True)
class ExpectedGaps:
    """What new rows are compared with."""

    model: Model
    outages: Mapping[str, int]
    """For each column, the gaps of accepted outages among the rows that were fitted."""

    def missing_share(self, name: str) -> float | None:
        """None for a column that is not checked."""
        summary, out = self.model.summaries.get(name), self.outages.get(name, 0)
        if summary is None or summary.rows <= out or name == self.model.recipe.target:
            return None
        return max(summary.missing - out, 0) / (summary.rows - out)


def check_limits(recipe: Recipe, entries: Sequence[FileEntry], is_nightly: bool) -> Iterator[Fault]:
    for partition, files in _groups(entries, is_nightly).items():
        rows = _Rows(partition, files)
        yield from rows.over_limits(recipe)
        if partition is None or is_nightly:
            yield from rows.all_dropped()


def check_drift(
    checks: Checks,
    usual: ExpectedGaps,
    entries: Sequence[FileEntry],
    seen: Mapping[str, Sequence[BinCountsJson]],
    is_nightly: bool,
) -> Iterator[Fault]:
    """Told for each partition, and for the whole only if there are none."""
    groups = _groups(entries, is_nightly)
    for partition, files in groups.items():
        if partition is not None or len(groups) == 1:
            splits = (packed for file in files for packed in seen[file["path"]])
            levels = checks.drift, _outage_level(checks, is_nightly)
            yield from _Drift(usual, _Rows(partition, files), splits).faults(*levels)


def check_compacted(
    checks: Checks, usual: ExpectedGaps, new: Iterable[FileEntry], replaced: Iterable[FileEntry]
) -> Iterator[Fault]:
    """Finds gaps in new rows that were compacted with older ones before any run saw them, from how
    many more gaps and rows the files have than those that they replace."""
    folders: dict[str, tuple[list[FileEntry], ...]] = {}
    for side, entries in enumerate((new, replaced)):
        for entry in entries:
            folders.setdefault(folder_of(entry["path"]), ([], []))[side].append(entry)
    for files, old in folders.values():
        now, before = _Rows(None, files), _Rows(None, old)
        if not before.rows or (added := now.rows - before.rows) <= 0:
            continue
        partitions = list(dict.fromkeys(partition_of(file["path"]) for file in files))
        for name, missing in (now.gaps - before.gaps).items():
            then, share = usual.missing_share(name), missing / added
            if then is None or name in usual.model.structural_by_column or share * BLANK > 1:
                continue
            if missing - then * added <= 5 * (2 * before.gaps[name] + then * added + 1) ** 0.5:
                continue  # rows that were updated can explain it
            said = f"{name!r} is {min(share, 1):.0%} missing in its {added:,} new rows."
            check, level = "outage", _outage_level(checks, True)
            if not _is_out(then, share, added):
                check, level = (
                    "missing_rate",
                    checks.drift if share - then > _RATE_SHIFT else "ignore",
                )
            for partition in partitions if level != "ignore" else ():
                yield Fault(finding(check, level, partition, name, said))


def format_finding(found: Finding) -> str:
    return f"{found['partition']}: {found['message']}" if found["partition"] else found["message"]


def _groups(entries: Sequence[FileEntry], is_nightly: bool) -> dict[str | None, list[FileEntry]]:
    """The files by partition. Unless each may be held by itself, all are one group too."""
    groups: dict[str | None, list[FileEntry]] = {} if is_nightly else {None: list(entries)}
    for entry in entries:
        if is_nightly or "/" in entry["path"]:
            groups.setdefault(partition_of(entry["path"]), []).append(entry)
    return groups


def _outage_level(checks: Checks, is_nightly: bool) -> str:
    return checks.outage or ("fail" if is_nightly else "warn")


def _is_out(then: float, now: float, rows: int) -> bool:
    if now < BLANK or then >= _MOSTLY_PRESENT:
        return False
    # The Chernoff bound on so many gaps by chance, in a column with at least 5% of them.
    p, q = max(then, 0.05), min(now, 1 - 1e-12)
    divergence = q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p))
    return bool(-rows * divergence < np.log(_BY_CHANCE))


class _Rows:
    """The files of one partition, or all."""

    def __init__(self, partition: str | None, files: Sequence[FileEntry]) -> None:
        self.partition, self._files = partition, files
        self.rows = sum(file["source"]["rows"] for file in files)

    @cached_property
    def gaps(self) -> Counter[str]:
        return self._cells(None)

    def _cells(self, outcomes: Container[str] | None) -> Counter[str]:
        """Each column's gaps that had one of the outcomes, or any."""
        found = Counter[str]()
        for (column, outcome, _, _), cells in accounts.total(self._files).items():
            if column is not None and (outcomes is None or outcome in outcomes):
                found[column] += cells
        return found

    def over_limits(self, recipe: Recipe) -> Iterator[Fault]:
        checks = recipe.checks
        for check, limits, outcomes, verb in (
            ("max_filled", checks.max_filled, [Action.FILLED], "filled"),
            ("max_unfilled", checks.max_unfilled, [Action.UNFILLED, LEFT_ALONE], "left missing"),
        ):
            if limits is None:
                continue
            for name, count in self._cells(outcomes).items():
                is_meant = name == recipe.target or recipe.rule(name).fill is False
                limit = (
                    limits.get(name) if isinstance(limits, dict) else None if is_meant else limits
                )
                if limit is not None and count / self.rows > limit:
                    said = f"{count / self.rows:.1%} of {name!r} ({count:,} cells) was {verb}"
                    yield self.fault(check, "fail", name, f"{said}; `{check}` is {limit:g}.")

    def all_dropped(self) -> Iterator[Fault]:
        if self.rows and not any(file["rows"] for file in self._files):
            most = quoted_list(name for name, _ in self.gaps.most_common(3))
            said = (
                f"Every row was dropped. Most gaps are in {most}: name other `columns` in the "
                "step, or put `drop_columns` before it."
            )
            yield self.fault("emptied", "warn", None, said)

    def fault(self, check: str, level: str, column: str | None, message: str) -> Fault:
        return Fault(finding(check, level, self.partition, column, message))


class _Drift:
    """Some new rows against those that a model was fitted on."""

    def __init__(self, usual: ExpectedGaps, rows: _Rows, splits: Iterable[BinCountsJson]) -> None:
        self._usual, self._model, self._rows = usual, usual.model, rows
        self._seen: dict[str, BinCounts] = {}
        for packed in splits:
            drift.merge(self._seen, json.loads(packed))

    def faults(self, level: str, outage: str) -> Iterator[Fault]:
        model, rows = self._model, self._rows
        for name in dict.fromkeys([*rows.gaps, *self._seen]) if rows.rows else ():
            if (then := self._usual.missing_share(name)) is None:
                continue
            seen = self._seen.get(name, drift.empty_counts())
            now = max(rows.gaps[name] - seen["expected"], 0) / rows.rows
            said = f"{name!r} is {now:.0%} missing, against {then:.0%} when the model was fitted."
            if _is_out(then, now, rows.rows):
                if outage != "ignore":
                    yield rows.fault("outage", outage, name, f"{said} Is its source down?")
            elif outage != "ignore" and (found := self._sentinel(name, seen, then, now)):
                said = (
                    f"{found[1]:.0%} of {name!r} is {found[0]!r}, which looks like a code for a "
                    f"gap. {said} If it is one, list it under `missing_values` and refit."
                )
                yield replace(rows.fault("sentinel", outage, name, said), sentinels=found[:1])
            elif level != "ignore":
                variance = max(then * (1 - then), 0.05)
                noise = 5 * (variance * (1 / rows.rows + 1 / model.summaries[name].rows)) ** 0.5
                if now - then > max(_RATE_SHIFT, noise):
                    yield rows.fault("missing_rate", level, name, said)
                yield from self._shifts(name, seen, level) if seen["bins"] else ()

    def _shifts(self, name: str, seen: BinCounts, level: str) -> Iterator[Fault]:
        if seen["new"]:
            # A rare value may be somebody's own, and the message is stored and sent to Prefect.
            common = [text for text, cells in seen["codes"].items() if cells >= _MIN_CELLS]
            examples = f": {quoted_list(common)}" if common else ", all rare"
            said = f"In {counted(seen['new'], 'cell')}, {name!r} has new categories{examples}."
            yield self._rows.fault("new_categories", level, name, said)
        if (index := self._model.references[name].instability(seen)) > _INSTABILITY:
            said = f"{name!r} is distributed otherwise than at fit (stability index {index:.2f})."
            yield self._rows.fault("distribution", level, name, said)

    def _sentinel(
        self, name: str, seen: BinCounts, then: float, now: float
    ) -> tuple[str, float] | None:
        """A value that was rare at fit and is common now, with its share. It stands for gaps if
        it is far from all others or a usual word for one, or if the gaps have gone as it came."""
        present, rows = sum(seen["bins"]) + seen["new"], self._rows.rows
        have_gone = then * rows >= 2 * _MIN_CELLS and then >= _MIN_SHARE and now < then / 4
        if seen["new"]:
            spikes = [
                (text, n, sentinels.is_missing_token(text)) for text, n in seen["codes"].items()
            ]
            have_gone &= len(spikes) == 1
        else:
            spikes = list(self._spikes(name, seen, then))
        for text, cells, is_evident in spikes:
            share = cells / present * (1 - now)
            is_common = cells >= _MIN_CELLS and share >= _MIN_SHARE
            if is_common and (is_evident or (have_gone and then / 2 <= share)):
                return text, share
        return None

    def _spikes(self, name: str, seen: BinCounts, then: float) -> Iterator[tuple[str, int, bool]]:
        """The suspect numbers that are commoner than at fit, and whether each is evidently one."""
        for text, cells in seen["codes"].items():
            reference, value = self._model.references[name], float(text)
            extremes = self._model.summaries[name].extremes(self._model.columns[name].type)
            low, high = numbers.floats(extremes)
            assert reference.edges is not None
            at, present = np.searchsorted(reference.edges, value), sum(seen["bins"])
            expected = present * reference.counts[at] / reference.counts.sum()
            enough = min(cells / 2, max(then * present / 2, 4 * expected**0.5))
            is_far = max(low - value, value - high) > (high - low) / 2 or value < 0 <= low
            if not low <= value <= high or seen["bins"][at] - expected >= enough:
                yield text, cells, bool(is_far and (value < 0 or value >= 999))


_RECENT, _MIN_RECENT = 30, 3
_OF_MEDIAN, _OF_SMALL = 0.2, 0.5
"""A partition is small below this share of the median, and of the lowest tenth, so that neither
quiet weekends nor partitions that differ widely are taken for faults."""
_MIN_USUAL_ROWS = 100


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
    usual = least = 0.0
    if len(recent) >= _MIN_RECENT:
        usual = float(np.median(recent))
        least = min(_OF_MEDIAN * usual, _OF_SMALL * float(np.quantile(recent, 0.1)))
    for partition, name in {partition_of(path): unit(path) for path in new}.items():
        if had[name] >= _MIN_USUAL_ROWS and has[name] < _OF_MEDIAN * had[name]:
            said = f"It has {has[name]:,} rows, and had {had[name]:,}."
        elif name not in had and usual >= _MIN_USUAL_ROWS and has[name] < least:
            said = f"It has {has[name]:,} rows, against a usual {usual:,.0f}."
        else:
            continue
        yield Fault(finding("volume", level, partition, None, f"{said} Is it incomplete?"))
