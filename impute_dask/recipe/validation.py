"""Checks a recipe against the columns of a dataset."""

from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from impute_dask.errors import suggest
from impute_dask.recipe.document import SettingPath, ValidationErrors
from impute_dask.recipe.schema import ColumnRule, Recipe
from impute_dask.table.arrays import value_type
from impute_dask.table.batch import Column, Kind
from impute_dask.table.expressions import columns_of, parse_comparisons
from impute_dask.table.literals import parse
from impute_dask.table.numbers import is_number, is_quantity
from impute_dask.table.where import Where

Types = Mapping[str, pa.DataType]
Problems = Iterator[tuple[SettingPath, str]]


def indicator_name(column: str) -> str:
    return f"{column}_missing"


def check(
    recipe: Recipe, columns: Types, path_keys: Collection[str], errors: ValidationErrors
) -> None:
    for path, message in _problems(recipe, dict(columns), path_keys):
        errors.add(path, message)


def _problems(
    recipe: Recipe, columns: dict[str, pa.DataType], path_keys: Collection[str]
) -> Problems:
    for i, name in enumerate(recipe.key):
        yield from _column_problems(("key", i), name, columns)
    keys: dict[SettingPath, str] = {("entity", i): n for i, n in enumerate(recipe.entity or [])}
    for path, name in (keys | ({("time",): recipe.time} if recipe.time else {})).items():
        yield from _column_problems(path, name, columns)
    if recipe.target is not None:
        yield from _column_problems(("target",), recipe.target, columns, flat=False)
    for name, texts in recipe.missing_values.items():
        yield from (problems := list(_column_problems(("missing_values", name), name, columns)))
        for i, text in enumerate([] if problems else texts):
            yield from _literal_problems(("missing_values", name, i), text, name, columns)
    aliases = recipe.aliases()
    for name, rule in recipe.columns.items():
        yield from _column_problems(("columns", name), name, columns, flat=not _only_excludes(rule))
        if name in columns:
            yield from _rule_problems(name, rule, columns)
        yield from _where_problems(("columns", name, "where"), rule.where, columns)
        for i, alias in enumerate(rule.aliases):
            if alias in recipe.columns or alias in path_keys or aliases[alias] != name:
                yield ("columns", name, "aliases", i), f"{alias!r} names another column already."

    rules: dict[SettingPath, str] = {("rules", i): text for i, text in enumerate(recipe.rules)}
    rules |= {("columns", name, "derive"): text for name, text in recipe.equations().items()}
    for path, text in rules.items():
        yield from _arithmetic_problems(path, text, recipe, columns)

    for setting in ("max_filled", "max_unfilled"):
        if isinstance(limits := getattr(recipe.checks, setting), dict):
            for name in limits:
                yield from _column_problems(("checks", setting, name), name, columns, flat=False)

    for number, step in enumerate(recipe.steps):
        if step.rebalances and recipe.target is None:
            yield ("steps", number), f"{step.name} needs a label. Add `target`, or --target."
        if step.rebalances and number < len(recipe.steps) - 1:
            yield ("steps", number), f"{step.name} must be the last step. Move it there."
        for option, names in step.references().items():
            for i, name in enumerate(names if option != "where" else []):
                flat = step.fills or option != "columns"
                if name not in (*(recipe.entity or []), recipe.time):  # those were checked above
                    yield from _column_problems(("steps", number, option, i), name, columns, flat)
                if name == recipe.target and option != "columns" and step.fills:
                    message = f"{name!r} is the target, which no fill may use."
                    yield ("steps", number, option, i), message
        yield from _where_problems(("steps", number, "where"), step.where, columns)
        for i, name in enumerate(step.columns or []):
            path = ("steps", number, "columns", i)
            if name in path_keys and not step.changes_rows:
                message = (
                    f"{name!r} is part of the files' paths, which stay as they are. Remove it."
                )
                yield path, message
            elif step.fills and name == recipe.target:
                message = f"{name!r} is the target, which is never filled. Remove it here or there."
                yield path, message
            elif step.fills and recipe.rule(name).fill is False:
                yield path, f"{name!r} has `fill: false`. Remove it here or there."
            elif name in columns and (
                reason := step.objection(Column(name, columns[name], Kind.NUMBER, ""))
            ):
                yield path, f"column {name!r}: {reason}."
        if step.indicator:
            names = step.columns or list(columns)
            columns |= {n: pa.bool_() for n in map(indicator_name, names) if n not in columns}


