"""Detects sentinels: values that probably mean "missing", such as -999, "?" or 1900-01-01.

All lists and thresholds here are rules of thumb.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.stats.summary import Counts, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import is_true, working_type
from impute_dask.table.batch import Column, Kind
from impute_dask.table.literals import as_text, parse

_MISSING_TOKENS = ["", "?", "??", "???", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "(null)"]
_MISSING_TOKENS += ["\\n", "na", "missing", "undefined", "-999", "-9999", "-99"]
_AMBIGUOUS = ["none", "unknown", "nil", "-", "--", "---", ".", "not available", "not applicable"]
"""Often a real answer: a house whose garage is "None" has none."""
_LONGEST_WORD = 20
_MAX_CANDIDATES = 20

_CODE = re.compile(
    r"-1|-9|-?(9+[789]|777+|888+)(\.9+)?|-?3276[78]|65535|-?214748364[78]|-?1e\+[23]0"
)
_NINES = [-999_999, -99_999, -9_999, -999, -99]
_DATES = ["0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "1970-01-01", "9999-12-31"]
_CODE_SECONDS = np.array(_DATES, "datetime64[s]").astype(float)
_MIN_SPIKE, _SPIKE_HEIGHT, _NEIGHBOURS = 10, 10, 5
_MIN_REPEATS, _MIN_OTHERS, _MAX_RUN = 5, 10, 3
_FAR, _FAR_UNSAMPLED = 3, 10
"""A distance from the other values, in units of their own extent. For normal values, 3 is about
15 standard deviations. A top code lies nearer, since the values below it have a long tail."""


class Sentinel(TypedDict):
    value: str
    """As written in a recipe."""
    cells: int
    likely: bool
    """False if it may well be a real value."""
    why: str


@dataclass(frozen=True)
class SentinelCounts:
    """The number of cells that hold each candidate, and the range of the other values."""

    cells: Counter[str] = field(default_factory=Counter)
    low: float = np.inf
    high: float = -np.inf

    @classmethod
    def merge(cls, parts: Sequence["SentinelCounts"]) -> "SentinelCounts":
        cells = Counter(dict(sum((p.cells for p in parts), Counter()).most_common(_MAX_CANDIDATES)))
        return cls(cells, min(p.low for p in parts), max(p.high for p in parts))


@dataclass(frozen=True)
class TextCandidates:
    """The candidate sentinels of a string column."""

    has_codes: bool
    """Whether its values are short codes, among which NA is Namibia or North America."""

    def count(self, array: pa.Array) -> SentinelCounts:
        if not types.is_dictionary(array.type):
            array = array.filter(pc.less_equal(pc.binary_length(array), _LONGEST_WORD))
        counts = Counts.of(array)
        words = pc.ascii_lower(pc.ascii_trim_whitespace(counts.values))
        is_candidate = is_true(pc.is_in(words, pa.array(_MISSING_TOKENS + _AMBIGUOUS)))
        texts = counts.values.filter(is_candidate).to_pylist()
        cells = counts.counts[is_candidate].tolist()
        return SentinelCounts(Counter(dict(zip(texts, cells, strict=True))))

    def classify(self, counts: SentinelCounts) -> Iterator[Sentinel]:
        for value, cells in counts.cells.most_common():
            word = value.strip().lower()
            likely = word in _MISSING_TOKENS and not (word == "na" and self.has_codes)
            why = "a usual way to write a gap" if likely else "it may be a real answer"
            yield {"value": value, "cells": cells, "likely": likely, "why": why}


@dataclass(frozen=True)
class NumberCandidates:
    """The candidate sentinels of a numeric or date column, keyed by their text."""

    values: dict[str, float]
    spikes: set[str]
    is_time: bool
    certain: Sequence[str] = ()

    def count(self, array: pa.Array) -> SentinelCounts:
        values, cells = numbers.floats(array), Counter[str]()
        is_ordinary = np.isfinite(values)
        for text, value in self.values.items():
            is_ordinary &= ~(is_match := values == value)
            cells[text] = int(np.count_nonzero(is_match))
        rest = values[is_ordinary]
        low, high = rest.min(initial=np.inf), rest.max(initial=-np.inf)
        return SentinelCounts(cells, float(low), float(high))

    def classify(self, counts: SentinelCounts) -> Iterator[Sentinel]:
        for text, cells in counts.cells.most_common():
            if cells and (verdict := self._verdict(text, counts.low, counts.high)):
                yield {"value": text, "cells": cells, "likely": verdict[0], "why": verdict[1]}

    def _verdict(self, text: str, low: float, high: float) -> tuple[bool, str] | None:
        value, is_spike = self.values[text], text in self.spikes
        if text in self.certain:
            return True, "far from all other values"
        distance = max(low - value, value - high)
        is_distinctive = self.is_time or abs(value) >= 999
        if low >= high:
            return (low == high, "a usual code for a gap") if is_distinctive else None
        if distance > (high - low) / 2 and value != -1:
            return is_distinctive or value < 0 or high <= 60, "far from all other values"
        if not self.is_time and value < 0 <= low:
            is_suspect = value < -1 or (is_spike or low >= 1)
            return (value < -1, "the only negative value") if is_suspect else None
        if is_spike and (value in _NINES or (distance > 0 and is_distinctive)):
            return True, "far commoner than the values around it"
        return None


Candidates = TextCandidates | NumberCandidates


def candidates(
    column: Column,
    summary: Summary | None,
    sample: Callable[[], Counts],
    certain: Sequence[str] = (),
) -> Candidates | None:
    """The values to count in a column, chosen from its range and its sample's finite values.
    Neither has those that `near_certain` found, which are given as `certain`."""
    type_ = working_type(column.type)
    if types.is_string(type_):
        levels = summary.levels.values.to_pylist() if summary and summary.levels else []
        short_codes = sum(len(level) == 2 and level.isupper() for level in levels)
        return TextCandidates(short_codes > max(len(levels) / 2, 1))
    is_time = types.is_date(type_) or types.is_timestamp(type_)
    is_number = numbers.is_number(type_) and column.kind != Kind.IDENTIFIER
    if not (is_time or is_number) or not summary or not summary.observed:
        return None
    sampled = sample()
    floats = numbers.floats(sampled.values)
    common = np.flatnonzero(sampled.counts >= _MIN_SPIKE).tolist()
    spikes = [
        i for i in common if is_sentinel_code(floats[i], is_time) and _is_spike(sampled.counts, i)
    ]
    # Codes come in runs, such as 997, 998 and 999, so the values next to the ends count too.
    ends = sorted({*range(len(floats))[:3], *range(len(floats))[-3:]})
    options = sampled.values.take(np.array(spikes + ends, int))
    options = pa.concat_arrays([options, summary.extremes(type_)])
    at = [i for i, value in enumerate(numbers.floats(options)) if is_sentinel_code(value, is_time)]
    options = options.take(np.array(at, int))
    texts = as_text(options).to_pylist()
    values = dict(zip(texts, numbers.floats(options).tolist(), strict=True))
    values |= {text: numbers.floats(parse(text, type_))[0] for text in certain}
    return NumberCandidates(values, set(texts[: len(spikes)]), is_time, certain) if values else None


def near_certain(summary: Summary, sample: pa.Array, elsewhere: Collection[str] = ()) -> list[str]:
    """The values at either end of a numeric column that can hardly be measurements: spikes, or
    usual codes, that lie far from all the rest. `elsewhere` are those of the other columns."""
    if summary.observed <= _MIN_OTHERS:
        return []
    ends = summary.extremes(sample.type)
    if (levels := summary.levels) is None:
        cells = numbers.floats(sample)
        low, high = numbers.floats(ends)
        is_suspect = [
            np.count_nonzero(cells == end) >= _MIN_REPEATS or is_sentinel_code(end, is_time=False)
            for end in (low, high)
            if end != 0
        ]
        if not any(is_suspect):
            return []
        sampled = Counts.of(sample.filter(np.isfinite(cells)))
        levels = Counts.merge([sampled, Counts(ends, np.zeros(2, np.int64))])
    values, is_left = numbers.floats(levels.values), np.ones(len(levels.counts), bool)
    known = set(map(float, elsewhere))
    for _ in range(_MAX_RUN):
        for sign in (1, -1):
            at = np.flatnonzero(is_left)[::sign]
            is_left[at[: _outlying(values[at], levels.counts[at], known)]] = False
        if is_left.all():
            return []
    texts: list[str] = as_text(levels.values.filter(~is_left)).to_pylist()
    return texts


def _outlying(values: np.ndarray, counts: np.ndarray, known: Collection[float]) -> int:
    """How many of the first values are sentinels. Codes come in runs, such as 997, 998, 999."""
    others = 0
    for run in range(1, min(_MAX_RUN, len(values) - 2) + 1):
        value, rest, cells = values[run - 1], values[run:], counts[run:].sum()
        is_code = is_sentinel_code(value, is_time=False) or value in known
        is_spike = _MIN_REPEATS <= counts[run - 1] <= cells and len(rest) >= _MIN_OTHERS
        is_evident = is_code and (abs(value) >= 77 or counts[run - 1] >= _MIN_REPEATS)
        others += not is_code
        if value == 0 or cells < _MIN_OTHERS or others > 1 or not (is_evident or is_spike):
            break
        distance, extent = abs(value - rest[0]), abs(rest[0] - rest[3 * len(rest) // 4])
        if distance > (_FAR if counts[run - 1] else _FAR_UNSAMPLED) * extent and value != -1:
            return run
        if value < 0 <= rest[0] < rest[-1] and (is_spike or value < -1):  # the only negative value
            steps = distance / np.median(np.diff(rest[:_MIN_OTHERS]))
            if steps >= 5 and (is_code or distance >= extent / 3):
                return run
    return 0


def from_summary(column: Column, summary: Summary) -> list[str]:
    """The likely sentinels that a summary alone shows, at no cost of another pass."""
    levels, ends = summary.levels, []
    if numbers.is_number(working_type(column.type)) and summary.observed:
        ends = numbers.floats(summary.extremes(column.type)).tolist()
        if not any(is_sentinel_code(end, is_time=False) for end in ends):
            return []
    if levels is None:
        # Of very many values, the lowest is hardly ever -999 by chance, unless the highest is 999.
        is_suspect = ends and ends[0] in _NINES and abs(ends[0] + ends[1]) > 1
        return as_text(summary.extremes(column.type)).to_pylist()[:1] if is_suspect else []
    detector = candidates(column, summary, lambda: levels)
    sentinels = detector.classify(detector.count(levels.values)) if detector else ()
    return [sentinel["value"] for sentinel in sentinels if sentinel["likely"]]


def is_missing_token(text: str) -> bool:
    """Whether a category is a usual way to write a gap, and hardly ever a real answer."""
    return text.strip().lower() in _MISSING_TOKENS and text != "NA"


def is_sentinel_code(value: float, is_time: bool) -> bool:
    if is_time:
        return bool(value in _CODE_SECONDS or value >= _CODE_SECONDS[-1])
    text = f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e15 else f"{value:.7g}"
    return _CODE.fullmatch(text) is not None


def _is_spike(counts: np.ndarray, at: int) -> bool:
    around = np.r_[counts[max(at - _NEIGHBOURS, 0) : at], counts[at + 1 : at + 1 + _NEIGHBOURS]]
    return len(around) >= _NEIGHBOURS and counts[at] >= _SPIKE_HEIGHT * np.median(around)
