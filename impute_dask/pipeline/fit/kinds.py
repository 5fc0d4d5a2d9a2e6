"""Decides what each column is, and which ones are safe to fill without being asked."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.methods.protocol.statistical import NO_VALUE
from impute_dask.recipe import Recipe
from impute_dask.stats import digits
from impute_dask.stats.sentinels import is_sentinel_code
from impute_dask.stats.summary import FEW_LEVELS, Counts, Summary
from impute_dask.table import numbers
from impute_dask.table.arrays import value_type, working_type
from impute_dask.table.batch import Basis, Batch, Column, Kind
from impute_dask.table.literals import parse
from impute_dask.table.numbers import is_number, is_quantity

MAX_CATEGORIES = 1_000
_NEARLY_ALL = 0.9
_MIN_CELLS = 20
_TOO_MANY = f"over {MAX_CATEGORIES:,} values"
_IDENTIFIER = re.compile(r"((^|[\W_])(?i:id|uuid|guid)|[a-z\d](Id|ID))\s*$")
_POSTCODE = re.compile(r"((^|[\W_])(?i:zip)|[a-z]Zip|(?i:(zip|post|postal)[\W_]?code))\s*$")
_DATE = r"^((19|20)\d\d[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)([ T]\d|$)"
_CLOCK = r"(?i)^([01]?\d|2[0-4]):[0-5]\d(:[0-5]\d(\.\d+)?)?\s?([ap]m|z|[-+]\d\d:?\d\d)?$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_OTHER_DATE = "(?i)^({})([ T]\\d|$)".format(
    "|".join([
        r"(19|20)\d\d(\.\d\d\.\d\d|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01]))",
        r"(19|20)\d\d-(0[1-9]|1[0-2])",
        r"\d\d?/\d\d?/\d\d",
        rf"(\d\d?[- ]?{_MONTH}|{_MONTH}\.? \d\d?),?[- ]?(19|20)?\d\d",
    ])
)  # fmt: skip
_PERSONAL = "(?i)^({})$".format(
    "|".join([
        r"[^@\s]+@[^@\s]+\.[a-z]+",  # an e-mail address
        r"\+\d[\d ().-]{7,}|\(?\d{3}\)?[ .-]?\d{2,3}[ -]\d{4}|0\d{8,}",  # a phone, an SSN
        r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32,}",  # a UUID, a hash
        r"\d{1,3}(\.\d{1,3}){3}|[a-z]{2}\d\d[a-z\d]{11,30}",  # an IP address, an IBAN
    ])
)  # fmt: skip

# These match a name whose words are in lower case and joined by single spaces.
_THING = (
    "user|customer|cust|client|account|acct|member|patient|person|employee|emp|student|subject|"
    "household|order|invoice|transaction|session|device|card|policy|loan|claim|ticket|product|"
    "item|movie|store|county|record|row|case|serial|passport|phone|tracking"
)
_NAMES_IDENTIFIER = re.compile(rf"^id |\b({_THING})id$|\b(ssn|iban|imei|msisdn|isbn|seqn)$")
_NAMES_CODE = re.compile(
    rf"(\b|{_THING})(number|num|no|nr|nbr|key|code|ref)$|"
    r"\b(phone|telephone|tel|mobile|fax|passport|account|sku|ean|upc|barcode|serial|mrn|npi)$"
)
_NAMES_TIME = re.compile(
    r"\bdate|(date|time|timestamp)\b|\b(dob|dt|ts|at|on|day|month|epoch|hhmm|clock)$"
)
_NAMES_QUANTITY = re.compile(
    r"price|amount|cost|revenue|salary|wage|income|balance|profit|sales|budget|assets|volume|"
    r"popul|bytes|\b(pop|gdp|count|total|sum|size|value|rank|score|views|cap|usd|eur|n|"
    r"(number|num|no) of)\b"
)
_MAX_CORRELATION, _CORRELATED_ROWS = 0.3, 2_000
_TIME_BASES = Basis.DATES, Basis.CLOCK

_UNSAFE = {
    Kind.IDENTIFIER: "an identifier",
    Kind.TEXT: "free text",
    Kind.TIME: "a date or time",
    Kind.BINARY: "binary",
    Kind.NESTED: "nested",
    Kind.UNTYPED: NO_VALUE,
}


def by_name(name: str) -> Kind | None:
    """What a name's last word says of digits that are no quantity: customerId, Postal Code."""
    if _IDENTIFIER.search(name):
        return Kind.IDENTIFIER
    return Kind.CATEGORY if _POSTCODE.search(name) else None