def _arithmetic_problems(path: SettingPath, text: str, recipe: Recipe, columns: Types) -> Problems:
    for comparison in parse_comparisons(text):
        if not (names := list(columns_of(comparison.difference))):
            yield path, f"{text!r} names no column. Write names without quotes, or in `backticks`."
        for name in names:
            yield from (problems := list(_column_problems(path, name, columns)))
            type_ = pa.null() if problems else value_type(columns[name])
            is_number = is_quantity(type_) or types.is_boolean(type_) or types.is_null(type_)
            if name == recipe.target:
                yield path, f"{name!r} is the target, which no fill may use."
            elif not (is_number or recipe.rule(name).levels):
                yield path, f"{name!r} holds {type_}, not numbers. Cast it, or make it an ordinal."


def _only_excludes(rule: ColumnRule) -> bool:
    return not (rule.fill or rule.predictor or rule.kind or rule.aliases or rule.period)


def _column_problems(path: SettingPath, name: str, columns: Types, flat: bool = True) -> Problems:
    if name not in columns:
        yield path, f"there is no column {name!r}. {suggest(name, columns)}"
    elif flat and types.is_nested(value_type(columns[name])):
        yield path, f"{name!r} is nested ({columns[name]}); only flat columns can be used here."


def _literal_problems(path: SettingPath, text: str, name: str, columns: Types) -> Problems:
    try:
        parse(text, columns[name])
    except ValueError as error:
        yield path, f"{error}, the type of column {name!r}."


def _where_problems(path: SettingPath, where: Where, columns: Types) -> Problems:
    for name, condition in where.items():
        yield from (problems := list(_column_problems((*path, name), name, columns)))
        for problem in [] if problems else condition.problems(columns[name]):
            yield (*path, name), problem


def _rule_problems(name: str, rule: ColumnRule, columns: Types) -> Problems:
    type_ = value_type(columns[name])
    if rule.kind == "number" and not is_quantity(type_):
        yield ("columns", name, "kind"), f"{name!r} holds {type_}, not numbers. Cast it first."
    if rule.period and not is_number(type_):
        yield ("columns", name, "period"), f"{name!r} holds {type_}; only numbers take a period."
    for i, level in enumerate(rule.levels):
        yield from _literal_problems(("columns", name, "levels", i), level, name, columns)
        if level in rule.levels[:i]:
            yield ("columns", name, "levels", i), f"{level!r} is listed twice. Keep one."
    fixed = []
    for end, text in (("min", rule.min), ("max", rule.max)):
        path = ("columns", name, end)
        if text is None:
            continue
        if rule.levels:
            if text not in rule.levels and text not in columns:
                yield path, f"{text!r} is no column and no level. {suggest(text, rule.levels)}"
        elif not is_quantity(type_):
            yield path, f"{name!r} holds {type_}; only numbers, times and ordinals take bounds."
        elif text in columns:
            other = value_type(columns[text])
            if not is_quantity(other) or is_number(other) != is_number(type_):
                yield path, f"{text!r} holds {other}, which cannot bound {type_}."
        elif list(_literal_problems(path, text, name, columns)):
            message = (
                f"{text!r} is no column and no value of type {type_}. {suggest(text, columns)}"
            )
            yield path, message
        else:
            fixed.append(parse(text, type_)[0])
    if len(fixed) == 2 and pc.greater(*fixed).as_py():
        yield ("columns", name, "min"), f"min {rule.min} is above max {rule.max}. Swap them."
