"""Data-quality warnings: undeclared sentinels, mistyped columns and recipe values that match no
cell."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
from pyarrow import types

from impute_dask.errors import quoted_list, suggest
from impute_dask.pipeline.fit import kinds
from impute_dask.pipeline.model import Model
from impute_dask.stats import sentinels
from impute_dask.table.batch import Basis, Kind

CAST_ADVICE = "Cast such a column, or declare its `kind` in the recipe."

_NUMBER = r"^\s*[-+]?[$€£]?([1-9][\d,.]*|0?[.,]\d+|0)\s?%?\s*$"
"""A number as text. A leading zero marks a code, and does not match."""
_MIN_LEVELS, _NEARLY_ALL = 20, 0.9
_MAX_NAMED = 5


def mistyped(model: Model, texts: Mapping[str, pa.Array]) -> dict[str, list[str]]:
    """The columns whose type looks like an accident of their export, by kind of mistake.

    `texts` has sample values of the columns that have too many levels for the model to store.
    """
    by_mistake: dict[str, list[str]] = {}
    for name, column in model.columns.items():
        if model.recipe.rule(name).kind or column.is_partition or name in model.recipe.key:
            continue
        if column.why == Basis.DATES:  # 01.03.2026 has only digits and points too
            continue
        summary = model.summaries.get(name)
        values = summary.levels.values if summary and summary.levels else texts.get(name)
        if kinds.by_name(name):
            if summary and summary.missing and summary.observed and column.kind == Kind.NUMBER:
                by_mistake.setdefault("codes stored as floats", []).append(name)
        elif (
            values is not None
            and len(values) >= _MIN_LEVELS
            and types.is_string(values.type)
            and kinds.share_matching(values, _NUMBER) >= _NEARLY_ALL
        ):
            by_mistake.setdefault("numbers stored as text", []).append(name)
    return by_mistake


def data_quality_warnings(model: Model) -> Iterator[str]:
    """Each warning is a sentence with its remedy."""
    yield from _unmatched_texts(model)
    coded = [
        f"{quoted_list(values)} in {name!r}"
        for name, summary in model.summaries.items()
        if name not in model.unsafe
        and (values := sentinels.from_summary(model.columns[name], summary))
    ]
    if coded:
        more = f"; and {len(coded) - _MAX_NAMED:,} more" * (len(coded) > _MAX_NAMED)
        yield (
            f"These look like codes for a gap, but counted as values: "
            f"{'; '.join(coded[:_MAX_NAMED])}{more}. List them under `missing_values` in a "
            "recipe; `impute-dask profile --write-recipe` writes one."
        )
    for mistake, names in mistyped(model, {}).items():
        if fillable := [name for name in names if model.recipe.rule(name).fill is not False]:
            yield f"There seem to be {mistake} in {quoted_list(fillable)}. {CAST_ADVICE}"


def _unmatched_texts(model: Model) -> Iterator[str]:
    """Texts in the recipe that no cell has. A sentinel may be absent, unless it is misspelled."""
    recipe = model.recipe
    wheres = [*(rule.where for rule in recipe.columns.values()), *(s.where for s in recipe.steps)]
    wanted = [
        ("`where`", name, text)
        for where in wheres
        for name, test in where.items()
        for text in [test.eq, test.ne, *(test.among or []), *(test.not_in or [])]
    ]
    wanted += [
        ("`missing_values`", n, t) for n, texts in recipe.missing_values.items() for t in texts
    ]
    for setting, name, text in dict.fromkeys(wanted):
        levels = model.summaries[name].levels if name in model.summaries else None
        if text is None or levels is None or not types.is_string(levels.values.type):
            continue
        values = levels.values.to_pylist()
        is_misspelled = text.strip().casefold() in {value.strip().casefold() for value in values}
        if text not in values and (is_misspelled or setting == "`where`"):
            is_private = model.columns[name].kind != Kind.CATEGORY
            hint = "" if is_private else f" {suggest(text, values)}"
            yield f"{setting} names {text!r}, which no cell of {name!r} has.{hint}"