def by_type(
    name: str, type_: pa.DataType, recipe: Recipe, is_partition: bool, is_categorical: bool = False
) -> Column:
    """The kind as far as it follows from the name, the type, the metadata and the recipe."""
    values = working_type(type_)
    if texts := recipe.rule(name).levels:
        levels = pa.concat_arrays([parse(text, type_) for text in texts])
        return Column(name, type_, Kind.CATEGORY, Basis.DECLARED, is_partition, levels)
    if declared := recipe.rule(name).kind:
        kind, why = Kind(declared), Basis.DECLARED
    elif types.is_nested(values) or types.is_null(values):
        kind, why = Kind.NESTED if types.is_nested(values) else Kind.UNTYPED, Basis.TYPE
    elif types.is_floating(values):
        kind, why = Kind.NUMBER, Basis.TYPE
    elif is_quantity(values) and not is_number(values):
        kind, why = Kind.TIME, Basis.TYPE
    elif is_partition:
        kind, why = Kind.NUMBER if is_number(values) else Kind.CATEGORY, Basis.PARTITION
    elif name in recipe.key:
        kind, why = Kind.IDENTIFIER, Basis.KEY
    elif by_name(name) == Kind.IDENTIFIER and not types.is_boolean(values):
        kind, why = Kind.IDENTIFIER, Basis.NAME
    elif by_name(name) == Kind.CATEGORY and types.is_integer(values):
        kind, why = Kind.CATEGORY, Basis.NAME
    elif is_number(values):
        kind, why = Kind.CATEGORY if types.is_dictionary(type_) else Kind.NUMBER, Basis.TYPE
    elif isinstance(type_, pa.BaseExtensionType) or not (
        types.is_string(values) or types.is_boolean(values)
    ):
        kind, why = Kind.BINARY, Basis.TYPE
    else:
        kind, why = Kind.CATEGORY, Basis.TYPE
    if is_categorical and recipe.infer and (kind, why) == (Kind.NUMBER, Basis.TYPE):
        kind, why = Kind.CATEGORY, Basis.METADATA
    return Column(name, type_, kind, why, is_partition)


def may_be_text(column: Column) -> bool:
    is_string = types.is_string(working_type(value_type(column.type)))
    return column.kind == Kind.CATEGORY and column.why == (Basis.TYPE if is_string else Basis.NAME)


def may_be_related(column: Column, recipe: Recipe) -> bool:
    """Whether other columns may follow from it: a predictor, or a postcode of many values."""
    if by_name(column.name) == Kind.CATEGORY and column.why == _TOO_MANY:
        column = replace(column, kind=Kind.CATEGORY)
    return is_predictor(column, recipe) and not recipe.rule(column.name).period


def by_values(
    column: Column, summary: Summary, sample: pa.Array, is_whole: bool, infer: bool
) -> Column:
    """Tell text, identifiers and times from categories. A part can only show that there are too
    many values, and what these look like."""
    if not may_be_text(column):
        return column
    kind = Kind.IDENTIFIER if is_quantity(working_type(column.type)) else Kind.TEXT
    if summary.levels is None and types.is_floating(sample.type):
        levels = Counts.of(sample)
    else:
        levels = summary.levels or Counts.of(sample[: 2 * MAX_CATEGORIES])
    values, distinct = levels.values, len(levels.counts)
    is_counted = summary.levels is not None or types.is_floating(sample.type)
    too_many = not is_counted or distinct > MAX_CATEGORIES
    if not too_many and not (is_whole and distinct):
        return column
    if kind == Kind.TEXT and distinct and (infer or not too_many):
        for pattern, found, why in _text_formats(column.name, distinct)[: None if infer else 1]:
            if share_matching(values[:MAX_CATEGORIES], pattern) >= _NEARLY_ALL:
                return replace(column, kind=found, why=why)
    if too_many:
        return replace(column, kind=kind, why=_TOO_MANY)
    # With two cells a value or fewer, a gap most likely hides a value that was never seen.
    is_label = infer and kind == Kind.TEXT and distinct >= max(_MIN_CELLS, summary.observed / 2)
    if is_label or (summary.observed >= _MIN_CELLS and distinct >= _NEARLY_ALL * summary.observed):
        return replace(column, kind=kind, why=Basis.DISTINCT)
    if infer and _NAMES_IDENTIFIER.search(_words(column.name)):
        return replace(column, kind=Kind.IDENTIFIER, why=Basis.NAME)
    return column


def by_digits(columns: Mapping[str, Column], sample: Batch) -> Iterator[Column]:
    """The numbers that are no quantities, with their real kind. `sample` has all the columns."""
    plain = [n for n, c in columns.items() if (c.kind, c.why) == (Kind.NUMBER, Basis.TYPE)]
    found = {name: pair for name in plain if (pair := _kind_of_digits(name, sample[name]))}
    quantities = [name for name in plain if name not in found]
    for name, (kind, why) in found.items():
        is_guess = why in (Basis.FORMAT, Basis.SERIAL)
        if not (is_guess and any(_correlate(sample[name], sample[n]) for n in quantities)):
            yield replace(columns[name], kind=kind, why=why)


