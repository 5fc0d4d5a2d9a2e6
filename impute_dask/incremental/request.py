"""The inputs of a plan besides the listing and the manifest, and ranges of partitions."""

import datetime
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.errors import InputError
from impute_dask.io.manifest import CheckResult, FileEntry, Release, RowSample
from impute_dask.io.schemas import key_type
from impute_dask.recipe import Recipe
from impute_dask.table import ordering
from impute_dask.table.paths import (
    HIVE_NULLS,
    natural_key,
    readings_of_names,
    sorted_paths,
    split_names,
    without_extension,
)

Command = Literal["run", "incremental", "reprocess", "forget"]

OTHER_INPUT, DELTA_CHANGE = "input", "delta"
"""The values of `--accept` that are not partitions."""

_DATE_DIGITS = 6
"""Partition numbers that all have one length, of at least this many digits, are dates: 202603."""


@dataclass(frozen=True)
class Erasure:
    """The files that hold rows which are to be forgotten."""

    whole: frozenset[str] = frozenset()
    """Published files that lose all their rows."""
    partly: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For other published files, the positions in their sources of the rows to erase."""
    held: frozenset[str] = frozenset()
    """Copies of held files to delete."""
    includes_removed: bool = False
    """Whether such rows may also be among those that earlier runs removed."""
    by_values: bool = False
    refill: frozenset[str] = frozenset()
    """Other files, whose fills may have come from those rows."""

    def count_rows(self, entries: Mapping[str, FileEntry]) -> int:
        whole = sum(entries[path]["source"]["rows"] for path in self.whole)
        return whole + sum(map(len, self.partly.values()))


@dataclass(frozen=True)
class Request:
    """What the user asked a run to do."""

    command: Command
    recipe: Recipe
    fits: bool = False
    """Whether a new model is asked for."""
    has_model: bool = False
    """Whether a saved model was named, which no refit may replace."""
    overwrite: bool = False
    accept: frozenset[str] = frozenset()
    start: str | None = None
    end: str | None = None
    fit_from: str | None = None
    erasure: Erasure = Erasure()


@dataclass(frozen=True)
class Fault:
    """A failed check or a warning, for one partition's new files."""

    finding: CheckResult
    release: Release = "accept"
    is_persistent: bool = True
    """False if it can go away while the files stay as they are, as a repeated key can."""
    is_table_wide: bool = False
    """Whether the whole table has changed, so that no published file fits the new ones."""
    unreadable: tuple[str, ...] = ()
    """The files whose rows cannot be read."""
    sentinels: tuple[str, ...] = ()
    sample: RowSample | None = None
    since: str | None = None
    """`sample` and `since` come from an earlier hold, whose rows have moved here."""

    @classmethod
    def of(
        cls,
        check: str,
        level: str,
        partition: str | None,
        column: str | None,
        text: str,
        **fields: Any,
    ) -> "Fault":
        return cls(make_finding(check, level, partition, column, text), **fields)

    @property
    def partition(self) -> str:
        return self.finding["partition"] or ""

    @property
    def is_failure(self) -> bool:
        return self.finding["status"] == "failed"

    @property
    def identity(self) -> tuple[object, ...]:
        return *self.finding.values(), self.sample and tuple(self.sample["columns"])

    @property
    def tag(self) -> str:
        """The name under which a file's manifest entry records this check as accepted."""
        return f"{self.finding['check']}:{self.finding['column']}"


class Overlap(NamedTuple):
    """A set of published files and a set of new files that have rows in common."""

    old: frozenset[str]
    new: frozenset[str]


@dataclass(frozen=True)
class ScanResults:
    """Facts that come from reading files. A run plans again whenever it learns a new one."""

    lost: frozenset[str] = frozenset()
    """The output's files that are missing or truncated."""
    faults: tuple[Fault, ...] = ()
    rows: Mapping[str, int] = field(default_factory=dict)
    """The row count of each new file."""
    overlaps: Mapping[Overlap, int] = field(default_factory=dict)
    """The number of rows that are in exactly the files of each overlap."""
    superseded: frozenset[str] = frozenset()
    """The copies of held files that have been delivered again."""
    moved: frozenset[str] = frozenset()
    """The files that seem to have expired, and whose rows are all in new ones."""


def make_finding(
    check: str, level: str, partition: str | None, column: str | None, message: str
) -> CheckResult:
    status = "failed" if level == "fail" else "warning"
    return {
        "check": check,
        "status": status,
        "partition": partition,
        "column": column,
        "message": message,
    }


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def partition_of(path: str) -> str:
    """A file's folder; a file that has none is a partition by itself."""
    return folder_of(path) or path


def rows_by_partition(entries: Iterable[FileEntry]) -> Counter[str]:
    rows = Counter[str]()
    for entry in entries:
        rows[partition_of(entry["path"])] += entry["source"]["rows"]
    return rows


