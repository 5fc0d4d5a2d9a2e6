"""Finds the values of a recipe's `where` and `missing_values` that no cell has."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from impute_dask.errors import suggest
from impute_dask.pipeline.fit.view import DatasetView
from impute_dask.table import numbers
from impute_dask.table.batch import Batch, Kind
from impute_dask.table.literals import as_text, parse
from impute_dask.table.where import Condition

_SAMPLE_ROWS = 4_000
_SIGNS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Unmatched(NamedTuple):
    column: str
    condition: Condition
    is_sentinel: bool = False


def find_unmatched(view: DatasetView) -> list[Unmatched]:
    """What the summaries and the sample leave open is searched for until its first match."""
    model, wanted = view.bound_model.model, list[Unmatched]()
    for test in _where_tests(view):
        seen, levels = _seen(view, test.column), view.columns[test.column].levels
        if test not in wanted and not (len(seen) and test.condition.matches(seen, levels).any()):
            wanted.append(test)
    certain = [t for t in wanted if (s := view.cache.summaries.get(t.column)) and s.levels]
    open_ = [test for test in wanted if test not in certain]
    for name, texts in model.recipe.missing_values.items():
        open_ += [Unmatched(name, Condition.model_validate(text), True) for text in texts]

    def search(tests: list[Unmatched], batch: Batch) -> list[bool]:
        return [bool(t.condition.matches(batch[t.column]).any()) for t in tests]

    as_stored = replace(model, document=model.document | {"missing_values": {}})
    for part in replace(view, bound_model=replace(view.bound_model, model=as_stored)).parts():
        if open_:
            names = [test.column for test in open_]
            found = part.reduce(partial(search, open_), partial(np.any, axis=0), names)
            open_ = [test for test, is_found in zip(open_, found, strict=True) if not is_found]
            # Beside a sentinel that occurs, others may be absent.
            matched = matched_sentinels(view, open_)
            open_ = [
                t
                for t in open_
                if not t.is_sentinel or t.column not in matched or _is_misspelled(view, t)
            ]
    return certain + open_


def matched_sentinels(view: DatasetView, unmatched: list[Unmatched]) -> set[str]:
    """The columns in which some value of `missing_values` occurs."""
    absent = {(test.column, test.condition.eq) for test in unmatched if test.is_sentinel}
    declared = view.bound_model.model.recipe.missing_values
    return {n for n, texts in declared.items() if any((n, text) not in absent for text in texts)}


def describe(view: DatasetView, unmatched: list[Unmatched]) -> Iterator[tuple[str, str]]:
    """A column and a message for each."""
    for name, condition, is_sentinel in unmatched:
        bounds = condition.bounds()
        text = next(iter(bounds.values())) if condition.eq is None else condition.eq
        nearest = _nearest(view, name, text)
        if bounds:
            tests = " and ".join(f"{name} {_SIGNS[test]} {bound}" for test, bound in bounds.items())
            yield name, f"`where` asks for {tests}, which no row has.{nearest}"
        else:
            setting = "`missing_values`" if is_sentinel else "`where`"
            yield name, f"{setting} names {text!r}, which no cell of {name!r} has.{nearest}"


def _where_tests(view: DatasetView) -> Iterator[Unmatched]:
    """Each listed value, and each condition's comparisons together."""
    for where in view.bound_model.model.recipe.wheres():
        for name, test in ((name, test) for name, test in where.items() if name in view.columns):
            texts = [test.eq, test.ne, *(test.among or []), *(test.not_in or [])]
            for part in [*(text for text in texts if text is not None), test.bounds()]:
                if part != {}:
                    yield Unmatched(name, Condition.model_validate(part))


def _is_misspelled(view: DatasetView, test: Unmatched) -> bool:
    texts = as_text(_seen(view, test.column)).to_pylist()
    return str(test.condition.eq).strip().casefold() in {text.strip().casefold() for text in texts}


def _seen(view: DatasetView, name: str) -> pa.Array:
    """All distinct values of a column that has few. Of other numbers, a sample and the ends."""
    summary = view.cache.summaries.get(name)
    if summary and summary.levels:
        return summary.levels.values
    if not summary or summary.low is None:
        return pa.nulls(0)
    sample = view.sample(_SAMPLE_ROWS, [name])[name].drop_null()
    return pa.concat_arrays([sample, summary.extremes(sample.type)])


def _nearest(view: DatasetView, name: str, text: str) -> str:
    """A sentence with the nearest value, unless that is an identifier or free text."""
    values = _seen(view, name)
    if not len(values) or view.columns[name].kind not in (Kind.NUMBER, Kind.CATEGORY, Kind.TIME):
        return ""
    if numbers.is_quantity(values.type):
        with np.errstate(invalid="ignore", over="ignore"):
            distances = np.abs(numbers.floats(values) - numbers.floats(parse(text, values.type)))
        return f" The nearest value seen is {as_text(values.take([distances.argmin()]))[0]}."
    levels = view.cache.summaries[name].levels
    assert levels is not None
    # A rare category is named only if it is nearly the given text.
    common = as_text(levels.common().values).to_pylist()
    otherwise = suggest(text, common) if common else " "
    return f" {suggest(text, as_text(values).to_pylist(), otherwise)}".rstrip()
