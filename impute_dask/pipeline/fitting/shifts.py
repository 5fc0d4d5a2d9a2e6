"""How far dropping rows moves the columns of the rows that stay, measured on a sample."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from impute_dask.pipeline.editing.sheet import Sheet
from impute_dask.pipeline.fitted.model import FittedStep
from impute_dask.pipeline.fitted.program import Program
from impute_dask.pipeline.fitting.view import View
from impute_dask.statistics.summary import Counts
from impute_dask.table import numbers
from impute_dask.table.arrays import codes
from impute_dask.table.column import Kind
from impute_dask.table.memory import MemoryBatch

_SAMPLE_CELLS = 500_000


@np.errstate(over="ignore", invalid="ignore")  # a shift that overflows is left out
def shifts(data: View, step: FittedStep) -> dict[str, dict[str, Any]]:
    """For a number: its mean before and after, and their distance in standard deviations. For a
    category: the level whose share moved most, that share before and after, and their distance."""
    model = data.program.model
    measured = [
        n
        for n, c in data.columns.items()
        if c.kind in (Kind.NUMBER, Kind.CATEGORY) and n in model.summaries
    ]
    tested = [name for rule in model.recipe.columns.values() for name in rule.where]
    names = list(dict.fromkeys([*measured, *step.targets, *step.inputs, *tested]))
    # The same rows are drawn each time, and only the columns that the survey left cost a pass.
    rows = max(_SAMPLE_CELLS // max(len(names), 1), 4_000)
    surveyed = [name for name in names if name in data.known.sampled]
    sample: dict[str, pa.Array] = {}
    for part in filter(None, (surveyed, [name for name in names if name not in surveyed])):
        drawn = data.sample(rows, part)
        sample |= {name: drawn[name] for name in part}
    table = pa.table(sample)
    types = {name: data.columns[name].type for name in names}
    program = Program(replace(model, steps=[step]), types, data.program.origins, is_surveyed=True)
    after = Sheet(MemoryBatch(table, 0, types), program).batch()

    found: dict[str, dict[str, Any]] = {}
    for name in measured:
        old, new = (own.filter(numbers.is_finite(own)) for own in (sample[name], after[name]))
        if not len(new):
            continue
        if data.columns[name].is_numeric:
            old, new = numbers.floats(old), numbers.floats(new)
            shift = (new.mean() - old.mean()) / (old.std() or 1)
            found[name] = {"before": old.mean(), "after": new.mean(), "shift": shift}
        else:
            levels = Counts.of(old)
            before = levels.counts / len(old)
            now = np.bincount(codes(new, levels.values), minlength=len(before)) / len(new)
            at = int(np.abs(now - before).argmax())
            found[name] = {
                "level": str(levels.values[at]),
                "before": before[at],
                "after": now[at],
                "shift": now[at] - before[at],
            }
    return {name: shift for name, shift in found.items() if np.isfinite(shift["shift"])}
