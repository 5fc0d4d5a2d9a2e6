"""What the first pass shows of each column, and the one piece of advice that follows from it.

A run, a profile and the starter recipe all take their findings from `findings`.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from impute_dask.drawing.text import counted, percent
from impute_dask.errors import quoted_list
from impute_dask.io.manifest import Finding
from impute_dask.pipeline.fit import kinds
from impute_dask.pipeline.model import Model
from impute_dask.recipe.writing import entry, flow
from impute_dask.stats import sentinels
from impute_dask.stats.structural import FLAG_LEVELS, StructuralGaps
from impute_dask.table.arrays import find, working_type
from impute_dask.table.batch import Basis, Kind
from impute_dask.table.hashing import hash_rows
from impute_dask.table.literals import as_text

CAST_ADVICE = "Cast such a column, or declare its `kind` in the recipe."
MOSTLY = 0.5
_ALARMS = "sentinel", "no_event", "does_not_exist", "systematic"

_NUMBER = r"^\s*[-+]?[$€£]?([1-9][\d,.]*|0?[.,]\d+|0)\s?%?\s*$"
"""A number as text. A leading zero marks a code, and does not match."""
_MIN_LEVELS, _NEARLY_ALL = 20, 0.9


class UnobservedGroups(NamedTuple):
    gaps: StructuralGaps
    rows: int
    """0 if the summaries do not tell."""
    is_marked: bool
    """Whether a flag, a zero or a missing time marks the rows, so that they have no such value."""
    elsewhere: dict[str, Any] | None
    """A recipe's `where` for all other rows, if there is a plain one."""


def findings(model: Model, incomplete: Collection[str]) -> list[Finding]:
    """By column, most pressing first. The findings of a column all have the first one's advice."""
    found: list[Finding] = []
    for name in model.columns:
        parts = [*_of_values(model, name), *(_of_gaps(model, name) if name in incomplete else ())]
        found += [
            Finding(kind=k, alarm=k in _ALARMS, columns=[name], message=text, advice=parts[0][2])
            for k, text, _ in parts
        ]
    return found


def filling_step(model: Model, name: str) -> str | None:
    """The recipe step that would fill the cells that are left missing for safety."""
    column, recipe, summary = model.columns[name], model.recipe, model.summaries.get(name)
    if column.kind in (Kind.NESTED, Kind.UNTYPED) or column.is_partition:
        return None
    if name == recipe.target or recipe.rule(name).fill is False:
        return None
    columns = f"columns: [{flow(name)}]"
    # The commonest address or identifier belongs to one person, and must not be copied to others.
    is_personal = column.kind in (Kind.IDENTIFIER, Kind.TEXT, Kind.BINARY)
    if is_personal or (summary and not summary.observed):
        # A string column would take the placeholder dots literally.
        is_string = types.is_string(working_type(column.type))
        return f"{{method: constant, {columns}, value: {'unknown' if is_string else '...'}}}"
    if name in model.structural_by_column and name not in model.unsafe:
        return f"{{method: mice, {columns}}}"
    # Midway between two dates or times that are written as numbers, there may be none.
    is_ordered = column.kind == Kind.NUMBER or types.is_temporal(working_type(column.type))
    return f"{{method: {'median' if is_ordered else 'mode'}, {columns}}}"


def unobserved_groups(model: Model, gaps: StructuralGaps) -> UnobservedGroups:
    by, summary = gaps.by[0], model.summaries[gaps.by[0]]
    if gaps.is_event:
        return UnobservedGroups(gaps, summary.missing + summary.ignored, True, None)
    if len(gaps.by) > 1 or (levels := summary.levels) is None:
        return UnobservedGroups(gaps, 0, False, None)
    is_unobserved = find(gaps.groups, hash_rows([levels.values], len(levels.values))) >= 0
    values = as_text(levels.values.filter(is_unobserved)).to_pylist()
    is_none = len(values) == 1 and values[0].lower().split(" ")[0] in ("0", "no", "none")
    is_flag = not model.columns[by].is_partition and (len(levels.counts) <= FLAG_LEVELS or is_none)
    # A run leaves such groups unfilled anyway. A `where` also stops it counting them.
    elsewhere = {by: {"not_in": values}} if is_flag and not summary.missing else None
    return UnobservedGroups(gaps, int(np.sum(levels.counts[is_unobserved])), is_flag, elsewhere)


