"""The checks that stand between the staged files and the commit."""

import json
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from impute_dask.errors import listing
from impute_dask.pipeline.checking.doubts import doubts
from impute_dask.pipeline.editing.ledger import LEFT_ALONE, TallyKey
from impute_dask.pipeline.filling import accounts
from impute_dask.pipeline.fitted import drift
from impute_dask.pipeline.fitted.drift import Packed, Seen
from impute_dask.pipeline.fitted.model import Model
from impute_dask.recipe.schema import Checks
from impute_dask.storage.output.manifest import FileEntry, Finding
from impute_dask.table.changes import Action

_BLANK = 0.99
_MOSTLY_PRESENT = 0.5
_BY_CHANCE = 1e-4
_RATE_SHIFT = 0.1
_INSTABILITY = 0.25


def partition_of(path: str) -> str:
    """A file's folder; a file that has none is a partition by itself."""
    return path.rpartition("/")[0] or path


def check_files(
    checks: Checks,
    model: Model,
    entries: Sequence[FileEntry],
    seen: Mapping[str, Sequence[Packed]] | None,
    is_incremental: bool,
) -> list[Finding]:
    """`seen` holds each file's distributions, unless the model was fitted on these files."""
    groups: dict[str | None, list[FileEntry]] = {} if is_incremental else {None: list(entries)}
    for entry in entries:
        if is_incremental or "/" in entry["path"]:
            groups.setdefault(partition_of(entry["path"]), []).append(entry)
    findings: list[Finding] = []
    if seen is None and checks.doubts == "warn":
        findings += [finding("doubts", "warn", None, None, said) for said in doubts(model)]
    for partition, files in groups.items():
        rows = _Rows(model, partition, files)
        findings += rows.over_limits(checks)
        if partition is None or is_incremental:
            findings += rows.all_dropped()
        # Drift is told for each partition, and for the whole only if there are none.
        if seen is not None and (partition is not None or len(groups) == 1):
            outage = checks.outage or ("fail" if is_incremental else "warn")
            findings += rows.drifts(
                checks.drift, outage, (p for f in files for p in seen.get(f["path"], ()))
            )
    return findings


def finding(
    check: str, level: str, partition: str | None, column: str | None, message: str
) -> Finding:
    status = "failed" if level == "fail" else "warning"
    return {
        "check": check,
        "status": status,
        "partition": partition,
        "column": column,
        "message": message,
    }


def spell(found: Finding) -> str:
    return f"{found['partition']}: {found['message']}" if found["partition"] else found["message"]


class _Rows:
    """The files of one partition, or all."""

    def __init__(self, model: Model, partition: str | None, files: Sequence[FileEntry]) -> None:
        self._model, self._partition = model, partition
        self._rows = sum(file["source"]["rows"] for file in files)
        self._kept = sum(file["rows"] for file in files)
        self._files = files

    @cached_property
    def _tally(self) -> Counter[TallyKey]:
        return accounts.total(self._files)

    def _cells(self, outcomes: Container[str] | None, but: Container[str] = ()) -> Counter[str]:
        """Each column's gaps that had one of the outcomes, or any, but for some reasons."""
        found = Counter[str]()
        for (column, outcome, _, reason), cells in self._tally.items():
            if column is not None:
                counts = (outcomes is None or outcome in outcomes) and reason not in but
                found[column] += cells * counts
        return found

    def over_limits(self, checks: Checks) -> Iterator[Finding]:
        recipe = self._model.recipe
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
                if limit is not None and count / self._rows > limit:
                    said = f"{count / self._rows:.1%} of {name!r} ({count:,} cells) was {verb}"
                    yield self._finding(check, "fail", name, f"{said}; `{check}` is {limit:g}.")

    def all_dropped(self) -> Iterator[Finding]:
        if self._rows and not self._kept:
            most = listing(name for name, gaps in self._cells(None).most_common(3) if gaps)
            said = (
                f"Every row was dropped. Most gaps are in {most}: name other `columns` in the "
                "step, or put `drop_columns` before it."
            )
            yield finding("emptied", "warn", self._partition, None, said)

    def drifts(self, level: str, outage: str, splits: Iterable[Packed]) -> Iterator[Finding]:
        model, blanked = self._model, set()
        expected = {blank.reason for blank in model.blank_groups}
        for name, missing in self._cells(None, but=expected).items():
            summary = model.summaries.get(name)
            if not summary or not summary.rows or name == model.recipe.target:
                continue
            then, now = summary.missing / summary.rows, missing / self._rows
            said = f"{name!r} is {now:.0%} missing, against {then:.0%} when the model was fitted."
            noise = 5 * (max(then * (1 - then), 0.05) * (1 / self._rows + 1 / summary.rows)) ** 0.5
            if (
                now >= _BLANK
                and then < _MOSTLY_PRESENT
                and max(then, 0.05) ** self._rows < _BY_CHANCE
            ):
                blanked.add(name)
                if outage != "ignore":
                    yield self._finding("outage", outage, name, f"{said} Is its source down?")
            elif level != "ignore" and now - then > max(_RATE_SHIFT, noise):
                yield self._finding("missing_rate", level, name, said)

        total: dict[str, Seen] = {}
        for packed in splits if level != "ignore" else ():
            drift.merge(total, json.loads(packed))
        for name, own in total.items():
            if own["new"]:
                examples = listing(own["examples"])
                said = f"{own['new']:,} cells of {name!r} hold new categories: {examples}."
                yield self._finding("new_categories", level, name, said)
            index = model.references[name].instability(own)
            if index > _INSTABILITY and name not in blanked:
                said = (
                    f"{name!r} is distributed otherwise than at fit (stability index {index:.2f})."
                )
                yield self._finding("distribution", level, name, said)

    def _finding(self, check: str, level: str, column: str, message: str) -> Finding:
        return finding(check, level, self._partition, column, message)