def _text_formats(name: str, distinct: int) -> list[tuple[str, Kind, Basis]]:
    return [
        (_DATE, Kind.TEXT, Basis.DATES),
        (_OTHER_DATE, Kind.TEXT, Basis.DATES),
        (_CLOCK, Kind.CATEGORY if distinct <= FEW_LEVELS else Kind.TEXT, Basis.CLOCK),
        *([(_PERSONAL, Kind.IDENTIFIER, Basis.FORMAT)] * (by_name(name) != Kind.CATEGORY)),
    ]


def _kind_of_digits(name: str, sample: pa.Array) -> tuple[Kind, Basis] | None:
    head = numbers.floats(sample[:64])
    if ((np.abs(head) < 1e8) & (np.floor(head) < head)).any():  # most measurements end here
        return None
    cells = numbers.floats(sample)[numbers.is_finite(sample)]
    if not len(cells):
        return None
    words, is_whole = _words(name), bool((np.floor(cells) == cells).all())
    is_time = bool(_NAMES_TIME.search(words))
    is_quantity = bool(_NAMES_QUANTITY.search(words)) and not words.endswith(("date", "time"))
    if is_whole and (kind := by_name(name)):
        return kind, Basis.NAME
    if is_whole and not is_quantity and _NAMES_IDENTIFIER.search(words):
        return Kind.IDENTIFIER, Basis.NAME

    values, counts = np.unique(cells, return_counts=True)
    is_real = values != 0
    for end in (0, -1):  # a column of dates or of identifiers may have a sentinel too
        is_real[end] &= not (values[end] == 99991231 or is_sentinel_code(values[end], False))
    if not len(values := values[is_real]):
        return None
    is_unsigned = is_whole and values[0] > 0 and values[-1] < 2**63
    if is_unsigned and not is_quantity and _NAMES_CODE.search(words) and digits.width(values) >= 5:
        return Kind.IDENTIFIER, Basis.NAME
    if not is_quantity and digits.are_epoch_times(values, is_time):
        return Kind.TIME, Basis.DATE_NUMBERS
    if not is_unsigned:
        return None
    if digits.are_dates(whole := values.astype(np.int64), is_time and not is_quantity):
        return Kind.TIME, Basis.DATE_NUMBERS
    if is_quantity:
        return None
    if digits.are_clock_times(whole, is_time):
        return Kind.TIME, Basis.CLOCK
    if is_time:
        return None
    # Counters, years and running totals never repeat either, but they come in order.
    is_sorted = abs(np.mean(np.sign(np.diff(cells)))) > 0.8 if len(cells) > 1 else False
    if is_sorted:
        is_counter = digits.are_codes(values) and np.median(np.diff(values)) == 1
        return (Kind.IDENTIFIER, Basis.DISTINCT) if is_counter else None
    if digits.are_codes(values):
        return Kind.IDENTIFIER, Basis.FORMAT
    if digits.are_serial(values, int(counts[is_real].sum())):
        return Kind.IDENTIFIER, Basis.SERIAL
    return None


def _correlate(a: pa.Array, b: pa.Array) -> bool:
    """Whether two columns go together beyond chance, as an identifier does with no quantity."""
    pairs = np.stack([numbers.floats(cells[:_CORRELATED_ROWS]) for cells in (a, b)])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    if (rows := len(pairs[0])) < _MIN_CELLS or not np.ptp(pairs, axis=1).all():
        return False
    ranks = np.array([np.searchsorted(np.sort(cells), cells) for cells in pairs], float)
    return bool(abs(np.asarray(np.corrcoef(ranks))[0, 1]) > max(_MAX_CORRELATION, 4 / rows**0.5))


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def share_matching(texts: pa.Array, pattern: str) -> float:
    return int(pc.match_substring_regex(texts, pattern).true_count) / len(texts)


def why_unsafe(column: Column, recipe: Recipe) -> str | None:
    """Why the column is filled only when a step names it, or never."""
    rule = recipe.rule(column.name)
    if column.name == recipe.target:
        return "the target"
    if rule.fill is False:
        return "`fill: false`"
    if column.is_partition:
        return "a partition key"
    if rule.fill:
        return None
    if column.name in recipe.key:
        return "part of the key"
    return _UNSAFE.get(Kind.TIME if is_time(column) else Kind(column.kind))


def is_time(column: Column) -> bool:
    return column.kind == Kind.TIME or column.why in _TIME_BASES


def may_be_entity(column: Column, recipe: Recipe) -> bool:
    """Whether a column that no model learns from may still name entities, or hold their times."""
    is_uuid = column.kind == Kind.BINARY and types.is_fixed_size_binary(value_type(column.type))
    is_open = column.name != recipe.target and recipe.rule(column.name).predictor is None
    return is_open and (column.kind in (Kind.IDENTIFIER, Kind.TEXT) or is_uuid)


def is_predictor(column: Column, recipe: Recipe) -> bool:
    if column.name == recipe.target or column.kind == Kind.UNTYPED:
        return False
    declared = recipe.rule(column.name).predictor
    return column.kind in (Kind.NUMBER, Kind.CATEGORY, Kind.TIME) if declared is None else declared