def in_range(paths: Collection[str], start: str | None, end: str | None) -> set[str]:
    """The paths from the partition `start` to the partition `end`. Refuses an empty range."""
    chosen = set(paths)
    for bound, side in ((start, 1), (end, -1)):
        if bound is not None:
            orders = _compare_to_bound(paths, bound)
            chosen &= {path for path, order in orders.items() if order != -side}
    if paths and not chosen:
        ordered = sorted_paths(paths)
        raise InputError(
            f"No partition lies from {start or 'the first'} to {end or 'the last'}. "
            f"They run from {partition_of(ordered[0])} to {partition_of(ordered[-1])}."
        )
    return chosen


def _compare_to_bound(paths: Collection[str], bound: str) -> dict[str, int]:
    """Whether each path lies before (-1), in (0) or after (1) the bound. A null lies nowhere.

    A bound may name the upper folders only, and may leave out their keys: 2026/03.
    """
    levels = {path: [_level(name) for name in without_extension(path).split("/")] for path in paths}
    orders = dict.fromkeys(paths, 0)
    for depth, name in enumerate(without_extension(bound.strip()).strip("/").split("/")):
        key, text = _level(name)
        at_depth = {path: parts[depth] for path, parts in levels.items() if depth < len(parts)}
        try:
            if not at_depth or key not in {"", *(other for other, _ in at_depth.values())}:
                raise ValueError(name)
            sides = _sides({value for _, value in at_depth.values()} - set(HIVE_NULLS), text)
        except InputError:
            raise
        except ValueError as error:
            example = partition_of(next(iter(sorted_paths(paths)), ""))
            raise InputError(
                f"{bound!r} is not formatted like the partitions, such as {example!r}."
            ) from error
        for path, (_, value) in at_depth.items():
            if orders.get(path) == 0 and value in HIVE_NULLS:
                del orders[path]
            elif orders.get(path) == 0:
                orders[path] = sides[value]
    return orders


def _level(name: str) -> tuple[str, str]:
    key, _, value = name.rpartition("=")
    return unquote(key).strip().casefold(), unquote(value).strip()


def _sides(values: set[str], bound: str) -> dict[str, int]:
    """Whether each value lies before (-1), at (0) or after (1) the bound."""
    split = split_names(values)
    spelled = tuple(split[value][1] for value in values)
    try:
        is_text = types.is_string(key_type(values))
        readings = readings_of_names(spelled) if is_text and bound else [ordering.TEXT]
    except ordering.ParseError as error:
        raise InputError(f"The partitions have no order: {error}. Rename it.") from error
    if readings == [ordering.TEXT]:
        parse = _parser(values)
        limit = parse(bound)
        return {value: (parse(value) > limit) - (parse(value) < limit) for value in values}
    # The bound may leave out the words that all the names share.
    with_bound = split_names([*values, bound])
    text = pa.array([with_bound[bound][1] if with_bound.items() >= split.items() else bound])
    # A month is no bound for days, nor a day for hours: it would stand for its first moment.
    if ordering.is_time(readings[0]) and _fields(text[0].as_py()) not in map(_fields, spelled):
        raise ValueError(bound)
    texts, results = pa.array(spelled), []
    for reading in ordering.readings_of(text, readings):
        *keys, limit = ordering.read(pa.concat_arrays([texts, text]), reading).to_pylist()
        results.append([-1 if key is None else (key > limit) - (key < limit) for key in keys])
    if any(result != results[0] for result in results):
        raise InputError(
            f"Which partitions lie before {bound!r} is ambiguous: they may be "
            f"{' or '.join(readings)}. Name them by numbers, or by dates such as 2024-01-31."
        )
    return dict(zip(values, results[0], strict=True))


def _parser(values: set[str]) -> Callable[[str], Any]:
    """Turns text into a value of these values' type, or raises ValueError."""
    type_, lengths = key_type(values), set(map(len, values))
    if types.is_date(type_):
        return datetime.date.fromisoformat
    shapes = {_shape(value) for value in values}

    def number(text: str) -> int:
        are_dates = len(lengths) == 1 and min(lengths) >= _DATE_DIGITS
        if (are_dates and len(text) not in lengths) or len(text) >= _DATE_DIGITS > max(lengths) + 1:
            raise ValueError(text)
        return int(text)

    def label(text: str) -> Any:
        if not text or (_shape(text) not in shapes and all("0" in shape for shape in shapes)):
            raise ValueError(text)
        return natural_key(text)[0]

    return number if types.is_integer(type_) else label


def _fields(moment: str) -> int:
    return len(re.findall(r"\d+|[A-Za-z]{3,}", moment))


def _shape(text: str) -> str:
    """The text's pattern, with 0 for each run of digits and a for each run of letters."""
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", text))
