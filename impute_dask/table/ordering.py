"""Reads text that spells numbers, dates, times of day, months or weekdays, to sort it as such.

A *reading* is one way to do that. `readings_of` finds those that fit some values, and `read`
applies one. Where several fit, as for 2/1/2024, `disagreement` tells whether the choice matters.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.table.arrays import codes, from_buffer, is_present, is_true

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"

_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:_-]?(?P<minute>\d\d)(?:[:_-]?(?P<second>\d\d)(?P<fraction>\.\d+)?)?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<east>\d\d):?(?P<east_minute>\d\d)?)?"
)
_PARTS = {
    "Y": r"(?P<year>[12]\d\d\d)",
    "C": r"(?P<year>(?:19|20)\d\d)",
    "y": r"(?P<year>[12]\d\d\d|\d\d)",
    "m": r"(?P<month>\d\d?)",
    "d": r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    "mm": r"(?P<month>\d\d)",
    "dd": r"(?P<day>\d\d)",
    "b": r"(?P<name>[a-z]{3,9})",
    "q": r"q(?P<quarter>[1-4])",
    "a": r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?",
    "_": r"[-/._, ]{1,2}",
    "o": r"[-/._, ]{0,2}",
    "H": _CLOCK,
    "T": rf"(?:(?:t|,? |[_:-])?{_CLOCK})?",
    "t": rf"(?:(?:t|,? |[_:-]){_CLOCK})?",
}
_DATES = (
    "{Y}{_}{m}{_}{d}{t}", "{C}{mm}{dd}{T}", "{a}{d}{o}{b}{o}{y}{t}", "{a}{b}{o}{d}{_}{y}{t}",
    "{Y}{o}{b}{o}{d}{t}", "{Y}[-/_m]{m}", "{C}{mm}", "{m}[-/_]{Y}", "{b}{o}{Y}", "{Y}{o}{b}",
    "{Y}{o}{q}", "{q}{o}{Y}",
)  # fmt: skip
_CENTURY_PIVOT = 69  # as in POSIX strptime: 68 is 2068, and 69 is 1969


def _matching(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, f"^(?:{pattern})$"), texts, None)


def _numbers(texts: pa.Array, pattern: str, separator: str = "+") -> pa.Array:
    plain = pc.replace_substring(_matching(texts, rf"[+-]?(?:{pattern})"), separator, "")
    return pc.replace_substring(plain, ",", ".").cast(pa.float64())


def _integers(texts: pa.Array) -> pa.Array:
    """Those too long for a float, such as nanoseconds since 1970."""
    return _matching(texts, r"-?[0-8]?\d{1,18}").cast(pa.int64())


def _names(texts: pa.Array, names: str, shift: int = 0) -> pa.Array:
    """The position of each English name, which may be cut to three letters or more."""
    words = names.split()
    spellings = {word[:n]: i for i, word in enumerate(words) for n in range(3, len(word) + 1)}
    at = pc.index_in(pc.utf8_rtrim(texts, "."), pa.array(list(spellings)))
    return pa.array([(i + shift) % len(words) for i in spellings.values()]).take(at)


def _moments(texts: pa.Array, pattern: str) -> pa.Array:
    """Null where the pattern does not match, or where the calendar has no such day."""
    found = pc.extract_regex(texts, f"^{pattern.format_map(_PARTS)}$")
    if found.null_count == len(found):
        return pa.nulls(len(texts), pa.timestamp("us"))
    parts = dict(zip(found.type.names, found.flatten(), strict=True))

    def part(name: str, default: int = 0, type_: str = "int64") -> np.ndarray:
        if name not in parts:
            return np.full(len(texts), default)
        cells = pc.if_else(pc.equal(parts[name], ""), None, parts[name])
        return cells.cast(type_).fill_null(default).to_numpy()

    def holds(name: str, text: str) -> np.ndarray:
        return is_true(pc.equal(parts[name], text)) if name in parts else np.zeros(len(texts), bool)

    year, day, hour, minute = part("year", 1970), part("day", 1), part("hour"), part("minute")
    year = year + np.select([year < _CENTURY_PIVOT, year < 100], [2000, 1900])
    month = part("month", 1) + 3 * (part("quarter", 1) - 1)
    if "name" in parts:
        month = _names(parts["name"], _MONTHS).fill_null(-1).to_numpy() + 1
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    is_valid = (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
    is_valid &= is_present(found) & (hour <= 24) & (minute < 60) & (part("second") <= 60)
    hour = np.select([holds("half", "am"), holds("half", "pm")], [hour % 12, hour % 12 + 12], hour)
    east = np.where(holds("sign", "-"), -1, 1) * (60 * part("east") + part("east_minute"))
    seconds = 86_400 * days.astype(np.int64) + 60 * (60 * hour + minute - east) + part("second")
    fraction = np.rint(part("fraction", 0, "float64") * 1e6).astype(np.int64)
    return from_buffer(seconds * 10**6 + fraction, pa.timestamp("us"), is_valid)


def _dates(texts: pa.Array, *patterns: str) -> pa.Array:
    """By the first pattern that fits each value, so that a column may mix them."""
    moments = pa.nulls(len(texts), pa.timestamp("us"))
    for pattern in (*patterns, *_DATES):
        if moments.null_count:
            unread = pc.if_else(moments.is_null(), texts, None)
            moments = pc.coalesce(moments, _moments(unread, pattern))
    return moments


def _times_of_day(texts: pa.Array) -> pa.Array:
    return _moments(_matching(texts, r"\d\d?(?::.*| ?[ap]m)"), "{H}")


def _days_of_months(texts: pa.Array) -> pa.Array:
    """Without a year, so in a leap year, which has them all."""
    return _dates(
        pc.binary_join_element_wise(_matching(texts, r"[a-z]+\W*\d\w*|\d+\W*[a-z ]+"), "2000", " ")
    )


def _padded(texts: pa.Array) -> pa.Array:
    """Text in which each number has 20 digits or more, so that visit 2 precedes visit 10."""
    padded = pc.replace_substring_regex(texts, r"(\d+)", "0" * 20 + r"\1")
    return pc.replace_substring_regex(padded, r"0*(\d{20,})", r"\1")


# Models store these names. Each family has rival readings of one kind of text, and the first
# family that fits is taken.
_FAMILIES: list[dict[str, Callable[[pa.Array], pa.Array]]] = [
    {"dates": _dates},
    {
        "day/month/year": lambda texts: _dates(texts, "{a}{d}{_}{m}{_}{y}{t}", "{dd}{mm}{C}"),
        "month/day/year": lambda texts: _dates(texts, "{a}{m}{_}{d}{_}{y}{t}", "{mm}{dd}{C}"),
        "year-month-day": lambda texts: _dates(texts, r"(?P<year>\d\d)-{mm}-{dd}{t}"),
    },
    {"numbers": partial(_numbers, pattern=r"(?:0*\d{1,15}(?:\.\d*)?|\.\d+)(?:e[+-]?\d\d?)?")},
    {"long integers": _integers},
    {
        "numbers like 1,234.5": partial(
            _numbers, pattern=r"(?:\d+|\d{1,3}(?:,\d{3})+)(?:\.\d+)?", separator=","
        ),
        "numbers like 1.234,5": partial(
            _numbers, pattern=r"(?:\d+|\d{1,3}(?:\.\d{3})+)(?:,\d+)?", separator="."
        ),
    },
    {"times of day": _times_of_day},
    {"months": partial(_names, names=_MONTHS)},
    {
        "weekdays from Monday": partial(_names, names=_WEEKDAYS),
        "weekdays from Sunday": partial(_names, names=_WEEKDAYS, shift=1),
    },
    {"days of months": _days_of_months},
    # ULIDs and version 7 UUIDs are made to sort letter by letter.
    {"codes": partial(_matching, pattern=r"[0-9a-f-]{16,}|[0-9a-z]{26}")},
]
_READERS = {name: reader for family in _FAMILIES for name, reader in family.items()}
TEXT = "text"
"""The reading of any other text: by alphabet, with the numbers in it by size."""


class ParseError(ValueError):
    """A value that a reading cannot read."""


def read(array: pa.Array, reading: str) -> pa.Array:
    """Values that sort as the texts should. Blank text is null; other text may raise an error."""
    encoded = pc.dictionary_encode(array)
    texts = encoded.dictionary.cast(pa.string())
    if reading == TEXT:
        return _padded(texts).take(encoded.indices)
    cleaned = _cleaned(texts)
    values = _READERS[reading](cleaned)
    is_unparsed = pc.and_(values.is_null(), cleaned.is_valid())
    # A dictionary may hold values that no row has.
    if is_unparsed.true_count and len(others := array.filter(is_unparsed.take(encoded.indices))):
        raise ParseError(f"{others[0].as_py()!r} does not fit the other values ({reading})")
    return values.take(encoded.indices)


def unparsable(values: pa.Array, reading: str) -> np.ndarray:
    """A mask of the values that a reading cannot read."""
    return ~is_present(_READERS[reading](_cleaned(values.cast(pa.string()))))


def by_levels(array: pa.Array, levels: pa.Array) -> pa.Array:
    """The position of each value among the levels. Any other value raises ValueError."""
    at, present = codes(array, levels).astype(np.int64), is_present(array)
    if len(unknown := np.flatnonzero(present & (at < 0))):
        raise ValueError(f"{array[unknown[0]].as_py()!r} is not among its levels")
    return from_buffer(at, pa.int64(), present)


def readings_of(values: pa.Array, among: Sequence[str] = ()) -> list[str]:
    """The rival readings that fit all of some distinct values, the most likely first.

    Raises `ParseError` if one fits most of them and none fits all.
    """
    texts = _cleaned(values.cast(pa.string())).drop_null()
    best, most = TEXT, (len(texts) - 1) // 2
    for family in [among] if among else _FAMILIES if len(texts) else []:
        fitting = {}
        for reading in family:
            read_values = _READERS[reading](texts)
            if not read_values.null_count:
                fitting[reading] = read_values
            elif (count := len(texts) - read_values.null_count) > most:
                best, most = reading, count
        if fitting:
            return sorted(
                fitting, key=lambda r: _longest_step(fitting[r]) if len(fitting) > 1 else 0
            )
    # Numbers such as 7, 8 and 8b are labels, while a word among numbers is a gap in disguise.
    are_labels = best == "numbers" and not _matching(texts, r"[a-z]*\d\w*").null_count
    if among or not (are_labels or best == "codes"):
        read(values, among[0] if among and best == TEXT else best)
    return [TEXT]


def disagreement(values: pa.Array, readings: Sequence[str]) -> str | None:
    """An example of two values that the readings put in different orders, if there are any."""
    if len(readings) < 2:
        return None
    first, *others = (pc.array_sort_indices(read(values, r)).to_numpy() for r in readings)
    for reading, order in zip(readings[1:], others, strict=True):
        if len(at := np.flatnonzero(first != order)):
            a, b = values.take([first[at[0]], order[at[0]]]).to_pylist()
            return f"{a!r} comes before {b!r} as {readings[0]}, and after it as {reading}"
    return None


def is_time(reading: str) -> bool:
    return bool(pa.types.is_temporal(read(pa.array([], pa.string()), reading).type))


def _cleaned(texts: pa.Array) -> pa.Array:
    texts = pc.ascii_lower(pc.utf8_trim_whitespace(texts))
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _longest_step(values: pa.Array) -> float:
    """A wrong reading of dates leaves holes: twelve days of each January, and nothing between."""
    numbers = values.cast(pa.int64(), safe=False).to_numpy()
    return float(np.diff(np.sort(numbers)).max(initial=0))