def mistyped(model: Model, name: str, texts: pa.Array | None = None) -> str | None:
    """How a column's type looks like an accident of its export. `texts` are sample values, for a
    column with too many levels for the model to store."""
    column, rule, summary = model.columns[name], model.recipe.rule(name), model.summaries.get(name)
    if rule.kind or column.is_partition or name in model.recipe.key:
        return None
    if kinds.by_name(name):
        has_gaps = summary and summary.missing and summary.observed
        return "codes stored as floats" if has_gaps and column.kind == Kind.NUMBER else None
    values = summary.levels.values if summary and summary.levels else texts
    if values is None or len(values) < _MIN_LEVELS or not types.is_string(values.type):
        return None
    is_other = column.why in (Basis.DATES, Basis.FORMAT)  # 01.03.2026 has only digits and points
    is_number = not is_other and kinds.share_matching(values, _NUMBER) >= _NEARLY_ALL
    return "numbers stored as text" if is_number else None


def _of_values(model: Model, name: str) -> Iterator[tuple[str, str, str]]:
    """Each finding's kind, message and advice."""
    summary, declared = model.summaries.get(name), model.recipe.missing_values.get(name)
    values, message = model.sentinels.get(name, []), ""
    if summary and values:
        message = (
            f"{quoted_list(values)} in {name!r} ({counted(summary.ignored, 'cell')}) looks like a "
            "code for a gap. It stays as it is, and nothing learns from it."
        )
    elif summary and declared != [] and name not in model.unsafe:
        values = sentinels.from_summary(model.columns[name], summary)
        message = (
            f"{quoted_list(values)} in {name!r} looks like a code for a gap, but counts as a value."
        )
    if values:
        codes = [*(declared if declared and not model.unmatched.get(name) else []), *values]
        as_gap, as_value = (entry("missing_values", {name: texts}) for texts in (codes, []))
        yield "sentinel", message, f"If it is a gap, write `{as_gap}`; if it is real, `{as_value}`."
    for message in model.unmatched.get(name, []):
        yield "unmatched", message, "Correct the recipe, or remove the value from it."
    if model.recipe.rule(name).fill is not False and (mistake := mistyped(model, name)):
        yield "mistyped", f"There seem to be {mistake} in {name!r}.", CAST_ADVICE


def _of_gaps(model: Model, name: str) -> Iterator[tuple[str, str, str]]:
    summary, rule = model.summaries.get(name), model.recipe.rule(name)
    is_named, step = name in model.recipe.named_fills(), filling_step(model, name)
    leave = "Leave these gaps." + (f" To fill them anyway, add the step `{step}`." if step else "")
    leave = "" if is_named else leave
    if model.columns[name].kind == Kind.UNTYPED or (summary and summary.missing == summary.rows):
        advice = "There is nothing to learn from. Fix the source, or drop the column."
        yield "empty", f"{name!r} is never observed.", advice
        return
    if name in model.unsafe and step and not is_named:
        yield "left_alone", f"{name!r} is not filled: it is {model.unsafe[name]}.", leave
    if summary is None or rule.where:
        return
    options = [unobserved_groups(model, g) for g in model.structural_by_column.get(name, [])]
    rows = max((groups.rows for groups in options), default=0)
    if options:
        groups = max(options, key=lambda g: (g.gaps.is_event, g.rows, -len(g.gaps.labels)))
        is_major = groups.is_marked and groups.rows >= MOSTLY * summary.missing
        kind = (
            "no_event" if groups.gaps.is_event else "does_not_exist" if is_major else "systematic"
        )
        size = f" ({counted(groups.rows, 'row')})" * bool(groups.rows)
        advice = leave or "A fill there is an extrapolation. Collect some values to check it."
        yield kind, f"{name!r} is {groups.gaps.description}{size}.", advice
    is_open = rule.fill is None and not is_named and name not in model.unsafe
    if is_open and summary.missing - rows > MOSTLY * (summary.rows - rows):
        line = entry("columns", {name: {"fill": False}})
        advice = f"If a gap means that there is no value, write `{line}`, or give it a `where`."
        yield (
            "mostly_absent",
            f"{name!r} is {percent(summary.missing / summary.rows)} missing.",
            advice,
        )
