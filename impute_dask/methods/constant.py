from typing import ClassVar

import numpy as np
import pyarrow as pa
from pydantic import Field

from impute_dask.methods.protocol.method import Grouped
from impute_dask.stats.data import Data
from impute_dask.table.arrays import repeat
from impute_dask.table.batch import Batch, Column
from impute_dask.table.edits import Edits, Fill
from impute_dask.table.literals import LiteralText, parse
from impute_dask.table.numbers import is_finite


class Constant(Grouped):
    """Fill with a value that you give; every group gets the same one.

    Right when a gap has a known meaning, such as no purchases. Otherwise it adds a false peak.
    """

    name = "constant"
    needs_observed = False
    example: ClassVar = {"value": 1}

    value: LiteralText = Field(description="The value, read as each column's type.")

    def objection(self, column: Column) -> str | None:
        try:
            if not np.all(is_finite(parse(self.value, column.type))):
                return f"{self.value!r} is not a finite value"
        except ValueError as error:
            return str(error)
        return None

    def fit(self, data: Data) -> dict[str, pa.Array]:
        return {name: parse(self.value, data.columns[name].type) for name in data.targets}

    def apply(self, model: dict[str, pa.Array], batch: Batch, context: None) -> Edits:
        gaps = batch.gaps.items()
        return Edits([Fill(name, rows, repeat(model[name], len(rows))) for name, rows in gaps])
