"""The checks. Each takes a registered method's name and an empty folder."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask import api
from impute_dask.pipeline.result import Result
from impute_dask.recipe.schema import method_class
from impute_dask.testing.scaling import opened_splits, small_samples, small_tasks
from impute_dask.testing.tables import (
    FILLABLE,
    NEVER_INVENTED,
    assert_audit_is_the_difference,
    assert_close,
    files,
    is_missing,
    mixed_table,
    read,
    write,
)

Check = Callable[[str, Path], None]

CHECKS: list[Check] = []


def _check(check: Check) -> Check:
    CHECKS.append(check)
    return check


def _recipe(method: str, options: dict[str, Any] | None = None, **settings: Any) -> dict[str, Any]:
    step = {"method": method, **method_class(method).example, **(options or {})}
    return {"key": ["id"], "target": "label", "steps": [step], **settings}


def _group_options(method: str) -> dict[str, Any]:
    """Empty if the method has no `by`. The rows are not stored in this `order_by`."""
    options = {"by": ["region"], "order_by": ["twin"]}
    return {name: options[name] for name in options if name in method_class(method).model_fields}


def _narrow_table(method: str, *more: str) -> pa.Table:
    """Only a few columns and those that the method's example names, to save time."""
    step = method_class(method)
    named = chain(*step.model_validate(step.example).references().values())
    names = dict.fromkeys(["id", "x", "twin", "region", "label", *more, *named])
    return mixed_table(seed=3).select(list(names))


def _assert_same_in_many_tasks(table: pa.Table, recipe: dict[str, Any], folder: Path) -> Result:
    """Run on one file in one task, then on many files in many tasks. Returns the second result."""
    whole, cut = write(table, folder / "whole"), write(table, folder / "cut", cut_seed=2, cuts=2)
    span = 8 * len(table) * table.num_columns // 6  # a sixth of the table, at 8 bytes a cell
    with small_samples():
        one = api.run(whole, folder / "one", recipe=recipe, workers=1)
        with small_tasks(span) as activity, opened_splits() as opened:
            many = api.run(cut, folder / "many", recipe=recipe, workers=3)
    assert activity.most_tasks >= 3, "the run was not divided into tasks"
    assert any(position for _, position in opened), "no file was divided into splits"
    assert activity.has_spilled, "no shuffle spilled"
    assert_close(read(many.data).sort_by("id"), read(one.data).sort_by("id"))
    for count in ("rows_in", "rows_out", "missing", "filled", "unfilled"):
        assert many.counts[count] == one.counts[count], count
    return many


def _count_gaps(table: pa.Table, name: str) -> int:
    return sum(map(is_missing, table[name].to_pylist()))


@_check
def keeps_the_promises(method: str, folder: Path) -> None:
    """What every run promises of its data and its audit."""
    table, step = mixed_table(), method_class(method)
    source = write(table, folder / "in", cut_seed=1)
    untouched = {path: path.read_bytes() for path in source.iterdir()}
    bounds = {"y": {"min": 18, "max": 22}, "x": {"max": "twin"}}
    result = api.run(source, folder / "out", recipe=_recipe(method, columns=bounds))
    filled, records = read(result.data), read(result.audit).to_pylist()
    fills = [record for record in records if record["action"] == "filled"]
    assert records or result.manifest["dropped_columns"], "the method did nothing"

    # Only missing cells change, and the input plus the audit gives the output.
    assert {path: path.read_bytes() for path in source.iterdir()} == untouched
    assert_audit_is_the_difference(source, folder / "out")
    assert filled.schema.metadata == table.schema.metadata
    assert api.verify(folder / "out").problems == []
    api.restore(folder / "out", folder / "restored")
    assert repr(read(folder / "restored").to_pylist()) == repr(table.to_pylist())
    assert len(set(filled["id"].to_pylist())) == len(filled)

    # A fill is a value that its column can hold.
    twin = table["twin"].to_pylist()
    assert all(18 <= r["value_float"] <= 22 for r in fills if r["column"] == "y")
    assert all(r["value_float"] <= twin[r["key"]["id"]] for r in fills if r["column"] == "x")
    for name in ("colour", "count") if step.needs_observed else ():
        assert set(filled[name].to_pylist()) <= set(table[name].to_pylist())

    # Random draws differ from row to row.
    if step.fills and step.model_validate(step.example).is_random():
        drawn = [r["value_float"] for r in fills if r["column"] == "z"]
        assert len(set(drawn)) >= len(drawn) / 2

    # Nothing is silent.
    left = Counter(r["column"] for r in records if r["action"] == "unfilled" and r["reason"])
    for name in filled.column_names if not step.rebalances else ():
        column = result.columns[name]
        assert column["missing"] == _count_gaps(table, name)
        assert column["unfilled"] == _count_gaps(filled, name)
        assert left[name] == (0 if column["left_alone"] else column["unfilled"])

    # Nothing is invented, and a method that names no columns takes the whole mixed table.
    assert not {record["column"] for record in fills} & set(NEVER_INVENTED)
    if step.fills and "columns" not in step.example:
        assert not any(r["column"] == "z" and r["key"]["id"] % 3 == 0 for r in fills)
        assert {record["column"] for record in fills} == set(FILLABLE)


