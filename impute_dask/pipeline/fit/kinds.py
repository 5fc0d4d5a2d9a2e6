"""Decides what each column is, and which ones are safe to fill without being asked."""

import re

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.methods.protocol.statistical import NO_VALUE
from impute_dask.recipe import Recipe
from impute_dask.stats.summary import Summary
from impute_dask.table.arrays import value_type, working_type
from impute_dask.table.batch import Basis, Column, Kind
from impute_dask.table.literals import parse
from impute_dask.table.numbers import is_number, is_quantity

MAX_CATEGORIES = 1_000
_NEARLY_ALL = 0.9
_MIN_CELLS = 20
_IDENTIFIER = re.compile(r"((^|[\W_])(?i:id|uuid|guid)|[a-z\d](Id|ID))\s*$")
_POSTCODE = re.compile(r"((^|[\W_])(?i:zip)|[a-z]Zip|(?i:(zip|post|postal)[\W_]?code))\s*$")
_DATE = r"^((19|20)\d\d[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)([ T]\d|$)"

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


def by_type(name: str, type_: pa.DataType, recipe: Recipe, is_partition: bool) -> Column:
    """The kind as far as it follows from the name, the type and the recipe."""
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
    return Column(name, type_, kind, why, is_partition)


def may_be_text(column: Column) -> bool:
    is_string = types.is_string(working_type(value_type(column.type)))
    return column.kind == Kind.CATEGORY and column.why == (Basis.TYPE if is_string else Basis.NAME)


def by_values(column: Column, summary: Summary, is_whole: bool) -> Column:
    """Tell text and dates from categories. A part can only show that there are too many values."""
    if not may_be_text(column):
        return column
    kind = Kind.IDENTIFIER if is_quantity(column.type) else Kind.TEXT
    if summary.levels is None or len(summary.levels.counts) > MAX_CATEGORIES:
        return Column(column.name, column.type, kind, f"over {MAX_CATEGORIES:,} values")
    values, distinct = summary.levels.values, len(summary.levels.counts)
    if not is_whole or not distinct:
        return column
    if kind == Kind.TEXT and share_matching(values, _DATE) >= _NEARLY_ALL:
        return Column(column.name, column.type, kind, Basis.DATES)
    if summary.observed >= _MIN_CELLS and distinct >= _NEARLY_ALL * summary.observed:
        return Column(column.name, column.type, kind, Basis.DISTINCT)
    return column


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
    return _UNSAFE.get(Kind.TIME if column.why == Basis.DATES else Kind(column.kind))


def may_be_entity(column: Column, recipe: Recipe) -> bool:
    """Whether a column that no model learns from may still name entities, or hold their times."""
    is_open = column.name != recipe.target and recipe.rule(column.name).predictor is None
    return is_open and column.kind in (Kind.IDENTIFIER, Kind.TEXT, Kind.BINARY)


def is_predictor(column: Column, recipe: Recipe) -> bool:
    if column.name == recipe.target or column.kind == Kind.UNTYPED:
        return False
    declared = recipe.rule(column.name).predictor
    return column.kind in (Kind.NUMBER, Kind.CATEGORY, Kind.TIME) if declared is None else declared
