"""The checks. Each takes a registered method's name and an empty folder."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask import api
from impute_dask.recipe.schema import method_class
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


def _recipe(method: str, **settings: Any) -> dict[str, Any]:
    step = {"method": method, **method_class(method).example}
    return {"key": ["id"], "target": "label", "steps": [step], **settings}


def _gaps(table: pa.Table, name: str) -> int:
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

    # Nothing is silent.
    left = Counter(r["column"] for r in records if r["action"] == "unfilled" and r["reason"])
    for name in filled.column_names if not step.rebalances else ():
        column = result.columns[name]
        assert column["missing"] == _gaps(table, name)
        assert column["unfilled"] == _gaps(filled, name)
        assert left[name] == (0 if column["left_alone"] else column["unfilled"])

    # Nothing is invented, and a method that names no columns takes the whole mixed table.
    assert not {record["column"] for record in fills} & set(NEVER_INVENTED)
    if step.fills and "columns" not in step.example:
        assert not any(r["column"] == "z" and r["key"]["id"] % 3 == 0 for r in fills)
        assert {record["column"] for record in fills} == set(FILLABLE)


@_check
def gives_the_same_answer_anywhere(method: str, folder: Path) -> None:
    """However the rows are cut into files and row groups, and on any number of workers."""
    table, recipe = mixed_table(seed=1), _recipe(method)
    one = api.run(write(table, folder / "one"), folder / "a", recipe=recipe, workers=1)
    many = api.run(
        write(table, folder / "many", cut_seed=2), folder / "b", recipe=recipe, workers=3
    )
    assert_close(read(many.data).sort_by("id"), read(one.data).sort_by("id"))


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

    blank = table
    for i, field in enumerate(table.schema):
        if field.name not in ("id", "label"):
            blank = blank.set_column(i, field, pa.nulls(len(table), field.type))
    result = api.run(write(blank, folder / "blank"), folder / "b", recipe=_recipe(method))
    assert_audit_is_the_difference(folder / "blank", folder / "b")
    assert api.verify(folder / "b").problems == []
    if step.fills and step.needs_observed:
        assert result.counts["filled"] == 0
        assert all(result.columns[name]["left"][0]["reason"] for name in FILLABLE)
