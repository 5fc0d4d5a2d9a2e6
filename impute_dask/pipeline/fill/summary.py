"""Adds up the files' tallies into the manifest's column summaries, with notes and advice."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from impute_dask.errors import quoted_list
from impute_dask.io.listing import Listing
from impute_dask.io.manifest import ColumnEntry, FileEntry, Outcome, Tally
from impute_dask.methods.protocol.statistical import NO_VALUE
from impute_dask.models.constraints.discovery import FoundConstraints
from impute_dask.pipeline.cells import DROPPED, LEFT_ALONE, TallyKey
from impute_dask.pipeline.findings import filling_step
from impute_dask.pipeline.model import Model
from impute_dask.report.advice import convergence_note
from impute_dask.table.edits import Action


def tally_rows(tally: Mapping[TallyKey, int]) -> list[Tally]:
    return [(*key, int(count)) for key, count in tally.items()]


def total(files: Iterable[Mapping[str, Any]]) -> Counter[TallyKey]:
    tally = Counter[TallyKey]()
    for file in files:
        for column, outcome, method, reason, count in file["tally"]:
            tally[column, outcome, method, reason] += count
    return tally


def column_entries(
    model: Model,
    types: Mapping[str, pa.DataType],
    path_keys: Iterable[str],
    tally: Counter[TallyKey],
) -> dict[str, ColumnEntry]:
    outcomes: dict[tuple[str | None, str], list[Outcome]] = {}
    for (column, outcome, method, reason), cells in tally.most_common():
        outcomes.setdefault((column, outcome), []).append(
            {"method": method, "reason": reason, "cells": cells}
        )
    entries: dict[str, ColumnEntry] = {}
    for name, type_ in types.items():
        why_alone, known = left_alone(model, name), model.columns.get(name)
        fills, left, alone, gone = (
            outcomes.get((name, outcome), [])
            for outcome in (Action.FILLED, Action.UNFILLED, LEFT_ALONE, DROPPED)
        )
        left += [{"method": None, "reason": why_alone, "cells": part["cells"]} for part in alone]
        filled, unfilled, dropped = (
            sum(part["cells"] for part in parts) for parts in (fills, left, gone)
        )
        entries[name] = {
            "type": str(type_),
            "kind": str(known.kind) if known else "unknown",
            "why": known.why if known else "not in the model",
            "missing": filled + unfilled + dropped,
            "filled": filled,
            "unfilled": unfilled,
            "dropped": dropped,
            "fills": fills,
            "left": left,
            "left_alone": why_alone,
            "advice": _advice(model, name, left) if name not in path_keys else None,
        }
    return entries


def counts(
    files: list[FileEntry], columns: Mapping[str, ColumnEntry], tally: Counter[TallyKey]
) -> dict[str, int]:
    rows = Counter[str]()
    for (_, outcome, _, _), count in tally.items():
        rows[outcome] += count
    return {
        "files": len(files),
        "rows_in": sum(file["source"]["rows"] for file in files),
        "rows_out": sum(file["rows"] for file in files),
        "missing": sum(column["missing"] for column in columns.values()),
        "filled": sum(column["filled"] for column in columns.values()),
        "unfilled": sum(column["unfilled"] for column in columns.values()),
        "dropped_rows": rows[Action.DROPPED_ROW],
        "added_rows": rows[Action.ADDED_ROW],
    }


def left_alone(model: Model, name: str) -> str | None:
    """Why no step fills the column."""
    if name in model.filled_columns:
        return None
    if name not in model.columns:
        return "not in the model"
    if name in model.unsafe:
        return model.unsafe[name]
    return "no step fills it" if model.summaries[name].observed else NO_VALUE


def notes(model: Model, listing: Listing, was_fitted: bool, skips_steps: bool = False) -> list[str]:
    """What a user should know that no column summary shows."""
    lines = []
    if listing.skipped:
        lines.append(f"Skipped as empty or not Parquet: {quoted_list(listing.skipped)}.")
    if listing.links:
        lines.append(f"Skipped as links to other files of the input: {quoted_list(listing.links)}.")
    for name, summary in model.summaries.items() if was_fitted else ():
        if summary.infinite:
            lines.append(
                f"{name!r} has {summary.infinite:,} infinite values (inf). They stay as they are, "
                "and no fill uses them."
            )
    for step in model.diagnostics():
        method = model.recipe.steps[step["step"] - 1]
        title = f"Step {step['step']} ({step['method']})"
        lines += filter(None, [convergence_note(step)])
        if rows := step.get("holds_real_rows"):
            lines.append(f"{title} saved {rows:,} real rows in the model. Guard it like the data.")
        if skips_steps and not method.applies_to_new_data():
            lines.append(
                f"{title} was skipped: a saved model changes no rows unless it is asked to."
            )
    return lines


def relations(found: FoundConstraints) -> list[str]:
    """What every observed row keeps, as text."""
    texts = [*(r.text for r in found.relations), *(lookup.text for lookup in found.lookups)]
    return list(dict.fromkeys(texts))


def _advice(model: Model, name: str, left: list[Outcome]) -> str | None:
    """The step of the column's advice, if cells were left missing for safety."""
    if not left or name not in model.columns:
        return None
    structural = {gaps.reason for gaps in model.structural_by_column.get(name, [])}
    is_left = name not in model.filled_columns or any(part["reason"] in structural for part in left)
    return filling_step(model, name) if is_left else None