@_check
def gives_the_same_answer_anywhere(method: str, folder: Path) -> None:
    """However the rows are cut into files, row groups and tasks, and on any number of workers."""
    _assert_same_in_many_tasks(mixed_table(seed=1), _recipe(method), folder)


@_check
def works_within_groups(method: str, folder: Path) -> None:
    """With `by`, a fill comes from its own group, in however many tasks the group lies."""
    if not (options := _group_options(method)):
        return
    if "draw" in method_class(method).model_fields:
        options["draw"] = True  # the other checks cover its best guesses
    table = _narrow_table(method)
    offsets = 1000.0 * (np.arange(len(table)) % 3)  # one for each region, far beyond the noise
    table = table.set_column(1, table.field("x"), pc.add(table["x"], offsets))
    table = table.filter(pc.field("region") != "north")  # two groups are enough, and quicker
    result = _assert_same_in_many_tasks(table, _recipe(method, options), folder)
    if method_class(method).needs_observed:
        fills = api.audit(result.output, action="filled", column="x").to_pylist()
        in_group = [r for r in fills if not (r["reason"] or "").startswith("fallback")]
        assert len(in_group) > len(fills) / 2, "most fills fell back on the whole table"
        errors = (abs(r["value_float"] - offsets[r["key"]["id"]]) for r in in_group)
        assert max(errors) < 100, "a fill came from another group"


@_check
def makes_the_passes_that_it_plans(method: str, folder: Path) -> None:
    """The real run reads the input as often as the dry run says, also with `by`."""
    table = _narrow_table(method, "z")  # confirming its structural gaps takes a pass
    source, mismatches = write(table, folder / "in"), []
    for i, options in enumerate([{}, *filter(None, [_group_options(method)])]):
        recipe = _recipe(method, options) | {"infer": False}  # inference widens the estimate
        run = partial(api.run, source, folder / f"out{i}", recipe=recipe)
        fewest, most = run(dry_run=True).passes
        with small_samples(), opened_splits() as opened:
            run(workers=1)
        passes = min(opened.values())  # a look at the first few files is not a pass
        if not fewest <= passes <= most:
            mismatches.append(f"{passes} passes with {options}, not {fewest} to {most}")
    assert not mismatches, "; ".join(mismatches)


@_check
def saves_and_loads(method: str, folder: Path) -> None:
    table, step = mixed_table(seed=2), method_class(method)
    source = write(table, folder / "in")
    first = api.run(source, folder / "a", recipe=_recipe(method))
    again = read(api.run(source, folder / "b", model=first.model).data)
    if step.changes_rows:
        assert again["id"].equals(table["id"]), "a saved model changed rows without being asked"
        return
    assert_close(again, read(first.data))

    # A few rows alone, without the label; one has a new category, one a gap where there was none.
    few = table[100:140].drop_columns("label")
    for name, row, value in (("colour", 0, "mauve"), ("twin", 1, None)):
        cells = pc.if_else(np.arange(len(few)) == row, pa.scalar(value, few[name].type), few[name])
        few = few.set_column(few.column_names.index(name), few.schema.field(name), cells)
    alone = read(api.run(write(few, folder / "few"), folder / "c", model=first.model).data)
    assert alone["colour"][0].as_py() == "mauve"
    if step.fills and "columns" not in step.example:
        assert alone["twin"][1].is_valid
    if not step.is_series and not step.model_validate(step.example).is_random():
        assert_close(alone[2:], again[102:140].drop_columns("label"))


@_check
def takes_empty_and_all_missing_input(method: str, folder: Path) -> None:
    table, step = mixed_table(rows=40), method_class(method)
    empty = api.run(write(table[:0], folder / "empty"), folder / "a", recipe=_recipe(method))
    assert [len(file) for file in files(empty.data).values()] == [0]

    all_missing = table
    for i, field in enumerate(table.schema):
        if field.name not in ("id", "label"):
            all_missing = all_missing.set_column(i, field, pa.nulls(len(table), field.type))
    result = api.run(
        write(all_missing, folder / "all_missing"), folder / "b", recipe=_recipe(method)
    )
    assert_audit_is_the_difference(folder / "all_missing", folder / "b")
    assert api.verify(folder / "b").problems == []
    if step.fills and step.needs_observed:
        assert result.counts["filled"] == 0
        assert all(result.columns[name]["left"][0]["reason"] for name in FILLABLE)
