"""Values that probably stand for "missing", such as -999, "?" or 1900-01-01."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.stats.summary import Counts, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import working_type
from impute_dask.table.batch import Column, Kind
from impute_dask.table.literals import as_text

_BLANKS = ["", "?", "??", "???", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "(null)", "\\n"]
_BLANKS += ["na", "missing", "undefined", "-999", "-9999", "-99"]
_DOUBTFUL = ["none", "unknown", "nil", "-", "--", "---", ".", "not available", "not applicable"]
"""Often a real answer: a house whose garage is "None" has none."""
_LONGEST_WORD = 20
_MAX_SPELLINGS = 20

_CODE = re.compile(
    r"-1|-9|-?(9+[789]|777+|888+)(\.9+)?|-?3276[78]|65535|-?214748364[78]|-?1e\+[23]0"
)
_NINES = [-999_999, -99_999, -9_999, -999, -99]
_DAYS = ["0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "1970-01-01", "9999-12-31"]
_SECONDS = np.array(_DAYS, "datetime64[s]").astype(float)
_MIN_SPIKE, _SPIKE_HEIGHT, _NEIGHBOURS = 10, 10, 5


class Sentinel(TypedDict):
    value: str
    """As a recipe spells it."""
    cells: int
    likely: bool
    """False if it may well be a real value."""
    why: str


@dataclass(frozen=True)
class SentinelCounts:
    """The cells that hold each suspect, and the range of a number's other values."""

    cells: Counter[str] = field(default_factory=Counter)
    low: float = np.inf
    high: float = -np.inf

    @classmethod
    def merge(cls, parts: Sequence["SentinelCounts"]) -> "SentinelCounts":
        cells = Counter(dict(sum((p.cells for p in parts), Counter()).most_common(_MAX_SPELLINGS)))
        return cls(cells, min(p.low for p in parts), max(p.high for p in parts))


@dataclass(frozen=True)
class TextCandidates:
    """The suspects of a string column."""

    has_codes: bool
    """Whether its values are short codes, among which NA is Namibia or North America."""

    def count(self, array: pa.Array) -> SentinelCounts:
        if not types.is_dictionary(array.type):
            array = array.filter(pc.less_equal(pc.binary_length(array), _LONGEST_WORD))
        found = Counts.of(array)
        words = pc.ascii_lower(pc.ascii_trim_whitespace(found.values))
        is_suspect = pc.is_in(words, pa.array(_BLANKS + _DOUBTFUL)).to_numpy(zero_copy_only=False)
        spellings = found.values.filter(is_suspect).to_pylist()
        return SentinelCounts(
            Counter(dict(zip(spellings, found.counts[is_suspect].tolist(), strict=True)))
        )

    def judge(self, tally: SentinelCounts) -> Iterator[Sentinel]:
        for value, cells in tally.cells.most_common():
            word = value.strip().lower()
            likely = word in _BLANKS and not (word == "na" and self.has_codes)
            why = "a usual way to write a gap" if likely else "it may be a real answer"
            yield {"value": value, "cells": cells, "likely": likely, "why": why}


@dataclass(frozen=True)
class NumberCandidates:
    """The suspects of a number or a date: by spelling, their value."""

    values: dict[str, float]
    spikes: set[str]
    is_time: bool

    def count(self, array: pa.Array) -> SentinelCounts:
        values, cells = numbers.floats(array), Counter[str]()
        is_plain = np.isfinite(values)
        for text, value in self.values.items():
            is_plain &= ~(is_code := values == value)
            cells[text] = int(np.count_nonzero(is_code))
        rest = values[is_plain]
        return SentinelCounts(
            cells, float(rest.min(initial=np.inf)), float(rest.max(initial=-np.inf))
        )

    def judge(self, tally: SentinelCounts) -> Iterator[Sentinel]:
        for text, cells in tally.cells.most_common():
            if cells and (verdict := self._verdict(text, tally.low, tally.high)):
                yield {"value": text, "cells": cells, "likely": verdict[0], "why": verdict[1]}

    def _verdict(self, text: str, low: float, high: float) -> tuple[bool, str] | None:
        value, is_spike = self.values[text], text in self.spikes
        distance, is_long = max(low - value, value - high), self.is_time or abs(value) >= 999
        if low >= high:
            return (low == high, "a usual code for a gap") if is_long else None
        if distance > (high - low) / 2 and value != -1:
            return is_long or value < 0 or high <= 60, "far from all other values"
        if not self.is_time and value < 0 <= low:
            is_odd = value < -1 or (is_spike or low >= 1)
            return (value < -1, "the only negative value") if is_odd else None
        if is_spike and (value in _NINES or (distance > 0 and is_long)):
            return True, "far commoner than the values around it"
        return None


Candidates = TextCandidates | NumberCandidates


def candidates(
    column: Column, summary: Summary | None, sample: Callable[[], Counts]
) -> Candidates | None:
    """What to count in a column, going by its range and the finite values of its sample."""
    type_ = working_type(column.type)
    if types.is_string(type_):
        levels = summary.levels.values.to_pylist() if summary and summary.levels else []
        return TextCandidates(
            sum(len(v) == 2 and v.isupper() for v in levels) > max(len(levels) / 2, 1)
        )
    is_time = types.is_date(type_) or types.is_timestamp(type_)
    is_number = numbers.is_number(type_) and column.kind != Kind.IDENTIFIER
    if not (is_time or is_number) or not summary or not summary.observed:
        return None
    seen = sample()
    near = numbers.floats(seen.values)
    common = np.flatnonzero(seen.counts >= _MIN_SPIKE).tolist()
    tall = [i for i in common if is_code(near[i], is_time) and _is_spike(seen.counts, i)]
    # Codes come in runs, such as 997, 998 and 999, so the values next to the ends count too.
    ends = sorted({*range(len(near))[:3], *range(len(near))[-3:]})
    tried = pa.concat_arrays(
        [seen.values.take(np.array(tall + ends, int)), summary.extremes(type_)]
    )
    at = [i for i, value in enumerate(numbers.floats(tried)) if is_code(value, is_time)]
    tried = tried.take(np.array(at, int))
    texts = as_text(tried).to_pylist()
    values = dict(zip(texts, numbers.floats(tried).tolist(), strict=True))
    return NumberCandidates(values, set(texts[: len(tall)]), is_time) if values else None


def from_summary(column: Column, summary: Summary) -> list[str]:
    """The likely sentinels that a summary alone shows, at no cost of another pass."""
    levels, ends = summary.levels, []
    if numbers.is_number(working_type(column.type)) and summary.observed:
        ends = numbers.floats(summary.extremes(column.type)).tolist()
        if not any(is_code(end, is_time=False) for end in ends):
            return []
    if levels is None:
        # Of very many values, the lowest is hardly ever -999 by chance, unless the highest is 999.
        is_odd = ends and ends[0] in _NINES and abs(ends[0] + ends[1]) > 1
        return as_text(summary.extremes(column.type)).to_pylist()[:1] if is_odd else []
    found = candidates(column, summary, lambda: levels)
    judged = found.judge(found.count(levels.values)) if found else ()
    return [sentinel["value"] for sentinel in judged if sentinel["likely"]]


def is_missing_token(text: str) -> bool:
    """Whether a category is a usual way to write a gap, and hardly ever a real answer."""
    return text.strip().lower() in _BLANKS and text != "NA"


def is_code(value: float, is_time: bool) -> bool:
    if is_time:
        return bool(value in _SECONDS or value >= _SECONDS[-1])
    return (
        _CODE.fullmatch(f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e15 else f"{value:.7g}")
        is not None
    )


def _is_spike(counts: np.ndarray, at: int) -> bool:
    around = np.r_[counts[max(at - _NEIGHBOURS, 0) : at], counts[at + 1 : at + 1 + _NEIGHBOURS]]
    return len(around) >= _NEIGHBOURS and counts[at] >= _SPIKE_HEIGHT * np.median(around)
